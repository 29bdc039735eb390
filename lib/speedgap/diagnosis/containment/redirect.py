"""Sends writes to a shadow folder from inside the process, for systems that allow no overlay."""

import errno
import io
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from speedgap.diagnosis.child.imports import is_user_file, when_imported
from speedgap.diagnosis.containment import kernel
from speedgap.diagnosis.containment.shadow import Shadow
from speedgap.diagnosis.containment.writers import PYTHON, WRITERS, Access
from speedgap.patching import rebind, wrap

skipped_commands: list[str] = []
_state = threading.local()


@contextmanager
def _real_files() -> Iterator[None]:
    before, _state.real = getattr(_state, "real", False), True
    try:
        yield
    finally:
        _state.real = before


class _Listing:
    """What `os.scandir` returns: an iterator that is also a context manager."""

    def __init__(self, entries: list[Any]) -> None:
        self.entries = iter(entries)

    def __next__(self) -> Any:
        return next(self.entries)

    def __iter__(self) -> "_Listing":
        return self

    def close(self, *_: object) -> None:
        pass

    __enter__, __exit__ = __iter__, close


class _Redirector:
    def __init__(self, shadow: Shadow) -> None:
        self.shadow = shadow

    def concerns(self, path: Any) -> bool:
        if getattr(_state, "real", False) or not isinstance(path, str | bytes | os.PathLike):
            return False
        text = os.fsdecode(path)
        with _real_files():
            return text not in ("", ":memory:") and "://" not in text and not self.shadow.is_exempt(text)

    def translate(self, accesses: tuple[Access, ...], function: Any, /, *args: Any, **options: Any) -> Any:
        values, given = list(args), {}
        for index, name, how in accesses:
            path: Any = values[index] if index < len(values) else options.get(name)
            if not self.concerns(path):
                continue
            method = how if isinstance(how, str) else how(*args, **options)
            if any(value is not None for key, value in options.items() if key.endswith("dir_fd")):
                _refuse_relative(path, method)
                continue
            moved = self.moved(path, method)
            given[os.fsencode(moved)] = os.fsdecode(path)
            if index < len(values):
                values[index] = moved
            else:
                options[name] = moved
        result = function(*values, **options)
        # A checkpoint's writer returns the path that it was given, which the script may go on to use.
        returned = result.numpy() if type(result).__name__ == "EagerTensor" else result
        return given.get(os.fsencode(returned), result) if isinstance(returned, str | bytes) else result

    def moved(self, path: Any, method: str) -> Any:
        with _real_files():
            found = getattr(self.shadow, method)(os.fsdecode(path))
            if not found.startswith(self.shadow.root) and os.path.lexists(found) == os.path.lexists(path):
                return path  # a plain read, whose errors should name the script's own path
        return os.fsencode(found) if isinstance(path, bytes) else found

    def remove(self, function: Any, path: Any, *args: Any, **options: Any) -> Any:
        if not self.concerns(path):
            with _real_files():
                return function(path, *args, **options)
        if options.get("dir_fd") is not None:
            _refuse_relative(path, "remove")
        forgiven = [OSError] if options.get("ignore_errors") or any(args[:1]) else []
        with _real_files(), suppress(*forgiven):
            if function.__name__ in ("remove", "unlink") and _is_folder(self.shadow.entry(os.fsdecode(path))):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
            if function.__name__ == "rmdir" and self.shadow.entries(os.fsdecode(path)):
                raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
            self.shadow.remove(os.fsdecode(path))

    def scan(self, function: Any, path: Any = ".") -> Any:
        if isinstance(path, bytes) or not self.concerns(path):
            return function(path)
        with _real_files():
            entries = self.shadow.entries(os.fsdecode(path))
        return _Listing(entries) if function.__name__ == "scandir" else [entry.name for entry in entries]

    def audit(self, event: str, arguments: Any) -> None:
        """Refuses a write that reached Python's own file layer without passing through here."""
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and self.concerns(arguments[0])
        if writes and not os.fsdecode(arguments[0]).startswith(self.shadow.root):
            raise PermissionError(errno.EPERM, "this way of writing is not contained", arguments[0])

    def install(self, table: dict[str, tuple[Access, ...] | None], module: Any) -> None:
        for name, accesses in table.items():
            wrap(module, name, partial(self.translate, accesses) if accesses else self.remove)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _refuse_relative(path: Any, method: str) -> None:
    if method not in ("read", "entry"):
        raise PermissionError(errno.EPERM, "a write relative to a folder's descriptor is not contained", path)


def redirect_writes(scratch: str, folder: str) -> None:
    import multiprocessing.spawn

    redirector = _Redirector(Shadow(scratch, os.path.join(folder, "files")))
    before = [(module, dict(vars(module))) for module in (io, os, shutil)]
    for name, table in PYTHON.items():
        redirector.install(table, sys.modules[name])
    for name in ("listdir", "scandir"):
        wrap(os, name, redirector.scan)
    swaps = [(old, getattr(module, name)) for module, names in before for name, old in names.items()]
    rebind([(old, new) for old, new in swaps if old is not new], lambda name: name not in ("_io", "posix"))
    for name, table in WRITERS.items():
        when_imported(name, partial(redirector.install, table))
    # A spawned worker unpickles this before it imports the script.
    again = _Call(redirect_writes, (scratch, folder))
    wrap(multiprocessing.spawn, "get_preparation_data", lambda get, name: get(name) | {"speedgap": again})
    if kernel.landlock_version():
        with _real_files():
            kernel.forbid_writes(but=[scratch, "/dev", "/proc"])
    else:
        sys.addaudithook(redirector.audit)
        wrap(os, "system", lambda run, command: run(_harmless(command)))
        wrap(
            subprocess.Popen, "__init__", lambda run, self, args, *a, **k: run(self, _harmless(args), *a, **k)
        )


class _Call:
    def __init__(self, function: Callable[..., None], arguments: tuple[str, ...]) -> None:
        self.reduced = function, arguments

    def __reduce__(self) -> Any:
        return self.reduced


def _harmless(command: Any) -> Any:
    """Nothing contains another program here, so the script's own commands are not run."""
    frame: Any = sys._getframe(1)
    while frame.f_globals["__name__"].partition(".")[0] in ("speedgap", "subprocess", "os"):
        frame = frame.f_back
    if not is_user_file(frame.f_code.co_filename):
        return command
    skipped_commands.append(command if isinstance(command, str) else " ".join(map(str, command)))
    return "true"
