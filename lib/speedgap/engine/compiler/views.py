"""Reads any PyTorch view of a value that is laid out differently, from the two geometries alone."""

from typing import NamedTuple

from speedgap.engine.compiler.values import Shape, Value, order_of
from speedgap.engine.trace import Geometry


class _Axis(NamedTuple):
    size: int
    theirs: int  # its stride in PyTorch's layout
    ours: int


def reindex(value: Value, base: Geometry, wanted: Geometry) -> Value | None:
    """The elements of `wanted`, where `value` holds those of `base`; None if no strides express them."""
    found = _translate(wanted, base, value.strides)
    return value.window(wanted.shape, found.strides, found.offset) if found else None


def lies_within(part: Geometry, whole: Geometry) -> bool:
    return _translate(part, whole, whole.strides) is not None


def _translate(wanted: Geometry, base: Geometry, strides: Shape) -> Geometry | None:
    """Where `wanted` lies once `base` is laid out with `strides`."""
    axes: list[_Axis] = []
    for dim in order_of(base.shape, base.strides):
        size, theirs, ours = base.shape[dim], base.strides[dim], strides[dim]
        if axes and (axes[-1].theirs, axes[-1].ours) == (size * theirs, size * ours):
            size *= axes.pop().size
        axes.append(_Axis(size, theirs, ours))

    def digits(distance: int) -> list[int] | None:
        found = []
        for axis in axes:
            found.append(distance // axis.theirs if axis.theirs else 0)
            distance -= found[-1] * axis.theirs
        return None if distance else found

    start = digits(wanted.offset - base.offset)
    steps = [
        digits(stride if size > 1 else 0) for size, stride in zip(wanted.shape, wanted.strides, strict=True)
    ]
    if start is None or any(step is None for step in steps):
        return None
    moves = [step for step in steps if step is not None]
    for index, axis in enumerate(axes):
        reach = sum((count - 1) * move[index] for count, move in zip(wanted.shape, moves, strict=True))
        if start[index] < 0 or start[index] + reach >= axis.size:
            return None

    def distance(move: list[int]) -> int:
        return sum(count * axis.ours for count, axis in zip(move, axes, strict=True))

    return Geometry(wanted.shape, tuple(map(distance, moves)), distance(start))
