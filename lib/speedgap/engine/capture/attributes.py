"""Python's rules for reading and setting attributes, for the interpreter."""

import enum
import functools
import types
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from speedgap.engine import internals
from speedgap.engine.capture.heap import LIBRARIES, Heap, is_library
from speedgap.engine.capture.host import ATOMS, Host, Varying, concrete
from speedgap.engine.capture.tensors import Tensors
from speedgap.engine.places import ABSENT
from speedgap.engine.trace import Unsupported

CONTAINERS = (tuple, list, dict, set, frozenset, deque, slice)


@dataclass
class Method:
    """A method of a builtin value or a tensor, which is resolved when it is called."""

    receiver: Any
    name: str


class Attributes:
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
        """An attribute, or ABSENT."""
        heap = self.heap
        if isinstance(holder, torch.Tensor):
            is_method = callable(getattr(torch.Tensor, name, None))
            return Method(holder, name) if is_method else self.tensors.get(holder, name)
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
        cls = heap.class_of(concrete(holder))
        return cls if name == "__class__" else self._on_instance(holder, cls, name)

    def _on_instance(self, holder: Any, cls: type, name: str) -> Any:
        heap, host = self.heap, self.host
        if isinstance(heap.on_class(cls, "__getattribute__"), types.FunctionType):
            raise Unsupported(f"{cls.__name__} defines __getattribute__")
        member = heap.on_class(cls, name)
        in_python = isinstance(member, types.FunctionType | property | classmethod | staticmethod)
        builtin = issubclass(cls, (*ATOMS, *CONTAINERS, np.ndarray))
        if builtin and member is not ABSENT and (not in_python or is_library(cls)):
            if callable(member):
                return Method(holder, name)
            if not self.is_outside(holder):
                return getattr(holder, name)
        if isinstance(member, property):
            return self.bound(member, holder, cls)
        if (value := self._field(holder, name)) is not ABSENT:
            return value
        fallback = heap.on_class(cls, "__getattr__") if member is ABSENT else ABSENT
        if isinstance(holder, Varying) and not in_python and fallback is ABSENT:
            return host.compute(getattr, holder, name, host.pin(ABSENT))
        if member is not ABSENT or fallback is ABSENT:
            return self.bound(member, holder, cls)
        if fallback is torch.nn.Module.__getattr__:
            found = (heap.read(self._field(holder, kind), name) for kind in internals.MODULE_MEMBERS)
            return next((value for value in found if value is not ABSENT), ABSENT)
        if fallback is dict.__getitem__ or fallback is dict.get:
            return self.call(Method(holder, "__getitem__"), [name], {})
        return self.call(fallback, [self.heap.settle(holder), name], {})

    def _field(self, instance: Any, name: str) -> Any:
        if isinstance(instance, Varying) or not type(instance).__dictoffset__:
            return ABSENT
        if not self.is_outside(instance):
            return vars(instance).get(name, ABSENT)
        # A stock layer's sizes and rates could only ever be used as constants.
        fixed = isinstance(instance, torch.nn.Module) and is_library(type(instance))
        return self.heap.read(self.heap.fields(instance), name, fixed=fixed)

    def bound(self, member: Any, instance: Any, cls: type) -> Any:
        if isinstance(member, staticmethod):
            return self.host.pin(member.__func__)
        if isinstance(member, classmethod):
            return functools.partial(self.host.pin(member.__func__), cls)
        if instance is None or not hasattr(type(member), "__get__"):
            return member
        if type(member) is property:
            return self.call(member.fget, [instance], {})
        if type(member).__module__.startswith("torch.distributions") and not self.is_outside(instance):
            return self.tensors.call(member.__get__, [instance], {})  # a lazy property
        if callable(member):
            return (functools.partial if isinstance(instance, Varying) else types.MethodType)(
                member, instance
            )
        if isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType):
            return (
                self.host.compute(member.__get__, instance)
                if self.is_outside(instance)
                else member.__get__(instance)
            )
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
