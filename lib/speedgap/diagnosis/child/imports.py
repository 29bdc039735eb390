"""Tells the user's files from libraries, keeps imports off the clock, and acts when a library arrives."""

import glob
import importlib._bootstrap
import os
import site
import sys
import sysconfig
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from importlib.machinery import SourceFileLoader
from itertools import takewhile
from types import CodeType, ModuleType
from typing import Any

import speedgap
from speedgap.diagnosis.child.clock import clock
from speedgap.patching import wrap

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), *speedgap.__path__)
)
# A run's own folders, where compilers leave the code that they write.
_GENERATED = tuple(
    os.path.join(os.environ[name], "")
    for name in ("SPEEDGAP_SCRATCH", "SPEEDGAP_TEMPORARY")
    if name in os.environ
)
_waiting: defaultdict[str, list[Callable[[Any], None]]] = defaultdict(list)
_depth = 0


@cache
def _holds_packages(folder: str) -> bool:
    """As after `pip install --target`."""
    return bool(glob.glob("*.dist-info", root_dir=folder))


@cache
def is_user_file(path: str) -> bool:
    installed = "/site-packages/" in path or "/dist-packages/" in path
    if not os.path.isabs(path) or installed or path.startswith(_LIBRARIES + _GENERATED):
        return False
    return not any(path.startswith(os.path.join(home, "")) and _holds_packages(home) for home in sys.path[1:])


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _waiting[name].append(action)


def _is_for_the_engine(name: str) -> bool:
    """Its imports, and theirs, are a cost of `accelerate`, so they stay on the clock."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    importers = takewhile(lambda frame: not is_user_file(frame.f_code.co_filename), frames)
    names = (name, *(str(frame.f_globals.get("__name__")) for frame in importers))
    return any(name.startswith("speedgap.engine") for name in names)


def _load(load: Any, name: str, *args: Any) -> Any:
    global _depth
    timed = threading.current_thread() is threading.main_thread() and (
        _depth > 0 or not _is_for_the_engine(name)
    )
    fresh = name not in sys.modules
    _depth += timed
    try:
        with clock.held(timed):
            module = load(name, *args)
            for action in _waiting.pop(name, ()) if fresh else ():
                action(module)
            return module
    finally:
        _depth -= timed


wrap(importlib._bootstrap, "_find_and_load", _load)


def load_user_modules(compile_file: Callable[[str], CodeType], names: dict[str, Any]) -> None:
    """The user's modules come from `compile_file`, start with `names`, and run on the clock."""

    def execute(original: Any, loader: SourceFileLoader, module: ModuleType) -> None:
        global _depth
        if not is_user_file(loader.path):
            return original(loader, module)
        code, depth, _depth = compile_file(loader.path), _depth, 0
        vars(module).update(names)
        try:
            with clock.held(-depth):
                exec(code, vars(module))
        finally:
            _depth = depth

    wrap(SourceFileLoader, "exec_module", execute)
