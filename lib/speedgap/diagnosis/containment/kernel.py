"""Linux system calls that Python 3.11 lacks. The numbered ones are the same on every architecture."""

import ctypes
import os
import struct
import sys
from typing import Any

_LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 444, 445, 446
_CHILD_SUBREAPER, _NO_NEW_PRIVILEGES = 36, 38
# Writing, removing and making anything; later versions add renaming, then truncating.
_LANDLOCK_WRITES = {1: 0x1FF2, 2: 0x3FF2, 3: 0x7FF2}
_LANDLOCK_SIGNALS, _FIRST_VERSION_WITH_SIGNALS = 2, 6


def call(name: str, *arguments: Any) -> int:
    values = [
        ctypes.c_long(x) if isinstance(x, int) else os.fsencode(x) if isinstance(x, str) else x
        for x in arguments
    ]
    result = getattr(ctypes.CDLL(None, use_errno=True), name)(*values)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def adopt_orphans() -> bool:
    """Have every descendant stay one, however it detaches itself. False where the system cannot."""
    try:
        return sys.platform == "linux" and call("prctl", _CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    except OSError:
        return False


def forbid_new_privileges() -> None:
    """`sudo` would step outside every guard."""
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)


def landlock_version() -> int:
    try:
        return call("syscall", _LANDLOCK_CREATE, None, 0, 1) if sys.platform == "linux" else 0
    except OSError:
        return 0


def forbid_writes(but: list[str]) -> None:
    """Have the kernel refuse this process and its children any write outside these folders, and signals."""
    if not (version := landlock_version()):
        raise OSError("this kernel offers no Landlock")
    _restrict(_LANDLOCK_WRITES[min(version, 3)], but)


def forbid_signals() -> None:
    """Where the kernel can, so that a script's `pkill tensorboard` ends only what the script started."""
    if landlock_version() >= _FIRST_VERSION_WITH_SIGNALS:
        _restrict(0, [])


def _restrict(access: int, but: list[str]) -> None:
    scopes = _LANDLOCK_SIGNALS if landlock_version() >= _FIRST_VERSION_WITH_SIGNALS else 0
    rules = call("syscall", _LANDLOCK_CREATE, struct.pack("3Q", access, 0, scopes), 24, 0)
    for path in but:
        folder = os.open(path, os.O_RDONLY)
        call("syscall", _LANDLOCK_ADD, rules, 1, struct.pack("=Qi", access, folder), 0)
        os.close(folder)
    forbid_new_privileges()
    call("syscall", _LANDLOCK_RESTRICT, rules, 0)
    os.close(rules)
