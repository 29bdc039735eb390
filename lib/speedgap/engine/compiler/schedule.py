"""Orders kernels and gives them to threads: split between barriers, or whole, in independent chains."""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field

from speedgap.engine.compiler.fusion import Kernel
from speedgap.engine.compiler.values import Buffer

# A smaller kernel costs more to share, in barriers and cache traffic, than it saves.
_WORTH_SHARING_CYCLES = 3000
_CROSSING_CYCLES, _CROSSING_CYCLES_A_BYTE = 800, 0.2
CACHE_LINE = 64


@dataclass
class Phase:
    """Kernels with no barrier between them, each with its thread, or None when all threads share it."""

    work: list[tuple[Kernel, int | None]] = field(default_factory=list)
    # In chains there are no barriers: a phase waits until these threads have finished these phases.
    waits: dict[int, int] | None = None


def in_order(kernels: list[Kernel]) -> list[Kernel]:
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
    for kernel in in_order(kernels):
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


def schedule_chains(kernels: list[Kernel], threads: int, lanes: int) -> dict[int, list[Phase]]:
    """Whole kernels, longest remaining chain first, each on the thread that would finish it soonest.

    Little data crosses between cores, which matters when they share no cache.
    """
    remaining: dict[Kernel, float] = {}
    for kernel in reversed(in_order(kernels)):
        remaining[kernel] = (
            1 + kernel.cycles(lanes) + max(map(remaining.__getitem__, kernel.before), default=0)
        )
    stages: dict[int, list[Phase]] = defaultdict(list)
    placed: dict[Kernel, tuple[int, int, float]] = {}  # thread, number in its stage, estimated finish
    free_at = [0.0] * threads
    for kernel in sorted(kernels, key=lambda kernel: (kernel.stage, -remaining[kernel], kernel.position)):
        earlier, inputs = (
            [k for k in kernel.after if k.stage == kernel.stage and k.nodes],
            set(kernel.buffers),
        )

        def finish(thread: int, earlier: list[Kernel] = earlier, inputs: set[Buffer] = inputs) -> float:
            ready = max((placed[k][2] for k in earlier), default=0)
            moved = [
                b.size * b.dtype.itemsize
                for k in earlier
                if placed[k][0] != thread
                for b in k.stored & inputs
            ]
            return max(ready, free_at[thread]) + sum(
                _CROSSING_CYCLES + _CROSSING_CYCLES_A_BYTE * n for n in moved
            )

        thread = min(range(threads), key=finish)
        free_at[thread] = finish(thread) + kernel.cycles(lanes)
        placed[kernel] = thread, len(stages[kernel.stage]) + 1, free_at[thread]
        # Every thread tests the failure flags, so for that all of them wait.
        others = sorted(placed[k][:2] for k in earlier if placed[k][0] != thread or not kernel.nodes)
        stages[kernel.stage].append(Phase([(kernel, thread if kernel.nodes else None)], dict(others)))
    return dict(stages)
