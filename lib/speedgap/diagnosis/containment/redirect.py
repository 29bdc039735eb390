"""Sends Python's writes to a shadow folder from inside the process, where no overlay takes them."""

import errno
import glob
import hashlib
import io
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from speedgap.diagnosis.child.imports import is_user_file, when_imported
from speedgap.diagnosis.containment import layers, refusals
from speedgap.diagnosis.containment.setup import UNCONTAINED, Setup
from speedgap.diagnosis.containment.shadow import Shadow
from speedgap.diagnosis.containment.writers import PYTHON, WRITERS, Access
from speedgap.patching import rebind, wrap

_state = threading.local()


@contextmanager
def _real_files() -> Iterator[None]:
    before, _state.real = getattr(_state, "real", False), True
    try:
        yield
    finally:
        _state.real = before


class _Entry:
    """A folder's entry under the script's own path, wherever it really lies."""

    def __init__(self, folder: str, entry: os.DirEntry[str]) -> None:
        self.path, self._entry = os.path.join(folder, entry.name), entry

    def __fspath__(self) -> str:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)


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
        if function.__name__ == "listdir":
            return [entry.name for entry in entries]
        return _Listing([_Entry(os.fspath(path), entry) for entry in entries])

    def working_folder(self, getcwd: Any) -> str:
        """It lies in the shadow folder if the script made it."""
        return getcwd() if getattr(_state, "real", False) else getcwd().removeprefix(self.shadow.root)

    def open_database(self, connect: Any, database: Any, *args: Any, **options: Any) -> Any:
        """SQLite also takes a path inside a URI, and may keep the latest changes in a second file."""
        is_uri = isinstance(database, str) and database.startswith("file:") and options.get("uri")
        path, query = (
            (unquote(urlsplit(database).path), urlsplit(database).query) if is_uri else (database, "")
        )
        if self.concerns(path) and "mode=memory" not in query:
            log, copied = f"{os.fsdecode(path)}-wal", self.moved(path, "read") != path
            if os.path.exists(log) and not copied:
                self.moved(log, "update")
            reads = "mode=ro" in query and not os.path.exists(log)
            database = self.moved(path, "read" if reads else "update")
            database = f"file:{quote(database)}?{query}" if is_uri else database
        return connect(database, *args, **options)

    def reach_socket(self, function: Any, own: socket.socket, address: Any) -> Any:
        """A socket's path must be short, so the shadow folder holds only a link to it."""
        is_path = own.family == socket.AF_UNIX and os.fsdecode(address)[:1] != "\0"
        if not (is_path and self.concerns(address)):
            return function(own, address)
        if function.__name__ != "bind":
            return function(own, self.moved(address, "read"))
        link = os.fsencode(self.moved(address, "create"))
        short = os.path.join(tempfile.gettempdir(), hashlib.sha256(link).hexdigest()[:12])
        with _real_files():
            with suppress(FileNotFoundError):
                os.unlink(short)
            os.symlink(short, link)
        return function(own, short)

    def audit(self, event: str, arguments: Any) -> None:
        """Refuses a write that reached Python's own file layer without passing through here."""
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and self.concerns(arguments[0])
        if writes and not (
            os.fsdecode(arguments[0]).startswith(self.shadow.root) or os.path.isdir(arguments[0])
        ):
            raise PermissionError(errno.EPERM, "this way of writing is not contained", arguments[0])

    def install(self, table: dict[str, tuple[Access, ...] | None], module: Any) -> None:
        for name, accesses in table.items():
            wrap(module, name, partial(self.translate, accesses) if accesses else self.remove)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _refuse_relative(path: Any, method: str) -> None:
    if method not in ("read", "entry"):
        raise PermissionError(errno.EPERM, "a write relative to a folder's descriptor is not contained", path)


def redirect_writes(setup: Setup) -> None:
    redirector = _Redirector(Shadow(setup.scratch, os.path.join(setup.folder, "files")))
    layers[redirector.shadow.root] = ""
    before = [(module, dict(vars(module))) for module in (io, os, shutil)]
    for name, table in PYTHON.items():
        redirector.install(table, sys.modules[name])
    for name in ("listdir", "scandir"):
        wrap(os, name, redirector.scan)
    wrap(os, "getcwd", redirector.working_folder)
    swaps = [(old, getattr(module, name)) for module, names in before for name, old in names.items()]
    _replace_everywhere([(old, new) for old, new in swaps if old is not new])
    for name in ("bind", "connect", "connect_ex"):
        wrap(socket.socket, name, redirector.reach_socket)
    for name, table in WRITERS.items():
        when_imported(name, partial(redirector.install, table))
    for name in ("sqlite3", "sqlite3.dbapi2"):  # the first has its own copy, if it was imported already
        when_imported(name, lambda sqlite: wrap(sqlite, "connect", redirector.open_database))
    if setup.mode == UNCONTAINED and not setup.supervised:
        sys.addaudithook(redirector.audit)
        wrap(os, "system", lambda run, command: run(_skipped(setup)))
        wrap(subprocess.Popen, "__init__", partial(_start_unless_risky, setup))


def _replace_everywhere(swaps: list[tuple[Any, Any]]) -> None:
    """Python's own library also keeps these functions in sets, in classes and as default arguments."""
    rebind(swaps, lambda name: name not in ("_io", "posix"))
    new_by_id = {id(old): new for old, new in swaps}
    for able in (os.supports_follow_symlinks, os.supports_effective_ids):
        able |= {new for old, new in swaps if old in able}
    for owner in (x for module in (glob, tempfile) for x in vars(module).values() if isinstance(x, type)):
        for name, member in list(vars(owner).items()):
            if isinstance(member, staticmethod) and id(member.__func__) in new_by_id:
                setattr(owner, name, staticmethod(new_by_id[id(member.__func__)]))
            elif isinstance(member, FunctionType) and member.__defaults__:
                member.__defaults__ = tuple(new_by_id.get(id(x), x) for x in member.__defaults__)


def _start_unless_risky(
    setup: Setup, start: Any, process: Any, args: Any, *more: Any, **options: Any
) -> None:
    """Nothing contains another program here, so only libraries' helpers and this same Python are run."""
    frame: Any = sys._getframe(1)
    plumbing = ("speedgap", "subprocess", "os", "asyncio")
    while frame.f_back and frame.f_globals["__name__"].partition(".")[0] in plumbing:
        frame = frame.f_back
    in_a_pool = frame.f_globals["__name__"].startswith(("concurrent.futures", "multiprocessing.pool"))
    is_python = isinstance(args, list | tuple) and args[0] == sys.executable
    risky = options.get("shell") or in_a_pool or is_user_file(frame.f_code.co_filename)
    start(process, _skipped(setup) if risky and not is_python else args, *more, **options)


def _skipped(setup: Setup) -> str:
    """A command that does nothing, to run instead."""
    refusals.record_here(setup.folder, refusals.COMMAND)
    return "true"
