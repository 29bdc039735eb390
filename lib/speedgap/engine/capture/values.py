"""The kinds of value that the interpreter tells apart."""

import dataclasses
import types
from collections import OrderedDict, defaultdict
from typing import Any

import numpy as np
import torch

from speedgap.engine.trace import Unsupported

NUMBERS = (bool, int, float)
DICTS = (dict, OrderedDict, defaultdict)
_PYTHONS_ATOMS = (*NUMBERS, complex, str, bytes, types.NoneType, types.EllipsisType, types.NotImplementedType)
_NUMPYS_ATOMS = (np.number, np.bool_, np.character, np.datetime64, np.dtype)
_TORCHS_ATOMS = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo)
# Values that cannot change, and hide nothing that can.
ATOMS = (*_PYTHONS_ATOMS, range, *_NUMPYS_ATOMS, *_TORCHS_ATOMS)


class Varying:
    """A value that the host program computes afresh on each call, with what it was in this one."""

    __slots__ = ("name", "value")

    def __init__(self, value: Any, name: str) -> None:
        self.value, self.name = value, name

    def _leaked(self, *_: Any) -> Any:
        raise Unsupported("a value that changes between calls reaches code that cannot be followed")

    __bool__ = __eq__ = __hash__ = __str__ = __repr__ = __format__ = _leaked


def concrete(value: Any) -> Any:
    return value.value if isinstance(value, Varying) else value


def is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value)) or type(value) is types.SimpleNamespace


def is_plain_dict(value: Any) -> bool:
    """A dict, or a subclass such as a settings object that stores and finds items as one does."""
    cls, methods = type(value), ("__getitem__", "__setitem__", "__contains__", "__iter__", "get")
    return cls in DICTS or (
        issubclass(cls, dict) and all(getattr(cls, m) is getattr(dict, m) for m in methods)
    )


def rebuild(cls: type, fields: dict[str, Any]) -> Any:
    instance = cls.__new__(cls)  # type: ignore[call-overload]
    vars(instance).update(fields)
    return instance


def make_tuple(cls: type, items: Any) -> Any:
    return cls._make(items) if hasattr(cls, "_make") else cls(items)


def peek(value: Any, name: str, default: Any = None) -> Any:
    """An attribute, unless asking for it could run a `__getattr__` of the user's."""
    return default if hasattr(type(value), "__getattr__") else getattr(value, name, default)


def holds(value: Any, kind: Any) -> bool:
    """Whether a `kind` is `value`, or anywhere in its tuples, lists, dicts and slices."""
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    elif isinstance(value, dict):
        value = list(value.values())
    return (
        any(holds(item, kind) for item in value)
        if isinstance(value, tuple | list)
        else isinstance(value, kind)
    )
