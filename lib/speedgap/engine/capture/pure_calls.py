"""Calls on numbers, text and arrays, which the host program repeats: NumPy's, and random draws among them."""

import copy
import random
from collections import deque
from typing import Any

import numpy as np
import torch

from speedgap.engine.capture.host import Host
from speedgap.engine.capture.values import ATOMS, DICTS, Varying, concrete, holds, peek
from speedgap.engine.trace import Unsupported

_NUMPY_FUNCTIONS = frozenset(
    """array asarray ascontiguousarray stack vstack hstack concatenate zeros ones full arange linspace eye
    zeros_like ones_like mean sum std var median min max argmax argmin clip where dot prod round squeeze
    expand_dims reshape transpose cumsum isscalar interp""".split()  # noqa: SIM905
)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_PICKS = ("choice", "choices", "sample")
_NOT_DRAWS = ("shuffle", "seed", "setstate", "set_state", "spawn")


def call(host: Host, function: Any, args: Any, kwargs: dict[str, Any], *, always: bool = False) -> Any:
    """Call now if the arguments are constants; otherwise on every replay too."""
    given = (*args, *kwargs.values())
    if not all(map(_is_data, given)):
        raise Unsupported(f"{function.__name__} is given something other than numbers, text and arrays")
    if not always and host.is_constant(given):
        return function(*args, **kwargs)
    if (
        len(given) > 1
        and holds([*map(concrete, given)], np.ndarray | Varying)
        and _belongs_to_numpy(function)
    ):
        host.operand(given)
        _refuse_writes(function, args, kwargs)
    return host.compute(function, *args, **kwargs)


def is_pure_in_numpy(function: Any, name: str) -> bool:
    if vars(np).get(name) is not function:
        return False
    makes_scalars = isinstance(function, type) and issubclass(function, np.generic)
    return name in _NUMPY_FUNCTIONS or makes_scalars or isinstance(function, np.ufunc)


def is_draw(function: Any) -> bool:
    return type(peek(function, "__self__")) in _GENERATORS


def draw(host: Host, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    generator, name = function.__self__, function.__name__
    if name in _NOT_DRAWS:
        raise Unsupported(f"it calls {name}; do that outside the step")
    host.will_draw(generator)
    picks = type(generator) is random.Random and name in _PICKS
    if picks and args and isinstance(concrete(args[0]), list | tuple | deque):
        return host.look_into(function, *args, **kwargs)
    return call(host, function, args, kwargs, always=True)


def _refuse_writes(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """NumPy takes an array for its result in many positions, so try the call on read-only views."""
    if is_draw(function):
        function = getattr(copy.deepcopy(function.__self__), function.__name__)
    try:
        function(*map(_read_only, args), **{key: _read_only(value) for key, value in kwargs.items()})
    except ValueError:
        raise Unsupported(f"{function.__name__} writes into an array, or fails; assign its result") from None


def _read_only(value: Any) -> Any:
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        return (list if isinstance(value, list) else tuple)(map(_read_only, value))
    if isinstance(real := concrete(value), np.ndarray):
        real = real.view()
        real.flags.writeable = False
    return real


def _belongs_to_numpy(function: Any) -> bool:
    owner = peek(function, "__self__") or peek(function, "__objclass__")
    home = peek(function, "__module__") or type(owner).__module__
    return owner is np.ndarray or isinstance(function, np.ufunc) or home.startswith("numpy")


def _is_data(value: Any) -> bool:
    """Whether passing it to a builtin can run none of the user's code."""
    if isinstance(value, Varying):
        return isinstance(value.value, (*ATOMS, np.ndarray, tuple, list, deque, *DICTS))
    if isinstance(value, tuple | list):
        return all(map(_is_data, value))
    return isinstance(value, (*ATOMS, type))
