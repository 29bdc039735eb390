"""A GPU program's memory, and its side of a call: send the table, launch a graph, hear the verdict.

Kernels find tensors and numbers through a copy of the host's table, so a graph freezes neither.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch

from speedgap.engine.arena import Arena
from speedgap.engine.compiler.program import ENTRY_WORDS
from speedgap.engine.compiler.values import Buffer
from speedgap.engine.gpu.driver import THREADS, Driver, Work
from speedgap.engine.gpu.program import MAILBOX, GpuProgram
from speedgap.engine.internals import WORD

# A launch copies its arguments, so the host may change the table at once, however far behind the GPU is.
_RECEIVE = f"""
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
define ptx_kernel void @receive(ptr addrspace(1) %table, ptr byval([{THREADS} x i64]) align 8 %words) {{
%thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
%from = getelementptr i64, ptr %words, i32 %thread
%to = getelementptr i64, ptr addrspace(1) %table, i32 %thread
%word = load i64, ptr %from
store i64 %word, ptr addrspace(1) %to
ret void
}}"""
# After this many looks at the mailbox, ask whether the GPU has failed.
_LOOKS = 20_000


@cache
def _receiver(driver: Driver) -> Any:
    return driver.load(f"; sm_{driver.generation}{_RECEIVE}", ["receive"])["receive"]


def _word(value: int) -> np.ndarray:
    return np.array([value], np.int64)


class Executor:
    def __init__(self, program: GpuProgram, arena: Arena, name: str) -> None:
        self.program, self.arena, self.driver = program, arena, program.driver
        self.functions, sent = program.load(name), program.lowered.graph.sent
        words = max(at + ENTRY_WORDS for b, at in program.entries.items() if b.on_gpu or b in sent)
        table = arena.table[: THREADS * math.ceil(words / THREADS)]
        with torch.inference_mode(False):
            self.memory = torch.zeros(program.arena_bytes, dtype=torch.uint8, device=self.driver.device)
            self.mirror, self.mailbox = self.driver.mirror(table), self.driver.mailbox()
        self.table, self.verdict = table.data, self.mailbox.numpy().data
        self.table[MAILBOX] = self.mailbox.data_ptr()
        for buffer in sent:
            self.table[program.entries[buffer]] = arena.entry(buffer) + WORD
        self.ticket_at = program.entries[sent[0]] + 1
        self.stream = self.driver.stream()
        self.launched: Work | None = None  # the latest graph
        self.parts = [self._part(table, start) for start in range(0, len(table), THREADS)]

    def _part(self, table: np.ndarray, start: int) -> list[Any]:
        """Some words, what sends them, and what they were when last sent."""
        words, target = table[start : start + THREADS], _word(self.mirror.data_ptr() + WORD * start)
        return [words, self.driver.launcher(_receiver(self.driver), 1, [target, words], False), b""]

    def tensor(self, buffer: Buffer) -> torch.Tensor:
        start = self.program.offsets.get(buffer, 0)
        with torch.inference_mode(False):
            return self.memory[start : start + buffer.size * buffer.dtype.itemsize].view(buffer.dtype)

    def launches(self, stage: int, turn: int = 0) -> list[Work]:
        """A stage's kernels. Only ours let their successor start early, so the first waits in full."""
        arguments = [_word(value) for value in (self.mirror.data_ptr(), self.memory.data_ptr(), turn)]
        return [
            self.driver.launcher(self.functions[launch.name], launch.blocks, arguments, bool(index or turn))
            for index, launch in enumerate(self.program.stages.get(stage, ()))
        ]

    def begin(self) -> None:
        self.table[self.ticket_at] += 1
        if (stream := self.driver.stream()) != self.stream:
            self.driver.hand_on([self.memory, self.mirror])
            self.stream = stream

    def run(self, graph: Work) -> None:
        for part in self.parts:
            if (words := part[0].tobytes()) != part[2]:
                part[1]()
                part[2] = words
        self.launched = graph
        graph()

    def passed(self) -> bool:
        """Waits for the check, which is usually long before the end of the step."""
        verdict, good = self.verdict, 2 * self.table[self.ticket_at]
        while True:
            for _ in range(_LOOKS):
                if verdict[0] >= good:
                    return verdict[0] == good
            if self.driver.is_idle() and verdict[0] < good:
                raise RuntimeError("the GPU finished without giving its verdict")
