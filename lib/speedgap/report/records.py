"""Everything that one run of a notebook measured, and its JSON file."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import StringConstraints, TypeAdapter, ValidationError

from speedgap.checks.work import Work
from speedgap.display import Table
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

    def verdict(self) -> str:
        """Where the first of `focus` is ahead of the second, and where behind."""
        name, rival = self.focus
        ratios = {size: r for size, point in self.points.items() if (r := point.ratio(name, rival))}
        if not ratios:
            return f"{name} could not be compared with {rival}"
        groups = {
            "faster than": [size for size, ratio in ratios.items() if ratio.faster],
            "tied with": [size for size, ratio in ratios.items() if ratio.tie],
            "slower than": [size for size, ratio in ratios.items() if ratio.slower],
        }
        parts = [
            f"{words} {'it' if index else rival} at {self.parameter} {', '.join(map(str, sizes))}"
            for index, (words, sizes) in enumerate(item for item in groups.items() if item[1])
        ]
        return f"{name} is {'; '.join(parts)}"

    def flips(self) -> list[tuple[int, int]]:
        """The neighbouring sizes between which the lead changes hands."""
        ratios = {size: point.ratio(*self.focus) for size, point in self.points.items()}
        decided = [(size, ratio.faster) for size, ratio in ratios.items() if ratio and not ratio.tie]
        return [(a, b) for (a, led), (b, leads) in pairwise(decided) if led != leads]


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
    format: int = FORMAT

    def all_comparisons(self) -> dict[str, Comparison]:
        points = {
            f"{key} at {sweep.parameter} {size}": point
            for key, sweep in self.sweeps.items()
            for size, point in sweep.points.items()
        }
        return self.ladders | self.comparisons | points

    def environment(self) -> Table:
        def listed(pairs: dict[str, Any], joint: str = " ") -> str:
            return ", ".join(f"{key}{joint}{value}" for key, value in pairs.items())

        machine = self.machine
        rows = [
            ("Hardware", f"{machine.label}, {machine.memory_gb} GB, {machine.system}"),
            ("Versions", listed(machine.versions)),
            ("Matrix libraries", listed(machine.blas, ": ")),
            ("Parameters", listed(self.parameters, " = ")),
            ("Left out", " ".join(self.left_out) or "nothing"),
        ]
        return Table(("Run of", self.date), rows)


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
