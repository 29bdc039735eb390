"""Runs a callable with and without a profiler."""

import itertools
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from speedgap.checks.work import watch
from speedgap.interrupts import uninterrupted
from speedgap.optional import require
from speedgap.profilers.results import Profile
from speedgap.timing.sampling import calibrate, settle, time_calls

# The module, the raw file's name, and the most calls worth recording: traces grow with every operation.
_TOOLS = {
    "cprofile": ("python", "profile.prof", 100_000),
    "torch": ("pytorch", "trace.json", 50),
    "tensorflow": ("tensorflow", "trace.json", 50),
}
# A trace takes about ten kilobytes for each, so this many need about a gigabyte.
MOST_OPERATIONS = 100_000
_QUICKEST_OPERATION_SECONDS = 1e-6


class _TooMany(BaseException):
    """Not an `Exception`, which the profiled code might catch."""


def _operations_in(call: Callable[[], object], tool: str) -> int:
    """Count one call's operations, and stop it as soon as there are too many."""
    counter = itertools.count(1)

    def count(_: object) -> None:
        if next(counter) > MOST_OPERATIONS:
            raise _TooMany

    with suppress(_TooMany), watch(tool, count):
        call()
    return max(1, next(counter) - 1)


def profile(
    call: Callable[[], object],
    tool: str = "cprofile",
    *,
    calls: int | None = None,
    seconds: float = 0.2,
    path: str | Path | None = None,
) -> Profile:
    """Profile `calls` warm calls, by default about `seconds` of them.

    The raw file goes to `path`, or else to a temporary folder that is kept.
    """
    if tool not in _TOOLS:
        raise ValueError(f"unknown tool {tool!r}: choose from {list(_TOOLS)}")
    if not callable(call):
        raise TypeError(f"profile needs a callable without arguments, got a {type(call).__name__}")
    if calls is not None and calls < 1:
        raise ValueError(f"calls must be at least 1, got {calls}")
    if tool == "tensorflow":
        require("this profiler", tool)
    module, file_name, most_calls = _TOOLS[tool]
    with uninterrupted():
        profiler = import_module(f"speedgap.profilers.{module}")
    path = Path(path or Path(tempfile.mkdtemp(prefix="speedgap-"), file_name)).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    settle()
    first_call = time_calls(call, 1)
    fewest = calls or 1
    if calls is None:
        fitting, plain_seconds = calibrate(call, seconds, first_call)
        calls = min(fitting, most_calls)
    else:
        plain_seconds = time_calls(call, calls) / calls
    if tool != "cprofile" and calls * plain_seconds > MOST_OPERATIONS * _QUICKEST_OPERATION_SECONDS:
        calls = min(calls, MOST_OPERATIONS // _operations_in(call, tool))
    if calls < fewest:
        subject = f"{fewest:,} such calls make" if fewest > 1 else "one call makes"
        raise ValueError(
            f"{subject} over {MOST_OPERATIONS:,} operations, which is too many to trace: "
            "profile one step, pass fewer `calls`, or use tool='cprofile'"
        )
    elapsed, rows, boxes, gpu = profiler.record(call, calls, path)
    ranked = tuple(sorted(rows, key=lambda row: -row.self_seconds))
    return Profile(tool, ranked, tuple(boxes), calls, plain_seconds, elapsed / calls, path, gpu)
