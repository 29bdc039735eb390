"""Reads and writes of the objects that existed before the call: each is assumed, or repeated, on a replay."""

import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from speedgap.engine import internals, places
from speedgap.engine.capture.host import Host
from speedgap.engine.capture.values import Varying, concrete, is_plain_dict
from speedgap.engine.places import ABSENT
from speedgap.engine.trace import Unsupported

# Their own numbers and tuples are taken to be constants.
LIBRARIES = ("torch", "numpy", "math")
_IMMUTABLE_TYPE = 1 << 8
_DATA = (int, float, str, np.generic, np.ndarray, torch.Tensor, tuple, list, deque)


def is_library(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in LIBRARIES


class Heap:
    def __init__(self, host: Host) -> None:
        self.host, self.assumptions = host, host.trace.assumptions
        self.current: dict[tuple[int, Any], Any] = {}  # slots that this call has already read or written

    def watch_word(self, address: int, holder: object) -> None:
        self.assumptions.words.setdefault(address, internals.word(address))
        self.assumptions.keep_alive.append(holder)

    def watch_field(self, holder: object, value: object) -> Any:
        self.watch_word(internals.field_address(holder, value), (holder, value))
        return self.host.pin(value)

    def read(self, namespace: dict[Any, Any], key: Any, *, fixed: bool = False) -> Any:
        """A slot's value, or ABSENT. Data is fetched again on each call, unless it is `fixed`."""
        if (id(namespace), key) not in self.current:
            value = dict.get(namespace, key, ABSENT)
            modules = isinstance(value, list | tuple) and value and all(map(_is_model_part, value))
            varies = isinstance(value, _DATA) and not (
                isinstance(value, bool) or _is_model_part(value) or modules
            )
            if varies and not fixed:
                host = self.host
                # Subscripting would make a defaultdict invent a key that has gone.
                fetch = "{}[{}]" if type(namespace) is dict else "dict.get({}, {})"
                value = host.adopt(fetch.format(host.constant(namespace), host.constant(key)), value)
            else:
                self.assumptions.slots.setdefault(id(namespace), (namespace, {}))[1][key] = value
                value = self.host.hold(value) if modules and type(value) is list else self.host.pin(value)
            self.current[id(namespace), key] = value
        return self.current[id(namespace), key]

    def write(self, namespace: dict[Any, Any], key: Any, value: Any) -> None:
        host = self.host
        (real_key, key_name), (real, name) = host.operand(key), host.publish(value)
        host.check_unshared(namespace)
        host.will_change((id(namespace), real_key), places.slot(namespace, real_key))
        host.line(f"{host.constant(places.store)}(undo, {host.constant(namespace)}, {key_name}, {name})")
        namespace[real_key] = real
        if isinstance(real_key, str) and not isinstance(key, Varying):
            self.current[id(namespace), key] = value

    def forget(self, namespace: dict[Any, Any]) -> None:
        """Host code has changed this dict, so its data must be fetched again."""
        self.current = {slot: value for slot, value in self.current.items() if slot[0] != id(namespace)}

    def require_empty(self, namespace: dict[Any, Any], what: str) -> None:
        if namespace:
            raise Unsupported(f"{what}; remove it for the fast path")
        self.assumptions.empty[id(namespace)] = namespace

    def keys(self, namespace: dict[Any, Any]) -> list[Any]:
        if not namespace:
            self.require_empty(namespace, "")
        else:
            keys = tuple(namespace)
            self.host.pin(keys)
            self.host.require(f"tuple({self.host.constant(namespace)}) == {self.host.constant(keys)}")
        return list(namespace)

    def items_of(self, items: list[Any]) -> list[Any]:
        """A list whose members are assumed to stay the same."""
        if id(items) in self.host.trace.places:
            return self.host.fix(Varying(items, self.host.constant(items)), deep=False)
        start = internals.word(id(items), internals.LIST_ITEMS)
        for index in (internals.LENGTH, internals.LIST_ITEMS):
            self.watch_word(id(items) + internals.WORD * index, items)
        for index, item in enumerate(items):
            self.watch_word(start + internals.WORD * index, item)
        return [self.host.pin(item) for item in items]

    def fields(self, instance: Any) -> dict[str, Any]:
        """An instance's `__dict__`, assumed to remain its own."""
        namespace = vars(instance)
        if address := internals.dict_pointer_address(instance):
            self.watch_word(address, (instance, namespace))
        return self.host.pin(namespace)

    def class_of(self, instance: Any) -> type:
        if id(instance) in self.host.outside and not type(instance).__flags__ & _IMMUTABLE_TYPE:
            self.watch_word(id(instance) + internals.WORD * internals.PYTHON_TYPE, (instance, type(instance)))
        return type(instance)

    def on_class(self, cls: type, name: str, after: type | None = None) -> Any:
        bases = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
        for base in bases:
            if base.__flags__ & _IMMUTABLE_TYPE:
                value = vars(base).get(name, ABSENT)
            else:
                value = self.read(internals.class_namespace(base), name, fixed=is_library(base))
            if value is not ABSENT:
                return value
        return ABSENT

    def cell(self, cell: types.CellType) -> Any:
        if (id(cell), "") not in self.current:
            value = cell.cell_contents
            if isinstance(value, _DATA) and not _is_model_part(value):
                value = self.host.adopt(f"{self.host.constant(cell)}.cell_contents", value)
            else:
                self.watch_field(cell, value)
            self.current[id(cell), ""] = value
        return self.current[id(cell), ""]

    def write_cell(self, cell: types.CellType, value: Any) -> None:
        host, (real, name) = self.host, self.host.publish(value)
        host.will_change(id(cell), place := places.attribute(cell, "cell_contents"))
        host.line(f"undo.append(({host.constant(place.put)}, {host.constant(cell)}.cell_contents))")
        host.line(f"{host.constant(cell)}.cell_contents = {name}")
        cell.cell_contents, self.current[id(cell), ""] = real, value

    def change_sequence(self, helper: Any, items: Any, *arguments: Any) -> None:
        """Apply `places.append` or `places.replace_item` to a list or a deque."""
        host, (real, name) = self.host, self.host.reference(items)
        if type(real) not in (list, deque):
            raise Unsupported(f"it writes into a {type(real).__name__}; do that outside the step")
        values, names = zip(*map(host.publish, arguments), strict=True)
        host.check_unshared(real)
        host.will_change(id(real), places.sequence(real))
        host.line(f"{host.constant(helper)}(undo, {name}, {', '.join(names)})")
        helper([], real, *values)

    def settle(self, value: Any) -> Any:
        """The object itself, assumed to be the same one on every call, so that it can be changed."""
        if isinstance(value, Varying):
            if value.name != (constant := self.host.constant(value.value)):
                self.host.require(f"{value.name} is {constant}")
            if isinstance(value.value, tuple):
                return self.host.fix(value, deep=False)
            return self.host.hold(value.value)
        return value

    def dict_item(self, mapping: Any, key: Any) -> Any:
        """An item of an outside dict, or ABSENT."""
        host = self.host
        if isinstance(mapping, Varying) or not isinstance(concrete(key), str | torch.Tensor):
            if id(key) in host.outside and type(key).__hash__ is object.__hash__:
                return host.look_into(_item_by_identity, (mapping, key))
            return host.look_into(dict.get, mapping, key, host.pin(ABSENT))
        key = host.fix(key)
        if isinstance(key, torch.Tensor) and not host.tensors.inputs[id(key)].fixed:
            host.require(f"{host.tensors.name_of(key)} is {host.constant(key)}")
        return self.read(mapping, key)

    def dict_pairs(self, mapping: Any) -> list[tuple[Any, Any]]:
        host = self.host
        keys = (
            host.fix(host.look_into(tuple, mapping)) if isinstance(mapping, Varying) else self.keys(mapping)
        )
        return [(key, self.dict_item(mapping, key)) for key in keys]

    def is_outside_dict(self, value: Any) -> bool:
        return is_plain_dict(concrete(value)) and (
            isinstance(value, Varying) or id(value) in self.host.outside
        )

    def modules_under(self, module: torch.nn.Module) -> Iterator[torch.nn.Module]:
        """A module and its descendants, with their parameters and buffers, all assumed to stay in place."""
        yield module
        self.class_of(module)
        for kind in internals.MODULE_MEMBERS:
            members = self.read(self.fields(module), kind)
            for key in self.keys(members):
                if isinstance(child := self.read(members, key), torch.nn.Module):
                    yield from self.modules_under(child)

    def require_no_hooks(self, module: torch.nn.Module) -> None:
        hooks = [self.read(*slot) for slot in internals.global_hook_slots()["module"]]
        if id(module) in self.host.outside:
            hooks += [self.read(self.fields(module), name) for name in internals.MODULE_HOOKS]
        for registered in hooks:
            self.require_empty(registered, f"a hook is registered on {type(module).__name__}")


def _item_by_identity(pair: tuple[dict[Any, Any], Any]) -> Any:
    return dict.get(*pair, ABSENT)


def _is_model_part(value: Any) -> bool:
    return issubclass(type(value), torch.nn.Module | torch.nn.Parameter | torch.optim.Optimizer)
