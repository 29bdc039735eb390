"""cProfile."""

import cProfile
import itertools
import pstats
import re
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from speedgap.frameworks import wait_for_devices
from speedgap.profilers.boxes import Stack, lay_out
from speedgap.profilers.results import Recording, Row
from speedgap.profilers.stacks import Entry, Function, stack_seconds


def record(call: Callable[[], object], calls: int, path: Path) -> Recording:
    def profiled_calls(count: int) -> None:
        for _ in itertools.repeat(None, count):
            result = call()  # noqa: F841 (JAX can only wait for arrays that are alive)
        wait_for_devices()

    profiler = cProfile.Profile()
    start = time.perf_counter()
    try:
        profiler.runcall(profiled_calls, calls)
    finally:
        profiler.disable()  # `runcall` leaves it on when it is interrupted as it starts
    elapsed = time.perf_counter() - start
    profiler.dump_stats(path)
    found = pstats.Stats(profiler).stats  # type: ignore[attr-defined]
    stats = {function: Entry(*entry) for function, entry in found.items() if "_lsprof" not in function[2]}
    rows = [
        Row(_name(function), entry.calls / calls, entry.self_seconds / calls, entry.total_seconds / calls)
        for function, entry in stats.items()
    ]
    by_name: dict[Stack, float] = defaultdict(float)
    for stack, seconds in stack_seconds(lambda: profiled_calls(1), calls, stats).items():
        by_name[tuple(map(_name, stack))] += seconds / calls
    return Recording(elapsed, rows, lay_out(by_name, max(by_name.values())))


def _name(function: Function) -> str:
    file, line, name = function
    if file == "~":
        name = re.sub(r"<method '(\w+)' of '(?:\w+\.)*(\w+)' objects>", r"\2.\1", name)
        return re.sub(r"<built-in method (.*)>", r"\1", name)
    return f"{name} ({'cell' if 'ipykernel_' in file else Path(file).name}:{line})"
