"""A notebook's one run: it measures, shows each result, and keeps it for the record."""

import datetime
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from speedgap import frameworks
from speedgap.checks.work import Work, compare_work, count_work
from speedgap.display import Table, duration
from speedgap.files import write_atomically
from speedgap.profilers.results import Profile
from speedgap.profilers.run import profile
from speedgap.report import prose
from speedgap.report.elsewhere import show_other_machines
from speedgap.report.figures import figures_of
from speedgap.report.peers import load_peer
from speedgap.report.records import (
    FILE_NAME,
    OUTPUT_VARIABLE,
    Answer,
    Fix,
    Record,
    Sweep,
    save_record,
)
from speedgap.report.showing import placeholder, show, show_figure
from speedgap.report.showing import say as say
from speedgap.timing.ceilings import measure_ceilings
from speedgap.timing.compare import BusyMachineWarning, compare
from speedgap.timing.machine import describe_machine
from speedgap.timing.results import Comparison
from speedgap.timing.variant import Entry, Variant


def ours(variant: Variant, rung: str) -> Variant:
    """Mark a variant as using speedgap's own engine, on top of `rung`."""
    return replace(variant, framework=prose.OURS, builds_on=rung)


def show_source(*objects: Any) -> None:
    say(prose.source_of(*objects))


