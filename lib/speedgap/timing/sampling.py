"""Times one variant, in this process or in one of its own."""

import itertools
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from speedgap import frameworks
from speedgap.checks.equality import snapshot
from speedgap.timing.variant import FreshProcess, Variant

# Long enough to drown the clock's own cost, short enough for many rounds.
BLOCK_SECONDS = 0.02
# Longer than the kernel's accounting tick, at which other threads' CPU time is updated.
_QUIET_WINDOW_SECONDS = 0.011
# OpenBLAS, the longest spinner, gives up after about 0.1 s.
_LONGEST_SETTLE_SECONDS = 0.35


def time_calls(call: Callable[[], object], calls: int) -> float:
    """Seconds for `calls` calls, including the work that they leave queued on a device."""
    start = time.perf_counter()
    result = None
    for _ in itertools.repeat(None, calls):
        result = call()
    returned = time.perf_counter()
    frameworks.wait_for_devices()
    done = time.perf_counter()
    # Waiting has a cost even with nothing queued, which is not the variant's.
    frameworks.wait_for_devices()
    idle_wait = time.perf_counter() - done
    del result  # held until here, since JAX can only wait for arrays that are alive
    return max(returned - start, done - start - idle_wait, 1e-9)


def calibrate(call: Callable[[], object], seconds: float, quickest_so_far: float) -> tuple[int, float]:
    """How many calls fill `seconds`, and what one takes."""
    calls = 1
    while True:
        elapsed = time_calls(call, calls)
        # A call far slower than earlier ones, such as a late compilation, must not size the block.
        if elapsed / calls > 4 * quickest_so_far:
            elapsed = time_calls(call, calls)
        if elapsed >= seconds / 2:
            return max(1, round(calls * seconds / elapsed)), elapsed / calls
        quickest_so_far = min(quickest_so_far, elapsed / calls)
        calls = math.ceil(calls * min(10, seconds / elapsed))


def settle() -> None:
    """Wait until this process's thread pools stop spinning, so that they cannot slow what runs next."""
    deadline = time.monotonic() + _LONGEST_SETTLE_SECONDS
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_QUIET_WINDOW_SECONDS)
        if time.process_time() - before < 0.1 * _QUIET_WINDOW_SECONDS:
            return


@dataclass(frozen=True)
class Opening:
    """A variant's labels, its first call, and its results after the first and the last checked step."""

    labels: dict[str, Any]
    first_call: float
    results: dict[int, Any]


class Sampler:
    def __init__(self, entry: Callable[[], object] | Variant) -> None:
        self.variant = entry if isinstance(entry, Variant) else Variant(entry)
        self.calls = 1
        self.seconds_per_call = math.inf
        self.warm = False

    def open(self, checked_steps: int, seed: int | None) -> Opening:
        variant = self.variant
        call = variant.checked_call if checked_steps and variant.checked_call else variant.call
        returned: list[object] = []
        results = {}
        if seed is not None:
            frameworks.seed_generators(seed)
        with frameworks.torch_threads(variant.threads):
            for step in range(1, max(checked_steps, 1) + 1):
                elapsed = time_calls(lambda: returned.append(call()), 1)
                self.seconds_per_call = min(self.seconds_per_call, elapsed)
                if step == 1:
                    first_call = self.seconds_per_call
                output = returned.pop()
                if checked_steps and step in (1, checked_steps):
                    results[step] = snapshot(
                        {"output": output, "state": variant.state()} if variant.state else output
                    )
        names = ("items", "changes_results", "builds_on", "framework")
        labels = {name: getattr(variant, name) for name in names}
        self.warm = checked_steps > 1 and call is variant.call
        return Opening(labels, first_call, results)

    def calibrate(self) -> tuple[int, float]:
        # A slow call that has been seen warm needs no more trials.
        if not self.warm or self.seconds_per_call < 50 * BLOCK_SECONDS:
            with frameworks.torch_threads(self.variant.threads):
                if self.variant.checked_call:
                    time_calls(self.variant.call, 1)  # its own first call, which may compile
                self.calls, self.seconds_per_call = calibrate(
                    self.variant.call, BLOCK_SECONDS, self.seconds_per_call
                )
        return self.calls, self.seconds_per_call

    def sample(self) -> float:
        """Seconds an item, over one block of calls."""
        with frameworks.torch_threads(self.variant.threads):
            if self.seconds_per_call < 2 * BLOCK_SECONDS:
                # Wake the thread pool and refill the caches that the previous variant took.
                time_calls(self.variant.call, math.ceil(self.calls / 4))
            seconds = time_calls(self.variant.call, self.calls) / self.calls
        if seconds < self.seconds_per_call / 2:  # it has sped up since calibration
            self.calls, self.seconds_per_call = max(1, round(BLOCK_SECONDS / seconds)), seconds
        return seconds / self.variant.items

    def run(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self, method)(*args)
        finally:
            settle()


_resident: Sampler
_resident_budget = ExitStack()


def _move_in(entry: FreshProcess, threads: int) -> None:
    global _resident
    frameworks.size_thread_pools(threads)
    _resident = Sampler(entry.build())
    _resident_budget.enter_context(frameworks.thread_budget(threads))


def _run_resident(method: str, *args: Any) -> Any:
    return _resident.run(method, *args)


class RemoteSampler:
    """A `Sampler` in a child process that stays alive, and idle, between its turns."""

    def __init__(self, entry: FreshProcess, threads: int, cleanup: ExitStack) -> None:
        from loky import ProcessPoolExecutor

        # By default loky replaces a worker whose memory grows, which would lose the variant in it.
        self.pool = ProcessPoolExecutor(max_workers=1, env={"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18", **entry.env})
        cleanup.callback(self.pool.shutdown, kill_workers=True)
        self.pool.submit(_move_in, entry, threads).result()

    def run(self, method: str, *args: Any) -> Any:
        return self.pool.submit(_run_resident, method, *args).result()
