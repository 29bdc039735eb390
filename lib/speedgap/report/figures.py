"""Figures, drawn from records alone. Each title states that figure's finding."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import matplotlib
import numpy as np
import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, NullLocator

from speedgap.display import duration, quotient
from speedgap.report.canvas import label_times, titled_axes
from speedgap.report.icicle import draw_profile, profile_title
from speedgap.report.prose import best_fix, versus
from speedgap.report.records import Record, Sweep
from speedgap.timing.results import Comparison, Timing

# Okabe and Ito's palette, which survives colour blindness.
_COLOURS = {
    "PyTorch": "#D55E00",
    "speedgap": "#332288",
    "TensorFlow": "#E69F00",
    "NumPy": "#0072B2",
    "JAX": "#009E73",
    "ONNX Runtime": "#CC79A7",
    "Lua Torch": "#56B4E9",
}
_STYLE = {"font.size": 10.5, "axes.spines.top": False, "axes.spines.right": False, "text.parse_math": False}
# A variant this much slower than the baseline would flatten the others, so its bar runs off the edge.
_OFF_THE_SCALE = 2.5


def _colour(timing: Timing) -> str:
    return _COLOURS.get(timing.framework, "#777777")


def _label(ladder: Comparison, timing: Timing) -> str:
    parts = [duration(timing.median)] if timing.samples else []
    if timing is not ladder.timings[0] and (ratio := ladder.ratio(timing.name)):
        parts.append("a tie" if ratio.tie else f"{quotient(ladder.timings[0].median, timing.median)}×")
    if timing.status != "verified":
        parts.append(timing.status.replace("_", " "))
    return ", ".join(parts)


def draw_ladder(ladder: Comparison, title: str) -> Axes:
    axes = titled_axes(title, 1.0 + 0.44 * len(ladder.timings))
    timed = [timing for timing in ladder.timings if timing.samples]
    on_scale = [max(t.quartiles) for t in timed if t.median <= _OFF_THE_SCALE * timed[0].median]
    reach = 1.15 * max(on_scale, default=1.0)
    for row, timing in enumerate(ladder.timings):
        above = {"textcoords": "offset points", "va": "bottom"}
        name = timing.name + " (off the scale)" * bool(timing.samples and timing.median > reach)
        axes.annotate(name, (0, row), (3, 7), **above)  # type: ignore[arg-type]
        axes.annotate(_label(ladder, timing), (reach, row), (0, 7), ha="right", weight="bold", **above)  # type: ignore[arg-type]
        if not timing.samples:
            continue
        colour = _colour(timing)
        axes.barh(row, timing.median, 0.34, color=colour, alpha=0.35, hatch="" if timing.eligible else "///")
        # Spread evenly: random jitter would change the file each time, and draw from the user's generator.
        rows = row + np.linspace(-0.1, 0.1, len(timing.samples))
        within = np.minimum(timing.samples, reach * 0.99)
        markers = {"marker": ">" if timing.median > reach else "o", "s": 11, "linewidth": 0}
        seaborn.scatterplot(x=within, y=rows, color=colour, ax=axes, **markers)
    axes.set(xlim=(0, reach), ylim=(len(ladder.timings) - 0.65, -0.8), yticks=[])
    axes.set_xlabel(
        "Dots are samples, and bars their medians. × is the speed-up over the first.", fontsize=9.5
    )
    axes.xaxis.set_major_locator(MaxNLocator(5))
    label_times(axes.xaxis)
    return axes


def draw_sweep(sweep: Sweep, title: str) -> Axes:
    axes = titled_axes(title, 4.6)
    names = dict.fromkeys(timing.name for point in sweep.points.values() for timing in point.timings)
    dashes: dict[str, cycle[str]] = {}
    for name, marker in zip(names, cycle("osD^vP*X")):
        timings = {n: x[name] for n, x in sweep.points.items() if name in x and x[name].status != "wrong"}
        if not timings:
            continue
        first = next(iter(timings.values()))
        sizes, seconds = zip(*((n, sample) for n, t in timings.items() for sample in t.samples), strict=True)
        samples = {"x": np.array(sizes), "y": np.array(seconds), "color": _colour(first), "ax": axes}
        dash = next(dashes.setdefault(first.framework, cycle(["-", "--", ":", "-."])))
        seaborn.scatterplot(**samples, s=9, alpha=0.4, linewidth=0)
        seaborn.lineplot(
            **samples, estimator="median", errorbar=None, marker=marker, linestyle=dash, label=name
        )
    axes.set(
        xscale="log", yscale="log", xlabel=sweep.parameter.capitalize(), ylabel="Time: samples and median"
    )
    axes.set_xticks(list(sweep.points), [f"{size:,}" for size in sweep.points])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.yaxis.set_minor_formatter(NullFormatter())
    label_times(axes.yaxis)
    axes.grid(axis="y", color="#eee")
    axes.legend(loc="upper center", bbox_to_anchor=(0.45, -0.17), ncols=2, frameon=False, fontsize=9.5)
    return axes


@dataclass(frozen=True)
class Drawing:
    title: str
    content: str  # what it shows, for a reader who cannot see it
    footer: str
    draw: Callable[[str], Axes]

    @property
    def alt(self) -> str:
        return f"{self.title}. {self.content}."

    def png(self) -> bytes:
        with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
            figure = self.draw(self.title).figure
            assert isinstance(figure, Figure)
            figure.supxlabel(self.footer, x=0.99, ha="right", fontsize=7.5, color="#666", wrap=True)
            figure.savefig(buffer := io.BytesIO(), format="png", dpi=140, metadata={"Software": None})
        return buffer.getvalue()


def title_passage(key: str) -> str:
    """The passage that, if a notebook has it, is the title of a figure."""
    return f"{key}_title"


def figures_of(record: Record) -> dict[str, Drawing]:
    drawings = {}

    def add(key: str, title: str, content: str, draw: Callable[[str], Axes], busy: bool) -> None:
        footer = f"{record.machine.label}; torch {record.machine.versions['torch']}; {record.date}"
        title = record.passages.get(title_passage(key)) or title
        drawings[key] = Drawing(title, content, footer + "; the machine was busy" * busy, draw)

    for key, ladder in record.ladders.items():
        title = versus(ladder, best_fix(ladder, stock=False).name)
        bars = "; ".join(f"{t.name}, {duration(t.median) if t.samples else t.status}" for t in ladder.timings)
        add(key, title, f"A bar for each version: {bars}", partial(draw_ladder, ladder), ladder.busy)
    for key, profile in record.profiles.items():
        content = "Each function is a box as wide as its time, with the functions that it calls below it"
        add(key, profile_title(profile), content, partial(draw_profile, profile), False)
    for key, sweep in record.sweeps.items():
        content = f"A line for each version shows its time against the {sweep.parameter}"
        add(
            key,
            sweep.verdict(),
            content,
            partial(draw_sweep, sweep),
            any(x.busy for x in sweep.points.values()),
        )
    return drawings
