"""Watches a cell's one real run, by sampling alone, so that it does just what it would do unwatched."""

import ast
import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import islice
from time import perf_counter
from types import FrameType
from typing import Any

from speedgap.diagnosis import notebook
from speedgap.diagnosis.causes import all_causes
from speedgap.diagnosis.child import frames
from speedgap.diagnosis.evidence import THRESHOLD, Evidence, ranked, share
from speedgap.diagnosis.history import History
from speedgap.diagnosis.records import Loop, Observation, Sample, Site
from speedgap.diagnosis.results import Finding, Report, Section
from speedgap.display import Table, duration

_SAMPLE_SECONDS, _SWITCH_SECONDS = 0.003, 1e-5
_FEWEST_SAMPLES = 10
_LOOPS = ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.GeneratorExp, ast.DictComp


@dataclass(frozen=True, repr=False)
class Watched(Report):
    reason: str
    seconds: float
    awaiting: float  # the share of them in which the cell's code was not running
    time: dict[str, float]
    lines: list[Finding]
    findings: list[Finding]

    def sections(self) -> Iterator[Section]:
        summary = [
            f"It was not tried in other processes: {self.reason}",
            f"It took {duration(self.seconds)}.",
        ]
        if not self.lines:
            yield Section(
                "The one real run of this cell", [*summary, "Too little of it was seen to say more."]
            )
            return
        if self.awaiting >= THRESHOLD:
            summary.append(f"{self.awaiting:.0%} of that was spent in await. The shares are of the rest.")
        yield Section("The one real run of this cell", summary)
        parts = [(f"{cost:.0%}", part) for part, cost in self.time.items() if cost >= 0.005]
        yield Section("Where the time goes", table=Table(("Share", "Part"), parts))
        rows = [(f"{line.share:.0%}", str(line), line.code) for line in self.lines]
        yield Section("The costliest lines", table=Table(("Share", "Line", "Code"), rows))
        for number, found in enumerate(self.findings, 1):
            yield found.section(f"Finding {number}")
        yield Section("Notes", ["Most causes need other runs to find, and so does every fix."])


def _site_of(frame: FrameType) -> Site:
    code = frame.f_code
    line, end, column, end_column = next(islice(code.co_positions(), max(frame.f_lasti, 0) // 2, None))
    line = line or code.co_firstlineno
    return Site(code.co_filename, line, column or 0, end or line, end_column or 0)


class Watcher(threading.Thread):
    """Samples the thread that made it, from `start` until `finish`."""

    def __init__(self, history: History, reason: str) -> None:
        super().__init__(daemon=True)
        self.history, self.reason, self.program = history, reason, history.program()
        self.causes = all_causes()
        self.measured = {callee for cause in self.causes for callee in cause.callees}
        source = self.program.source(history.script)
        frames.trees[history.script] = source.tree
        self.starts = dict(zip(history.cells, notebook.cell_starts(source.text), strict=True))
        self.samples: list[Sample] = []
        self.watched, self.done = threading.get_ident(), threading.Event()
        self.began = perf_counter()

    def run(self) -> None:
        usual, latest = sys.getswitchinterval(), 0.0
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            while not self.done.wait(max(_SAMPLE_SECONDS, latest / 10_000)):  # sparser as a long run goes on
                now = perf_counter() - self.began
                with suppress(Exception):  # the cell's own objects may refuse a look
                    self._sample(now, now - latest)
                latest = now
        finally:
            sys.setswitchinterval(usual)

    def finish(self) -> Watched:
        seconds = perf_counter() - self.began
        self.done.set()
        self.join()
        if len(self.samples) < _FEWEST_SAMPLES:
            return Watched(self.reason, seconds, 0.0, {}, [], [])
        seen = Evidence(self.program, Observation(seconds, True, loops=self._loops(), samples=self.samples))
        parts = ranked((seen.part_of(sample), sample.seconds) for sample in seen.all_samples)
        costs = ranked((Site(*sample.stack[-1].place), sample.seconds) for sample in seen.all_samples)
        lines = [self._finding(site, share=cost) for site, cost in list(costs.items())[:5] if cost >= 0.005]
        findings = []
        for cause in self.causes:
            if (suspect := cause.detect(seen)) and (cost := suspect.share or 0) >= THRESHOLD:
                seen.claim(suspect.samples, suspect.ops)
                seen.found.append(cause.id)
                facts = {"cause": cause.id, "evidence": suspect.evidence, "change": cause.change}
                findings.append(self._finding(suspect.site, share=min(cost, 1.0), **facts))
        findings.sort(key=lambda finding: -finding.share)
        return Watched(self.reason, seconds, 1 - share(self.samples) / seconds, parts, lines, findings)

    def _finding(self, site: Site, **facts: Any) -> Finding:
        return Finding(**asdict(self.program.place(site)), **facts)

    def _sample(self, now: float, seconds: float) -> None:
        collecting = gc.isenabled()
        gc.disable()  # for the reason given at `frames.walk_main_thread`
        try:
            sites, inside, innermost = self._walk(sys._current_frames()[self.watched])
        finally:
            if collecting:
                gc.enable()
        # The cell's first line is the magic, which is still starting this thread.
        if innermost and sites[0].line > self.starts[self.history.number] + 1:
            node: Any = frames.node_at(sites[-1])
            callee = frames.callee_of(node, innermost)
            arguments = frames.arguments_of(node, innermost) if callee in self.measured else ("", 0)
            self.samples.append(Sample(now, seconds, sites, inside, callee, *arguments))

    def _walk(self, frame: FrameType | None) -> tuple[tuple[Site, ...], tuple[str, ...], FrameType | None]:
        """As `frames.walk`, but out to the cell and no further. Without the cell on the stack, nothing."""
        sites, inside, innermost = [], [], None
        while frame:
            code = frame.f_code
            in_a_cell = self.history.cell_of(code.co_filename) is not None
            found = self.history.in_script(_site_of(frame), self.starts) if in_a_cell else frames.place(frame)
            if isinstance(found, str):
                inside.append(found)
            elif found:
                sites.append(found)
                innermost = innermost or frame
                if found.file not in frames.trees:
                    frames.trees[found.file] = self.program.source(found.file).tree
            if code.co_filename == self.history.file and code.co_name == "<module>":
                return tuple(sites[::-1]), tuple(inside[::-1]), innermost
            frame = frame.f_back
        return (), (), None

    def _loops(self) -> list[Loop]:
        """The loops in which samples fell. Their passes were not counted."""
        loops = []
        times = {site: sample.time for sample in self.samples for site in sample.stack}
        for file in {site.file for site in times}:
            for node in ast.walk(self.program.source(file).tree):
                if isinstance(node, _LOOPS):
                    span = Site(
                        file, node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0
                    )
                    if seen := [time for site, time in times.items() if span.covers(site)]:
                        loops.append(Loop(span, entries=1, timed=[(0, max(seen))]))
        return loops
