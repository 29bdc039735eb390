"""The sheet on which every figure is drawn."""

import textwrap

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from speedgap.display import duration

# Narrow enough that the lettering can be read on a phone.
NARROW_INCHES = 6.0
# Pages let a figure this wide scroll sideways.
WIDE_INCHES = 9.0
_TITLE_LETTERS_AN_INCH, _TITLE_LINE_INCHES = 9.3, 0.22


def titled_axes(title: str, height: float, width: float = NARROW_INCHES) -> Axes:
    """`height` leaves out the title, which gets the lines that it needs."""
    lines = textwrap.wrap(title, int(width * _TITLE_LETTERS_AN_INCH))
    figure = Figure(figsize=(width, height + _TITLE_LINE_INCHES * len(lines)), layout="constrained")
    figure.suptitle("\n".join(lines), x=0.01, ha="left", fontweight="bold", fontsize=11.5)
    return figure.subplots()


def label_times(axis: Axis) -> None:
    axis.set_major_formatter(FuncFormatter(lambda seconds, _: duration(seconds) if seconds else "0"))
