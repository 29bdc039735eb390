"""Whether a patched run gave the original's results, judged by their snapshots and printed numbers."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from speedgap.checks.equality import TOLERANCES, Mismatch, check_equal
from speedgap.diagnosis.child.state import WEIGHTS
from speedgap.diagnosis.records import END, Observation

# Past this many steps, training may have amplified rounding into any difference at all.
_STRICT_PASSES = 16
_LIMIT = 10 * TOLERANCES["float32"]
# Rounding grows by degrees. A difference that leaps further between two snapshots is a change.
_STEEPEST_GROWTH, _ROUNDING = 3e4, 1e-9
_NUMBER = re.compile(r"(?<![\w.])-?\d+\.?(\d*)(?:e([-+]?\d+))?|\b(?:nan|inf)\b")
_TIMES = re.compile(
    r"\d[\d.:,]*\s*(?:[mµun]?s|secs?|seconds?|min\w*|\w*/s(?:ec)?|[KMG]i?B)\b"
    r"|(?:time|elapsed|took|eta|speed|throughput|duration|fps)\w*\W+[\d.:]+|\d+:\d\d[\d:.]*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Verdict:
    same: bool
    difference: float | None  # the largest relative error seen, or None if nothing could be compared
    detail: str


def _error(got: object, expected: object) -> float:
    try:
        return check_equal(got, expected, rtol=math.inf, atol=1e-9).error
    except Mismatch:
        return math.inf


def _lines(run: Observation, passes: int) -> list[str]:
    """Without times and progress bars, which a faster run is meant to change."""
    text = run.printed[: run.snapshots[passes].printed].decode(errors="replace")
    lines = (line for line in text.replace("\r\n", "\n").split("\n") if not re.search("[\r\b━]", line))
    return [_TIMES.sub("", line) for line in lines]


def _printed_error(got: str, expected: str) -> float:
    if got == expected:
        return 0.0
    ours, theirs = list(_NUMBER.finditer(got)), list(_NUMBER.finditer(expected))
    if len(ours) != len(theirs):
        return math.inf
    errors = [0.0]
    for a, b in zip(ours, theirs, strict=True):
        last_digit = 10.0 ** (min(int(b[2] or 0), 300) - len(b[1])) if b[1] else 0.0
        if a[0] != b[0] and not abs(float(a[0]) - float(b[0])) <= 1.01 * last_digit:
            errors.append(_error(float(a[0]), float(b[0])))
    return max(errors)


def _errors(
    run: Observation, first: Observation, second: Observation, passes: int
) -> Iterator[tuple[str, float]]:
    """Whatever differs between two runs of the original, such as a clock's reading, is left out."""
    ours, theirs, again = (each.snapshots[passes] for each in (run, first, second))
    for name, value in theirs.values.items():
        if name in ours.values and name in again.values:
            steady = _error(again.values[name], value) <= (_LIMIT / 10 if name.startswith(WEIGHTS) else 0)
            if steady:
                yield re.sub(r" \([\d, ]*\)$", "", name), _error(ours.values[name], value)
            elif name.startswith(WEIGHTS) and passes == 1:
                yield name, math.nan
    if theirs.generators == again.generators != ours.generators:
        yield "the random generators' state", math.inf
    got, expected, repeated = (_lines(each, passes) for each in (run, first, second))
    if len(expected) == len(repeated) != len(got):
        yield "the number of printed lines", math.inf
    elif len(expected) == len(repeated):
        lines = [
            (a, b) for a, b, c in zip(got, expected, repeated, strict=True) if b == c and _NUMBER.search(b)
        ]
        yield from (("the printed output", _printed_error(a, b)) for a, b in lines)


def verify(run: Observation, first: Observation, second: Observation) -> Verdict:
    """`first` and `second` are two runs of the original."""
    expected = first.snapshots.keys() & second.snapshots.keys()
    if END in expected and END not in run.snapshots:
        return Verdict(False, None, "it did not reach the end of the script")
    drift, largest, compared, agreed, fault = 0.0, 0.0, False, 0, ""
    for passes in sorted(expected & run.snapshots.keys(), key=lambda passes: (passes == END, passes)):
        errors = list(_errors(run, first, second, passes))
        if any(math.isnan(error) for _, error in errors):
            return Verdict(False, None, "two runs of the original differ, so nothing can be checked")
        name, error = max(errors, key=lambda pair: pair[1], default=("", 0.0))
        weights = max((error for name, error in errors if name.startswith(WEIGHTS)), default=0.0)
        late = passes == END or passes > _STRICT_PASSES
        gradual = drift > _ROUNDING and weights <= _STEEPEST_GROWTH * drift and math.isfinite(error)
        amplified = late and gradual and agreed > 0 and weights > _LIMIT / 100
        if error > (_LIMIT / 10 if passes == 1 else _LIMIT) and not amplified and not fault:
            when = {END: "by the end", 1: "in the first step"}.get(passes, f"within {passes:,} steps")
            fault = f"{name} changed {when}"
        finite = [error for _, error in errors if math.isfinite(error)]
        drift, largest, compared = weights, max([largest, *finite]), compared or bool(errors)
        agreed = passes if largest <= _LIMIT else agreed
    if not compared:
        return Verdict(False, None, "the script leaves no weights, variables or printed numbers to compare")
    if fault:
        return Verdict(False, largest, f"{fault}; relative differences reach {largest:.1e}")
    if largest > _LIMIT:
        return Verdict(
            True, largest, f"same for {agreed:,} steps, after which rounding grows to {largest:.1e}"
        )
    return Verdict(True, largest, f"same results, within {largest:.1e}" if largest else "identical results")
