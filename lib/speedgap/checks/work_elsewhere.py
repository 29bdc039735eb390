"""Notices work in other threads and processes, which the frameworks' hooks do not reach."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from unittest.mock import patch

import psutil

THREADS, PROCESSES = "work in other threads", "work in other processes"
# Their threads carry output and heartbeats.
_HOUSEKEEPERS = {"ipykernel", "IPython", "tqdm", "pydevd", "_pydevd_bundle"}
# A thread that only wakes to poll takes less than this share of the caller's time.
_IDLE_SHARE = 0.01


@contextmanager
def work_elsewhere() -> Iterator[list[str]]:
    """Yields a list, which afterwards names where else the program computed meanwhile."""
    places: list[str] = []
    started, start = [], threading.Thread.start

    def noting_start(thread: threading.Thread) -> None:
        started.append(thread)
        start(thread)

    processes, threads, own = _process_seconds(), _thread_seconds(), time.thread_time()
    with patch.object(threading.Thread, "start", noting_start):
        yield places
    idle = _IDLE_SHARE * (time.thread_time() - own)
    worked = (seconds - threads.get(thread, 0) > idle for thread, seconds in _thread_seconds().items())
    if any(map(_may_compute, started)) or any(worked):
        places.append(THREADS)
    if _process_seconds() > processes + idle:
        places.append(PROCESSES)


def _may_compute(thread: threading.Thread) -> bool:
    origins = type(thread).__module__, getattr(getattr(thread, "_target", None), "__module__", None) or ""
    return not any(origin.partition(".")[0] in _HOUSEKEEPERS for origin in origins)


def _thread_seconds() -> dict[int, float]:
    """The CPU time of Python's other threads. Native pools only work for whoever called them."""
    others = [t for t in threading.enumerate() if t is not threading.current_thread() and _may_compute(t)]
    ids = {thread.native_id for thread in others if thread.native_id}
    seconds = {}
    if sys.platform == "linux":  # whose clock for a thread is far finer than the ticks that psutil reads
        for thread in ids:
            with suppress(OSError):
                seconds[thread] = time.clock_gettime(~thread << 3 | 6)
    elif ids:
        # psutil's ids are not Python's on macOS, where every waiting thread is therefore assumed to work.
        with suppress(psutil.Error):
            seconds = {t.id: t.user_time + t.system_time for t in psutil.Process().threads() if t.id in ids}
        seconds |= dict.fromkeys(ids - seconds.keys(), time.perf_counter())
    return seconds


def _process_seconds() -> float:
    """The CPU time of child processes, running or finished."""
    this = psutil.Process()
    seconds = sum(this.cpu_times()[2:4])
    for child in this.children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])
    return seconds
