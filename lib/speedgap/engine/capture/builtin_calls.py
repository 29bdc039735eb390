"""Python's own functions and containers, NumPy, random draws and printing."""

import ast
import bisect
import builtins
import collections
import copy
import functools
import itertools
import logging
import math
import operator
import random
import statistics
import sys
import types
import typing
from typing import Any

import numpy as np
import torch

from speedgap.engine import places
from speedgap.engine.capture import text
from speedgap.engine.capture.attributes import Method
from speedgap.engine.capture.heap import is_library
from speedgap.engine.capture.objects import Objects
from speedgap.engine.capture.scopes import Closure
from speedgap.engine.capture.sharing import is_readable_now
from speedgap.engine.capture.values import ATOMS, DICTS, Varying, concrete, holds, is_plain_dict, peek
from speedgap.engine.places import ABSENT
from speedgap.engine.trace import Unsupported

# Python turns a tensor into a number for these, and for the functions of `math`.
_TO_NUMBERS = (float, int, bool, operator.index)
_PURE = (abs, round, str, repr, ascii, format, divmod, pow, ord, chr, bisect.bisect_left, bisect.bisect_right)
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
_LONGEST_COPIED_BY_ITEM = 64
_PICKS = ("choice", "choices", "sample")
# Methods of the step's own containers that only store or fetch, with how many of their arguments are keys.
_STORING = {"append": 0, "clear": 0, "copy": 0, "reverse": 0, "popitem": 0}
_STORING |= dict.fromkeys(("get", "pop", "setdefault", "insert", "add"), 1)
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
        given = (*args, *kwargs.values())
        if not all(map(_is_data, given)):
            raise Unsupported(f"{function.__name__} is given something other than numbers, text and arrays")
        if not always and self.host.is_constant(given):
            return function(*args, **kwargs)
        if len(given) > 1 and holds([*map(concrete, given)], np.ndarray | Varying) and _is_numpys(function):
            self.refuse_writes(function, args, kwargs)
        return self.host.compute(function, *args, **kwargs)

    def refuse_writes(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """NumPy takes an array for its result in many positions, so try the call on read-only views."""

        def protected(value: Any) -> Any:
            if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
                return [*map(protected, value)] if type(value) is list else tuple(map(protected, value))
            if isinstance(real := concrete(value), np.ndarray):
                real = real.view()
                real.flags.writeable = False
            return real

        if type(generator := peek(function, "__self__")) in _GENERATORS:
            function = getattr(copy.deepcopy(generator), function.__name__)
        self.host.operand((*args, kwargs))
        try:
            function(*map(protected, args), **{key: protected(value) for key, value in kwargs.items()})
        except ValueError:
            raise Unsupported(
                f"{function.__name__} writes into an array, or fails; assign its result"
            ) from None

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result, or ABSENT for a function that is not one of these."""
        objects, host = self.objects, self.host
        name = peek(function, "__name__", "")
        if function is getattr(builtins, name, None) and (handler := getattr(self, f"_{name}", None)):
            return handler(*args, **kwargs)
        if function is typing.cast:
            return args[1]
        if function is collections.OrderedDict:
            return function(self._dict(*args, **kwargs))
        if function is functools.partial:
            return function(*args, **kwargs)
        if function is types.MethodType:
            return functools.partial(*args)
        if function is object.__setattr__:
            return objects.store_field(*args)
        if function is object.__init__:
            return None
        if among(function, _LOOPERS, _ON_ONE_ITERABLE) and kwargs.keys() & {"iterable"}:
            args, kwargs = [kwargs["iterable"]], {key: kwargs[key] for key in kwargs.keys() - {"iterable"}}
        if among(function, _LOOPERS):
            return function(*map(objects.iterate, args), **host.fix(kwargs))
        if among(function, _ON_ONE_ITERABLE):
            items = args[0].value if args and isinstance(args[0], Varying) else ()
            if function in (list, tuple) and len(items) > _LONGEST_COPIED_BY_ITEM:
                return (host.compute if isinstance(items, np.ndarray) else host.look_into)(function, args[0])
            return function(*map(objects.iterate, args[:1]), *host.fix(args[1:]), **host.fix(kwargs))
        if among(function, _ON_COLLECTIONS):
            return self.on_collection(function, args, kwargs)
        if among(function, _TO_NUMBERS) or getattr(math, name, None) is function:
            return self.pure(function, [*map(self.as_number, args)], kwargs)
        if among(function, _PURE):
            on_tensors = any(isinstance(x, torch.Tensor) for x in args)
            return (
                self.on_tensors(function, args)
                if on_tensors and not kwargs
                else self.pure(function, args, kwargs)
            )
        from_numpy = getattr(np, name, None) is function if name in vars(np) else False
        scalar_type = isinstance(function, type) and issubclass(function, np.generic)
        if from_numpy and (name in _PURE_NUMPY or scalar_type or isinstance(function, np.ufunc)):
            return self.pure(function, args, kwargs, always=True)
        return self.draw(function, args, kwargs)

    def on_tensors(self, function: Any, args: Any) -> Any:
        if function is abs:
            return abs(*args)
        if function is pow:
            return self.objects.binary(ast.Pow, *args)
        if function is format:
            return self.pure(format, [text.for_format(self.objects.tensors, args[0]), *args[1:]], {})
        if function in (str, repr, ascii):
            raise text.refuse()
        raise Unsupported(f"{function.__name__} is given a tensor; use .item()")

    def draw(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        generator = peek(function, "__self__")
        if type(generator) not in _GENERATORS:
            return ABSENT
        if function.__name__ in _NOT_DRAWS:
            raise Unsupported(f"it calls {function.__name__}; do that outside the step")
        self.host.will_draw(generator)
        picks = type(generator) is random.Random and function.__name__ in _PICKS
        if picks and args and isinstance(concrete(args[0]), list | tuple | collections.deque):
            return self.host.look_into(function, *args, **kwargs)
        return self.pure(function, args, kwargs, always=True)

    def defer(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Print or log once the call is sure to complete, so the arguments must be unchangeable."""
        host = self.host
        options = dict(kwargs)
        file = options.pop("file", None)
        values = [x for x in args if not isinstance(x, logging.Logger)]
        values += [x for key, x in options.items() if key != "extra"] + [
            x for _, x in self.objects.pairs(options.get("extra") or {})
        ]
        if not all(isinstance(concrete(x), ATOMS) or type(concrete(x)) is torch.Size for x in values):
            raise Unsupported(
                "it prints or logs something other than numbers and text; use .item() or an f-string"
            )
        names = [host.reference(x)[1] for x in args] + [f"**{host.reference(options)[1]}"]
        if function is print:  # the step may redirect standard output, and put it back
            stream = host.assign(f"{host.constant(sys)}.stdout") if file is None else host.reference(file)[1]
            names.append(f"file={stream}")
        host.trace.effects.append(f"{host.constant(function)}({', '.join(names)})")

    def on_collection(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        objects = self.objects
        several = len(args) > 1 and function in (min, max)
        if not several and isinstance(args[0], Varying) and is_readable_now(args[0].value):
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
        elif isinstance(real, str) and name == "join":
            return self.pure(str.join, [receiver, list(objects.iterate(args[0]))], kwargs)
        elif isinstance(real, str) and name == "format" and holds((args, kwargs), torch.Tensor):
            if not text.names_whole_values(template := self.host.fix(receiver)):
                raise text.refuse()
            number = functools.partial(text.for_format, objects.tensors)
            return self.pure(
                str.format, [template, *map(number, args)], {key: number(x) for key, x in kwargs.items()}
            )
        elif (
            name == "copy"
            and objects.is_outside(receiver)
            and type(real) in (list, collections.deque, *DICTS)
        ):
            return self.host.look_into(type(real).copy, receiver)
        elif isinstance(real, ATOMS) or (
            name in _PURE_METHODS and (name != "copy" or type(real) is np.ndarray)
        ):
            return self.pure(getattr(type(real), name), [receiver, *args], kwargs)
        elif not objects.is_outside(receiver) and (
            name in _STORING or self.host.is_constant((receiver, args, kwargs))
        ):
            self.host.check_private(receiver)
            keys = _STORING.get(name, 0)
            return getattr(receiver, name)(*map(self.host.key, args[:keys]), *args[keys:], **kwargs)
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
        return self.host.look_into(len, value) if self.objects.is_outside(value) else len(value)

    def _isinstance(self, value: Any, kinds: Any) -> bool:
        kinds = self.host.fix(kinds)
        if isinstance(value, Closure | Method) and not all(is_library(kind) for kind in _classes_in(kinds)):
            raise Unsupported("it asks for the type of a function that it has made")
        if not any(getattr(kind, "_is_runtime_protocol", False) for kind in _classes_in(kinds)):
            self.heap.class_of(concrete(value))
            return isinstance(concrete(value), kinds)
        raise Unsupported("isinstance is given a protocol, which looks at attributes that may change")

    def _type(self, value: Any) -> type:
        return self.heap.class_of(concrete(value))

    def _callable(self, value: Any) -> bool:
        return callable(concrete(value)) or isinstance(value, Closure | Method)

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
        item = next(
            self.objects.iterate(items) if hasattr(type(items), "__next__") else items, *default or [ABSENT]
        )
        if item is ABSENT:  # a StopIteration would end one of the interpreter's own loops
            raise Unsupported("it raises an exception")
        return item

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
        return set(map(self.host.key, self.objects.iterate(items)))

    def _dict(self, source: Any = (), /, **more: Any) -> dict[Any, Any]:
        objects = self.objects
        pairs = (
            objects.pairs(source)
            if isinstance(concrete(source), dict)
            else map(objects.iterate, objects.iterate(source))
        )
        return {self.host.key(key): value for key, value in pairs} | more


def _classes_in(kinds: Any) -> list[Any]:
    members = kinds if isinstance(kinds, tuple) else typing.get_args(kinds)
    return [cls for member in members for cls in _classes_in(member)] if members else [kinds]


def _is_numpys(function: Any) -> bool:
    owner = peek(function, "__self__") or peek(function, "__objclass__")
    home = peek(function, "__module__") or type(owner).__module__
    return owner is np.ndarray or isinstance(function, np.ufunc) or home.startswith("numpy")


def _is_data(value: Any) -> bool:
    """Whether passing it to a builtin can run none of the user's code."""
    if isinstance(value, Varying):
        return isinstance(value.value, (*ATOMS, np.ndarray, tuple, list, collections.deque, *DICTS))
    if isinstance(value, tuple | list):
        return all(map(_is_data, value))
    return isinstance(value, (*ATOMS, type))
