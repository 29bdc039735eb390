"""Sends each call down a compiled path that accepts it, or to the original, and decides when to compile."""

import time
from typing import Any

import numpy as np
import torch

from speedgap.engine.explanation import EAGER, Attempt, Explanation, failed_attempt
from speedgap.engine.trace import MISS, MOST_PATHS, Unsupported, engine_module

# The first call creates optimizer state and the like; the second shows the steady path.
_CALLS_BEFORE_CAPTURE = 3
# A path that turns up only now and then is compiled once it has been seen this often.
_SCATTERED_MISSES = 6
_LONGEST_CALL_SECONDS = 30.0
_MOST_ATTEMPTS_KEPT = 20


def _no_path(args: Any, kwargs: Any) -> Any:
    return MISS


class Dispatcher:
    def __init__(self, function: Any) -> None:
        self.function, self.name = function, getattr(function, "__name__", type(function).__name__)
        self.first: Any = _no_path  # the path that was last taken
        self.others: list[Any] = []
        self.compiled: set[int] = set()
        self.attempts: list[Attempt] = []
        self.resting = 0  # calls to run eagerly without looking for a path
        self.streak = 0  # misses in a row
        self.eager_calls, self.misses, self.failures, self.patience = 0, 0, 0, _CALLS_BEFORE_CAPTURE
        self.latest_seconds = 0.0
        self.needs_tensors: bool | None = None

    def explain(self) -> Explanation:
        compiled = self.first is not _no_path and not self.streak
        return Explanation(self.name, tuple(self.attempts), self.eager_calls - self.resting, compiled)

    def missed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        paths = self.others
        if self.needs_tensors is not False and np.ndarray in map(type, args):
            converted = tuple([_as_tensor(x) if type(x) is np.ndarray else x for x in args])
            if self.needs_tensors is None:
                cause = getattr(self.obstacle(args, kwargs), "__cause__", None)
                refuses_arrays = isinstance(cause, TypeError | AttributeError)
                self.needs_tensors = refuses_arrays and not getattr(
                    self.obstacle(converted, kwargs), "midway", False
                )
            if self.needs_tensors:
                args, paths = converted, [self.first, *paths]
        for path in paths:
            if (result := path(args, kwargs)) is not MISS:
                self.prefer(path)
                return result
        self.eager_calls, self.misses, self.streak = self.eager_calls + 1, self.misses + 1, self.streak + 1
        steady = self.streak >= _CALLS_BEFORE_CAPTURE or self.misses >= _SCATTERED_MISSES
        if self.misses >= self.patience and steady:
            return self.choose(args, kwargs)
        # When nothing has fitted for long, looking costs more than it can find.
        if not self.needs_tensors and self.streak > (0 if self.first is _no_path else 32):
            self.resting = max(0, min(self.patience - self.misses - _CALLS_BEFORE_CAPTURE, self.streak))
            self.eager_calls, self.misses = self.eager_calls + self.resting, self.misses + self.resting
            self.streak += self.resting
        return self.timed(args, kwargs)

    def obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Unsupported | None:
        """What stops a trial of this call, which leaves no trace."""
        try:
            engine_module("capture.trial").capture(self.function, args, kwargs)
        except Unsupported as problem:
            return problem
        return None

    def timed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start = time.perf_counter()
        result = self.function(*args, **kwargs)
        self.latest_seconds = time.perf_counter() - start
        return result

    def prefer(self, path: Any) -> None:
        self.streak = 0
        if path is not self.first:
            rest = [
                other for other in (self.first, *self.others) if other is not path and other is not _no_path
            ]
            self.first, self.others = path, rest[: MOST_PATHS - 1]

    def choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        started, call = time.perf_counter(), self.eager_calls
        # Meanwhile, calls from inside the step or from other threads simply run eagerly.
        self.misses, self.patience = 0, 32 * 8**self.failures
        try:
            if self.latest_seconds > _LONGEST_CALL_SECONDS:
                raise Unsupported(
                    f"a call takes over {_LONGEST_CALL_SECONDS:.0f} s; accelerate one step of it"
                )
            contest = engine_module("choice").Contest(self.function, self.name, args, kwargs, self.compiled)
            contest.prepare()
            contest.trace.wait()
        except Exception as error:
            self.note(failed_attempt(error, call, started))
        else:
            start = time.perf_counter()
            result = self.function(*args, **kwargs)
            contest.trace.wait()
            seconds = time.perf_counter() - start
            path, attempt = contest.decide(result, seconds, call, started + seconds)
            self.note(attempt)
            if path:
                self.prefer(path)
            return result
        return self.function(*args, **kwargs)

    def note(self, attempt: Attempt) -> None:
        """Wait longer after each failure, and once so many attempts have been made that none can last."""
        self.attempts = [*self.attempts[1 - _MOST_ATTEMPTS_KEPT :], attempt]
        if attempt.chosen != EAGER and len(self.attempts) < _MOST_ATTEMPTS_KEPT:
            self.patience = _CALLS_BEFORE_CAPTURE
        elif len(self.attempts) < 3 and any(c.verdict.startswith("wrong") for c in attempt.candidates):
            # One activation within rounding of a kink can fail a right candidate, so try the next call.
            self.misses = self.patience = _CALLS_BEFORE_CAPTURE
        else:
            self.failures = min(self.failures + 1, 3)


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    shareable = array.flags.c_contiguous and array.flags.writeable
    return torch.from_numpy(array if shareable else array.copy())
