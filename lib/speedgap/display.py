"""Numbers as text, and tables that show in a terminal and in a notebook."""

import math
from collections.abc import Sequence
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

    def __repr__(self) -> str:
        lines = [self.header, *self.rows] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*text, *self.notes])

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
