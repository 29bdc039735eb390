"""Starts contained runs of a script, and leaves no process or file behind."""

import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import speedgap
from speedgap.diagnosis.containment import VARIABLE, environment, refusals
from speedgap.diagnosis.containment.network import own_addresses
from speedgap.diagnosis.containment.permissions import NOTHING_EXTRA, NoGuard, Permissions
from speedgap.diagnosis.containment.secrets import without_secrets
from speedgap.diagnosis.containment.setup import (
    LARGE_MAP_FILE,
    OVERLAY,
    READY,
    REDIRECT,
    STATUS_FILE,
    UNCONTAINED,
    Setup,
)
from speedgap.diagnosis.records import CannotDiagnose, Failure, Observation, Plan
from speedgap.timing.load import LoadMeter, busy_note, is_busy

# The script finds this very speedgap, and nothing else that lies beside it.
_START = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); import speedgap; del sys.path[0];"
    "from speedgap.diagnosis.child.main import main; main(*sys.argv[1:])"
)
_FILES = {
    OVERLAY: "The script's writes go to a private overlay.",
    REDIRECT: "The script's writes are redirected, or else refused by the kernel.",
    UNCONTAINED: "The script is not contained: its native code may change your files or reach the network.",
}
_NETWORK = {
    False: "It reaches no network or server.",
    True: "It may use the network and servers, on every run.",
}
# What an overlay refuses and a real folder would not. Native libraries pass on only the words, if that.
_BEYOND_THE_OVERLAY = re.compile(
    r"Read-only file system|Value too large for defined data type|Invalid cross-device link"
    r"|cannot be opened|unable to open database file|readonly database"
)
_MOST_OUTPUT_BYTES, _ERROR_BYTES = 2**22, 2**16
_LISTENING_SECONDS, _CLEARING_SECONDS = 0.1, 15


class _Unguarded(Exception):
    """This mode's guard could not be set up, or failed its proof. The script has not run."""


