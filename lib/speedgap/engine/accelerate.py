"""The callable that `accelerate` returns."""

import types
from typing import Any

from speedgap.engine.dispatch import Dispatcher
from speedgap.engine.explanation import Explanation
from speedgap.engine.trace import MISS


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
        return accelerate, (self.__wrapped__,)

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
        if dispatcher.resting:
            dispatcher.resting -= 1
            return function(*args, **kwargs)
        result = dispatcher.first(args, kwargs)
        if result is MISS:
            return dispatcher.missed(args, kwargs)
        dispatcher.streak = 0
        return result

    members = {
        "__call__": call,
        "__wrapped__": function,
        "_dispatcher": dispatcher,
        "speedgap_original": function,
    }
    namespace: dict[str, Any] = {name: staticmethod(member) for name, member in members.items()}
    return type("Accelerated", (Accelerated,), namespace | {"__doc__": getattr(function, "__doc__", None)})()
