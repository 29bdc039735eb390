"""Joins a step's GPU kernels into as few launches as their order allows.

Kernels that do not need each other share a launch, each with its own range of blocks. Kernels of one block
can also follow each other inside a launch, since a barrier is enough to order them.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

from speedgap.engine.compiler import machine_code
from speedgap.engine.compiler.fusion import ONCE, Kernel
from speedgap.engine.compiler.ir import Function, Index
from speedgap.engine.compiler.lowering import Lowered
from speedgap.engine.compiler.memory import lasting_buffers, lay_out
from speedgap.engine.compiler.schedule import Phase, in_order
from speedgap.engine.compiler.values import Buffer
from speedgap.engine.gpu import driver
from speedgap.engine.gpu.driver import THREADS
from speedgap.engine.gpu.nests import BlockNest, Map, Reduction, Transposition
from speedgap.engine.gpu.tiles import Product
from speedgap.engine.trace import Unsupported

# Words of the table, beside the host's: the host's mailbox, the verdict, and a repeated program's progress.
MAILBOX, DEPARTED, FIRST_PASS = 3, 4, 5
_NESTS = {"map": Map, "reduce": Reduction, "transpose": Transposition, "product": Product, "dots": Product}
_LONGEST_CHAIN, _MOST_IN_A_LAUNCH = 5, 48
# A kernel that fills the GPU this many times gains nothing from company, and would share its registers.
_WAVES_ALONE = 8
_MOST_LINES = 400_000
_COMPLAINT = "an index is out of range"

Chain = list[Kernel]


@dataclass(frozen=True)
class Launch:
    name: str
    blocks: int


class GpuProgram:
    def __init__(self, lowered: Lowered, kernels: list[Kernel], entries: dict[Buffer, int]) -> None:
        self.lowered, self.entries, self.driver = lowered, entries, driver.current()
        self.kernels = [kernel for kernel in kernels if kernel.on_gpu]
        self.flags = [flag.buffer for flag in lowered.graph.failures if flag.buffer.on_gpu]
        # Only a branch makes the host wait. A bad index ends the process later, as in eager PyTorch.
        self.guarded = not lowered.graph.branches.isdisjoint(self.flags)
        self.nests = {kernel: self._nest(kernel) for kernel in self.kernels if kernel.nodes}
        self.definitions: dict[str, str] = {}  # equal functions share one
        self.declarations: set[str] = set()
        levels = self._levels()
        phases = {
            stage: [Phase([(kernel, None) for chain in level for kernel in chain]) for level in own]
            for stage, own in levels.items()
        }
        self.offsets, self.arena_bytes = lay_out(phases, lasting_buffers(lowered, self.kernels, True))
        self.stages = {
            stage: [self._launch(chains, stage) for level in own for chains in self._parted(level)]
            for stage, own in levels.items()
        }
        self.launches = sum(map(len, self.stages.values()))
        self.source = self._source()

    def _nest(self, kernel: Kernel) -> BlockNest:
        nest = _NESTS[kernel.kind](kernel, self.flags, self.driver.processors)
        nest.write()
        return nest

    def _blocks(self, kernel: Kernel) -> int:
        return self.nests[kernel].blocks if kernel.nodes else 1

    def _levels(self) -> dict[int, list[list[Chain]]]:
        """For each stage, the levels whose chains do not need each other."""
        stages: dict[int, list[list[Chain]]] = defaultdict(list)
        placed: dict[Kernel, tuple[int, Chain]] = {}
        for kernel in in_order(self.kernels):
            levels = stages[kernel.stage]
            earlier = [placed[other] for other in kernel.after if other.stage == kernel.stage]
            index = max((level for level, _ in earlier), default=-1)
            latest = [c for c in levels[index] if any(c is chain for _, chain in earlier)] if earlier else []
            chain = [*(other for chain in latest for other in chain), kernel]
            if latest and len(chain) <= _LONGEST_CHAIN and all(self._blocks(k) == 1 for k in chain):
                levels[index] = [other for other in levels[index] if other not in latest]
            else:
                index, chain = index + 1, [kernel]
            if index == len(levels):
                levels.append([])
            levels[index].append(chain)
            placed |= dict.fromkeys(chain, (index, chain))
        return dict(stages)

    def _parted(self, level: list[Chain]) -> list[list[Chain]]:
        """A level's launches. Long chains get the first blocks, so that they start first."""
        alone = [c for c in level if self._blocks(c[0]) > _WAVES_ALONE * self.driver.processors]
        rest = sorted((chain for chain in level if chain not in alone), key=len, reverse=True)
        shared = [rest[start : start + _MOST_IN_A_LAUNCH] for start in range(0, len(rest), _MOST_IN_A_LAUNCH)]
        return [*shared, *([chain] for chain in alone)]

    def _define(self, prefix: str, text: str, code: Function) -> str:
        self.declarations |= code.declarations
        return self.definitions.setdefault(f"{text} {code.body()}", f"{prefix}{len(self.definitions)}")

    def _launch(self, chains: list[Chain], stage: int) -> Launch:
        code, start = Function(), 0
        table, arena = (code.let(f"addrspacecast ptr addrspace(1) %{n}s to ptr") for n in ("entrie", "byte"))
        block, thread = (code.call("i32", f"llvm.nvvm.read.ptx.sreg.{n}.x") for n in ("ctaid", "tid"))
        done: Index = 0
        if self.lowered.repeated and stage != ONCE:
            done = code.integer("add", "%pass", code.get("i64", code.at("i64", table, FIRST_PASS)))

        def pointer(buffer: Buffer) -> str:
            if buffer.kind == "temporary":
                return code.at("i8", arena, self.offsets[buffer])
            first, second = (code.at("i64", table, self.entries[buffer] + word) for word in (0, 1))
            if not buffer.on_gpu:
                return second
            memory = code.let(f"addrspacecast ptr addrspace(1) {code.get('ptr addrspace(1)', first)} to ptr")
            return code.at("i8", memory, done and code.integer("mul", code.get("i64", second), done))

        for chain in chains:
            own, start = code.let(f"sub i32 {block}, {start}"), start + self._blocks(chain[0])
            with code.when(code.let(f"icmp ult i32 {block}, {start}")):
                place = [("i64", code.let(f"zext i32 {number} to i64")) for number in (own, thread)]
                # The table does not change, so it can be read while the launch before this one ends.
                buffers = [
                    b for k in chain for b in k.buffers or [*self.flags, self.lowered.graph.ticket.buffer]
                ]
                pointers = {buffer: pointer(buffer) for buffer in dict.fromkeys(buffers)}
                if self.driver.generation >= 90:
                    for step in ("wait", "launch_dependents"):
                        code.do(f'call void asm sideeffect "griddepcontrol.{step};", "~{{memory}}"()')
                self._run(code, chain, table, pointers, place)
                code.do(f"ret void\n{code.fresh('unreachable')}:")
        code.do("ret void")
        shared = max((self.nests[k].shared_bytes for chain in chains for k in chain if k.nodes), default=0)
        code.lines = [line.replace("@shared", f"@shared{shared}") for line in code.lines]
        head = "(ptr addrspace(1) %entries, ptr addrspace(1) %bytes, i64 %pass)"
        bounds = f'"nvvm.maxntid"="{THREADS}" "nvvm.minctasm"="2"'
        return Launch(self._define("launch", f"{head} {bounds}", code), start)

    def _run(
        self,
        code: Function,
        chain: Chain,
        table: str,
        pointers: dict[Buffer, str],
        place: list[tuple[str, str]],
    ) -> None:
        shared = code.let("addrspacecast ptr addrspace(3) @shared to ptr")
        for position, kernel in enumerate(chain):
            sections = self.nests[kernel].sections if kernel.nodes else [self._check()]
            buffers = kernel.buffers or [self.lowered.graph.ticket.buffer, *self.flags]
            arguments = [*(("ptr", pointers[b]) for b in buffers), ("ptr", shared if kernel.nodes else table)]
            parameters = "".join(f"ptr noalias %p{index}, " for index in range(len(buffers)))
            commits = self.guarded and any(not other.nodes for other in kernel.after)
            for section in sections:
                if position or section is not sections[0]:
                    code.call("void", "llvm.nvvm.barrier0")
                wanted = "true"
                if commits and section is sections[-1]:
                    wanted = code.integer("icmp eq", code.get("i64", code.at("i64", table, DEPARTED)), 0)
                head = f"({parameters}ptr %shared, i64 %block, i64 %thread) alwaysinline"
                with code.when(wanted):
                    listed = ", ".join(f"{kind} {value}" for kind, value in (*arguments, *place))
                    code.do(f"call void @{self._define('section', head, section)}({listed})")

    def _check(self) -> Function:
        """Takes the ticket and the flags, and the table in place of shared memory."""
        code = Function()
        with code.when(code.integer("icmp eq", "%thread", 0)):
            ticket, raised = code.get("i64", "%p0"), "false"
            for index in range(1, 1 + len(self.flags)):
                this = code.integer("icmp eq", code.get("i64", f"%p{index}"), ticket)
                raised = code.let(f"or i1 {raised}, {this}")
            if self.guarded:
                code.put(
                    "i64",
                    departed := code.let(f"zext i1 {raised} to i64"),
                    code.at("i64", "%shared", DEPARTED),
                )
                mailbox = code.get("ptr", code.at("i64", "%shared", MAILBOX))
                code.do(f"store volatile i64 {code.affine(0, [(ticket, 2), (departed, 1)])}, ptr {mailbox}")
            else:
                with code.when(raised):
                    text, place = (
                        ("ptr", code.let(f"addrspacecast ptr addrspace(1) @{n} to ptr"))
                        for n in ("complaint", "place")
                    )
                    code.call("void", "__assertfail", text, place, ("i32", 0), place, ("i64", 1))
        code.do("ret void")
        return code

    def _source(self) -> str:
        functions = [
            f"define {'ptx_kernel' if name.startswith('launch') else 'internal'} void @{name}{text}"
            for text, name in self.definitions.items()
        ]
        sizes = sorted({int(size) for text in functions for size in re.findall(r"@shared(\d+)", text)})
        memory = [f"@shared{n} = internal addrspace(3) global [{n or 1} x i8] undef, align 16" for n in sizes]
        for name, text in (("complaint", _COMPLAINT), ("place", "speedgap")):
            memory.append(f'@{name} = internal addrspace(1) constant [{len(text) + 1} x i8] c"{text}\\00"')
        source = "\n".join(
            [f"; sm_{self.driver.generation}", *sorted(self.declarations), *memory, *functions]
        )
        if source.count("\n") > _MOST_LINES:
            raise Unsupported("compiling it would take over a minute; accelerate a smaller part of it")
        return source

    def load(self, name: str) -> dict[str, object]:
        machine_code.announce(self.source, name)
        return self.driver.load(self.source, [x.name for launches in self.stages.values() for x in launches])
