"""Equal results and equal work."""
