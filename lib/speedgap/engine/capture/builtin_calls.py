"""Python's own functions. Those that need care have a method here, named after them."""

import ast
import bisect
import builtins
import collections
import functools
import itertools
import math
import operator
import statistics
import types
import typing
from typing import Any

import numpy as np
import torch

from speedgap.engine.capture import printing, pure_calls, text
from speedgap.engine.capture.attributes import Method
from speedgap.engine.capture.heap import is_library
from speedgap.engine.capture.objects import Objects
from speedgap.engine.capture.scopes import Closure
from speedgap.engine.capture.sharing import is_readable_now
from speedgap.engine.capture.values import Varying, concrete, holds, peek
from speedgap.engine.places import ABSENT
from speedgap.engine.trace import Unsupported

# Python turns a tensor into a number for these, and for the functions of `math`.
_TO_NUMBERS = (float, int, bool, operator.index)
_PURE = (abs, round, str, repr, ascii, format, divmod, pow, ord, chr, bisect.bisect_left, bisect.bisect_right)
_ON_COLLECTIONS = (sum, min, max, any, all, sorted, statistics.mean, statistics.fmean, math.prod, math.fsum)
_LOOPERS = (zip, itertools.chain, itertools.product, itertools.zip_longest)
_ON_ONE_ITERABLE = (list, tuple, iter, enumerate, itertools.islice, itertools.pairwise)
_LONGEST_COPIED_BY_ITEM = 64


def among(function: Any, *groups: Any) -> bool:
    return any(function is member for group in groups for member in group)


class BuiltinCalls:
    def __init__(self, objects: Objects) -> None:
        self.objects, self.host, self.heap = objects, objects.host, objects.heap

    def as_number(self, value: Any) -> Any:
        return self.objects.tensors.number(value) if isinstance(value, torch.Tensor) else value

    def pure(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return pure_calls.call(self.host, function, args, kwargs)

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
        if among(function, _LOOPERS):
            return function(*map(objects.iterate, args), **host.fix(kwargs))
        if among(function, _ON_ONE_ITERABLE):
            return self.on_iterable(function, *args, **kwargs)
        if among(function, _ON_COLLECTIONS):
            return self.on_collection(function, args, kwargs)
        if among(function, _TO_NUMBERS) or getattr(math, name, None) is function:
            return self.pure(function, [*map(self.as_number, args)], kwargs)
        if among(function, _PURE):
            if not kwargs and any(isinstance(x, torch.Tensor) for x in args):
                return self.on_tensors(function, args)
            return self.pure(function, args, kwargs)
        if pure_calls.is_pure_in_numpy(function, name):
            return pure_calls.call(host, function, args, kwargs, always=True)
        return ABSENT

    def on_iterable(self, function: Any, iterable: Any = (), *args: Any, **kwargs: Any) -> Any:
        host = self.host
        items = iterable.value if isinstance(iterable, Varying) else ()
        if function in (list, tuple) and len(items) > _LONGEST_COPIED_BY_ITEM:
            return (host.compute if isinstance(items, np.ndarray) else host.look_into)(function, iterable)
        return function(self.objects.iterate(iterable), *host.fix(args), **host.fix(kwargs))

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

    def _print(self, *args: Any, **kwargs: Any) -> None:
        printing.defer(self.objects, print, args, kwargs)

    def _len(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return len(value)
        if isinstance(self.heap.on_class(self._type(value), "__len__"), types.FunctionType):
            return self.objects.special(self.heap.settle(value), "__len__")
        return self.host.look_into(len, value) if self.objects.is_outside(value) else len(value)

    def _isinstance(self, value: Any, kinds: Any) -> bool:
        kinds = self.host.fix(kinds)
        if isinstance(value, Closure | Method) and not all(is_library(kind) for kind in _classes_in(kinds)):
            raise Unsupported("it asks for the type of a function that it has made")
        if any(getattr(kind, "_is_runtime_protocol", False) for kind in _classes_in(kinds)):
            raise Unsupported("isinstance is given a protocol, which looks at attributes that may change")
        self.heap.class_of(concrete(value))
        return isinstance(concrete(value), kinds)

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

    def _next(self, items: Any, default: Any = ABSENT) -> Any:
        item = next(self.objects.iterate(items) if hasattr(type(items), "__next__") else items, default)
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
