"""A watched run, as shares of the whole run's time, in the form that detectors query."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from speedgap.diagnosis.codebase import Codebase
from speedgap.diagnosis.program import Program
from speedgap.diagnosis.records import Event, Loop, Observation, Op, Sample, Site, Stack
from speedgap.diagnosis.source import Source
from speedgap.diagnosis.steps import BACKWARD, OPTIMIZER, loops_around, pace_of, steady_passes

K = TypeVar("K", bound=Hashable)
# Below this, a pattern is not worth an edit.
THRESHOLD = 0.10
_ABOUT_THE_SAME = 0.6
COMPILING = ("_create_concrete_function", "convert_frame:_compile", "speedgap.engine.choice")
LOADING = ("torch.utils.data.", "tensorflow.python.data.", "data_adapters")
_LIBRARIES = ("torch", "tensorflow", "keras", "tf_keras", "numpy", "speedgap")
OTHER_PYTHON = "Other Python, and waiting"


def share(samples: Iterable[Sample]) -> float:
    return sum(sample.seconds for sample in samples)


def ranked(weights: Iterable[tuple[K, float]]) -> dict[K, float]:
    """Summed by key, the largest first."""
    totals: defaultdict[K, float] = defaultdict(float)
    for key, weight in weights:
        totals[key] += weight
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def costliest(weights: Iterable[tuple[Site, float]]) -> list[Site]:
    """Of those that cost about the same, the earliest leads, so that chance does not choose among them."""
    totals = ranked(weights)
    top = max(totals.values(), default=0)
    level = sorted(site for site, total in totals.items() if total >= _ABOUT_THE_SAME * top)
    return list(dict.fromkeys([*level[:1], *totals]))


def sites(samples: Iterable[Sample]) -> list[Site]:
    """The user's innermost sites, the costliest first."""
    return costliest((sample.stack[-1], sample.seconds) for sample in samples)


class Evidence:
    def __init__(self, program: Program, run: Observation) -> None:
        self.program, self.run, self.pace = program, run, pace_of(run)
        self.step = self.pace.step
        self.ops = self.step.ops if self.step else []
        self._nests: dict[Stack, list[Loop]] = {}
        # Steady steps also stand for those that were inspected or never ran.
        timed = steady_passes(self.step) if self.step else [(0, 0.0)]
        start, end = timed[0][1], timed[-1][1]
        steady = share(sample for sample in run.samples if start < sample.time <= end)
        stretch = 1 + (self.pace.seconds - run.seconds) / (steady or 1)
        weights = [s.seconds * (stretch if start < s.time <= end else 1) for s in run.samples]
        total = sum(weights) or 1
        self.all_samples = [s._replace(seconds=w / total) for s, w in zip(run.samples, weights, strict=True)]
        self.steady = [sample for sample in self.all_samples if start < sample.time <= end]
        self.samples = list(self.all_samples)  # those that no cause has claimed; `seconds` is now a share
        self.found: list[str] = []
        self._claimed: set[int] = set()

    def claim(self, samples: Iterable[Sample], ops: Iterable[Op]) -> None:
        """Their time has its cause, and no later one may count it again."""
        self._claimed.update(map(id, (*samples, *ops)))
        self.samples = [sample for sample in self.samples if id(sample) not in self._claimed]
        vars(self).pop("_share_a_second", None)

    def where(self, test: Callable[[Sample], Any]) -> list[Sample]:
        return list(filter(test, self.samples))

    def events(self, cause: str, kind: str | None = None) -> list[Event]:
        """The most frequent first. `kind` picks those whose detail starts with it."""
        events = (e for e in self.run.events if e.name == cause and (kind is None or e.detail[0] == kind))
        return sorted(events, key=lambda event: -event.calls)

    def source(self, site: Site) -> Source:
        return self.program.source(site.file)

    def sources(self) -> list[Source]:
        """Every file of the user's that was seen to run."""
        seen: list[Any] = [*self.all_samples, *self.ops, *self.run.events]
        files = dict.fromkeys([self.program.script, *(site.file for item in seen for site in item.stack)])
        return [self.program.source(file) for file in files]

    @cached_property
    def code(self) -> Codebase:
        """Those files, and the user's others that they import."""
        return Codebase(self.program.with_imports(self.sources()))

    def loops(self, stack: Stack) -> list[Loop]:
        if stack not in self._nests:
            self._nests[stack] = loops_around(stack, self.run.loops)
        return self._nests[stack]

    def inside(self, loop: Loop | None, stack: Stack) -> bool:
        return any(loop is other for other in self.loops(stack))

    def per_step(self, amounts: Iterable[float]) -> float:
        return sum(amounts) / max(self.step.inspected if self.step else 0, 1)

    @cached_property
    def _share_a_second(self) -> dict[Site, float]:
        """Each site's sampled share is split among its operations by their inspected times."""
        sampled = ranked((sample.stack[-1], sample.seconds) for sample in self.samples)
        inspected = ranked((op.stack[-1], op.seconds) for op in self.ops if op.stack)
        return {site: sampled.get(site, 0) / seconds for site, seconds in inspected.items() if seconds}

    def op_share(self, ops: Sequence[Op], part: Callable[[Op], float] = lambda op: 1.0) -> float:
        """The share of the run in these operations, or in a `part` of each: the lesser of two estimates."""
        ops = [op for op in ops if op.stack and id(op) not in self._claimed]
        sampled = sum(op.seconds * part(op) * self._share_a_second.get(op.stack[-1], 0) for op in ops)
        if not self.run.whole_steps or not self.step:
            return sampled
        steps = self.pace.missing + self.step.passes - self.step.inspected
        return min(sampled, self.per_step(op.seconds * part(op) for op in ops) * steps / self.pace.seconds)

    @cached_property
    def _tensor_lines(self) -> set[tuple[str, int]]:
        return {op.stack[-1].place for op in self.ops if op.stack}

    def part_of(self, sample: Sample) -> str:
        if sample.within(*COMPILING):
            return "Tracing and compiling"
        if self.step and not self.inside(self.pace.chain[0], sample.stack):
            return "Before and after the loop"
        if sample.within(*LOADING):
            return "Loading batches"
        if sample.within(*BACKWARD):
            return "Backward"
        if sample.within("polymorphic_function:Function.__call__", "Trainer.fit"):
            return "TensorFlow graphs, and calling them"
        if sample.within(*OPTIMIZER):
            return "Optimizer"
        return "Forward, and other array work" if self.is_array_work(sample) else OTHER_PYTHON

    def is_array_work(self, sample: Sample) -> bool:
        # A sample lands on an operator only while native code has let go of the interpreter.
        named = sample.callee == "operator" or sample.callee.startswith(_LIBRARIES)
        called = any(frame.startswith(_LIBRARIES) for frame in sample.inside[-1:])
        return named or called or sample.stack[-1].place in self._tensor_lines
