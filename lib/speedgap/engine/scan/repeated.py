"""A compiled program that runs many passes a call, moving along its tensors."""

import ctypes
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from speedgap.engine.arena import Arena
from speedgap.engine.capture.calls import Calls
from speedgap.engine.capture.trial import trial
from speedgap.engine.compiler.fusion import Kernel, fuse
from speedgap.engine.compiler.lowering import Lowered, Lowerer
from speedgap.engine.compiler.program import PASSES, Compiler
from speedgap.engine.trace import Block, Export, Trace, Unsupported

Track = tuple[int, int]  # where a tensor starts, and how many bytes it moves each pass
_STAGE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
_TRIALS, _TRIAL_PASSES = 6, 6


def lower_whole(trace: Trace, tracked: Sequence[Block]) -> Lowered:
    """No host code can run between the passes."""
    lowered = Lowerer(trace, moving=set(tracked)).run()
    for step in lowered.handovers:
        what = ".item()" if isinstance(step.event, Export) else step.event.name
        raise Unsupported(f"it uses {what}, which has no compiled form")
    return lowered


class Repeated:
    def __init__(self, trace: Trace, tracked: Sequence[Block], steady: Sequence[Block], name: str) -> None:
        """Each call gives a track for each of `tracked`, then an address or a number for each of `steady`."""
        self.lowered = lowered = lower_whole(trace, tracked)
        self.buffers = [lowered.buffers[block] for block in (*tracked, *steady)]
        self.constants = {
            b: block.tensor for block, b in lowered.buffers.items() if block.origin == "constant"
        }
        self._compile(fuse(lowered), [*tracked, *steady], name)

    def _compile(self, kernels: list[Kernel], blocks: list[Block], name: str) -> None:
        compiler = Compiler(self.lowered, kernels, name)
        # Passes that stay in place, on copies, are enough to compare thread counts.
        copies = [
            b.tensor.detach().new_empty(b.geometry.end).fill_(1) if b.origin == "input" else None
            for b in blocks
        ]
        tracks = [(copy.data_ptr(), 0) if copy is not None else 1 for copy in copies]
        arenas = {threads: Arena(compiler.program(threads)) for threads in compiler.thread_counts()}
        trials = list(arenas) * _TRIALS if len(arenas) > 1 else []
        threads = min(trials, key=lambda threads: self._time(arenas[threads], tracks), default=1)
        self.description, self.kernels = f"compiled, threads: {threads}", len(compiler.names)
        self._use(arenas[threads])

    def _use(self, arena: Arena) -> None:
        self.arena, self.table, entries = arena, arena.table.data, arena.program.entries
        self.stages = [_STAGE(address) for _, address in sorted(arena.program.stages.items())]
        self.places = [entries[b] if b.kind == "bound" else arena.cell(b) for b in self.buffers]
        for buffer, tensor in self.constants.items():
            self.table[entries[buffer]] = tensor.data_ptr()

    def _time(self, arena: Arena, tracks: list[Any]) -> float:
        self._use(arena)
        self.run(2, tracks)
        start = time.perf_counter()
        self.run(_TRIAL_PASSES, tracks)
        return time.perf_counter() - start

    def _place(self, tracks: Sequence[Any]) -> None:
        table = self.table
        for place, track in zip(self.places, tracks, strict=True):
            if type(place) is int:
                table[place], table[place + 1] = track
            else:
                place[0] = track  # type: ignore[index]

    def run(self, passes: int, tracks: Sequence[Any]) -> bool:
        """Returns whether every pass met the cell's assumptions. A number stands in for a scalar's track."""
        self.table[PASSES] = passes
        self._place(tracks)
        return not passes or all(stage(self.arena.table_address) for stage in self.stages)


def repeated(function: Callable[..., object], *tensors: torch.Tensor, steady: int, name: str) -> Repeated:
    """Compile a function that works in place. Its last `steady` tensors are the same on every pass."""
    blocks: list[Block] = []

    def body(calls: Calls) -> None:
        blocks.extend(calls.host.tensors.add_input(tensor, "") for tensor in tensors)
        with torch.no_grad():
            function(*tensors)

    trace, split = trial(body), len(tensors) - steady
    return Repeated(trace, blocks[:split], blocks[split:], name)
