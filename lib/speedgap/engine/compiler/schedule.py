"""Orders kernels into phases between barriers, shares them among threads, and lays out the arena."""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field

from speedgap.engine.compiler.fusion import Kernel
from speedgap.engine.compiler.values import Buffer

# A smaller kernel costs more to share, in barriers and cache traffic, than it saves.
_WORTH_SHARING_CYCLES = 3000
CACHE_LINE = 64


@dataclass
class Phase:
    """Kernels with no barrier between them, each with its thread, or None when all threads share it."""

    work: list[tuple[Kernel, int | None]] = field(default_factory=list)


def _in_order(kernels: list[Kernel]) -> list[Kernel]:
    waiting = {kernel: len(kernel.after) for kernel in kernels}
    ready = [(kernel.stage, kernel.position, kernel) for kernel in kernels if not kernel.after]
    heapq.heapify(ready)
    ordered = []
    while ready:
        ordered.append(kernel := heapq.heappop(ready)[2])
        for later in kernel.before:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, (later.stage, later.position, later))
    assert len(ordered) == len(kernels), "fusion made a cycle"
    return ordered


def worth_sharing(kernel: Kernel, lanes: int) -> bool:
    if kernel.cycles(lanes) < _WORTH_SHARING_CYCLES:
        return False
    total = kernel.kind == "reduce" and not any(
        any(n.out.strides) for n in kernel.nodes if n.kind == "reduce"
    )
    return bool(kernel.shape) and kernel.kind != "scatter" and not total


def schedule(kernels: list[Kernel], threads: int, lanes: int) -> dict[int, list[Phase]]:
    stages: dict[int, list[Phase]] = defaultdict(list)
    placed: dict[Kernel, tuple[int, int | None]] = {}
    loads: dict[tuple[int, int, int], float] = defaultdict(float)
    for kernel in _in_order(kernels):
        phases, cycles = stages[kernel.stage], kernel.cycles(lanes)
        index, thread = len(phases), None
        if threads > 1:
            earlier = [placed[other] for other in kernel.after if other.stage == kernel.stage]
            index = max((phase for phase, _ in earlier), default=-1)
            latest = {thread for phase, thread in earlier if phase == index}
            shared = not kernel.nodes or worth_sharing(kernel, lanes)
            if not shared and len(latest) == 1 and None not in latest:
                (thread,) = latest  # its inputs come from one thread, which can simply go on
            else:
                index += 1
                thread = None if shared else min(range(threads), key=lambda t: loads[kernel.stage, index, t])
            if thread is not None:
                loads[kernel.stage, index, thread] += cycles
        if index == len(phases):
            phases.append(Phase())
        phases[index].work.append((kernel, thread))
        placed[kernel] = index, thread
    return dict(stages)


def lay_out(stages: dict[int, list[Phase]], lasting: list[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset in bytes, and the arena's size. Freed places are reused, newest first."""
    phases = [phase for stage in sorted(stages) for phase in stages[stage]]
    touched = [
        [b for kernel, _ in phase.work for b in kernel.buffers if b.kind == "temporary"] for phase in phases
    ]
    last_use = {buffer: index for index, buffers in enumerate(touched) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    end, kept = 0, set(lasting)

    def room(buffer: Buffer) -> int:
        # The odd line keeps equal-sized buffers from meeting in the same cache sets.
        return (-(-buffer.size * buffer.dtype.itemsize // CACHE_LINE) | 1) * CACHE_LINE

    for index, buffers in enumerate([lasting, *touched], -1):
        for buffer in dict.fromkeys(buffers):
            if buffer not in offsets:
                offsets[buffer] = free[room(buffer)].pop() if free[room(buffer)] else end
                end = max(end, offsets[buffer] + room(buffer))
        for buffer in dict.fromkeys(buffers):
            if last_use.get(buffer) == index and buffer not in kept:
                free[room(buffer)].append(offsets[buffer])
    return offsets, end
