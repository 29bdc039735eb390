"""Checks variants against each other, then times them in turns."""

import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from speedgap import frameworks
from speedgap.checks.equality import Agreement, check_equal, plain
from speedgap.optional import what_is_missing
from speedgap.timing.load import LoadMeter, is_busy
from speedgap.timing.results import Comparison, Timing
from speedgap.timing.sampling import Opening, RemoteSampler, Sampler, settle
from speedgap.timing.variant import Entry, FreshProcess, Variant

Check = bool | str | Callable[[Any, Any], object]

_FEWEST_ROUNDS, _USUAL_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 7, 200
# Settling and warming up, which each turn spends besides its block.
_TURN_OVERHEAD_SECONDS = 0.025


class BusyMachineWarning(UserWarning):
    """Other programs competed for the cores during a measurement."""


def compare(
    variants: Mapping[str, Entry],
    *,
    check: Check = False,
    steps: int = 1,
    seed: int | None = None,
    threads: int | None = None,
    seconds: float = 1.0,
    rounds: int | None = None,
    floor: float | None = None,
) -> Comparison:
    """Time callables without arguments against the first of them.

    check: True compares each variant's results with the first's; a name picks another reference, and a
        function `check(got, expected)`, given NumPy copies, replaces `check_equal`.
    steps: results are compared after the first call and after this many.
    seed: seeds Python's, NumPy's and PyTorch's global generators before each variant's first call.
    threads: every framework's budget; by default PyTorch's current count, or else the number of cores.
    seconds: roughly how long to sample each variant, unless `rounds` is given.
    floor: the least time that the work could take, to show beside the results.
    """
    _validate(variants, check, steps=steps, threads=threads, rounds=rounds, seconds=seconds)
    threads = threads or frameworks.default_threads()
    checked_steps = steps if check else 0
    with frameworks.thread_budget(threads), ExitStack() as workers:
        race = _Race()
        settle()
        for name, entry in variants.items():
            race.enter(name, entry, threads, workers, checked_steps, seed)
        if check:
            race.verify(check if isinstance(check, str) else next(iter(variants)), check)
        block_seconds = race.calibrate()
        meter = LoadMeter()
        for _ in range(rounds or _affordable_rounds(block_seconds, seconds)):
            race.run_round()
        other_load = meter.other_load()
    busy = is_busy(other_load, threads, len(meter.cores))
    result = Comparison(tuple(race.timings.values()), threads, other_load, busy, checked_steps, floor)
    if busy:
        warnings.warn(result.busy_note(), BusyMachineWarning, stacklevel=2)
    return result


def _validate(variants: Mapping[str, Entry], check: object, seconds: float, **counts: int | None) -> None:
    if not isinstance(variants, Mapping):
        raise TypeError(f"compare needs a dict of names and callables, got a {type(variants).__name__}")
    if not variants:
        raise ValueError("compare needs at least one variant")
    for name, entry in variants.items():
        if not isinstance(name, str):
            raise TypeError(f"variant names must be strings, got {name!r}")
        if not (callable(entry) or isinstance(entry, Variant | FreshProcess)):
            raise TypeError(
                f"variant {name!r} is a {type(entry).__name__}, not a callable: "
                "pass `lambda: f(x)`, not `f(x)`"
            )
    if isinstance(check, str) and check not in variants:
        raise ValueError(f"check={check!r} names no variant; there are {list(variants)}")
    if not seconds > 0:
        raise ValueError(f"seconds must be positive, got {seconds}")
    for name, count in counts.items():
        least = _FEWEST_ROUNDS if name == "rounds" else 1
        if count is not None and (not isinstance(count, int) or count < least):
            raise ValueError(f"{name} must be a whole number, at least {least}; got {count!r}")


