"""Methods of Python's own containers, of text and numbers, and of arrays."""

from collections import deque
from functools import partial
from typing import Any

import numpy as np
import torch

from speedgap.engine import places
from speedgap.engine.capture import pure_calls, text
from speedgap.engine.capture.attributes import Method
from speedgap.engine.capture.objects import Objects
from speedgap.engine.capture.values import ATOMS, DICTS, concrete, holds, is_plain_dict
from speedgap.engine.places import ABSENT
from speedgap.engine.trace import Unsupported

_PURE = frozenset(
    """astype reshape item tolist mean sum std min max argmax argmin squeeze transpose flatten ravel clip
    any all dot round index count numel""".split()  # noqa: SIM905
)
# These only store or fetch, so they may be given anything. The number counts the arguments that are keys.
_STORING = dict.fromkeys(("append", "clear", "copy", "reverse", "popitem"), 0)
_STORING |= dict.fromkeys(("get", "pop", "setdefault", "insert", "add"), 1)


def call(objects: Objects, method: Method, args: Any, kwargs: dict[str, Any]) -> Any:
    receiver, name, real = method.receiver, method.name, concrete(method.receiver)
    if name == "__getitem__":
        return objects.item(receiver, *args)
    if isinstance(real, str):
        return _on_text(objects, method, args, kwargs)
    if isinstance(real, ATOMS) or name in _PURE or (name == "copy" and isinstance(real, np.ndarray)):
        return pure_calls.call(objects.host, getattr(type(real), name), [receiver, *args], kwargs)
    if is_plain_dict(real) and name in ("keys", "values", "items"):
        return [{"keys": key, "values": x}.get(name, (key, x)) for key, x in objects.pairs(receiver)]
    if is_plain_dict(real) and name == "update":
        for key, value in objects.call(dict, args, kwargs).items():
            objects.set_item(receiver, key, value)
        return None
    if name == "extend":
        for item in list(objects.iterate(args[0])):
            call(objects, Method(receiver, "append"), [item], {})
        return None
    return (_on_outside if objects.is_outside(receiver) else _on_own)(objects, method, args, kwargs)


def _on_text(objects: Objects, method: Method, args: Any, kwargs: dict[str, Any]) -> Any:
    string, name = method.receiver, method.name
    if name == "join":
        args = [list(objects.iterate(args[0]))]
    elif name == "format" and holds((args, kwargs), torch.Tensor):
        if not text.names_whole_values(string := objects.host.fix(string)):
            raise text.refuse()
        number = partial(text.for_format, objects.tensors)
        args, kwargs = [*map(number, args)], {key: number(value) for key, value in kwargs.items()}
    return pure_calls.call(objects.host, getattr(str, name), [string, *args], kwargs)


def _on_outside(objects: Objects, method: Method, args: Any, kwargs: dict[str, Any]) -> Any:
    heap, container, name = objects.heap, method.receiver, method.name
    cls = type(concrete(container))
    if name == "append":
        return heap.change_sequence(places.append, container, *args)
    if name == "copy" and cls in (list, deque, *DICTS):
        return objects.host.look_into(cls.copy, container)
    if name in ("get", "setdefault") and heap.is_outside_dict(container):
        if (value := heap.dict_item(container, args[0])) is not ABSENT:
            return value
        if name == "get":
            return args[1] if len(args) > 1 else None
    raise _cannot_follow(method)


def _on_own(objects: Objects, method: Method, args: Any, kwargs: dict[str, Any]) -> Any:
    """On a container that the step has made."""
    host, container, name = objects.host, method.receiver, method.name
    if name not in _STORING and not host.is_constant((container, args, kwargs)):
        raise _cannot_follow(method)
    host.check_private(container)
    keys = _STORING.get(name, 0)
    return getattr(container, name)(*map(host.key, args[:keys]), *args[keys:], **kwargs)


def _cannot_follow(method: Method) -> Unsupported:
    kind = type(concrete(method.receiver)).__name__
    return Unsupported(f"it calls {kind}.{method.name}; do that outside the step")
