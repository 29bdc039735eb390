"""Buffers, and the strided windows on them that operations are written in terms of."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import torch

if TYPE_CHECKING:
    from speedgap.engine.compiler.graph import Graph

Shape = tuple[int, ...]
Parts = tuple[tuple["Value", Shape], ...]
Number = bool | int | float
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@dataclass(eq=False)
class Buffer:
    """Memory in the arena ("temporary"), in a tensor ("bound"), or none: a constant or a count of places."""

    size: int
    dtype: torch.dtype
    kind: Literal["temporary", "bound", "constant", "iota"] = "temporary"
    value: Number = 0
    on_gpu: bool = False
    aligned: bool = True
    steady: bool = False  # the same on every pass of a repeated program, so laying it out anew is free
    rewritable: bool = False  # the step may write to it again, so it cannot be read later than it is used
    copies: dict[Any, "Value"] = field(default_factory=dict)
    # Cheaper ways to the same elements, indexed as in `whole`. What goes unread is never computed.
    whole: "Value | None" = None
    parts: "Parts" = ()  # zeros, but for these values at these corners
    exceptions: "dict[bool, Value]" = field(default_factory=dict)  # what would deny an `all` or an `any`
    crop: "Callable[[Value, Shape], Value | None] | None" = None  # computes just a part, given its corner


@dataclass(frozen=True, eq=False)
class Value:
    """A strided window on a buffer. Arithmetic on it adds nodes to its graph."""

    graph: "Graph"
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def stored(self) -> int:
        """How many distinct elements it reads from memory."""
        in_memory = self.buffer.kind in ("temporary", "bound")
        return in_memory * math.prod(n for n, stride in zip(self.shape, self.strides, strict=True) if stride)

    @property
    def order(self) -> Shape:
        return order_of(self.shape, self.strides)

    @property
    def key(self) -> tuple[Buffer, Shape, int]:
        return self.buffer, self.strides, self.offset

    @property
    def parts(self) -> Parts:
        whole = self.buffer.whole
        return self.buffer.parts if whole and (whole.key, whole.shape) == (self.key, self.shape) else ()

    def cropped(self) -> "Value":
        """These elements computed on their own, if they are most of a result that can be."""
        whole, crop = self.buffer.whole, self.buffer.crop
        if (
            not (whole and crop)
            or self.strides != whole.strides
            or not whole.numel / 2 < self.numel < whole.numel
        ):
            return self
        key = ("crop", self.shape, self.offset)
        if key not in self.buffer.copies:
            corner = tuple(
                self.offset // s % n if s else 0 for n, s in zip(whole.shape, whole.strides, strict=True)
            )
            self.buffer.copies[key] = crop(self, corner) or self
        return self.buffer.copies[key]

    def window(self, shape: Iterable[int], strides: Iterable[int], shift: int = 0) -> "Value":
        shape = tuple(shape)
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
        return replace(self, shape=shape, strides=strides, offset=self.offset + shift)

    def permute(self, dims: Sequence[int]) -> "Value":
        """Dimensions that are left out stay at their first index."""
        return self.window((self.shape[d] for d in dims), (self.strides[d] for d in dims))

    def expand(self, shape: Sequence[int]) -> "Value":
        return self.window(shape, (0,) * (len(shape) - self.ndim) + self.strides)

    def unsqueeze(self, dim: int) -> "Value":
        dim %= self.ndim + 1
        return self.window(
            (*self.shape[:dim], 1, *self.shape[dim:]), (*self.strides[:dim], 0, *self.strides[dim:])
        )

    def drop(self, dims: Iterable[int]) -> "Value":
        dropped = {dim % self.ndim for dim in dims}
        return self.permute([dim for dim in range(self.ndim) if dim not in dropped])

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "Value":
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = length, strides[dim] * step
        return self.window(shape, strides, start * self.strides[dim])

    def in_memory(self) -> "Value":
        return self if self.stored else self.graph.copy(self, self.graph.empty(self.shape, self.dtype))

    def to(self, dtype: torch.dtype) -> "Value":
        if dtype == self.dtype:
            return self
        if self.buffer.kind == "constant":
            value = torch.tensor(self.buffer.value, dtype=self.dtype).to(dtype).item()
            return self.graph.constant(value, dtype).expand(self.shape)
        return self.graph.map("cast", self, dtype=dtype)

    def apply(self, op: str, *others: "Operand") -> "Value":
        return self.graph.map(op, self, *others)

    def where(self, chosen: "Operand", otherwise: "Operand") -> "Value":
        return self.graph.map("where", self, chosen, otherwise)

    def sum(self, dims: Iterable[int] | None = None) -> "Value":
        return self.graph.reduce("add", self, dims)

    def mean(self, dims: Iterable[int] | None = None) -> "Value":
        total = self.sum(dims)
        return total / (self.numel // total.numel)

    def __add__(self, other: "Operand") -> "Value":
        # The gradients of a tensor's slices add up to their concatenation.
        theirs = other.parts if isinstance(other, Value) and other.shape == self.shape else ()
        if self.parts and theirs and not any(_overlap(a, b) for a in self.parts for b in theirs):
            return self.graph.among_zeros(self.shape, self.parts + theirs)
        return self.apply("add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.apply("sub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self if not isinstance(other, Value) and other == 1 else self.apply("mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.apply("div", other)

    def __rsub__(self, other: Number) -> "Value":
        return self.graph.map("sub", other, self)

    def __rtruediv__(self, other: Number) -> "Value":
        return self.graph.map("div", other, self)

    def __neg__(self) -> "Value":
        return self.apply("neg")

    def __lt__(self, other: "Operand") -> "Value":
        return self.apply("lt", other)

    def __le__(self, other: "Operand") -> "Value":
        return self.apply("le", other)

    def __gt__(self, other: "Operand") -> "Value":
        return self.apply("gt", other)

    def __ge__(self, other: "Operand") -> "Value":
        return self.apply("ge", other)

    def __and__(self, other: "Value") -> "Value":
        return self.apply("and", other)

    def __or__(self, other: "Value") -> "Value":
        return self.apply("or", other)

    __radd__, __rmul__ = __add__, __mul__


Operand = Value | Number


def _overlap(a: tuple[Value, Shape], b: tuple[Value, Shape]) -> bool:
    spans = zip(a[1], a[0].shape, b[1], b[0].shape, strict=True)
    return all(start < other + length and other < start + size for start, size, other, length in spans)


def order_of(shape: Shape, strides: Shape) -> Shape:
    """The dimensions longer than one, outermost first."""
    longer = (dim for dim, size in enumerate(shape) if size > 1)
    return tuple(sorted(longer, key=lambda dim: -abs(strides[dim]) or -math.inf))
