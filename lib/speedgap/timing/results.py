"""The record that `compare` returns."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from speedgap.display import ShownAsTable, Table, duration, significant
from speedgap.timing.load import busy_note
from speedgap.timing.statistics import Ratio, as_printed, paired_ratio, reported_time

Status = Literal["verified", "unchecked", "changes_results", "wrong", "failed"]


@dataclass(frozen=True)
class Timing:
    """One variant. `samples` holds seconds an item, one for each round until it had enough."""

    name: str
    status: Status
    detail: str = ""
    samples: tuple[float, ...] = ()
    first_call: float | None = None
    calls_per_sample: int = 0
    items: int = 1
    error: float | None = None
    builds_on: str | None = None
    framework: str = ""

    @property
    def median(self) -> float:
        """Its one time, to three digits, from which every ratio is taken."""
        if not self.samples:
            raise ValueError(f"{self.name!r} has no time: {self.detail}")
        return reported_time(self.samples)

    @property
    def quartiles(self) -> tuple[float, float]:
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return low, high

    @property
    def eligible(self) -> bool:
        """Whether it may win."""
        return self.status in ("verified", "unchecked")

    def verdict(self) -> str:
        label = self.status.upper() if self.status in ("wrong", "failed") else self.status.replace("_", " ")
        return f"{label}: {self.detail}" if self.detail else label


@dataclass(frozen=True, repr=False)
class Comparison(ShownAsTable):
    """Variants timed in turns. The first is the baseline."""

    timings: tuple[Timing, ...]
    threads: int
    other_load: float = 0.0
    busy: bool = False
    checked_steps: int = 0
    floor: float | None = None

    def __getitem__(self, name: str) -> Timing:
        for timing in self.timings:
            if timing.name == name:
                return timing
        raise KeyError(f"no variant is named {name!r}; there are {[t.name for t in self.timings]}")

    def __contains__(self, name: str) -> bool:
        """Whether a variant of this name was timed."""
        return any(timing.name == name and timing.samples for timing in self.timings)

    def speedup(self, name: str, over: str | None = None) -> Ratio:
        """How many times faster `name` is than `over`, by default the baseline."""
        timing, baseline = self[name], self[over] if over is not None else self.timings[0]
        for side in (timing, baseline):
            if side.status == "wrong" or not side.samples:
                raise ValueError(f"{side.name!r} has no speed-up to report. {side.verdict()}")
        return paired_ratio(timing.samples, baseline.samples)

    def ranking(self, framework: str | None = None, *, changes_results: bool = False) -> list[Timing]:
        """Fastest first, without wrong or failed variants. Those that change results are ranked apart."""
        return sorted(
            (
                timing
                for timing in self.timings
                if framework in (None, timing.framework)
                and (timing.status == "changes_results" if changes_results else timing.eligible)
            ),
            key=lambda timing: timing.median,
        )

    @property
    def winner(self) -> str | None:
        """The variant that beats every other eligible one, or None when the lead is a tie."""
        ranked = [timing.name for timing in self.ranking()]
        if ranked and all(self.speedup(ranked[0], other).faster for other in ranked[1:]):
            return ranked[0]
        return None

    def recommended(self, among: Collection[str] | None = None) -> str | None:
        """The change to make, or None. Of gains that tie, it is the first listed, as the simplest.

        It clearly beats the baseline, and each variant that it builds on.
        """

        def beats(name: str, other: str) -> bool:
            return bool((ratio := self.ratio(name, other)) and ratio.faster)

        gains = [
            t.name
            for t in self.timings
            if t.eligible and (among is None or t.name in among)
            if all(beats(t.name, other) for other in (self.timings[0].name, *self._foundations(t)))
        ]
        unbeaten = (name for name in gains if not any(beats(other, name) for other in gains))
        return next(unbeaten, None)

    def _foundations(self, timing: Timing) -> list[str]:
        """The eligible variants that it builds on, directly or not."""
        names: list[str] = []
        known = {t.name: t for t in self.timings}
        while timing.builds_on in known and timing.builds_on not in names:
            timing = known[timing.builds_on]
            names.append(timing.name)
        return [name for name in names if known[name].eligible]

    def ratio(self, name: str, over: str | None = None) -> Ratio | None:
        """`speedup`, or None where there is none to report."""
        try:
            return self.speedup(name, over)
        except (KeyError, ValueError):
            return None

    def table(self) -> Table:
        baseline, floor = self.timings[0], self.floor and as_printed(self.floor)
        columns = {
            "Variant": lambda t: t.name,
            "Median": lambda t: t.samples and duration(t.median),
            "Quartiles": lambda t: t.samples and " – ".join(map(duration, t.quartiles)),
            "Speed-up (95%)": lambda t: "baseline" if t is baseline else self.ratio(t.name),
            "This change alone": lambda t: t.builds_on and self.ratio(t.name, t.builds_on),
            "Over floor": lambda t: floor and t.eligible and f"{significant(t.median / floor)}×",
            "First call": lambda t: t.first_call and duration(t.first_call),
            "Check": Timing.verdict,
        }
        ordered = sorted(self.timings, key=lambda t: t is not baseline and t.status == "changes_results")
        cells = {title: [str(cell(t) or "") for t in ordered] for title, cell in columns.items()}
        filled = {title: column for title, column in cells.items() if any(column)}
        return Table(list(filled), list(zip(*filled.values(), strict=True)), self._notes())

    def _notes(self) -> list[str]:
        counts = [len(timing.samples) for timing in self.timings if timing.samples] or [0]
        rounds = " to ".join(map(str, sorted({min(counts), max(counts)})))
        method = f"{rounds} rounds, thread budget {self.threads}"
        if self.checked_steps > 1:
            method += f"; results checked after 1 and {self.checked_steps} calls"
        if self.floor:
            method += f"; this machine's floor for the work is {duration(self.floor)}"
        notes = [f"{method}."]
        if several := [f"{t.name} ({t.items:,})" for t in self.timings if t.items > 1]:
            notes.append(f"Times are for one item. These handle many in a call: {', '.join(several)}.")
        return [*notes, self.busy_note()] if self.busy else notes

    def busy_note(self) -> str:
        return busy_note(self.other_load)
