"""Writing files that other processes may be reading."""

import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """A reader, or a run that is killed, finds either the old file or the new one.

    Links are followed, and permissions kept. What cannot be replaced by a twin is written in place: a device,
    a pipe, a file with several names or another owner, or one in a folder that takes no new file.
    """
    if (stream := _own_stream(path)) is not None:
        with open(stream, "wb", closefd=False) as file:
            file.write(content)
    elif not _replace(path, content):
        path.write_bytes(content)


def _own_stream(path: Path) -> int | None:
    """Opening /dev/stdout anew would erase what has been printed, if that is going to a file."""
    for stream in (1, 2):
        with suppress(OSError):
            if path.is_symlink() and os.path.samestat(path.stat(), os.fstat(stream)):
                return stream
    return None


def _replace(path: Path, content: bytes) -> bool:
    old, target = path.stat() if path.exists() else None, Path(os.path.realpath(path))
    if old and not (stat.S_ISREG(old.st_mode) and old.st_nlink <= 1):
        return False
    if target.is_symlink() or (
        old and not (os.access(target, os.W_OK) and os.access(target.parent, os.W_OK))
    ):
        return False  # a loop of links, or a protected file: writing in place reports it
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as folder:
        draft = Path(folder, target.name)
        draft.write_bytes(content)
        if old and not _make_twin(draft, target):
            return False
        try:
            os.replace(draft, target)
        except OSError:  # it is mounted by itself, as in a container, or Windows has it open
            return False
    return True


def _make_twin(draft: Path, original: Path) -> bool:
    ours, theirs = draft.stat(), original.stat()
    try:
        if (ours.st_uid, ours.st_gid) != (theirs.st_uid, theirs.st_gid):
            os.chown(draft, theirs.st_uid, theirs.st_gid)
        shutil.copystat(original, draft)  # with any access control list
        os.utime(draft)
    except OSError:
        return False
    return True
