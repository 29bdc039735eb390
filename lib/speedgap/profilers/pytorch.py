"""torch.profiler."""

import json
from collections.abc import Callable
from pathlib import Path

import torch

from speedgap.profilers.results import Box, Row
from speedgap.profilers.spans import Span, summarise, time_in_span

_CATEGORIES = ("cpu_op", "user_annotation", "kernel", "gpu_memcpy", "gpu_memset", "cuda_runtime")


def record(call: Callable[[], object], calls: int, path: Path) -> tuple[float, list[Row], list[Box]]:
    # Leave small holes in the heap for the profiler's records. Otherwise they split the blocks that large
    # tensors have freed, and every call pays for fresh pages, which can multiply its time.
    spacers = [bytearray(1000) for _ in range(20_000)][::2]
    with torch.profiler.profile(acc_events=True) as profiler:
        elapsed = time_in_span(torch.profiler.record_function, call, calls)
    del spacers
    profiler.export_chrome_trace(str(path))
    spans = [
        Span(
            event["name"].replace("autograd::engine::evaluate_function: ", "autograd: "),
            (event["pid"], event["tid"]),
            start := round(event["ts"] * 1000),
            start + round(event["dur"] * 1000),
        )
        for event in json.loads(path.read_bytes())["traceEvents"]
        if event.get("cat") in _CATEGORIES and event["ph"] == "X"
    ]
    return elapsed, *summarise(spans, calls)
