"""Linux system calls that Python 3.11 lacks. The numbered ones are the same on every architecture."""

import ctypes
import os
import struct
import sys
from typing import Any

_LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT, _NO_NEW_PRIVILEGES = 444, 445, 446, 38
# Writing, removing and making anything; later versions add renaming, then truncating.
_LANDLOCK_WRITES = {1: 0x1FF2, 2: 0x3FF2, 3: 0x7FF2}


def call(name: str, *arguments: Any) -> int:
    values = [ctypes.c_long(x) if isinstance(x, int) else x and os.fsencode(x) for x in arguments]
    result = getattr(ctypes.CDLL(None, use_errno=True), name)(*values)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def landlock_version() -> int:
    try:
        return call("syscall", _LANDLOCK_CREATE, None, 0, 1) if sys.platform == "linux" else 0
    except OSError:
        return 0


def forbid_writes(but: list[str]) -> None:
    """Have the kernel refuse this process and its children any write outside these folders."""
    access = _LANDLOCK_WRITES[min(landlock_version(), 3)]
    rules = call("syscall", _LANDLOCK_CREATE, struct.pack("Q", access), 8, 0)
    for path in but:
        folder = os.open(path, os.O_RDONLY)
        call("syscall", _LANDLOCK_ADD, rules, 1, struct.pack("=Qi", access, folder), 0)
        os.close(folder)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", _LANDLOCK_RESTRICT, rules, 0)
    os.close(rules)
