"""The folders and variables that a run is given."""

import getpass
import os
import tempfile
from contextlib import suppress
from itertools import islice
from pathlib import Path

from speedgap.diagnosis.containment.network import offline_variables
from speedgap.diagnosis.containment.setup import OVERLAY, Setup
from speedgap.diagnosis.records import Plan

PREFIX = "speedgap-"
_MOST_LINKS = 1000


def likely_places(plan: Plan) -> tuple[str, ...]:
    """The working, home and script's folders, and the nearest that exists to each argument."""
    words = (word.rpartition("=")[2] for word in plan.arguments)
    paths = (Path(os.path.realpath(x)) for x in (".", os.path.expanduser("~"), plan.script, *words))
    return tuple({str(next(filter(os.path.isdir, (path, *path.parents)))) for path in paths})


def make_temporary_folder(setup: Setup) -> None:
    """It starts with links to what the user's holds, such as data that a cluster's job has staged there."""
    os.mkdir(folder := f"{setup.folder}/tmp")
    with suppress(OSError), os.scandir(tempfile.gettempdir()) as entries:
        for entry in islice((x for x in entries if not x.name.startswith(PREFIX)), _MOST_LINKS):
            os.symlink(entry.path, os.path.join(folder, entry.name))


def variables(setup: Setup, temporary: str, crowded: bool) -> dict[str, str]:
    defaults = {"PYTHONHASHSEED": "0", "TF_CPP_MIN_LOG_LEVEL": "2"}
    if crowded:
        # A thread that spins for a partner without a core makes each small operation last a time slice.
        defaults["OMP_WAIT_POLICY"] = "PASSIVE"
    fixed = {
        "SPEEDGAP_SCRATCH": setup.scratch,
        "SPEEDGAP_TEMPORARY": temporary,
        "SPEEDGAP_CACHE": f"{setup.folder}/cache",
        "TMPDIR": temporary,
        "TORCHINDUCTOR_CACHE_DIR": _inductor_cache(setup),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONIOENCODING": "utf-8",
        "MPLBACKEND": "agg",
    }
    offline = {} if setup.allow_network else offline_variables(temporary)
    return defaults | dict(os.environ) | fixed | offline


def _inductor_cache(setup: Setup) -> str:
    """Compilers write their caches natively. Through an overlay, the user's own can still be read."""
    with suppress(KeyError, OSError):  # a container's user may have no name
        usual = os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR", usual)
        if setup.mode == OVERLAY and not setup.redirects and os.path.exists(cache):
            return cache
    return os.path.join(setup.scratch, "inductor")
