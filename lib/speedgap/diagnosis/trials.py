"""Runs the original and its patched copies in turns, and keeps the fixes that won."""

import re
import time
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from speedgap.diagnosis.evidence import Evidence
from speedgap.diagnosis.launch import Launcher
from speedgap.diagnosis.records import END, Observation, Plan
from speedgap.diagnosis.results import Fix
from speedgap.diagnosis.source import Edit, Rewrite
from speedgap.diagnosis.steps import planned_passes, steady_seconds
from speedgap.diagnosis.verification import Verdict, course_of, verify
from speedgap.timing.statistics import Ratio, paired_ratio

# Runs up to this long are tried whole, and longer ones for about `_CUT_SECONDS`.
_WHOLE_SECONDS, _CUT_SECONDS = 8.0, 4.0
_FEWEST_ROUNDS, _MOST_ROUNDS, _FEWEST_MARKED = 3, 9, 12
_WORTHWHILE = 1.05
_BRIEF_PASSES = 2
_SLOW_CLOCK, _FAST_CLOCK = 0.5, 1000.0
COMBINED = "combined"


@dataclass(eq=False)
class Entrant:
    cause: str
    rewrite: Rewrite
    runs: list[Observation] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    wall_seconds: float = 0.0
    verdict: Verdict | None = None
    lost: str = ""
    wrong: bool = False  # it failed, or changed the results
    no_gain: bool = False  # it kept the results, and was no faster

    @property
    def keeps_results(self) -> bool:
        return bool(self.verdict and self.verdict.same and not self.rewrite.changes_results)


