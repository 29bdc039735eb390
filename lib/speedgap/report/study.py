"""A notebook's one run: it measures, shows each result, and keeps it for the record."""

import datetime
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from importlib import util
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote

import torch

from speedgap import frameworks
from speedgap.checks.work import Work, compare_work, count_work
from speedgap.engine.explanation import Explanation
from speedgap.files import write_atomically
from speedgap.profilers.results import Profile
from speedgap.profilers.run import profile
from speedgap.report import prose, summary, tables
from speedgap.report.elsewhere import show_other_machines
from speedgap.report.figures import figures_of, title_passage
from speedgap.report.interrupts import let_imports_finish
from speedgap.report.passages import Passages
from speedgap.report.peers import load_peer
from speedgap.report.records import FILE_NAME, OUTPUT_VARIABLE, Record, Sweep, save_record
from speedgap.report.showing import placeholder, show, show_figure
from speedgap.report.showing import say as say
from speedgap.timing.ceilings import measure_ceilings
from speedgap.timing.compare import BusyMachineWarning, compare
from speedgap.timing.machine import describe_machine
from speedgap.timing.results import Comparison
from speedgap.timing.variant import Entry, Variant


def ours(variant: Variant, builds_on: str) -> Variant:
    """Mark a variant as adding speedgap's own engine to another."""
    return replace(variant, framework=prose.OURS, builds_on=builds_on)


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
        let_imports_finish()
        self.device = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
        if self.device == "cuda":
            torch.cuda.set_device(torch.device(device or "cuda").index or 0)
            frameworks.share_gpu_at_full_precision()
            sizes["tf32"] = False
        self.threads, self.seed, self.seconds = threads or frameworks.default_threads(), seed, seconds
        self.interactive = OUTPUT_VARIABLE not in os.environ
        self.root = Path(".." if self.interactive else ".")
        self.notebooks = Path("." if self.interactive else "notebooks")
        self.folder = Path(os.environ.get(OUTPUT_VARIABLE) or self.root / "reports" / "lab" / name)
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
        self._passages = Passages(self.notebooks, name)
        self._waiting: dict[str, tuple[str, Callable[[str], None]]] = {}
        self._answer_with = placeholder(
            "*Run all cells to see the short answer here.*", passage=summary.SHORT_ANSWER
        )
        if device and not device.startswith(self.device):
            self.leave_out(f"The run on {device}: there is no GPU, so everything ran on the CPU.")

    def leave_out(self, what: str) -> None:
        if what not in self.record.left_out:
            self.record.left_out.append(what)
        say(f"*Left out of this run.* {what}")

    def has(self, peer: str) -> bool:
        """Import a peer onto this study's device, or say that it is left out."""
        if obstacle := load_peer(peer, self.device, self.record.machine):
            self.leave_out(f"Everything that needs {peer}, which {obstacle}.")
        return not obstacle

    def floor(self, work: Work, bytes_moved: float = 0) -> float:
        dtype = "float64" if "float64" in work.dtypes else "float32"
        flops = work.matrix_flops or work.flops or 1  # never none: notebooks divide by the floor
        return self.record.ceilings.floor(flops, bytes_moved=bytes_moved, dtype=dtype)

    def fact(self, key: str, value: float) -> float:
        self.record.facts[key] = float(value)
        return value

    def passage(self, name: str) -> str:
        """A block of `prose/NAME.md.j2`, filled in from what has been measured."""
        self.record.passages[name] = self._passages.render(name, self.record)
        return self.record.passages[name]

    def tell(self, name: str, *, after: str = "") -> None:
        """Show a passage. With `after`, it waits for that comparison, so that nothing is timed twice."""
        if after and after not in self.record.all_comparisons():
            waiting = "*This paragraph appears once the versions have been timed, further down.*"
            self._waiting[name] = after, placeholder(waiting, passage=name)
        else:
            say(self.passage(name), passage=name)

    def tell_compilation(self, explanation: Explanation) -> None:
        say(prose.compilation(explanation))

    def finding(self, text: str) -> None:
        """Say something that only this hardware can show, and keep it for reports that are made elsewhere."""
        self.record.findings.append(summary.without_markup(text))
        say(text)

    def script(self) -> ModuleType:
        """Show `fixes/NAME.py`, and import it, so that what is timed is what the reader pastes."""
        path = (self.notebooks / "fixes" / f"{self.record.name}.py").absolute()
        say(prose.fenced(path.read_text(encoding="utf-8-sig")))
        spec = util.spec_from_file_location("fix", path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def measure(self, key: str, variants: Mapping[str, Entry], **options: Any) -> Comparison:
        """`speedgap.compare`, checked and seeded. It is kept in the record, and not shown."""
        self.record.comparisons[key] = self._compare(variants, **options)
        self._tell_what_waited_for(key)
        return self.record.comparisons[key]

    def compare(
        self, key: str, variants: Mapping[str, Entry], *, caption: str = "", **options: Any
    ) -> Comparison:
        """`measure`, shown as a table."""
        result = self.measure(key, variants, **options)
        show(tables.timings_table(result, caption or "The time of each version"))
        return result

    def ladder(
        self, key: str, variants: Mapping[str, Entry], *, caption: str = "", **options: Any
    ) -> Comparison:
        """`compare`, with a figure."""
        result = self.record.ladders[key] = self._compare(variants, **options)
        self._tell_what_waited_for(key)
        self._draw(key)
        show(tables.timings_table(result, caption or "The time of each version"))
        return result

    def sweep(
        self,
        key: str,
        parameter: str,
        sizes: Iterable[int],
        variants_at: Callable[[int], Mapping[str, Entry]],
        focus: tuple[str, str],
        *,
        known: Mapping[int, Comparison] | None = None,
        caption: str = "",
        **options: Any,
    ) -> Sweep:
        """A comparison at each size. `known` holds those that were made already, under the same names."""
        options, known = {"seconds": self.seconds / 2} | options, known or {}
        points = {size: self._compare(variants_at(size), **options) for size in sorted({*sizes} - {*known})}
        names = {*focus, *(timing.name for point in points.values() for timing in point.timings)}
        for size, earlier in known.items():
            points[size] = replace(earlier, timings=tuple(t for t in earlier.timings if t.name in names))
        sweep = self.record.sweeps[key] = Sweep(parameter, dict(sorted(points.items())), focus)
        self._draw(key)
        show(tables.sweep_table(sweep, caption or f"Two of the versions, at each {parameter}"))
        return sweep

    def profile(
        self, key: str, call: Callable[[], object], tool: str, *, caption: str = "", **options: Any
    ) -> Profile:
        file = self.folder / f"{key}.{'prof' if tool == 'cprofile' else 'trace.json'}"
        result = profile(call, tool, seconds=self.seconds / 2, path=file, **options)
        self.record.profiles[key] = result
        self._draw(key)
        show(tables.profile_table(result, caption or "Where the time goes"))
        viewer = "snakeviz" if tool == "cprofile" else "Perfetto"
        if self.interactive:
            say(f"The raw profile, for {viewer}, is `{file.as_posix()}`.")
        else:
            link = quote(f"{self.record.name}/{file.name}")
            say(f"[The raw profile]({link}) opens in {viewer}.", page_only=True)
        if tool == "cprofile" and self.interactive:
            show(result.snakeviz())
        return result

    def count(
        self, calls: Mapping[str, Callable[[], object]], rows: int = 4, *, caption: str = ""
    ) -> dict[str, Work]:
        for call in calls.values():
            call()  # a first call also creates the optimizer's state
        works = {name: count_work(call) for name, call in calls.items()}
        self.record.works.update(works)
        show(replace(compare_work(works, rows=rows), caption=caption or "The arithmetic in one call"))
        return works

    def conclude(
        self, ladder: Comparison, *, cause: str = "", explanation: str = "", example: bool = False
    ) -> None:
        """Put the short answer at the top, show what the run ran on, and save the record.

        The notebook's passages give the words, or else `explanation`, `cause` and the best fix do.
        """
        own = {
            name: self.passage(name)
            for name in (summary.SHORT_ANSWER, *summary.COLUMNS)
            if name in self._passages
        }
        answer = summary.answer_from(ladder, cause or summary.without_markup(own.get("cause", "")))
        if summary.SHORT_ANSWER not in own:
            sentences = [*summary.plain_summary(answer).values(), answer.rival and f"That is {answer.rival}."]
            paragraphs = [explanation, " ".join(filter(None, sentences))]
            self.record.passages[summary.SHORT_ANSWER] = "\n\n".join(filter(None, paragraphs))
        self.record = replace(self.record, answer=answer, example=example)
        save_record(self.record, self.folder / FILE_NAME)
        self._answer_with(summary.passage(self.record, summary.SHORT_ANSWER))
        show(self.record.environment())
        show(replace(self.record.ceilings.table(), caption="The best rates that this machine reached"))
        show_other_machines(self.root / "figures", self.record)

    def _compare(self, variants: Mapping[str, Entry], **options: Any) -> Comparison:
        options = {"check": True, "seed": self.seed, "seconds": self.seconds} | options
        if isinstance(options.get("headline"), list):  # it may name a framework that this run left out
            options["headline"] = [pair for pair in options["headline"] if variants.keys() >= set(pair)]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BusyMachineWarning)  # its table and figure say so
            result = compare(variants, threads=self.threads, **options)
        timings = tuple(replace(t, framework=t.framework or prose.HOME) for t in result.timings)
        return replace(result, timings=timings)

    def _tell_what_waited_for(self, key: str) -> None:
        for name, (after, fill) in self._waiting.items():
            if after == key:
                fill(self.passage(name))

    def _draw(self, key: str) -> None:
        if title_passage(key) in self._passages:
            self.passage(title_passage(key))
        drawing = figures_of(self.record)[key]
        write_atomically(self.folder / f"{key}.png", png := drawing.png())
        show_figure(png, drawing.alt, figure=key)
