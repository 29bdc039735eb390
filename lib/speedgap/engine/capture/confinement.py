"""Stops a trial before any of the user's code runs for real.

The interpreter follows the user's functions. One that is reached any other way, as a callback of PyTorch's or
through an operator, would have effects that nothing undoes, and read state that nothing watches.
"""

import gc
import os
import sys
import threading
import types
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch

import speedgap
from speedgap.engine.trace import Unsupported


def _folder_of(module: types.ModuleType) -> str:
    return os.path.dirname(module.__file__ or "") + os.sep


LIBRARY_PLACES = [*map(_folder_of, (torch, np, speedgap)), "<frozen "]
_USERS_PLACES = (_folder_of(speedgap) + "questions",)
_STANDARD_LIBRARY = _folder_of(os)
# PyTorch's Python code calls into these.
_HELPERS = ("sympy", "typing_extensions", "optree")


class _Strayed(BaseException):
    """No `except Exception` on the way out may stop it."""


@cache
def _is_library_file(file: str) -> bool:
    if file.startswith(tuple(LIBRARY_PLACES)):
        return not file.startswith(_USERS_PLACES)
    _, installed, package = file.rpartition("-packages" + os.sep)
    return package.startswith(_HELPERS) if installed else file.startswith(_STANDARD_LIBRARY)


def is_library_code(function: Any) -> bool:
    """By where the code is, because a decorator copies the name and module of what it wraps."""
    return isinstance(function, types.FunctionType) and _is_library_file(function.__code__.co_filename)


def _is_generated(frame: types.FrameType) -> bool:
    """A method that `dataclass` or `namedtuple` wrote."""
    of_named_tuple = frame.f_globals.get("__name__", "").startswith("namedtuple_")
    return of_named_tuple or frame.f_code.co_qualname.startswith("__create_fn__")


class _Sentry:
    def __init__(self) -> None:
        self.excused = 0  # imports under way

    def on_call(self, frame: types.FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if code.co_name == "_find_and_load" and _is_library_file(code.co_filename):
            # An import may go through any installed hook.
            self.excused, frame.f_trace_lines = self.excused + 1, False
            return self.on_return
        if not (_is_library_file(code.co_filename) or self.excused or _is_generated(frame)):
            raise _Strayed(code.co_qualname)
        return None

    def on_return(self, frame: types.FrameType, event: str, _: Any) -> Any:
        self.excused -= event == "return"
        return self.on_return


@contextmanager
def no_user_code() -> Iterator[None]:
    with ExitStack() as exits:
        if gc.isenabled():  # a collection would run the user's finalizers here
            exits.callback(gc.enable)
            gc.disable()
        exits.callback(sys.settrace, sys.gettrace())
        sys.settrace(_Sentry().on_call)
        try:
            yield
        except _Strayed as strayed:
            reason = (
                f"{strayed} is called by code that cannot be followed; call it directly, or outside the step"
            )
            raise Unsupported(reason) from None


class _Listener:
    """Stands for the pattern in a warnings filter, and matches whatever this thread warns of."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()
        self.heard: list[str] = []

    def match(self, message: str) -> bool:
        if mine := threading.get_ident() == self.thread:
            self.heard.append(message)
        return mine


@contextmanager
def no_warnings() -> Iterator[None]:
    """`catch_warnings` would also take other threads' warnings, and show those already seen once more."""
    listener, filters = _Listener(), warnings.filters
    entry = ("ignore", listener, Warning, None, 0)
    filters.insert(0, entry)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        listener.thread = None
        with suppress(ValueError):
            filters.remove(entry)  # type: ignore[attr-defined]
    if listener.heard:
        raise Unsupported(f"a replay would drop its warning, {listener.heard[0]!r}; fix what it warns of")
