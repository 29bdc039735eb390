"""The compiler's form of a step: simple nodes over strided buffers, whose layouts it is free to choose."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from speedgap.engine.compiler.values import (
    COMPARISONS,
    Buffer,
    Number,
    Operand,
    Parts,
    Shape,
    Value,
    order_of,
)

# Below this many elements, gathering a strided operand is cheaper than transposing it first.
_WORTH_TRANSPOSING = 96
_WORTH_TWO_PASSES = 50_000


class Declined(Exception):
    """This call has no native form, so PyTorch's own kernel will run it."""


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
