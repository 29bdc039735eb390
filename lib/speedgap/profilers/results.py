"""The record that `profile` returns, the same for every profiler."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from speedgap.display import ShownAsTable, Table, duration, significant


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
    thread: int = 0  # 0 made the call, and the others follow by falling time


@dataclass(frozen=True)
class GpuActivity:
    """What the GPU did for one call. `launches` counts the host's requests, of which a graph is one."""

    busy_seconds: float
    launches: float
    kernels: tuple[Row, ...]  # copies too, by falling time

    @property
    def kernel_count(self) -> float:
        return sum(row.calls for row in self.kernels)


class Recording(NamedTuple):
    seconds: float
    rows: list[Row]
    boxes: list[Box]
    gpu: GpuActivity | None = None


@dataclass(frozen=True, repr=False)
class Profile(ShownAsTable):
    tool: str
    rows: tuple[Row, ...]  # by falling self time
    boxes: tuple[Box, ...]
    calls: int
    plain_seconds: float
    profiled_seconds: float
    path: Path | None = None  # the raw file: pstats for snakeviz, or a trace for Perfetto
    gpu: GpuActivity | None = None  # `rows` and `boxes` are then the host's side

    @property
    def overhead(self) -> float:
        """How many times longer a call takes under the profiler."""
        return self.profiled_seconds / self.plain_seconds

    @property
    def self_seconds(self) -> float:
        return sum(row.self_seconds for row in self.rows)

    @property
    def gpu_utilisation(self) -> float:
        """The share of an unprofiled call in which a kernel is running, as `nvidia-smi` reports it."""
        return min(1.0, self.gpu.busy_seconds / self.plain_seconds) if self.gpu else 0.0

    def gpu_note(self) -> str:
        if not (gpu := self.gpu):
            return ""
        idle = self.plain_seconds * (1 - self.gpu_utilisation)
        return (
            f"A call of {duration(self.plain_seconds)} makes {gpu.launches:,.0f} launches. Its "
            f"{gpu.kernel_count:,.0f} kernels and copies keep the GPU busy for {duration(gpu.busy_seconds)} "
            f"({self.gpu_utilisation:.0%}), and leave it idle for {duration(idle) if idle else 'no time'}."
        )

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
        kernels = self.gpu.kernels if self.gpu else ()
        for row in kernels[: rows // 2]:
            part = f"{row.self_seconds / sum(kernel.self_seconds for kernel in kernels):.1%} of the GPU's"
            lines.append(
                (f"GPU: {row.name}", f"{round(row.calls, 2):g}", duration(row.self_seconds), part, "")
            )
        notes = [self.gpu_note(), note] if self.gpu else [note]
        return Table(("Where", "Calls", "Self time", "Share", "With callees"), lines, notes)

    def snakeviz(self) -> Any:
        """A cProfile result as an interactive chart, for a notebook to show."""
        from speedgap.profilers.viewer import view

        if self.tool != "cprofile" or self.path is None:
            raise ValueError("snakeviz reads a fresh cProfile result; open traces at ui.perfetto.dev")
        return view(self.path)
