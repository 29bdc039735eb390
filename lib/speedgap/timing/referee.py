"""Judges each variant's results against the reference's, before the timing and after it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from speedgap.checks.equality import (
    LOOSEST_LIMIT,
    Agreement,
    Limits,
    Mismatch,
    all_nan,
    check_equal,
    check_updates,
    check_values,
)
from speedgap.checks.snapshots import Leaf, leaves, plain
from speedgap.timing.results import Timing
from speedgap.timing.sampling import Opening, RemoteSampler, Sampler

Check = bool | str | Callable[[Any, Any], object]
Facts = dict[str, Any]

# Training magnifies rounding, so the calls that only wait for compilers and caches get this much more room.
_DRIFT = 100
# Fewer numbers, such as a loss, cannot tell their movement from their rounding.
_FEWEST_ELEMENTS_THAT_MOVE = 8


class Referee:
    def __init__(
        self, check: Check, steps: int, reference: Sampler | RemoteSampler, opening: Opening
    ) -> None:
        self.steps, self.reference, self.expected = steps, reference, opening.results
        self.limits, self.custom = Limits(), check if callable(check) else None
        if check is check_equal:
            self.custom = None
        elif isinstance(check, partial) and check.func is check_equal and "start" not in check.keywords:
            self.limits, self.custom = Limits(**check.keywords), None
        first = self.expected[1]
        self.constant = all(_agree(result, first) for step, result in self.expected.items() if step > 1)

    def judge(self, opening: Opening) -> Facts:
        """The status that a variant earns by its first calls."""
        agreements = []
        for step in self._shared_steps(opening):
            try:
                agreement = self._check_step(opening.results, step)
            except AssertionError as mismatch:
                return _wrong(f"at call {step}", mismatch)
            if place := all_nan(self.expected[step]):
                return {
                    "status": "unchecked",
                    "detail": f"at call {step}, the reference's {place} is all NaN",
                }
            if step <= self.steps:
                agreements.append(agreement)
        error = max(agreement.error for agreement in agreements)
        if not any(agreement.values for agreement in agreements):
            return {"status": "unchecked", "detail": "it returns nothing to compare"}
        if lowered := agreements[0].lower_precision:
            return {"status": "changes_results", "detail": lowered, "error": error}
        return {"status": "verified", "detail": f"error {error:.0e}" if error else "", "error": error}

    def judge_again(
        self, timing: Timing, opening: Opening, sampler: Sampler | RemoteSampler, seconds: float
    ) -> Facts:
        """What changes in a verified variant's status, given its last checked call made again."""
        checked = f"first {self._shared_steps(opening)[-1]} calls"
        unrepeatable = {"detail": ", ".join(filter(None, (timing.detail, checked)))}
        if (repeats := sampler.run("close")) is None:
            return unrepeatable
        before = opening.results[max(opening.results)]
        if not (mismatch := self._change(repeats.late, before, repeats.start)):
            return {}
        # State that we cannot see, such as a place in the data, changes every repeat.
        steady = (_agree(repeats.early, other, repeats.start) for other in (before, repeats.late))
        if not (self.constant or any(steady)):
            return unrepeatable
        # A schedule changes the results too, but then the reference's as well, once it has come as far.
        control = None
        with suppress(Exception):  # the reference's failure is not this variant's
            control = self.reference.run("close", repeats.calls, seconds)
        expected = self.expected[max(self.expected)]
        if not control or any(
            self._change(x, expected, control.start) for x in (control.early, control.late)
        ):
            return unrepeatable
        # What a step does only now and then, the reference may have missed.
        if control.calls != repeats.calls and not self._change(
            sampler.run("close").late, before, repeats.start
        ):
            return unrepeatable
        if self.constant or control.calls >= repeats.calls:
            return _wrong(f"after {repeats.calls:,} calls", mismatch)
        detail = f"its results changed within {repeats.calls:,} calls, too many for the reference to make"
        return {"status": "unchecked", "detail": detail}

    def _shared_steps(self, opening: Opening) -> list[int]:
        return sorted(opening.results.keys() & self.expected.keys() - {0})

    def _check_step(self, results: dict[int, Any], step: int) -> Agreement:
        got, expected = results[step], self.expected[step]
        limits = replace(self.limits, steps=max(step, self.limits.steps))
        if step > self.steps and not self.constant:
            rtol = limits.rtol and max(limits.rtol, min(_DRIFT * limits.rtol, LOOSEST_LIMIT))
            limits = replace(limits, rtol=rtol, slack=_DRIFT)
        if self.custom:
            try:
                return _ask(self.custom, got, expected)
            except AssertionError:
                if step <= self.steps or self.constant:
                    raise

        def check(limits: Limits) -> Agreement:
            agreement = check_values(got, expected, limits)
            if 0 in results and 0 in self.expected:
                check_updates(got, expected, (results[0], self.expected[0]), limits)
            if step > 1:  # weights that are returned, and so were first seen after one call
                start = _large_tensors(results[1]), self.expected[1]
                check_updates(got, expected, start, replace(limits, slack=_DRIFT))
            return agreement

        return self._in_the_precision_used(check, limits)

    def _change(self, late: Any, before: Any, start: Any) -> AssertionError | None:
        def check(limits: Limits) -> Agreement:
            agreement = check_values(late, before, limits)
            check_updates(late, before, (start, start), limits)
            return agreement

        try:
            if self.custom:
                _ask(self.custom, late, before)
            else:
                self._in_the_precision_used(check, self.limits)
        except AssertionError as mismatch:
            return None if _agree(late, before, start) else mismatch
        return None

    def _in_the_precision_used(self, check: Callable[[Limits], Agreement], limits: Limits) -> Agreement:
        """A float64 result that was computed from coarser values is only as precise as they are."""
        try:
            return check(limits)
        except Mismatch:
            results = [leaf for _, leaf in leaves(self.expected[1]) if isinstance(leaf, Leaf)]
            if limits.precision or not any(leaf.precision == "float64" for leaf in results):
                raise
            return check(replace(limits, precision=self._precision_used))

    @cached_property
    def _precision_used(self) -> str | None:
        with suppress(Exception):  # a reference that cannot be counted is held to its results' precision
            return self.reference.run("coarsest_arithmetic")
        return None


def _ask(check: Callable[[Any, Any], object], got: Any, expected: Any) -> Agreement:
    passed = check(plain(got), plain(expected))
    if passed is not None and not passed:
        raise AssertionError("the check returned False")
    if isinstance(passed, Agreement):
        return passed
    return Agreement(sum(leaf is not None for _, leaf in leaves(expected)), 0.0)


def _agree(got: Any, expected: Any, start: Any = None) -> bool:
    """Whether one variant's results are the same twice: exactly, or with a `start`, within rounding."""
    try:
        check_values(got, expected, Limits(rtol=None if start else 0.0))
        check_updates(got, expected, (start, start), Limits())
    except Mismatch:
        return False
    return True


def _large_tensors(result: Any) -> Any:
    if isinstance(result, dict):
        return {key: _large_tensors(item) for key, item in result.items()}
    if isinstance(result, list):
        return list(map(_large_tensors, result))
    return result if isinstance(result, Leaf) and result.array.size >= _FEWEST_ELEMENTS_THAT_MOVE else None


def _wrong(when: str, mismatch: AssertionError) -> Facts:
    detail = f"{when}, {' '.join(str(mismatch).split())}"
    return {"status": "wrong", "detail": detail, "error": getattr(mismatch, "error", None)}
