"""Measures every target. Words on the command line select rows; a full run rewrites docs/speed.md's table."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import jax
import torch

from benchmarks import anything_else, convolutions, forwards, posts, recurrent, small_steps, trainers
from speedgap import check_equal, compare, scan
from speedgap.display import Table, duration, quantity, significant
from speedgap.report.pages import replace_between_marks
from speedgap.timing.machine import describe_machine

LEVEL = 0.95
HEADER = ("Work", "Eager", "speedgap", "Against", "Its time", "Speed-up (95%)", "Must", "Goal", "Verdict")


@dataclass(frozen=True)
class Target:
    name: str
    variants: Callable[[], dict]
    must: float | None = None
    goal: float | None = None
    against: tuple[str, ...] = ()  # by default, whichever peer is fastest
    group: str = ""
    options: dict = field(default_factory=dict)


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
STARTUPS = {"ddqn_step": (60, 10), "learn_step": (120, 10)}


def verdict(speedup, must, goal):
    if goal and speedup >= goal:
        return "goal met"
    if must is None:
        return "goal not met" if goal else ""
    return "met" if speedup >= must else "MISSED"


def bars(must, goal):
    return ["level" if bar == LEVEL else f"{bar:g}×" if bar else "" for bar in (must, goal)]


def measure(target, results):
    """Targets of one name judge one measurement."""
    if target.name not in results:
        torch.compiler.reset()
        with jax.enable_x64("float64" in target.name):
            options = {"check": True, "steps": 6, "seed": 0, "seconds": 1.0} | target.options
            results[target.name] = compare(target.variants(), **options)
        print(f"\n{target.name}\n{results[target.name]}", flush=True)
    result = results[target.name]
    if faulty := [timing.name for timing in result.timings if timing.status != "verified"]:
        return 0.0, (target.name, *[""] * 7, f"MISSED: {', '.join(faulty)} not verified")
    rivals = [t for t in result.ranking() if t.name != "speedgap" and t.name in (target.against or [t.name])]
    ratio, ours = result.speedup("speedgap", rivals[0].name), result["speedgap"].median
    outcome = verdict(ratio.estimate, target.must, target.goal)
    if outcome == "MISSED" and target.must == LEVEL and ours - rivals[0].median < 1e-6:
        outcome = "met, within 1 µs"
    times = (duration(result["eager"].median), duration(ours), rivals[0].name, duration(rivals[0].median))
    return ratio.estimate, (
        target.name,
        *times,
        str(ratio),
        *bars(target.must, target.goal),
        outcome + " (busy)" * result.busy,
    )


def isolated(figure, argument, **environment):
    command = [sys.executable, "-m", "benchmarks.isolated", figure, str(argument)]
    return float(subprocess.check_output(command, env=os.environ | environment))


def limit_row(name, eager, ours, must, met):
    return name, eager, ours, "", "", "", must, "", "met" if met else "MISSED"


def startup_rows():
    for step, limits in STARTUPS.items():
        with tempfile.TemporaryDirectory() as cache:
            for kind, limit in zip(("cold", "from the cache"), limits, strict=True):
                seconds = isolated("seconds_to_start", step, SPEEDGAP_CACHE=cache, NUMBA_CACHE_DIR=cache)
                name = f"Start-up of the {step.replace('_', ' ').replace('ddqn', 'DDQN')}, {kind}"
                yield limit_row(name, "", duration(seconds), f"{limit} s", seconds <= limit)


def memory_rows():
    eager, steady, choosing = (
        isolated("autoencoder_memory", mode) for mode in ("eager", "steady", "choosing")
    )
    yield limit_row(
        "Question 4, peak memory", quantity(eager, "B"), quantity(steady, "B"), "eager's", steady <= eager
    )
    yield "Question 4, peak memory while choosing", "", quantity(choosing, "B"), *[""] * 6
    short, long = (isolated("scan_memory", length) for length in (100, 1000))
    growth = f"{quantity(short, 'B')} to {quantity(long, 'B')}"
    yield limit_row("Question 3, memory from 100 to 1,000 steps", "", growth, "linear", long < 12 * short)
    times = compare({str(n): recurrent.looped(scan, n) for n in (100, 1000)}, rounds=5)
    growth = " to ".join(duration(timing.median) for timing in times.timings)
    yield limit_row(
        "Question 3, time from 100 to 1,000 steps",
        "",
        growth,
        "linear",
        times.speedup("100", "1000").estimate < 12,
    )


def main(words):
    def chosen(name):
        return not words or any(word.lower() in name.lower() for word in words)

    rows, groups, results = [], {}, {}
    for target in filter(lambda target: chosen(target.name), TARGETS):
        speedup, row = measure(target, results)
        rows.append(row)
        if target.group:
            groups.setdefault(target.group, []).append(speedup or 1e-9)
            if len(groups[target.group]) == sum(other.group == target.group for other in TARGETS):
                mean, bar = statistics.geometric_mean(groups[target.group]), GROUPS[target.group]
                rows.append(
                    (
                        f"Geometric mean of the {target.group}",
                        *[""] * 4,
                        f"{significant(mean)}×",
                        *bars(*bar),
                        verdict(mean, *bar),
                    )
                )
    rows += [*(startup_rows() if chosen("start-up") else ()), *(memory_rows() if chosen("memory") else ())]
    machine = describe_machine(torch.get_num_threads())
    note = f"{machine.label}; {', '.join(f'{name} {version}' for name, version in machine.versions.items())}."
    print(f"\n{Table(HEADER, rows, [note])}")
    if not words:
        lines = [f"| {' | '.join(row)} |" for row in (HEADER, ["---"] * len(HEADER), *rows)]
        replace_between_marks(Path("docs/speed.md"), "\n".join(["", *lines, "", note, ""]))
    return int(any("MISSED" in row[-1] for row in rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
