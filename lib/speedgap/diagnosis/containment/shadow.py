"""A copy-on-write view of the file system, kept by translating paths."""

import errno
import glob
import os
import shutil
from contextlib import suppress
from pathlib import Path

_LARGEST_COPY_BYTES = 2**30


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


class Shadow:
    """Each method takes the script's path. What the script wrote is under `root`, at its absolute path."""

    def __init__(self, scratch: str, root: str) -> None:
        self.scratch, self.root = scratch, root
        self.deleted: set[str] = set()
        os.makedirs(root, exist_ok=True)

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

    def _is_hidden(self, real: str) -> bool:
        return any(real == gone or real.startswith(gone + "/") for gone in self.deleted)

    def _find(self, real: str) -> str:
        copy = self.root + real
        if self._is_hidden(real):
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
            if os.lstat(found).st_size > _LARGEST_COPY_BYTES:
                raise OSError(errno.EFBIG, "opened for writing, and too large to protect by copying", path)
            shutil.copy2(found, copy, follow_symlinks=False)
        return copy

    def move(self, path: str) -> str:
        """The copy that a rename may take away."""
        copy = self.update(path, follow=False)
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
        found = {e.name: e for e in listed if not self._is_hidden(os.path.join(real, e.name))}
        with suppress(OSError):
            written = list(os.scandir(self.root + real))
            found |= {e.name: e for e in written if e.name not in found or not e.is_dir()}
        return list(found.values())
