"""A private view of the machine: its files read-only under layers that take the writes, and no network."""

import fcntl
import os
import socket
import stat
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from speedgap.diagnosis.containment import layers
from speedgap.diagnosis.containment.kernel import call
from speedgap.diagnosis.containment.network import SYSTEM_SOCKETS
from speedgap.diagnosis.containment.setup import Setup, is_within

_NEW_MOUNTS, _NEW_IPC, _NEW_USER, _NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x40000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _HERE, _WHOLE_TREE = 442, -100, 0x8000
_SET_FLAGS, _SET_ADDRESS, _SET_MASK, _UP = 0x8914, 0x8916, 0x891C, 1
_SYSTEM = {"/dev", "/proc", "/run", "/sys"}
_SHARED_MEMORY = "/dev/shm"


def mount_overlays(setup: Setup, prove: Callable[[], None]) -> bool:
    """Whether the working folder got an overlay. Raises OSError where namespaces are forbidden.

    `prove` is called while everything is read-only, before the overlays make writes seem to succeed.
    """
    working, sockets = os.getcwd(), _sockets(setup)
    _leave_namespaces(_NEW_MOUNTS | _NEW_IPC | _NEW_NETWORK * (not setup.allow_network))
    if not setup.allow_network:
        _start_loopback(setup.addresses)
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    mounts = {partition.mountpoint for partition in psutil.disk_partitions(all=True)}
    call("mount", setup.scratch, setup.scratch, None, _BIND, None)
    _set_read_only("/", True, _WHOLE_TREE)
    _set_read_only(setup.scratch, False)
    _set_read_only("/proc", False)
    prove()
    with _handle(setup.scratch) as scratch, _handle(setup.folder) as run, _sorting_out(sockets, setup):
        os.makedirs(f"{run}/layers/memory")
        call("mount", "tmpfs", f"{run}/layers/memory", "tmpfs", 0, None)
        _cover(_SHARED_MEMORY, f"{run}/layers/memory", setup.places)
        for index, path in enumerate(list(_without_mounts("/", mounts))):
            with suppress(OSError):  # what cannot be covered stays read-only
                _cover(path, f"{run}/layers/{index}", setup.places)
                layers[f"{setup.folder}/layers/{index}/upper"] = path
        call("mount", scratch, setup.scratch, None, _BIND, None)
    os.chdir(working)
    return is_within(working, _SHARED_MEMORY, *layers.values())


def _leave_namespaces(kinds: int) -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        call("unshare", kinds)
    except PermissionError:
        call("unshare", _NEW_USER | kinds)
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)


def _start_loopback(addresses: tuple[str, ...]) -> None:
    """It also gets the machine's own addresses, for workers that find each other by the host's name."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        for number, address in enumerate(addresses):
            for request, value in ((_SET_ADDRESS, address), (_SET_MASK, "255.255.255.255")):
                with suppress(OSError):  # such as for an address of IPv6
                    fields = f"lo:{number}".encode(), socket.AF_INET, socket.inet_aton(value)
                    fcntl.ioctl(control, request, struct.pack("16sH2x4s16x", *fields))


def _set_read_only(path: str, read_only: bool, flags: int = 0) -> None:
    attributes = struct.pack("4Q", read_only, not read_only, 0, 0)
    call("syscall", _MOUNT_SETATTR, _HERE, path, flags, attributes, len(attributes))


@contextmanager
def _handle(path: str) -> Iterator[str]:
    """A name that still works once an overlay hides the path, and has no comma to upset mount options."""
    descriptor = os.open(path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _sockets(setup: Setup) -> set[str]:
    """The kernel's list lacks those with a relative name, or from a container, so likely places are added."""
    lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()
    paths = {"".join(line.split(maxsplit=7)[7:]) for line in lines}
    for folder in ("/tmp", *setup.places) if setup.allow_network else ():
        with suppress(OSError):
            paths |= {e.path for e in os.scandir(folder) if not (e.is_file() or e.is_dir())}
    return {os.path.realpath(path) for path in paths if path.startswith("/")}


@contextmanager
def _sorting_out(sockets: set[str], setup: Setup) -> Iterator[None]:
    """An overlay cuts off the sockets under it. Put back those that are allowed, and hide all the others."""
    with ExitStack() as handles:
        sources = {}
        for path in sockets:
            with suppress(OSError):
                if stat.S_ISSOCK(os.stat(path).st_mode):
                    allowed = setup.allow_network or is_within(path, *SYSTEM_SOCKETS)
                    sources[path] = handles.enter_context(_handle(path)) if allowed else os.devnull
        yield
        for path, source in sources.items():
            with suppress(OSError):
                call("mount", source, path, None, _BIND, None)


def _without_mounts(path: str, mounts: set[str]) -> Iterator[str]:
    """The largest folders with nothing mounted inside them, which an overlay would hide."""
    if not any(mount != path and is_within(mount, path) for mount in mounts):
        yield path
        return
    with suppress(OSError):
        for entry in list(os.scandir(path)):
            if entry.path not in _SYSTEM and entry.is_dir(follow_symlinks=False):
                yield from _without_mounts(entry.path, mounts)


def _cover(path: str, layer: str, places: tuple[str, ...]) -> None:
    os.makedirs(f"{layer}/work")
    # Only root can copy another owner's folder into a layer, so the way to each likely place is made ahead.
    ways = {way for place in places for way in (Path(place), *Path(place).parents)}
    for way in sorted({Path(path)} | {way for way in ways if way.is_relative_to(path)}):
        copy = Path(layer, "upper", way.relative_to(path))
        copy.mkdir()
        copy.chmod(way.stat().st_mode | stat.S_IRWXU)
    with _handle(path) as lower:
        options = f"lowerdir={lower},upperdir={layer}/upper,workdir={layer}/work,userxattr"
        call("mount", "overlay", path, "overlay", 0, options)
