"""Starts contained runs of a script, and leaves no process or file behind."""

import errno
import getpass
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import speedgap
from speedgap.diagnosis.containment import UNAVAILABLE, VARIABLE, kernel
from speedgap.diagnosis.containment.permissions import NOTHING_EXTRA, Permissions
from speedgap.diagnosis.records import CannotDiagnose, Failure, Observation, Plan
from speedgap.timing.load import LoadMeter, busy_note, is_busy

# The script finds this very speedgap, and nothing else that lies beside it.
_START = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); import speedgap; del sys.path[0];"
    "from speedgap.diagnosis.child.main import main; main(*sys.argv[1:])"
)
# What an overlay refuses and a real folder would not, such as renaming a folder.
_OVERLAY_ERRORS = (errno.EROFS, errno.EXDEV, errno.EOVERFLOW)
_MOST_OUTPUT_BYTES = 2**22
_LISTENING_SECONDS = 0.1


class Launcher:
    def __init__(self, scratch: str, tell: Callable[[str], None], permissions: Permissions) -> None:
        self.scratch, self.tell, self.permissions = scratch, tell, permissions
        self.mode = os.environ.get(VARIABLE) or ("overlay" if sys.platform == "linux" else "redirect")
        if self.mode not in ("overlay", "redirect"):
            raise CannotDiagnose(f"{VARIABLE} must be overlay or redirect, not {self.mode!r}")
        self.warned = ""
        self.meter = LoadMeter()
        time.sleep(_LISTENING_SECONDS)
        self.crowded = is_busy(self.meter.other_load() / 2, len(self.meter.cores), len(self.meter.cores))

    def load_notes(self) -> list[str]:
        load, cores = self.meter.other_load(), len(self.meter.cores)
        return [busy_note(load)] if self.crowded or is_busy(load, cores, cores) else []

    def warn(self) -> None:
        beyond = "Network calls, and what servers do for the script, are not contained"
        if self.mode == "overlay":
            text = f"The script's writes go to a private overlay. {beyond}."
        elif kernel.landlock_version():
            text = f"The script's writes are redirected, or else refused by the kernel. {beyond}."
        else:
            text = (
                "Writes through Python and the common frameworks are redirected, and the script's shell "
                f"commands are skipped. {beyond}; nor are other native libraries' writes."
            )
        if text != self.warned:
            self.tell(text)
        self.warned = text

    def run(self, plan: Plan, limit: float | None = None) -> Observation:
        """`limit` is in seconds by the wall clock."""
        self.warn()
        with tempfile.TemporaryDirectory(dir=self.scratch, prefix="") as name:
            folder = Path(name)
            (folder / "plan").write_bytes(pickle.dumps(plan))
            status = self._wait(folder, limit or 60 + 10 * plan.timeout + 10 * plan.seconds)
            run = self._read(folder, status)
        unsuited = run.failure and run.failure.errno in _OVERLAY_ERRORS
        if self.mode == "overlay" and (status == UNAVAILABLE or unsuited):
            self.mode = "redirect"
            return self.run(plan, limit)
        return run

    def _environment(self, folder: Path) -> dict[str, str]:
        (folder / "tmp").mkdir()
        ours = {
            "SPEEDGAP_SCRATCH": self.scratch,
            "TMPDIR": f"{folder}/tmp",
            "SPEEDGAP_CACHE": f"{folder}/cache",
        }
        # Compilers write their caches natively. Through an overlay, the user's own can still be read.
        usual = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        inductor = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", usual))
        if self.mode != "overlay" or not inductor.exists():
            inductor = Path(self.scratch, "inductor")
        quiet = {"PYTHONHASHSEED": "0", "TF_CPP_MIN_LOG_LEVEL": "2"}
        if self.crowded:
            # A thread that spins for a partner without a core makes each small operation last a time slice.
            quiet["OMP_WAIT_POLICY"] = "PASSIVE"
        fixed = {"PYTHONDONTWRITEBYTECODE": "1", "MPLBACKEND": "agg", "PYTHONIOENCODING": "utf-8"}
        return quiet | dict(os.environ) | ours | fixed | {"TORCHINDUCTOR_CACHE_DIR": str(inductor)}

    def _wait(self, folder: Path, limit: float) -> int | None:
        """The exit status, or None after the limit."""
        lifeline, held = os.pipe()
        home = str(Path(speedgap.__file__).parent.parent)
        command = [
            sys.executable,
            "-P",
            "-c",
            _START,
            home,
            self.mode,
            self.scratch,
            str(folder),
            str(lifeline),
        ]
        with open(folder / "out", "wb") as out, open(folder / "err", "wb") as err:
            child = subprocess.Popen(
                command,
                env=self._environment(folder),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                pass_fds=[lifeline],
                start_new_session=True,
            )
        try:
            return child.wait(limit)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            self._end_strays()
            os.close(lifeline)
            os.close(held)

    def _end_strays(self) -> None:
        """Those that left the process group still carry the run's variable."""
        for _ in range(100):
            everyone = psutil.process_iter(["environ"])
            strays = [
                p for p in everyone if (p.info["environ"] or {}).get("SPEEDGAP_SCRATCH") == self.scratch
            ]
            if not strays:
                return
            for stray in strays:
                with suppress(psutil.Error):
                    stray.kill()
            time.sleep(0.01)

    @staticmethod
    def _read(folder: Path, status: int | None) -> Observation:
        lines = (folder / "err").read_bytes()[-4000:].decode(errors="replace").strip().splitlines()
        last = "".join(lines[-1:])
        if status is None:
            return Observation(failure=Failure("hang", "it was still running when the time was up"))
        if not (folder / "result").exists():
            how = f"with status {status}" if status >= 0 else f"by {signal.Signals(-status).name}"
            return Observation(failure=Failure("crash", f"its process was ended {how}. {last}"))
        run: Observation = pickle.loads((folder / "result").read_bytes())
        with open(folder / "out", "rb") as out:
            run.printed = out.read(_MOST_OUTPUT_BYTES)
        if run.failure and run.failure.kind == "exit" and re.fullmatch(r"\d+", run.failure.message):
            run.failure.message = f"status {run.failure.message}. {last}"
        return run


@contextmanager
def launcher(tell: Callable[[str], None], permissions: Permissions = NOTHING_EXTRA) -> Iterator[Launcher]:
    with tempfile.TemporaryDirectory(prefix="speedgap-") as scratch:
        yield Launcher(os.path.realpath(scratch), tell, permissions)
