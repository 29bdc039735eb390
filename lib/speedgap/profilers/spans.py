"""Self times and an icicle from a timeline of nested spans."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from speedgap.profilers.results import SMALLEST_BOX, Box, Row
from speedgap.timing.sampling import time_calls

# The span around all profiled calls. Its self time is what no operation accounts for.
OUTSIDE = "Python, between operations"


class Span(NamedTuple):
    name: str
    thread: object
    start_ns: int
    end_ns: int


def time_in_span(span: Callable[[str], Any], call: Callable[[], object], calls: int) -> float:
    """Seconds for `calls` calls, inside the profiler's own kind of span."""

    def spanned() -> object:
        with span(OUTSIDE):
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


def summarise(spans: Iterable[Span], calls: int) -> tuple[list[Row], list[Box]]:
    by_thread = defaultdict(list)
    for span in spans:
        by_thread[span.thread].append(span)
    # Both are keyed by the stack of names, outermost first.
    nanoseconds: Counter[tuple[str, ...]] = Counter()
    counts: Counter[tuple[str, ...]] = Counter()
    for thread_spans in by_thread.values():
        open_spans: list[tuple[tuple[str, ...], int]] = []
        for span in sorted(thread_spans, key=lambda span: (span.start_ns, -span.end_ns)):
            while open_spans and open_spans[-1][1] <= span.start_ns:
                open_spans.pop()
            parent, parent_end = open_spans[-1] if open_spans else ((), span.end_ns)
            stack, end = (*parent, span.name), min(span.end_ns, parent_end)
            nanoseconds[stack] += end - span.start_ns
            counts[stack] += 1
            open_spans.append((stack, end))
    seconds = {stack: total / 1e9 / calls for stack, total in nanoseconds.items()}
    return _rows(seconds, counts, calls), _boxes(seconds)


def _rows(seconds: dict[tuple[str, ...], float], counts: Counter[tuple[str, ...]], calls: int) -> list[Row]:
    own: dict[str, float] = defaultdict(float)
    total: dict[str, float] = defaultdict(float)
    count: Counter[str] = Counter()
    for stack, inclusive in seconds.items():
        *ancestors, name = stack
        own[name] += inclusive
        count[name] += calls if name == OUTSIDE else counts[stack]
        if ancestors:
            own[ancestors[-1]] -= inclusive
        if name not in ancestors:
            total[name] += inclusive
    return [Row(name, count[name] / calls, max(0.0, own[name]), total[name]) for name in count]


def _boxes(seconds: dict[tuple[str, ...], float]) -> list[Box]:
    whole = sum(inclusive for stack, inclusive in seconds.items() if len(stack) == 1)
    visible = [stack for stack in seconds if seconds[stack] > SMALLEST_BOX * whole]
    next_start: dict[tuple[str, ...], float] = {(): 0.0}
    boxes = []
    for stack in sorted(visible, key=lambda stack: (len(stack), -seconds[stack])):
        start = next_start[stack] = next_start[stack[:-1]]
        next_start[stack[:-1]] += seconds[stack]
        name = "whole call" if stack == (OUTSIDE,) else stack[-1]
        boxes.append(Box(name, len(stack) - 1, start, seconds[stack]))
    return boxes
