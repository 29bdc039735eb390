"""The compiler's form of a step: simple nodes over strided buffers, whose layouts it is free to choose."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch

Shape = tuple[int, ...]
Parts = tuple[tuple["Value", Shape], ...]
Number = bool | int | float
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# Below this many elements, gathering a strided operand is cheaper than transposing it first.
_WORTH_TRANSPOSING = 96
_WORTH_TWO_PASSES = 50_000


class Declined(Exception):
    """This call has no native form, so PyTorch's own kernel will run it."""


@dataclass(eq=False)
class Buffer:
    """Memory in the arena ("temporary"), in a tensor ("bound"), or none: a constant or a count of places."""

    size: int
    dtype: torch.dtype
    kind: Literal["temporary", "bound", "constant", "iota"] = "temporary"
    value: Number = 0
    lasting: bool = False  # host code reads or writes it, so its place is never shared
    steady: bool = False  # the same on every pass of a repeated program, so laying it out anew is free
    copies: dict[Any, "Value"] = field(default_factory=dict)
    # Cheaper ways to the same elements, indexed as in `whole`. What goes unread is never computed.
    whole: "Value | None" = None
    parts: "Parts" = ()  # zeros, but for these values at these corners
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


class Window(NamedTuple):
    """Step k of a sum reads at (origin + k * step) / spacing, if that is whole and below `size`."""

    step: int
    spacing: int
    size: int


class Depth(NamedTuple):
    """A dimension that a product sums over, with each operand's stride."""

    size: int
    left: int
    right: int
    window: Window | None = None


@dataclass(eq=False)
class Node:
    """One operation. `out` and `args` share one iteration space, whose last dimension fills the vectors.

    map: `op` element by element; "take" reads its first argument at the offsets in its second.
    reduce: combines with `op` along the dimensions where `out` has no stride.
    product, dots: sum the products of two arguments over `depth`; any more give the windows' origins.
    transpose: copies. scatter: adds its second argument to `out`, at the offsets in its first.
    """

    kind: Literal["map", "reduce", "product", "dots", "transpose", "scatter"]
    op: str
    out: Value
    args: tuple[Value, ...]
    depth: tuple[Depth, ...] = ()
    panel: int = 0  # the second argument is packed in panels of this many columns
    disjoint: bool = False  # it shares no element with the other disjoint writers of its buffer


def order_of(shape: Shape, strides: Shape) -> Shape:
    """The dimensions longer than one, outermost first."""
    longer = (dim for dim, size in enumerate(shape) if size > 1)
    return tuple(sorted(longer, key=lambda dim: -abs(strides[dim]) or -math.inf))


