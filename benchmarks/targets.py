"""What is measured, against whom, and the bar for each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from benchmarks import anything_else, convolutions, forwards, posts, recurrent, small_steps, trainers
from benchmarks.peers import GRAPHED
from speedgap import check_equal

LEVEL = 0.95


@dataclass(frozen=True)
class Target:
    name: str
    variants: Callable[[], dict]
    must: float | None = None
    goal: float | None = None
    against: tuple[str, ...] = ()  # by default, whichever peer is fastest
    group: str = ""
    options: dict = field(default_factory=dict)
    tf32: bool = False  # on a GPU, whether cuDNN and JAX keep their default of rounding to TF32


# A group's target is for the geometric mean of its rows.
GROUPS = dict.fromkeys(("ten other steps", "four other cells", "three other networks"), (1.5, 2))
# Past a few million activations, one that rounds to the other side of a ReLU's kink is to be expected.
LARGE = {"check": partial(check_equal, rtol=5e-3, atol=1e-3), "steps": 5}
TARGETS = [
    Target("Question 1, DDQN step", posts.question_1, 1.5, 2),
    Target("Question 2, tiny forward, float64", forwards.question_2, 2, 4),
    Target("Tiny forward, 4-32-32-2, tanh", partial(forwards.policy, [4, 32, 32, 2], (), "tanh"), 2, 4),
    Target(
        "Tiny forward, 17-64-64-6, batch 4", partial(forwards.policy, [17, 64, 64, 6], (4,), "relu"), 2, 4
    ),
    Target("Question 5, actor update", partial(posts.question_5, posts.actor_update, "actor_update"), 2, 3),
    Target("Question 5, learn step", partial(posts.question_5, posts.learn_step, "learn"), 2, 3),
    *(
        Target(f"Step: {name}", partial(trainers.variants, step), group="ten other steps")
        for name, step in small_steps.STEPS.items()
    ),
    Target("Question 3, single cell", recurrent.single_cell, 2, against=("eager",)),
    Target("Question 3, single cell", recurrent.single_cell, goal=2, against=("JAX",)),
    Target(
        "Question 3, 100 steps",
        recurrent.posted_sequence,
        2,
        against=("JAX",),
        options={"steps": 2, "rounds": 12},
    ),
    Target("Question 3, 100 steps", recurrent.posted_sequence, LEVEL, 1.3, against=("nn.LSTM",)),
    *(
        Target(
            f"Cell: {name}",
            partial(recurrent.other_cell, *cell),
            group="four other cells",
            options={"steps": 1},
        )
        for name, cell in recurrent.CELLS.items()
    ),
    Target("Question 4, stride 2", convolutions.question_4, 2, 4, options={"steps": 4, "rounds": 7}),
    *(
        Target(
            f"Network: {name}", partial(trainers.variants, step), group="three other networks", options=LARGE
        )
        for name, step in convolutions.NETWORKS.items()
    ),
    *(
        Target(f"Other: {name}", partial(anything_else.large, step), LEVEL, options=LARGE)
        for name, step in anything_else.STEPS.items()
    ),
    Target("Other: one operation, not capturable", anything_else.uncapturable, LEVEL),
]


def on_gpu(name, variants, *bars, **details):
    """One measurement, with a (rival, must, goal) for each row."""
    variants = partial(variants, device="cuda")
    return [Target(f"GPU: {name}", variants, must, goal, (rival,), **details) for rival, must, goal in bars]


STEP_BARS = (("eager", 10, None), ("JAX", LEVEL, 2), (GRAPHED, None, None))
SEQUENCE_BARS = (("nn.LSTM", LEVEL, None), ("JAX", None, 2))
CONVOLUTION_BARS = ((GRAPHED, 1.2, 2), ("JAX", None, None))
ROUNDED = {"check": partial(check_equal, rtol=3e-2, atol=1e-3), "steps": 4}
ACTOR_UPDATE = partial(posts.question_5, posts.actor_update, "actor_update")
GPU_TARGETS = [
    *on_gpu("question 1, DDQN step", posts.question_1, *STEP_BARS),
    *on_gpu("question 5, actor update", ACTOR_UPDATE, *STEP_BARS),
    *on_gpu("question 5, learn step", partial(posts.question_5, posts.learn_step, "learn"), *STEP_BARS),
    *on_gpu(
        "question 3, single cell",
        recurrent.single_cell,
        *(("eager", 10, 20), ("JAX", None, None), (GRAPHED, None, None)),
    ),
    *on_gpu("question 3, 100 steps", recurrent.posted_sequence, *SEQUENCE_BARS, options={"steps": 2}),
    *on_gpu(
        "question 3, 100 steps, peers in TF32",
        recurrent.posted_sequence,
        *SEQUENCE_BARS,
        options=ROUNDED,
        tf32=True,
    ),
    *on_gpu("question 4, stride 2", convolutions.question_4, *CONVOLUTION_BARS, options=LARGE),
    *on_gpu(
        "question 4, stride 2, peers in TF32",
        convolutions.question_4,
        *CONVOLUTION_BARS,
        options=ROUNDED,
        tf32=True,
    ),
    *(
        target
        for name, step in (small_steps.STEPS | convolutions.NETWORKS | anything_else.STEPS).items()
        for target in on_gpu(name, partial(anything_else.large, step), ("eager", LEVEL, None), options=LARGE)
    ),
    *(
        target
        for name, cell in recurrent.CELLS.items()
        for target in on_gpu(
            name, partial(recurrent.other_cell, *cell), ("JAX", None, None), options={"steps": 1}
        )
    ),
]
