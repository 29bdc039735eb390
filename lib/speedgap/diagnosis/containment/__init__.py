"""Keeps a script from changing the user's files. All of it runs in the script's process."""

import os
from typing import Any

from speedgap.diagnosis.child.imports import when_imported
from speedgap.patching import wrap

VARIABLE = "SPEEDGAP_CONTAINMENT"
UNAVAILABLE = 86  # the exit status of a process that could not mount its overlay
_LARGE_BYTES = 2**26


def contain(mode: str, scratch: str, folder: str) -> None:
    """`scratch` stays writable, and this run's writes go to its subfolder `folder`."""
    if mode == "overlay":
        from speedgap.diagnosis.containment.overlay import mount_overlays

        try:
            mount_overlays(scratch, folder)
        except (OSError, AttributeError):
            os._exit(UNAVAILABLE)
    else:
        from speedgap.diagnosis.containment.redirect import redirect_writes

        redirect_writes(scratch, folder)
    when_imported("numpy", lambda numpy: wrap(numpy.memmap, "__new__", _map_privately))


def _map_privately(new: Any, cls: type, filename: Any, *args: Any, **options: Any) -> Any:
    """`np.memmap` opens for writing by default, which would copy a whole data set."""
    options |= dict(zip(("dtype", "mode", "offset", "shape", "order"), args, strict=False))
    writable = options.get("mode", "r+") in ("r+", "readwrite")
    if writable and isinstance(filename, str | os.PathLike) and os.path.getsize(filename) > _LARGE_BYTES:
        options["mode"] = "c"
    return new(cls, filename, **options)
