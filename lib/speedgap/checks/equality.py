"""Whether two nested results are equal, whichever frameworks made them."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from speedgap.checks.errors import error_beside_huge, relative_error, rms
from speedgap.checks.snapshots import EPSILONS, Leaf, leaves
from speedgap.checks.snapshots import snapshot as snapshot

# Relative error by norm allowed after one step, coarsest precision first.
TOLERANCES = {"bfloat16": 3e-2, "float16": 5e-3, "float32": 1e-4, "float64": 1e-10}
# An update is allowed this many times the error of a value: Adam magnifies the rounding of small gradients.
_UPDATE_ROUGHNESS = 100
LOOSEST_LIMIT = 0.25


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
class Limits:
    """What `check_equal` allows. `slack` widens the usual limit, for steps that have drifted apart."""

    steps: int = 1
    rtol: float | None = None
    atol: float = 0.0
    precision: str | None = None
    slack: float = 1.0

    def coarsest(self, got: Leaf, expected: Leaf) -> str:
        known = [leaf.precision for leaf in (got, expected) if leaf.precision] or ["float32"]
        if known[0] == known[-1] == "float64" and _holds_float32(got) and _holds_float32(expected):
            known = ["float32"]
        return max([*known, self.precision or "float64"], key=TOLERANCES.__getitem__)

    def allowed(self, precision: str) -> float:
        if self.rtol is not None:
            return self.rtol
        usual = TOLERANCES[precision] * math.sqrt(self.steps)
        return max(usual, min(usual * self.slack, LOOSEST_LIMIT))


def check_equal(
    got: Any,
    expected: Any,
    *,
    steps: int = 1,
    rtol: float | None = None,
    atol: float = 0.0,
    precision: str | None = None,
    start: tuple[Any, Any] | None = None,
) -> Agreement:
    """Raise `Mismatch` unless every tensor in `got` is within rounding of its partner in `expected`.

    The error is relative, by norm, tensor by tensor, with and without any huge elements. Integers are exact.

    steps: the limit follows the coarser of the two precisions, and grows with the square root of this.
    rtol: replaces that limit. Without it, results that hold nothing but NaN are refused.
    atol: forgives that much root-mean-square difference.
    precision: the coarsest dtype that the results were computed in, if that is coarser than their own.
    start: what `got` and `expected` were before the steps, so that the updates are compared too.
    """
    if steps < 1:
        raise ValueError(f"steps must be at least 1, got {steps}")
    if precision is not None and precision not in TOLERANCES:
        raise ValueError(f"precision must be one of {list(TOLERANCES)}, got {precision!r}")
    got, expected, limits = snapshot(got), snapshot(expected), Limits(steps, rtol, atol, precision)
    agreement = check_values(got, expected, limits)
    if rtol is None and not agreement.values and (place := all_nan(expected)):
        raise Mismatch(f"{place} is all NaN on both sides, which shows nothing")
    if start is not None:
        check_updates(got, expected, snapshot(start), limits)
    return agreement


def check_values(got: Any, expected: Any, limits: Limits) -> Agreement:
    """`check_equal` for two snapshots."""
    values, worst, lowered = 0, 0.0, ""
    for path, ours, theirs in _pairs(got, expected, "result"):
        if not isinstance(ours, Leaf):
            values += 1
            continue
        if ours.array.shape != theirs.array.shape:
            raise Mismatch(f"{path} has shape {ours.array.shape}, expected {theirs.array.shape}")
        if ours.precision is None or theirs.precision is None:
            _check_exact(path, ours.array, theirs.array)
            values += bool(ours.array.size)
            continue
        worst = max(worst, _check_rounded(path, ours, theirs, limits))
        values += bool(np.isfinite(theirs.array).any())
        if ours.precision and theirs.precision and TOLERANCES[ours.precision] > TOLERANCES[theirs.precision]:
            lowered = f"{ours.precision} in place of {theirs.precision}"
    return Agreement(values, worst, lowered)


def check_updates(got: Any, expected: Any, start: Any, limits: Limits) -> None:
    """Raise `Mismatch` unless two snapshots that agree have also moved alike from the pair in `start`."""
    sides = [dict(leaves(side)) for side in (got, expected, *start)]
    tensors: dict[str, list[Any]] = {path: [side.get(path) for side in sides] for path in sides[1]}
    moves = {path: _Move(four, limits) for path, four in tensors.items() if _are_alike(four)}
    # Where a gradient is only rounding, so is the update. The other tensors show what a real one is.
    typical = statistics.median_low([move.size for move in moves.values() if move.size] or [0.0])
    for path, move in moves.items():
        if move.size and move.difference > max(move.noise, limits.atol):
            error = move.difference / max(move.size, typical / 10)
            if error > move.allowed:
                limit = f"relative error {error:.1e}, allowed {move.allowed:.1e}"
                raise Mismatch(f"{path} differs in its update: {limit}", error)


def all_nan(result: Any) -> str | None:
    """The place of the first tensor in a snapshot that holds only NaN."""
    for path, leaf in leaves(result):
        if _is_rounded(leaf) and leaf.array.size and np.isnan(leaf.array).all():
            return path
    return None


class _Move:
    """One tensor's update on both sides, in root mean squares."""

    def __init__(self, ends_and_starts: list[Leaf], limits: Limits) -> None:
        arrays = _widened(*(leaf.array for leaf in ends_and_starts))
        finite = np.isfinite(arrays).all(axis=0)
        ours, theirs, our_start, their_start = (array[finite] for array in arrays)
        precision = limits.coarsest(*ends_and_starts[:2])
        self.size = max(rms(ours - our_start), rms(theirs - their_start))
        self.difference = rms(ours - theirs)
        # Each step rounds what it stores, and what differed at the start is no part of the update.
        moved = (ours != our_start) | (theirs != their_start)
        rounding = 2 * EPSILONS[precision] * math.sqrt(limits.steps) * rms(theirs * moved)
        self.noise = rounding + 3 * rms(our_start - their_start)
        self.allowed = limits.allowed(precision)
        self.allowed = max(self.allowed, min(_UPDATE_ROUGHNESS * self.allowed, LOOSEST_LIMIT))


