"""Keeps a signal's handler from seeing a trial's state, and its exception from being taken for ours."""

import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

# What the host program's own arithmetic, look-ups and PyTorch kernels raise, and all the code that they run.
_HOST_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    NameError,
    RuntimeError,
    TypeError,
    ValueError,
    Warning,
)
_HOST_PACKAGES = {"speedgap", "numpy", "torch", *sys.stdlib_module_names}
# Its handler reports a worker that has died.
_DATA_LOADING = "torch.utils.data"

# As in the kernel, a signal that comes again while it waits is handled once.
_waiting: dict[int, tuple[Any, Any]] = {}


class _Delivered(BaseException):
    """Carries a handler's exception past the engine's own `except Exception`."""


@contextmanager
def held() -> Iterator[None]:
    """Python's handlers run when the block ends, or where it calls `deliver`."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    if any(isinstance(handler, _Postponed) for handler in handlers.values()):
        yield
        return
    try:
        with ExitStack() as exits:
            exits.callback(_run_waiting)
            for number, handler in handlers.items():
                if callable(handler):
                    exits.callback(_reinstate, number, handler)
                    signal.signal(number, _Postponed(handler))
            yield
    except _Delivered as delivered:
        error = delivered.args[0]
    else:
        return
    raise error


def deliver() -> None:
    """Run the handlers that are waiting. Call it where the user's state is as the user left it."""
    if threading.current_thread() is threading.main_thread():
        try:
            _run_waiting()
        except Exception as error:
            raise _Delivered(error) from None


def came_from_outside(error: BaseException) -> bool:
    """Whether a signal or another thread raised `error` into a replay, which itself runs no user code."""
    homes = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return not isinstance(error, _HOST_ERRORS) or any(
        home.partition(".")[0] not in _HOST_PACKAGES or home.startswith(_DATA_LOADING) for home in homes
    )


class _Postponed:
    def __init__(self, handler: Any) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: Any) -> None:
        _waiting[number] = self.handler, frame


def _reinstate(number: int, handler: Any) -> None:
    # A handler that was delivered may have installed another.
    if isinstance(signal.getsignal(number), _Postponed):
        signal.signal(number, handler)


def _run_waiting() -> None:
    with ExitStack() as exits:
        while _waiting:
            number, (handler, frame) = _waiting.popitem()
            exits.callback(handler, number, frame)
