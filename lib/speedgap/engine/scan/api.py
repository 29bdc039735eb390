"""The public `scan`: finds or makes a plan for the cell, and otherwise runs the plain loop."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from speedgap.engine.explanation import EAGER, Attempt, Explanation, failed_attempt
from speedgap.engine.scan.plain import first_step, members_of, plain_loop, shapes_of
from speedgap.engine.trace import MISS, MOST_PATHS, Unsupported, engine_module

# Plans keep their cells and working memory alive, so only the most recently used are kept.
_MOST_KINDS = 16


@dataclass
class _Kind:
    """Cells of one class or one code, on one set of shapes."""

    plans: list[Any] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    calls: int = 0
    plain_calls: int = 0
    resting: int = 0  # plain calls to make before compiling again
    failures: int = 0
    compiled_last: bool = False


def _code_of(cell: Any) -> Any:
    return getattr(cell, "__code__", type(cell))


def _name_of(cell: Any) -> str:
    return getattr(cell, "__name__", type(cell).__name__)


class Scan:
    def __init__(self) -> None:
        self._kinds: OrderedDict[Any, _Kind] = OrderedDict()

    def __call__(self, cell: Any, xs: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Run `state = cell(x, state)` for each `x` along the first dimension of `xs`.

        Returns the state's first tensor at every step, stacked, and the last state.
        """
        _validate(cell, xs, state)
        if not len(xs):
            return members_of(state)[0].new_empty(0, *members_of(state)[0].shape), state
        if state is None:  # PyTorch's own cells make their first state
            state = first_step(cell, xs[0], None)
            outputs, last = self(cell, xs[1:], state)
            return torch.cat([members_of(state)[0][None], outputs]), last
        tensors = (xs, *members_of(state))
        kinds = tuple((type(x), x.dtype, x.device, x.layout) for x in tensors)
        key = (
            _code_of(cell),
            xs.shape[1:],
            type(state),
            shapes_of(state),
            kinds,
            torch.is_grad_enabled(),
            getattr(cell, "training", None),
        )
        kind = self._kinds[key] = self._kinds.pop(key) if key in self._kinds else _Kind()
        while len(self._kinds) > _MOST_KINDS:
            self._kinds.popitem(last=False)
        kind.calls, kind.compiled_last = kind.calls + 1, True
        for plan in kind.plans:
            if (result := plan(cell, xs, state)) is not MISS:
                return result
        if kind.resting:
            kind.resting -= 1
        elif (plan := self._plan(kind, cell, xs, state)) and (result := plan(cell, xs, state)) is not MISS:
            return result
        kind.plain_calls, kind.compiled_last = kind.plain_calls + 1, False
        return plain_loop(cell, xs, state)

    @staticmethod
    def _plan(kind: _Kind, cell: Any, xs: Tensor, state: Any) -> Any:
        started, plan = time.perf_counter(), None
        try:
            if any(type(x) not in (Tensor, torch.nn.Parameter) for x in (xs, *members_of(state))):
                raise Unsupported("it is given a subclass of Tensor")
            plan = engine_module("scan.plan").Plan(cell, xs, state, _name_of(cell))
            attempt = plan.contest(cell, xs, state, kind.calls, started)
        except Exception as error:
            attempt = failed_attempt(error, kind.calls, started)
        kind.attempts = [*kind.attempts[-MOST_PATHS:], attempt]
        # Attempts in every call mean that no plan lasts, as with a cell that is made anew each time.
        recent = [earlier for earlier in kind.attempts if earlier.call > kind.calls - 2 * MOST_PATHS]
        if attempt.chosen == EAGER or len(recent) > MOST_PATHS:
            kind.resting, kind.failures = 32 * 8**kind.failures, min(kind.failures + 1, 3)
        if attempt.chosen == EAGER:
            return None
        kind.plans = [plan, *kind.plans[: MOST_PATHS - 1]]
        return plan

    def explain(self, cell: Any) -> Explanation:
        """How the latest `scan` of such a cell ran, and why."""
        for key, kind in reversed(self._kinds.items()):
            if key[0] is _code_of(cell):
                return Explanation(_name_of(cell), tuple(kind.attempts), kind.plain_calls, kind.compiled_last)
        raise ValueError(f"scan has not run {_name_of(cell)} lately, so there is nothing to explain")


def _validate(cell: Any, xs: Any, state: Any) -> None:
    if not callable(cell):
        raise TypeError(f"cell must be callable as cell(x, state), got a {type(cell).__name__}")
    if not isinstance(xs, Tensor):
        raise TypeError(f"xs must be one tensor with time first, got a {type(xs).__name__}: use torch.stack")
    if not xs.ndim:
        raise ValueError("xs must have time as its first dimension, but its shape is []")
    members = members_of(state)
    if not (state is None and len(xs)) and not (members and all(isinstance(x, Tensor) for x in members)):
        raise TypeError(f"state must be a tensor or a tuple of tensors, got {shapes_of(state)}")


scan = Scan()
