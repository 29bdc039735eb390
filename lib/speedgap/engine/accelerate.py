"""The callable that `accelerate` returns: it tries its compiled paths, and otherwise runs the original."""

import time
import types
from typing import Any

import numpy as np
import torch

from speedgap.engine.explanation import EAGER, Attempt, Explanation
from speedgap.engine.trace import Unsupported

try:
    from speedgap.engine.capture.trial import Raised, capture
    from speedgap.engine.choice import MOST_COMPILED, Contest
    from speedgap.engine.replay import MISS
except ImportError as error:  # a private module of PyTorch's has moved
    _UNAVAILABLE, MISS = f"a part that it needs is missing ({error})", object()
else:
    _UNAVAILABLE = ""

# The first call creates optimizer state and the like; the second shows the steady path.
_CALLS_BEFORE_CAPTURE = 3
# A path that turns up only now and then is compiled once it has been seen this often.
_SCATTERED_MISSES = 6
_LONGEST_CALL_SECONDS = 5.0
_MOST_ATTEMPTS_KEPT = 20


def _no_path(args: Any, kwargs: Any) -> Any:
    return MISS


class Accelerated:
    def __init__(self, function: Any) -> None:
        self.__wrapped__ = self._function = function
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self.__doc__ = getattr(function, "__doc__", None)
        self._first: Any = _no_path  # the path that was last taken
        self._others: list[Any] = []
        self._compiled: set[int] = set()
        self._attempts: list[Attempt] = []
        self._eager_calls, self._misses, self._streak, self._failures = 0, 0, 0, 0
        self._hit = False  # whether a compiled path has run since the last miss
        self._patience, self._latest = _CALLS_BEFORE_CAPTURE, 0.0
        self._takes_arrays: bool | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._first(args, kwargs)
        if result is MISS:
            return self._missed(args, kwargs)
        self._hit = True
        return result

    def _missed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._takes_arrays is not True and np.ndarray in map(type, args):
            converted = tuple(_as_tensor(x) if type(x) is np.ndarray else x for x in args)
            if self._takes_arrays is None:
                self._takes_arrays = not (self._fails(args, kwargs) and not self._fails(converted, kwargs))
            if not self._takes_arrays:
                return self(*converted, **kwargs)
        for path in self._others:
            if (result := path(args, kwargs)) is not MISS:
                self._prefer(path)
                return result
        if self._hit:
            self._hit, self._streak = False, 0
        self._eager_calls += 1
        self._misses += 1
        self._streak += 1
        if self._misses < self._patience - _CALLS_BEFORE_CAPTURE:
            return self._function(*args, **kwargs)
        if self._misses >= self._patience and (
            self._streak >= _CALLS_BEFORE_CAPTURE or self._misses >= _SCATTERED_MISSES
        ):
            return self._choose(args, kwargs)
        return self._timed(args, kwargs)

    def _fails(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the function would reject these arguments' types, found by a trial that leaves no trace."""
        try:
            if not _UNAVAILABLE:
                capture(self._function, args, kwargs)
        except Unsupported as problem:
            return isinstance(problem.__cause__, TypeError)
        return False

    def _timed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start = time.perf_counter()
        result = self._function(*args, **kwargs)
        self._latest = time.perf_counter() - start
        return result

    def _prefer(self, path: Any) -> None:
        paths = [
            other for other in (self._first, *self._others) if other is not path and other is not _no_path
        ]
        self._first, self._others, self._hit = path, paths[: MOST_COMPILED - 1], True

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        started, call = time.perf_counter(), self._eager_calls
        # Until it is settled, calls from inside the step or from other threads simply run eagerly.
        self._misses, self._streak, self._patience = 0, 0, 32 * 8**self._failures
        try:
            if _UNAVAILABLE or self._latest > _LONGEST_CALL_SECONDS:
                raise Unsupported(_UNAVAILABLE or "a call takes seconds, so overhead is not its problem")
            contest = Contest(self._function, self.__name__, args, kwargs)
            contest.prepare(self._compiled)
        except Exception as error:
            obstacle = str(error) if isinstance(error, Unsupported) else f"the compiler failed ({error!r})"
            obstacle = (
                f"the trial run raised {error}"
                if not _UNAVAILABLE and isinstance(error, Raised)
                else obstacle
            )
            self._note(
                Attempt(call, EAGER, (), time.perf_counter() - started, obstacle, getattr(error, "where", ""))
            )
        else:
            result = self._timed(args, kwargs)
            path, attempt = contest.decide(result, self._latest, call, started + self._latest)
            self._note(attempt)
            if path:
                self._prefer(path)
                self._hit = False
            return result
        return self._function(*args, **kwargs)

    def _note(self, attempt: Attempt) -> None:
        """Wait longer after each attempt that fails, and once so many have succeeded that none can be lasting."""
        self._attempts = [*self._attempts[1 - _MOST_ATTEMPTS_KEPT :], attempt]
        if attempt.chosen != EAGER and len(self._attempts) < _MOST_ATTEMPTS_KEPT:
            self._patience = _CALLS_BEFORE_CAPTURE
        elif len(self._attempts) < 3 and any(c.verdict.startswith("wrong") for c in attempt.candidates):
            # One activation within rounding of a kink can fail a right candidate.
            self._misses = self._streak = self._patience = _CALLS_BEFORE_CAPTURE
        else:
            self._failures = min(self._failures + 1, 3)

    def explain(self) -> Explanation:
        """What was tried, what won, and why the rest lost."""
        compiled = self._first is not _no_path and (self._hit or not self._streak)
        return Explanation(self.__name__, tuple(self._attempts), self._eager_calls, compiled)

    def speedgap_unwrap(self) -> Any:
        """An accelerated function that is called inside another is captured as part of it."""
        return self._function

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self._function, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        if name == "_function":
            raise AttributeError(name)
        return getattr(self._function, name)

    def __reduce__(self) -> Any:
        return accelerate, (self._function,)

    def __repr__(self) -> str:
        return f"accelerate({self._function!r})"


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    shareable = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if shareable else array.copy())


def accelerate(function: Any) -> Accelerated:
    """A callable with the same results as `function`: a function, a method or a module. Also a decorator."""
    if not callable(function):
        raise TypeError(f"accelerate needs a function, a method or a module, got a {type(function).__name__}")
    return function if isinstance(function, Accelerated) else Accelerated(function)
