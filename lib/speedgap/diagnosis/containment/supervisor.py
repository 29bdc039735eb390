"""Judges the system calls of a script and its children: whom they talk to, and which files they change.

It sees what Landlock cannot: permissions, times, whose a port is, and that something was refused at all.
"""

import ctypes
import errno
import os
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from speedgap.diagnosis.containment import seccomp
from speedgap.diagnosis.containment.network import Network
from speedgap.diagnosis.containment.refusals import NETWORK, WRITE
from speedgap.diagnosis.containment.seccomp import Request, Trap
from speedgap.diagnosis.containment.setup import OVERLAY, Setup, is_within

_SHARED_MEMORY, _WORKING_FOLDER, _NO_FOLLOW, _LONGEST_PATH = "/dev/shm", -100, 0x100, 4096
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MESSAGE = struct.Struct("PI52x")  # the receiver's address and its length, in one of `sendmmsg`'s messages


class _Path(NamedTuple):
    """Which arguments name a file."""

    text: int | None
    folder: int | None = None  # a descriptor, to which the text is relative
    follows: bool = False  # a link
    flags: int | None = None  # which may say not to follow it
    exists: bool | None = True  # what the call needs to succeed; None if either will do


_NAMED, _ENTRY, _OPENED = _Path(0, follows=True), _Path(0), _Path(None, 0, follows=True)
_FILE_CALLS: dict[str, tuple[_Path, ...]] = {
    **dict.fromkeys(("open", "creat"), (_Path(0, follows=True, exists=None),)),
    "openat": (_Path(1, 0, follows=True, exists=None),),
    **dict.fromkeys(("mkdir", "mknod"), (_Path(0, exists=False),)),
    **dict.fromkeys(("mkdirat", "mknodat"), (_Path(1, 0, exists=False),)),
    "symlink": (_Path(1, exists=False),),
    "symlinkat": (_Path(2, 1, exists=False),),
    "link": (_ENTRY, _Path(1, exists=False)),
    "linkat": (_Path(1, 0), _Path(3, 2, exists=False)),
    "rename": (_ENTRY, _Path(1, exists=None)),
    **dict.fromkeys(("renameat", "renameat2"), (_Path(1, 0), _Path(3, 2, exists=None))),
    **dict.fromkeys(("unlink", "rmdir", "lchown", "lsetxattr", "lremovexattr"), (_ENTRY,)),
    "unlinkat": (_Path(1, 0),),
    **dict.fromkeys(("truncate", "chmod", "chown", "utime", "utimes", "setxattr", "removexattr"), (_NAMED,)),
    **dict.fromkeys(("fchmod", "fchown", "fsetxattr", "fremovexattr"), (_OPENED,)),
    **dict.fromkeys(("fchmodat", "futimesat"), (_Path(1, 0, follows=True),)),
    **dict.fromkeys(("setxattrat", "removexattrat"), (_Path(1, 0, follows=True, flags=2),)),
    **dict.fromkeys(("fchmodat2", "utimensat"), (_Path(1, 0, follows=True, flags=3),)),
    "fchownat": (_Path(1, 0, follows=True, flags=4),),
}


def submit(setup: Setup) -> int | None:
    """Make this thread's calls wait for a `Supervisor`, which needs the descriptor that is returned."""
    traps = [] if setup.allow_network else [Trap("connect"), Trap("sendto", 4, 2**64 - 1)]
    if setup.mode == OVERLAY:
        # Its namespaces are guard enough. The questions only tell which line wanted the network.
        return seccomp.install(traps, absent=()) if traps else None
    traps += [] if setup.allow_network else [Trap("sendmsg"), Trap("sendmmsg")]
    only_writing = {"open": Trap("open", 1, _WRITING), "openat": Trap("openat", 2, _WRITING)}
    traps += [only_writing.get(name, Trap(name)) for name in _FILE_CALLS]
    return seccomp.install(traps, absent=("io_uring_setup", "openat2"))


