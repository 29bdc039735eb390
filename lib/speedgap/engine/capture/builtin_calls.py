"""Python's own functions and containers, NumPy, random draws and printing."""

import ast
import builtins
import collections
import functools
import itertools
import logging
import math
import operator
import random
import statistics
import types
import typing
from typing import Any

import numpy as np
import torch

from speedgap.engine import places
from speedgap.engine.capture.attributes import Method
from speedgap.engine.capture.host import ATOMS, DICTS, Varying, concrete, holds, is_plain_dict
from speedgap.engine.capture.objects import Objects
from speedgap.engine.places import ABSENT
from speedgap.engine.trace import Unsupported

_PURE = (abs, round, float, int, bool, str, repr, ascii, format, divmod, pow, ord, chr, operator.index)
_ON_COLLECTIONS = (sum, min, max, any, all, sorted, statistics.mean, statistics.fmean, math.prod, math.fsum)
_LOOPERS = (zip, itertools.chain, itertools.product, itertools.zip_longest)
_ON_ONE_ITERABLE = (list, tuple, iter, enumerate, itertools.islice, itertools.pairwise)
_PURE_NUMPY = frozenset(
    """array asarray ascontiguousarray stack vstack hstack concatenate zeros ones full arange linspace eye
    zeros_like ones_like mean sum std var median min max argmax argmin clip where dot prod round squeeze
    expand_dims reshape transpose cumsum isscalar interp""".split()  # noqa: SIM905
)
_PURE_METHODS = frozenset(
    """astype reshape copy item tolist mean sum std min max argmax argmin squeeze transpose flatten ravel clip
    any all dot round index count numel""".split()  # noqa: SIM905
)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_NOT_DRAWS = ("shuffle", "seed", "setstate", "set_state", "spawn")


def among(function: Any, *groups: Any) -> bool:
    return any(function is member for group in groups for member in group)


