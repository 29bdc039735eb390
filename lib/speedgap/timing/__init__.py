"""Sampling, statistics, the machine and its ceilings."""
