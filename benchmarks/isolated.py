"""Figures that need a process of their own: prints the one that its arguments name."""

import ctypes
import re
import statistics
import sys
import time
import timeit
from pathlib import Path

import psutil
import torch

import speedgap
from benchmarks import changing, posts
from speedgap.questions import lstm


def seconds_to_start(step):
    """The first five accelerated calls, loading the engine included."""
    getattr(posts, step)().call()  # PyTorch's own first-call costs are not the engine's
    start = time.perf_counter()
    call = getattr(posts, step)(speedgap.accelerate).call
    for _ in range(5):
        call()
    return time.perf_counter() - start


def excess_over_eager(program):
    """A whole program's time without its first compilation, as a multiple of its eager time."""
    run, made = getattr(changing, program), []

    def accelerating(step):
        made.append(speedgap.accelerate(step))
        return made[-1]

    def seconds(wrap):
        total = timeit.timeit(lambda: run(wrap), "gc.enable()", number=1)
        return total - (made.pop().explain().attempts[0].seconds_spent if made else 0)

    turns = [(seconds(posts.unchanged), seconds(accelerating)) for _ in range(5)]
    return statistics.median(ours / eager for eager, ours in turns)


def peak_growth(warm_up, call, calls):
    """The most memory that `calls` calls hold at once, above what the process had before any."""
    ctypes.CDLL(None).malloc_trim(0)  # memory that set-up freed would hide some of the growth
    before = psutil.Process().memory_info().rss
    for _ in range(warm_up):
        call()
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak, on Linux
    for _ in range(calls):
        call()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) - before


def autoencoder_memory(mode):
    step = posts.autoencoder_step(speedgap.accelerate if mode != "eager" else posts.unchanged)
    return peak_growth(0 if mode == "choosing" else 4, step.call, 4)


def scan_memory(length):
    def step(cell, inputs):
        sum(x.sum() for x in speedgap.scan(cell, inputs.x, (inputs.h, inputs.c))[1]).backward()

    cell, short = lstm.problem(length=1)
    step(cell, short)
    inputs = lstm.problem(length=int(length))[1]
    return peak_growth(0, lambda: step(cell, inputs), 2)


def _profiling(operations):
    x = torch.ones(8)
    speedgap.profile(x.neg, "torch", calls=1)  # loads the profiler
    return lambda: speedgap.profile(lambda: [x.neg() for _ in range(int(operations))], "torch", calls=1)


def profile_seconds(operations):
    return timeit.timeit(_profiling(operations), "gc.enable()", number=1)


def profile_memory(operations):
    return peak_growth(0, _profiling(operations), 1)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](sys.argv[2]))
