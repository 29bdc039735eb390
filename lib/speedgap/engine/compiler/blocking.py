"""Shows an operation its images as (blocks, batch, ...), so that a convolution's layout carries on."""

from dataclasses import replace
from typing import Any

from speedgap.engine.compiler import convolution
from speedgap.engine.compiler.operators import ARITHMETIC, FLOATING, LOGICAL, PREDICATES
from speedgap.engine.trace import Geometry, View

# These count dimensions from the end or not at all, so one more in front changes nothing for them.
_INDIFFERENT = {
    *FLOATING,
    *ARITHMETIC,
    *LOGICAL,
    *PREDICATES,
    *("clone", "copy", "_to_copy", "where", "masked_fill", "constant_pad_nd", "native_batch_norm"),
    *("native_batch_norm_backward", "max_pool2d_with_indices", "max_pool2d_with_indices_backward"),
    *("cudnn_batch_norm", "cudnn_batch_norm_backward"),
    *("avg_pool2d", "avg_pool2d_backward", "upsample_nearest2d", "upsample_nearest2d_backward"),
}
# The position of the argument that names dimensions.
_DIMENSION_ARGUMENT = {"sum": 1, "mean": 1, "cat": 1, "slice_backward": 2, "_softmax": 1, "_log_softmax": 1}
# The positions of the arguments that are images.
CONVOLUTIONS = {"convolution": (0,), "convolution_backward": (0, 1)}


def split(view: View, batch: Geometry) -> View:
    """`view` with its batch in the blocks of `batch`, if it has that batch."""
    (blocks, size), old = batch.shape[:2], view.geometry
    if not old.shape or old.shape[0] != blocks * size:
        return view
    shape, strides = (blocks, size, *old.shape[1:]), (size * old.strides[0], *old.strides)
    return replace(view, geometry=Geometry(shape, strides, old.offset))


def for_convolution(name: str, args: list[Any], lanes: int) -> tuple[list[Any], Geometry] | None:
    images = CONVOLUTIONS[name]
    shape, weight = args[images[-1]].geometry.shape, args[len(images)].geometry.shape
    if not convolution.suits(shape, weight, args[8 if name == "convolution" else 9]):
        return None
    size = convolution.block_size(shape[0], lanes * 4 // args[0].block.dtype.itemsize)
    batch = Geometry((shape[0] // size, size, *shape[1:]), ())
    return [split(x, batch) if index in images else x for index, x in enumerate(args)], batch


def for_other(name: str, args: list[Any], batch: Geometry) -> list[Any] | None:
    """The arguments with their images in blocks, or None if the operation cannot take them so."""
    rank = len(batch.shape) - 1
    if name not in _INDIFFERENT and name not in _DIMENSION_ARGUMENT:
        return None
    if name == "constant_pad_nd" and len(args[1]) >= 2 * rank:
        return None
    args = list(args)
    if (position := _DIMENSION_ARGUMENT.get(name, len(args))) < len(args) and args[position] not in (
        None,
        [],
    ):
        several = isinstance(args[position], list | tuple)
        dims = [dim % rank + 1 for dim in (args[position] if several else [args[position]])]
        if 1 in dims and not several:
            return None
        args[position] = [0, *dims][1 not in dims :] if several else dims[0]
    if name == "slice_backward":
        args[1] = [*batch.shape[:2], *args[1][1:]]

    def blocked(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return list(map(blocked, x))
        return split(x, batch) if isinstance(x, View) and len(x.geometry.shape) == rank else x

    return None if any(isinstance(x, View) and len(x.geometry.shape) > rank for x in args) else blocked(args)
