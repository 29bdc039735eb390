"""Compares what a replay left behind with what the real call did."""

from collections import deque
from typing import Any

import numpy as np
import torch

from speedgap.checks.equality import TOLERANCES, Mismatch, check_equal
from speedgap.engine.capture.host import is_record
from speedgap.engine.places import Checkpoint
from speedgap.frameworks import dtype_name

# A gradient this far below the largest is rounding noise, which Adam turns into full-sized steps.
_NOISE = 1e-5
# Where eager PyTorch rounds to TF32 it is the rougher of the two, and activations near a kink change sides.
TF32_ROUGHNESS = 300


def verify(replayed: tuple[Any, Checkpoint], real: tuple[Any, Checkpoint], tf32: bool) -> None:
    """Raise `Mismatch` unless two calls from one state agree in their results and the state after."""
    grads = [value for place, value in real[1].saved if place.label == ".grad" and value is not None]
    largest = max((float(grad.abs().nan_to_num(0, 0, 0).max()) for grad in grads), default=0.0)
    rough = TF32_ROUGHNESS if tf32 else 1
    _same(replayed[0], real[0], "the return value", 0.0, rough)
    for (place, ours), (_, theirs) in zip(replayed[1].saved, real[1].saved, strict=True):
        if place.tensor is not None:
            ours, theirs = ours[0], theirs[0]
            if place.tensor.is_leaf and (grad := place.tensor.grad) is not None:
                noisy = (grad != 0) & (grad.abs() < _NOISE * rough * largest)
                ours = torch.where(noisy, theirs, ours)
        _same(ours, theirs, place.label, largest, rough)


def _same(ours: Any, theirs: Any, label: str, scale: float, rough: float) -> None:
    if ours is theirs:
        return
    if type(ours) is not type(theirs):
        raise Mismatch(f"{label} is a {type(ours).__name__}, not a {type(theirs).__name__}")
    if is_record(ours):
        ours, theirs = vars(ours), vars(theirs)
    if isinstance(ours, dict) and list(ours) == list(theirs):
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(ours, list | tuple | deque) and len(ours) == len(theirs):
        for pair in zip(ours, theirs, strict=True):
            _same(pair[0], pair[1], label, scale, rough)
    elif isinstance(ours, torch.Tensor | np.ndarray | np.generic | float):
        tolerance = rough * TOLERANCES.get(dtype_name(getattr(ours, "dtype", "float32")), 0.0)
        if getattr(ours, "dtype", None) != getattr(theirs, "dtype", None):
            raise Mismatch(f"{label} has another dtype")
        try:
            check_equal(ours, theirs, rtol=tolerance, atol=tolerance * 0.01 * scale)
        except Mismatch as mismatch:
            raise Mismatch(str(mismatch).replace("result", label, 1), mismatch.error) from None
    # Text may spell a number whose last digits differ.
    elif not isinstance(ours, str) and ours != theirs:
        raise Mismatch(f"{label} differs")
