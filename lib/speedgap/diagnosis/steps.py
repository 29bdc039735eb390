"""Finds the repeating step among a run's loops, and projects a run that was cut short."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from speedgap.diagnosis.records import Loop, Observation, Sample, Site, Stack

OPTIMIZER = (
    "Optimizer.profile_hook_step",
    "apply_gradients",
    "BaseOptimizer.apply",
    "Trainer.fit",
    "Model.fit",
    "train_on_batch",
)
BACKWARD = ("_engine_run_backward", "GradientTape.gradient")
MODEL = ("Module._call_impl", "Layer.__call__")
# Stands for the steps to come where a loop does not tell its length, so that only steady steps count.
_ENDLESS = 1000
_QUICK_PASS_SECONDS, _BLOCKS = 0.02, 16


def loops_around(stack: Stack, loops: Sequence[Loop]) -> list[Loop]:
    """Outermost first."""
    found: list[Loop] = []
    for site in stack:
        here = [loop for loop in loops if loop.timed and loop.site.covers(site)]
        here.sort(key=lambda loop: (loop.in_library, loop.site.line, loop.site.column))
        found += [loop for loop in here if not any(loop is other for other in found)]
    return found


def find_chain(loops: Sequence[Loop], samples: Sequence[Sample]) -> list[Loop]:
    """The nested loops that lead to the step, which is the last of them."""
    groups: defaultdict[tuple[Stack, tuple[str, ...]], float] = defaultdict(float)
    for sample in samples:
        groups[sample.stack, sample.inside] += sample.seconds
    nests = [
        (
            list(takewhile(lambda loop: not loop.hot, loops_around(stack, loops))),
            Sample(0, seconds, stack, inside, ""),
        )
        for (stack, inside), seconds in groups.items()
    ]
    nests = [(nest, sample) for nest, sample in nests if nest]
    if not nests:
        # The run was over between two samples. A loop that was entered once is an outermost one.
        ran = (loop for loop in loops if loop.timed and not loop.hot)
        return sorted(ran, key=lambda loop: (loop.entries == 1, loop.timed[-1][1]))[-1:]
    # A training step is the innermost loop around the update, unless the model mostly runs elsewhere.
    for update in (OPTIMIZER, BACKWARD):
        if updating := [(nest, sample) for nest, sample in nests if sample.within(*update)]:
            chain = _descend(updating, lambda *_: True)
            training = sum(sample.seconds for nest, sample in nests if nest[0] is chain[0])
            elsewhere = (s for nest, s in nests if nest[0] is not chain[0] and s.within(*MODEL, "keras"))
            if 3 * training > sum(sample.seconds for sample in elsewhere):
                return chain
    outside_models = {id(loop) for nest, s in nests if not s.within(*MODEL) for loop in nest}
    return _descend(
        nests,
        lambda loop, share: share >= 0.8 and loop.passes >= 8 * loop.entries and id(loop) in outside_models,
    )


def _descend(nests: list[tuple[list[Loop], Sample]], is_step: Callable[[Loop, float], bool]) -> list[Loop]:
    chain: list[Loop] = []
    while True:
        depth, total = len(chain), sum(sample.seconds for _, sample in nests)
        inner: defaultdict[int, list[tuple[list[Loop], Sample]]] = defaultdict(list)
        for nest, sample in nests:
            if len(nest) > depth:
                inner[id(nest[depth])].append((nest, sample))
        if not inner:
            return chain
        nests = max(inner.values(), key=lambda group: sum(sample.seconds for _, sample in group))
        loop, share = nests[0][0][depth], sum(sample.seconds for _, sample in nests) / (total or 1)
        if chain and not (share > 0.5 and is_step(loop, share)):
            return chain
        chain.append(loop)


def side_loops(loops: Sequence[Loop], samples: Sequence[Sample], chain: Sequence[Loop]) -> list[Loop]:
    """Loops beside the step that hold a real share of the time, such as one that evaluates."""
    weights: Counter[Site] = Counter()
    for stack, count in Counter(sample.stack for sample in samples).items():
        nest = loops_around(stack, loops)
        if chain and not any(loop is chain[-1] for loop in nest):
            others = (loop for loop in nest if not any(loop is outer for outer in chain))
            quick = [loop for loop in others if steady_seconds(loop) < _QUICK_PASS_SECONDS]
            weights.update({loop.site: count for loop in quick[:1]})
    return [loop for loop in loops if weights[loop.site] > len(samples) / 20]


def planned_passes(chain: Sequence[Loop]) -> float | None:
    """How often the last loop would pass in a whole run, if the loops tell."""
    if not chain[0].length:
        return None
    total = float(chain[0].length * chain[0].entries)
    for outer, inner in pairwise(chain):
        if not inner.length and inner.entries < 2:
            return None
        total *= (inner.length or inner.passes / inner.entries) * inner.entries / max(outer.passes, 1)
    return max(total, chain[-1].passes)


def steady_passes(loop: Loop) -> list[tuple[int, float]]:
    """The later half, which is past any warming up."""
    later = loop.timed[len(loop.timed) // 2 :]
    return later if later and later[0][0] < later[-1][0] else loop.timed


def steady_seconds(loop: Loop) -> float:
    timed = steady_passes(loop)
    passes = timed[-1][0] - timed[0][0] if timed else 0
    return (timed[-1][1] - timed[0][1]) / passes if passes else 0.0


def steady_blocks(loop: Loop) -> tuple[float, ...]:
    """Seconds a pass, in each of a few stretches of the steady passes."""
    timed = steady_passes(loop)
    marks = timed[:: len(timed) // _BLOCKS + 1]
    return tuple((end - start) / (b - a) for (a, start), (b, end) in pairwise(marks) if b > a and end > start)


@dataclass(frozen=True)
class Pace:
    """A run's step, and how long the whole run takes."""

    chain: tuple[Loop, ...]
    step_seconds: float
    steps: float | None  # in a whole run
    missing: float  # steps that were inspected or never ran
    seconds: float

    @property
    def step(self) -> Loop | None:
        return self.chain[-1] if self.chain else None


def pace_of(run: Observation) -> Pace:
    chain = find_chain(run.loops, run.samples)
    if not chain:
        return Pace((), 0.0, None, 0, run.seconds)
    step = chain[-1]
    steps = step.passes if run.finished else planned_passes(chain)
    missing = (_ENDLESS * step.passes if steps is None else steps) - step.passes + step.inspected
    return Pace(
        tuple(chain), steady_seconds(step), steps, missing, run.seconds + missing * steady_seconds(step)
    )
