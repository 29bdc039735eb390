"""Runs the original and its patched copies in turns, and keeps the fixes that won."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from speedgap.diagnosis.evidence import Evidence
from speedgap.diagnosis.launch import Launcher
from speedgap.diagnosis.records import Observation
from speedgap.diagnosis.results import Fix
from speedgap.diagnosis.source import Edit, Rewrite
from speedgap.diagnosis.steps import planned_passes, steady_seconds
from speedgap.diagnosis.verification import Verdict, verify
from speedgap.timing.statistics import Ratio, paired_ratio

# Runs up to this long are tried whole, and longer ones for about `_CUT_SECONDS`.
_WHOLE_SECONDS, _CUT_SECONDS = 8.0, 4.0
_FEWEST_ROUNDS, _MOST_ROUNDS, _FEWEST_MARKED = 3, 9, 12
_WORTHWHILE = 1.05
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

    @property
    def keeps_results(self) -> bool:
        return bool(self.verdict and self.verdict.same and not self.rewrite.changes_results)


class Trials:
    def __init__(self, seen: Evidence, launcher: Launcher, progress: Callable[[str], None]) -> None:
        self.seen, self.program, self.launcher, self.progress = seen, seen.program, launcher, progress
        self.original = Entrant("", Rewrite("the original", ()))
        self.entrants: list[Entrant] = []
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

    def run(self, entrant: Entrant) -> None:
        self.progress(
            f"Trying {entrant.rewrite.title}" if not entrant.cause else f"Trying to {entrant.rewrite.title}"
        )
        edits, started = entrant.rewrite.edits, time.monotonic()
        plan = self.program.plan("trial", edits, loops=self._moved(edits), marker=self.marker, cut=self.cut)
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
            entrant.lost = (
                "it was slower" if run.failure.kind == "hang" else f"it failed: {run.failure.message[:160]}"
            )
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

    def _screen(self, entrant: Entrant) -> None:
        if not entrant.seconds and not entrant.lost:
            self.run(entrant)
        if entrant.lost:
            return
        entrant.verdict = verify(entrant.runs[0], *self.original.runs)
        gain = max(self.original.seconds) / entrant.seconds[0]
        if entrant.verdict.difference is None or not (
            entrant.verdict.same or entrant.rewrite.changes_results
        ):
            entrant.lost = entrant.verdict.detail
        elif gain < _WORTHWHILE:
            entrant.lost = f"it ran at {gain:.2f}× the original's speed"

    def contest(self, rewrites: dict[str, Iterable[Rewrite]], deadline: float) -> list[Entrant]:
        """The winners: at most one for each cause, and then those that keep the results, combined."""
        groups = [group for cause, each in rewrites.items() if (group := self.enter(cause, each))]
        while groups and len(self.original.runs) < 2:
            self.run(self.original)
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
            edits = [edit for entrant in keeping for edit in entrant.rewrite.edits]
            for entrant in self.enter(
                COMBINED, [Rewrite("make all the changes that keep the results", edits)]
            ):
                self._screen(entrant)
                finalists += [] if entrant.lost else [entrant]
        self._race(finalists, deadline)
        for entrant in finalists:
            if not entrant.lost and not self._won(entrant):
                entrant.lost = f"its gain was not clear: {self.ratio(entrant)}"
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
            patch=self.program.patch(entrant.rewrite.edits),
        )
