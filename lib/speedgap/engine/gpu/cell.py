"""`scan` on a GPU: CUDA graphs of many steps each, and cuBLAS for the products over the whole sequence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from speedgap.engine.arena import Arena
from speedgap.engine.compiler.fusion import ONCE, Kernel
from speedgap.engine.compiler.program import Compiler
from speedgap.engine.gpu import driver
from speedgap.engine.gpu.executor import Executor
from speedgap.engine.gpu.program import FIRST_PASS, GpuProgram
from speedgap.engine.scan.repeated import Repeated, Track
from speedgap.engine.scan.sequence import CompiledCell
from speedgap.engine.scan.storage import Sequences, as_matrix
from speedgap.engine.scan.whole import Rows, WholeProduct
from speedgap.engine.trace import ALIGNMENT, Block, Unsupported

# Any length is a sum of these, so none is compiled in.
_PASSES_A_GRAPH = (64, 32, 16, 8, 4, 2, 1)


class GpuLoop(Repeated):
    def _compile(self, kernels: list[Kernel], blocks: list[Block], name: str) -> None:
        moving_on_host = any(not buffer.steady and not buffer.on_gpu for buffer in self.buffers)
        if moving_on_host or any(kernel.stage != ONCE and not kernel.on_gpu for kernel in kernels):
            raise Unsupported("a part of each step runs on the CPU; keep its tensors on the GPU")
        host = Compiler(self.lowered, kernels, name).program(1)
        self._use(Arena(host))
        executor = self.executor = Executor(GpuProgram(self.lowered, kernels, host.entries), self.arena, name)
        self.description, self.kernels = "CUDA graphs", len(executor.program.stages[0])
        self.aligned = [n for n, buffer in enumerate(self.buffers) if buffer.on_gpu and buffer.aligned]
        once = executor.launches(ONCE)
        self.once = once and executor.driver.record(once, False)
        passes = [executor.launches(0, turn) for turn in range(_PASSES_A_GRAPH[0])]
        self.graphs = {
            count: executor.driver.record([x for launches in passes[:count] for x in launches], False)
            for count in _PASSES_A_GRAPH
        }

    def run(self, passes: int, tracks: Sequence[Any]) -> bool:
        if any(tracks[index][0] % ALIGNMENT for index in self.aligned):
            return False
        executor, done = self.executor, 0
        self._place(tracks)
        executor.begin()
        for stage in self.stages:
            stage(self.arena.table_address)
        if self.once:
            executor.run(self.once)
        for count, graph in self.graphs.items():
            while done + count <= passes:
                self.table[FIRST_PASS] = done
                executor.run(graph)
                done += count
        if not executor.program.guarded:
            return True
        executor.driver.wait()  # a flag stays raised, so the last step's verdict covers them all
        return executor.passed()


class GpuSequences(Sequences):
    def __init__(self, examples: Sequence[Tensor], row_widths: Sequence[int]) -> None:
        super().__init__(examples, row_widths)
        self.driver = driver.current()

    def lease(self, length: int) -> Tensor:
        return torch.empty(self.offsets(length)[-1], dtype=torch.uint8, device=self.driver.device)

    def clear_margins(self, tracks: list[Track], length: int) -> None:
        """Nothing reads them, since cuBLAS takes any number of rows."""

    def clear(self, start: int, size: int) -> None:
        self.driver.clear(start, size)

    def move(self, target: int, source: int, size: int) -> None:
        self.driver.move(target, source, size)


class LibraryProduct(WholeProduct):
    def compile(self, name: str) -> None:
        """There is nothing to compile."""

    def run(self, length: int, narrow: Rows, wide: Rows, weight: Tensor) -> None:
        rows, geometry = length * self.rows_a_step, self.piece.matrix
        pairs = zip((narrow, wide), self.widths, strict=True)
        sides = [as_matrix(memory, start, rows, width, self.dtype) for (memory, (start, _)), width in pairs]
        matrix = weight.detach().as_strided(
            geometry.shape, geometry.strides, weight.storage_offset() + geometry.offset
        )
        with torch.autocast(weight.device.type, enabled=False):
            self.role.apply(sides[0], sides[1], matrix)


class GpuCell(CompiledCell):
    loop, sequences, product = GpuLoop, GpuSequences, LibraryProduct
