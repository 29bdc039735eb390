"""Checks variants against each other, then times them in turns."""

import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from speedgap import frameworks
from speedgap.optional import what_is_missing
from speedgap.timing.budget import FEWEST_ROUNDS, Budget, Pair
from speedgap.timing.load import LoadMeter, is_busy
from speedgap.timing.referee import Check, Referee
from speedgap.timing.results import Comparison, Timing
from speedgap.timing.sampling import WARM_CALLS, Opening, RemoteSampler, Sampler, settle
from speedgap.timing.variant import Entry, FreshProcess, Variant

Headline = Iterable[Pair] | Callable[[Comparison], Iterable[tuple[str | None, str | None]]]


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
    headline: Headline = (),
    headline_seconds: float | None = None,
) -> Comparison:
    """Time callables without arguments against the first of them.

    check: True compares each variant's results with the first's; a name picks another reference, and a
        function `check(got, expected)`, given NumPy copies, replaces `check_equal`.
    steps: results are compared after the first call and after this many, and again once warm.
    seed: seeds Python's, NumPy's and PyTorch's global generators before each variant's first call.
    threads: every framework's budget; by default PyTorch's current count, or else the number of cores.
    seconds: roughly how long to sample each variant, unless `rounds` is given.
    floor: the least time that the work could take, to show beside the results.
    headline: the pairs of names whose ratios matter most, or a function that picks them from the first
        rounds. They get at least 7 rounds, and up to `headline_seconds` each while their interval is wide.
    """
    _validate(variants, check, steps=steps, threads=threads, rounds=rounds, seconds=seconds)
    headline = headline if callable(headline) else _validated_pairs(headline, variants)
    threads = threads or frameworks.default_threads()
    checked_steps = steps if check else 0
    with frameworks.thread_budget(threads), ExitStack() as workers:
        race, reference = _Race(variants), check if isinstance(check, str) else next(iter(variants))
        settle()
        for name in dict.fromkeys([reference, *variants]):
            race.enter(name, variants[name], threads, workers, checked_steps, seed)
        if check:
            race.verify(reference, check, steps)
        budget = Budget(race.calibrate(), seconds, rounds, headline_seconds or 10 * seconds)
        meter = LoadMeter()
        race.run(budget, headline, threads)
        other_load = meter.other_load()
        race.verify_again(10 * seconds)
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
        least = FEWEST_ROUNDS if name == "rounds" else 1
        if count is not None and (not isinstance(count, int) or count < least):
            raise ValueError(f"{name} must be a whole number, at least {least}; got {count!r}")


def _validated_pairs(headline: Iterable[Pair], variants: Mapping[str, Entry]) -> list[Pair]:
    pairs = list(headline)
    for pair in pairs:
        if isinstance(pair, str) or len(pair) != 2 or not all(name in variants for name in pair):
            raise ValueError(f"headline needs pairs of names from {list(variants)}, got {pair!r}")
    return pairs


class _Race:
    """The variants still running, and what is known of each."""

    def __init__(self, names: Iterable[str]) -> None:
        self.samplers: dict[str, Sampler | RemoteSampler] = {}
        self.openings: dict[str, Opening] = {}
        self.timings = {name: Timing(name, "unchecked") for name in names}
        self.referee: Referee | None = None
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
        # The reference enters first, and no other's checked calls may outrun it.
        warm_calls = next((max(x.results, default=1) for x in self.openings.values()), WARM_CALLS)
        with self.surviving(name):
            sampler = (
                RemoteSampler(entry, threads, workers) if isinstance(entry, FreshProcess) else Sampler(entry)
            )
            opening = self.openings[name] = sampler.run("open", steps, seed, warm_calls)
            status = "changes_results" if opening.labels.pop("changes_results") else "unchecked"
            self.note(name, status=status, first_call=opening.first_call, **opening.labels)
            self.samplers[name] = sampler

    def verify(self, reference: str, check: Check, steps: int) -> None:
        if reference not in self.openings:
            for name in self.openings:
                self.note(name, detail=f"the reference, {reference!r}, failed")
            return
        self.referee = Referee(check, steps, self.samplers[reference], self.openings[reference])
        for name, opening in self.openings.items():
            with self.surviving(name):
                facts = self.referee.judge(opening)
                if self.timings[name].status == "changes_results":
                    facts |= {"status": "changes_results", "detail": "on purpose"}
                elif name == reference and facts["status"] == "verified":
                    facts["detail"] = "the reference"
                self.note(name, **facts)

    def verify_again(self, seconds: float) -> None:
        """A compiler or a cache may have taken over since the check, and it is what was timed."""
        for name, sampler in list(self.samplers.items()):
            timing = self.timings[name]
            if self.referee and timing.status == "verified" and sampler is not self.referee.reference:
                with self.surviving(name):
                    self.note(name, **self.referee.judge_again(timing, self.openings[name], sampler, seconds))

    def calibrate(self) -> dict[str, float]:
        """Size each variant's block, and return the blocks' durations."""
        blocks = {}
        for name, sampler in list(self.samplers.items()):
            with self.surviving(name):
                calls, seconds_per_call = sampler.run("calibrate")
                self.note(name, calls_per_sample=calls)
                blocks[name] = calls * seconds_per_call
        return blocks

    def run(self, budget: Budget, headline: Headline, threads: int) -> None:
        def so_far() -> Comparison:
            return Comparison(tuple(self.timings.values()), threads)

        for _ in range(budget.common_rounds):
            self.run_round(list(self.samplers))
        budget.plan(so_far(), headline(so_far()) if callable(headline) else headline)
        while names := budget.next_round(so_far()):
            self.run_round(names)

    def run_round(self, names: list[str]) -> None:
        # A fresh order each round keeps position and periodic noise from favouring a variant.
        for name in self.shuffler.sample(names, len(names)):
            with self.surviving(name):
                self.note(name, samples=(*self.timings[name].samples, self.samplers[name].run("sample")))
