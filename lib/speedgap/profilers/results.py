"""The record that `profile` returns, the same for every profiler."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speedgap.display import ShownAsTable, Table, duration, significant

# Boxes narrower than this share of the whole cannot be seen, and are not stored.
SMALLEST_BOX = 0.002


@dataclass(frozen=True)
class Row:
    """A function or operation. Its figures are for one call of the profiled callable."""

    name: str
    calls: float
    self_seconds: float
    total_seconds: float


@dataclass(frozen=True)
class Box:
    """A box of the icicle, placed in seconds for one call of the profiled callable."""

    name: str
    depth: int
    start: float
    seconds: float


@dataclass(frozen=True, repr=False)
class Profile(ShownAsTable):
    tool: str
    rows: tuple[Row, ...]  # by falling self time
    boxes: tuple[Box, ...]
    calls: int
    plain_seconds: float
    profiled_seconds: float
    path: Path | None = None  # the raw file: pstats for snakeviz, or a trace for Perfetto

    @property
    def overhead(self) -> float:
        """How many times longer a call takes under the profiler."""
        return self.profiled_seconds / self.plain_seconds

    @property
    def self_seconds(self) -> float:
        return sum(row.self_seconds for row in self.rows)

    def share(self, *fragments: str) -> float:
        """The share of self time in rows whose name holds any of `fragments`."""
        matching = [row for row in self.rows if any(fragment in row.name for fragment in fragments)]
        return sum(row.self_seconds for row in matching) / self.self_seconds

    def table(self, rows: int = 10) -> Table:
        def share(seconds: float) -> str:
            return f"{seconds / self.self_seconds:.1%}"

        lines = [
            (
                row.name,
                f"{round(row.calls, 2):g}",
                duration(row.self_seconds),
                share(row.self_seconds),
                duration(row.total_seconds),
            )
            for row in self.rows[:rows]
        ]
        if rest := self.rows[rows:]:
            seconds = sum(row.self_seconds for row in rest)
            lines.append((f"{len(rest)} more", "", duration(seconds), share(seconds), ""))
        note = (
            f"Profiler: {self.tool}; times are for one call, averaged over {self.calls:,}. Its overhead is "
            f"{significant(self.overhead)}×: {duration(self.profiled_seconds)} a call with it, "
            f"{duration(self.plain_seconds)} without."
        )
        if self.overhead > 2:
            note += " That is enough to distort the shares."
        if self.self_seconds > 1.1 * self.profiled_seconds:
            note += " Self times are summed over threads, so they exceed the call's."
        return Table(("Where", "Calls", "Self time", "Share", "With callees"), lines, [note])

    def snakeviz(self) -> Any:
        """Serve a cProfile result on loopback until Python exits, and return a frame that shows it."""
        from speedgap.profilers.viewer import serve

        if self.tool != "cprofile" or self.path is None:
            raise ValueError("snakeviz reads a fresh cProfile result; open traces at ui.perfetto.dev")
        return serve(self.path)
