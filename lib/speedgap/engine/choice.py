"""Builds the compiled candidates for one call, checks them against it, and picks the fastest."""

import ctypes
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from speedgap.checks.equality import Mismatch
from speedgap.engine import internals, platforms
from speedgap.engine.arena import Arena
from speedgap.engine.capture.trial import capture
from speedgap.engine.compiler import stock_kernels
from speedgap.engine.compiler.fusion import fuse
from speedgap.engine.compiler.lowering import Lowerer
from speedgap.engine.compiler.program import MOST_CHAINS, Compiler
from speedgap.engine.explanation import EAGER, Attempt, Candidate
from speedgap.engine.paths import Winner
from speedgap.engine.places import Checkpoint
from speedgap.engine.replay import Linker, Replay
from speedgap.engine.trace import MISS, Operation, Trace, Unsupported, engine_module
from speedgap.engine.verification import verify
from speedgap.interrupts import deliver_signals

# A compiled path must beat eager by more than the noise in these short timings.
_WORTH_SWITCHING = 0.92
_TRIAL_SECONDS, _MOST_TRIALS = 0.1, 40
# These win near-ties, because they keep more of their speed when a virtual machine's cores are moved apart.
_FOR_ONE_THREAD, _FOR_CHAINS = 0.82, 0.88
_LONGEST_CHAINED_CYCLES = 500_000
# Longer calls are timed well enough by the real ones.
_LONGEST_REPEATED_SECONDS = 0.25
# Of LLVM's input.
_LINES_A_SECOND = 10_000


def worth_switching(seconds: float, eager_seconds: float) -> bool:
    return seconds <= _WORTH_SWITCHING * eager_seconds


@dataclass
class _Contender:
    name: str
    replay: Replay
    arena: Arena
    facts: dict[str, Any]
    preference: float  # its time counts this many times over
    outcome: tuple[Any, Checkpoint] | None = None
    times: list[float] = field(default_factory=list)
    fault: str = ""

    @property
    def seconds(self) -> float | None:
        return min(self.times, default=None)

    @property
    def rank(self) -> float:
        return min(self.times) * self.preference


