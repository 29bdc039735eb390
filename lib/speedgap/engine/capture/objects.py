"""Python's object model, for the interpreter: items, operators and iteration."""

import ast
import contextlib
import enum
import operator
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from speedgap.engine import places
from speedgap.engine.capture import text
from speedgap.engine.capture.attributes import CONTAINERS, Attributes, Method
from speedgap.engine.capture.values import ATOMS, DICTS, Varying, concrete, holds, is_record
from speedgap.engine.places import ABSENT
from speedgap.engine.trace import Unsupported

_OPERATORS: dict[type, tuple[str, str]] = {
    **{ast.Add: ("add", "+"), ast.Sub: ("sub", "-"), ast.Mult: ("mul", "*"), ast.Div: ("truediv", "/")},
    **{ast.FloorDiv: ("floordiv", "//"), ast.Mod: ("mod", "%"), ast.Pow: ("pow", "**")},
    **{ast.MatMult: ("matmul", "@"), ast.LShift: ("lshift", "<<"), ast.RShift: ("rshift", ">>")},
    **{ast.BitAnd: ("and", "&"), ast.BitOr: ("or", "|"), ast.BitXor: ("xor", "^")},
    **{ast.Eq: ("eq", "=="), ast.NotEq: ("ne", "!="), ast.Lt: ("lt", "<"), ast.LtE: ("le", "<=")},
    **{ast.Gt: ("gt", ">"), ast.GtE: ("ge", ">=")},
    **{ast.USub: ("neg", "-"), ast.UAdd: ("pos", "+"), ast.Invert: ("invert", "~")},
}
_OPERANDS = (*ATOMS, *CONTAINERS, np.ndarray, type, enum.Enum, types.UnionType)
_IN_PLACE_METHODS: dict[tuple[type, type], str] = {(ast.Add, list): "extend", (ast.BitOr, dict): "update"}
_IDENTITY_TESTS = (object.__eq__, type(None).__eq__)
_CONTEXTS = (torch.no_grad, torch.enable_grad, torch.inference_mode, torch.set_grad_enabled)