def _is_rounded(leaf: Any) -> bool:
    return isinstance(leaf, Leaf) and leaf.precision is not None


def _are_alike(tensors: list[Any]) -> bool:
    return all(map(_is_rounded, tensors)) and len({leaf.array.shape for leaf in tensors}) == 1


def _holds_float32(leaf: Leaf) -> bool:
    with np.errstate(over="ignore"):
        narrow = leaf.array.astype(np.complex64 if leaf.array.dtype.kind == "c" else np.float32)
    # Whole numbers fit any precision, and so tell nothing of theirs.
    return np.array_equal(narrow, leaf.array, equal_nan=True) and not np.array_equal(narrow, narrow.round())


def _widened(*arrays: np.ndarray) -> list[np.ndarray]:
    wide = np.result_type(*arrays, np.float64)
    return [array.astype(wide).ravel() for array in arrays]


def _check_exact(path: str, got: np.ndarray, expected: np.ndarray) -> None:
    same = np.array_equal(got, expected)
    if same and got.dtype != expected.dtype and {got.dtype.kind, expected.dtype.kind} <= set("iufc"):
        # NumPy compares integers with floats by rounding them to 53 bits, and Python does not.
        large = np.abs(got.astype(np.complex128)) >= 2**53
        same = got[large].tolist() == expected[large].tolist()
    if not same:
        raise Mismatch(f"{path} differs, and must be exact")


def _check_rounded(path: str, got: Leaf, expected: Leaf, limits: Limits) -> float:
    if np.array_equal(got.array, expected.array):
        return 0.0
    ours, theirs = _widened(got.array, expected.array)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        raise Mismatch(f"{path} differs in where it is NaN or infinite")
    ours, theirs, precision = ours[finite], theirs[finite], limits.coarsest(got, expected)
    errors = {
        "": relative_error(ours, theirs, limits.atol),
        " beside its huge elements": error_beside_huge(ours, theirs, EPSILONS[precision], limits.atol),
    }
    for where, error in errors.items():
        if error > (limit := limits.allowed(precision)):
            raise Mismatch(f"{path} differs{where}: relative error {error:.1e}, allowed {limit:.1e}", error)
    return max(errors.values())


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
