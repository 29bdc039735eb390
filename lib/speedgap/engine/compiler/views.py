"""Reads any PyTorch view of a value that is laid out differently, from the two geometries alone."""

from speedgap.engine.compiler.values import Value, order_of
from speedgap.engine.trace import Geometry


def reindex(value: Value, base: Geometry, wanted: Geometry) -> Value | None:
    """The elements of `wanted`, where `value` holds those of `base`; None if no strides express them."""
    axes: list[list[int]] = []  # size, PyTorch's stride, ours
    for dim in order_of(base.shape, base.strides):
        size, theirs, ours = base.shape[dim], base.strides[dim], value.strides[dim]
        if axes and axes[-1][1:] == [size * theirs, size * ours]:
            axes[-1] = [axes[-1][0] * size, theirs, ours]
        else:
            axes.append([size, theirs, ours])

    def digits(distance: int) -> list[int] | None:
        found = []
        for _, theirs, _ in axes:
            found.append(distance // theirs if theirs else 0)
            distance -= found[-1] * theirs
        return None if distance else found

    start = digits(wanted.offset - base.offset)
    steps = [
        digits(stride if size > 1 else 0) for size, stride in zip(wanted.shape, wanted.strides, strict=True)
    ]
    if start is None or any(step is None for step in steps):
        return None
    moves = [step for step in steps if step is not None]
    for axis, (size, _, _) in enumerate(axes):
        reach = sum((count - 1) * move[axis] for count, move in zip(wanted.shape, moves, strict=True))
        if start[axis] < 0 or start[axis] + reach >= size:
            return None

    def distance(move: list[int]) -> int:
        return sum(count * ours for count, (_, _, ours) in zip(move, axes, strict=True))

    return value.window(wanted.shape, map(distance, moves), distance(start))