class Study:
    def __init__(
        self,
        name: str,
        title: str,
        *,
        device: str | None,
        threads: int | None,
        seed: int,
        seconds: float,
        **sizes: Any,
    ) -> None:
        if device not in (None, "cpu") and not str(device).startswith("cuda"):
            raise ValueError(f"device must be None, 'cpu' or 'cuda', got {device!r}")
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ValueError(f"threads must be None or a whole number, at least 1; got {threads!r}")
        self.device = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
        if self.device == "cuda":
            torch.cuda.set_device(torch.device(device or "cuda").index or 0)
            frameworks.share_gpu_at_full_precision()
            sizes["tf32"] = False
        self.threads, self.seed, self.seconds = threads or frameworks.default_threads(), seed, seconds
        self.interactive = OUTPUT_VARIABLE not in os.environ
        self.folder = Path(os.environ.get(OUTPUT_VARIABLE) or Path("..", "reports", "lab", name))
        frameworks.size_thread_pools(self.threads)
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        self.record = Record(
            name,
            title,
            datetime.date.today().isoformat(),
            describe_machine(self.threads, self.device),
            {"device": self.device, "threads": self.threads, "seed": seed, "seconds": seconds, **sizes},
            measure_ceilings(threads=self.threads, device=self.device, seconds=seconds / 4),
        )
        if device and not device.startswith(self.device):
            self.leave_out(f"The run on {device}: there is no GPU, so everything ran on the CPU.")
        self._answer_with = placeholder("*Run all cells to see the short answer here.*")

    def leave_out(self, what: str) -> None:
        if what not in self.record.left_out:
            self.record.left_out.append(what)
        say(f"*Left out.* {what}")

    def has(self, peer: str) -> bool:
        """Import a peer onto this study's device, or say that it is left out."""
        if obstacle := load_peer(peer, self.device):
            self.leave_out(f"Everything that needs {peer}, which {obstacle}.")
        return not obstacle

    def floor(self, work: Work, bytes_moved: float = 0) -> float:
        dtype = "float64" if "float64" in work.dtypes else "float32"
        return self.record.ceilings.floor(work.matrix_flops, bytes_moved=bytes_moved, dtype=dtype)

    def fact(self, key: str, value: float) -> float:
        self.record.facts[key] = float(value)
        return value

    def finding(self, text: str) -> None:
        """Say something that only this hardware can show, and keep it for reports that are made elsewhere."""
        self.record.findings.append(text.replace("*", "").replace("`", ""))
        say(text)

    def _measure(self, variants: Mapping[str, Entry], **options: Any) -> Comparison:
        options = {"check": True, "seed": self.seed, "seconds": self.seconds} | options
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BusyMachineWarning)  # its table and figure say so
            result = compare(variants, threads=self.threads, **options)
        timings = tuple(replace(t, framework=t.framework or prose.HOME) for t in result.timings)
        return replace(result, timings=timings)

    def _draw(self, key: str) -> None:
        png = figures_of(self.record)[key]()
        write_atomically(self.folder / f"{key}.png", png)
        show_figure(png, key)

    def compare(self, key: str, variants: Mapping[str, Entry], **options: Any) -> Comparison:
        """`speedgap.compare`, checked and seeded, shown as a table."""
        result = self.record.comparisons[key] = self._measure(variants, **options)
        show(result)
        return result

    def ladder(self, key: str, variants: Mapping[str, Entry], **options: Any) -> Comparison:
        """`compare`, with a figure."""
        result = self.record.ladders[key] = self._measure(variants, **options)
        self._draw(key)
        show(result)
        return result

    def sweep(
        self,
        key: str,
        parameter: str,
        sizes: Iterable[int],
        variants_at: Callable[[int], Mapping[str, Entry]],
        focus: tuple[str, str],
        **options: Any,
    ) -> Sweep:
        options = {"seconds": self.seconds / 2} | options
        points = {size: self._measure(variants_at(size), **options) for size in sorted(sizes)}
        sweep = self.record.sweeps[key] = Sweep(parameter, points, focus)
        self._draw(key)
        rows = [(f"{size:,}", str(point.ratio(*focus) or "not measured")) for size, point in points.items()]
        faults = [
            f"{t.name} at {parameter} {size}: {t.verdict()}"
            for size, point in points.items()
            for t in point.timings
            if t.status in ("wrong", "failed")
        ]
        show(Table((parameter, f"Speed-up of “{focus[0]}” over “{focus[1]}” (95%)"), rows, faults))
        return sweep

    def profile(self, key: str, call: Callable[[], object], tool: str, **options: Any) -> Profile:
        file = self.folder / f"{key}.{'prof' if tool == 'cprofile' else 'trace.json'}"
        result = profile(call, tool, seconds=self.seconds / 2, path=file, **options)
        self.record.profiles[key] = result
        self._draw(key)
        show(result)
        viewer = "`snakeviz`" if tool == "cprofile" else "Perfetto"
        say(f"*The raw file, for {viewer}, is `{self.record.name}/{file.name}` in the reports' folder.*")
        if tool == "cprofile" and self.interactive:
            show(result.snakeviz())
        return result

    def count(self, calls: Mapping[str, Callable[[], object]], rows: int = 4) -> dict[str, Work]:
        for call in calls.values():
            call()  # a first call also creates the optimizer's state
        works = {name: count_work(call) for name, call in calls.items()}
        self.record.works.update(works)
        show(compare_work(works, rows=rows))
        return works

    def conclude(self, ladder: Comparison, *, cause: str, explanation: str, example: bool = False) -> None:
        """Put the short answer at the top, show what the run ran on, and save the record."""
        stock, best = (prose.best_fix(ladder, stock=stock) for stock in (True, False))
        fixes = [
            Fix(
                ", ".join(prose.helpful_rungs(ladder, top)) or "nothing clear",
                ladder.speedup(top.name),
                top.median,
            )
            for top in (stock, best)
        ]
        answer = Answer(
            cause,
            ladder.timings[0].median,
            fixes[0],
            fixes[1],
            prose.standing(ladder, best.name),
            ladder.busy,
        )
        self.record = replace(self.record, answer=answer, example=example)
        save_record(self.record, self.folder / FILE_NAME)
        lines = [
            f"{fix.changes}: **{fix.gain}**, from {duration(answer.before)} to {duration(fix.seconds)}"
            for fix in fixes
        ]
        text = (
            f"{explanation}\n\n- **Cause.** {cause}.\n- **With stock PyTorch.** {lines[0]}.\n"
            f"- **Best fix.** {lines[1]}; {answer.rival}.\n- **Measured on** {self.record.machine.label}."
        )
        self._answer_with(f"{text}\n\n{ladder.busy_note() if ladder.busy else ''}")
        show(self.record.environment(), self.record.ceilings)
        show_other_machines(Path(".." if self.interactive else ".", "figures"), self.record)
