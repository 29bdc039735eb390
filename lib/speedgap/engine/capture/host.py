"""The host program: the Python that a replay still runs, on values that may differ from call to call."""

import enum
import math
import operator
import types
from collections import OrderedDict, deque
from typing import Any, Literal

import numpy as np
import torch

from speedgap.engine import places
from speedgap.engine.capture.recorder import Recorder
from speedgap.engine.capture.sharing import is_readable_now
from speedgap.engine.capture.values import (
    ATOMS,
    DICTS,
    NUMBERS,
    Varying,
    concrete,
    holds,
    is_record,
    make_tuple,
    rebuild,
)
from speedgap.engine.trace import Trace, Unsupported

_MOST_EVENTS = 20_000
_LONGEST_UNROLLED = 2000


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
            self.save(place)

    def save(self, place: places.Place) -> None:
        """It is put back when the trial ends."""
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
        elif isinstance(value, np.ndarray | list | deque):  # the same object, but its contents may change
            return Varying(value, self.constant(value))
        elif isinstance(value, tuple):
            items = [self.pin(item) for item in value]
            if type(value).__dictoffset__ and vars(value):
                return Varying(value, self.constant(value))
            return make_tuple(type(value), items) if holds(items, Varying) else value
        elif not isinstance(value, ATOMS) or type(value).__dictoffset__:
            self.hold(value)
        return value

    def hold(self, value: Any) -> Any:
        """The same, for an object that the caller will watch itself."""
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
        return self._call(function, [*map(self.operand, args)], template, kwargs)

    def look_into(self, function: Any, holder: Any, *args: Any, template: str = "", **kwargs: Any) -> Any:
        """The same for one that counts, picks or copies what `holder` holds, and does not read it."""
        return self._call(function, [self.reference(holder), *map(self.operand, args)], template, kwargs)

    def _call(
        self, function: Any, operands: list[tuple[Any, str]], template: str, kwargs: dict[str, Any]
    ) -> Any:
        values, names = [value for value, _ in operands], [name for _, name in operands]
        options = {key: self.operand(value) for key, value in kwargs.items()}
        with self.tensors.forbidden():
            result = function(*values, **{key: value for key, (value, _) in options.items()})
        keywords = [f"**{{{key!r}: {name}}}" for key, (_, name) in options.items()]
        call = f"{self.constant(function)}({', '.join([*names, *keywords])})"
        return self.adopt(template.format(*names) if template else call, result)

    def operand(self, value: Any) -> tuple[Any, str]:
        """A value for the host program to read: as it is now, and as an expression."""
        return self._spell(value, "read")

    def reference(self, value: Any) -> tuple[Any, str]:
        """The same, for a value whose contents are only passed along."""
        return self._spell(value, "pass")

    def publish(self, value: Any) -> tuple[Any, str]:
        """The same, for a value that outlives the call."""
        return self._spell(value, "keep")

    def _require_readable(self, value: Any, name: str) -> None:
        """Host code runs before the kernels have computed or written any tensor."""
        if isinstance(value, (*ATOMS, type, enum.Enum, torch.Size)) or value is places.ABSENT:
            return
        changed = self.tensors.changed_inputs()
        if not is_readable_now(value, [block.tensor for block in changed]):
            raise Unsupported(
                f"plain Python or NumPy reads a {type(value).__name__} that holds tensors or other objects, "
                "or shares memory with a tensor that the step changes; keep numbers from .item() in it"
            )
        if type(value) is np.ndarray and not value.dtype.hasobject and not changed:
            self.require(f"not {name}.dtype.hasobject")
        else:
            tensors = "".join(f"{block.name}, " for block in changed)
            self.line(f"if not {self.constant(is_readable_now)}({name}, ({tensors})): raise Miss")

    def _spell(self, value: Any, purpose: Literal["read", "pass", "keep"]) -> tuple[Any, str]:
        keep = purpose == "keep"
        if isinstance(value, torch.Tensor):
            if not keep:
                raise Unsupported("a tensor's contents are used by plain Python or NumPy; use .item()")
            return value, self.tensors.name_of(value)
        if known := self._known_as(value):
            if purpose == "read":
                self._require_readable(*known)
            return known
        if isinstance(value, slice):
            bounds, name = self._spell((value.start, value.stop, value.step), purpose)
            return slice(*bounds), f"slice(*{name})"
        cls = type(value)
        if isinstance(value, tuple) or cls is list:
            real: Any
            pairs = [self._spell(item, purpose) for item in value]
            real, name = [item for item, _ in pairs], f"({''.join(f'{name}, ' for _, name in pairs)})"
            if cls is list:
                name = f"[{name[1:-1]}]"
            else:
                real = make_tuple(cls, real)
                name = name if cls is tuple else f"{self.constant(make_tuple)}({self.constant(cls)}, {name})"
        elif cls in (dict, OrderedDict):
            real, name = self._spell(list(value.items()), purpose)
            real, name = cls(real), f"{self.constant(cls)}({name})"
        elif is_record(value) and hasattr(value, "__dict__"):
            real, name = self._spell(vars(value), purpose)
            real, name = rebuild(cls, real), f"{self.constant(rebuild)}({self.constant(cls)}, {name})"
        else:
            raise Unsupported(
                f"a {cls.__name__} that is made in the step outlives it; keep its tensors instead"
            )
        if keep:
            name = self.assign(name)
            self.published[id(value)] = value, real, name
        return real, name

    def _known_as(self, value: Any) -> tuple[Any, str] | None:
        """For a value that the host program does not have to build."""
        if isinstance(value, Varying):
            return value.value, value.name
        if id(value) in self.published:
            return self.published[id(value)][1:]
        if isinstance(value, (*ATOMS, type, types.BuiltinFunctionType)) or id(value) in self.outside:
            return value, self.constant(value)
        return None

    def is_constant(self, value: Any) -> bool:
        """Whether it is the same on every call, through and through."""
        if isinstance(value, (*ATOMS, type, enum.Enum, types.UnionType)):
            return True
        if id(value) in self.outside or not isinstance(value, tuple | list | dict | set | frozenset | slice):
            return False
        if isinstance(value, slice):
            return self.is_constant((value.start, value.stop, value.step))
        return all(map(self.is_constant, value.items() if isinstance(value, dict) else value))

    def check_unshared(self, real: Any) -> None:
        """The step still has its own copy of what it published, which would not follow a change."""
        if any(real is copy for _, copy, _ in self.published.values()):
            raise Unsupported(f"a {type(real).__name__} is changed after it was stored; fill it first")

    def check_private(self, value: Any) -> None:
        if id(value) in self.published:
            raise Unsupported(f"a {type(value).__name__} is changed after it was stored; fill it first")

    def length(self, value: Varying) -> int:
        if len(value.value) > _LONGEST_UNROLLED:
            raise Unsupported(f"it loops over {len(value.value):,} items; do that outside the step")
        self.require(f"len({value.name}) == {len(value.value)}")
        return len(value.value)

    def item(self, container: Any, key: Any) -> Any:
        # An array's item may be a copy of its memory.
        call = self.compute if isinstance(concrete(container), np.ndarray) else self.look_into
        return call(operator.getitem, container, key, template="{}[{}]")

    def truth(self, value: Varying) -> bool:
        if isinstance(value.value, np.ndarray):
            self.operand(value)
        truth = bool(value.value)
        self.require(value.name if truth else f"not {value.name}")
        return truth

    def key(self, value: Any) -> Any:
        """`value` as a key of a dict or a member of a set that the step has made."""
        if (
            isinstance(value, torch.Tensor)
            and (block := self.tensors.inputs.get(id(value)))
            and not block.fixed
        ):
            self.require(f"{block.name} is {self.constant(value)}")
        return self.fix(value)

    def fix(self, value: Any, *, deep: bool = True) -> Any:
        """`value` as a constant: a replay is right only while it stays so."""
        if isinstance(value, Varying):
            real = value.value
            if isinstance(real, ATOMS):
                self.require(f"{value.name} == {self.constant(real)}")
                if isinstance(real, float | np.floating) and not real:  # equal to its negative
                    self.require(
                        f"{self.constant(math.copysign)}(1, {value.name}) == {math.copysign(1, real)}"
                    )
                return self.pin(real)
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
