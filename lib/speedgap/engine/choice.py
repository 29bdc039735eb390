"""Builds the compiled candidates for one call, checks them against it, and picks the fastest."""

import ctypes
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from speedgap.checks.equality import Mismatch
from speedgap.engine import internals
from speedgap.engine.arena import Arena
from speedgap.engine.capture.trial import capture
from speedgap.engine.compiler import stock_kernels
from speedgap.engine.compiler.fusion import fuse
from speedgap.engine.compiler.lowering import Lowerer, views_in
from speedgap.engine.compiler.program import MOST_CHAINS, Compiler
from speedgap.engine.explanation import EAGER, Attempt, Candidate
from speedgap.engine.places import Checkpoint
from speedgap.engine.replay import Linker, Replay
from speedgap.engine.trace import MISS, MOST_PATHS, Operation, Trace, Unsupported, engine_module
from speedgap.engine.verification import verify

# A compiled path must beat eager by more than the noise in these short timings.
_WORTH_SWITCHING = 0.92
_TRIAL_SECONDS, _MOST_TRIALS = 0.1, 40
# Chains win near-ties, because they keep their speed when a virtual machine's cores are moved apart.
_FOR_CHAINS, _IN_CHAINS = 0.88, " in chains"
_LONGEST_CHAINED_CYCLES = 500_000


def worth_switching(seconds: float, eager_seconds: float) -> bool:
    return seconds <= _WORTH_SWITCHING * eager_seconds


@dataclass
class _Contender:
    name: str
    replay: Replay
    arena: Arena
    facts: dict[str, Any]
    outcome: tuple[Any, Checkpoint] | None = None
    seconds: float | None = None
    verdict: str = ""


class Contest:
    """`prepare` leaves no trace. Then the caller makes the real call, and `decide` judges against it."""

    def __init__(
        self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], compiled: set[int]
    ) -> None:
        """`compiled` identifies the programs that this function already has, to bound their number."""
        self.function, self.name, self.args, self.kwargs = function, name, args, kwargs
        self.compiled = compiled
        self.contenders: list[_Contender] = []
        self.trace = Trace()

    def _admit(self, identity: object) -> None:
        if len(self.compiled | {hash(identity)}) > MOST_PATHS:
            raise Unsupported(
                f"{MOST_PATHS} shapes or paths are compiled already; pad inputs to fewer shapes"
            )
        self.compiled.add(hash(identity))

    def _cpu_linkers(self) -> Iterator[tuple[str, Linker, int]]:
        lowered = Lowerer(self.trace).run()
        compiler = Compiler(lowered, fuse(lowered), self.name)
        self._admit(compiler.source)
        counts = compiler.thread_counts()
        # Chains reuse less memory, and large kernels gain more from being split.
        small = all(
            kernel.cycles(compiler.target.lanes) < _LONGEST_CHAINED_CYCLES for kernel in compiler.kernels
        )
        for threads, chains in [(n, False) for n in counts] + [
            (n, True) for n in counts if small and 1 < n <= MOST_CHAINS
        ]:
            name = f"compiled, {threads} thread{'s' * (threads > 1)}{_IN_CHAINS * chains}"
            program = compiler.program(threads, chains=chains)
            yield name, Linker(self.trace, lowered, program), program.kernels

    def _gpu_linkers(self) -> Iterator[tuple[str, Linker, int]]:
        self._admit(tuple((x.name, *(v.geometry for v in views_in(x.args))) for x in self.trace.operations))
        for name, stock in stock_kernels.choices(self.trace).items():
            lowered = Lowerer(self.trace, stock=stock).run()
            kernels = fuse(lowered)
            host = Compiler(lowered, kernels, self.name).program(1)
            linker = engine_module("gpu.replay").GpuLinker(self.trace, lowered, host, kernels, self.name)
            yield name, linker, linker.executor.program.launches

    def prepare(self) -> None:
        trace = self.trace = capture(self.function, self.args, self.kwargs)
        self.before = Checkpoint(trace.places.values())
        for name, linker, kernels in self._gpu_linkers() if trace.on_gpu else self._cpu_linkers():
            handed = [step.event for step in linker.lowered.handovers]
            facts = {
                "operations": len(trace.operations),
                "kernels": kernels,
                "left_to_pytorch": tuple({e.name: 0 for e in handed if isinstance(e, Operation)}),
            }
            contender = _Contender(name, linker.link(), linker.arena, facts)
            self.contenders.append(contender)
            try:
                result = contender.replay(self.args, self.kwargs)
                contender.outcome = None if result is MISS else (_frozen(result), _frozen_state(trace))
            finally:
                self.before.restore()
                contender.arena.release()

    def decide(
        self, result: Any, eager_seconds: float, call: int, started: float
    ) -> tuple[Replay | None, Attempt]:
        after = Checkpoint(self.trace.places.values())
        for contender in self.contenders:
            try:
                if contender.outcome is None:
                    raise Mismatch(
                        "it refused the call that it was made from: tensors that it changes may overlap"
                    )
                verify(contender.outcome, (result, after), stock_kernels.may_use_tf32(self.trace))
            except Mismatch as mismatch:
                contender.verdict = f"wrong: {mismatch}"
        right = [contender for contender in self.contenders if not contender.verdict]
        try:
            # The check has shown that the checkpoint covers the step, so it too can be repeated and undone.
            if right and not self.trace.effects:
                eager_seconds = min(
                    eager_seconds, self._time(lambda args, kwargs: self.function(*args, **kwargs))
                )
            for contender in right:
                contender.seconds = self._time(contender.replay)
                contender.arena.release()
        finally:
            if right:
                self.before.restore()
                after.restore()
        best = min(
            right, key=lambda c: (c.seconds or 0) * (_FOR_CHAINS if _IN_CHAINS in c.name else 1), default=None
        )
        if best and not worth_switching(best.seconds or 0, eager_seconds):
            best = None
        rows = [Candidate(EAGER, eager_seconds, "slower" if best else "chosen")]
        rows += [
            Candidate(c.name, c.seconds, c.verdict or ("chosen" if c is best else "not faster"))
            for c in self.contenders
        ]
        spent = time.perf_counter() - started
        attempt = Attempt(
            call, best.name if best else EAGER, tuple(rows), spent, **(best or self.contenders[0]).facts
        )
        if best:
            best.replay.__globals__["audible"] = True
            # The compiled step has memory of its own, so what the eager calls freed would only lie idle.
            if trim := internals.native_symbol("malloc_trim"):
                ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t)(trim)(0)
        return best.replay if best else None, attempt

    def _time(self, run: Callable[..., Any]) -> float:
        times: list[float] = []
        while len(times) < 2 - (sum(times) > 5 * _TRIAL_SECONDS) or (
            sum(times) < _TRIAL_SECONDS and len(times) < _MOST_TRIALS
        ):
            self.before.restore()
            self.trace.wait()
            start = time.perf_counter()
            run(self.args, self.kwargs)
            self.trace.wait()
            times.append(time.perf_counter() - start)
        return min(times)


def _frozen(value: Any) -> Any:
    """Copies of the tensors in `value`, which may be inputs that are about to be restored."""
    return internals.tree_map_only(
        torch.Tensor, lambda x: x if isinstance(x, torch.nn.Parameter) else x.detach().clone(), value
    )


def _frozen_state(trace: Trace) -> Checkpoint:
    state = Checkpoint(trace.places.values())
    state.saved = [
        (place, _frozen(value) if isinstance(value, torch.Tensor) else value) for place, value in state.saved
    ]
    return state
