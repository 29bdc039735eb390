"""Whole stacks for a cProfile result, which keeps only pairs of caller and callee.

Pairs cannot tell nested modules apart, since all of them pass through `_call_impl`. So a few more calls are
watched to see which stacks occur and roughly what each takes, and cProfile's times are shared out among them.
"""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

Function = tuple[str, int, str]  # file, line and name, as pstats has them
Stack = tuple[Function, ...]
_MOST_STACKS = 20_000
_WATCHED_CALLS = 5
_FITTING_ROUNDS = 100


class Entry(NamedTuple):
    """What pstats holds for a function."""

    outermost_calls: int
    calls: int
    self_seconds: float
    total_seconds: float
    callers: dict[Function, tuple[int, int, float, float]]


def stack_seconds(
    call: Callable[[], object], calls: int, stats: Mapping[Function, Entry]
) -> dict[Stack, float]:
    """Each stack's time with its callees'. Every function's self time and total are those of `stats`."""
    weights: Counter[Stack] = Counter()
    for _ in range(min(calls, _WATCHED_CALLS)):
        for stack, nanoseconds in _watch(call, stats).items():
            weights[stack] = min(nanoseconds, weights.get(stack, nanoseconds))  # the least disturbed
    _add_unseen(weights, stats)
    seconds: dict[Stack, float] = defaultdict(float)
    for stack, own in zip(weights, _fit(weights, stats), strict=True):
        for depth in range(len(stack)):
            seconds[stack[: depth + 1]] += float(own)
    return seconds


def _spellings(builtin: Any) -> list[Function]:
    """The names under which cProfile may have listed it."""
    name, module = builtin.__name__, getattr(builtin, "__module__", None)
    dotted = f"{module}.{name}" if module else name
    method = getattr(type(getattr(builtin, "__self__", None)), name, None)
    return [("~", 0, text) for text in (repr(method), f"<built-in method {dotted}>", f"<{dotted}>")]


def _watch(call: Callable[[], object], stats: Mapping[Function, Entry]) -> Counter[Stack]:
    """The self time of each stack in one call, in nanoseconds."""
    own: Counter[Stack] = Counter()
    open_stacks: list[Stack] = [()]
    resumed = 0

    def on_event(frame: FrameType, event: str, builtin: Any) -> None:
        nonlocal resumed
        paused = time.perf_counter_ns()
        if stack := open_stacks[-1]:
            own[stack] += max(1, paused - resumed)
        if event in ("call", "c_call"):
            open_stacks.append(entered(stack, frame.f_code, builtin))
        elif len(open_stacks) > 1:
            open_stacks.pop()
        if len(own) > _MOST_STACKS:
            sys.setprofile(None)
        resumed = time.perf_counter_ns()

    def entered(stack: Stack, code: CodeType, builtin: Any) -> Stack:
        names = _spellings(builtin) if builtin else [(code.co_filename, code.co_firstlineno, code.co_name)]
        function = next((name for name in names if name in stats), None)
        # A function that calls itself stays in one box.
        return (*stack, function) if function and stack[-1:] != (function,) else stack

    earlier = sys.getprofile()
    try:
        sys.setprofile(on_event)
        call()
    finally:
        sys.setprofile(earlier)
    return own


def _add_unseen(weights: Counter[Stack], stats: Mapping[Function, Entry]) -> None:
    """A function that only some calls reach goes below the caller that spent most in it."""
    usual = {stack[-1]: stack for stack, _ in reversed(weights.most_common())}
    root = next(iter(weights))
    for function in sorted(stats.keys() - usual.keys(), key=lambda x: -stats[x].total_seconds):
        callers = {caller: pair[-1] for caller, pair in stats[function].callers.items() if caller in usual}
        above = usual[max(callers, key=callers.__getitem__)] if callers else root
        usual[function] = (*above, function)
        weights[usual[function]] = 1


def _fit(weights: Counter[Stack], stats: Mapping[Function, Entry]) -> np.ndarray:
    """Self times for the stacks, by iterative proportional fitting to each function's two times."""
    inside, ending = defaultdict(list), defaultdict(list)
    for index, stack in enumerate(weights):
        ending[stack[-1]].append(index)
        for function in dict.fromkeys(stack):
            inside[function].append(index)
    sums = [(np.array(indices), stats[x].total_seconds) for x, indices in inside.items()]
    sums += [(np.array(indices), stats[x].self_seconds) for x, indices in ending.items()]
    seconds = np.array(list(weights.values()), float)
    for _ in range(_FITTING_ROUNDS):
        before = seconds.copy()
        for indices, wanted in sums:
            # Nothing may reach zero, from which no scaling returns.
            seconds[indices] *= (wanted + 1e-15) / seconds[indices].sum()
        if np.abs(seconds - before).sum() < 1e-5 * seconds.sum():
            break
    return seconds
