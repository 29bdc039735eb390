"""Links a trace whose tensors are on a GPU. Whatever lies between two needs of the host is one CUDA graph."""

from functools import partial

import torch

from speedgap.engine import internals, runtime
from speedgap.engine.compiler.fusion import Kernel
from speedgap.engine.compiler.lowering import Handover, Lowered
from speedgap.engine.compiler.program import Program
from speedgap.engine.compiler.values import Buffer
from speedgap.engine.gpu.driver import Work
from speedgap.engine.gpu.executor import Executor
from speedgap.engine.gpu.program import GpuProgram
from speedgap.engine.replay import Instruction, Linker
from speedgap.engine.trace import ALIGNMENT, Block, Geometry, Operation, Result, Trace, Unsupported


class GpuLinker(Linker):
    def __init__(
        self, trace: Trace, lowered: Lowered, host: Program, kernels: list[Kernel], name: str
    ) -> None:
        super().__init__(trace, lowered, host)
        self.executor = Executor(GpuProgram(lowered, kernels, host.entries), self.arena, name)
        self.touched = {buffer for kernel in kernels if kernel.on_gpu for buffer in kernel.buffers}
        host.touched.update(self.touched)
        self.work: list[Work] = []  # for the next graph
        self.before: list[Instruction] = []  # what the host does before launching it
        self.draws = False
        # An assignment comes first, since no interruption can come before it.
        self.lines += [f"{self.name(self.executor)}.launched = None", f"{self.name(self.executor.begin)}()"]
        if any(step.captured for step in lowered.handovers):
            settings = f"{self.name(internals.gpu_precisions)}() != {internals.gpu_precisions()}"
            self.lines.append(f"if {settings}: raise Miss")

    def device_of(self, block: Block) -> torch.device:
        return self.executor.driver.device if block.on_gpu else super().device_of(block)

    def tensor(self, buffer: Buffer) -> torch.Tensor:
        return self.executor.tensor(buffer) if buffer.on_gpu else super().tensor(buffer)

    def reuses(self, result: Result) -> bool:
        """A caller may let go of a tensor that another stream still reads, and only the allocator is told."""
        is_gradient = any(line.endswith(f".grad = {result.name}") for line in self.trace.finish)
        return is_gradient or not result.view.block.on_gpu

    def add_stage(self) -> None:
        self.work += self.executor.launches(self.stage)
        self.before += self.next_kernels()

    def reach(self, handover: Handover) -> None:
        if not handover.captured:
            super().reach(handover)
            return
        self.add_stage()
        self.work.append(partial(self.capture, "\n".join(self.hand_over(handover)), handover))
        self.draws |= isinstance(handover.event, Operation) and handover.event.generator is not None
        # PyTorch's kernel keeps the addresses that it was captured with.
        for block in (block for block in handover.passes.values() if block.origin == "input"):
            entry = self.arena.entry(self.lowered.buffers[block])
            self.before.append((runtime.SAME_WORD, [entry, block.tensor.data_ptr()]))

    def capture(self, source: str, handover: Handover) -> None:
        with torch.no_grad():
            exec(source, self.names)
        for block in handover.gives.values():
            tensor = self.names[block.name]
            if (
                Geometry(tuple(tensor.shape), tensor.stride()) != block.geometry
                or tensor.data_ptr() % ALIGNMENT
            ):
                raise Unsupported(
                    "one of PyTorch's kernels lays out its result differently from call to call"
                )
            self.executor.table[self.program.entries[self.lowered.buffers[block]]] = tensor.data_ptr()

    def run_stage(self, last: bool = False) -> None:
        self.add_stage()
        self.unbound = [block for block in self.unbound if not (block.fixed and block.origin == "computed")]
        buffers = [self.lowered.buffers[block] for block in self.unbound]
        aligned = [self.arena.entry(b) for b in buffers if b.on_gpu and b.aligned and b in self.touched]
        plan, arguments = self.bindings()
        self.follow([*plan, (runtime.ALIGNED, aligned), *self.separation() * last, *self.before], arguments)
        graph = self.executor.driver.record(self.work, self.draws) if self.work else None
        if graph:
            self.lines.append(f"{self.name(self.executor.run)}({self.name(graph)})")
        self.work, self.before, self.draws = [], [], False
        if last:
            self.commit_on_host(graph)

    def commit_on_host(self, last_graph: Work | None) -> None:
        """Once launched, a graph commits the GPU's half, so the host's must follow even if interrupted."""
        executor = self.name(self.executor)
        passed = f"{executor}.passed()" if self.executor.program.guarded else "True"
        commit = self.name(runtime.builtin([*self.next_kernels(), *self.advances()], self.referents))
        self.lines.append(f"if not ({passed} and {commit}()): raise Miss")
        if last_graph:
            halfway = f"begun and not committed.value and {executor}.launched is {self.name(last_graph)}"
            self.recovery.append(f"if {halfway} and {passed}: {commit}()")