class Contest:
    """`prepare` leaves no trace. Then the caller makes the real call, and `decide` judges against it."""

    def __init__(
        self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], started: float
    ) -> None:
        platforms.require_working()
        self.function, self.name, self.args, self.kwargs = function, name, args, kwargs
        self.started, self.loaded = started, time.perf_counter()
        self.contenders: list[_Contender] = []
        self.trace = Trace()
        self.seconds_spent, self.lines_of_code, self.has_compiled = 0.0, 0, False

    @property
    def price(self) -> float:
        """What another contest may take: the engine is loaded by then, but its code may not be cached."""
        spent = self.seconds_spent or time.perf_counter() - self.started
        return max(spent - (self.loaded - self.started), self.lines_of_code / _LINES_A_SECOND)

    def _cpu_linkers(self) -> Iterator[tuple[str, Linker, int, float]]:
        lowered = Lowerer(self.trace).run()
        compiler = Compiler(lowered, fuse(lowered), self.name)
        self.lines_of_code = compiler.source.count("\n")
        counts = compiler.thread_counts()
        # Chains reuse less memory, and large kernels gain more from being split.
        longest = max((kernel.cycles(compiler.target.lanes) for kernel in compiler.kernels), default=0)
        small = longest < _LONGEST_CHAINED_CYCLES
        chained = [n for n in counts if small and 1 < n <= MOST_CHAINS]
        for threads, chains in [(n, False) for n in counts] + [(n, True) for n in chained]:
            deliver_signals()
            name = f"compiled, {threads} thread{'s' * (threads > 1)}{' in chains' * chains}"
            program = compiler.program(threads, chains=chains)
            preference = _FOR_CHAINS if chains else _FOR_ONE_THREAD if small and threads == 1 else 1
            yield name, Linker(self.trace, lowered, program), program.kernels, preference

    def _gpu_linkers(self) -> Iterator[tuple[str, Linker, int, float]]:
        for name, stock in stock_kernels.choices(self.trace).items():
            lowered = Lowerer(self.trace, stock=stock).run()
            kernels = fuse(lowered)
            host = Compiler(lowered, kernels, self.name).program(1)
            linker = engine_module("gpu.replay").GpuLinker(self.trace, lowered, host, kernels, self.name)
            yield name, linker, linker.executor.program.launches, 1

    def prepare(self) -> None:
        trace = self.trace = capture(self.function, self.args, self.kwargs)
        for name, linker, kernels, preference in self._gpu_linkers() if trace.on_gpu else self._cpu_linkers():
            handed = [step.event for step in linker.lowered.handovers]
            facts = {
                "operations": len(trace.operations),
                "kernels": kernels,
                "left_to_pytorch": tuple({e.name: 0 for e in handed if isinstance(e, Operation)}),
            }
            self.contenders.append(_Contender(name, linker.link(), linker.arena, facts, preference))
            self.has_compiled = True
        deliver_signals()
        self.before = Checkpoint(trace.places.values())
        for contender in self.contenders:
            try:
                result = contender.replay(self.args, self.kwargs)
                contender.outcome = None if result is MISS else (_frozen(result), _frozen_state(trace))
            finally:
                self.before.restore()
                contender.arena.release()
        trace.wait()
        self.seconds_spent = time.perf_counter() - self.started

    def decide(
        self, result: Any, real_seconds: float, call: int, started: float
    ) -> tuple[Winner | None, Attempt]:
        """`real_seconds` is the quickest of the real calls."""
        after = Checkpoint(self.trace.places.values())
        right = [contender for contender in self.contenders if self._passes(contender, (result, after))]
        eager_times = self._race(right, after, real_seconds) if right else [real_seconds]
        faster = [c for c in right if worth_switching(min(c.times), min(eager_times))]
        best = min(faster, key=lambda contender: contender.rank, default=None)
        rows = [Candidate(EAGER, min(eager_times), "slower" if best else "chosen")]
        rows += [Candidate(c.name, c.seconds, _verdict(c, best, right)) for c in self.contenders]
        facts = (best or self.contenders[0]).facts
        # Machine code has a finalizer. Run later by the collector, it could swallow a signal's exception.
        for loser in (contender for contender in self.contenders if contender is not best):
            loser.replay.__globals__.clear()
            del loser.arena.program
        self.seconds_spent = time.perf_counter() - started
        attempt = Attempt(call, best.name if best else EAGER, tuple(rows), self.seconds_spent, **facts)
        if not best:
            return None, attempt
        best.replay.__globals__["audible"] = True
        # The compiled step has memory of its own, so what the eager calls freed would only lie idle.
        if trim := internals.native_symbol("malloc_trim"):
            ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t)(trim)(0)
        usual = statistics.median_low(best.times), statistics.median_low(eager_times)
        return Winner(best.replay, *usual, self.trace.on_gpu), attempt

    def _passes(self, contender: _Contender, real: tuple[Any, Checkpoint]) -> bool:
        try:
            if contender.outcome is None:
                raise Mismatch(
                    "it refused the call that it was made from: tensors that it changes may overlap"
                )
            verify(contender.outcome, real, self.trace, stock_kernels.may_use_tf32(self.trace))
        except Mismatch as mismatch:
            contender.fault = f"wrong: {mismatch}"
        contender.outcome = None
        return not contender.fault

    def _race(self, right: list[_Contender], after: Checkpoint, real_seconds: float) -> list[float]:
        """Times the candidates, and returns the eager times."""
        try:
            # The check has shown that the checkpoint covers the step, so it too can be repeated and undone.
            repeats = not self.trace.effects and real_seconds < _LONGEST_REPEATED_SECONDS
            times = self._time(lambda args, kwargs: self.function(*args, **kwargs)) if repeats else []
            for contender in right:
                contender.times = self._time(contender.replay)
                contender.arena.release()
        finally:
            self.before.restore()
            after.restore()
        return [*times, real_seconds]

    def _time(self, run: Callable[..., Any]) -> list[float]:
        times: list[float] = []
        while len(times) < 2 - (sum(times) > 5 * _TRIAL_SECONDS) or (
            sum(times) < _TRIAL_SECONDS and len(times) < _MOST_TRIALS
        ):
            self.before.restore()
            self.trace.wait()
            start = time.perf_counter()
            result = run(self.args, self.kwargs)
            self.trace.wait()
            times.append(time.perf_counter() - start)
            if result is MISS:
                raise Unsupported("its own call changes something that the next one depends on")
        return times


def _verdict(contender: _Contender, best: _Contender | None, right: list[_Contender]) -> str:
    if contender.fault or not best:
        return contender.fault or "not faster"
    if contender is not best:
        return "not faster" if min(contender.times) >= min(best.times) else "less steady"
    quickest = min(min(other.times) for other in right)
    return "chosen" if min(best.times) == quickest else "chosen: nearly as fast, and steadier"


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
