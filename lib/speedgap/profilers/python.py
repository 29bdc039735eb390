"""cProfile."""

import cProfile
import itertools
import pstats
import re
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from speedgap.frameworks import wait_for_devices
from speedgap.profilers.results import SMALLEST_BOX, Box, Row

Function = tuple[str, int, str]
_DEEPEST_BOX = 40


def record(call: Callable[[], object], calls: int, path: Path) -> tuple[float, list[Row], list[Box]]:
    def profiled_calls() -> None:
        for _ in itertools.repeat(None, calls):
            result = call()  # noqa: F841 (JAX can only wait for arrays that are alive)
        wait_for_devices()

    profiler = cProfile.Profile()
    start = time.perf_counter()
    profiler.runcall(profiled_calls)
    elapsed = time.perf_counter() - start
    profiler.dump_stats(path)
    stats: dict[Function, Any] = pstats.Stats(profiler).stats  # type: ignore[attr-defined]
    rows = [
        Row(_name(function), count / calls, own / calls, total / calls)
        for function, (_, count, own, total, _) in stats.items()
    ]
    code = profiled_calls.__code__
    return elapsed, rows, _icicle(stats, (code.co_filename, code.co_firstlineno, code.co_name), calls)


def _name(function: Function) -> str:
    file, line, name = function
    if file == "~":
        name = re.sub(r"<method '(\w+)' of '(?:\w+\.)*(\w+)' objects>", r"\2.\1", name)
        return re.sub(r"<built-in method (.*)>", r"\1", name)
    return f"{name} ({'cell' if 'ipykernel_' in file else Path(file).name}:{line})"


def _icicle(stats: dict[Function, Any], root: Function, calls: int) -> list[Box]:
    """Lay the call graph out as a tree whose self times add up.

    cProfile keeps caller-callee pairs, not stacks. So calls back into a function on the way down are
    dropped (nested modules all pass through `_call_impl`), and a shared function is split among its callers.
    """
    callees: dict[Function, dict[Function, float]] = defaultdict(dict)
    for function, (*_, callers) in stats.items():
        for caller, (*_, seconds) in callers.items():
            callees[caller][function] = seconds + 1e-12
    inflow: dict[Function, float] = defaultdict(float)
    finished: dict[Function, bool] = {}

    def drop_cycles(function: Function) -> None:
        finished[function] = False
        for callee, seconds in sorted(callees[function].items(), key=lambda edge: -edge[1]):
            if callee not in finished:
                drop_cycles(callee)
            if finished[callee]:
                inflow[callee] += seconds
            else:
                del callees[function][callee]
        finished[function] = True

    def portions(function: Function) -> list[tuple[Function, float]]:
        return [(callee, seconds / inflow[callee]) for callee, seconds in callees[function].items()]

    @cache
    def width(function: Function) -> float:
        return stats[function][2] / calls + sum(part * width(callee) for callee, part in portions(function))

    def place(function: Function, portion: float, depth: int, start: float) -> None:
        boxes.append(Box(_name(function), depth, start, portion * width(function)))
        for callee, part in sorted(portions(function), key=lambda edge: -edge[1] * width(edge[0])):
            seconds = portion * part * width(callee)
            if seconds > SMALLEST_BOX * width(root) and depth < _DEEPEST_BOX:
                place(callee, portion * part, depth + 1, start)
                start += seconds

    boxes: list[Box] = []
    drop_cycles(root)
    place(root, 1.0, 0, 0.0)
    return boxes
