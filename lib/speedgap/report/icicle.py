"""A profile as a picture, in which callees hang below their callers."""

from itertools import accumulate

from matplotlib.axes import Axes

from speedgap.profilers.results import Box, Profile
from speedgap.profilers.spans import WAITING
from speedgap.report.canvas import WIDE_INCHES, label_times, titled_axes

_MOST_THREADS = 6


def profile_title(profile: Profile) -> str:
    top = profile.rows[0]
    title = f"The largest share of the time, {top.self_seconds / profile.self_seconds:.0%}, is in {top.name}"
    return f"{title}. The GPU is busy for {profile.gpu_utilisation:.0%} of a call" if profile.gpu else title


def draw_profile(profile: Profile, title: str) -> Axes:
    """Threads work at the same time, so each has a band of its own, on one scale."""
    threads = sorted({box.thread for box in profile.boxes})
    bands = [[box for box in profile.boxes if box.thread == thread] for thread in threads[:_MOST_THREADS]]
    heights = [1 + max(box.depth for box in band) for band in bands]
    tops = [0.0, *accumulate(height + 0.6 for height in heights)]
    axes = titled_axes(title, 1.1 + 0.28 * tops[-1], WIDE_INCHES)
    whole = max(box.start + box.seconds for box in profile.boxes)
    for band, top in zip(bands, tops, strict=False):
        for box in band:
            _draw_box(axes, box, top + box.depth, whole, _colour(box, profile))
    axes.set(xlim=(0, whole), ylim=(tops[-1] - 1, -0.5), yticks=[])
    if len(bands) > 1:
        axes.set_yticks(tops[:-1], ["Calling thread", *(f"Thread {n + 1}" for n in range(1, len(bands)))])
        axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    label = "Time for one call, under the profiler. What a function calls hangs below it."
    if undrawn := threads[_MOST_THREADS:]:
        label += f" Threads not drawn: {len(undrawn)}."
    axes.set_xlabel(label)
    label_times(axes.xaxis)
    return axes


def _colour(box: Box, profile: Profile) -> str:
    if box.name == WAITING:
        return "#EEEEEE"
    return "#F4A261" if box.name == profile.rows[0].name else ("#B3CDE3", "#CCEBC5", "#DECBE4")[box.depth % 3]


def _draw_box(axes: Axes, box: Box, row: float, whole: float, colour: str) -> None:
    axes.barh(row, box.seconds, 1, box.start, color=colour, edgecolor="white", linewidth=0.8)
    room = int(box.seconds / whole * 125)  # characters
    if room >= 5:
        name = box.name if len(box.name) < room else box.name.removeprefix("aten::").split(" (")[0]
        name = name if len(name) < room else f"{name[: room - 2]}…"
        axes.text(box.start + whole * 0.003, row, name, va="center", fontsize=7.5)
