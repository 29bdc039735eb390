"""Prints the seconds that a step's first five accelerated calls take, loading the engine included."""

import sys
import time

from benchmarks import posts

if __name__ == "__main__":
    getattr(posts, sys.argv[1])().call()  # PyTorch's own first-call costs are not the engine's
    start = time.perf_counter()
    import speedgap

    step = getattr(posts, sys.argv[1])(speedgap.accelerate).call
    for _ in range(5):
        step()
    print(time.perf_counter() - start)
