"""Joins kernels into one function a stage, which runs them on PyTorch's own OpenMP threads."""

import platform
from dataclasses import dataclass

from speedgap.engine.compiler import machine_code, openmp
from speedgap.engine.compiler.fusion import ONCE, Kernel
from speedgap.engine.compiler.ir import Function, Index
from speedgap.engine.compiler.loops import Nest, Transposition
from speedgap.engine.compiler.lowering import Lowered
from speedgap.engine.compiler.memory import lasting_buffers, lay_out
from speedgap.engine.compiler.schedule import Phase, schedule, schedule_chains, worth_sharing
from speedgap.engine.compiler.tiles import Dots, Product
from speedgap.engine.compiler.values import Buffer
from speedgap.engine.trace import Unsupported

# Words of the table that a stage receives. Each counter of progress has a cache line to itself.
MOST_CHAINS = 4
ARENA, PASSED, PASSES, *_COUNTERS, FIRST_ENTRY = 0, 1, 2, *range(8, 8 * (MOST_CHAINS + 2), 8)
# A tensor's entry is its memory, then its TensorImpl or, in a repeated program, its step in bytes a pass.
# A number for the GPU stands in the second word, at which the first then points.
ENTRY_WORDS = 2
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
# After this many looks a waiting thread gives way, in case its partner has no core.
_SPINS = 2000
# LLVM takes about a second for 10,000 lines.
_MOST_LINES = 250_000


@dataclass(frozen=True)
class Program:
    threads: int
    kernels: int
    stages: dict[int, int]  # the address of each stage that has work
    offsets: dict[Buffer, int]
    arena_bytes: int
    entries: dict[Buffer, int]
    touched: set[Buffer]
    owner: object  # keeps the machine code alive


