"""Lays stacks out as an icicle: each box hangs below its caller, and is as wide as its time."""

from collections.abc import Mapping

from speedgap.profilers.results import Box

Stack = tuple[str, ...]  # names, outermost first
# Boxes narrower than this share of the whole call cannot be seen, and are not stored.
_SMALLEST_SHARE = 0.002
_DEEPEST = 40


def lay_out(seconds: Mapping[Stack, float], whole: float, thread: int = 0) -> list[Box]:
    """One thread's boxes. `seconds` includes callees, and `whole` is the time of the profiled call."""
    visible = [s for s in seconds if seconds[s] > _SMALLEST_SHARE * whole and len(s) <= _DEEPEST]
    next_start: dict[Stack, float] = {(): 0.0}
    boxes = []
    for stack in sorted(visible, key=lambda stack: (len(stack), -seconds[stack])):
        start = next_start[stack] = next_start[stack[:-1]]
        next_start[stack[:-1]] += seconds[stack]
        boxes.append(Box(stack[-1], len(stack) - 1, start, seconds[stack], thread))
    return boxes
