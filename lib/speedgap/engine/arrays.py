"""Lets NumPy arrays stand for tensors, as arguments of a function that would refuse them."""

from typing import Any

import numpy as np
import torch

from speedgap.engine.trace import Unsupported, engine_module
from speedgap.interrupts import uninterrupted


def as_tensors(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([_as_tensor(x) if type(x) is np.ndarray else x for x in args])


def with_tensors(replay: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return replay(as_tensors(args), kwargs)


def needs_tensors(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a trial fails on these arrays, and gets past that point with tensors."""
    with uninterrupted():
        with_arrays = _obstacle(function, args, kwargs)
        if not (with_arrays and isinstance(with_arrays.__cause__, TypeError | AttributeError)):
            return False
        later = _obstacle(function, as_tensors(args), kwargs)
        return not later or (not later.__cause__ and later.progress > with_arrays.progress)


def _obstacle(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Unsupported | None:
    try:
        engine_module("capture.trial").capture(function, args, kwargs)
    except Unsupported as problem:
        return problem
    return None


def _as_tensor(array: np.ndarray) -> Any:
    if array.dtype.kind not in "biufc" or not array.dtype.isnative:
        return array
    shareable = array.flags.writeable and all(
        step >= 0 and not step % array.itemsize for step in array.strides
    )
    return torch.from_numpy(array if shareable else array.copy())
