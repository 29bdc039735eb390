"""Runs scripts under each kind of containment that Linux can give or imitate."""

import os
import sys

import pytest

from speedgap.diagnosis import launch
from speedgap.diagnosis.containment import VARIABLE
from speedgap.diagnosis.containment.permissions import Permissions
from speedgap.diagnosis.program import Program

KERNEL_ALONE = ("overlay", "landlock")  # these also hold native code, without a stand-in
GUARDED = (*KERNEL_ALONE, "seatbelt")
MODES = (*GUARDED, "nothing")
_REPORTED = {"overlay": "overlay", "landlock": "redirect", "seatbelt": "redirect", "nothing": "uncontained"}
_START = launch._START
_NOT_LINUX = "seccomp.install = lambda *args, **options: None; kernel.adopt_orphans = lambda: False"
# Landlock stands in for the profile's rules on files. It cannot refuse a change of permissions, so the
# canary's is refused by hand. The rules on the network have no stand-in.
_SEATBELT = """
import os
seatbelt.is_here, seatbelt._connections = lambda: True, lambda: ""
seatbelt._apply = lambda text, parameters: kernel.forbid_writes([parameters["SCRATCH"], "/dev"])
def chmod(path, *args, real=os.chmod, **options):
    if str(path).endswith("canary"):
        raise PermissionError
    return real(path, *args, **options)
os.chmod = chmod
"""
_STAND_INS = {
    "seatbelt": _NOT_LINUX + _SEATBELT,
    "nothing": f"{_NOT_LINUX}; kernel.landlock_version = lambda: 0",
}


def use(mode, monkeypatch, change=""):
    """`change` is Python for the script's process to run before it is contained."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    monkeypatch.setenv(VARIABLE, "overlay" if mode == "overlay" else "redirect")
    modules = "from speedgap.diagnosis.containment import kernel, overlay, seatbelt, seccomp, supervisor"
    code = "\n".join([modules, _STAND_INS.get(mode, ""), change])
    monkeypatch.setattr(
        launch, "_START", _START.replace("from speedgap", f"exec({code!r}, {{}}); from speedgap")
    )
    return mode


def contents(folder):
    def facts(path):
        status = path.lstat()
        return path.is_file() and path.read_bytes(), status.st_mode, status.st_mtime_ns, status.st_uid

    return {path: facts(path) for path in folder.rglob("*")}


def run_contained(script, mode, allow_network=False, timeout=20):
    with launch.launcher(print, Permissions(allow_network, uncontained=True)) as runs:
        run = runs.run(Program.load(script, timeout=timeout).plan("trial"))
    assert not os.path.exists(runs.scratch)
    if runs.mode != _REPORTED[mode]:
        pytest.skip(f"this system cannot give the mode {mode}")
    return run


def run_unharmed(script, folder, mode):
    before = contents(folder)
    run = run_contained(script, mode)
    assert contents(folder) == before
    assert run.failure is None and run.finished, run.failure
    return run
