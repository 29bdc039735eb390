"""Sentences made from records, so that an essay stays true on other hardware."""

import inspect
import textwrap
from collections.abc import Mapping
from typing import Any

from speedgap.display import duration
from speedgap.profilers.results import Profile
from speedgap.report.records import Sweep
from speedgap.timing.results import Comparison, Timing

HOME, OURS = "PyTorch", "speedgap"
# A smaller gain is not worth a reader's edit, even when it is real.
_WORTHWHILE, _LARGE = 1.05, 1.5


def versus(comparison: Comparison, name: str, over: str | None = None, *, mark: str = "*") -> str:
    """ "*a* (1.00 ms) is 2.00× faster than *b* (2.00 ms)", or why that cannot be said."""
    over = over or comparison.timings[0].name
    if name == over:
        return f"Nothing was faster than {mark}{over}{mark}"
    ratio = comparison.ratio(name, over)
    if ratio is None:
        return f"{mark}{name}{mark} could not be compared with {mark}{over}{mark} in this run"
    first, second = (f"{mark}{x}{mark} ({duration(comparison[x].median)})" for x in (name, over))
    return f"{first} is {ratio.words()} {second}"


def by_verdict(comparison: Comparison, name: str, over: str | None = None, **endings: str) -> str:
    """`versus`, then the ending that the result earns: `faster=`, `slower=`, `tie=` or `otherwise=`."""
    ratio = comparison.ratio(name, over)
    verdict = ratio and ("faster" if ratio.faster else "slower" if ratio.slower else "tie")
    ending = endings.get(verdict, endings.get("otherwise", "")) if verdict else ""
    return f"{versus(comparison, name, over)}. {ending}".strip()


def flip_summary(sweep: Sweep) -> str:
    spans = " and ".join(f"between {low:,} and {high:,}" for low, high in sweep.flips())
    change = f"The lead changes {spans}." if spans else "The lead does not change in this range."
    return f"On this machine, {sweep.verdict()}. {change}"


def launch_cause(profile: Profile) -> str:
    launches, idle = profile.gpu.launches if profile.gpu else 0, 1 - profile.gpu_utilisation
    return f"A step makes {launches:,.0f} launches, and the GPU is idle for {idle:.0%} of it"


def best_fix(ladder: Comparison, *, stock: bool = True) -> Timing:
    """The fastest variant that keeps the results and descends from the baseline, by stock means or by any."""
    baseline, allowed = ladder.timings[0], (HOME,) if stock else (HOME, OURS)
    fixes = (t for t in ladder.ranking() if t.framework in allowed and lineage(ladder, t)[0] is baseline)
    return next(fixes, baseline)


def fastest_peer(ladder: Comparison) -> Timing | None:
    return next((timing for timing in ladder.ranking() if timing.framework not in (HOME, OURS)), None)


def lineage(ladder: Comparison, timing: Timing) -> list[Timing]:
    """The rungs that lead to `timing`, from the bottom."""
    return [*lineage(ladder, ladder[timing.builds_on]), timing] if timing.builds_on else [timing]


def _worthwhile(ladder: Comparison, timing: Timing) -> bool:
    gain = ladder.ratio(timing.name, timing.builds_on)
    # Slow calls get few rounds, whose wide interval must not hide a large gain from the reader.
    return bool(gain and gain.estimate >= (_WORTHWHILE if gain.faster else _LARGE))


def helpful_rungs(ladder: Comparison, top: Timing) -> list[str]:
    """The changes on the way to `top` that were worth making."""
    return [t.name for t in lineage(ladder, top)[1:] if _worthwhile(ladder, t)]


def standing(ladder: Comparison, name: str | None = None) -> str:
    """How a variant, by default the best stock fix, stands against the fastest peer."""
    peer = fastest_peer(ladder)
    ratio = peer and ladder.ratio(name or best_fix(ladder).name, peer.name)
    return f"{ratio.words()} {peer.name}" if peer and ratio else "no peer was measured"


def advice(ladder: Comparison, snippets: Mapping[str, str]) -> str:
    """The code of each change that helped here, and the names of those that did not."""
    rungs = [timing for timing in ladder.timings if timing.builds_on]
    parts = [
        f"**{t.name}**: {ladder.ratio(t.name, t.builds_on)} over *{t.builds_on}*.\n\n"
        + fenced(snippets[t.name])
        for t in rungs
        if t.name in snippets and _worthwhile(ladder, t)
    ]
    if others := [f"*{t.name}*" for t in rungs if not _worthwhile(ladder, t)]:
        parts.append(f"No clear gain of {_WORTHWHILE - 1:.0%} or more on this machine: {', '.join(others)}.")
    return "\n\n".join(parts)


def fenced(code: str) -> str:
    return f"```python\n{textwrap.dedent(code).strip()}\n```"


def source_of(*objects: Any) -> str:
    return fenced("\n\n".join(textwrap.dedent(inspect.getsource(item)) for item in objects))
