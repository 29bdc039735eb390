"""A user's own code in a `Study`, as `speedgap new` lays it out. Each use of it starts afresh."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np

from speedgap import frameworks
from speedgap.checks.equality import Limits, check_values
from speedgap.checks.snapshots import snapshot
from speedgap.checks.work import Work, watch
from speedgap.display import as_markdown, listed
from speedgap.profilers.results import Profile
from speedgap.profilers.run import MOST_OPERATIONS
from speedgap.profilers.spans import OUTSIDE
from speedgap.report.contents import contents, copied
from speedgap.report.showing import say
from speedgap.report.study import Study
from speedgap.timing.results import Comparison
from speedgap.timing.variant import Entry, FreshProcess, Variant

ORIGINAL = "original"
# Enough for a fix that forgets `zero_grad`, or an optimizer's momentum, to show.
_CHECKED_CALLS = 3
_UNREPEATABLE = (
    "**No fix was checked**, because the original gives other results each time that it starts afresh. "
    "Make everything that it changes inside `setup`, and give each random generator a seed."
)
_RANDOM = (
    "The original draws random numbers, and a fix that draws them in another order cannot match it. "
    "To check such a fix, draw them in `setup` and pass them in."
)


class OwnCode:
    """`setup()` returns the arguments of `original` and of its fixes: the model, the data and so on."""

    def __init__(self, study: Study, setup: Callable[[], object], original: Callable[..., object]) -> None:
        self.study, self.setup, self.original = study, setup, original
        arguments = self._arguments(setup)
        before = copied(self._contents(arguments))
        result = _bound(original, arguments)()
        after = copied(self._contents(arguments))
        # Only these are checked, so that a fix is free to keep its inputs in another form.
        self._changed = [path for path in after if _differs(after[path], before.get(path))]
        self._first = copied(contents({"result": result})), {path: after[path] for path in self._changed}
        self._returns_objects = not _can_be_compared(result)
        self._is_repeatable = self._repeats(study.seed)
        self._work: Work | None = None
        self._profile: Profile | None = None

    def version(
        self, function: Callable[..., object], setup: Callable[[], object] | None = None, **options: Any
    ) -> Variant:
        """`function` on fresh arguments, from its own `setup` if given. `options` are a `Variant`'s."""
        arguments = self._arguments(setup or self.setup)
        call = _bound(function, arguments)

        def state() -> dict[str, object]:
            found = self._contents(arguments)
            return {path: found.get(path) for path in self._changed}

        if self._changed:
            options.setdefault("state", state)
        if self._returns_objects:
            options.setdefault("checked_call", lambda: contents({"returned": call()}))
        return Variant(call, **options)

    def count(self) -> None:
        self._work = self.study.count({ORIGINAL: self.version(self.original).call})[ORIGINAL]

    def profile(self) -> None:
        """With the profiler of the framework that it uses, or with cProfile if none can trace it."""
        call = self.version(self.original).call
        busiest = _operations(call).most_common(1)
        tool = next((name for name, count in busiest if count < MOST_OPERATIONS), "cprofile")
        self._profile = self.study.profile("profile", call, tool)

    def compare(self, fixes: Mapping[str, Callable[..., object] | Entry]) -> Comparison:
        """Check each fix against the original, and time them in turns."""
        if ORIGINAL in fixes:
            raise ValueError(f"{ORIGINAL!r} is timed anyway: give each fix another name")
        versions = {
            name: fix if isinstance(fix, Variant | FreshProcess) or not callable(fix) else self.version(fix)
            for name, fix in {ORIGINAL: self.original, **fixes}.items()
        }
        floor = self.study.floor(self._work) if self._work and self._work.matrix_flops else None
        ladder = self.study.ladder(
            "ladder", versions, check=self._is_repeatable, steps=_CHECKED_CALLS, floor=floor
        )
        if doubts := self._doubts(ladder):
            say(doubts)
        return ladder

    def conclude(self, ladder: Comparison, cause: str = "") -> None:
        """Write the short answer. Without a `cause` in the user's words, it says what the profile found."""
        self.study.conclude(ladder, cause=cause or self._measured_cause(), explanation=self._doubts(ladder))

    def _arguments(self, setup: Callable[[], object]) -> tuple[object, ...]:
        frameworks.seed_generators(self.study.seed)
        made = setup()
        frameworks.seed_generators(self.study.seed)
        return made if isinstance(made, tuple) else () if made is None else (made,)

    def _contents(self, arguments: tuple[object, ...]) -> dict[str, object]:
        names = dict(enumerate(inspect.signature(self.original).parameters))
        return contents({names.get(n, f"argument {n + 1}"): value for n, value in enumerate(arguments)})

    def _repeats(self, seed: int) -> bool:
        """Whether a fresh original's first call, with this seed, does what it did before."""
        again = self.version(self.original)
        frameworks.seed_generators(seed)
        result = contents({"result": again.call()})
        state: Any = again.state() if again.state else {}
        try:
            check_values(snapshot((copied(result), copied(state))), snapshot(self._first), Limits())
        except AssertionError:
            return False
        return True

    def _measured_cause(self) -> str:
        if not (profile := self._profile):
            return ""
        top = profile.rows[0]
        place = "Python, between the operations" if top.name == OUTSIDE else top.name
        repeats = f", which runs {top.calls:,.0f} times" if top.calls >= 2 else ""
        share = top.self_seconds / profile.self_seconds
        found = f"The largest share of the time, {share:.0%}, is in {place}{repeats}"
        if self._work and self._work.calls > 1:
            return f"One call makes {self._work.calls:,} array operations. {found}"
        return found

    def _doubts(self, ladder: Comparison) -> str:
        """What a reader must know about the fixes that were not checked, or did not pass."""

        def named(status: str) -> str:
            names = [f"“{as_markdown(fix.name)}”" for fix in ladder.timings[1:] if fix.status == status]
            return listed(names) if names else ""

        doubts = []
        if not self._is_repeatable:
            doubts.append(_UNREPEATABLE)
        elif unchecked := named("unchecked"):
            doubts.append(
                f"**Nothing shows that {unchecked} can be trusted**: there were no numbers to compare."
            )
        if wrong := named("wrong"):
            doubts.append(f"The results of {wrong} differ from the original's, so that is no fix.")
            doubts += [] if self._repeats(self.study.seed + 1) else [_RANDOM]
        if failed := named("failed"):
            doubts.append(f"An error stopped {failed}; the table of times quotes it.")
        return " ".join(doubts)


def _bound(function: Callable[..., object], arguments: tuple[object, ...]) -> Callable[[], object]:
    """A function without parameters, such as another framework's version, brings its own data."""
    with suppress(ValueError):  # a built-in may have no signature
        if not inspect.signature(function).parameters:
            return function
    return partial(function, *arguments)


def _can_be_compared(result: object) -> bool:
    try:
        snapshot(result)
    except TypeError:
        return False
    return True


def _differs(now: np.ndarray, before: np.ndarray | None) -> bool:
    return before is None or now.tobytes() != before.tobytes()


def _operations(call: Callable[[], object]) -> Counter[str]:
    """How many each framework with a profiler makes."""
    counts: Counter[str] = Counter()
    with ExitStack() as watchers:
        for name in filter(frameworks.loaded, ("torch", "tensorflow")):
            watchers.enter_context(watch(name, lambda _, name=name: counts.update([name])))  # type: ignore[misc]
        call()
    return counts
