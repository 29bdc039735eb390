"""cProfile, torch.profiler and the TensorFlow profiler, into one table."""
