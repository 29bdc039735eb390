"""Python's rules for reading and setting attributes, for the interpreter."""

import enum
import functools
import types
from collections import deque, namedtuple
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.distributions.utils import lazy_property

from speedgap.engine import internals
from speedgap.engine.capture.confinement import is_library_code
from speedgap.engine.capture.heap import LIBRARIES, Heap, is_library
from speedgap.engine.capture.host import Host
from speedgap.engine.capture.tensors import Tensors
from speedgap.engine.capture.values import ATOMS, Varying, concrete
from speedgap.engine.places import ABSENT
from speedgap.engine.trace import Unsupported

CONTAINERS = (tuple, list, dict, set, frozenset, deque, slice)
_NAMED_TUPLE_FIELD = type(vars(namedtuple("Named", "field"))["field"])
_BUILT_IN_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType, _NAMED_TUPLE_FIELD)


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
            return self._on_tensor(holder, name)
        if type(holder) is types.ModuleType:
            return self._on_module(holder, name)
        if isinstance(holder, super):
            found = heap.on_class(holder.__self_class__, name, after=holder.__thisclass__)  # type: ignore[attr-defined]
            return self.bound(found, holder.__self__, holder.__self_class__)  # type: ignore[attr-defined]
        if isinstance(holder, type):
            return self._on_class(holder, name)
        cls = heap.class_of(concrete(holder))
        return self._on_instance(holder, cls, name)

    def _on_tensor(self, tensor: torch.Tensor, name: str) -> Any:
        member = self.heap.on_class(type(tensor), name)
        if isinstance(member, types.FunctionType) and not is_library_code(member):
            return types.MethodType(member, tensor)
        return Method(tensor, name) if callable(member) else self.tensors.get(tensor, name)

    def _on_module(self, module: types.ModuleType, name: str) -> Any:
        stock = module.__name__.partition(".")[0] in LIBRARIES
        value = self.heap.read(vars(module), name, fixed=stock)
        if value is not ABSENT or (fallback := self.heap.read(vars(module), "__getattr__")) is ABSENT:
            return value
        return self._ask(module, name) if stock else self.call(fallback, [name], {})

    def _ask(self, holder: Any, name: str) -> Any:
        """Leave the look-up to Python, on every call."""
        return self.host.look_into(getattr, holder, name, self.host.pin(ABSENT))

    def _on_class(self, cls: type, name: str) -> Any:
        heap, metaclass = self.heap, type(cls)
        is_member = isinstance(cls, enum.EnumType) and name in cls.__members__
        if is_member or name in ("__name__", "__qualname__"):
            return self.host.pin(getattr(cls, name))
        if heap.on_class(metaclass, "__getattribute__") is not type.__getattribute__:
            raise Unsupported(f"{metaclass.__name__} defines __getattribute__")
        shared = heap.on_class(metaclass, name)
        if not _overrides_fields(shared) and (member := heap.on_class(cls, name)) is not ABSENT:
            return self.bound(member, None, cls)
        if isinstance(shared, _BUILT_IN_FIELDS):
            return self._ask(cls, name)
        if shared is ABSENT:
            return self.special(cls, "__getattr__", name)
        return self.bound(shared, cls, metaclass)

    def _on_instance(self, holder: Any, cls: type, name: str) -> Any:
        heap = self.heap
        getter = heap.on_class(cls, "__getattribute__")
        if not isinstance(getter, types.WrapperDescriptorType):
            raise Unsupported(f"{cls.__name__} defines __getattribute__")
        if not internals.is_ordinary_access(getter):  # a proxy, a thread's own data, or a module's switches
            return self._ask(holder, name)
        if name == "__class__":
            return cls
        member = heap.on_class(cls, name)
        in_python = isinstance(member, types.FunctionType | property | classmethod | staticmethod)
        builtin = issubclass(cls, (*ATOMS, *CONTAINERS, np.ndarray))
        if builtin and member is not ABSENT and (not in_python or is_library(cls)):
            if callable(member):
                return Method(holder, name)
            if not self.is_outside(holder):
                return getattr(holder, name)
        if isinstance(holder, Varying) and isinstance(member, _BUILT_IN_FIELDS):
            return self._ask(holder, name)
        if _overrides_fields(member) and hasattr(type(member), "__get__"):
            return self.bound(member, holder, cls)
        if (value := self._field(holder, name)) is not ABSENT:
            return value
        # A record's field may hide a method, or keep `__getattr__` from being asked.
        if isinstance(holder, Varying) and not builtin and (in_python or hasattr(cls, "__getattr__")):
            fields = self.host.look_into(vars, holder) if cls.__dictoffset__ else None
            if fields is not None and (value := heap.dict_item(fields, name)) is not ABSENT:
                return value
        fallback = heap.on_class(cls, "__getattr__") if member is ABSENT else ABSENT
        if isinstance(holder, Varying) and not in_python and fallback is ABSENT:
            return self._ask(holder, name)
        if member is not ABSENT or fallback is ABSENT:
            return self.bound(member, holder, cls)
        if fallback is torch.nn.Module.__getattr__ and is_library_code(fallback):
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
        getter = self.heap.on_class(type(member), "__get__")
        if getter is ABSENT:
            return member
        if isinstance(member, lazy_property) and instance is not None:
            if self.is_outside(instance):
                raise Unsupported("it asks a distribution that outlives the step to compute and keep a value")
            return self.tensors.call(member.__get__, [instance], {})
        if hasattr(type(member), "speedgap_original"):
            return self.bound(self.host.pin(member.speedgap_original), instance, cls)
        if isinstance(getter, types.FunctionType):
            return self.call(getter, [member, instance, cls], {})
        if instance is None:
            return member
        if isinstance(member, property):
            return self.call(self.host.pin(member.fget), [instance], {})
        if callable(member):
            bind = functools.partial if isinstance(instance, Varying) else types.MethodType
            return bind(member, instance)
        if isinstance(member, _BUILT_IN_FIELDS):
            if self.is_outside(instance):
                return self.host.look_into(member.__get__, instance)
            return member.__get__(instance)
        raise Unsupported(f"it reads an attribute through a {type(member).__name__}")

    def set_attribute(self, holder: Any, name: str, value: Any) -> None:
        if isinstance(holder, torch.Tensor):
            self.tensors.set(holder, name, value)
            return
        holder, heap = self.heap.settle(holder), self.heap
        setter = heap.on_class(heap.class_of(holder), "__setattr__")
        if setter is torch.nn.Module.__setattr__ and is_library_code(setter) and self.is_outside(holder):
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
        elif not internals.is_ordinary_access(setter):
            raise Unsupported(f"it sets {name} on a {type(holder).__name__}; use a plain object's attribute")
        self.store_field(holder, name, value)

    def store_field(self, holder: Any, name: str, value: Any) -> None:
        holder = self.heap.settle(holder)
        member = self.heap.on_class(type(holder), name)
        setter = self.heap.on_class(type(member), "__set__")
        if isinstance(setter, types.FunctionType):
            self.call(setter, [member, holder, value], {})
        elif isinstance(member, property):
            self.call(self.host.pin(member.fset), [holder, value], {})
        elif isinstance(holder, type) or setter is not ABSENT:
            raise Unsupported(f"it sets {name} on a class or in a slot; use a plain attribute")
        elif self.is_outside(holder):
            self.heap.write(self.heap.fields(holder), name, value)
        else:
            self.host.check_private(holder)
            vars(holder)[name] = value


def _overrides_fields(member: Any) -> bool:
    """Whether it is a data descriptor, which comes before an instance's own `__dict__`."""
    return hasattr(type(member), "__set__") or hasattr(type(member), "__delete__")
