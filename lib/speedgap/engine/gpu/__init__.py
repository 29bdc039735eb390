"""The CUDA back end: the compiler's kernels as PTX, launched as one CUDA graph."""