class Objects(Attributes):
    def item(self, holder: Any, key: Any) -> Any:
        host = self.host
        if isinstance(holder, torch.Tensor):
            return self.tensors.index(holder, key)
        if self.heap.is_outside_dict(holder):
            if (value := self.heap.dict_item(holder, key)) is ABSENT:
                raise Unsupported("it reads a key that the dict does not have yet")
            return value
        if isinstance(holder, Varying):
            _require_builtin(holder.value, "__getitem__")
            return host.item(holder, key)
        if (value := self.special(holder, "__getitem__", key)) is not ABSENT:
            return value
        if self.is_outside(holder):
            holder = list(self.iterate(holder))
        return holder[host.key(key)]

    def set_item(self, holder: Any, key: Any, value: Any) -> None:
        if isinstance(holder, torch.Tensor):
            self.tensors.set_index(holder, key, value)
        elif self.heap.is_outside_dict(holder):
            key = self.host.fix(key) if isinstance(concrete(key), str) else key
            self.heap.write(self.heap.settle(holder), key, value)
        elif (
            self.is_outside(holder) and type(concrete(holder)) in (list, deque) and type(concrete(key)) is int
        ):
            self.heap.change_sequence(places.replace_item, holder, key, value)
        elif not self.is_outside(holder) and type(holder) in (list, *DICTS):
            self.host.check_private(holder)
            holder[self.host.key(key)] = list(self.iterate(value)) if isinstance(key, slice) else value
        elif isinstance(holder, Varying) or self.special(holder, "__setitem__", key, value) is ABSENT:
            raise Unsupported(f"it writes into a {type(concrete(holder)).__name__}; do that outside the step")

    def pairs(self, mapping: Any) -> list[tuple[Any, Any]]:
        if self.heap.is_outside_dict(mapping):
            return self.heap.dict_pairs(mapping)
        if type(mapping) not in DICTS:
            raise Unsupported(f"it unpacks a {type(concrete(mapping)).__name__}; use a dict")
        return list(mapping.items())

    def iterate(self, value: Any) -> Iterator[Any]:
        host = self.host
        if self.heap.is_outside_dict(value):
            return (key for key, _ in self.pairs(value))
        if isinstance(value, Varying):
            _require_builtin(value.value, "__iter__")
            return self._unrolled(value)
        if isinstance(value, torch.Tensor):
            return iter(value.unbind(0))
        if (items := self.special(value, "__iter__")) is not ABSENT and items is not value:
            return self.iterate(items)
        if type(value) is list and self.is_outside(value):
            return iter(self.heap.items_of(value))
        if type(value) in (set, frozenset) and self.is_outside(value):
            return self.iterate(host.look_into(tuple, value))
        if self.is_outside(value) or items is value or not hasattr(type(value), "__iter__"):
            raise Unsupported(f"it iterates over a {type(value).__name__}; take the items outside the step")
        return iter(value)

    def _unrolled(self, items: Varying) -> Iterator[Any]:
        length = self.host.length(items)
        for index in range(length):
            yield self.host.item(items, index)
            if len(items.value) != length:
                raise Unsupported("a list grows while it is looped over")

    def truth(self, value: Any) -> bool:
        if isinstance(value, Varying):
            if is_record(value.value):
                return self.truth(self.heap.settle(value))
            return self.host.truth(value)
        if isinstance(value, (*ATOMS, torch.Tensor)):
            return bool(value)
        for name in ("__bool__", "__len__"):
            if (result := self.special(value, name)) is not ABSENT:
                return self.truth(result)
        may_be_false = hasattr(type(value), "__len__") or hasattr(type(value), "__bool__")
        if may_be_false and self.is_outside(value):
            return self.truth(self.host.look_into(bool, value))
        return bool(value)

    def unary(self, op: type, value: Any) -> Any:
        if op is ast.Not:
            return not self.truth(value)
        name, symbol = _OPERATORS[op]
        if isinstance(value, Varying):
            return self.host.compute(getattr(operator, name), value, template=f"{symbol}{{}}")
        result = ABSENT if isinstance(value, (*ATOMS, torch.Tensor)) else self.special(value, f"__{name}__")
        if result is ABSENT and self.is_outside(value):
            return self.host.compute(getattr(operator, name), value)
        return getattr(operator, name)(value) if result is ABSENT else result

    def binary(self, op: type, a: Any, b: Any, *, in_place: bool = False) -> Any:
        host = self.host
        if op in (ast.Is, ast.IsNot):
            return self._identical(a, b) == (op is ast.Is)
        if op in (ast.In, ast.NotIn):
            return self._contains(b, a) == (op is ast.In)
        name, symbol = _OPERATORS[op]
        mutable = in_place and not isinstance(concrete(a), (*ATOMS, tuple))
        function = getattr(operator, f"__{'i' * mutable}{name}__")
        if op is ast.Mod and isinstance(concrete(a), str) and holds(b, torch.Tensor):
            a = host.fix(a)
            b = text.for_percent(self.tensors, a, b if isinstance(b, tuple) else (b,))
            if holds(b, torch.Tensor):
                raise text.refuse()
        if not isinstance(a, Varying | torch.Tensor):
            for method in dict.fromkeys([f"__{'i' * mutable}{name}__", f"__{name}__"]):
                if (result := self.special(a, method, b)) is not ABSENT and result is not NotImplemented:
                    return result
        values = [concrete(a), concrete(b)]
        kinds = " and a ".join(type(value).__name__ for value in values)
        if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
            if not all(isinstance(x, (*ATOMS, torch.Tensor, np.ndarray)) for x in values) or isinstance(
                a, bytes
            ):
                raise Unsupported(f"it applies {symbol} to a {kinds}")
            if mutable and not isinstance(a, torch.Tensor):
                raise Unsupported(f"a tensor is combined into a {type(concrete(a)).__name__} in place")
            return self.tensors.call(function, [a, b], {}, name=name)
        if mutable and (method := _IN_PLACE_METHODS.get((op, type(values[0])), "")):
            self.call(Method(a, method), [b], {})
            return a
        if op in (ast.Eq, ast.NotEq) and all(type(x).__eq__ in _IDENTITY_TESTS for x in (a, b)):
            return function(a, b)
        if not all(isinstance(value, _OPERANDS) for value in values):
            raise Unsupported(f"it applies {symbol} to a {kinds}")
        if mutable:
            host.check_private(a)
            if not host.is_constant((a, b)):
                raise Unsupported(f"it applies {symbol}= to a {kinds}; assign a new one instead")
        return self._combine(op, function, a, b)

    def _combine(self, op: type, function: Any, a: Any, b: Any) -> Any:
        """An operator on numbers, text, arrays and containers."""
        host, values = self.host, [concrete(a), concrete(b)]
        arrays = any(isinstance(value, np.ndarray | np.generic) for value in values)
        if op in (ast.Add, ast.Mult) and not arrays and any(isinstance(x, list | tuple) for x in values):
            a, b = (
                list(self.iterate(x)) if id(x) in host.outside else host.fix(x, deep=False) for x in (a, b)
            )
            return function(a, b)
        if op is ast.BitOr and all(type(value) is dict for value in values):
            return dict(self.pairs(a)) | dict(self.pairs(b))
        if host.is_constant((a, b)) and not (arrays and any(isinstance(x, list | tuple) for x in values)):
            return function(a, b)
        return host.compute(function, a, b, template=f"{{}} {_OPERATORS[op][1]} {{}}")

    def _identical(self, a: Any, b: Any) -> bool:
        if type(concrete(a)) is not type(concrete(b)):
            return False
        if isinstance(a, torch.Tensor):
            inputs = self.host.tensors.inputs
            if a is not b and id(a) in inputs and id(b) in inputs:
                self.host.require(f"{inputs[id(a)].name} is not {inputs[id(b)].name}")
        elif isinstance(a, Varying) or isinstance(b, Varying):
            return self.truth(self.host.look_into(_are_one, (a, b)))
        return a is b

    def _contains(self, container: Any, value: Any) -> bool:
        if self.heap.is_outside_dict(container):
            return self.heap.dict_item(container, value) is not ABSENT
        if (
            not isinstance(container, Varying)
            and (found := self.special(container, "__contains__", value)) is not ABSENT
        ):
            return self.truth(found)
        if self.is_outside(container) or holds((container, value), Varying):
            _require_builtin(concrete(container), "__contains__")
            # A set compares only what has the same hash.
            call = self.host.look_into if isinstance(container, set | frozenset) else self.host.compute
            return self.truth(call(operator.contains, container, value))
        return (self.host.key(value) if isinstance(container, dict | set) else value) in container

    def enter(self, manager: Any, exits: contextlib.ExitStack) -> Any:
        if type(manager) in (*_CONTEXTS, contextlib.nullcontext):
            return exits.enter_context(manager)
        manager = self.heap.settle(manager)
        if (entered := self.special(manager, "__enter__")) is ABSENT:
            raise Unsupported(f"it enters a {type(manager).__name__} context; put that around the call")

        def leave(error: Any, *_: Any) -> None:
            if not error and self.special(manager, "__exit__", None, None, None) is ABSENT:
                raise Unsupported(f"it leaves a {type(manager).__name__} context; put that around the call")

        exits.push(leave)
        return entered


def _are_one(pair: tuple[Any, Any]) -> bool:
    return pair[0] is pair[1]


def _require_builtin(value: Any, method: str) -> None:
    if isinstance(getattr(type(value), method, None), types.FunctionType) or not hasattr(type(value), method):
        raise Unsupported(f"a {type(value).__name__} is used as a container; pass a tuple, a list or a dict")
