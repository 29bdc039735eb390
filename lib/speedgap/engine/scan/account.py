"""Decides, for one cell, when to run a plan, when to compile another, and when to run the plain loop."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from speedgap.engine.budget import Budget
from speedgap.engine.explanation import EAGER, Attempt, Explanation, Route, failed_attempt
from speedgap.engine.notices import say_eager
from speedgap.engine.scan.plain import members_of, plain_loop
from speedgap.engine.trace import MISS, MOST_PATHS, Unsupported, engine_module
from speedgap.interrupts import uninterrupted

# Plans keep their cells and working memory alive, so only the most recently used kinds have any.
_MOST_KINDS_COMPILED = 16
_MOST_KINDS_WATCHED, _MOST_ATTEMPTS_KEPT = 256, 20
_CALLS_AFTER_A_FAILURE = 32
_PLAIN_CALLS_BEFORE_A_NOTICE = 200


@dataclass(eq=False)
class Kind:
    """A cell's calls on one set of shapes and types."""

    plans: list[Any] = field(default_factory=list)
    plain_seconds: float = 0.0  # since its latest attempt
    attempts: int = 0
    failures: int = 0
    waiting: int = 0  # plain calls to make before another attempt


class Account:
    def __init__(self, name: str, compiled_kinds: OrderedDict[Kind, None], first_attempt: int) -> None:
        """All cells share `compiled_kinds`. Nothing is compiled before call number `first_attempt`."""
        self.name, self.compiled_kinds, self.first_attempt = name, compiled_kinds, first_attempt
        self.budget, self.kinds = Budget(), dict[Any, Kind]()
        self.attempts: list[Attempt] = []
        self.calls = self.plain_calls = 0
        self.compiled_seconds = self.plain_seconds = 0.0
        self.plain_streak = 0
        self.resting = 0  # calls that go straight to the plain loop, to make up for time that was lost
        self.longest_rest = 1
        self.balance: float | None = None  # the time saved before the latest call that looked for a plan

    def explain(self) -> Explanation:
        routes = (
            Route("compiled", self.calls - self.plain_calls, self.compiled_seconds),
            Route("as the plain loop", self.plain_calls, self.plain_seconds),
        )
        saved = self.budget.net_seconds_saved
        return Explanation(
            self.name, tuple(self.attempts), self.plain_calls, not self.plain_streak, routes, saved
        )

    def run(self, cell: Any, xs: Tensor, state: Any) -> tuple[Tensor, Any]:
        self.calls += 1
        start = time.perf_counter()
        self._review_latest_call()
        if self.resting:
            self.resting -= 1
            kind = None if self.resting else self._kind_of(cell, xs, state)
            return self._run_plainly(cell, xs, state, start, kind)
        kind, self.balance = self._kind_of(cell, xs, state), self._seconds_saved()
        result = self._run_a_plan(cell, xs, state, start, kind)
        if result is MISS and self._should_compile(kind):
            self._compile(cell, xs, state, kind)
            start = time.perf_counter()
            result = self._run_a_plan(cell, xs, state, start, kind)
        return self._run_plainly(cell, xs, state, start, kind) if result is MISS else result

    def _seconds_saved(self) -> float:
        return self.budget.eager_seconds - self.budget.taken_seconds

    def _review_latest_call(self) -> None:
        """Its backward pass is over by now. Rests start short, since a slow call may be only a hiccup."""
        before, self.balance = self.balance, None
        if before is None:
            return
        if self._seconds_saved() >= before:
            self.longest_rest = max(self.longest_rest // 2, 1)
        elif self.budget.overdrawn:
            needed = self.budget.calls_to_rest(self.budget.eager_seconds / self.calls)
            self.resting = min(needed, self.longest_rest)
            self.longest_rest = max(4 * self.resting, 1)

    def _kind_of(self, cell: Any, xs: Tensor, state: Any) -> Kind:
        key = (
            getattr(cell, "__name__", None),
            getattr(cell, "training", None),
            torch.is_grad_enabled(),
            (type(xs), xs.shape[1:], xs.dtype, xs.device, xs.layout),
            _description(state),
        )
        if (kind := self.kinds.get(key)) is None:
            if len(self.kinds) >= _MOST_KINDS_WATCHED:
                self.kinds = {key: kind for key, kind in list(self.kinds.items()) if kind.plans}
            kind = self.kinds[key] = Kind()
        return kind

    def _run_a_plan(self, cell: Any, xs: Tensor, state: Any, start: float, kind: Kind) -> Any:
        for plan in kind.plans:
            if (result := plan(cell, xs, state)) is not MISS:
                self._mark_used(kind)
                seconds = time.perf_counter() - start
                self.compiled_seconds += seconds
                self.plain_streak = 0
                self.budget.count_calls(xs.shape[0] * plan.forward_seconds, seconds)
                return result
        return MISS

    def _run_plainly(self, cell: Any, xs: Tensor, state: Any, start: float, kind: Kind | None) -> Any:
        loop_start = time.perf_counter()
        self.plain_calls += 1
        self.plain_streak += 1
        result = plain_loop(cell, xs, state)
        end = time.perf_counter()
        self.plain_seconds += end - start
        if kind:
            kind.plain_seconds += end - loop_start
            for plan in kind.plans:
                plan.note_plain_step((end - loop_start) / xs.shape[0])
        self.budget.count_calls(end - loop_start, end - start)
        if self.plain_streak == _PLAIN_CALLS_BEFORE_A_NOTICE and not any(
            k.failures for k in self.kinds.values()
        ):
            say_eager(self.name, "compiling for calls like the latest would not yet pay")
        return result

    def _should_compile(self, kind: Kind) -> bool:
        if kind.waiting:
            kind.waiting -= 1
            return False
        return self.calls >= self.first_attempt and self.budget.allows_attempt(
            kind.plain_seconds, kind.attempts
        )

    def _compile(self, cell: Any, xs: Tensor, state: Any, kind: Kind) -> None:
        with uninterrupted():
            started = time.perf_counter()
            try:
                if any(type(x) not in (Tensor, torch.nn.Parameter) for x in (xs, *members_of(state))):
                    raise Unsupported("it is given a subclass of Tensor")
                plan = engine_module("scan.plan").Plan(cell, xs, state, self.name)
                attempt = (
                    engine_module("scan.contest").Contest(plan, cell, xs, state).decide(self.calls, started)
                )
            except Exception as error:
                attempt = failed_attempt(error, self.calls, started)
            self.attempts = [*self.attempts[1 - _MOST_ATTEMPTS_KEPT :], attempt]
            self.budget.count_attempt(attempt.seconds_spent, compiled=bool(attempt.candidates))
            kind.attempts += 1
            kind.plain_seconds = 0.0
            if attempt.chosen == EAGER:
                kind.waiting = _CALLS_AFTER_A_FAILURE * 8 ** min(kind.failures, 3)
                kind.failures += 1
                say_eager(self.name, attempt.why_eager, attempt.where)
            else:
                plan.budget = self.budget
                kind.plans = [plan, *kind.plans[: MOST_PATHS - 1]]
                self._mark_used(kind)

    def _mark_used(self, kind: Kind) -> None:
        self.compiled_kinds[kind] = self.compiled_kinds.pop(kind, None)
        if len(self.compiled_kinds) > _MOST_KINDS_COMPILED:
            self.compiled_kinds.popitem(last=False)[0].plans = []


def _description(state: Any) -> tuple[Any, ...]:
    if isinstance(state, Tensor):
        return type(state), state.shape, state.dtype, state.device, state.layout
    return type(state), *map(_description, state)
