"""Whether two nested results are equal, whichever frameworks made them."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from speedgap.frameworks import dtype_name, to_numpy

# Relative error by norm allowed after one step, coarsest precision first.
TOLERANCES = {"bfloat16": 3e-2, "float16": 5e-3, "float32": 1e-4, "float64": 1e-10}
_REAL_PART = {"complex64": "float32", "complex128": "float64"}


class Mismatch(AssertionError):
    """Two results differ. `error` is the relative error, or None when they cannot be subtracted."""

    def __init__(self, message: str, error: float | None = None) -> None:
        super().__init__(message)
        self.error = error


@dataclass(frozen=True)
class Agreement:
    """A passed check: how many values it compared, their worst relative error, and any loss of precision."""

    values: int
    error: float
    lower_precision: str = ""


@dataclass(frozen=True)
class Leaf:
    array: np.ndarray
    precision: str | None  # None for exact types; "" for a Python float, whose origin is unknown


def snapshot(value: Any) -> Any:
    """Copy a nested result to the host, so that later steps cannot change it."""
    if value is None or isinstance(value, Leaf | str | bytes):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [snapshot(item) for item in value]
    array = to_numpy(value)
    if array.dtype == object:
        raise TypeError(f"cannot compare a {type(value).__name__}: pass tensors, numbers, or nests of them")
    if type(value) in (float, complex):
        return Leaf(array, "")
    name = dtype_name(getattr(value, "dtype", array.dtype))
    name = _REAL_PART.get(name, name)
    return Leaf(array, name if name in TOLERANCES else None)


def plain(value: Any) -> Any:
    """A snapshot with NumPy arrays for its leaves."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.array if isinstance(value, Leaf) else value


def check_equal(
    got: Any, expected: Any, *, steps: int = 1, rtol: float | None = None, atol: float = 0.0
) -> Agreement:
    """Raise `Mismatch` unless every tensor in `got` is within rounding of its partner in `expected`.

    The error is relative, by norm, tensor by tensor. Its limit follows the coarser of the two precisions
    and grows with the square root of `steps`. `atol` forgives that much root-mean-square difference.
    """
    if steps < 1:
        raise ValueError(f"steps must be at least 1, got {steps}")
    errors, lowered = [], ""
    for path, ours, theirs in _pairs(snapshot(got), snapshot(expected), "result"):
        if not isinstance(ours, Leaf):
            errors.append(0.0)
            continue
        limit = _tolerance(ours, theirs) * math.sqrt(steps) if rtol is None else rtol
        error = _relative_error(path, ours, theirs, atol)
        if error > limit:
            raise Mismatch(f"{path} differs: relative error {error:.1e}, allowed {limit:.1e}", error)
        if ours.precision and theirs.precision and TOLERANCES[ours.precision] > TOLERANCES[theirs.precision]:
            lowered = f"{ours.precision} in place of {theirs.precision}"
        errors.append(error)
    return Agreement(len(errors), max(errors, default=0.0), lowered)


def _pairs(got: Any, expected: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    got, expected = _unstack_to_match(got, expected), _unstack_to_match(expected, got)
    if type(got) is not type(expected):
        raise Mismatch(f"{path} is {_describe(got)}, expected {_describe(expected)}")
    if isinstance(got, dict):
        if got.keys() != expected.keys():
            raise Mismatch(f"{path} has keys {list(got)}, expected {list(expected)}")
        for key in expected:
            yield from _pairs(got[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(got, list):
        if len(got) != len(expected):
            raise Mismatch(f"{path} has {len(got)} items, expected {len(expected)}")
        for index, pair in enumerate(zip(got, expected, strict=True)):
            yield from _pairs(pair[0], pair[1], f"{path}[{index}]")
    elif not isinstance(got, Leaf) and got != expected:
        raise Mismatch(f"{path} is {got!r}, expected {expected!r}")
    elif got is not None:
        yield path, got, expected


def _unstack_to_match(value: Any, other: Any) -> Any:
    """A tensor may stand against a list of its rows."""
    if isinstance(value, Leaf) and isinstance(other, list) and value.array.ndim:
        return [Leaf(np.asarray(row), value.precision) for row in value.array]
    return value


def _describe(value: Any) -> str:
    if isinstance(value, Leaf):
        return f"a tensor of shape {value.array.shape}"
    return "None" if value is None else f"a {type(value).__name__}"


def _tolerance(got: Leaf, expected: Leaf) -> float:
    if got.precision is None and expected.precision is None:
        return 0.0
    known = [TOLERANCES[leaf.precision] for leaf in (got, expected) if leaf.precision]
    return max(known, default=TOLERANCES["float32"])


def _relative_error(path: str, got: Leaf, expected: Leaf, atol: float) -> float:
    if got.array.shape != expected.array.shape:
        raise Mismatch(f"{path} has shape {got.array.shape}, expected {expected.array.shape}")
    if np.array_equal(got.array, expected.array):
        return 0.0
    if not {got.array.dtype.kind, expected.array.dtype.kind} <= set("biufc"):
        raise Mismatch(f"{path} differs")
    wide = np.result_type(got.array, expected.array, np.float64)
    ours, theirs = got.array.astype(wide).ravel(), expected.array.astype(wide).ravel()
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        raise Mismatch(f"{path} differs in where it is NaN or infinite")
    ours, theirs = ours[finite], theirs[finite]
    # Scaling keeps the squares inside the norms from overflowing or vanishing.
    scale = max(np.abs(ours).max(initial=0), np.abs(theirs).max(initial=0))
    if not scale:
        return 0.0
    ours, theirs = ours / scale, theirs / scale
    distance = np.linalg.norm(ours - theirs)
    if not distance and got.precision is None and expected.precision is None:
        raise Mismatch(f"{path} differs")  # integers beyond float64's 53 bits
    if distance <= atol * math.sqrt(ours.size) / scale:
        return 0.0
    return float(distance / (np.linalg.norm(theirs) or np.linalg.norm(ours)))
