"""Makes containment invisible to Python code, in the script's process and in every Python that it starts."""

import errno
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import speedgap
from speedgap.diagnosis.child.clock import clock
from speedgap.diagnosis.child.imports import when_imported
from speedgap.diagnosis.containment.setup import LARGE_MAP_FILE, Setup
from speedgap.diagnosis.containment.shadow import require_room
from speedgap.patching import wrap

_LARGE_BYTES = 2**26
# It runs in whatever Python the script starts, and then makes way for the one that it hides.
_SITE_CUSTOMIZE = """\
import sys

sys.path[:] = [entry for entry in sys.path if entry != {folder!r}]
this = sys.modules.pop(__name__)
try:
    import sitecustomize
except ImportError:
    sys.modules[__name__] = this
if sys.prefix == {prefix!r}:
    sys.path.insert(0, {home!r})
    import speedgap
    del sys.path[0]
    from speedgap.diagnosis.containment.adapters import Setup, adapt
    adapt({setup!r})
"""


def adapt_python_children(setup: Setup) -> None:
    """Workers of spawn, forkserver and joblib start afresh, and may open files before any hook of theirs."""
    folder, home = Path(setup.folder, "site"), Path(speedgap.__file__).parent.parent
    folder.mkdir()
    text = _SITE_CUSTOMIZE.format(folder=str(folder), prefix=sys.prefix, home=str(home), setup=setup)
    (folder / "sitecustomize.py").write_text(text, encoding="utf-8")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def adapt(setup: Setup) -> None:
    if not setup.allow_network and not setup.supervised:
        from speedgap.diagnosis.containment.network import guard_python_sockets

        guard_python_sockets(setup)
    if setup.redirects:
        from speedgap.diagnosis.containment.redirect import redirect_writes

        redirect_writes(setup)
    else:
        for name in ("rename", "replace"):
            wrap(os, name, partial(_rename, setup))
    for function in vars(os).values():
        if hasattr(function, "__wrapped__") and function.__module__ == "posix":
            function.__module__ = "os"  # where pickle finds it, as for `pool.map(os.remove, files)`
    wrap(shutil, "rmtree", partial(_remove_tree, f"{setup.folder}/tmp"))
    when_imported("numpy", lambda numpy: wrap(numpy.memmap, "__new__", partial(_map, setup)))


def _rename(setup: Setup, rename: Any, src: Any, dst: Any, **options: Any) -> None:
    """An overlay cannot rename an older folder, or move anything to another overlay."""
    try:
        return rename(src, dst, **options)
    except OSError as error:
        if error.errno != errno.EXDEV or any(value is not None for value in options.values()):
            raise
    source, target = Path(os.fsdecode(src)), Path(os.fsdecode(dst))
    is_folder = source.is_dir() and not source.is_symlink()
    with clock.held(), tempfile.TemporaryDirectory(dir=target.parent) as beside:
        files = source.rglob("*") if is_folder else [source]
        require_room(sum(file.lstat().st_size for file in files), str(source), setup.scratch)
        draft = Path(beside, "draft")
        if is_folder:
            shutil.copytree(source, draft, symlinks=True)
        else:
            shutil.copy2(source, draft, follow_symlinks=False)
        rename(draft, target)
        shutil.rmtree(source) if is_folder else source.unlink()


def _remove_tree(temporary: str, remove: Any, path: Any, *args: Any, **options: Any) -> Any:
    """What the user's temporary folder held is only linked into the run's."""
    if os.path.islink(path) and os.path.realpath(os.path.dirname(os.fsdecode(path))) == temporary:
        return os.unlink(path)
    return remove(path, *args, **options)


def _map(setup: Setup, new: Any, cls: type, filename: Any, *args: Any, **options: Any) -> Any:
    """`np.memmap` opens for writing by default, which would copy a whole data set that is only read."""
    options |= dict(zip(("dtype", "mode", "offset", "shape", "order"), args, strict=False))
    writable = options.get("mode", "r+") in ("r+", "readwrite")
    if not (
        writable and isinstance(filename, str | os.PathLike) and os.path.getsize(filename) > _LARGE_BYTES
    ):
        return new(cls, filename, **options)
    if not setup.copies_large_maps:
        Path(setup.folder, LARGE_MAP_FILE).touch()
        return new(cls, filename, **options | {"mode": "r"})
    require_room(os.path.getsize(filename), os.fsdecode(filename), setup.scratch)
    with clock.held():
        return new(cls, filename, **options)
