"""Refuses the writes that a compiled step, which works on copies and stores them last, would get wrong."""

import numpy as np

from speedgap.engine.trace import Geometry, Operation, Unsupported, View

# The data decide which elements these write, so a compiled step stores the whole tensor back.
_SELECTIVE = ("index_", "_index_", "scatter", "masked_", "put_", "embedding_renorm")


def _axes(geometry: Geometry) -> list[tuple[int, int]]:
    """The stride and size of each dimension that is longer than one."""
    return [(stride, size) for stride, size in zip(geometry.strides, geometry.shape, strict=True) if size > 1]


def may_repeat_elements(geometry: Geometry) -> bool:
    reach = 0
    for stride, size in sorted(_axes(geometry)):
        if stride <= reach:
            return geometry.numel > 0
        reach += stride * (size - 1)
    return False


def _share_elements(a: Geometry, b: Geometry) -> bool:
    memory = np.empty(max(a.end, b.end), np.uint8)  # never touched
    first, second = (np.ndarray(x.shape, np.uint8, memory, x.offset, x.strides) for x in (a, b))
    return np.shares_memory(first, second)


def _reads_what_it_wrote(source: Geometry, target: Geometry) -> bool:
    """PyTorch walks forwards, so it can shift elements towards the start, as in `x[:, :-1] = x[:, 1:]`."""
    stays_ahead = _axes(source) == _axes(target) and source.offset >= target.offset
    return not stays_ahead and source.numel > 0 and _share_elements(source, target)


def check_writes(operation: Operation, given: list[View]) -> None:
    for target in (view for view in operation.written if view.geometry.numel):
        if may_repeat_elements(target.geometry) or may_repeat_elements(target.block.geometry):
            raise Unsupported(f"{operation.name} writes to a tensor whose elements overlap; clone it first")
        sources = (view.geometry for view in given if view.block is target.block)
        if any(_reads_what_it_wrote(source, target.geometry) for source in sources):
            raise Unsupported(f"{operation.name} reads elements that it also writes; clone its source")


def writes_selectively(operation: Operation) -> bool:
    return operation.name.startswith(_SELECTIVE)
