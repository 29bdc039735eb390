"""torch.profiler."""

import json
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from speedgap.interrupts import entered_whole
from speedgap.profilers.results import GpuActivity, Recording
from speedgap.profilers.spans import Span, covered_seconds, summarise, time_in_span

_ON_HOST = ("cpu_op", "user_annotation", "cuda_runtime", "cuda_driver")
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCH = re.compile(r"cu(da)?(Launch|GraphLaunch|Memcpy|Memset)")
_TOLERATED_SYSTEM_SHARE, _CLOCK_TICK_SECONDS = 0.1, 0.02
_MOST_ATTEMPTS, _MOST_REPEATED_SECONDS = 5, 2.0


class _Attempt(NamedTuple):
    elapsed: float
    system_seconds: float
    profiler: Any


def _attempt(call: Callable[[], object], calls: int) -> _Attempt:
    # A GPU's backward pass would run in another thread, and be counted again as this one's waiting.
    with torch.autograd.set_multithreading_enabled(False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")  # there is only one cycle
        with entered_whole(torch.profiler.profile()) as profiler:
            before = os.times().system
            elapsed = time_in_span(torch.profiler.record_function, call, calls)
            return _Attempt(elapsed, os.times().system - before, profiler)


def _least_disturbed(call: Callable[[], object], calls: int) -> _Attempt:
    """The profiler's records split the blocks that large tensors have freed. Calls then pay the operating
    system for fresh pages, which can multiply their time. Small holes in the heap take the records instead,
    and a recording that still paid is made again.
    """
    spacers = [bytearray(1000) for _ in range(20_000)][::2]
    attempts = [_attempt(call, calls)]
    while (
        calls > 1
        and attempts[-1].system_seconds > _TOLERATED_SYSTEM_SHARE * attempts[-1].elapsed + _CLOCK_TICK_SECONDS
        and sum(attempt.elapsed for attempt in attempts) < _MOST_REPEATED_SECONDS
        and len(attempts) < _MOST_ATTEMPTS
    ):
        attempts.append(_attempt(call, calls))
    del spacers
    return min(attempts, key=lambda attempt: attempt.elapsed)


def record(call: Callable[[], object], calls: int, path: Path) -> Recording:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    elapsed, _, profiler = _least_disturbed(call, calls)
    profiler.export_chrome_trace(str(path))
    events = [event for event in json.loads(path.read_bytes())["traceEvents"] if event.get("ph") == "X"]
    host, gpu = ([_span(e) for e in events if e.get("cat") in kinds] for kinds in (_ON_HOST, _ON_GPU))
    return Recording(elapsed, *summarise(host, calls), _activity(host, gpu, calls) if gpu else None)


def _span(event: dict[str, Any]) -> Span:
    name, start = (
        event["name"].replace("autograd::engine::evaluate_function: ", "autograd: "),
        event["ts"] * 1000,
    )
    if event["cat"] == "kernel":  # a C++ signature can run to thousands of characters
        name = re.split(r"[<(]", name.replace("(anonymous namespace)::", "").removeprefix("void "))[0][:70]
    return Span(name, (event["pid"], event["tid"]), round(start), round(start) + round(event["dur"] * 1000))


def _activity(host: list[Span], gpu: list[Span], calls: int) -> GpuActivity:
    # Kernels may overlap, but none is inside another.
    rows, _ = summarise([span._replace(thread=index) for index, span in enumerate(gpu)], calls)
    launches = sum(bool(_LAUNCH.match(span.name)) for span in host)
    ranked = tuple(sorted(rows, key=lambda row: -row.self_seconds))
    return GpuActivity(covered_seconds(gpu) / calls, launches / calls, ranked)
