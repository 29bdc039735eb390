"""What `accelerate` tried, what won, and why the rest lost."""

import math
import time
from dataclasses import dataclass

from speedgap.display import ShownAsTable, Table, duration, significant
from speedgap.engine.trace import Unsupported

EAGER = "eager"


@dataclass(frozen=True)
class Candidate:
    name: str
    seconds: float | None
    verdict: str


@dataclass(frozen=True)
class Attempt:
    """One capture, and the choice that followed it."""

    call: int
    chosen: str
    candidates: tuple[Candidate, ...]
    seconds_spent: float
    obstacle: str = ""  # why it could not be captured, and what to change
    where: str = ""
    operations: int = 0
    kernels: int = 0
    left_to_pytorch: tuple[str, ...] = ()
    steps: int = 0  # for `scan`, the length of the sequence that was timed

    def _seconds(self, name: str) -> float:
        return next(candidate.seconds for candidate in self.candidates if candidate.name == name) or math.inf

    @property
    def speedup(self) -> float:
        return 1.0 if self.is_eager else self._seconds(EAGER) / self._seconds(self.chosen)

    @property
    def pays_off_after(self) -> int | None:
        """The number of calls that earn back the time spent on compiling and choosing."""
        if self.is_eager:
            return None
        return math.ceil(self.seconds_spent / max(self._seconds(EAGER) - self._seconds(self.chosen), 1e-9))

    @property
    def is_eager(self) -> bool:
        return self.chosen == EAGER

    @property
    def is_disputed(self) -> bool:
        """Whether it stays eager after a candidate failed its check, and so was never timed."""
        return self.is_eager and any(candidate.seconds is None for candidate in self.candidates)

    @property
    def why_eager(self) -> str:
        return self.obstacle or "no compiled candidate was both right and faster"

    def summary(self) -> str:
        if self.is_eager:
            place = f" At {self.where}" if self.where else ""
            return f"Call {self.call}: runs eagerly, because {self.why_eager}.{place}"
        of_length = f" of {self.steps} steps" if self.steps else ""
        others = f" PyTorch's own kernels still run {', '.join(self.left_to_pytorch)}." * bool(
            self.left_to_pytorch
        )
        return (
            f"Call {self.call}: {self.operations:,} operations became {self.kernels:,} "
            f"kernel{'s' * (self.kernels != 1)}, about "
            f"{significant(self.speedup, 2)}× faster in trials. Compiling and choosing took "
            f"{duration(self.seconds_spent)}, "
            f"which pays off after about {self.pays_off_after:,} calls{of_length}.{others}"
        )


def failed_attempt(error: Exception, call: int, started: float) -> Attempt:
    obstacle = str(error) if isinstance(error, Unsupported) else f"the compiler failed ({error!r})"
    return Attempt(call, EAGER, (), time.perf_counter() - started, obstacle, getattr(error, "where", ""))


@dataclass(frozen=True)
class Route:
    """The calls that went one way: down one compiled path, or to the original."""

    name: str
    calls: int
    seconds: float  # in all
    eager_seconds: float | None = None  # what compiled calls would have taken otherwise

    def summary(self) -> str:
        if not self.calls:
            return f"0 {self.name}"
        eagerly = (
            f", against {duration(self.eager_seconds / self.calls)} eagerly" if self.eager_seconds else ""
        )
        return f"{self.calls:,} {self.name} ({duration(self.seconds / self.calls)} each{eagerly})"


@dataclass(frozen=True, repr=False)
class Explanation(ShownAsTable):
    name: str
    attempts: tuple[Attempt, ...]
    eager_calls: int
    accelerated: bool  # whether the latest call took a compiled path, or chose one
    routes: tuple[Route, ...] = ()
    seconds_saved: float | None = None  # against eager calls, after compiling; negative for a loss

    def table(self) -> Table:
        rows = [
            (str(attempt.call), c.name, duration(c.seconds) if c.seconds else "", c.verdict)
            for attempt in self.attempts
            for c in attempt.candidates
        ]
        notes = [attempt.summary() for attempt in self.attempts] or [
            "Nothing is compiled until three calls have been alike."
        ]
        return Table(
            ("Call", "Candidate", "Best time", "Verdict"),
            rows,
            [*notes, *self._use()],
            caption=f"The ways of running {self.name} that were tried",
        )

    def _use(self) -> list[str]:
        notes = [f"Calls of {self.name} so far: {'; '.join(route.summary() for route in self.routes)}."]
        if self.seconds_saved is not None and self.attempts:
            outcome = "saved" if self.seconds_saved >= 0 else "lost"
            notes.append(f"With compiling counted, it has {outcome} {duration(abs(self.seconds_saved))}.")
        return notes
