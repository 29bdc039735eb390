"""ATen operations that pick, place or join elements, as graph nodes."""

from collections.abc import Sequence
from typing import Any

import torch

from speedgap.engine.compiler.graph import Declined
from speedgap.engine.compiler.operators import MEAN, clamp, reduce_loss
from speedgap.engine.compiler.structured import Result, lowers
from speedgap.engine.compiler.values import Shape, Value


def checked(index: Value, size: int, *, wraps: bool = False) -> Value:
    """An index that is safe to use. One out of range sends the call to eager PyTorch, which raises."""
    if index.dtype not in (torch.int64, torch.int32):
        raise Declined
    index = index.to(torch.int64)
    if wraps:
        index = (index < 0).where(index + size, index)
    index.graph.forbid((index < 0) | (index >= size))
    return clamp(index, 0, size - 1)


def take(x: Value, first: int, indices: Sequence[Value], *, wraps: bool = False) -> Value:
    """`x[:, ..., *indices]`, with `first` dimensions before the indexed ones."""
    x, after = x.in_memory(), first + len(indices)
    offsets: Any = sum(
        (checked(i, x.shape[d], wraps=wraps) * x.strides[d] for d, i in enumerate(indices[1:], first + 1)),
        checked(indices[0], x.shape[first], wraps=wraps) * x.strides[first],
    )
    shape = (*x.shape[:first], *offsets.shape, *x.shape[after:])
    source = x.window(shape, (*x.strides[:first], *[0] * offsets.ndim, *x.strides[after:]))
    offsets = offsets.window(shape, (*[0] * first, *offsets.strides, *[0] * (x.ndim - after)))
    out = x.graph.empty(shape, x.dtype)
    return x.graph.add("map", "take", out, [source, offsets], out.order)


def pick(x: Value, dim: int, index: Value) -> Value:
    """`gather`, with an index that is known to be in range."""
    x = x.in_memory()
    source = x.window(index.shape, (0 if d == dim % x.ndim else s for d, s in enumerate(x.strides)))
    return x.graph.map("take", source, index * x.strides[dim])


lowers("embedding")(lambda _, weight, index, *__: take(weight, 0, [index]))


@lowers("index_select")
def index_select(_: Result, x: Value, dim: int, index: Value) -> Value:
    if not x.ndim or index.ndim != 1:
        raise Declined
    return take(x, dim % x.ndim, [index])


@lowers("index.Tensor")
def advanced_index(_: Result, x: Value, indices: Sequence[Any]) -> Value:
    first = next(dim for dim, index in enumerate(indices) if index)
    if not all(indices[first:]):
        raise Declined
    return take(x, first, indices[first:], wraps=True)


@lowers("gather")
def gather(_: Result, x: Value, dim: int, index: Value, **__: Any) -> Value:
    if not x.ndim or not index.ndim:
        raise Declined
    return pick(x, dim, checked(index, x.shape[dim]))


def _one_a_row(x: Value, dim: int, index: Value) -> Value:
    """The places that an index of length one along `dim` names."""
    if not x.ndim or index.shape != x.narrow(dim, 0, 1).shape:
        raise Declined
    return checked(index, x.shape[dim]).apply("eq", x.graph.iota(x.shape, dim))


def _source_for(index: Value, source: Any) -> Any:
    return source.window(index.shape, source.strides) if isinstance(source, Value) else source


@lowers("scatter_add")
def scatter_add(_: Result, x: Value, dim: int, index: Value, source: Value) -> Value:
    if not x.dtype.is_floating_point:
        raise Declined
    return _one_a_row(x, dim, index).where(x + _source_for(index, source), x)


@lowers("scatter.src", "scatter.value")
def scatter(_: Result, x: Value, dim: int, index: Value, source: Any) -> Value:
    return _one_a_row(x, dim, index).where(_source_for(index, source), x)