class Launcher:
    def __init__(
        self, scratch: str, outside: str, tell: Callable[[str], None], permissions: Permissions
    ) -> None:
        """`outside` is a folder with a short path, which the script must be unable to write to."""
        self.scratch, self.tell, self.permissions = scratch, tell, permissions
        self.mode = os.environ.get(VARIABLE) or (OVERLAY if sys.platform == "linux" else REDIRECT)
        if self.mode not in (OVERLAY, REDIRECT):
            raise CannotDiagnose(f"{VARIABLE} must be overlay or redirect, not {self.mode!r}")
        self.folder, self.canary = Path(scratch, "run"), Path(outside, "canary")
        # A socket's path is limited to about 100 bytes, and workers put theirs in the temporary folder.
        self.temporary = os.path.join(outside, "tmp")
        os.symlink(self.folder / "tmp", self.temporary)
        self.redirects = self.copies_large_maps = False
        self.told = False
        self.meter = LoadMeter()
        time.sleep(_LISTENING_SECONDS)
        self.crowded = is_busy(self.meter.other_load() / 2, len(self.meter.cores), len(self.meter.cores))

    def load_notes(self) -> list[str]:
        load, cores = self.meter.other_load(), len(self.meter.cores)
        return [busy_note(load)] if self.crowded or is_busy(load, cores, cores) else []

    def run(self, plan: Plan, limit: float | None = None) -> Observation:
        """`limit` is in seconds by the wall clock."""
        while True:
            with tempfile.TemporaryDirectory(dir=self.scratch) as remains:
                try:
                    if run := self._attempt(plan, limit or 60 + 10 * plan.timeout + 10 * plan.seconds):
                        return run
                except _Unguarded as reason:
                    self._try_next_mode(str(reason))
                finally:
                    # Every run has the same paths, so that a script that prints one prints the same.
                    with suppress(FileNotFoundError):
                        self.folder.rename(Path(remains, "run"))

    def _try_next_mode(self, reason: str) -> None:
        if self.mode == UNCONTAINED:
            raise CannotDiagnose(f"the script's process could not be started: {reason}")
        if self.mode == REDIRECT and not self.permissions.uncontained:
            raise NoGuard(
                f"nothing was run, because the kernel cannot guard your files here ({reason}). "
                "Diagnosis runs the script many times and cuts it short, which could spoil them. "
                "To accept that, pass --uncontained"
            )
        self.mode, self.told = REDIRECT if self.mode == OVERLAY else UNCONTAINED, False

    def _attempt(self, plan: Plan, limit: float) -> Observation | None:
        """None if containment got in the script's way, and has been adjusted for another attempt."""
        setup = Setup(
            self.mode,
            self.scratch,
            str(self.folder),
            str(self.canary),
            self.permissions.allow_network,
            own_addresses(),
            environment.likely_places(plan),
            redirects=self.redirects or self.mode != OVERLAY,
            copies_large_maps=self.copies_large_maps,
            launcher=os.getpid(),
        )
        self.folder.mkdir()
        self.canary.unlink(missing_ok=True)
        self.canary.write_text("A run must be unable to change this file.")
        environment.make_temporary_folder(setup)
        (self.folder / "plan").write_bytes(pickle.dumps((setup, plan)))
        run, errors = self._read(self._wait(setup, limit)), self._errors()
        failure = run.failure.message if run.failure else ""
        mapped = (self.folder / LARGE_MAP_FILE).exists()
        if mapped and ((run.failure and run.failure.kind != "hang") or "read-only" in errors):
            self.copies_large_maps = True
        elif not setup.redirects and _BEYOND_THE_OVERLAY.search(failure + errors):
            self.redirects = True
        else:
            refusals.explain(run, self.folder, offline=not setup.allow_network)
            return run
        return None

    def _wait(self, setup: Setup, limit: float) -> int | None:
        """The exit status, or None after the limit."""
        held, lifeline = socket.socketpair()
        home = str(Path(speedgap.__file__).parent.parent)
        with lifeline, open(self.folder / "out", "wb") as out, open(self.folder / "err", "wb") as err:
            keeper = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, home, setup.folder, str(lifeline.fileno())],
                env=environment.variables(setup, self.temporary, self.crowded),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                pass_fds=[lifeline.fileno()],
                start_new_session=True,
            )
        try:
            held.settimeout(limit)
            if not (said := held.recv(4096)):
                raise CannotDiagnose(f"the script's process could not be started: {self._last_error()}")
            if said != READY:
                raise _Unguarded(said.decode(errors="replace"))
            self._tell_once()
            held.recv(1)  # the keeper holds the other end until it has cleared up
        except TimeoutError:
            return None
        finally:
            held.close()  # which makes the keeper end every process of the run
            with suppress(subprocess.TimeoutExpired):
                keeper.wait(_CLEARING_SECONDS)
            keeper.kill()
            keeper.wait()
        status = self.folder / STATUS_FILE
        return int(status.read_text()) if status.exists() else keeper.returncode

    def _tell_once(self) -> None:
        if not self.told:
            silent = self.mode == UNCONTAINED and not self.permissions.allow_network
            self.tell(_FILES[self.mode] + ("" if silent else f" {_NETWORK[self.permissions.allow_network]}"))
        self.told = True

    def _errors(self) -> str:
        with open(self.folder / "err", "rb") as err:
            err.seek(max(0, os.fstat(err.fileno()).st_size - _ERROR_BYTES))
            return err.read().decode(errors="replace")

    def _last_error(self) -> str:
        return without_secrets("".join(self._errors().strip().splitlines()[-1:]))

    def _read(self, status: int | None) -> Observation:
        if status is None:
            return Observation(failure=Failure("hang", "it was still running when the time was up"))
        if not (self.folder / "result").exists():
            how = f"with status {status}" if status >= 0 else f"by {signal.Signals(-status).name}"
            return Observation(failure=Failure("crash", f"its process was ended {how}. {self._last_error()}"))
        run: Observation = pickle.loads((self.folder / "result").read_bytes())
        with open(self.folder / "out", "rb") as out:
            run.printed = out.read(_MOST_OUTPUT_BYTES)
        if run.failure and run.failure.kind == "exit" and re.fullmatch(r"\d+", run.failure.message):
            run.failure.message = f"status {run.failure.message}. {self._last_error()}"
        return run


def require_posix() -> None:
    if sys.platform == "win32":
        raise CannotDiagnose(
            "diagnosis needs Linux or macOS. On Windows, run it in WSL: https://learn.microsoft.com/windows/wsl/install"
        )


@contextmanager
def launcher(tell: Callable[[str], None], permissions: Permissions = NOTHING_EXTRA) -> Iterator[Launcher]:
    require_posix()
    short = "/tmp" if os.access("/tmp", os.W_OK) else None
    with (
        tempfile.TemporaryDirectory(prefix=environment.PREFIX) as scratch,
        tempfile.TemporaryDirectory(prefix=environment.PREFIX, dir=short) as outside,
    ):
        yield Launcher(os.path.realpath(scratch), os.path.realpath(outside), tell, permissions)
