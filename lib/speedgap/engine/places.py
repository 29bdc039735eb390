"""The things that a step changes, each of which can be saved and put back."""

import copy
import random
from collections import deque
from collections.abc import Callable, Iterable, MutableSequence
from typing import Any, NamedTuple

import numpy as np
import torch

from speedgap.engine import internals

ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "nothing"})()


class Place(NamedTuple):
    label: str
    get: Callable[[], Any]
    put: Callable[[Any], object]
    tensor: torch.Tensor | None = None


def put_slot(namespace: dict[Any, Any], key: Any, value: Any) -> None:
    if value is ABSENT:
        namespace.pop(key, None)
    else:
        namespace[key] = value


def replace_all(namespace: dict[Any, Any], values: dict[Any, Any]) -> None:
    """It is never left empty, as it would be if a signal came between clearing and filling."""
    namespace.update(values)
    for key in namespace.keys() - values.keys():
        del namespace[key]


def slot(namespace: dict[Any, Any], key: Any) -> Place:
    return Place(repr(key), lambda: namespace.get(key, ABSENT), lambda value: put_slot(namespace, key, value))


def sequence(items: MutableSequence[Any]) -> Place:
    def put(saved: list[Any]) -> None:
        if isinstance(items, list):
            items[:] = saved  # at once, so that another thread never finds it empty
        else:
            items.clear()
            items.extend(saved)

    return Place(f"a {type(items).__name__}", lambda: list(items), put)


def contents(tensor: torch.Tensor) -> Place:
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()

    def put(saved: tuple[torch.Tensor, int]) -> None:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if tensor.shape != geometry[0]:  # an `out=` argument was resized
                tensor.as_strided_(*geometry)
            tensor.copy_(saved[0])
        internals.set_version(tensor, saved[1])

    label = f"a tensor of shape {tuple(tensor.shape)}"
    return Place(label, lambda: (tensor.detach().clone(), internals.version(tensor)), put, tensor)


def fields(instance: Any) -> Place:
    namespace = vars(instance)
    return Place(f"a {type(instance).__name__}", namespace.copy, lambda saved: replace_all(namespace, saved))


def attribute(holder: Any, name: str) -> Place:
    return Place(f".{name}", lambda: getattr(holder, name), lambda value: setattr(holder, name, value))


def stream(generator: Any) -> Place:
    """A random generator of Python's, NumPy's or PyTorch's."""
    label = "a random stream"
    if isinstance(generator, random.Random):
        return Place(label, generator.getstate, generator.setstate)
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return Place(label, lambda: bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(generator, np.random.RandomState):
        return Place(label, lambda: generator.get_state(legacy=False), generator.set_state)
    if generator.device.type == "cuda":
        return Place(label, generator.get_offset, generator.set_offset)
    return Place(label, generator.get_state, generator.set_state)


def namespaces_of(scheduler: Any) -> list[dict[str, Any]]:
    children = getattr(scheduler, internals.SCHEDULER_CHILDREN, ())
    return [vars(scheduler), *(namespace for child in children for namespace in namespaces_of(child))]


def schedule(scheduler: Any) -> Place:
    """A learning-rate scheduler, those inside it, and its optimizer's settings."""

    def put(saved: list[dict[str, Any]]) -> None:
        for namespace, values in zip(everything, saved, strict=True):
            replace_all(namespace, values)

    everything = [*namespaces_of(scheduler), *scheduler.optimizer.param_groups]
    return Place("a scheduler", lambda: list(map(copy.copy, everything)), put)


Undo = list[tuple[Any, ...]]  # each entry is a function and its arguments


def store(undo: Undo, namespace: dict[Any, Any], key: Any, value: Any) -> None:
    undo.append((put_slot, namespace, key, namespace.get(key, ABSENT)))
    namespace[key] = value


def replace_item(undo: Undo, items: MutableSequence[Any], index: int, value: Any) -> None:
    undo.append((items.__setitem__, index, items[index]))
    items[index] = value


def append(undo: Undo, items: Any, value: Any) -> None:
    full = type(items) is deque and len(items) == items.maxlen
    entry = (items.appendleft, items[0]) if full else (_take_back, items, value)
    # Without a call between them, no signal can leave one done and the other not.
    undo += (entry,)
    items += (value,)


def _take_back(items: MutableSequence[Any], value: Any) -> None:
    """Another thread may have appended since."""
    for index in reversed(range(len(items))):
        if items[index] is value:
            del items[index]
            return


def roll_back(undo: Undo) -> None:
    for function, *arguments in reversed(undo):
        function(*arguments)


class Checkpoint:
    def __init__(self, places: Iterable[Place]) -> None:
        self.saved = [(place, place.get()) for place in places]

    def restore(self) -> None:
        for place, value in self.saved:
            place.put(value)
