"""Compares what a replay left behind with what the real call did."""

import re
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from speedgap.checks.equality import TOLERANCES, Mismatch, check_equal
from speedgap.engine.capture.values import is_record
from speedgap.engine.places import Checkpoint
from speedgap.engine.trace import Trace, flat
from speedgap.frameworks import dtype_name

# A gradient this far below the largest is rounding noise, which Adam turns into full-sized steps.
_NOISE = 1e-5
# Where eager PyTorch rounds to TF32 it is the rougher of the two, and activations near a kink change sides.
TF32_ROUGHNESS = 300
# Text may spell a number whose last digits differ, and be padded to fit it.
_NUMBER = re.compile(r"[-+\s]*\d[-+.,e\d\s]*")


@dataclass(frozen=True)
class _Allowance:
    least: float  # the rounding of the coarsest type that the step computes in
    roughness: float
    scale: float = 0.0  # of the gradients

    def for_values_like(self, value: Any) -> float:
        own = TOLERANCES.get(dtype_name(getattr(value, "dtype", "float32")))
        return self.roughness * max(own, self.least) if own else 0.0


def verify(replayed: tuple[Any, Checkpoint], real: tuple[Any, Checkpoint], trace: Trace, tf32: bool) -> None:
    """Raise `Mismatch` unless two calls from one state agree in their results and the state after."""
    grads = [value for place, value in real[1].saved if place.label == ".grad" and value is not None]
    largest = max((float(grad.abs().nan_to_num(0, 0, 0).max()) for grad in grads), default=0.0)
    least, roughness = _coarsest_rounding(trace), TF32_ROUGHNESS if tf32 else 1
    _same(replayed[0], real[0], "the return value", _Allowance(least, roughness))
    for (place, ours), (_, theirs) in zip(replayed[1].saved, real[1].saved, strict=True):
        if place.tensor is not None:
            ours, theirs = ours[0], theirs[0]
            if place.tensor.is_leaf and (grad := place.tensor.grad) is not None:
                noisy = (grad != 0) & (grad.abs() < _NOISE * roughness * largest)
                ours = torch.where(noisy, theirs, ours)
        _same(ours, theirs, place.label, _Allowance(least, roughness, largest))


def _coarsest_rounding(trace: Trace) -> float:
    """A float64 result that was computed from float32 values is only as exact as they are."""
    blocks = [view.block for view in flat([x.outputs for x in trace.operations]) if view]
    # An optimizer counts its steps in a float32 tensor without dimensions, exactly.
    rounded = [block for block in blocks if block.origin == "computed" or block.geometry.shape]
    return max((TOLERANCES.get(dtype_name(block.dtype), 0.0) for block in rounded), default=0.0)


def _same(ours: Any, theirs: Any, label: str, allowance: _Allowance) -> None:
    if ours is theirs:
        return
    if type(ours) is not type(theirs):
        raise Mismatch(f"{label} is a {type(ours).__name__}, not a {type(theirs).__name__}")
    if is_record(ours):
        ours, theirs = vars(ours), vars(theirs)
    if isinstance(ours, np.ndarray) and ours.dtype.kind not in "biufc":
        ours, theirs = ours.tolist(), theirs.tolist()
    if isinstance(ours, dict) and list(ours) == list(theirs):
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(ours, list | tuple | deque):
        if len(ours) != len(theirs):
            raise Mismatch(f"{label} has {len(ours)} items, not {len(theirs)}")
        for pair in zip(ours, theirs, strict=True):
            _same(pair[0], pair[1], label, allowance)
    elif isinstance(ours, str):
        if _NUMBER.sub("0", ours) != _NUMBER.sub("0", theirs):
            raise Mismatch(f"{label} is another text")
    elif isinstance(ours, torch.Tensor | np.ndarray | np.number | float | complex):
        _same_numbers(ours, theirs, label, allowance)
    elif isinstance(ours, dict) or ours != theirs:
        raise Mismatch(f"{label} differs")


def _same_numbers(ours: Any, theirs: Any, label: str, allowance: _Allowance) -> None:
    if getattr(ours, "dtype", None) != getattr(theirs, "dtype", None):
        raise Mismatch(f"{label} has another dtype")
    tolerance = allowance.for_values_like(ours)
    try:
        check_equal(ours, theirs, rtol=tolerance, atol=tolerance * 0.01 * allowance.scale)
    except Mismatch as mismatch:
        raise Mismatch(str(mismatch).replace("result", label, 1), mismatch.error) from None