class Supervisor:
    def __init__(self, setup: Setup, descriptor: int, report: Callable[[str], None]) -> None:
        self.setup, self.report = setup, report
        self.listener = seccomp.Listener(descriptor)
        self.network = Network(setup)
        self.shared_memory: set[str] = set()  # what the run has made there

    def serve_one(self) -> None:
        with suppress(FileNotFoundError):
            request = self.listener.receive()
            try:
                error = (
                    self._judge_files(request) if request.name in _FILE_CALLS else self._judge_peers(request)
                )
            except (OSError, OverflowError, struct.error):
                error = errno.EPERM  # what cannot be read cannot be allowed
            self.listener.answer(request, error)

    def _judge_peers(self, request: Request) -> int:
        for address in _addresses(request):
            if self.network.is_open(address):
                continue
            if not self.network.may_have_server(address):
                return errno.ECONNREFUSED
            self.report(NETWORK)
            return errno.ENETUNREACH
        return 0

    def _judge_files(self, request: Request) -> int:
        for named in _FILE_CALLS[request.name]:
            path = _resolve(request, named)
            exists = os.path.lexists(path)
            if named.exists not in (None, exists):
                return 0  # the call fails by itself, with the error that its caller expects
            if os.path.dirname(path) == _SHARED_MEMORY and not exists:
                self.shared_memory.add(path)
            if not self._is_writable(path):
                if path != self.setup.canary:
                    self.report(WRITE)
                return errno.EROFS
        return 0

    def _is_writable(self, path: str) -> bool:
        if is_within(path, self.setup.scratch):
            return True
        if is_within(path, _SHARED_MEMORY):
            return is_within(path, *self.shared_memory)
        return is_within(path, "/dev", "/proc")


def _resolve(request: Request, named: _Path) -> str:
    arguments, caller = request.arguments, f"/proc/{request.thread}"
    pointer = 0 if named.text is None else arguments[named.text]
    text = os.fsdecode(request.read(pointer, _LONGEST_PATH).partition(b"\0")[0]) if pointer else ""
    folder = _WORKING_FOLDER if named.folder is None else ctypes.c_int(arguments[named.folder]).value
    path = os.path.join(f"{caller}/cwd" if folder == _WORKING_FOLDER else f"{caller}/fd/{folder}", text)
    for own, callers in (("/proc/self", caller), ("/dev/fd", f"{caller}/fd")):
        path = callers + path.removeprefix(own) if is_within(path, own) else path
    follows = named.follows and not (named.flags and arguments[named.flags] & _NO_FOLLOW)
    parent, name = os.path.split(path.rstrip("/"))
    if follows or not text or name in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(parent), name)


def _addresses(request: Request) -> Iterator[str | tuple[str, int]]:
    """As Python's sockets write them. Other families, such as the kernel's netlink, reach no server."""
    arguments = request.arguments
    spans: list[tuple[int, ...]] = [arguments[4:6] if request.name == "sendto" else arguments[1:3]]
    if request.name in ("sendmsg", "sendmmsg"):
        count = ctypes.c_uint(arguments[2]).value if request.name == "sendmmsg" else 1
        starts = (arguments[1] + _MESSAGE.size * index for index in range(count))
        spans = [struct.unpack("PI", request.read(start, struct.calcsize("PI"))) for start in starts]
    for pointer, length in spans:
        raw = request.read(pointer, min(ctypes.c_uint(length).value, 128)) if pointer else b""
        family, port = struct.unpack("H", raw[:2].ljust(2, b"\0"))[0], int.from_bytes(raw[2:4], "big")
        if family in (socket.AF_INET, socket.AF_INET6):
            yield socket.inet_ntop(family, raw[4:8] if family == socket.AF_INET else raw[8:24]), port
        elif family == socket.AF_UNIX and raw[2:3] == b"\0":
            yield os.fsdecode(raw[2:])
        elif family == socket.AF_UNIX:
            yield os.path.join(f"/proc/{request.thread}/cwd", os.fsdecode(raw[2:].partition(b"\0")[0]))
