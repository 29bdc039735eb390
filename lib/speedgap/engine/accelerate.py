"""The callable that `accelerate` returns."""

import functools
import sys
import types
import weakref
from typing import Any

from speedgap.engine.dispatch import Dispatcher
from speedgap.engine.explanation import Explanation
from speedgap.engine.trace import MISS

_STAND_IN = "speedgap_stand_in"
_by_stand_in: "weakref.WeakValueDictionary[int, Accelerated]" = weakref.WeakValueDictionary()


class Accelerated:
    """Stands in for the original: any attribute that it lacks is the original's."""

    _dispatcher: Dispatcher
    __wrapped__: Any

    def explain(self) -> Explanation:
        """What was tried, what won, and why the rest lost."""
        return self._dispatcher.explain()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("each instance has a subclass with its own")

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self.__wrapped__, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> Any:
        if isinstance(function := self.__wrapped__, types.FunctionType):
            module = sys.modules.get(function.__module__)
            named = functools.reduce(
                lambda x, name: getattr(x, name, None), function.__qualname__.split("."), module
            )
            if named is self:
                return _unpickle, (getattr(self, _STAND_IN),)
        return accelerate, (function,)

    def __repr__(self) -> str:
        return f"accelerate({self.__wrapped__!r})"


def accelerate(function: Any) -> Accelerated:
    """A callable with the same results as `function`: a function, a method or a module. Also a decorator."""
    if not callable(function):
        raise TypeError(f"accelerate needs a function, a method or a module, got a {type(function).__name__}")
    if isinstance(function, Accelerated):
        return function
    dispatcher = Dispatcher(function)

    # A closure, because attribute look-ups on a class with `__getattr__` would add a tenth to a tiny call.
    def call(*args: Any, **kwargs: Any) -> Any:
        if dispatcher.trusting > 0:
            if (result := dispatcher.replay(args, kwargs)) is not MISS:
                dispatcher.trusting -= 1
                return result
        elif dispatcher.resting > 0:
            dispatcher.resting -= 1
            return function(*args, **kwargs)
        return dispatcher.watch(args, kwargs)

    members = {
        "__call__": call,
        "__wrapped__": function,
        "_dispatcher": dispatcher,
        "speedgap_original": function,
    }
    if isinstance(function, types.FunctionType):
        members[_STAND_IN] = _stand_in_for(function)
    namespace: dict[str, Any] = {name: staticmethod(member) for name, member in members.items()}
    wrapper = type(
        "Accelerated", (Accelerated,), namespace | {"__doc__": getattr(function, "__doc__", None)}
    )()
    if _STAND_IN in members:
        _by_stand_in[id(members[_STAND_IN])] = wrapper
    return wrapper


def _stand_in_for(function: types.FunctionType) -> types.FunctionType:
    """A copy that `pickle` can find by name, once the decorator has taken the original's."""
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    functools.update_wrapper(copy, function)
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, f"{function.__qualname__}.{_STAND_IN}"
    return copy


def _unpickle(stand_in: types.FunctionType) -> Accelerated:
    return _by_stand_in.get(id(stand_in)) or accelerate(stand_in)
