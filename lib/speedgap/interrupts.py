"""Putting off Ctrl-C, or a notebook's stop button, for work that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def uninterrupted() -> Iterator[None]:
    """An interrupt takes effect when the block ends. A large import that is stopped stays broken."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    frames = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])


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
