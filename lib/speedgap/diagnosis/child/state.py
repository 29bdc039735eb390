"""Makes a script's runs repeatable, and takes snapshots of what it has produced."""

import atexit
import hashlib
import os
import pickle
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from speedgap.diagnosis.child.contents import Reader
from speedgap.diagnosis.child.imports import is_user_file, when_imported
from speedgap.diagnosis.child.written import written_files
from speedgap.diagnosis.records import Snapshot
from speedgap.patching import wrap

# Snapshots on the way read a part of each long sequence and large array, and the last ones far more.
_IN_PASSING, _THOROUGH = Reader(64, 2**20), Reader(4096, 2**26)
_MOST_LOGGED_WRITES = 100_000


def seed_generators() -> None:
    """A script's own seeds come later, and so win."""

    def seed_numpy(module: Any) -> None:
        module.seed(0)
        module.bit_generator.randbits = random.Random(0).getrandbits  # the source for `default_rng()`

    random.seed(0)
    when_imported("numpy.random", seed_numpy)
    when_imported("torch", lambda torch: torch.manual_seed(0))
    when_imported("tensorflow", lambda tf: tf.random.set_seed(0))


def _is_the_users(frame: FrameType) -> bool:
    return is_user_file(frame.f_code.co_filename)


class _Clock:
    """Unlike a function, and like the clock that it replaces, it does not become a method in a class."""

    def __init__(self, clock: Callable[[], Any], rate: float) -> None:
        self.clock, self.rate, self.start, self.__name__ = clock, rate, clock(), clock.__name__

    def __call__(self) -> Any:
        now = self.clock()
        caller = sys._getframe().f_back
        changed = self.start + type(now)((now - self.start) * self.rate)
        return changed if caller and _is_the_users(caller) else now


def set_clock_rate(rate: float) -> None:
    """For the user's own code. Whatever then changes is a time, even one too coarse to vary by itself."""
    for name in ("time", "perf_counter", "monotonic", "process_time"):
        for unit in ("", "_ns"):
            setattr(time, name + unit, _Clock(getattr(time, name + unit), rate))


class _Tee:
    """Standard error, noting what the script itself prints or logs, and no library's warnings."""

    def __init__(self, stream: Any, writes: list[str]) -> None:
        self._stream, self._writes = stream, writes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            module = str(frame.f_globals.get("__name__"))
            if module.partition(".")[0] not in ("logging", "loguru"):
                # A compiled step's printing is done for it by the engine.
                own = _is_the_users(frame) or module.startswith("speedgap.engine") or module == "None"
                if own and len(self._writes) < _MOST_LOGGED_WRITES:
                    self._writes.append(text)
                break
        return self._stream.write(text)


class Witness:
    """Made before the script starts."""

    def __init__(self, script: dict[str, Any]) -> None:
        self.script = script
        self.frames: list[FrameType] = []  # a frame that is held keeps its variables after it returns
        self.logged: list[str] = []
        self.at_exit: list[Callable[[], Any]] = []
        sys.stderr = _Tee(sys.stderr, self.logged)
        wrap(atexit, "register", self._register)

    def _register(self, register: Any, function: Any, /, *args: Any, **options: Any) -> Any:
        if not _is_the_users(sys._getframe(2)):
            return register(function, *args, **options)
        self.at_exit.append(partial(function, *args, **options))
        return function

    def run_exit_handlers(self) -> None:
        while self.at_exit:
            with suppress(Exception):  # as Python does
                self.at_exit.pop()()

    def _variables(self) -> Iterator[tuple[str, str, Any]]:
        scopes: dict[str, Any] = {"": self.script}
        for name, module in list(sys.modules.items()):
            if type(module) is ModuleType and is_user_file(vars(module).get("__file__") or ""):
                scopes |= {name: vars(module)} if vars(module) is not self.script else {}
        for frame in self.frames:
            if frame.f_locals is not frame.f_globals:
                scopes[frame.f_code.co_qualname] = frame.f_locals
        for scope, variables in scopes.items():
            for name, value in list(variables.items()):
                if name.isidentifier() and name != "_" and not name.startswith("__"):
                    yield scope, name, value

    def snapshot(self, steps: int, thorough: bool) -> Snapshot:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        running = list(filter(_is_the_users, frames))
        self.frames = running or self.frames
        sys.__stdout__.flush()  # type: ignore[union-attr]
        taken = Snapshot({}, _generators(), os.fstat(1).st_size, "".join(self.logged), steps=steps)
        for scope, name, value in self._variables():
            with suppress(Exception):  # such as a tensor on the meta device
                taken.variables[scope, name] = (_THOROUGH if thorough else _IN_PASSING).read(value)
        self.frames = running  # at the end, this closes the files that only those frames held
        taken.files = written_files() if thorough else {}
        return taken


def _generators() -> str:
    states: list[Any] = [random.getstate()]
    if numpy := sys.modules.get("numpy.random"):
        states.append(numpy.get_state())
    if torch := sys.modules.get("torch"):
        states.append(torch.get_rng_state().numpy().tobytes())
    return hashlib.sha256(pickle.dumps(states)).hexdigest()
