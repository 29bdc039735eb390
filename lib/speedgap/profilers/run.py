"""Runs a callable with and without a profiler."""

import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from speedgap.profilers.results import Profile, Recording
from speedgap.timing.sampling import calibrate, settle, time_calls

# The module, the raw file's name, and the most calls worth recording: traces grow with every operation.
_TOOLS = {
    "cprofile": ("python", "profile.prof", 100_000),
    "torch": ("pytorch", "trace.json", 50),
    "tensorflow": ("tensorflow", "trace.json", 50),
}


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
    module, file_name, most_calls = _TOOLS[tool]
    profiler = import_module(f"speedgap.profilers.{module}")
    path = Path(path or Path(tempfile.mkdtemp(prefix="speedgap-"), file_name)).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    settle()
    first_call = time_calls(call, 1)
    if calls is None:
        fitting, plain_seconds = calibrate(call, seconds, first_call)
        calls = min(fitting, most_calls)
    else:
        plain_seconds = time_calls(call, calls) / calls
    elapsed, rows, boxes, gpu = Recording(*profiler.record(call, calls, path))
    ranked = tuple(sorted(rows, key=lambda row: -row.self_seconds))
    return Profile(tool, ranked, tuple(boxes), calls, plain_seconds, elapsed / calls, path, gpu)
