"""Sentences made from measurements, so that a report stays true on other hardware."""

import inspect
import textwrap
from typing import Any

from speedgap.display import duration, quotient
from speedgap.report.records import Sweep
from speedgap.timing.results import Comparison, Timing
from speedgap.timing.statistics import Ratio

HOME, OURS = "PyTorch", "speedgap"
# Times that cannot be told apart are called alike only when they are also this close.
_ALIKE = 1.1


def relation(ratio: Ratio, seconds: float, other_seconds: float) -> tuple[str, str]:
    """How one time stands to another, as ("2.6 times faster", "than") or ("about as fast", "as")."""
    if ratio.faster and seconds < other_seconds:
        return f"{quotient(other_seconds, seconds)} times faster", "than"
    if ratio.slower and seconds > other_seconds:
        return f"{quotient(seconds, other_seconds)} times slower", "than"
    alike = 1 / _ALIKE < seconds / other_seconds < _ALIKE
    return ("about as fast", "as") if alike else ("not clearly different", "from")


def versus(comparison: Comparison, name: str, over: str | None = None) -> str:
    """A sentence such as “a” (1.00 ms) is 2.0 times faster than “b” (2.00 ms), or why there is none."""
    over = over or comparison.timings[0].name
    if name == over:
        return f"Nothing was clearly faster than “{over}”"
    ratio = comparison.ratio(name, over)
    if ratio is None:
        return f"“{name}” could not be compared with “{over}” in this run"
    seconds, other = comparison[name].median, comparison[over].median
    words = " ".join(relation(ratio, seconds, other))
    return f"“{name}” ({duration(seconds)}) is {words} “{over}” ({duration(other)})"


def flip_summary(sweep: Sweep) -> str:
    return f"On this machine, {sweep.verdict()}."


def below(ladder: Comparison, timing: Timing) -> Timing:
    """The variant that `timing` changes: the one that it names, or else the baseline."""
    return ladder[timing.builds_on] if timing.builds_on and timing.builds_on in ladder else ladder.timings[0]


def _gains(ladder: Comparison, timing: Timing, over: Timing) -> bool:
    ratio = ladder.ratio(timing.name, over.name)
    return bool(ratio and ratio.faster)


def best_fix(ladder: Comparison, *, stock: bool = True) -> Timing:
    """The fastest variant that keeps the results, with PyTorch alone or by any means. Never a tie."""
    baseline, allowed = ladder.timings[0], (HOME,) if stock else (HOME, OURS)
    fixes = [t for t in ladder.ranking() if t.framework in allowed and _gains(ladder, t, baseline)]
    worthwhile = (t for t in fixes if below(ladder, t) not in fixes or _gains(ladder, t, below(ladder, t)))
    return next(worthwhile, baseline)


def helpful_changes(ladder: Comparison, top: Timing) -> list[str]:
    """The changes on the way to `top` that made a clear difference."""
    path: list[Timing] = []
    while top is not ladder.timings[0] and top not in path:
        path.insert(0, top)
        top = below(ladder, top)
    return [t.name for t in path if _gains(ladder, t, below(ladder, t))] or [t.name for t in path[-1:]]


def fastest_peer(ladder: Comparison) -> Timing | None:
    return next((timing for timing in ladder.ranking() if timing.framework not in (HOME, OURS)), None)


def standing(ladder: Comparison, name: str | None = None) -> str:
    """How a variant, by default the best fix in plain PyTorch, stands against the fastest other framework."""
    peer, name = fastest_peer(ladder), name or best_fix(ladder).name
    if not (peer and (ratio := ladder.ratio(name, peer.name))):
        return ""
    words = " ".join(relation(ratio, ladder[name].median, peer.median))
    return f"{words} {peer.name} ({duration(peer.median)})"


def fenced(code: str) -> str:
    return f"```python\n{textwrap.dedent(code).strip()}\n```"


def source_of(*objects: Any) -> str:
    return fenced("\n\n".join(textwrap.dedent(inspect.getsource(item)) for item in objects))