class Graph:
    def __init__(self, lanes: int, registers: int) -> None:
        self.nodes: list[Node] = []
        self.lanes = lanes  # float32 elements in a vector register
        self.registers = registers
        self.failures: list[Value] = []  # flags that send the call to eager PyTorch
        # What the operation being lowered would look like in PyTorch, and whether that layout will be needed.
        self.native: tuple[Shape, Shape] = ((), ())
        self.wants_native = False

    def constant(self, value: Number, dtype: torch.dtype) -> Value:
        return Value(self, Buffer(1, dtype, "constant", value), (), ())

    def iota(self, shape: Shape, dim: int) -> Value:
        """Each element's index along `dim`."""
        counts = Value(self, Buffer(0, torch.int64, "iota"), (), ())
        dim %= len(shape)
        return counts.window((size if d == dim else 1 for d, size in enumerate(shape)), [1] * len(shape))

    def empty(self, shape: Shape, dtype: torch.dtype, order: Sequence[int] | None = None) -> Value:
        strides, size = [0] * len(shape), 1
        for dim in reversed(range(len(shape)) if order is None else order):
            strides[dim], size = size, size * shape[dim]
        return Value(self, Buffer(size, dtype), (), ()).window(shape, strides)

    def add(self, kind: Any, op: str, out: Value, args: Iterable[Value], order: Shape, **more: Any) -> Value:
        args = list(args)
        out.buffer.copies.clear()
        out.buffer.steady = any(x.stored for x in args) and all(x.buffer.steady or not x.stored for x in args)
        self.nodes.append(Node(kind, op, out.permute(order), tuple(x.permute(order) for x in args), **more))
        return out

    def map(self, op: str, *operands: Operand, dtype: torch.dtype | None = None) -> Value:
        typed = [x for x in operands[op == "where" :] if isinstance(x, Value)]
        common = typed[0].dtype if typed else dtype
        assert common is not None
        args = [x if isinstance(x, Value) else self.constant(x, common) for x in operands]
        shape = tuple(torch.broadcast_shapes(*(x.shape for x in args)))
        args = [x.expand(shape) for x in args]
        # Along a dimension where nothing varies, one element stands for all.
        varying = tuple(size if any(x.strides[d] for x in args) else 1 for d, size in enumerate(shape))
        args = [x.window(varying, x.strides) for x in args]
        order = self.choose_order(varying, args[op == "take" :])
        if op != "take":
            args = [self.aligned(x, order) for x in args]
        out = self.empty(varying, dtype or (torch.bool if op in COMPARISONS else common), order)
        return self.add("map", op, out, args, order).expand(shape)

    def choose_order(self, shape: Shape, args: Sequence[Value]) -> Shape:
        """Follow the largest computed operand, so that a layout chosen by a product carries on."""
        native = order_of(*self.native) if self.native[0] == shape else None
        if native is not None and self.wants_native:
            return native
        lead = max(args, key=lambda x: (x.stored, x.buffer.kind == "temporary"), default=None)
        if lead and lead.stored == math.prod(shape):
            return lead.order
        order = order_of(shape, self.empty(shape, torch.bool).strides) if native is None else native
        if lead and lead.stored > 1 and lead.buffer.kind == "temporary" and shape[order[-1]] < 2 * self.lanes:
            return tuple(
                sorted(order, key=lambda dim: lead.strides[dim] == 1 and shape[dim] > shape[order[-1]])
            )
        return order

    def aligned(self, value: Value, order: Shape) -> Value:
        """`value`, or a transposed copy that is contiguous along the innermost dimension of `order`."""
        if not order or value.strides[order[-1]] in (0, 1) or value.stored < _WORTH_TRANSPOSING:
            return value
        return self.relaid(value, order) if 1 in value.strides else value

    def relaid(self, value: Value, order: Shape, *, only_existing: bool = False) -> Any:
        """A copy laid out in `order`, made once however it is later viewed."""
        dims = [dim for dim in order if value.strides[dim]]
        source = value.permute(dims)
        key = (source.shape, source.strides, source.offset)
        if key not in value.buffer.copies:
            if only_existing:
                return None
            copy = value.buffer.copies[key] = self.empty(source.shape, value.dtype)
            self._move(source, copy)
        copy = value.buffer.copies[key]
        return copy.window(
            value.shape, (copy.strides[dims.index(d)] if d in dims else 0 for d in range(value.ndim))
        )

    def copy(self, source: Value, into: Value, *, disjoint: bool = False) -> Value:
        self._move(source.to(into.dtype).expand(into.shape), into, disjoint)
        return into

    def among_zeros(self, shape: Shape, parts: Parts) -> Value:
        largest = max((part for part, _ in parts), key=lambda part: part.stored)
        follows = largest.stored == largest.numel and len(largest.order) == sum(size > 1 for size in shape)
        whole = self.empty(shape, largest.dtype, largest.order if follows else None)
        covered = sum(part.numel for part, _ in parts) == whole.numel
        if not covered:
            self.copy(self.constant(0, whole.dtype), whole)
        for part, corner in parts:
            start = sum(index * stride for index, stride in zip(corner, whole.strides, strict=True))
            self.copy(part, whole.window(part.shape, whole.strides, start), disjoint=covered)
        whole.buffer.whole, whole.buffer.parts = whole, parts
        return whole

    def _move(self, source: Value, into: Value, disjoint: bool = False) -> None:
        order = into.order
        crossed = (
            order and into.strides[order[-1]] == 1 and source.strides[order[-1]] > 1 and 1 in source.strides
        )
        blocks = crossed and source.stored >= _WORTH_TRANSPOSING and into.dtype.is_floating_point
        self.add("transpose" if blocks else "map", "copy", into, [source], order, disjoint=disjoint)

    def reduce(self, op: str, value: Value, dims: Iterable[int] | None = None) -> Value:
        """Reduced dimensions are kept, with size one."""
        reduced = set(range(value.ndim)) if dims is None else {dim % max(1, value.ndim) for dim in dims}
        shape = tuple(1 if dim in reduced else size for dim, size in enumerate(value.shape))
        if shape == value.shape:
            return value
        summed = [dim for dim in value.order if dim in reduced]
        if len(summed) > 2 and value.numel > _WORTH_TWO_PASSES:
            # The first pass can be shared among threads, and walks memory in order.
            first = summed[-2:]
            return self.reduce(op, self._reduce(op, value, first), reduced)
        return self._reduce(op, value, summed)

    def _reduce(self, op: str, value: Value, dims: Sequence[int]) -> Value:
        out = self.empty(
            tuple(1 if d in dims else size for d, size in enumerate(value.shape)), value.dtype, value.order
        )
        self.add("reduce", op, out.expand(value.shape), [value], value.order)
        return out

    def forbid(self, condition: Value) -> None:
        """Give the call to eager PyTorch, which may raise, if `condition` holds anywhere."""
        self.failures.append(self.reduce("or", condition.apply("copy")).permute([]))
