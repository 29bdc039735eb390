"""Convolutions and pooling on images stored batch-last: (blocks, height, width, channels, batch).

Each pixel is then one small matrix product whose vectors are full however few the channels are. Padding
is never written out: taps that fall on it are skipped. Images arrive as (blocks, batch, channels, ...).
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from speedgap.engine.compiler.graph import Declined, Depth, Window
from speedgap.engine.compiler.products import CORE_CACHE_BYTES
from speedgap.engine.compiler.structured import Result, lowers
from speedgap.engine.compiler.values import Shape, Value

_BLOCK, _BATCH, _CHANNEL, _SPACE = range(4)
# With fewer images the vectors stand empty, and with more channels PyTorch's own kernels fill theirs.
_FEWEST_IMAGES, _MOST_CHANNELS = 8, 48


def block_size(images: int, lanes: int) -> int:
    """How many images share a block: whole vectors if they divide the batch, and about two of them."""

    def waste(size: int) -> float:
        return math.ceil(size / lanes) * lanes / size + 0.05 * abs(math.log2(size / (2 * lanes)))

    return min((size for size in range(1, images + 1) if images % size == 0), key=waste)


def suits(images: Shape, weight: Shape, groups: int) -> bool:
    return groups == 1 and images[0] >= _FEWEST_IMAGES and min(weight[:2]) <= _MOST_CHANNELS


def _batch_last(ndim: int) -> Shape:
    return (_BLOCK, *range(_SPACE, ndim), _CHANNEL, _BATCH)


def _unpadded(x: Value) -> tuple[Value, list[int]]:
    """The images without the zeros around them, batch-last, and where they start."""
    starts = [0] * x.ndim
    while (parts := x.parts) and len(parts) == 1 and parts[0][0].shape[:_SPACE] == x.shape[:_SPACE]:
        x, starts = parts[0][0], [a + b for a, b in zip(starts, parts[0][1], strict=True)]
    return _laid_batch_last(x), starts[_SPACE:]


def _laid_batch_last(x: Value) -> Value:
    if not x.strides[_BATCH]:
        return x.graph.copy(x, x.graph.empty(x.shape, x.dtype, _batch_last(x.ndim)))
    return x if x.strides[_BATCH] == 1 else x.graph.relaid(x, _batch_last(x.ndim))


def _position(x: Value, shape: Shape, offset: int, strides: dict[int, int]) -> Value:
    return x.graph.iota((1,), 0).window(shape, (strides.get(dim, 0) for dim in range(len(shape))), offset)


def _convolve(
    x: Value, weight: Value, bias: Any, shape: Shape, settings: Sequence[Shape], transposed: bool
) -> Value:
    """`weight` is (out, in, ...). A transposed convolution gathers what would have scattered here."""
    (x, starts), graph = _unpadded(x), x.graph

    def compute(shape: Shape, corner: Sequence[int]) -> Value:
        depths, positions = [], []
        for axis, (stride, padding, dilation) in enumerate(zip(*settings, strict=True)):
            dim = _SPACE + axis
            if transposed:
                offset, move = corner[dim] + padding - starts[axis] * stride, 1
            else:
                offset, move = corner[dim] * stride - padding - starts[axis], stride
            window = Window(-dilation if transposed else dilation, stride if transposed else 1, x.shape[dim])
            depths.append(Depth(weight.shape[2 + axis], weight.strides[2 + axis], x.strides[dim], window))
            positions.append(_position(x, shape, offset, {dim: move}))
        depths.append(Depth(weight.shape[1], weight.strides[1], x.strides[_CHANNEL]))
        still = (0,) * (len(shape) - _SPACE)
        args = [
            weight.window(shape, (0, 0, weight.strides[0], *still)),
            x.window(shape, (*x.strides[:2], 0, *still)),
        ]
        out = graph.empty(shape, x.dtype, _batch_last(len(shape)))
        graph.add("product", "", out, args + positions, out.order, depth=tuple(depths))
        return out + bias.window((*bias.shape, *(1,) * len(still)), (*bias.strides, *still)) if bias else out

    def crop(part: Value, corner: Sequence[int]) -> Value | None:
        return compute(part.shape, corner) if part.shape[:_SPACE] == shape[:_SPACE] else None

    out = compute(shape, [0] * len(shape))
    if not any(operand.buffer.rewritable for operand in (x, weight, bias) if operand):
        out.buffer.whole, out.buffer.crop = out, crop
    return out


def _weight_gradient(small: Value, large: Value, taps: Shape, settings: Sequence[Shape]) -> Value:
    """(small's channels, large's channels, *taps), where each of small's pixels sees a window of large."""
    (small, shifts), (large, starts), graph = _unpadded(small), _unpadded(large), small.graph
    height = small.shape[_SPACE]
    # Every tap and tile passes over the same pixels, so take bands of rows that fit a core's cache.
    row_bytes = (small.numel + large.numel) * small.dtype.itemsize / small.shape[_BLOCK] / height
    # A tile with very few channels on one side is bound by its loads, which then must hit the first level.
    room = CORE_CACHE_BYTES // (10 if min(small.shape[_CHANNEL], large.shape[_CHANNEL]) < 3 else 1)
    room *= not graph.on_gpu  # where the more bands there are, the more threads have work
    band = max(n for n in range(1, height + 1) if height % n == 0 and (n == 1 or n * row_bytes <= room))
    shape = (small.shape[_BLOCK], height // band, *taps, small.shape[_CHANNEL], large.shape[_CHANNEL])
    depths, positions, still = [], [], (0,) * len(taps)
    for axis, (stride, padding, dilation) in enumerate(zip(*settings, strict=True)):
        dim, window = _SPACE + axis, Window(stride, 1, large.shape[_SPACE + axis])
        depths.append(
            Depth(small.shape[dim] if axis else band, small.strides[dim], large.strides[dim], window)
        )
        moves = {2 + axis: dilation} | ({} if axis else {1: band * stride})
        positions.append(_position(small, shape, shifts[axis] * stride - padding - starts[axis], moves))
    left = small.window(
        shape, (small.strides[_BLOCK], band * small.strides[_SPACE], *still, small.strides[_CHANNEL], 0)
    )
    right = large.window(shape, (large.strides[_BLOCK], 0, *still, 0, large.strides[_CHANNEL]))
    partial = graph.empty(shape, small.dtype)
    depths.append(Depth(small.shape[_BATCH], 1, 1))
    graph.add("dots", "", partial, [left, right, *positions], partial.order, depth=tuple(depths))
    return partial.sum([0, 1]).permute([len(shape) - 2, len(shape) - 1, *range(2, 2 + len(taps))])


def _swapped(weight: Value) -> Value:
    return weight.permute([1, 0, *range(2, weight.ndim)])


def _settings(weight: Value, *lists: Sequence[int]) -> list[Shape]:
    if not weight.dtype.is_floating_point:
        raise Declined
    return [tuple(values) * (weight.ndim - 2 if len(values) == 1 else 1) for values in lists]


@lowers("convolution")
def convolution(out: Result, x: Value, weight: Value, bias: Any, *options: Any) -> Value:
    settings, transposed, weight = _settings(weight, *options[:3]), options[3], weight.in_memory()
    return _convolve(x, _swapped(weight) if transposed else weight, bias, out.shape, settings, transposed)


@lowers("convolution_backward")
def convolution_backward(_: Result, grad: Value, x: Value, weight: Value, __: Any, *options: Any) -> Any:
    settings, transposed, weight = _settings(weight, *options[:3]), options[3], weight.in_memory()
    to_input = _convolve(
        grad, weight if transposed else _swapped(weight), None, x.shape, settings, not transposed
    )
    to_weight = _weight_gradient(*((x, grad) if transposed else (grad, x)), weight.shape[2:], settings)
    others = [dim for dim in range(grad.ndim) if dim != _CHANNEL]
    return to_input, to_weight, _unpadded(grad)[0].sum(others).drop(others)


def _pool_size(
    x: Value, size: Sequence[int], stride: Sequence[int], padding: Sequence[int], *plain: Any
) -> Shape:
    """Only windows that tile the image are native. `plain` are options that must be off."""
    size, stride = (tuple(values) * (3 - len(values)) for values in (size, stride or size))
    if size != stride or any(padding) or any(plain) or not x.dtype.is_floating_point or math.prod(size) > 16:
        raise Declined
    return size


def _taps(x: Value, size: Shape) -> list[tuple[tuple[int, int], Value]]:
    height, width = x.shape[-2] // size[0], x.shape[-1] // size[1]
    corners = itertools.product(range(size[0]), range(size[1]))
    return [((y, k), x.narrow(-2, y, height, size[0]).narrow(-1, k, width, size[1])) for y, k in corners]


def _corners(x: Value, size: Shape, width: int) -> Value:
    """Each window's first pixel, numbered as PyTorch's pooling indices are."""
    return _position(x, x.shape[-2:], 0, {0: size[0] * width, 1: size[1]})


def _spread(like: Value, shape: Shape, size: Shape, value_at: Any) -> Value:
    """Images of `shape` whose windows hold `value_at(row, column)`, and whose left-over edges are zero."""
    graph = like.graph
    order = [*(dim for dim in range(like.ndim) if dim not in like.order), *like.order]
    whole = graph.empty(
        shape, like.dtype, order if like.stored == like.numel and min(like.shape[-2:]) > 1 else None
    )
    exact = not (shape[-2] % size[0] or shape[-1] % size[1])
    if not exact:
        graph.copy(graph.constant(0, like.dtype), whole)
    for corner, part in _taps(whole, size):
        graph.copy(value_at(*corner), part, disjoint=exact)
    return whole


@lowers("max_pool2d_with_indices")
def max_pool(
    _: Result, x: Value, size: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil: bool
) -> Any:
    size = _pool_size(x, size, stride, padding, max(dilation) > 1, ceil)
    (__, best), *others = _taps(x, size)
    place: Any = x.graph.constant(0, _corners(best, size, 1).dtype)
    for (row, column), tap in others:
        wins = (tap > best) | tap.apply("ne", tap)
        best, place = wins.where(tap, best), wins.where(row * x.shape[-1] + column, place)
    return best, place + _corners(best, size, x.shape[-1])


@lowers("max_pool2d_with_indices_backward")
def max_pool_backward(
    out: Result, grad: Value, x: Value, size: Shape, stride: Shape, padding: Shape, *rest: Any
) -> Value:
    size, width = _pool_size(x, size, stride, padding, max(rest[0]) > 1, rest[1]), x.shape[-1]
    place = rest[2] - _corners(grad, size, width)
    return _spread(
        grad, x.shape, size, lambda row, column: place.apply("eq", row * width + column).where(grad, 0)
    )


@lowers("avg_pool2d")
def average_pool(
    _: Result, x: Value, size: Shape, stride: Shape, padding: Shape, ceil: bool, __: bool, by: Any
) -> Value:
    first, *others = (tap for _, tap in _taps(x, _pool_size(x, size, stride, padding, ceil, by)))
    return sum(others, first) / (1 + len(others))


@lowers("avg_pool2d_backward")
def average_pool_backward(
    _: Result, grad: Value, x: Value, size: Shape, stride: Shape, padding: Shape, *rest: Any
) -> Value:
    size = _pool_size(x, size, stride, padding, rest[0], rest[2])
    share = grad / math.prod(size)
    return _spread(grad, x.shape, size, lambda *_: share)


def _factors(large: Sequence[int], small: Sequence[int], scales: Sequence[float | None]) -> Shape:
    factors = tuple(a // b for a, b in zip(large[-2:], small[-2:], strict=True))
    whole = all(
        a == b * f and s in (None, f)
        for a, b, f, s in zip(large[-2:], small[-2:], factors, scales, strict=True)
    )
    if not whole or math.prod(factors) > 16:
        raise Declined
    return factors


@lowers("upsample_nearest2d")
def upsample(out: Result, x: Value, _: Shape, *scales: float | None) -> Value:
    return _spread(x, out.shape, _factors(out.shape, x.shape, scales), lambda *_: x)


@lowers("upsample_nearest2d_backward")
def upsample_backward(out: Result, grad: Value, _: Shape, __: Shape, *scales: float | None) -> Value:
    first, *others = (tap for _, tap in _taps(grad, _factors(grad.shape, out.shape, scales)))
    return sum(others, first)
