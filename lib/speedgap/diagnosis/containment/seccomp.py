"""Has Linux pause a process at chosen system calls, until another process has said yes or no."""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from speedgap.diagnosis.containment import kernel

# The mark that each processor's calls carry, and its column of `_NUMBERS`.
_PROCESSORS = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "seccomp": (317, 277),
    "connect": (42, 203),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "open": (2, None),
    "creat": (85, None),
    "openat": (257, 56),
    "truncate": (76, 45),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "rmdir": (84, None),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "lchown": (94, None),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "setxattrat": (463, 463),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "removexattrat": (466, 466),
    "io_uring_setup": (425, 425),
    "openat2": (437, 437),
}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_AT, _MARK_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _ASK, _FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
_SET_FILTER = 1
# Without the first, kernels before 5.16 slow all of a filtered process's arithmetic against Spectre.
_KEEP_SPECULATION, _NEW_LISTENER, _SINCE_5_7, _IGNORE_SIGNALS = 4, 8, 16, 32
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_REQUEST = struct.Struct("QIIiIQ6Q")


class Trap(NamedTuple):
    """A call to ask about: always, or only if one of `bits` is set in that argument."""

    name: str
    argument: int = 0
    bits: int = 0


class Request(NamedTuple):
    id: int
    thread: int
    name: str
    arguments: tuple[int, ...]

    def read(self, address: int, size: int) -> bytes:
        """From the caller's memory."""
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)


def _numbers() -> dict[str, int]:
    column = _PROCESSORS[os.uname().machine][1]
    return {name: number for name, row in _NUMBERS.items() if (number := row[column]) is not None}


def _instructions(traps: Iterable[Trap], absent: Iterable[str]) -> Iterator[tuple[int, int, int, int]]:
    """Each is an operation, how many to skip if it holds and if it does not, and a constant."""
    numbers = _numbers()
    yield _LOAD, 0, 0, _MARK_AT
    yield _IF_EQUAL, 1, 0, _PROCESSORS[os.uname().machine][0]
    yield _RETURN, 0, 0, _FAIL | errno.ENOSYS  # a 32-bit program, whose calls have other numbers
    yield _LOAD, 0, 0, _NUMBER_AT
    for name in absent:
        yield _IF_EQUAL, 0, 1, numbers[name]
        yield _RETURN, 0, 0, _FAIL | errno.ENOSYS
    for name, argument, bits in (trap for trap in traps if trap.name in numbers):
        yield _IF_EQUAL, 0, 6 if bits else 1, numbers[name]
        if bits:
            yield _LOAD, 0, 0, _ARGUMENTS_AT + 8 * argument
            yield _IF_ANY_BIT, 3, 0, bits & 0xFFFFFFFF
            yield _LOAD, 0, 0, _ARGUMENTS_AT + 8 * argument + 4
            yield _IF_ANY_BIT, 1, 0, bits >> 32
            yield _RETURN, 0, 0, _ALLOW
        yield _RETURN, 0, 0, _ASK
    yield _RETURN, 0, 0, _ALLOW


def _can_be_read_by_parent() -> bool:
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    return not scope.exists() or int(scope.read_text()) < 2


def install(traps: Iterable[Trap], absent: Iterable[str]) -> int | None:
    """For this thread and all it starts. Returns the descriptor on which requests arrive, if Linux can.

    The `absent` calls fail as on an old kernel, so that programs fall back on those that are trapped.
    """
    if os.uname().sysname != "Linux" or os.uname().machine not in _PROCESSORS or not _can_be_read_by_parent():
        return None
    program = [struct.pack("HBBI", *instruction) for instruction in _instructions(traps, absent)]
    code = ctypes.create_string_buffer(b"".join(program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    for newer in (_IGNORE_SIGNALS, _SINCE_5_7):
        with suppress(OSError):
            kernel.forbid_new_privileges()
            flags = _KEEP_SPECULATION | _NEW_LISTENER | newer
            return kernel.call("syscall", _numbers()["seccomp"], _SET_FILTER, flags, header)
    return None


class Listener:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.names = {number: name for name, number in _numbers().items()}

    def receive(self) -> Request:
        """Like `answer`, it raises FileNotFoundError if the caller has died."""
        fields = _REQUEST.unpack(self._exchange(_RECEIVE, bytes(_REQUEST.size)))
        return Request(fields[0], fields[1], self.names[fields[3]], fields[6:])

    def answer(self, request: Request, error: int) -> None:
        """The call fails with that errno, or goes ahead if it is 0."""
        self._exchange(_SEND, struct.pack("QqiI", request.id, 0, -error, 0 if error else _CONTINUE))

    def _exchange(self, operation: int, message: bytes) -> bytes:
        while True:
            with suppress(InterruptedError):
                return fcntl.ioctl(self.descriptor, operation, message)