class BuiltinCalls:
    def __init__(self, objects: Objects) -> None:
        self.objects, self.host, self.heap = objects, objects.host, objects.heap

    def as_number(self, value: Any) -> Any:
        return self.objects.tensors.number(value) if isinstance(value, torch.Tensor) else value

    def pure(self, function: Any, args: Any, kwargs: dict[str, Any], *, always: bool = False) -> Any:
        """Call now if the arguments are constants; otherwise on every replay too."""
        if "out" in kwargs or not all(map(_is_data, (*args, *kwargs.values()))):
            raise Unsupported(f"{function.__name__} is given something other than numbers, text and arrays")
        if always or holds((args, kwargs), Varying) or any(map(self.objects.is_outside, args)):
            return self.host.compute(function, *args, **kwargs)
        return function(*args, **kwargs)

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result, or ABSENT for a function that is not one of these."""
        objects, host = self.objects, self.host
        name = getattr(function, "__name__", "")
        if function is getattr(builtins, name, None) and (handler := getattr(self, f"_{name}", None)):
            return handler(*args, **kwargs)
        if function is typing.cast:
            return args[1]
        if function is collections.OrderedDict:
            return function(self._dict(*args, **kwargs))
        if function is functools.partial:
            return function(*args, **kwargs)
        if function is object.__setattr__:
            return objects.store_field(*args)
        if function is object.__init__:
            return None
        if among(function, _LOOPERS):
            return function(*map(objects.iterate, args), **host.fix(kwargs))
        if among(function, _ON_ONE_ITERABLE):
            if (
                args
                and isinstance(args[0], Varying)
                and function in (list, tuple)
                and len(args[0].value) > 64
            ):
                return host.compute(function, args[0])
            return function(*map(objects.iterate, args[:1]), *host.fix(args[1:]), **host.fix(kwargs))
        if among(function, _ON_COLLECTIONS):
            return self.on_collection(function, args, kwargs)
        if among(function, _PURE) or getattr(math, name, None) is function:
            if args and isinstance(args[0], torch.Tensor):
                if function is abs:
                    return abs(args[0])
                if function in (str, repr, ascii) or (function is format and args[0].ndim):
                    raise Unsupported("it turns a tensor into text; use .item()")
            return self.pure(function, [*map(self.as_number, args)], kwargs)
        from_numpy = getattr(np, name, None) is function if name in vars(np) else False
        scalar_type = isinstance(function, type) and issubclass(function, np.generic)
        if from_numpy and (name in _PURE_NUMPY or scalar_type or isinstance(function, np.ufunc)):
            if isinstance(function, np.ufunc) and len(args) > function.nin:
                raise Unsupported(f"np.{name} writes into an array")
            return self.pure(function, args, kwargs, always=True)
        return self.draw(function, args, kwargs)

    def draw(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        generator = getattr(function, "__self__", None)
        if type(generator) not in _GENERATORS:
            return ABSENT
        if function.__name__ in _NOT_DRAWS:
            raise Unsupported(f"it calls {function.__name__}; do that outside the step")
        self.host.will_draw(generator)
        return self.pure(function, args, kwargs, always=True)

    def defer(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Print or log once the call is sure to complete, so the arguments must be unchangeable."""
        host = self.host
        values = [x for x in args if not isinstance(x, logging.Logger)]
        if not all(isinstance(concrete(x), ATOMS) or type(x) is torch.Size for x in values):
            raise Unsupported(
                "it prints or logs something other than numbers and text; use .item() or an f-string"
            )
        names = [host.operand(x)[1] for x in args] + [f"**{host.operand(kwargs)[1]}"]
        host.trace.effects.append(f"{host.constant(function)}({', '.join(names)})")

    def on_collection(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        objects = self.objects
        several = len(args) > 1 and function in (min, max)
        if not several and isinstance(args[0], Varying) and not holds(args[0].value, torch.Tensor):
            return self.pure(function, args, kwargs)
        items = iter(args) if several else objects.iterate(args[0])
        if function in (any, all):
            return function(map(objects.truth, items))
        if function is sum:
            start = args[1] if len(args) > 1 else kwargs.get("start", 0)
            return functools.reduce(functools.partial(objects.binary, ast.Add), items, start)
        listed = list(items)
        if function in (min, max) and holds(listed, torch.Tensor) and not kwargs:
            test = ast.Lt if function is min else ast.Gt
            return functools.reduce(
                lambda a, b: b if objects.truth(objects.binary(test, b, a)) else a, listed
            )
        return self.pure(function, [listed], kwargs)

    def method(self, receiver: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """A method of a builtin container, a string, a number or an array."""
        objects, real = self.objects, concrete(receiver)
        if name == "__getitem__":
            return objects.item(receiver, *args)
        if is_plain_dict(real) and name in ("keys", "values", "items"):
            return [
                {"keys": key, "values": value}.get(name, (key, value))
                for key, value in objects.pairs(receiver)
            ]
        if self.heap.is_outside_dict(receiver) and name in ("get", "setdefault"):
            if (value := self.heap.dict_item(receiver, args[0])) is not ABSENT or name == "get":
                return (*args, None)[1] if value is ABSENT else value
        elif is_plain_dict(real) and name == "update":
            for key, value in self._dict(*args, **kwargs).items():
                objects.set_item(receiver, key, value)
            return None
        elif name == "extend":
            for item in list(objects.iterate(args[0])):
                objects.call(Method(receiver, "append"), [item], {})
            return None
        elif name == "append" and objects.is_outside(receiver):
            return self.heap.change_sequence(places.append, receiver, *args)
        elif isinstance(real, str) and name in ("format", "join"):
            args = [list(objects.iterate(args[0]))] if name == "join" else [*map(self.as_number, args)]
            return self.pure(getattr(str, name), [receiver, *args], kwargs)
        elif isinstance(real, ATOMS) or (
            name in _PURE_METHODS and (objects.is_outside(receiver) or name != "copy")
        ):
            return self.pure(getattr(type(real), name), [receiver, *args], kwargs)
        elif not objects.is_outside(receiver) and name != "sort":
            self.host.check_private(receiver)
            keyed = name in ("get", "pop", "setdefault", "insert", "add")
            return getattr(receiver, name)(*self.host.fix(args[:keyed]), *args[keyed:], **kwargs)
        raise Unsupported(f"it calls {type(real).__name__}.{name}; do that outside the step")

    def _print(self, *args: Any, **kwargs: Any) -> None:
        self.defer(print, args, kwargs)

    def _len(self, value: Any) -> Any:
        if (
            not isinstance(value, Varying | torch.Tensor)
            and (length := self.objects.special(value, "__len__")) is not ABSENT
        ):
            return length
        if isinstance(getattr(type(concrete(value)), "__len__", None), types.FunctionType) and isinstance(
            value, Varying
        ):
            return self._len(self.heap.settle(value))
        return self.host.compute(len, value) if self.objects.is_outside(value) else len(value)

    def _isinstance(self, value: Any, kinds: Any) -> bool:
        self.heap.class_of(concrete(value))
        return isinstance(concrete(value), self.host.fix(kinds))

    def _type(self, value: Any) -> type:
        return self.heap.class_of(concrete(value))

    def _callable(self, value: Any) -> bool:
        return callable(concrete(value)) or type(value).__name__ in ("Closure", "Method")

    def _getattr(self, holder: Any, name: Any, default: Any = ABSENT) -> Any:
        if default is ABSENT:
            return self.objects.attribute(holder, self.host.fix(name))
        return default if (value := self.objects.lookup(holder, self.host.fix(name))) is ABSENT else value

    def _hasattr(self, holder: Any, name: Any) -> bool:
        return self.objects.lookup(holder, self.host.fix(name)) is not ABSENT

    def _setattr(self, holder: Any, name: Any, value: Any) -> None:
        self.objects.set_attribute(holder, self.host.fix(name), value)

    def _range(self, *bounds: Any) -> Any:
        return self.pure(range, bounds, {})

    def _slice(self, *bounds: Any) -> slice:
        return slice(*bounds)

    def _super(self, cls: type, instance: Any) -> Any:
        return super(cls, self.heap.settle(instance))

    def _reversed(self, items: Any) -> Any:
        return reversed(list(self.objects.iterate(items)))

    def _next(self, items: Any, *default: Any) -> Any:
        return next(self.objects.iterate(items) if hasattr(items, "__next__") else items, *default)

    def _map(self, function: Any, *iterables: Any) -> Any:
        return (
            self.objects.call(function, row, {})
            for row in zip(*map(self.objects.iterate, iterables), strict=False)
        )

    def _filter(self, function: Any, items: Any) -> Any:
        objects = self.objects
        return (
            x
            for x in objects.iterate(items)
            if objects.truth(x if function is None else objects.call(function, [x], {}))
        )

    def _set(self, items: Any = ()) -> set[Any]:
        return set(self.host.fix(list(self.objects.iterate(items))))

    def _dict(self, source: Any = (), /, **more: Any) -> dict[Any, Any]:
        objects = self.objects
        pairs = (
            objects.pairs(source)
            if isinstance(concrete(source), dict)
            else map(objects.iterate, objects.iterate(source))
        )
        return {self.host.fix(key): value for key, value in pairs} | more


def _is_data(value: Any) -> bool:
    """Whether passing it to a builtin can run none of the user's code."""
    if isinstance(value, Varying):
        return isinstance(value.value, (*ATOMS, np.ndarray, tuple, list, collections.deque, *DICTS))
    if isinstance(value, tuple | list):
        return all(map(_is_data, value))
    return isinstance(value, (*ATOMS, type))