class Trials:
    def __init__(self, seen: Evidence, launcher: Launcher, progress: Callable[[str], None]) -> None:
        self.seen, self.program, self.launcher, self.progress = seen, seen.program, launcher, progress
        self.original = Entrant("", Rewrite("the original", ()))
        self.entrants: list[Entrant] = []
        self._brief_originals: list[Observation] = []
        pace, chain = seen.pace, seen.pace.chain
        self.whole = not chain or (pace.steps is not None and pace.seconds <= _WHOLE_SECONDS)
        # The outermost loop that passes often enough, since a fix may remove an inner one.
        passes = [_CUT_SECONDS / (steady_seconds(loop) or float("inf")) for loop in chain]
        passes = [loop.passes for loop in chain] if self.whole else passes
        self.marker = next((n for n, count in enumerate(passes) if count >= _FEWEST_MARKED), len(chain) - 1)
        self.cut = None if self.whole else max(4, int(passes[self.marker]))
        if chain:
            planned = (
                chain[self.marker].passes if seen.run.finished else planned_passes(chain[: self.marker + 1])
            )
            self.planned = planned or 1000 * (self.cut or 1)

    def _moved(self, edits: Sequence[Edit]) -> tuple[tuple[str, int], ...]:
        """The lines of the step's loops once the edits are made."""
        sites = (loop.site for loop in self.seen.pace.chain)
        return tuple((site.file, self.program.source(site.file).moved(site.line, edits)) for site in sites)

    def _plan(self, edits: Sequence[Edit], cut: int | None, **options: Any) -> Plan:
        return self.program.plan(
            "trial", edits, loops=self._moved(edits), marker=self.marker, cut=cut, **options
        )

    def run(self, entrant: Entrant) -> None:
        self.progress(
            f"Trying {entrant.rewrite.title}" if not entrant.cause else f"Trying to {entrant.rewrite.title}"
        )
        second_original = entrant is self.original and len(entrant.runs) == 1
        checked, started = not entrant.runs or second_original, time.monotonic()
        rate = _SLOW_CLOCK if second_original else 1.0
        plan = self._plan(entrant.rewrite.edits, self.cut, checked=checked, clock_rate=rate)
        limit = 2 * self.original.wall_seconds + 15 if entrant.cause and self.original.runs else None
        run = self.launcher.run(plan, limit)
        entrant.wall_seconds = time.monotonic() - started
        marked = (
            [loop for loop in run.loops if loop.site.place == plan.loops[self.marker]] if plan.loops else []
        )
        marked.sort(key=lambda loop: -loop.passes)
        was_cut = not run.finished and self.cut in run.snapshots
        # A script that is left early may fail further on, for want of what the loop would have made.
        if run.failure and not was_cut:
            if not entrant.cause:
                raise self.program.explain(run.failure)
            # Only the error's type is told, since its message may hold the script's data.
            kind = re.match(r"\w+(?:Error|Exception)\b", run.failure.message)
            failed = f"it failed with {kind[0]}" if kind else "it failed"
            entrant.wrong = run.failure.kind != "hang"
            entrant.lost = failed if entrant.wrong else "it was slower"
            return
        remaining = (self.planned - marked[0].passes) * steady_seconds(marked[0]) if was_cut else 0.0
        entrant.runs = [*entrant.runs, run][:2]
        entrant.seconds.append(run.seconds + max(remaining, 0.0))

    def enter(self, cause: str, rewrites: Iterable[Rewrite]) -> list[Entrant]:
        """Those that are Python, and not already entered under another name."""
        entered = []
        for rewrite in rewrites:
            try:
                texts = self.program.edited(rewrite.edits)
            except SyntaxError:
                continue
            changes = any(text != self.program.source(file).text for file, text in texts.items())
            twins = [e for e in self.entrants if self.program.edited(e.rewrite.edits) == texts]
            if changes and not twins:
                self.entrants.append(Entrant(cause, rewrite))
            entered += (twins or self.entrants[-1:]) if changes else []
        return list(dict.fromkeys(entered))

    def saving(self, cause: str, rewrites: Iterable[Rewrite]) -> float:
        """The share of the time that the first rewrite to run removes, against the original's best run."""
        for entrant in self.enter(cause, rewrites):
            self.run(entrant)
            if entrant.seconds:
                watched = [self.seen.pace.seconds] if self.whole else []
                if not self.original.seconds and entrant.seconds[0] < 0.85 * min(
                    watched, default=float("inf")
                ):
                    self.run(self.original)
                return 1 - entrant.seconds[0] / min(self.original.seconds + watched)
        return 0.0

    def ratio(self, entrant: Entrant) -> Ratio:
        rounds = min(len(entrant.seconds), len(self.original.seconds))
        return paired_ratio(entrant.seconds[-rounds:], self.original.seconds[-rounds:])

    def check(self, entrant: Entrant) -> None:
        """Run it if need be, and judge its results alone."""
        rewrite = entrant.rewrite
        if rewrite.assumes and not self.whole and not rewrite.changes_results:
            entrant.lost = f"it is right only if {rewrite.assumes}, and the run is too long to check that"
            return
        while len(self.original.runs) < 2:
            self.run(self.original)
        if not entrant.seconds and not entrant.lost:
            self.run(entrant)
        if entrant.lost:
            return
        first, second = self.original.runs
        verdict = verify(entrant.runs[0], first, second, rewrite, self.seen.pace.steps)
        differs = verdict.difference is not None and not verdict.same and not rewrite.changes_results
        if differs and self._hurried:
            verdict = verify(entrant.runs[0], first, self._hurried, rewrite, self.seen.pace.steps)
        if verdict.drifted and not rewrite.changes_results:
            verdict = self._fault_in_brief(rewrite) or verdict
        entrant.verdict = verdict
        if verdict.difference is None or not (verdict.same or rewrite.changes_results):
            entrant.lost, entrant.wrong = verdict.detail, verdict.difference is not None

    @cached_property
    def _hurried(self) -> Observation | None:
        """The original with racing clocks, which move even a count of whole seconds that was still 0.

        It is of no use if the clock steers the script.
        """
        if not self.seen.code.says(r"(time|perf_counter|monotonic|process_time)(_ns)?"):
            return None
        run = self.launcher.run(self._plan((), self.cut, clock_rate=_FAST_CLOCK))
        return run if course_of(run) == course_of(self.original.runs[0]) else None

    def _fault_in_brief(self, rewrite: Rewrite) -> Verdict | None:
        """Grown rounding would hide a fault in the code after the loop. After a few passes there is none."""
        rate = _FAST_CLOCK if self._hurried else _SLOW_CLOCK
        self._brief_originals = self._brief_originals or [
            self.launcher.run(self._plan((), _BRIEF_PASSES, clock_rate=each)) for each in (1.0, rate)
        ]
        first, second = self._brief_originals
        if END not in first.snapshots:
            return None
        run = self.launcher.run(self._plan(rewrite.edits, _BRIEF_PASSES))
        verdict = verify(run, first, second, rewrite)
        return None if verdict.same else verdict

    def _screen(self, entrant: Entrant) -> None:
        self.check(entrant)
        if not entrant.lost and (gain := max(self.original.seconds) / entrant.seconds[0]) < _WORTHWHILE:
            entrant.lost = f"it ran at {gain:.2f}× the original's speed"
            entrant.no_gain = self._work_is_fixed()

    def _work_is_fixed(self) -> bool:
        """A script that runs until its time is up ends no sooner for a fix."""
        return len({run.snapshots[END].steps for run in self.original.runs if END in run.snapshots}) < 2

    def contest(self, rewrites: dict[str, Iterable[Rewrite]], deadline: float) -> list[Entrant]:
        """The winners: at most one for each cause, and then those that keep the results, combined."""
        groups = [group for cause, each in rewrites.items() if (group := self.enter(cause, each))]
        finalists: list[Entrant] = []
        for group in groups:
            best = None
            for entrant in group:
                owed = sum(e.wall_seconds for e in (self.original, *finalists, best or self.original))
                hurried = time.monotonic() + self.original.wall_seconds + 2 * owed > deadline
                if best and (hurried or not entrant.rewrite.rivals):
                    break
                self._screen(entrant)
                if not entrant.lost and (not best or entrant.seconds[0] < best.seconds[0]):
                    best = entrant
            for entrant in group:
                if entrant is not best and entrant.seconds and not entrant.lost:
                    entrant.lost = "another fix was faster"
            finalists += [best] if best else []
        if len(keeping := [entrant for entrant in finalists if entrant.keeps_results]) > 1:
            together = Rewrite.of("make all the changes that keep the results", [e.rewrite for e in keeping])
            for entrant in self.enter(COMBINED, [together]):
                self._screen(entrant)
                finalists += [] if entrant.lost else [entrant]
        self._race(finalists, deadline)
        for entrant in finalists:
            if not entrant.lost and not self._won(entrant):
                entrant.lost = f"its gain was not clear: {self.ratio(entrant)}"
                entrant.no_gain = self.ratio(entrant).estimate < _WORTHWHILE and self._work_is_fixed()
        return [entrant for entrant in finalists if not entrant.lost]

    def _won(self, entrant: Entrant) -> bool:
        return self.ratio(entrant).faster and self.ratio(entrant).estimate >= _WORTHWHILE

    def _race(self, finalists: list[Entrant], deadline: float) -> None:
        for rounds in range(2, _MOST_ROUNDS + 1):
            running = [entrant for entrant in finalists if not entrant.lost]
            due = [entrant for entrant in (*running, self.original) if len(entrant.seconds) < rounds]
            late = time.monotonic() + sum(entrant.wall_seconds for entrant in due) > deadline
            if (
                not running
                or (rounds > 2 and late)
                or (rounds > _FEWEST_ROUNDS and all(map(self._won, running)))
            ):
                return
            for entrant in due:
                self.run(entrant)

    def rejections(self, causes: Container[str], winners: Sequence[Entrant]) -> list[str]:
        """A rewrite may have several spellings. It is listed once, and only if none of them won."""
        won = {(winner.cause, winner.rewrite.title) for winner in winners}
        losers = (e for e in reversed(self.entrants) if e.lost and e.cause in causes)
        reasons = {(entrant.cause, entrant.rewrite.title): entrant.lost for entrant in losers}
        return [f"{': '.join(key)}: {reasons[key]}." for key in reversed(reasons) if key not in won]

    def fix(self, entrant: Entrant) -> Fix:
        ratio, verdict = self.ratio(entrant), entrant.verdict
        assert verdict
        return Fix(
            entrant.cause,
            entrant.rewrite.title,
            ratio.estimate,
            ratio.low,
            ratio.high,
            verified=entrant.keeps_results,
            changes_results=not entrant.keeps_results,
            difference=verdict.difference,
            check=verdict.detail,
            projected=not self.whole,
            patch=self.program.public_patch(entrant.rewrite.edits),
            changed_lines=self.program.changed_lines(entrant.rewrite.edits),
            checked_steps=verdict.steps,
        )
