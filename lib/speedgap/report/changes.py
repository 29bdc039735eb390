"""What got faster or slower between two runs."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from speedgap.display import ShownAsTable, Table, duration
from speedgap.report.runs import Run
from speedgap.timing.results import Timing
from speedgap.timing.statistics import Ratio, unpaired_ratio

Verdict = Literal["slower", "broke", "faster", "mended", "unchanged"]
_BROKEN = ("wrong", "failed")


@dataclass(frozen=True)
class Change:
    comparison: str
    old: Timing
    new: Timing
    speedup: Ratio | None
    verdict: Verdict


@dataclass(frozen=True, repr=False)
class Changes(ShownAsTable):
    changes: tuple[Change, ...]
    settings: tuple[str, ...]  # how the hardware, the versions and the parameters differ
    remarks: tuple[str, ...]

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.verdict in ("slower", "broke")]

    def table(self) -> Table:
        def time(timing: Timing) -> str:
            return timing.status if timing.status in _BROKEN else duration(timing.median)

        moved = [*self.regressions, *(c for c in self.changes if c.verdict in ("faster", "mended"))]
        rows = [
            (c.verdict, c.comparison, c.new.name, time(c.old), time(c.new), str(c.speedup or c.new.detail))
            for c in moved
        ]
        total = (
            f"Of {len(self.changes)} timings, {len(self.regressions)} got worse, "
            f"{len(moved) - len(self.regressions)} got better, and the rest are within noise."
        )
        notes = [*(self.settings or ["The hardware and the versions are the same."]), *self.remarks, total]
        return Table(("Change", "Comparison", "Variant", "Old", "New", "Speed-up (95%)"), rows, notes)


def _differences(old: dict[str, object], new: dict[str, object]) -> Iterator[str]:
    for name in old | new:
        if old.get(name) != new.get(name):
            yield f"{name}: {old.get(name, 'absent')} → {new.get(name, 'absent')}"


def _drift(old: Run, new: Run) -> float:
    """How many times faster the same machine was in the new run, by NumPy, which no PyTorch upgrade moves."""
    same = old.machine.label == new.machine.label and old.machine.blas == new.machine.blas
    pairs = [(rates, new.matrix_rates.get(key, {})) for key, rates in old.matrix_rates.items()]
    ratios = [after["NumPy"] / before["NumPy"] for before, after in pairs if "NumPy" in before.keys() & after]
    return statistics.geometric_mean(ratios) if same and ratios else 1.0


def _judge(old: Timing, new: Timing, least: float, most: float) -> tuple[Ratio | None, Verdict]:
    """A speed-up between `least` and `most` is noise."""
    was, now = (timing.status in _BROKEN or len(timing.samples) < 2 for timing in (old, new))
    if was or now:
        return None, "unchanged" if was == now else "broke" if now else "mended"
    speedup = unpaired_ratio(new.samples, old.samples)
    # Rounds of one run are more alike than runs are, so the quartiles must part as well.
    if speedup.high < least and new.quartiles[0] > old.quartiles[1]:
        return speedup, "slower"
    return speedup, "faster" if speedup.low > most and new.quartiles[1] < old.quartiles[0] else "unchanged"


def changes_between(old: Run, new: Run, threshold: float) -> Changes:
    """`threshold` is the share by which two runs of the same code are taken to differ."""
    if not threshold >= 0:
        raise ValueError(f"the threshold must be at least 0, got {threshold}")
    if old.subject != new.subject:
        raise ValueError(f"one run is of {old.subject}, and the other of {new.subject}")
    for name in sorted(old.sizes.keys() & new.sizes.keys()):
        if old.sizes[name] != new.sizes[name]:
            values = f"{old.sizes[name]!r} in one and {new.sizes[name]!r} in the other"
            raise ValueError(f"the runs did different work: {name} is {values}")
    before, after = (
        {(key, timing.name): timing for key, x in run.comparisons.items() for timing in x.timings}
        for run in (old, new)
    )
    drift = _drift(old, new)
    bounds = min(drift, 1) / (1 + threshold), max(drift, 1) * (1 + threshold)
    changes = [
        Change(k[0], x, after[k], *_judge(x, after[k], *bounds)) for k, x in before.items() if k in after
    ]
    if not changes:
        raise ValueError("the runs have no timing in common")
    remarks = [
        f"Only in the {which} run: {', '.join(names)}."
        for which, own, other in (("old", before, after), ("new", after, before))
        if (names := sorted({name for _, name in own.keys() - other.keys()}))
    ]
    remarks += [
        f"The machine was busy during the {which} run, so its times may be too long."
        for which, run in (("old", old), ("new", new))
        if any(comparison.busy for comparison in run.comparisons.values())
    ]
    remarks.append(f"Speed-ups from {bounds[0]:.2f}× to {bounds[1]:.2f}× count as noise.")
    if abs(drift - 1) > 0.05:
        remarks[-1] += f" That allows for the machine itself, whose matrix rate changed by {drift:.2f}×."
    return Changes(tuple(changes), tuple(_differences(old.facts, new.facts)), tuple(remarks))
