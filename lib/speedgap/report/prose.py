"""Sentences made from measurements, so that a report stays true on other hardware."""

import inspect
import textwrap
from typing import Any

from speedgap.display import as_markdown, duration, quotient
from speedgap.engine.explanation import EAGER, Explanation
from speedgap.report.records import Sweep
from speedgap.timing.results import Comparison, Timing
from speedgap.timing.statistics import Ratio

HOME, OURS = "PyTorch", "speedgap"
# Times that cannot be told apart are called alike only when they are also this close.
_ALIKE = 1.1


def relation(ratio: Ratio, seconds: float, other_seconds: float) -> tuple[str, str]:
    """How one time stands to another, as ("2.6 times faster", "than") or ("about as fast", "as")."""
    if not ratio.tie:
        times = quotient(max(seconds, other_seconds), min(seconds, other_seconds))
        return f"{'roughly ' * ratio.rough}{times} times {'faster' if ratio.faster else 'slower'}", "than"
    alike = 1 / _ALIKE < seconds / other_seconds < _ALIKE
    return ("about as fast", "as") if alike else ("not clearly faster or slower", "than")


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
    allowed = (HOME,) if stock else (HOME, OURS)
    name = ladder.recommended([timing.name for timing in ladder.timings if timing.framework in allowed])
    return ladder[name] if name else ladder.timings[0]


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


def compilation(explanation: Explanation) -> str:
    """What `accelerate` cost, or why it left the code as it was. Its own timings would compete with ours."""
    if not explanation.attempts:
        return "`accelerate` was not called often enough to compile anything."
    if explanation.attempts[-1].chosen == EAGER:
        return f"`accelerate` did not compile this. {as_markdown(explanation.attempts[-1].summary())}"
    spent = duration(sum(attempt.seconds_spent for attempt in explanation.attempts))
    return f"`accelerate` compiles during the first few calls. That took {spent}, on top of these times."


def fenced(code: str) -> str:
    return f"```python\n{textwrap.dedent(code).strip()}\n```"


def source_of(*objects: Any) -> str:
    return fenced("\n\n".join(textwrap.dedent(inspect.getsource(item)) for item in objects))
