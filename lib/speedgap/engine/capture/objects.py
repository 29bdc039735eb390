"""Python's object model, for the interpreter: attributes, items, operators and iteration."""

import ast
import contextlib
import enum
import functools
import operator
import types
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from speedgap.engine import internals, places
from speedgap.engine.capture.heap import LIBRARIES, Heap, is_library
from speedgap.engine.capture.host import ATOMS, DICTS, Host, Varying, concrete, holds, is_record
from speedgap.engine.capture.tensors import Tensors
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
_CONTAINERS = (tuple, list, dict, set, frozenset, deque, slice)
_CONTEXTS = (torch.no_grad, torch.enable_grad, torch.inference_mode, torch.set_grad_enabled)


@dataclass
class Method:
    """A method of a builtin value or a tensor, which is resolved when it is called."""

    receiver: Any
    name: str


class Objects:
    def __init__(self) -> None:
        self.host = Host()
        self.heap = Heap(self.host)
        self.tensors = Tensors(self.heap)

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def is_outside(self, value: Any) -> bool:
        return isinstance(value, Varying) or id(value) in self.host.outside

    def special(self, instance: Any, name: str, *args: Any) -> Any:
        """Call a special method that is written in Python; ABSENT if there is none."""
        method = self.heap.on_class(self.heap.class_of(instance), name)
        return self.call(method, [instance, *args], {}) if isinstance(method, types.FunctionType) else ABSENT

    def attribute(self, holder: Any, name: str) -> Any:
        if (value := self.lookup(holder, name)) is ABSENT:
            raise AttributeError(name)
        return value

    def lookup(self, holder: Any, name: str) -> Any:
        heap, real = self.heap, concrete(holder)
        if isinstance(holder, torch.Tensor):
            return (
                Method(holder, name)
                if callable(getattr(torch.Tensor, name, 0))
                else self.tensors.get(holder, name)
            )
        if isinstance(holder, types.ModuleType):
            stock = holder.__name__.partition(".")[0] in LIBRARIES
            value = heap.read(vars(holder), name, fixed=stock)
            return self.host.pin(getattr(holder, name, ABSENT)) if value is ABSENT and stock else value
        if isinstance(holder, super):
            found = heap.on_class(holder.__self_class__, name, after=holder.__thisclass__)  # type: ignore[attr-defined]
            return self.bound(found, holder.__self__, holder.__self_class__)  # type: ignore[attr-defined]
        if isinstance(holder, type):
            if name in ("__name__", "__qualname__") or isinstance(holder, enum.EnumType):
                return self.host.pin(getattr(holder, name, ABSENT))
            return self.bound(heap.on_class(holder, name), None, holder)
        if name == "__class__":
            return heap.class_of(real)
        cls = heap.class_of(real)
        member = heap.on_class(cls, name)
        in_python = isinstance(member, types.FunctionType | property | classmethod | staticmethod)
        if isinstance(real, (*ATOMS, *_CONTAINERS, np.ndarray)) and (not in_python or is_library(cls)):
            if callable(member):
                return Method(holder, name)
            if member is ABSENT or not isinstance(holder, Varying):
                return getattr(real, name, ABSENT)
        if isinstance(holder, Varying) and not in_python:
            return self.host.compute(getattr, holder, name, self.host.pin(ABSENT))
        if isinstance(heap.on_class(cls, "__getattribute__"), types.FunctionType):
            raise Unsupported(f"{cls.__name__} defines __getattribute__")
        if isinstance(member, property):
            return (
                self.call(member.fget, [holder], {})
                if type(member) is property
                else self._lazy(member, holder, name)
            )
        if (value := self._field(holder, name)) is not ABSENT:
            return value
        if member is not ABSENT:
            return self.bound(member, holder, cls)
        if heap.on_class(cls, "__getattr__") is not torch.nn.Module.__getattr__:
            return self.special(holder, "__getattr__", name)
        found = (heap.read(self._field(holder, kind), name) for kind in internals.MODULE_MEMBERS)
        return next((value for value in found if value is not ABSENT), ABSENT)

    def _lazy(self, member: Any, holder: Any, name: str) -> Any:
        if not is_library(type(member)) or self.is_outside(holder):
            raise Unsupported(f"{name} is a {type(member).__name__}")
        return self.tensors.call(getattr, [holder, name], {})

    def _field(self, instance: Any, name: str) -> Any:
        if (
            isinstance(instance, Varying)
            or not hasattr(type(instance), "__dictoffset__")
            or not type(instance).__dictoffset__
        ):
            return ABSENT
        if not self.is_outside(instance):
            return vars(instance).get(name, ABSENT)
        return self.heap.read(
            self.heap.fields(instance),
            name,
            fixed=is_library(type(instance)) and name != "_last_lr" and isinstance(instance, torch.nn.Module),
        )

    def bound(self, member: Any, instance: Any, cls: type) -> Any:
        if isinstance(member, staticmethod):
            return self.host.pin(member.__func__)
        if isinstance(member, classmethod):
            return functools.partial(self.host.pin(member.__func__), cls)
        if instance is None or not hasattr(type(member), "__get__"):
            return member
        if isinstance(member, property):
            return self.call(member.fget, [instance], {})
        if callable(member):
            return (
                functools.partial(member, instance)
                if isinstance(instance, Varying)
                else types.MethodType(member, instance)
            )
        if isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType):
            return (
                self.host.compute(member.__get__, instance)
                if self.is_outside(instance)
                else member.__get__(instance)
            )
        if type(member).__module__.startswith("torch.distributions") and not self.is_outside(instance):
            return self.tensors.call(member.__get__, [instance], {})
        raise Unsupported(f"it reads an attribute through a {type(member).__name__}")

    def set_attribute(self, holder: Any, name: str, value: Any) -> None:
        if isinstance(holder, torch.Tensor):
            self.tensors.set(holder, name, value)
            return
        holder, heap = self.heap.settle(holder), self.heap
        setter = heap.on_class(heap.class_of(holder), "__setattr__")
        if setter is torch.nn.Module.__setattr__ and self.is_outside(holder):
            parameters, buffers, modules = (self._field(holder, kind) for kind in internals.MODULE_MEMBERS)
            replaces = any(heap.read(members, name) is not ABSENT for members in (parameters, modules))
            if replaces or isinstance(value, torch.nn.Module | torch.nn.Parameter | torch.nn.Buffer):
                raise Unsupported(f"it replaces the parameter or module {name}; do that outside the step")
            if heap.read(buffers, name) is not ABSENT and isinstance(value, torch.Tensor):
                heap.write(buffers, name, value)
                return
        elif isinstance(setter, types.FunctionType):
            self.call(setter, [holder, name, value], {})
            return
        self.store_field(holder, name, value)

    def store_field(self, holder: Any, name: str, value: Any) -> None:
        member = self.heap.on_class(type(holder), name)
        if isinstance(member, property):
            self.call(member.fset, [holder, value], {})
        elif isinstance(holder, type) or hasattr(type(member), "__set__"):
            raise Unsupported(f"it sets {name} on a class or through a descriptor; use a plain attribute")
        elif self.is_outside(holder):
            self.heap.write(self.heap.fields(holder), name, value)
        else:
            self.host.check_private(holder)
            vars(holder)[name] = value

    def item(self, holder: Any, key: Any) -> Any:
        host = self.host
        if isinstance(holder, torch.Tensor):
            return self.tensors.index(holder, key)
        if self.heap.is_outside_dict(holder):
            if (value := self.heap.dict_item(holder, key)) is ABSENT:
                raise Unsupported("it reads a key that the dict does not have yet")
            return value
        if (
            value := self.special(concrete(holder), "__getitem__", key)
            if not isinstance(holder, Varying)
            else ABSENT
        ) is not ABSENT:
            return value
        if isinstance(holder, Varying):
            _require_builtin(holder.value, "__getitem__")
            return host.item(holder, key)
        if self.is_outside(holder):
            holder = list(self.iterate(holder))
        return holder[host.fix(key)]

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
            holder[self.host.fix(key)] = list(self.iterate(value)) if isinstance(key, slice) else value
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
            return self.iterate(host.compute(tuple, value))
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
        return (
            self.truth(self.host.compute(bool, value))
            if self.is_outside(value) and hasattr(value, "__len__")
            else bool(value)
        )

    def unary(self, op: type, value: Any) -> Any:
        if op is ast.Not:
            return not self.truth(value)
        name, symbol = _OPERATORS[op]
        if isinstance(value, Varying):
            return self.host.compute(getattr(operator, name), value, template=f"{symbol}{{}}")
        result = ABSENT if isinstance(value, (*ATOMS, torch.Tensor)) else self.special(value, f"__{name}__")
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
        if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
            if mutable and not isinstance(a, torch.Tensor):
                raise Unsupported(f"a tensor is combined into a {type(concrete(a)).__name__} in place")
            return self.tensors.call(function, [a, b], {}, name=name)
        if mutable and type(concrete(a)) is list and op is ast.Add:
            self.call(Method(a, "extend"), [b], {})
            return a
        if (
            not isinstance(a, Varying)
            and (result := self.special(a, function.__name__.join(["__"] * 2), b)) is not ABSENT
        ):
            return result
        if not all(
            isinstance(concrete(x), (*ATOMS, *_CONTAINERS, np.ndarray, type, enum.Enum, types.UnionType))
            for x in (a, b)
        ):
            if op in (ast.Eq, ast.NotEq) and all(
                type(x).__eq__ in (object.__eq__, type(None).__eq__) for x in (a, b)
            ):
                return function(a, b)
            raise Unsupported(
                f"it applies {symbol} to a {type(concrete(a)).__name__} and a {type(concrete(b)).__name__}"
            )
        if mutable and self.is_outside(a):
            raise Unsupported(f"it changes a {type(concrete(a)).__name__} in place; assign a new one instead")
        host.check_private(a) if mutable else None
        if (
            op in (ast.Add, ast.Mult)
            and any(isinstance(concrete(x), list | tuple) for x in (a, b))
            and not any(isinstance(concrete(x), np.ndarray) for x in (a, b))
        ):
            return function(
                *(list(self.iterate(x)) if id(x) in host.outside else host.fix(x, deep=False) for x in (a, b))
            )
        changing = any(self.is_outside(x) and isinstance(x, _CONTAINERS) for x in (a, b))
        if changing or holds((a, b), Varying):
            return host.compute(function, a, b, template=f"{{}} {symbol} {{}}")
        return function(a, b)

    def _identical(self, a: Any, b: Any) -> bool:
        if type(concrete(a)) is not type(concrete(b)):
            return False
        if isinstance(a, torch.Tensor):
            inputs = self.host.tensors.inputs
            if a is not b and id(a) in inputs and id(b) in inputs:
                self.host.require(f"{inputs[id(a)].name} is not {inputs[id(b)].name}")
        elif isinstance(a, Varying) or isinstance(b, Varying):
            return self.truth(self.host.compute(operator.is_, a, b))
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
            return self.truth(self.host.compute(operator.contains, container, value))
        return value in container

    def enter(self, manager: Any, exits: contextlib.ExitStack) -> Any:
        if type(manager) not in (*_CONTEXTS, contextlib.nullcontext):
            raise Unsupported(
                f"it enters a {type(concrete(manager)).__name__} context; put that around the call"
            )
        return exits.enter_context(manager)


def _require_builtin(value: Any, method: str) -> None:
    if isinstance(getattr(type(value), method, None), types.FunctionType) or not hasattr(type(value), method):
        raise Unsupported(f"a {type(value).__name__} is used as a container; pass a tuple, a list or a dict")
