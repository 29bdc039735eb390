"""Gives each temporary a place in the arena, reusing places that are no longer needed."""

from collections import defaultdict
from typing import Any

from speedgap.engine.compiler.fusion import ONCE, Kernel
from speedgap.engine.compiler.lowering import Lowered
from speedgap.engine.compiler.schedule import CACHE_LINE, Phase
from speedgap.engine.compiler.values import Buffer

# Smaller places are reused whole, newest first, to stay in one cache. Larger ones go wherever they fit.
_LARGE_BYTES = 2**21
# cuBLAS and cuDNN keep their fastest kernels for tensors that start at a multiple of this.
_GPU_LINE = 256


def _room(buffer: Buffer) -> int:
    # The odd line keeps equal-sized buffers from meeting in the same cache sets.
    line = _GPU_LINE if buffer.on_gpu else CACHE_LINE
    return (-(-buffer.size * buffer.dtype.itemsize // line) | 1) * line


def _lowest_gap(taken: list[tuple[int, int]], size: int) -> int:
    start = 0
    for first, end in sorted(taken):
        if start + size <= first:
            break
        start = max(start, end)
    return start


def lasting_buffers(lowered: Lowered, kernels: list[Kernel], on_gpu: bool) -> list[Buffer]:
    """What host code reads or writes, and what a repeated program sets up, keeps a place of its own."""
    found = [x.buffer for step in lowered.handovers for x in step.needs.values()]
    found += [*(flag.buffer for flag in lowered.graph.failures), *lowered.buffers.values()]
    found += [buffer for kernel in kernels if kernel.stage == ONCE for buffer in kernel.stored]
    return [b for b in dict.fromkeys(found) if b.kind == "temporary" and b.on_gpu == on_gpu]


def lay_out(stages: dict[int, list[Phase]], lasting: list[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset in bytes, and the arena's size."""
    phases = [phase for stage in sorted(stages) for phase in stages[stage]]
    touched, users = [], defaultdict(set)
    for phase in phases:
        uses = [(b, thread) for kernel, thread in phase.work for b in kernel.buffers if b.kind == "temporary"]
        touched.append(list(dict.fromkeys(buffer for buffer, _ in uses)))
        for buffer, thread in uses:
            users[buffer].add(None if phase.waits is None else thread)
    kept = {*lasting, *(buffer for buffer, threads in users.items() if len(threads) > 1)}
    last_use = {b: index for index, buffers in enumerate(touched) for b in buffers if b not in kept}
    small: dict[Buffer, int] = {}
    large: dict[Buffer, int] = {}
    live: dict[Buffer, tuple[int, int]] = {}
    free: dict[Any, list[int]] = defaultdict(list)
    end = 0
    for index, buffers in enumerate([lasting, *touched], -1):
        # Without barriers, only the thread that last used a place knows that it is free.
        pools = {b: free[_room(b), *users[b]] if b not in kept else [] for b in buffers}
        for buffer in (buffer for buffer in buffers if buffer not in small and buffer not in large):
            if _room(buffer) > _LARGE_BYTES and users[buffer] == {None} and buffer not in kept:
                large[buffer] = _lowest_gap(list(live.values()), _room(buffer))
                live[buffer] = large[buffer], large[buffer] + _room(buffer)
            else:
                small[buffer] = pools[buffer].pop() if pools[buffer] else end
                end = max(end, small[buffer] + _room(buffer))
        for buffer in (buffer for buffer in buffers if last_use.get(buffer) == index):
            if not live.pop(buffer, None):
                pools[buffer].append(small[buffer])
    offsets = small | {buffer: end + offset for buffer, offset in large.items()}
    return offsets, max((offset + _room(buffer) for buffer, offset in offsets.items()), default=0)
