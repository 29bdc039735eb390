"""A report's tables, in a reader's words. Each ratio is the quotient of the times printed with it."""

from dataclasses import replace

from speedgap.display import Table, duration, factor, listed, quotient
from speedgap.profilers.results import Profile
from speedgap.report.prose import below
from speedgap.report.records import Sweep
from speedgap.timing.results import Comparison, Timing

# A first call is worth a mention when it is this long, and this many times longer than the others.
_LONG_FIRST_CALL_SECONDS, _LONG_FIRST_CALL_FACTOR = 1.0, 5


def _time(timing: Timing) -> str:
    return duration(timing.median) if timing.samples else ""


def _speedup(comparison: Comparison, name: str, over: str) -> str:
    if name == over or not (ratio := comparison.ratio(name, over)):
        return ""
    figure = f"{quotient(comparison[over].median, comparison[name].median)}×"
    return f"{figure} ({factor(ratio.low)}–{factor(ratio.high)}){', a tie' * ratio.tie}"


def _how_checked(comparison: Comparison) -> str:
    checked = [timing for timing in comparison.timings if timing.status == "verified"]
    if len(checked) < 2:
        return ""
    who = "All versions" if len(checked) == len(comparison.timings) else "The versions marked “verified”"
    error = max(timing.error or 0 for timing in checked)
    return f"{who} gave the same results{f', to a relative error of {error:.0e}' if error else ''}."


def _notes(comparison: Comparison) -> list[str]:
    rounds = max(len(timing.samples) for timing in comparison.timings)
    slow_starters = [
        f"{duration(t.first_call)} for “{t.name}”"
        for t in comparison.timings
        if t.samples
        and t.first_call
        and t.first_call > max(_LONG_FIRST_CALL_SECONDS, _LONG_FIRST_CALL_FACTOR * t.median * t.items)
    ]
    notes = [
        f"Medians of up to {rounds} samples, taken in turns.",
        "A speed-up is over the first row, with its 95% range.",
        _how_checked(comparison),
        f"The first call, left out here, took {listed(slow_starters)}." if slow_starters else "",
        comparison.busy_note() if comparison.busy else "",
    ]
    return [" ".join(filter(None, notes))]


def timings_table(comparison: Comparison, caption: str) -> Table:
    baseline = comparison.timings[0]
    all_verified = all(timing.status == "verified" for timing in comparison.timings)

    def alone(timing: Timing) -> str:
        under = below(comparison, timing)
        if under is baseline or not (ratio := comparison.ratio(timing.name, under.name)):
            return ""
        return (
            f"{'ties with' if ratio.tie else f'{quotient(under.median, timing.median)}× over'} “{under.name}”"
        )

    columns = {
        "Version": [timing.name for timing in comparison.timings],
        "Time": [_time(timing) for timing in comparison.timings],
        "Speed-up": [_speedup(comparison, timing.name, baseline.name) for timing in comparison.timings],
        "This change alone": [alone(timing) for timing in comparison.timings],
        "Check": [] if all_verified else [_verdict(timing) for timing in comparison.timings],
    }
    filled = {title: column for title, column in columns.items() if any(column)}
    return Table(list(filled), list(zip(*filled.values(), strict=True)), _notes(comparison), caption)


def _verdict(timing: Timing) -> str:
    return "verified" if timing.status == "verified" else timing.verdict()


def sweep_table(sweep: Sweep, caption: str) -> Table:
    name, rival = sweep.focus
    rows = [
        (
            f"{size:,}",
            *(_time(point[x]) if x in point else "" for x in (rival, name)),
            _speedup(point, name, rival),
        )
        for size, point in sweep.points.items()
    ]
    faults = [
        f"“{t.name}” at {sweep.parameter} {size}: {t.verdict()}"
        for size, point in sweep.points.items()
        for t in point.timings
        if t.status in ("wrong", "failed")
    ]
    return Table((sweep.parameter.capitalize(), rival, name, "Speed-up (95% range)"), rows, faults, caption)


def profile_table(profile: Profile, caption: str, rows: int = 8) -> Table:
    """Without the profiler's own timing of the call, which would compete with the report's."""
    notes = ["Self time is spent in the function itself, and not in what it calls. Times are for one call."]
    if profile.overhead > 1.2:
        notes.append(f"The profiler adds {profile.overhead - 1:.0%} to that call, so go by the shares.")
    if profile.self_seconds > 1.1 * profile.profiled_seconds:
        notes.append("Several threads ran at once, and their times are added up.")
    return replace(profile.table(rows), notes=[" ".join(notes)], caption=caption)
