"""Putting off Ctrl-C and other signals, for work that must not be left half done or seen half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

# As in the kernel, a signal that comes again while it waits is handled once.
_waiting: dict[int, tuple[Any, Any]] = {}


class _Delivered(BaseException):
    """Carries a handler's exception past any `except Exception` inside the block."""


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Signals take effect when the block ends, or where it calls `deliver_signals`."""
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


def deliver_signals() -> None:
    """Run the handlers that are waiting. Call it where the user's state is as the user left it."""
    if threading.current_thread() is threading.main_thread():
        try:
            _run_waiting()
        except Exception as error:
            raise _Delivered(error) from None


@contextmanager
def entered_whole(manager: AbstractContextManager[T]) -> Iterator[T]:
    """`with manager`, where an interrupt can stop the block, but neither the entry nor the exit."""
    stack = ExitStack()
    try:
        with uninterrupted():
            entered = stack.enter_context(manager)
        yield entered
    finally:
        with uninterrupted():
            stack.close()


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
