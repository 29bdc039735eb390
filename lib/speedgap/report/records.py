"""Everything that one run of a notebook measured, and its JSON file."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import StringConstraints, TypeAdapter, ValidationError

from speedgap.checks.work import Work
from speedgap.display import Table, listed
from speedgap.files import write_atomically
from speedgap.profilers.results import Profile
from speedgap.timing.ceilings import Ceilings
from speedgap.timing.machine import Machine
from speedgap.timing.results import Comparison
from speedgap.timing.statistics import Ratio

T = TypeVar("T")
FORMAT = 1
FILE_NAME = "results.json"
# Names the folder for a headless run's results. Without it the notebook is being explored by hand.
OUTPUT_VARIABLE = "SPEEDGAP_OUTPUT"

# These become file names, and records come from other people.
Key = Annotated[str, StringConstraints(pattern=r"^\w[\w .-]*$")]


@dataclass(frozen=True)
class Sweep:
    """One comparison for each size. `focus` names the two variants whose order is in question."""

    parameter: str
    points: dict[int, Comparison]
    focus: tuple[str, str]

    def verdict(self, subject: str = "", rival: str = "") -> str:
        """Where the first of `focus` is ahead of the second, and where behind, under any other names."""
        subject, rival = subject or f"“{self.focus[0]}”", rival or f"“{self.focus[1]}”"
        ratios = {size: r for size, point in self.points.items() if (r := point.ratio(*self.focus))}
        if not ratios:
            return f"{subject} could not be compared with {rival}"
        if all(ratio.faster for ratio in ratios.values()):
            return f"{subject} is faster than {rival} at every {self.parameter} measured"
        if all(ratio.slower for ratio in ratios.values()):
            return f"{subject} is slower than {rival} at every {self.parameter} measured"
        groups = {
            ("faster", "than"): [size for size, ratio in ratios.items() if ratio.faster],
            ("not clearly different", "from"): [size for size, ratio in ratios.items() if ratio.tie],
            ("slower", "than"): [size for size, ratio in ratios.items() if ratio.slower],
        }
        ordered = sorted((sizes, words) for words, sizes in groups.items() if sizes)
        parts = [
            f"{word} {'at' if index else f'{joint} {rival} at {self.parameter}'} {listed(map(str, sizes))}"
            for index, (sizes, (word, joint)) in enumerate(ordered)
        ]
        return f"{subject} is {'; '.join(parts)}"


@dataclass(frozen=True)
class Fix:
    changes: str
    gain: Ratio
    seconds: float


@dataclass(frozen=True)
class Answer:
    cause: str
    before: float
    stock: Fix  # the best that PyTorch alone offers
    best: Fix
    rival: str  # how the best fix stands against the fastest peer
    busy: bool = False


@dataclass(frozen=True)
class Record:
    name: Key
    title: str
    date: str
    machine: Machine
    parameters: dict[str, Any]
    ceilings: Ceilings
    answer: Answer | None = None
    left_out: list[str] = field(default_factory=list)
    ladders: dict[Key, Comparison] = field(default_factory=dict)
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    profiles: dict[Key, Profile] = field(default_factory=dict)
    sweeps: dict[Key, Sweep] = field(default_factory=dict)
    works: dict[str, Work] = field(default_factory=dict)
    facts: dict[str, float] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)  # plain text, for reports made on other machines
    example: bool = False  # a tour answers no question, and stays out of the README
    passages: dict[str, str] = field(default_factory=dict)  # the prose that depends on this run, as Markdown
    format: int = FORMAT

    def all_comparisons(self) -> dict[str, Comparison]:
        points = {
            f"{key} at {sweep.parameter} {size}": point
            for key, sweep in self.sweeps.items()
            for size, point in sweep.points.items()
        }
        return self.ladders | self.comparisons | points

    def environment(self) -> Table:
        def spelled(pairs: dict[str, Any], joint: str = " ") -> str:
            return ", ".join(f"{key}{joint}{value}" for key, value in pairs.items())

        machine = self.machine
        rows = [
            ("Hardware", f"{machine.label}, {machine.memory_gb} GB, {machine.system}"),
            ("Versions", spelled(machine.versions)),
            ("Matrix libraries", spelled(machine.blas, ": ")),
            ("Parameters", spelled(self.parameters, " = ")),
            ("Left out", " ".join(self.left_out).replace("`", "") or "nothing"),
        ]
        return Table(("Date", self.date), rows, caption="What this run was measured on")


def by_machine(records: Iterable[Record]) -> dict[str, list[Record]]:
    """Machines with the newest run first."""
    groups: dict[str, list[Record]] = {}
    for record in sorted(records, key=lambda record: record.date, reverse=True):
        groups.setdefault(record.machine.label, []).append(record)
    return {label: sorted(group, key=lambda record: record.name) for label, group in groups.items()}


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def save_record(record: Record, path: Path) -> None:
    # A profile's path means nothing on another machine, and would reveal this one's folders.
    content = _adapter(Record).dump_json(record, exclude={"profiles": {"__all__": {"path"}}})
    write_atomically(path, content + b"\n")


def load_record(path: Path) -> Record:
    return parse_record(path.read_bytes(), str(path))


def parse_record(text: bytes, source: str) -> Record:
    return validated(Record, read_versioned(text, source), source)


def read_versioned(text: bytes, source: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not whole JSON: {error}") from None
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{source} is not a speedgap record: it has no format number")
    if version > FORMAT:
        raise ValueError(f"{source} has format {version}, and this speedgap reads up to {FORMAT}: upgrade it")
    return content


def validated(kind: type[T], content: dict[str, Any], source: str) -> T:
    try:
        return _adapter(kind).validate_python(content)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise ValueError(f"{source} is not a speedgap record: {where}: {fault['msg']}") from None