@lowers("embedding_dense_backward")
def embedding_backward(
    out: Result, grad: Value, index: Value, rows: int, padding: int, scaled: bool
) -> Value:
    if scaled or out.graph.on_gpu:  # many threads would add to one row, in no fixed order
        raise Declined
    table = out.graph.copy(out.full(0), out.graph.empty(out.shape, out.dtype))
    index = checked(index, rows).unsqueeze(-1)
    grad = index.apply("eq", padding).where(0, grad) if padding >= 0 else grad
    order = out.graph.empty(grad.shape, grad.dtype).order
    rows_of_table = table.window(grad.shape, (*[0] * (grad.ndim - 1), 1))
    offsets = (index * out.shape[1]).expand(grad.shape)
    out.graph.add("scatter", "add", rows_of_table, [offsets, out.graph.aligned(grad, order)], order)
    return table


def _class_weights(x: Value, target: Value, weight: Value | None, ignored: int) -> tuple[Value, Value, Value]:
    """Each row's class as a column, whether the row counts, and its weight."""
    counts = target.to(torch.int64).apply("ne", ignored).unsqueeze(-1)
    classes = checked(counts.where(target.to(torch.int64).unsqueeze(-1), 0), x.shape[-1])
    return (
        classes,
        counts,
        counts.to(x.dtype) if weight is None else counts.where(pick(weight.expand(x.shape), -1, classes), 0),
    )


@lowers("nll_loss_forward")
def nll_loss(_: Result, x: Value, target: Value, weight: Any, reduction: int, ignored: int) -> Any:
    classes, counts, weights = _class_weights(x, target, weight, ignored)
    losses, total = counts.where(-pick(x, -1, classes) * weights, 0).drop([-1]), weights.sum().permute([])
    return losses.sum().permute([]) / total if reduction == MEAN else reduce_loss(losses, reduction), total


@lowers("nll_loss_backward")
def nll_loss_backward(
    _: Result, grad: Value, x: Value, target: Value, weight: Any, reduction: int, ignored: int, total: Value
) -> Value:
    classes, counts, weights = _class_weights(x, target, weight, ignored)
    slopes = counts.where(-weights * (grad / total if reduction == MEAN else grad).unsqueeze(-1), 0)
    return classes.apply("eq", x.graph.iota(x.shape, -1)).where(slopes, 0)


@lowers("cat")
def concatenate(out: Result, parts: Sequence[Value], dim: int) -> Value:
    graph = out.graph
    # A piece's own order can lack the joined dimension, so order by the widest piece's strides.
    widest = max(parts, key=lambda part: (part.buffer.kind == "temporary", part.stored))
    follows = widest.stored == widest.numel and widest.shape[dim] > 1 and not graph.wants_native
    joined, start = graph.empty(out.shape, out.dtype, widest.order if follows else None), 0
    for part in parts:
        graph.copy(part, joined.narrow(dim, start, part.shape[dim]), disjoint=True)
        start += part.shape[dim]
    return joined


lowers("stack")(lambda out, parts, dim: concatenate(out, [part.unsqueeze(dim) for part in parts], dim))


@lowers("slice_backward")
def slice_backward(
    out: Result, grad: Value, shape: Shape, dim: int, start: int, end: int, step: int
) -> Value:
    if grad.shape == out.shape:
        return grad
    start, dim = slice(start, end, step).indices(shape[dim])[0], dim % len(shape)
    if step == 1:
        return out.graph.among_zeros(
            out.shape, ((grad, tuple(start * (d == dim) for d in range(len(shape)))),)
        )
    whole = out.graph.copy(out.full(0), out.graph.empty(out.shape, out.dtype))
    out.graph.copy(grad, whole.narrow(dim, start, grad.shape[dim], step))
    return whole


@lowers("select_backward")
def select_backward(out: Result, grad: Value, shape: Shape, dim: int, index: int) -> Value:
    return out.graph.iota(out.shape, dim).apply("eq", index % shape[dim]).where(grad.unsqueeze(dim), 0)


@lowers("constant_pad_nd")
def pad(out: Result, x: Value, pads: Sequence[int], value: float) -> Value:
    corner = [0] * x.ndim
    for dim, before, after in zip(range(-1, -len(pads), -1), pads[::2], pads[1::2], strict=False):
        kept = x.shape[dim] + min(before, 0) + min(after, 0)
        if value or kept <= 0:
            raise Declined
        x, corner[dim] = x.narrow(dim, max(-before, 0), kept), max(before, 0)
    return x.cropped() if x.shape == out.shape else out.graph.among_zeros(out.shape, ((x, tuple(corner)),))
