"""Memory that is not a tensor's alone. A replay writes tensors last, and a trial undoes its writes."""

import enum
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds

from speedgap.engine.capture.values import ATOMS

_COMMON_ATOMS = frozenset({bool, int, float, str, type(None), np.float32, np.float64, np.int64})


def is_readable_now(value: Any, changed: Sequence[torch.Tensor] = ()) -> bool:
    """Whether it is only numbers, text and arrays, none of them in the memory of a `changed` tensor."""
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return is_readable_now(value.tolist(), changed)
        return not (changed and _overlaps(value, changed))
    if isinstance(value, dict):
        return is_readable_now([*value, *dict.values(value)], changed)
    if isinstance(value, list | tuple | deque | set | frozenset):
        return _COMMON_ATOMS.issuperset(map(type, value)) or all(is_readable_now(x, changed) for x in value)
    return isinstance(value, (*ATOMS, type, enum.Enum))


def _overlaps(array: np.ndarray, tensors: Sequence[torch.Tensor]) -> bool:
    low, high = byte_bounds(array)
    storages = map(torch.Tensor.untyped_storage, tensors)
    return any(
        (start := storage.data_ptr()) < high and low < start + storage.nbytes() for storage in storages
    )


def is_shared_between_processes(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()
    if not tensor.is_cpu or (storage.resizable() and not storage.is_shared()):
        return False
    # Memory from NumPy may be a mapped file, or a block of `multiprocessing`'s.
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, permissions, _ = line.split(maxsplit=2)
            start, end = (int(address, 16) for address in span.split(b"-"))
            if start <= tensor.data_ptr() < end:
                return permissions.endswith(b"s")
    return storage.is_shared()
