"""What the parent asks of one run of a script, and what comes back."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


class CannotDiagnose(ValueError):
    """The script cannot be measured. The message names the cause."""


class Site(NamedTuple):
    """A span of the user's source, in the units of Python's syntax tree."""

    file: str
    line: int
    column: int = 0
    end_line: int = 0
    end_column: int = 0

    def covers(self, other: "Site") -> bool:
        return self.file == other.file and self.line <= other.line <= self.end_line

    @property
    def place(self) -> tuple[str, int]:
        return self.file, self.line


Stack = tuple[Site, ...]  # the user's frames, outermost first


class Sample(NamedTuple):
    """Where the script was at one instant, and the seconds for which that stands."""

    time: float
    seconds: float
    stack: Stack
    inside: tuple[str, ...]  # library frames as "module:function", outermost first
    callee: str  # what the innermost user frame was calling: "torch.cat", ".item" or "operator"
    argument: str = ""  # the type of the first argument, for the callees that a cause asks about
    size: int = 0  # and the elements in all of its arguments

    def within(self, *names: str) -> bool:
        return any(name in frame for frame in self.inside for name in names)


@dataclass
class Loop:
    site: Site
    passes: int = 0
    entries: int = 0
    length: int = 0  # of the latest entry, where the iterable tells
    timed: list[tuple[int, float]] = field(default_factory=list)  # timed passes before each, and its start
    inspected: int = 0  # passes that ran under inspection, which is off the clock
    in_library: bool = False  # such as Keras's `fit`, whose site is the user's call
    open: bool = False
    hot: bool = False  # its passes were too short to go on counting
    ops: list["Op"] = field(default_factory=list)  # of its inspected passes


@dataclass
class Op:
    """Calls of one tensor operation from one place, as seen during inspection."""

    name: str
    kind: str
    stack: Stack
    origin: Stack  # for a backward operation, the place of its forward one
    node: str  # the autograd node that ran it, if any
    shapes: tuple[tuple[int, ...], ...]
    output: tuple[int, ...]
    dtype: str
    device: str
    stride: tuple[int, ...]
    flops: int | None  # of one call
    calls: int = 0
    seconds: float = 0.0  # PyTorch only
    notes: dict[str, float] = field(default_factory=dict)  # from each cause's probe

    @property
    def is_matrix(self) -> bool:
        return self.kind in ("product", "convolution")


@dataclass
class Event:
    """Calls of one hooked function from one place."""

    name: str
    stack: Stack
    detail: Any
    first: float
    calls: int = 0


class Form(NamedTuple):
    """What must be equal to the letter: a type, a shape, a length or a digest."""

    value: str | int


class Numbers(NamedTuple):
    table: Any  # a short array with two axes, into which a long one is folded
    exact: bool  # whole numbers, which rounding does not move


Leaf = Form | Numbers | str
Leaves = dict[str, Leaf]  # by their path within a value
WEIGHTS = " weights"  # ends the path of what is trained


@dataclass
class Snapshot:
    """All that a script has produced so far."""

    variables: dict[tuple[str, str], Leaves] = field(default_factory=dict)  # by scope and name
    generators: str = ""  # a digest of the random generators' states
    printed: int = 0  # bytes of standard output
    logged: str = ""  # the script's own writes to standard error
    files: dict[str, Leaves] = field(default_factory=dict)  # at the cut and at the end
    steps: int = 0


@dataclass
class Failure:
    kind: Literal["crash", "hang", "input", "exit", "refused"]  # the last by the containment
    message: str
    site: Site | None = None


@dataclass
class Observation:
    seconds: float = 0.0  # without imports and inspection, up to the cut if there was one
    finished: bool = False
    failure: Failure | None = None
    loops: list[Loop] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)  # of a run that counts work
    whole_steps: bool = True  # False if a step was too long to inspect to its end
    inspecting: bool = False  # whether the run ended under inspection
    events: list[Event] = field(default_factory=list)
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # by passes done; END for the last
    printed: bytes = b""
    notes: list[str] = field(default_factory=list)
    frameworks: tuple[str, ...] = ()


END = -1


@dataclass(frozen=True)
class Plan:
    script: str
    arguments: tuple[str, ...]
    task: Literal["watch", "trial", "count"]
    sources: dict[str, str]  # text that stands in for files: the script itself, and any patched module
    timeout: float
    seconds: float = 6.0  # of steps, after which a long run is stopped
    finish: float = 1.5  # unless it would end within this many times as long
    inspect: bool = True
    loops: tuple[tuple[str, int], ...] = ()  # for a trial: the nested loops that lead to the step
    marker: int = 0  # which of them paces the snapshots
    cut: int | None = None  # the passes of that loop after which the loops are left
    checked: bool = True  # whether a trial's results are wanted, or only its time
    clock_rate: float = 1.0  # of the script's clocks; another rate shows what depends on them
    module: str = ""  # the script's name, if it runs as with `python -m`
    lazy_annotations: bool = False
    history: int = 0  # lines of the script that only rebuild a notebook's state
    state: bytes = b""  # that state, pickled
