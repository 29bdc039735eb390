"""The script's parent process. It answers for the script's system calls, and clears up after it."""

import os
import pickle
import select
import shutil
import signal
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

import psutil

from speedgap.diagnosis.containment import kernel, refusals
from speedgap.diagnosis.containment.setup import OVERLAY, STATUS_FILE, Setup
from speedgap.diagnosis.containment.supervisor import Supervisor, submit

_ANSWER_SECONDS, _TIDYING_SECONDS, _MOST_REPORTS = 1.0, 1.0, 20
# Once the others are gone, these remove the shared memory and semaphores that were in use.
_TIDIERS = ("resource_tracker", "torch_shm_manager")


def fork_keeper(setup: Setup, lifeline: socket.socket) -> tuple[Setup, socket.socket]:
    """Returns in a new process, for the script, with a channel on which the keeper asks for its line."""
    adopts, setup = kernel.adopt_orphans(), setup._replace(keeper=os.getpid())
    ours, theirs = socket.socketpair()
    if script := os.fork():
        theirs.close()
        _Keeper(setup, script, ours, adopts).keep(lifeline)
    ours.close()
    os.setpgid(0, 0)  # a script may signal its whole group
    # Only a thread that is older than the filter can send its descriptor without waiting for an answer.
    listeners: SimpleQueue[int | None] = SimpleQueue()
    sender = threading.Thread(target=lambda: _send(theirs, listeners.get()), daemon=True)
    sender.start()
    listeners.put(listener := submit(setup))
    sender.join()
    return setup._replace(supervised=listener is not None), theirs


def _send(channel: socket.socket, listener: int | None) -> None:
    socket.send_fds(channel, [b"."], [] if listener is None else [listener])
    if listener is not None:
        os.close(listener)


class _Keeper:
    def __init__(self, setup: Setup, script: int, channel: socket.socket, adopts: bool) -> None:
        self.setup, self.script, self.channel, self.adopts = setup, script, channel, adopts
        self.reports = Counter[str]()
        self.seen: set[psutil.Process] = set()
        self.supervisor: Supervisor | None = None

    def keep(self, lifeline: socket.socket) -> NoReturn:
        try:
            if (status := self._serve(lifeline)) is not None:
                Path(self.setup.folder, STATUS_FILE).write_text(str(status))
        finally:
            try:
                self._clear_up()
            finally:
                os._exit(0)

    def _serve(self, lifeline: socket.socket) -> int | None:
        """The script's exit status, or None if the launcher has let go."""
        woken, waker = socket.socketpair()
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        listeners = socket.recv_fds(self.channel, 1, 1)[1]
        self.supervisor = Supervisor(self.setup, listeners[0], self._report) if listeners else None
        events = select.poll()
        for descriptor in (lifeline.fileno(), woken.fileno(), *listeners):
            events.register(descriptor, select.POLLIN)
        while (status := self._reap()) is None:
            ready = dict(events.poll(None if self.adopts else 1000))
            if lifeline.fileno() in ready:
                break
            if woken.fileno() in ready:
                woken.recv(4096)
            if self.supervisor and ready.get(listeners[0], 0) & select.POLLIN:
                self.supervisor.serve_one()
            if not self.adopts and not ready:
                self._living()
        return status

    def _reap(self) -> int | None:
        """The script's exit status, if it is among the children that have ended."""
        found = None
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                found = os.waitstatus_to_exitcode(ended[1]) if ended[0] == self.script else found
        return found

    def _report(self, kind: str) -> None:
        """The refused call waits until the script's process has said which line is running."""
        self.reports[kind] += 1
        if self.reports[kind] > _MOST_REPORTS:
            return
        try:
            while select.select([self.channel], [], [], 0)[0] and self.channel.recv(2**16):
                pass  # an answer that came too late
            self.channel.settimeout(_ANSWER_SECONDS)
            self.channel.sendall(b"?")
            site = pickle.loads(self.channel.recv(2**16))
        except (OSError, EOFError):  # it cannot answer, as when native code holds the interpreter
            site, self.reports[kind] = None, _MOST_REPORTS
        refusals.record(self.setup.folder, kind, site)

    def _living(self) -> list[psutil.Process]:
        """Where orphans are not adopted, they are remembered, or known by the run's variable."""
        self.seen |= set(psutil.Process().children(recursive=True))
        for process in () if self.adopts else psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get("SPEEDGAP_SCRATCH") == self.setup.scratch:
                self.seen.add(process)
        self.seen = {process for process in self.seen if process.pid != os.getpid() and _is_alive(process)}
        return list(self.seen)

    def _clear_up(self) -> None:
        # With a supervisor or an overlay, nothing is left for them to tidy.
        patience = 0 if self.supervisor or self.setup.mode == OVERLAY else _TIDYING_SECONDS
        started = time.monotonic()
        while (living := self._living()) and (waited := time.monotonic() - started) < 10:
            _kill(living, spare=_TIDIERS if waited < patience else ())
            time.sleep(0.002)
        self._reap()
        for path in self.supervisor.shared_memory if self.supervisor else ():
            with suppress(OSError):
                shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _kill(processes: list[psutil.Process], spare: tuple[str, ...]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            if not any(name in " ".join(process.cmdline()) for name in spare):
                process.kill()


def end_children() -> None:
    """For the script's process to call last, where they would be lost to the keeper once it has gone."""
    if not kernel.adopt_orphans():
        _kill(psutil.Process().children(recursive=True), spare=_TIDIERS)
