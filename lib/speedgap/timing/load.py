"""How much of the machine other programs took during a measurement."""

import os
import time
from contextlib import suppress

import psutil

from speedgap.frameworks import usable_cores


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
        seconds = 0.0
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if "loky.backend.popen_loky" in " ".join(child.cmdline()):
                    seconds += sum(child.cpu_times()[:2])
        return seconds


def is_busy(other_load: float, threads: int, cores: int) -> bool:
    """Whether others took a quarter of a core from the measurement, beyond half of the spare cores."""
    return other_load > 0.25 + max(0, cores - threads) / 2


def busy_note(other_load: float) -> str:
    return f"The machine was busy: other programs used {other_load:.1f} cores. Rerun when it is idle."
