"""The host program: the Python that a replay still runs, on values that may differ from call to call."""

import dataclasses
import operator
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch

from speedgap.engine import places
from speedgap.engine.capture.recorder import Recorder
from speedgap.engine.trace import Trace, Unsupported

NUMBERS = (bool, int, float)
DICTS = (dict, OrderedDict, defaultdict)
# Values that cannot change, and hide nothing that can.
ATOMS = (
    *(
        *NUMBERS,
        complex,
        str,
        bytes,
        type(None),
        type(...),
        type(NotImplemented),
        range,
        np.generic,
        np.dtype,
    ),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
)
_MOST_EVENTS = 20_000
_LONGEST_UNROLLED = 2000


class Varying:
    """A value that the host program computes afresh on each call, with what it was in this one."""

    __slots__ = ("name", "value")

    def __init__(self, value: Any, name: str) -> None:
        self.value, self.name = value, name

    def _leaked(self, *_: Any) -> Any:
        raise Unsupported("a value that changes between calls reaches code that cannot be followed")

    __bool__ = __eq__ = __hash__ = __str__ = __repr__ = __format__ = _leaked


def concrete(value: Any) -> Any:
    return value.value if isinstance(value, Varying) else value


def is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value)) or type(value) is types.SimpleNamespace


def is_plain_dict(value: Any) -> bool:
    """A dict, or a subclass such as a settings object that stores and finds items as one does."""
    cls, methods = type(value), ("__getitem__", "__setitem__", "__contains__", "__iter__", "get")
    return cls in DICTS or (
        issubclass(cls, dict) and all(getattr(cls, m) is getattr(dict, m) for m in methods)
    )


def rebuild(cls: type, fields: dict[str, Any]) -> Any:
    instance = cls.__new__(cls)  # type: ignore[call-overload]
    vars(instance).update(fields)
    return instance


def make_tuple(cls: type, items: Any) -> Any:
    return cls._make(items) if hasattr(cls, "_make") else cls(items)


