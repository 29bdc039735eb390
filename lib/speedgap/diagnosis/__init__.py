"""Watches a script, names the causes of its slowness, and tries fixes."""
