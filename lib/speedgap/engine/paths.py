"""What the dispatcher measures: each compiled path's use, and each kind of call that found none."""

import math
import statistics
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from speedgap.engine.explanation import Attempt, Route

# The first call creates optimizer state and the like; the second shows the steady path.
_CALLS_BEFORE_CAPTURE = 3
_CALLS_AFTER_FAILURE, _MOST_FAILURES = 32, 3
_MOST_KINDS = 256
# Enough of a nest of arguments to tell its shapes, however large it is.
_DEPTH, _WIDTH = 3, 8
_SAMPLES = 5
# Watching a call takes a few microseconds. Python counts fastest below 256.
_SECONDS_BETWEEN_SAMPLES, _MOST_UNWATCHED = 0.004, 255


class Kind:
    """Eager calls whose arguments have the same shapes and types."""

    def __init__(self, call: int) -> None:
        self.failures, self.is_disputed = 0, False
        self.quickest = 0.0
        self.samples: deque[float] = deque(maxlen=_SAMPLES)
        self.restart(call)

    def restart(self, call: int) -> None:
        self.since, self.calls, self.calls_needed, self.seconds = call, 0, _CALLS_BEFORE_CAPTURE, 0.0

    def back_off(self) -> None:
        self.calls_needed = _CALLS_AFTER_FAILURE * 8**self.failures
        self.failures = min(self.failures + 1, _MOST_FAILURES)

    def note_time(self, seconds: float) -> None:
        self.seconds += seconds
        self.samples.append(seconds)
        self.quickest = min(self.samples)


class Kinds:
    def __init__(self) -> None:
        self.seen: dict[Any, Kind] = {}

    def of(self, args: tuple[Any, ...], kwargs: dict[str, Any], call: int) -> Kind:
        key = _outline((*args, *kwargs.values()), _DEPTH), torch.is_grad_enabled()
        if key not in self.seen and len(self.seen) >= _MOST_KINDS:
            by_time = sorted(self.seen.items(), key=lambda pair: pair[1].seconds)
            self.seen = dict(by_time[_MOST_KINDS // 2 :])
        return self.seen.get(key) or self.seen.setdefault(key, Kind(call))


def _outline(value: Any, depth: int) -> Any:
    """It looks only at types that run none of the user's code."""
    cls = type(value)
    if cls is np.ndarray or (cls is torch.Tensor and not value.is_nested):
        return value.shape, value.dtype
    if depth and cls is dict:
        return _outline(tuple(value.values()) if len(value) <= _WIDTH else None, depth)
    if depth and (cls is list or issubclass(cls, tuple)):
        first = (list if cls is list else tuple).__getitem__(value, slice(_WIDTH))
        return tuple([_outline(item, depth - 1) for item in first])
    return value if cls is bool else cls


@dataclass(frozen=True)
class Winner:
    """A contest's choice, with the usual time of a call on it and of an eager one."""

    replay: Any
    seconds: float
    eager_seconds: float
    on_gpu: bool


class Path:
    def __init__(self, winner: Winner, kind: Kind, attempt: Attempt) -> None:
        self.replay, self.kind, self.on_gpu = winner.replay, kind, winner.on_gpu
        self.made_at = self.last_used = attempt.call
        self.cost, self.tried_eager_seconds = attempt.seconds_spent, winner.eager_seconds
        self.calls, self.total_seconds, self.saved_seconds = 0, 0.0, 0.0
        self.samples = deque([winner.seconds] * _SAMPLES, maxlen=_SAMPLES)
        self.seconds = winner.seconds
        kind.samples.clear()

    @property
    def eager_seconds(self) -> float:
        """From the contest, until enough real calls have run eagerly since."""
        samples = self.kind.samples
        if self.on_gpu or len(samples) < _SAMPLES:
            return self.tried_eager_seconds
        return statistics.median(samples)

    @property
    def calls_to_trust(self) -> int:
        return min(math.ceil(_SECONDS_BETWEEN_SAMPLES / self.seconds), _MOST_UNWATCHED)

    @property
    def has_paid_off(self) -> bool:
        return self.saved_seconds >= self.cost

    def note_time(self, seconds: float) -> None:
        # A call returns before the GPU has done its work, so only the contest's times count there.
        if not self.on_gpu:
            self.samples.append(seconds)
            self.seconds = sorted(self.samples)[_SAMPLES // 2]

    def count(self, calls: int, latest_call: int) -> tuple[float, float]:
        """What that many calls would have taken eagerly, and what they took."""
        eager, taken = calls * self.eager_seconds, calls * self.seconds
        self.calls, self.last_used = self.calls + calls, latest_call
        self.total_seconds += taken
        self.saved_seconds += eager - taken
        return eager, taken

    def route(self) -> Route:
        return Route(
            f"on the path compiled at call {self.made_at:,}",
            self.calls,
            self.total_seconds,
            self.total_seconds + self.saved_seconds,
        )
