"""Native code reads the insides of PyTorch and Python. Where that is untested, a child process goes first."""

import hashlib
import os
import platform
import subprocess
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs
import torch

from speedgap.engine.trace import Unsupported
from speedgap.files import write_atomically

# System, processor family, Python and torch.
KNOWN_TO_WORK = {("Linux", "x86_64", "cpython 3.11", release) for release in ("2.11", "2.13", "2.14")}
KNOWN_TO_WORK |= {("Linux", "x86_64", f"cpython {python}", "2.14") for python in ("3.13", "3.14")}
PROOF = "from speedgap.engine.proof import prove; prove()"
_PROOF_SECONDS = 300


def cache_folder() -> Path:
    return Path(os.environ.get("SPEEDGAP_CACHE") or platformdirs.user_cache_dir("speedgap"))


def this_platform() -> tuple[str, str, str, str]:
    python = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
    release = ".".join(torch.__version__.split(".")[:2])
    return platform.system(), platform.machine(), python + getattr(sys, "abiflags", ""), release


def require_working() -> None:
    if obstacle := _obstacle():
        raise Unsupported(obstacle)


@cache
def _obstacle() -> str:
    if this_platform() in KNOWN_TO_WORK:
        return ""
    if os.name != "posix":
        return "its compiled code needs Linux or macOS; on Windows, use WSL"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "its compiled code relies on the global interpreter lock; use an ordinary build of Python"
    if getattr(sys, "frozen", False):
        return "a frozen program cannot start the Python that would test its compiled code"
    receipt = cache_folder() / f"{_fingerprint()}.proven"
    if not os.path.exists(receipt):
        if failure := _failure_of_proof():
            system, processor, python, release = this_platform()
            here = f"{system} {processor}, {python}, torch {release}"
            return f"its compiled code failed a test on {here} ({failure})"
        with suppress(OSError):
            write_atomically(receipt, b"")
    return ""


def _fingerprint() -> str:
    """Changes with anything that the proof rests on."""
    import llvmlite
    import numba

    versions = sys.version, torch.__version__, torch.__file__, llvmlite.__version__, numba.__version__
    digest = hashlib.sha256(repr((this_platform(), versions)).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _failure_of_proof() -> str:
    print("speedgap: testing compiled code on this platform, once", file=sys.stderr)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        child = subprocess.run(
            [sys.executable, "-c", PROOF],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROOF_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return type(error).__name__
    # The status alone is 0 whenever a program ignores SIGCHLD.
    if child.stdout.endswith("proven\n") and not child.returncode:
        return ""
    if child.returncode < 0:
        return f"it died of signal {-child.returncode}"
    return "".join(child.stderr.strip().splitlines()[-1:]) or "it gave no verdict"
