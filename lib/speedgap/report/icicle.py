"""A profile as a picture, in which callees hang below their callers."""

import matplotlib
from matplotlib.axes import Axes

from speedgap.profilers.results import Profile
from speedgap.report.canvas import WIDE_INCHES, label_times, titled_axes


def profile_title(profile: Profile) -> str:
    top = profile.rows[0]
    title = f"The largest share of the time, {top.self_seconds / profile.self_seconds:.0%}, is in {top.name}"
    return f"{title}. The GPU is busy for {profile.gpu_utilisation:.0%} of a call" if profile.gpu else title


def draw_profile(profile: Profile, title: str) -> Axes:
    top = profile.rows[0]
    depth = 1 + max(box.depth for box in profile.boxes)
    axes = titled_axes(title, 1.1 + 0.28 * depth, WIDE_INCHES)
    whole = sum(box.seconds for box in profile.boxes if box.depth == 0)
    shades = matplotlib.colormaps["Pastel1"]
    for index, box in enumerate(profile.boxes):
        colour = "#F4A261" if box.name == top.name else shades(1 + index % 3)
        axes.barh(box.depth, box.seconds, 1, box.start, color=colour, edgecolor="white", linewidth=0.6)
        room = int(box.seconds / whole * 135)  # characters
        if room >= 5:
            name = box.name if len(box.name) < room else box.name.removeprefix("aten::").split(" (")[0]
            name = name if len(name) < room else f"{name[: room - 2]}…"
            axes.text(box.start + whole * 0.003, box.depth, name, va="center", fontsize=7.5)
    axes.set(xlim=(0, whole), ylim=(depth - 0.5, -0.5), yticks=[])
    axes.spines["left"].set_visible(False)
    axes.set_xlabel("Time under the profiler. What a function calls hangs below it.")
    label_times(axes.xaxis)
    return axes