class Compiler:
    """Compiles a lowered step's kernels once, and a driver for each thread count."""

    def __init__(self, lowered: Lowered, kernels: list[Kernel], name: str) -> None:
        self.name = name
        self.lowered, self.target = lowered, machine_code.target()
        self.kernels = kernels = [kernel for kernel in kernels if not kernel.on_gpu]
        # A GPU is sent the parts of the table that changed, so like entries stand together.
        ranks = {buffer: 1 + block.fixed if buffer.on_gpu else 3 for block, buffer in lowered.buffers.items()}
        ranks |= {buffer: 1 if buffer.on_gpu else 3 for buffer in lowered.results}
        ranks |= dict.fromkeys(lowered.graph.sent, 0)
        bound = sorted((buffer for buffer in ranks if buffer.kind == "bound"), key=ranks.__getitem__)
        self.entries = {buffer: FIRST_ENTRY + ENTRY_WORDS * index for index, buffer in enumerate(bound)}
        self.declarations: set[str] = set()
        self.definitions: dict[str, str] = {}  # equal kernels share one
        self.names = {kernel: self._define(kernel) for kernel in kernels if kernel.nodes}
        parts = [f"define void @{symbol}{text}" for text, symbol in self.definitions.items()]
        self.source = "\n".join([*sorted(self.declarations), *parts])
        if self.source.count("\n") > _MOST_LINES:
            raise Unsupported("compiling it would take over a minute; accelerate a smaller part of it")

    @property
    def can_use_threads(self) -> bool:
        return any(worth_sharing(kernel, self.target.lanes) for kernel in self.kernels)

    def _define(self, kernel: Kernel) -> str:
        lanes = self.target.lanes
        if kernel.kind in ("product", "dots"):
            nest: Nest = (Product if kernel.kind == "product" else Dots)(kernel, lanes, self.target.registers)
        else:
            nest = (Transposition if kernel.kind == "transpose" else Nest)(kernel, lanes)
        nest.write()
        nest.code.do("ret void")
        self.declarations |= nest.code.declarations
        pointers = "".join(f"ptr noalias {pointer}, " for pointer in nest.pointers.values())
        text = f"({pointers}i64 %part, i64 %parts) {_ATTRIBUTES} {nest.code.body()}"
        return self.definitions.setdefault(text, f"kernel{len(self.definitions)}")

    def thread_counts(self) -> list[int]:
        most = openmp.most_threads() if self.can_use_threads else 1
        return sorted({min(count, most) for count in (1, 2, 4, 8, most)})

    def program(self, threads: int, *, chains: bool = False) -> Program:
        stages = (schedule_chains if chains else schedule)(self.kernels, threads, self.target.lanes)
        offsets, size = lay_out(stages, lasting_buffers(self.lowered, self.kernels, False))
        functions: dict[str, Function] = {}
        for stage, phases in stages.items():
            shared = chains or (threads > 1 and any(k.nodes and t is None for p in phases for k, t in p.work))
            functions[f"void @body{stage}(ptr %table)"] = self._body(
                phases, offsets, shared, self.lowered.repeated and stage != ONCE
            )
            functions[f"i64 @stage{stage}(ptr %table)"] = _entry(f"@body{stage}", threads if shared else 1)
        if threads > 1:
            functions["void @reach(ptr %counter, i64 %wanted) noinline"] = _wait()
        declarations = {line for code in functions.values() for line in code.declarations}
        parts = [f"define {head} {code.body()}" for head, code in functions.items()]
        driver = "\n".join([*sorted(line for line in declarations if "@reach" not in line), *parts])
        if self.source and not self.lowered.on_gpu:
            machine_code.announce(self.source, self.name)
        library, starts = machine_code.load([self.source, driver], [f"stage{stage}" for stage in stages])
        addresses = dict(zip(stages, starts, strict=True))
        touched = {buffer for kernel in self.kernels for buffer in kernel.buffers}
        touched |= {self.lowered.buffers[b] for step in self.lowered.handovers for b in step.passes.values()}
        return Program(threads, len(self.names), addresses, offsets, size, self.entries, touched, library)

    def _body(self, phases: list[Phase], offsets: dict[Buffer, int], shared: bool, repeats: bool) -> Function:
        code = Function()
        arena = code.get("ptr", code.at("i64", "%table", ARENA))
        part: Index = code.let(f"zext i32 {code.call('i32', 'omp_get_thread_num')} to i64") if shared else 0
        parts: Index = code.let(f"zext i32 {code.call('i32', 'omp_get_num_threads')} to i64") if shared else 1

        def pointer(buffer: Buffer) -> str:
            if buffer.kind == "bound":
                start, step = (code.at("i64", "%table", self.entries[buffer] + word) for word in (0, 1))
                moved = code.integer("mul", code.get("i64", step), done) if repeats else 0
                return code.at("i8", code.get("ptr", start), moved)
            return code.at("i8", arena, offsets[buffer])

        def run(kernel: Kernel, *share: Index) -> None:
            arguments = [("ptr", pointer(buffer)) for buffer in kernel.buffers]
            code.call("void", self.names[kernel], *arguments, *(("i64", value) for value in share))

        def counter(thread: int) -> str:
            return code.at("i64", "%table", _COUNTERS[thread])

        flags = [flag.buffer for flag in self.lowered.graph.failures]
        awaited = {number for phase in phases for number in (phase.waits or {}).values()}
        with code.loop(0, code.get("i64", code.at("i64", "%table", PASSES)) if repeats else 1) as done:
            for number, phase in enumerate(phases, 1):
                for kernel, thread in phase.work:
                    mine = (
                        "true"
                        if thread is None
                        else code.integer("icmp eq", part, code.integer("urem", thread, parts))
                    )
                    with code.when(mine):
                        for other, wanted in (phase.waits or {}).items():
                            code.call("void", "reach", ("ptr", counter(other)), ("i64", wanted))
                        if not kernel.nodes:
                            self._check(code, [pointer(flag) for flag in flags if not flag.on_gpu])
                        else:
                            run(kernel, *((part, parts) if thread is None else (0, 1)))
                        if number in awaited and thread is not None:
                            code.do(f"store atomic i64 {number}, ptr {counter(thread)} release, align 8")
                if shared and phase.waits is None and (repeats or phase is not phases[-1]):
                    # Arrivals only count up, so the nth barrier opens at n times the number of threads.
                    code.let(f"atomicrmw add ptr {counter(0)}, i64 1 acq_rel")
                    everyone = code.integer("mul", parts, code.affine(number, [(done, len(phases))]))
                    code.call("void", "reach", ("ptr", counter(0)), ("i64", everyone))
        code.do("ret void")
        return code

    @staticmethod
    def _check(code: Function, flags: list[str]) -> None:
        """Every thread reads the same flags, so all of them leave or none does."""
        for flag in flags:
            with code.when(code.let(f"icmp ne i8 {code.get('i8', flag)}, 0")):
                code.put("i64", 0, code.at("i64", "%table", PASSED))
                code.do(f"ret void\n{code.fresh('unreachable')}:")


def _entry(body: str, threads: int) -> Function:
    code = Function()
    passed = code.at("i64", "%table", PASSED)
    code.put("i64", 1, passed)
    if threads > 1:
        for counter in _COUNTERS:
            code.put("i64", 0, code.at("i64", "%table", counter))
        allowed = code.call(
            "i32", "llvm.smin.i32", ("i32", code.call("i32", "omp_get_max_threads")), ("i32", threads)
        )
        code.call("void", "GOMP_parallel", ("ptr", body), ("ptr", "%table"), ("i32", allowed), ("i32", 0))
    else:
        code.do(f"call void {body}(ptr %table)")
    code.do(f"ret i64 {code.get('i64', passed)}")
    return code


def _wait() -> Function:
    code = Function()
    with code.loop(0, 2**62) as looks:
        reached = code.let("load atomic i64, ptr %counter acquire, align 8")
        with code.when(code.integer("icmp sge", reached, "%wanted")):
            code.do(f"ret void\n{code.fresh('unreachable')}:")
        if platform.machine() == "x86_64":
            code.call("void", "llvm.x86.sse2.pause")
        with code.when(code.integer("icmp sgt", looks, _SPINS)):
            code.call("i32", "sched_yield")
    code.do("ret void")
    return code
