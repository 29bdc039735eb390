"""A private view of the file system: all of it read-only, under layers that take the writes."""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from speedgap.diagnosis.containment.kernel import call

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _HERE, _WHOLE_TREE = 442, -100, 0x8000
_SYSTEM = {"/dev", "/proc", "/run", "/sys"}
_SHARED_MEMORY = "/dev/shm"


def mount_overlays(scratch: str, folder: str) -> None:
    """Raises OSError where namespaces are forbidden, or the working folder cannot be covered."""
    working = os.getcwd()
    _leave_namespace()
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    mounts = {partition.mountpoint for partition in psutil.disk_partitions(all=True)}
    call("mount", scratch, scratch, None, _BIND, None)
    _set_read_only("/", True, _WHOLE_TREE)
    _set_read_only(scratch, False)
    _set_read_only("/proc", False)
    # Handles still reach the scratch folder once an overlay hides its path.
    kept, layers = _handle(scratch), _handle(folder)
    os.mkdir(f"{layers}/memory")
    call("mount", "tmpfs", f"{layers}/memory", "tmpfs", 0, None)
    covered = []
    for index, path in enumerate([_SHARED_MEMORY, *_without_mounts("/", mounts)]):
        with suppress(OSError):  # what cannot be covered stays read-only
            _cover(path, f"{layers}/memory/0" if path == _SHARED_MEMORY else f"{layers}/{index}")
            covered.append(path)
    if not all(any(map(Path(path).is_relative_to, covered)) for path in (working, _SHARED_MEMORY)):
        raise OSError("the working folder cannot be covered")
    call("mount", kept, scratch, None, _BIND, None)
    os.chdir(working)


def _leave_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        call("unshare", _NEW_MOUNTS)
    except PermissionError:
        call("unshare", _NEW_USER | _NEW_MOUNTS)
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)


def _set_read_only(path: str, read_only: bool, flags: int = 0) -> None:
    attributes = struct.pack("4Q", read_only, not read_only, 0, 0)
    call("syscall", _MOUNT_SETATTR, _HERE, path, flags, attributes, len(attributes))


def _handle(path: str) -> str:
    """A name without the commas and colons that mount options cannot hold."""
    return f"/proc/self/fd/{os.open(path, os.O_RDONLY)}"


def _without_mounts(path: str, mounts: set[str]) -> Iterator[str]:
    """The largest folders with nothing mounted inside them, which an overlay would hide."""
    if not any(mount != path and Path(mount).is_relative_to(path) for mount in mounts):
        yield path
        return
    with suppress(OSError):
        for entry in list(os.scandir(path)):
            if entry.path not in _SYSTEM and entry.is_dir(follow_symlinks=False):
                yield from _without_mounts(entry.path, mounts)


def _cover(path: str, layer: str) -> None:
    for part in ("upper", "work"):
        os.makedirs(f"{layer}/{part}")
    options = f"lowerdir={_handle(path)},upperdir={layer}/upper,workdir={layer}/work,userxattr"
    call("mount", "overlay", path, "overlay", 0, options)
