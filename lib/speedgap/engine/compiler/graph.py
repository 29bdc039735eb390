"""The compiler's form of a step: simple nodes over strided buffers, whose layouts it is free to choose."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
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
_WORTH_TRANSPOSING, _WORTH_TRANSPOSING_ON_GPU = 96, 2**17
_WORTH_TWO_PASSES = 50_000
# On a GPU, a sum of more terms than this, along its rows or across them, is first taken in chunks.
_LONGEST_ALONG, _LONGEST_ACROSS, _BLOCKS_WANTED = 2**14, 2**11, 1024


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
    reduce: combines with `op` along the dimensions where `out` has no stride; "mean" sums in float64.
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
    chunks: int = 1  # a reduction in this many chunks, whose results follow each other in its buffer


class Graph:
    def __init__(self, lanes: int, registers: int) -> None:
        self.nodes: list[Node] = []
        self.lanes = lanes  # float32 elements in a vector register
        self.registers = registers
        self.failures: list[Value] = []  # flags that send the call to eager PyTorch
        self.branches: set[Buffer] = set()  # those flags that mean another path, and not an error
        self.on_gpu = False  # where new nodes run
        # Numbers that the host passes to the GPU. The first counts the calls: a GPU's flag is raised by
        # writing that number to it, so no flag needs to be cleared.
        self.sent = [Buffer(1, torch.int64, "bound")]
        self.ticket = Value(self, self.sent[0], (), ())
        # What the operation being lowered would look like in PyTorch, and whether that layout will be needed.
        self.native: tuple[Shape, Shape] = ((), ())
        self.wants_native = False

    @contextmanager
    def side(self, on_gpu: bool) -> Iterator[None]:
        before, self.on_gpu = self.on_gpu, on_gpu
        try:
            yield
        finally:
            self.on_gpu = before

    def send(self, value: Value) -> Value:
        """One of the host's elements, where the GPU can read it."""
        if value.stored == 0 or value.buffer in self.sent:
            return value
        if (key := ("sent", value.offset)) not in value.buffer.copies:
            self.sent.append(Buffer(1, value.dtype, "bound"))
            with self.side(False):
                value.buffer.copies[key] = self.copy(value.permute([]), Value(self, self.sent[-1], (), ()))
        return value.buffer.copies[key].expand(value.shape)

    @property
    def worth_transposing(self) -> int:
        return _WORTH_TRANSPOSING_ON_GPU if self.on_gpu else _WORTH_TRANSPOSING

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
        return Value(self, Buffer(size, dtype, on_gpu=self.on_gpu), (), ()).window(shape, strides)

    def add(self, kind: Any, op: str, out: Value, args: Iterable[Value], order: Shape, **more: Any) -> Value:
        args = list(args)
        out.buffer.copies.clear()
        out.buffer.exceptions.clear()
        if out.buffer.kind == "temporary":  # whether a bound buffer moves is the caller's business
            read = [x.buffer for x in args if x.stored]
            out.buffer.steady = bool(read) and all(buffer.steady for buffer in read)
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
        if not order or value.strides[order[-1]] in (0, 1) or value.stored < self.worth_transposing:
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
        if not any(part.buffer.rewritable for part, _ in parts):
            whole.buffer.whole, whole.buffer.parts = whole, parts
        return whole

    def _move(self, source: Value, into: Value, disjoint: bool = False) -> None:
        order = into.order
        crossed = (
            order and into.strides[order[-1]] == 1 and source.strides[order[-1]] > 1 and 1 in source.strides
        )
        blocks = crossed and source.stored >= self.worth_transposing and into.dtype.is_floating_point
        self.add("transpose" if blocks else "map", "copy", into, [source], order, disjoint=disjoint)

    def reduce(self, op: str, value: Value, dims: Iterable[int] | None = None) -> Value:
        """Reduced dimensions are kept, with size one."""
        reduced = set(range(value.ndim)) if dims is None else {dim % max(1, value.ndim) for dim in dims}
        shape = tuple(1 if dim in reduced else size for dim, size in enumerate(value.shape))
        if shape == value.shape:
            return value
        summed = [dim for dim in value.order if dim in reduced]
        if self.on_gpu:
            return self._reduce_on_gpu(op, value, summed)
        if len(summed) > 2 and value.numel > _WORTH_TWO_PASSES:
            # The first pass can be shared among threads, and walks memory in order.
            first = summed[-2:]
            return self.reduce(op, self._reduce(op, value, first), reduced)
        return self._reduce(op, value, summed)

    def _reduce(self, op: str, value: Value, dims: Sequence[int], chunks: int = 1) -> Value:
        out = self.empty(
            tuple(1 if d in dims else size for d, size in enumerate(value.shape)), value.dtype, value.order
        )
        out.buffer.size *= chunks
        self.add("reduce", op, out.expand(value.shape), [value], value.order, chunks=chunks)
        return out

    def _reduce_on_gpu(self, op: str, value: Value, dims: Sequence[int]) -> Value:
        """One block of threads makes each result, so a few long sums would leave the GPU idle."""
        length = math.prod(value.shape[dim] for dim in dims)
        results, along = value.numel // length, value.order[-1] in dims
        longest, blocks = (_LONGEST_ALONG, results) if along else (_LONGEST_ACROSS, math.ceil(results / 8))
        chunks = min(8 * length // longest, _BLOCKS_WANTED // blocks) if length > longest else 1
        out = self._reduce(op, value, dims, max(chunks, 1))
        if chunks > 1:
            out = self.reduce(op, out.window((chunks, *out.shape), (results, *out.strides)), [0]).drop([0])
        if op in ("and", "or") and results == 1:
            out.buffer.exceptions = {op == "and": value.apply("xor", op == "and")}
        return out

    def forbid(self, condition: Value) -> None:
        """Give the call to eager PyTorch, which may raise, if `condition` holds anywhere."""
        if not self.on_gpu:
            self.failures.append(self.reduce("or", condition.apply("copy")).permute([]))
            return
        self.failures.append(flag := self.empty((), torch.int64))
        out, *args = (x.expand(condition.shape) for x in (flag, self.ticket, self.constant(0, flag.dtype)))
        self.add("map", "where", out, [condition, *args], condition.order)

    def expect(self, value: Value, expected: bool) -> None:
        """Forbid the other side of a branch. On a GPU each element can object, which spares the reduction."""
        self.forbid(value.buffer.exceptions.get(expected) or value.apply("ne", expected))
        self.branches.add(self.failures[-1].buffer)

    def raised(self, flag: Value) -> Value:
        return flag.apply("eq", self.ticket) if flag.buffer.on_gpu else flag
