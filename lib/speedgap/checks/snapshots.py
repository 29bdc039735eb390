"""Host copies of nested results, whichever frameworks made them."""

import dataclasses
from collections.abc import Awaitable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from speedgap.frameworks import dtype_name, to_numpy

# The gap between 1 and the next number.
EPSILONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23, "float64": 2.0**-52}
_JUDGED_AS = {"complex32": "float16", "complex64": "float32", "complex128": "float64", "float128": "float64"}


@dataclass(frozen=True)
class Leaf:
    array: np.ndarray
    precision: str | None  # None for exact types; "" for a Python float, whose origin is unknown


def snapshot(value: Any) -> Any:
    """Copy a nested result to the host, so that later steps cannot change it."""
    if value is None or isinstance(value, Leaf | str | bytes):
        return value
    value = _opened(value)
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [snapshot(item) for item in value]
    array = to_numpy(value)
    if array.dtype == object and not all(isinstance(item, int) for item in array.flat):
        raise TypeError(f"cannot compare a {type(value).__name__}: pass tensors, numbers, or nests of them")
    if type(value) in (float, complex):
        return Leaf(array, "")
    name = dtype_name(getattr(value, "dtype", array.dtype))
    name = _JUDGED_AS.get(name, name)
    return Leaf(array, name if name in EPSILONS else None)


def plain(value: Any) -> Any:
    """A snapshot with NumPy arrays for its leaves."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.array if isinstance(value, Leaf) else value


def leaves(value: Any, path: str = "result") -> Iterator[tuple[str, Any]]:
    """What a result or a snapshot holds, each with its place. Iterators are not run."""
    value = value if isinstance(value, Leaf) else _opened(value)
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{path}[{key!r}]")
    else:
        yield path, value


def is_lazy(value: Any) -> bool:
    """Whether its work is done only when someone asks for its values."""
    return isinstance(value, Iterator | Awaitable)


def _opened(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value
