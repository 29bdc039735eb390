"""What capture hands to the compiler: a step's tensor operations and host Python, in program order."""

import importlib
import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

# What a replay returns when the call departs from the captured one.
MISS: Any = object()
# A GPU's widest load, in bytes. It must start at a multiple of its size.
ALIGNMENT = 16
# For one function, or one kind of cell.
MOST_PATHS = 8


class Unsupported(Exception):
    """The step cannot be replayed with the same results. The message says why, and what to change."""

    where = ""
    progress = 0  # how many calls and statements the trial got through


def flat(value: Any) -> list[Any]:
    """An operation's arguments or results as one list, far more quickly than pytree would give it."""
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list | tuple) else [value]


def engine_module(name: str) -> Any:
    """Most of the engine loads on first use, where a PyTorch without its private parts only means eager."""
    try:
        return importlib.import_module(f"speedgap.engine.{name}")
    except ImportError as error:
        raise Unsupported(
            f"this PyTorch ({torch.__version__}) lacks a part that is needed ({error})"
        ) from None


@dataclass(frozen=True)
class Geometry:
    """Where a tensor's elements lie, in elements from the start of its block."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + reach + 1 if self.numel else self.offset

    def view_of(self, tensor: str, base: str) -> str:
        """A host expression for these elements of `tensor`, whose block starts where `base` does."""
        return f"{tensor}.as_strided({self.shape}, {self.strides}, {base}.storage_offset() + {self.offset})"

    @property
    def dense(self) -> bool:
        """Whether it uses each element of its span exactly once."""
        expected = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return True


@dataclass(eq=False)
class Block:
    """The memory of one tensor, shared by its views."""

    geometry: Geometry
    dtype: torch.dtype
    origin: Literal["input", "scalar", "constant", "computed"]
    name: str = ""  # the host expression for an input or a scalar
    tensor: Any = None  # an input as it was traced, or a constant
    description: tuple[int, ...] = ()  # how native code recognises a tensor like this one
    fixed: bool = False  # an input that is the same object on every call
    requires_grad: bool = False
    version_step: int = 0  # how far one call advances an input's version counter
    exclusive: bool = False  # an input whose memory or gradient the step changes
    on_gpu: bool = False
    aligned: bool = True  # whether its memory can be expected to start at a multiple of ALIGNMENT


@dataclass(frozen=True)
class View:
    block: Block
    geometry: Geometry


@dataclass(frozen=True)
class Operation:
    """An ATen call, with a `View` for each tensor."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: Any
    written: tuple[View, ...]
    grad_enabled: bool
    generator: torch.Generator | None = None  # the one that it draws from

    @property
    def name(self) -> str:
        return self.target.overloadpacket.__name__


@dataclass(frozen=True)
class Export:
    """Host code needs this one-element tensor as the number `name`."""

    view: View
    name: str


@dataclass(frozen=True)
class Expectation:
    """The step branched on this one-element tensor, which was `value`."""

    view: View
    value: bool | int


@dataclass(frozen=True)
class Result:
    """A computed tensor that outlives the call."""

    view: View
    name: str
    inference: bool


# A string is a line of host Python. A block marks where an input or a scalar becomes known.
Event = str | Block | Operation | Export | Expectation


@dataclass
class Assumptions:
    """What must still hold for a replay to be right, in forms that can be checked without running Python."""

    slots: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = field(default_factory=dict)
    empty: dict[int, dict[Any, Any]] = field(default_factory=dict)
    words: dict[int, int] = field(default_factory=dict)
    ambient: list[tuple[Any, Any]] = field(default_factory=list)
    keep_alive: list[Any] = field(default_factory=list)


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    assumptions: Assumptions = field(default_factory=Assumptions)
    constants: dict[str, Any] = field(default_factory=dict)
    places: dict[Any, Any] = field(default_factory=dict)  # everything that a call changes
    finish: list[str] = field(default_factory=list)  # lines that cannot fail, run once the kernels commit
    effects: list[str] = field(default_factory=list)  # lines that cannot be undone, such as printing
    returns: str = "None"
    on_gpu: bool = False  # whether any of its tensors is
    differentiates: bool = False

    @property
    def operations(self) -> list[Operation]:
        return [event for event in self.events if isinstance(event, Operation)]

    def wait(self) -> None:
        """Return once the GPU, if it has a part in this step, has nothing queued."""
        if self.on_gpu:
            engine_module("gpu.driver").current().wait()

    def constant(self, value: Any) -> str:
        """The name under which host lines find `value`."""
        self.constants[name := f"c{id(value):x}"] = value
        return name