class Host:
    def __init__(self) -> None:
        self.trace = Trace()
        self.saved = places.Checkpoint([])
        self.tensors = Recorder(self.trace, self.will_change, self.will_draw)
        self.outside: dict[int, Any] = {}  # objects that existed before the call, by id
        self.published: dict[int, tuple[Any, Any, str]] = {}  # made in the call, then handed outside
        self.known: dict[str, Any] = {}
        self.count = 0

    def line(self, text: str) -> None:
        if len(self.trace.events) > _MOST_EVENTS:
            raise Unsupported(
                f"it takes more than {_MOST_EVENTS:,} operations; accelerate the body of its loop"
            )
        self.trace.events.append(text)

    def require(self, condition: str) -> None:
        if condition not in self.known:
            self.known[condition] = True
            self.line(f"if not ({condition}): raise Miss")

    def constant(self, value: Any) -> str:
        return self.trace.constant(value)

    def assign(self, expression: str) -> str:
        self.count += 1
        self.line(f"v{self.count} = {expression}")
        return f"v{self.count}"

    def will_change(self, key: Any, place: places.Place) -> None:
        if key not in self.trace.places:
            self.trace.places[key] = place
            with self.tensors.paused():
                self.saved.saved.insert(0, (place, place.get()))  # undone newest first

    def will_draw(self, generator: Any) -> None:
        if ("stream", id(generator)) not in self.trace.places:
            self.will_change(("stream", id(generator)), place := places.stream(generator))
            self.line(f"undo.append(({self.constant(place.put)}, {self.constant(place.get)}()))")

    def pin(self, value: Any) -> Any:
        """Note an object that is known to be the same one on every call."""
        if isinstance(value, torch.Tensor):
            block = self.tensors.add_input(value, self.constant(value), fixed=True)
            if not block.fixed:
                self.require(f"{block.name} is {self.constant(value)}")
        elif isinstance(value, np.ndarray):  # the same array, but its contents may change
            return Varying(value, self.constant(value))
        elif isinstance(value, tuple):
            items = [self.pin(item) for item in value]
            return make_tuple(type(value), items) if holds(items, Varying) else value
        elif not isinstance(value, ATOMS):
            self.outside[id(value)] = value
        return value

    def adopt(self, expression: str, value: Any) -> Any:
        """What the step should see for `value`, which `expression` will fetch on later calls."""
        name = self.assign(expression)
        if isinstance(value, torch.Tensor):
            if known := self.tensors.name_if_known(value):
                self.require(f"{name} is {known}")
            else:
                self.tensors.add_input(value, name)
            return value
        plain = (*NUMBERS, str, bytes, np.generic, np.ndarray, tuple, list, deque, range)
        data = is_record(value) and not isinstance(value, torch.nn.Module) and not callable(value)
        if isinstance(value, plain) or type(value) in DICTS or data:
            self.require(f"type({name}) is {self.constant(type(value))}")
            return Varying(value, name)
        if isinstance(value, types.MethodType | np.dtype | torch.device):  # equal ones are made afresh
            self.require(f"{name} == {self.constant(value)}")
        else:
            self.require(f"{name} is {self.constant(value)}")
        return self.pin(value)

    def compute(self, function: Any, *args: Any, template: str = "", **kwargs: Any) -> Any:
        """Call a function without side effects, now and on every replay."""
        values, names = zip(*map(self.operand, args), strict=True) if args else ((), ())
        options = {key: self.operand(value) for key, value in kwargs.items()}
        with self.tensors.forbidden():
            result = function(*values, **{key: value for key, (value, _) in options.items()})
        keywords = [f"**{{{key!r}: {name}}}" for key, (_, name) in options.items()]
        call = f"{self.constant(function)}({', '.join([*names, *keywords])})"
        return self.adopt(template.format(*names) if template else call, result)

    def operand(self, value: Any) -> tuple[Any, str]:
        """A value for the host program to read: as it is now, and as an expression."""
        return self._spell(value, keep=False)

    def publish(self, value: Any) -> tuple[Any, str]:
        """The same, for a value that outlives the call."""
        return self._spell(value, keep=True)

    def _spell(self, value: Any, keep: bool) -> tuple[Any, str]:
        if isinstance(value, Varying):
            return value.value, value.name
        if isinstance(value, torch.Tensor):
            if not keep:
                raise Unsupported("a tensor's contents are used by plain Python or NumPy; use .item()")
            return value, self.tensors.name_of(value)
        if id(value) in self.published:
            return self.published[id(value)][1:]
        if isinstance(value, (*ATOMS, type, types.BuiltinFunctionType)) or id(value) in self.outside:
            return value, self.constant(value)
        if isinstance(value, slice):
            bounds, name = self._spell((value.start, value.stop, value.step), keep)
            return slice(*bounds), f"slice(*{name})"
        cls = type(value)
        if isinstance(value, tuple) or cls is list:
            real: Any
            pairs = [self._spell(item, keep) for item in value]
            real, name = [item for item, _ in pairs], f"({''.join(f'{name}, ' for _, name in pairs)})"
            if cls is list:
                name = f"[{name[1:-1]}]"
            else:
                real = make_tuple(cls, real)
                name = name if cls is tuple else f"{self.constant(make_tuple)}({self.constant(cls)}, {name})"
        elif cls in (dict, OrderedDict):
            real, name = self._spell(list(value.items()), keep)
            real, name = cls(real), f"{self.constant(cls)}({name})"
        elif is_record(value) and hasattr(value, "__dict__"):
            real, name = self._spell(vars(value), keep)
            real, name = rebuild(cls, real), f"{self.constant(rebuild)}({self.constant(cls)}, {name})"
        else:
            raise Unsupported(
                f"a {cls.__name__} that is made in the step outlives it; keep its tensors instead"
            )
        if keep:
            name = self.assign(name)
            self.published[id(value)] = value, real, name
        return real, name

    def check_private(self, value: Any) -> None:
        if id(value) in self.published:
            raise Unsupported(f"a {type(value).__name__} is changed after it was stored; fill it first")

    def length(self, value: Varying) -> int:
        if len(value.value) > _LONGEST_UNROLLED:
            raise Unsupported(f"it loops over {len(value.value):,} items; do that outside the step")
        self.require(f"len({value.name}) == {len(value.value)}")
        return len(value.value)

    def item(self, container: Any, key: Any) -> Any:
        return self.compute(operator.getitem, container, key, template="{}[{}]")

    def truth(self, value: Varying) -> bool:
        truth = bool(value.value)
        self.require(value.name if truth else f"not {value.name}")
        return truth

    def fix(self, value: Any, *, deep: bool = True) -> Any:
        """`value` as a constant: a replay is right only while it stays so."""
        if isinstance(value, Varying):
            real = value.value
            if isinstance(real, ATOMS):
                self.require(f"{value.name} == {self.constant(real)}")
                return real
            if isinstance(real, tuple | list):
                items = [self.item(value, index) for index in range(self.length(value))]
                value = make_tuple(tuple if isinstance(real, torch.Size) else type(real), items)
            else:
                raise Unsupported(
                    f"a {type(real).__name__} that may change between calls is used as a constant"
                )
        if not deep or id(value) in self.outside or not holds(value, Varying):
            return value
        if isinstance(value, slice):
            return slice(*map(self.fix, (value.start, value.stop, value.step)))
        if isinstance(value, dict):
            return {key: self.fix(item) for key, item in value.items()}
        items = [self.fix(item) for item in value]
        return items if isinstance(value, list) else make_tuple(type(value), items)


def holds(value: Any, kind: Any) -> bool:
    """Whether a `kind` is `value`, or anywhere in its tuples, lists, dicts and slices."""
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    elif isinstance(value, dict):
        value = list(value.values())
    return (
        any(holds(item, kind) for item in value)
        if isinstance(value, tuple | list)
        else isinstance(value, kind)
    )
