"""Two scripts: whether they do equal work, the ratio of their times, and where the gap lies."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

from speedgap.diagnosis.containment.permissions import NOTHING_EXTRA, Permissions
from speedgap.diagnosis.diagnose import Progress, find_causes, time_by_part, watch
from speedgap.diagnosis.differences import Account, differ, differences
from speedgap.diagnosis.evidence import Evidence
from speedgap.diagnosis.launch import Launcher, launcher
from speedgap.diagnosis.program import Program
from speedgap.diagnosis.results import Finding, Report, Section
from speedgap.display import Table, duration, quantity, significant
from speedgap.timing.statistics import Ratio, paired_ratio, reported_time

_WATCH_SECONDS, _COUNT_SECONDS, _BUDGET_SECONDS = 5.0, 4.0, 100
# The first round lets a run this many times longer finish, so that its whole work is known.
_PATIENCE = 6


@dataclass(frozen=True)
class Side:
    script: str
    seconds: float
    matrix_flops: float | None
    time: dict[str, float]  # seconds, by part
    findings: list[Finding]


@dataclass(frozen=True, repr=False)
class ScriptComparison(Report):
    equal_work: bool | None
    work_ratio: float | None
    scope: str  # "run" or "step": what the work and the times cover
    differences: list[str]
    time_ratio: Ratio  # A's time over B's
    fair_time_ratio: Ratio | None  # the same for each FLOP
    a: Side
    b: Side
    notes: list[str]

    def sections(self) -> Iterator[Section]:
        a, b, scope = self.a, self.b, "the whole run" if self.scope == "run" else "one step"
        title = {
            True: "The work is equal",
            False: "The work is NOT equal",
            None: "The work could not be counted",
        }
        counts = []
        if self.work_ratio and a.matrix_flops and b.matrix_flops:
            counts.append(
                f"Over {scope}, {a.script} does {significant(self.work_ratio)}× the matrix work of "
                f"{b.script}: {quantity(a.matrix_flops, 'FLOP')} against {quantity(b.matrix_flops, 'FLOP')}."
            )
        yield Section(title[self.equal_work], [*counts, *self.differences, *self.notes])
        times = [
            f"Over {scope} after imports, {a.script} takes {duration(a.seconds)} and {b.script} "
            f"{duration(b.seconds)}: a ratio of {self.time_ratio}."
        ]
        if self.fair_time_ratio and not self.equal_work:
            times.append(
                f"For each FLOP the ratio is {self.fair_time_ratio}. Make the work equal to be sure of it."
            )
        yield Section("Time", times)
        parts = sorted(a.time | b.time, key=lambda part: -abs(a.time.get(part, 0) - b.time.get(part, 0)))
        rows = [(part, *(duration(s.time[part]) if part in s.time else "" for s in (a, b))) for part in parts]
        yield Section("Where the gap lies", table=Table(("Part", a.script, b.script), rows))
        for found in (*a.findings, *b.findings):
            yield found.section("Finding")


def _account(seen: Evidence, runs: Launcher, notes: list[str], seconds: float) -> Account | None:
    program, loops = seen.program, tuple(loop.site.place for loop in seen.pace.chain)
    run = runs.run(program.plan("count", loops=loops, seconds=seconds))
    account = Account(program.name, seen, run)
    left_early = any(loop.site.place in loops[-1:] and loop.passes and not loop.open for loop in run.loops)
    if run.failure and not (left_early and run.seconds > seconds):
        where = f", at {program.place(run.failure.site)}" if run.failure.site else ""
        notes.append(f"{program.name} failed while it was being counted{where}.")
    elif not account.products:
        notes.append(
            f"No product or convolution of PyTorch, TensorFlow 2 or NumPy was seen in {program.name}."
        )
    elif account.uncounted:
        notes.append(f"{program.name} has operations without a formula: {', '.join(account.uncounted)}.")
    else:
        return account
    return None


def _seconds(seen: Evidence, first: Evidence, whole: bool) -> float:
    if not whole:
        return seen.pace.step_seconds
    if seen.run.finished or not (seen.step and first.pace.steps):
        return seen.pace.seconds
    return seen.run.seconds + (first.pace.steps - seen.step.passes) * seen.pace.step_seconds


def _side(runs: list[Evidence], seconds: list[float], account: Account | None, whole: bool) -> Side:
    typical = reported_time(seconds)
    seen = runs[seconds.index(statistics.median_high(seconds))]
    parts = time_by_part(seen, whole)
    return Side(
        seen.program.name,
        typical,
        account.flops(whole) if account else None,
        {part: typical * share / sum(parts.values()) for part, share in parts.items()},
        [finding for finding, _ in find_causes(runs[0], None)],
    )


def compare_programs(
    a: Program,
    b: Program,
    *,
    rounds: int = 3,
    seconds: float = _WATCH_SECONDS,
    permissions: Permissions = NOTHING_EXTRA,
    tell: Progress = lambda _: None,
    progress: Progress = lambda _: None,
) -> ScriptComparison:
    notes: list[str] = []
    watched: tuple[list[Evidence], list[Evidence]] = [], []
    accounts = []
    started = time.monotonic()
    with launcher(tell, permissions) as runs:
        for number in range(rounds):
            if number >= 2 and (time.monotonic() - started) * 1.3 > _BUDGET_SECONDS:
                break
            for program, seen in zip((a, b), watched, strict=True):
                progress(f"Timing {program.name}")
                options = {"inspect": False} if number else {"finish": _PATIENCE}
                seen.append(watch(program, runs, seconds=seconds, **options))
            for seen in () if number else watched:
                progress(f"Counting the work of {seen[0].program.name}")
                accounts.append(_account(seen[0], runs, notes, min(seconds, _COUNT_SECONDS)))
    whole = all(side[0].run.finished for side in watched) or not all(side[0].step for side in watched)
    times = [[_seconds(seen, side[0], whole) for seen in side] for side in watched]
    if whole and not all(seen.run.finished for side in watched for seen in side):
        notes.append("Some of the timed runs were cut short, and projected.")
    first, second = (_side(*parts, whole) for parts in zip(watched, times, accounts, strict=True))
    ratio = paired_ratio(times[1], times[0])
    equal, work, fair, found = None, None, None, []
    if accounts[0] and accounts[1]:
        work = accounts[0].flops(whole) / accounts[1].flops(whole)
        found = list(differences(accounts[0], accounts[1]))
        if differ(work, 1) and not found:
            found = [
                "other work: the steps match, so it lies outside them, as in evaluation or preparing data"
            ]
        equal, fair = not found, Ratio(ratio.estimate / work, ratio.low / work, ratio.high / work)
        if whole and not all(account and account.counted.finished for account in accounts):
            notes.append("The first steps were counted, and stand for the rest.")
    return ScriptComparison(
        equal, work, "run" if whole else "step", found, ratio, fair, first, second, notes + runs.load_notes()
    )
