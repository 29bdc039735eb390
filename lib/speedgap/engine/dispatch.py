"""Sends each call down a compiled path that accepts it, or to the original, and decides when to compile."""

import time
from functools import partial
from typing import Any

import numpy as np

from speedgap.engine import arrays, notices, threads
from speedgap.engine.budget import Budget
from speedgap.engine.explanation import Attempt, Explanation, Route, failed_attempt
from speedgap.engine.paths import Kind, Kinds, Path
from speedgap.engine.trace import MISS, MOST_PATHS, Unsupported, engine_module
from speedgap.interrupts import uninterrupted

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_LONGEST_CALL_SECONDS = 30.0
_MOST_ATTEMPTS_KEPT = 20
# One activation within rounding of a kink can fail a right candidate, so later calls get a say.
_MOST_RECHECKS = 2
_CALLS_BEFORE_RESTING = 10
_EAGER_CALLS_BEFORE_NOTICE = 100


class Dispatcher:
    """Most calls never get here: a few are watched, and each stands for those that follow it."""

    def __init__(self, function: Any) -> None:
        self.function, self.name = function, getattr(function, "__name__", type(function).__name__)
        # The wrapper counts these two down: calls for the original, and calls for `replay`.
        self.resting = self.trusting = 0
        self.replay: Any = None
        self.unwatched = 0  # how many of either were granted
        self.latest: Path | None = None  # the path of the latest watched call
        self.latest_eager_seconds = 0.0
        self.paths: list[Path] = []  # the most recently used first
        self.kinds, self.budget = Kinds(), Budget()
        self.attempts: list[Attempt] = []
        self.calls = self.eager_calls = self.dropped_paths_calls = 0
        self.eager_seconds = self.dropped_paths_seconds = 0.0
        self.rechecks = 0
        self.needs_tensors: bool | None = None
        self.has_said_why = False
        self.callers: set[object] = set()

    def explain(self) -> Explanation:
        self.count_unwatched()
        routes = [path.route() for path in sorted(self.paths, key=lambda path: path.made_at)]
        if self.dropped_paths_calls:
            routes.append(
                Route("on paths since dropped", self.dropped_paths_calls, self.dropped_paths_seconds)
            )
        routes.append(Route("eagerly", self.eager_calls, self.eager_seconds))
        attempts, saved = tuple(self.attempts), self.budget.net_seconds_saved
        return Explanation(self.name, attempts, self.eager_calls, bool(self.latest), tuple(routes), saved)

    def watch(self, args: Args, kwargs: Kwargs) -> Any:
        caller = object()
        try:
            with threads.TRIALS:
                self.callers.add(caller)
            return self._route(args, kwargs)
        finally:
            self.callers.discard(caller)

    def _route(self, args: Args, kwargs: Kwargs) -> Any:
        if self.needs_tensors is None and np.ndarray in map(type, args):
            self.needs_tensors = arrays.needs_tensors(self.function, args, kwargs)
        if self.needs_tensors:
            args = arrays.as_tensors(args)
        refused = self.latest if self.trusting > 0 else None
        # A refusal that nobody timed may have come as late as the path's last check.
        began = time.perf_counter() - (refused.seconds if refused else 0)
        self.count_unwatched()
        self.resting = self.trusting = self.unwatched = 0
        for path in () if self.budget.overdrawn and self.calls > _CALLS_BEFORE_RESTING else self.paths:
            start = time.perf_counter()
            if path is not refused and (result := path.replay(args, kwargs)) is not MISS:
                path.note_time(time.perf_counter() - start)
                self.count_hits(path, 1)
                self.budget.count_calls(0, start - began)
                self.trust(path)
                return result
        return self._run_eagerly(args, kwargs, began)

    def _run_eagerly(self, args: Args, kwargs: Kwargs, began: float) -> Any:
        self.latest = None
        kind = self.kinds.of(args, kwargs, self.calls)
        kind.calls += 1
        self.count_eager(1, 0)
        self.budget.count_calls(0, time.perf_counter() - began)
        if self._is_due(kind):
            with threads.TRIALS:
                # A trial undoes its changes, and would undo another thread's with them.
                if len(self.callers) == 1 and (contest := self._prepare(kind, args, kwargs)):
                    return self._judge(contest, kind, args, kwargs)
        result = self._call_original(kind, args, kwargs)
        if self.eager_calls > _EAGER_CALLS_BEFORE_NOTICE + 10 * (self.calls - self.eager_calls):
            self._say_why("too few of its calls have been alike to repay compiling them")
        if not self.needs_tensors and self.calls > _CALLS_BEFORE_RESTING:
            self.resting = self.unwatched = self.budget.calls_to_rest(self.latest_eager_seconds)
            kind.seconds += self.resting * self.latest_eager_seconds
        return result

    def _call_original(self, kind: Kind, args: Args, kwargs: Kwargs, wait: Any = None) -> Any:
        start = time.perf_counter()
        result = self.function(*args, **kwargs)
        if wait:
            wait()
        seconds = self.latest_eager_seconds = time.perf_counter() - start
        kind.note_time(seconds)
        self.count_eager(0, seconds)
        return result

    def trust(self, path: Path) -> None:
        """Let the next calls take `path` unwatched."""
        if path is not self.paths[0]:
            self.paths = [path, *(other for other in self.paths if other is not path)]
        self.replay = partial(arrays.with_tensors, path.replay) if self.needs_tensors else path.replay
        self.latest, self.unwatched, self.trusting = path, path.calls_to_trust, path.calls_to_trust

    def count_unwatched(self) -> None:
        left = self.resting + self.trusting
        made, self.unwatched = self.unwatched - left, left
        if made > 0 and (path := self.latest):
            self.count_hits(path, made)
        elif made > 0:
            self.count_eager(made, made * self.latest_eager_seconds)

    def count_hits(self, path: Path, calls: int) -> None:
        self.calls += calls
        self.budget.count_calls(*path.count(calls, self.calls))

    def count_eager(self, calls: int, seconds: float) -> None:
        self.calls, self.eager_calls = self.calls + calls, self.eager_calls + calls
        self.eager_seconds += seconds
        self.budget.count_calls(seconds, seconds)

    def _is_due(self, kind: Kind) -> bool:
        if kind.calls < kind.calls_needed:
            return False
        # A path that is still in use does not make way for another.
        if len(self.paths) >= MOST_PATHS and self.paths[-1].last_used > kind.since:
            return False
        unpaid = sum(not path.has_paid_off for path in self.paths)
        return kind.is_disputed or self.budget.allows_attempt(kind.seconds, unpaid)

    def _prepare(self, kind: Kind, args: Args, kwargs: Kwargs) -> Any:
        """Candidates for this call, or None. Neither leaves a trace in the user's program."""
        started, contest = time.perf_counter(), None
        kind.restart(self.calls)
        with uninterrupted():
            try:
                if kind.quickest > _LONGEST_CALL_SECONDS:
                    limit = f"{_LONGEST_CALL_SECONDS:.0f} s"
                    raise Unsupported(f"a call takes over {limit}; accelerate one step of it")
                contest = engine_module("choice").Contest(self.function, self.name, args, kwargs, started)
                contest.prepare()
            except Exception as error:
                self._note(failed_attempt(error, self.calls, started), kind, contest)
                return None
        return contest

    def _judge(self, contest: Any, kind: Kind, args: Args, kwargs: Kwargs) -> Any:
        try:
            result = self._call_original(kind, args, kwargs, contest.trace.wait)
        except BaseException:
            self.budget.count_attempt(contest.seconds_spent, compiled=True, price=contest.price)
            raise
        with uninterrupted():
            started = time.perf_counter() - contest.seconds_spent
            try:
                winner, attempt = contest.decide(result, kind.quickest, self.calls, started)
            except Exception as error:
                winner, attempt = None, failed_attempt(error, self.calls, started)
            if winner:
                self._keep(Path(winner, kind, attempt))
            self._note(attempt, kind, contest)
        return result

    def _keep(self, path: Path) -> None:
        for dropped in self.paths[MOST_PATHS - 1 :]:
            self.dropped_paths_calls += dropped.calls
            self.dropped_paths_seconds += dropped.total_seconds
        self.paths = [path, *self.paths[: MOST_PATHS - 1]]
        self.count_unwatched()
        self.resting = 0
        self.trust(path)

    def _note(self, attempt: Attempt, kind: Kind, contest: Any) -> None:
        self.attempts = [*self.attempts[1 - _MOST_ATTEMPTS_KEPT :], attempt]
        compiled = bool(contest and contest.has_compiled)
        self.budget.count_attempt(attempt.seconds_spent, compiled=compiled, price=contest and contest.price)
        kind.is_disputed = attempt.is_disputed and self.rechecks < _MOST_RECHECKS
        if kind.is_disputed:
            self.rechecks, kind.calls_needed = self.rechecks + 1, 1
        elif attempt.is_eager:
            kind.back_off()
            self._say_why(attempt.why_eager, attempt.where)

    def _say_why(self, reason: str, where: str = "") -> None:
        if not self.has_said_why:
            self.has_said_why = True
            notices.say_eager(self.name, reason, where)
