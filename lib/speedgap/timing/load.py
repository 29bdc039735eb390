"""How much of the machine other programs took during a measurement."""

import os
import time
import weakref
from contextlib import suppress
from subprocess import Popen
from typing import Any

import psutil

from speedgap.frameworks import usable_cores

_peers: weakref.WeakSet[Popen[Any]] = weakref.WeakSet()


def count_as_ours(process: Popen[Any]) -> None:
    """Declare that a child process runs a variant, so that its work is not taken for other load."""
    _peers.add(process)


class LoadMeter:
    """Counts from its creation. Time that a hypervisor steals is other load too."""

    def __init__(self) -> None:
        self.cores = usable_cores()
        self.started, self.foreign = time.monotonic(), self._foreign_seconds()

    def other_load(self) -> float:
        """The average number of cores that others kept busy."""
        return max(0.0, self._foreign_seconds() - self.foreign) / (time.monotonic() - self.started)

    def _foreign_seconds(self) -> float:
        every_core = psutil.cpu_times(percpu=True)
        busy = sum(
            getattr(every_core[core], state, 0.0)
            for core in self.cores
            if core < len(every_core)
            for state in ("user", "nice", "system", "steal")
        )
        # Fresh-process variants and children that we waited for are ours; any other competes like a stranger.
        return busy - time.process_time() - sum(os.times()[2:4]) - self._worker_seconds()

    @staticmethod
    def _worker_seconds() -> float:
        seconds, peers = 0.0, {process.pid for process in _peers}
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if child.pid in peers or "loky.backend.popen_loky" in " ".join(child.cmdline()):
                    seconds += sum(sum(x.cpu_times()[:2]) for x in (child, *child.children(recursive=True)))
        return seconds


def is_busy(other_load: float, threads: int, cores: int) -> bool:
    """Whether others took a quarter of a core from the measurement, beyond half of the spare cores."""
    return other_load > 0.25 + max(0, cores - threads) / 2


def busy_note(other_load: float) -> str:
    return f"The machine was busy: other programs used {other_load:.1f} cores. Rerun when it is idle."
