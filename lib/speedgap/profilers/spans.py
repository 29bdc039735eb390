"""Self times and an icicle from a timeline of nested spans."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from speedgap.profilers.boxes import Stack, lay_out
from speedgap.profilers.results import Box, Row
from speedgap.timing.sampling import time_calls

# The span around all profiled calls, and the part of it that no operation accounts for.
WHOLE, OUTSIDE = "whole call", "Python, between operations"
WAITING = "waiting for other threads"


class Span(NamedTuple):
    name: str
    thread: object
    start_ns: int
    end_ns: int


def time_in_span(span: Callable[[str], Any], call: Callable[[], object], calls: int) -> float:
    """Seconds for `calls` calls, inside the profiler's own kind of span."""

    def spanned() -> object:
        with span(WHOLE):
            for _ in range(calls):
                result = call()
        return result

    return time_calls(spanned, 1)


def covered_seconds(spans: Iterable[Span]) -> float:
    """The time in which at least one of them is open."""
    total = reached = 0
    for span in sorted(spans, key=lambda span: span.start_ns):
        total += max(0, span.end_ns - max(span.start_ns, reached))
        reached = max(reached, span.end_ns)
    return total / 1e9


def summarise(spans: Iterable[Span], calls: int, waiter: str = "") -> tuple[list[Row], list[Box]]:
    """Rows for all threads together, and boxes for each apart.

    Spans named `waiter` only wait while other threads work, so they have no self time.
    """
    by_thread = defaultdict(list)
    for span in spans:
        by_thread[span.thread].append(span)
    counts = Counter(span.name for each in by_thread.values() for span in each)
    threads = [_stack_seconds(each, calls) for each in by_thread.values()]
    threads.sort(key=lambda seconds: ((WHOLE,) not in seconds, -_busy(seconds)))
    for seconds in threads:
        for stack, own in _self_seconds(seconds).items():
            if part := {WHOLE: OUTSIDE, waiter: WAITING}.get(stack[-1]):
                seconds[(*stack, part)] = own
    boxes = [box for index, each in enumerate(threads) for box in lay_out(each, _busy(threads[0]), index)]
    return _rows(threads, counts + Counter({OUTSIDE: calls}), calls), boxes


def _stack_seconds(spans: list[Span], calls: int) -> dict[Stack, float]:
    """One thread's time in each stack, with its callees', for one call."""
    nanoseconds: Counter[Stack] = Counter()
    open_spans: list[tuple[Stack, int]] = []
    for span in sorted(spans, key=lambda span: (span.start_ns, -span.end_ns)):
        while open_spans and open_spans[-1][1] <= span.start_ns:
            open_spans.pop()
        parent, parent_end = open_spans[-1] if open_spans else ((), span.end_ns)
        stack, end = (*parent, span.name), min(span.end_ns, parent_end)
        nanoseconds[stack] += end - span.start_ns
        open_spans.append((stack, end))
    return {stack: total / 1e9 / calls for stack, total in nanoseconds.items()}


def _busy(seconds: dict[Stack, float]) -> float:
    return sum(inclusive for stack, inclusive in seconds.items() if len(stack) == 1)


def _self_seconds(seconds: dict[Stack, float]) -> dict[Stack, float]:
    own = dict(seconds)
    for stack, inclusive in seconds.items():
        if len(stack) > 1:
            own[stack[:-1]] -= inclusive
    return {stack: min(max(0.0, left), seconds[stack]) for stack, left in own.items()}


def _rows(threads: list[dict[Stack, float]], counts: Counter[str], calls: int) -> list[Row]:
    own: dict[str, float] = defaultdict(float)
    total: dict[str, float] = defaultdict(float)
    for seconds in threads:
        for (*ancestors, name), left in _self_seconds(seconds).items():
            own[name] += left
            if name not in ancestors:
                total[name] += seconds[(*ancestors, name)]
    return [
        Row(name, counts[name] / calls, own[name], total[name])
        for name in own
        if name not in (WHOLE, WAITING)
    ]
