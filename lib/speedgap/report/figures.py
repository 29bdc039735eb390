"""Figures, drawn from records alone. Each title states that figure's finding."""

import io
import textwrap
from collections.abc import Callable
from functools import partial
from itertools import cycle

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from speedgap.display import duration, significant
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
}
_STYLE = {
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,
}
_WIDTH_INCHES = 9.5


def _colour(timing: Timing) -> str:
    return _COLOURS.get(timing.framework, "#777777")


def _axes(height: float, title: str) -> Axes:
    figure = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
    figure.suptitle(textwrap.fill(title, 95), x=0.01, ha="left", fontweight="bold", fontsize=11)
    return figure.subplots()


def _label_times(axis: matplotlib.axis.Axis) -> None:
    axis.set_major_formatter(FuncFormatter(lambda seconds, _: duration(seconds) if seconds else "0"))


def draw_ladder(ladder: Comparison) -> Axes:
    baseline = ladder.timings[0]
    timed = [timing for timing in ladder.timings if timing.samples]
    title = (
        versus(ladder, best_fix(ladder, stock=False).name, mark="")
        if baseline.eligible
        else "The baseline failed"
    )
    axes = _axes(1.5 + 0.3 * len(ladder.timings), title)
    # One very slow variant must not flatten the others: its bar is cut, and its label has the time.
    medians = [timing.median for timing in timed] or [1.0]
    reach = max([m for m in medians if m <= 2.5 * medians[0]]) * (
        1.15 if max(medians) > 2.5 * medians[0] else 1
    )
    for row, timing in enumerate(ladder.timings):
        label, end = str(timing.status), 0.0
        if timing.samples:
            end = min(timing.median, reach)
            axes.barh(
                row, end, 0.68, color=_colour(timing), hatch="" if timing.eligible else "///", ec="white"
            )
            label = duration(timing.median)
            if timing.median > reach:
                label = f"→ {label}"
            else:
                low, high = (min(quartile, reach * 1.1) for quartile in timing.quartiles)
                axes.plot((low, high), (row, row), color="black", linewidth=1)
                end = high
            if timing is not baseline and (ratio := ladder.ratio(timing.name)):
                label += f"   {significant(ratio.estimate)}×{' (tie)' if ratio.tie else ''}"
            if timing.status != "verified":
                label += f"   {timing.status.replace('_', ' ')}"
        axes.annotate(label, (end, row), (5, 0), textcoords="offset points", va="center")
    frameworks = {timing.framework: _colour(timing) for timing in timed}
    legend = [Patch(color=colour, label=name) for name, colour in frameworks.items()]
    if ladder.floor:
        label = f"floor, {duration(ladder.floor)}"
        legend.append(axes.axvline(ladder.floor, color="#333", linestyle=":", label=label))  # type: ignore[arg-type]
    axes.legend(handles=legend, loc="lower left", bbox_to_anchor=(0, 1), ncols=6, frameon=False)
    axes.set_yticks(range(len(ladder.timings)), [timing.name for timing in ladder.timings])
    axes.set(xlim=(0, reach * 1.4), ylim=(len(ladder.timings) - 0.4, -0.6))
    axes.set_xlabel(f"Median time, with quartiles, and speed-up over “{baseline.name}”")
    _label_times(axes.xaxis)
    return axes


def draw_sweep(sweep: Sweep) -> Axes:
    axes = _axes(4.6, sweep.verdict())
    names = dict.fromkeys(timing.name for point in sweep.points.values() for timing in point.timings)
    dashes: dict[str, cycle[str]] = {}
    for name, marker in zip(names, cycle("osD^vP*X")):
        timings = {
            size: point[name]
            for size, point in sweep.points.items()
            if name in point and point[name].status != "wrong"
        }
        if not timings:
            continue
        sizes, first = list(timings), next(iter(timings.values()))
        dash = next(dashes.setdefault(first.framework, cycle(["-", "--", ":", "-."])))
        medians = [timing.median for timing in timings.values()]
        axes.plot(sizes, medians, marker=marker, linestyle=dash, color=_colour(first), label=name, ms=5)
        low, high = zip(*(timing.quartiles for timing in timings.values()), strict=True)
        axes.fill_between(sizes, low, high, color=_colour(first), alpha=0.15, linewidth=0)
    for low_size, high_size in sweep.flips():
        axes.axvspan(low_size, high_size, color="#000", alpha=0.05, linewidth=0, label="the lead changes")
    axes.set(xscale="log", yscale="log", xlabel=sweep.parameter, ylabel="Median time, with quartiles")
    axes.set_xticks(list(sweep.points), [f"{size:,}" for size in sweep.points])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.yaxis.set_minor_formatter(NullFormatter())
    _label_times(axes.yaxis)
    axes.grid(axis="y", color="#eee")
    entries = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    axes.legend(entries.values(), entries, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return axes


def figures_of(record: Record) -> dict[str, Callable[[], bytes]]:
    """For each figure's name, a function that draws it as a PNG."""

    def png(draw: Callable[[], Axes], busy: bool) -> bytes:
        with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
            figure = draw().figure
            assert isinstance(figure, Figure)
            machine = record.machine
            caption = f"{machine.label}; torch {machine.versions['torch']}; {record.date}"
            caption += "; measured while the machine was busy" if busy else ""
            figure.supxlabel(caption, x=0.99, ha="right", fontsize=8, color="#666")
            figure.savefig(buffer := io.BytesIO(), format="png", dpi=110, metadata={"Software": None})
        return buffer.getvalue()

    drawings = {key: partial(png, partial(draw_ladder, x), x.busy) for key, x in record.ladders.items()}
    drawings |= {
        key: partial(png, partial(draw_profile, x, profile_title(x)), False)
        for key, x in record.profiles.items()
    }
    for key, sweep in record.sweeps.items():
        busy = any(point.busy for point in sweep.points.values())
        drawings[key] = partial(png, partial(draw_sweep, sweep), busy)
    return dict(drawings)
