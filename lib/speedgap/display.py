"""Numbers as text, and tables that show in a terminal and in a notebook."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import jinja2


def significant(value: float, digits: int = 3) -> str:
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    value = float(f"{value:.{digits}g}")
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def _scaled(value: float, units: dict[str, float]) -> str:
    rounded = abs(float(f"{value:.3g}"))
    unit = next((name for name, size in units.items() if rounded >= size), list(units)[-1])
    return f"{significant(value / units[unit])} {unit}"


def duration(seconds: float) -> str:
    return _scaled(seconds, {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9})


def factor(ratio: float) -> str:
    """A ratio to two digits, or to three where two would hide it or pad it with a zero."""
    return significant(ratio, 3 if 0.995 <= ratio < 1.2 or ratio >= 100 else 2)


def quotient(seconds: float, other_seconds: float) -> str:
    """The ratio of two times as `duration` prints them, so that a reader who divides gets the same."""
    return factor(float(f"{seconds:.3g}") / float(f"{other_seconds:.3g}"))


def listed(items: Iterable[str]) -> str:
    """`listed("abc")` is "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def as_markdown(text: str) -> str:
    """Text on one line, which Markdown shows as it is."""
    return re.sub(
        r"([|<>\[\]*`\\$]|__+|\b_|_\b)", lambda m: "".join(f"\\{c}" for c in m[0]), " ".join(text.split())
    )


def markdown_rows(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def quantity(value: float, unit: str) -> str:
    """`quantity(2.5e9, "FLOP")` is "2.50 GFLOP"."""
    if value < 1000:
        return f"{value:.0f} {unit}"
    return _scaled(value, {f"T{unit}": 1e12, f"G{unit}": 1e9, f"M{unit}": 1e6, f"k{unit}": 1e3})


@cache
def templates() -> "jinja2.Environment":
    import jinja2

    return jinja2.Environment(
        loader=jinja2.PackageLoader("speedgap"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )


@dataclass(frozen=True, repr=False)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    caption: str = ""

    def __repr__(self) -> str:
        lines = [self.header, *self.rows] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*filter(None, [self.caption]), *text, *self.notes])

    def _repr_markdown_(self) -> str:
        header, *rows = ([as_markdown(cell) for cell in row] for row in (self.header, *self.rows))
        parts = [
            self.caption and f"**{as_markdown(self.caption)}**",
            markdown_rows(header, rows).strip() if rows else "",
            f"<sub>{as_markdown(' '.join(self.notes))}</sub>" if self.notes else "",
        ]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        return templates().get_template("table.html.j2").render(table=self)


class ShownAsTable:
    """Records that print, and display in a notebook, as their `table()`."""

    def table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

    def _repr_markdown_(self) -> str:
        return self.table()._repr_markdown_()
