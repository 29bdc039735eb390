"""The script's own time, which stands still during imports and inspection."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter


class Clock:
    def __init__(self) -> None:
        self.holds = 1
        # One attribute, so that the sampling thread never reads half of a change.
        self._reading: tuple[float, float | None] = (0.0, None)

    def now(self) -> float:
        seconds, since = self._reading
        return seconds if since is None else seconds + perf_counter() - since

    def hold(self, change: int) -> None:
        self.holds += change
        self._reading = (self.now(), None if self.holds > 0 else perf_counter())

    @contextmanager
    def held(self, change: int = 1) -> Iterator[None]:
        self.hold(change)
        try:
            yield
        finally:
            self.hold(-change)


clock = Clock()
