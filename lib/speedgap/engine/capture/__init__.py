"""Runs a step once, as a trial, and writes down its tensor operations, its Python and its assumptions."""