def _affordable_rounds(block_seconds: list[float], seconds: float) -> int:
    turn = sum(block_seconds) / max(1, len(block_seconds)) + _TURN_OVERHEAD_SECONDS
    # Slow calls may overrun the budget tenfold to get a usable interval.
    fewest = max(_FEWEST_ROUNDS, min(_USUAL_FEWEST_ROUNDS, int(10 * seconds / turn)))
    return max(fewest, min(_MOST_ROUNDS, round(seconds / turn)))


def _judge(got: Opening, expected: Opening, check: Check) -> dict[str, Any]:
    """The status that a variant's results earn against the reference's."""
    agreements = []
    for step, theirs in expected.results.items():
        ours = got.results[step]
        try:
            if not callable(check) or check is check_equal:
                agreements.append(check_equal(ours, theirs, steps=step))
            elif (passed := check(plain(ours), plain(theirs))) is None or passed:
                agreements.append(passed if isinstance(passed, Agreement) else Agreement(1, 0.0))
            else:
                raise AssertionError("the check returned False")
        except AssertionError as mismatch:
            detail = f"at call {step}, {' '.join(str(mismatch).split())}"
            return {"status": "wrong", "detail": detail, "error": getattr(mismatch, "error", None)}
    error = max(agreement.error for agreement in agreements)
    if not any(agreement.values for agreement in agreements):
        return {"status": "unchecked", "detail": "it returns nothing to compare"}
    if lowered := agreements[0].lower_precision:
        return {"status": "changes_results", "detail": lowered, "error": error}
    return {"status": "verified", "detail": f"error {error:.0e}" if error else "", "error": error}


class _Race:
    """The variants still running, and what is known of each."""

    def __init__(self) -> None:
        self.samplers: dict[str, Sampler | RemoteSampler] = {}
        self.openings: dict[str, Opening] = {}
        self.timings: dict[str, Timing] = {}
        self.shuffler = random.Random()  # not the global generator, which the variants may rely on

    def note(self, name: str, **facts: Any) -> None:
        self.timings[name] = replace(self.timings[name], **facts)

    @contextmanager
    def surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.samplers.pop(name, None)
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            self.note(name, status="failed", detail=what_is_missing(cause) or cause, samples=())

    def enter(
        self, name: str, entry: Entry, threads: int, workers: ExitStack, steps: int, seed: int | None
    ) -> None:
        self.timings[name] = Timing(name, "unchecked")
        with self.surviving(name):
            sampler = (
                RemoteSampler(entry, threads, workers) if isinstance(entry, FreshProcess) else Sampler(entry)
            )
            opening = self.openings[name] = sampler.run("open", steps, seed)
            status = "changes_results" if opening.labels.pop("changes_results") else "unchecked"
            self.note(name, status=status, first_call=opening.first_call, **opening.labels)
            self.samplers[name] = sampler

    def verify(self, reference: str, check: Check) -> None:
        for name, opening in self.openings.items():
            if reference not in self.openings:
                self.note(name, detail=f"the reference, {reference!r}, failed")
                continue
            with self.surviving(name):
                facts = _judge(opening, self.openings[reference], check)
                if self.timings[name].status == "changes_results":
                    facts |= {"status": "changes_results", "detail": "on purpose"}
                elif name == reference and facts["status"] == "verified":
                    facts["detail"] = "the reference"
                self.note(name, **facts)
        self.openings.clear()

    def calibrate(self) -> list[float]:
        """Size each variant's block, and return the blocks' durations."""
        blocks = []
        for name, sampler in list(self.samplers.items()):
            with self.surviving(name):
                calls, seconds_per_call = sampler.run("calibrate")
                self.note(name, calls_per_sample=calls)
                blocks.append(calls * seconds_per_call)
        return blocks

    def run_round(self) -> None:
        # A fresh order each round keeps position and periodic noise from favouring a variant.
        for name in self.shuffler.sample(list(self.samplers), len(self.samplers)):
            with self.surviving(name):
                self.note(name, samples=(*self.timings[name].samples, self.samplers[name].run("sample")))
