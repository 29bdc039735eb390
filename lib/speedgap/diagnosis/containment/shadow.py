"""A copy-on-write view of the file system, kept by translating paths."""

import errno
import glob
import os
import shutil
from contextlib import suppress
from pathlib import Path


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def require_room(size: int, path: str, scratch: str) -> None:
    """Protecting a file by copying it must not fill the disk."""
    if size > shutil.disk_usage(scratch).free / 2:
        raise OSError(errno.EFBIG, "too large to protect by copying; set TMPDIR to a roomier folder", path)


class _Deleted:
    """The paths that the script has deleted, kept in a file so that all of its processes agree."""

    def __init__(self, file: str) -> None:
        self.descriptor = os.open(file, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self.paths: set[str] = set()
        self.bytes_read = 0

    def __del__(self) -> None:
        with suppress(OSError):
            os.close(self.descriptor)

    def add(self, path: str) -> None:
        os.write(self.descriptor, os.fsencode(path) + b"\0")

    def covers(self, path: str) -> bool:
        start = self.bytes_read
        news = os.pread(self.descriptor, os.fstat(self.descriptor).st_size - start, start)
        self.paths.update(map(os.fsdecode, news.split(b"\0")[:-1]))
        self.bytes_read = start + news.rfind(b"\0") + 1
        while self.paths and path not in self.paths and path != "/":
            path = os.path.dirname(path)
        return path in self.paths


class Shadow:
    """Each method takes the script's path. What the script wrote is under `root`, at its absolute path."""

    def __init__(self, scratch: str, root: str) -> None:
        self.scratch, self.root = scratch, root
        os.makedirs(root, exist_ok=True)
        self.deleted = _Deleted(f"{root}.deleted")

    def resolve(self, path: str, follow: bool = True) -> str:
        """The absolute path that the script means, after real links and those that it made itself."""
        folder, name = os.path.split(path.rstrip("/") or "/")
        if not follow and name not in ("", ".", ".."):
            return os.path.join(self.resolve(folder), name)
        real = os.path.realpath(path).removeprefix(self.root) or "/"
        return os.path.realpath(self.root + real).removeprefix(self.root) or "/"

    def is_exempt(self, path: str) -> bool:
        if path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/"):
            return True
        real = os.path.realpath(path) + "/"
        return real.startswith(self.scratch + "/") and not real.startswith(self.root + "/")

    def _find(self, real: str) -> str:
        copy = self.root + real
        if self.deleted.covers(real):
            return copy
        # A folder that exists on both sides is the real one, so that native readers find its files.
        return copy if os.path.lexists(copy) and not (os.path.isdir(real) and os.path.isdir(copy)) else real

    def read(self, path: str, follow: bool = True) -> str:
        return self._find(self.resolve(path, follow))

    def entry(self, path: str) -> str:
        return self.read(path, follow=False)

    def prefix(self, path: str) -> str:
        """For a checkpoint, whose files only start with the path."""
        return self.pattern(f"{path}.index").removesuffix(".index")

    def pattern(self, path: str) -> str:
        real = self.resolve(path)
        return self.root + real if glob.glob(glob.escape(self.root) + real) else real

    def write(self, path: str, follow: bool = True) -> str:
        real = self.resolve(path, follow)
        if not os.path.isdir(self._find(os.path.dirname(real))):
            raise _error(errno.ENOENT, path)
        os.makedirs(os.path.dirname(self.root + real), exist_ok=True)
        return self.root + real

    def overwrite(self, path: str) -> str:
        if os.path.isdir(self.read(path)):
            raise _error(errno.EISDIR, path)
        return self.write(path)

    def target(self, path: str) -> str:
        return self.write(path, follow=False)

    def create(self, path: str) -> str:
        if os.path.lexists(self.entry(path)):
            raise _error(errno.EEXIST, path)
        return self.target(path)

    def tree(self, path: str) -> str:
        """For writers that make the folders they need."""
        copy = self.root + self.resolve(path)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        return copy

    def update(self, path: str, follow: bool = True) -> str:
        """For a change that keeps the old content."""
        found, copy = self.read(path, follow), self.write(path, follow)
        if found != copy and os.path.isdir(found):
            os.makedirs(copy, exist_ok=True)
        elif found != copy and os.path.lexists(found):
            require_room(os.lstat(found).st_size, path, self.scratch)
            shutil.copy2(found, copy, follow_symlinks=False)
        return copy

    def update_entry(self, path: str) -> str:
        return self.update(path, follow=False)

    def move(self, path: str) -> str:
        """The copy that a rename may take away."""
        copy = self.update_entry(path)
        if os.path.isdir(copy) and not os.path.islink(copy):
            for entry in self.entries(path):
                self.move(os.path.join(path, entry.name))
        self.deleted.add(self.resolve(path, follow=False))
        return copy

    def remove(self, path: str) -> None:
        if not os.path.lexists(self.entry(path)):
            raise _error(errno.ENOENT, path)
        real = self.resolve(path, follow=False)
        self.deleted.add(real)
        copy = Path(self.root + real)
        shutil.rmtree(copy) if copy.is_dir() and not copy.is_symlink() else copy.unlink(missing_ok=True)

    def entries(self, path: str) -> list[os.DirEntry[str]]:
        real = self.resolve(path)
        listed = os.scandir(path if self._find(real) == os.path.realpath(path) else self._find(real))
        found = {e.name: e for e in listed if not self.deleted.covers(os.path.join(real, e.name))}
        with suppress(OSError):
            written = list(os.scandir(self.root + real))
            found |= {e.name: e for e in written if e.name not in found or not e.is_dir()}
        return list(found.values())
