"""What runs beside the script, in its process. Nothing here imports NumPy before the script does."""
