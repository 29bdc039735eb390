"""Times one variant, in this process or in one of its own."""

import itertools
import math
import sys
import time
from collections.abc import Callable, Coroutine, Generator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from speedgap import frameworks
from speedgap.checks.equality import TOLERANCES
from speedgap.checks.snapshots import is_lazy, leaves, snapshot
from speedgap.checks.work import count_work
from speedgap.timing.bookmark import Bookmark
from speedgap.timing.variant import FreshProcess, Variant

# Long enough to drown the clock's own cost, short enough for many rounds.
BLOCK_SECONDS = 0.02
# Longer than the kernel's accounting tick, at which other threads' CPU time is updated.
_QUIET_WINDOW_SECONDS = 0.017 if sys.platform == "win32" else 0.011
# OpenBLAS, the longest spinner, gives up after about 0.1 s.
_LONGEST_SETTLE_SECONDS = 0.35
# By this call, compilers that wait to see a steady step have taken over.
WARM_CALLS = 5
_SLOW_CALL_SECONDS = 1.0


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


def calibrate(
    call: Callable[[], object],
    seconds: float,
    quickest_so_far: float,
    timer: Callable[[Callable[[], object], int], float] = time_calls,
) -> tuple[int, float]:
    """How many calls fill `seconds`, and what one takes."""
    calls = 1
    while True:
        elapsed = timer(call, calls)
        # A call far slower than earlier ones, such as a late compilation, must not size the block.
        if elapsed / calls > 4 * quickest_so_far:
            elapsed = timer(call, calls)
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


def _refuse_lazy(output: object, *, checked: bool) -> None:
    """A check would run any iterator. Unchecked, one such as an open file may be what is to be timed."""
    lazy = [item for _, item in leaves(output) if is_lazy(item)] if checked else []
    if isinstance(output, Generator | Coroutine | map | filter):
        lazy = [output]
    if lazy:
        raise TypeError(
            f"it returns a {type(lazy[0]).__name__}, whose work would not be timed: "
            "run it inside the variant, as list(...) or asyncio.run(...) does"
        )


@dataclass(frozen=True)
class Opening:
    """A variant's labels, its first call, and its results by the number of calls made, from 0."""

    labels: dict[str, Any]
    first_call: float
    results: dict[int, Any]


@dataclass(frozen=True)
class Repeats:
    """The results of the last checked call, made again before the timing and after it."""

    early: Any
    late: Any
    start: Any
    calls: int  # all that the variant has made


class Sampler:
    def __init__(self, entry: Callable[[], object] | Variant) -> None:
        self.variant = entry if isinstance(entry, Variant) else Variant(entry)
        self.calls, self.calls_made = 1, 0
        self.seconds_per_call = math.inf
        self.warm = False
        self.bookmark: Bookmark | None = None
        self.early: list[Any] = []
        self.late: list[Any] = []

    @property
    def slow(self) -> bool:
        return self.seconds_per_call > _SLOW_CALL_SECONDS

    def open(self, checked_steps: int, seed: int | None, warm_calls: int) -> Opening:
        """Make the first call. If results are checked, go on to `warm_calls`, or `checked_steps` if more."""
        variant = self.variant
        call = variant.checked_call if checked_steps and variant.checked_call else variant.call
        results = {}
        if checked_steps and variant.state:
            with suppress(Exception):  # gradients and the like may not exist yet
                results[0] = self._results(None)
        if seed is not None:
            frameworks.seed_generators(seed)
        with frameworks.torch_threads(variant.threads):
            first_call, output = self._call_once(call)
            _refuse_lazy(output, checked=bool(checked_steps))
            if checked_steps:
                results[1] = self._results(output)
                results |= self._warm_results(call, checked_steps, max(checked_steps, warm_calls))
        names = ("items", "changes_results", "builds_on", "framework")
        return Opening({name: getattr(variant, name) for name in names}, first_call, results)

    def _warm_results(self, call: Callable[[], object], checked_steps: int, last: int) -> dict[int, Any]:
        """Go on until compilers and caches have taken over, unless the calls are too slow for that."""
        results, self.warm = {}, call is self.variant.call
        for step in range(2, last + 1):
            may_be_last = step >= checked_steps and (self.slow or step == last)
            if may_be_last and self.warm:
                self.bookmark = Bookmark(self.variant.state)
            output = self._call_once(call)[1]
            if step in (2, checked_steps) or may_be_last:
                results[step] = self._results(output)
            if may_be_last and self.slow:
                break
        return results

    def _results(self, output: object) -> Any:
        _refuse_lazy(output, checked=True)
        state = self.variant.state
        return snapshot({"output": output, "state": state()} if state else output)

    def _call_once(self, call: Callable[[], object]) -> tuple[float, object]:
        returned: list[object] = []
        elapsed = self._time(lambda: returned.append(call()), 1)
        self.seconds_per_call = min(self.seconds_per_call, elapsed)
        return elapsed, returned.pop()

    def _time(self, call: Callable[[], object], calls: int) -> float:
        self.calls_made += calls
        return time_calls(call, calls)

    def _repeat(self, bookmark: Bookmark) -> float:
        """Make the last checked call again, keep its results if it started alike, and return its time."""
        with bookmark.revisited() as arrived:
            elapsed, output = self._call_once(self.variant.call)
            if arrived:
                self.late = [self._results(output)]
                self.early = self.early or self.late
        return elapsed

    def calibrate(self) -> tuple[int, float]:
        # A slow call that has been seen warm needs no more trials.
        if not (self.warm and self.slow):
            with frameworks.torch_threads(self.variant.threads):
                if self.bookmark:
                    self._repeat(self.bookmark)
                if self.variant.checked_call:
                    self._time(self.variant.call, 1)  # its own first call, which may compile
                self.calls, self.seconds_per_call = calibrate(
                    self.variant.call, BLOCK_SECONDS, self.seconds_per_call, self._time
                )
        return self.calls, self.seconds_per_call

    def sample(self) -> float:
        """Seconds an item, over one block of calls."""
        with frameworks.torch_threads(self.variant.threads):
            if self.seconds_per_call < 2 * BLOCK_SECONDS:
                # Wake the thread pool and refill the caches that the previous variant took.
                self._time(self.variant.call, math.ceil(self.calls / 4))
            if self.slow and self.bookmark:
                seconds = self._repeat(self.bookmark)  # one call serves both the clock and the check
            else:
                seconds = self._time(self.variant.call, self.calls) / self.calls
        if seconds < self.seconds_per_call / 2:  # it has sped up since calibration
            self.calls, self.seconds_per_call = max(1, round(BLOCK_SECONDS / seconds)), seconds
        return seconds / self.variant.items

    def close(self, calls: int = 0, seconds: float = 0.0) -> Repeats | None:
        """Repeat the last checked call, as call number `calls` if that can be reached within `seconds`."""
        if not (self.bookmark and self.early):
            return None
        with frameworks.torch_threads(self.variant.threads):
            behind = calls - self.calls_made - 1
            if catching_up := 0 < behind * self.seconds_per_call <= seconds:
                self._time(self.variant.call, behind)
            if catching_up or not self.slow:
                self._repeat(self.bookmark)
        return Repeats(self.early[0], self.late[0], {"state": self.bookmark.state}, self.calls_made)

    def coarsest_arithmetic(self) -> str | None:
        """The coarsest precision in which a call computes more than single numbers, such as step counts."""
        self.calls_made += 1
        operations = count_work(self.variant.call).operations
        used = {op.dtype for op in operations if op.kind != "movement" and (op.output or any(op.shapes))}
        return next((name for name in TOLERANCES if name in used), None)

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
