"""Measures the targets. Words on the command line select rows, and a whole table is written to docs/speed.md.

`diagnose` and `models` name two long suites, which run only when asked for.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial

import jax
import torch

from benchmarks import diagnosis, models, recurrent
from benchmarks.report import report
from benchmarks.targets import GPU_TARGETS, GROUPS, LEVEL, TARGETS
from speedgap import compare, scan
from speedgap.display import duration, quantity, significant

HEADER = ("Work", "Eager", "speedgap", "Against", "Its time", "Speed-up (95%)", "Must", "Goal", "Verdict")


STARTUPS = {"ddqn_step": (60, 10), "learn_step": (120, 10)}


def verdict(speedup, must, goal):
    if goal and speedup >= goal:
        return "goal met"
    if must is None:
        return "goal not met" if goal else ""
    return "met" if speedup >= must else "MISSED"


def bars(must, goal):
    return ["level" if bar == LEVEL else f"{bar:g}×" if bar else "" for bar in (must, goal)]


def measure(target, results, device):
    """Targets of one name judge one measurement."""
    if target.name not in results:
        torch.compiler.reset()
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = target.tf32, True
        with (
            jax.enable_x64("float64" in target.name),
            jax.default_device(jax.devices("gpu" if device == "cuda" else "cpu")[0]),
            jax.default_matmul_precision("default" if target.tf32 else "highest"),
        ):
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


def changing_rows():
    for program in ("varying_lengths", "hidden_shapes"):
        excess = isolated("excess_over_eager", program)
        name = f"A whole run with {program.replace('_', ' ')}, less its first compilation"
        yield limit_row(name, "", f"{significant(excess)}× eager's time", "1.1×", excess <= 1.1)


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


def interface_rows():
    commands = {"import speedgap": ["-c", "import speedgap"], "speedgap --help": ["-m", "speedgap", "--help"]}
    for name, words in commands.items():
        run = partial(subprocess.run, [sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
        seconds = compare({name: run}, rounds=5)[name].median
        yield limit_row(f"`{name}`, in a new process", "", duration(seconds), "0.5 s", seconds < 0.5)
    for what, spell in {"seconds": duration, "memory": partial(quantity, unit="B")}.items():
        few, many = (isolated(f"profile_{what}", count) for count in (5000, 50_000))
        name = f"Profiling 5,000 and 50,000 operations, {what.replace('seconds', 'time')}"
        yield limit_row(name, "", f"{spell(few)} to {spell(many)}", "linear", many < 14 * few)


def target_rows(targets, device):
    rows, groups, results = [], {}, {}
    for target in targets:
        speedup, row = measure(target, results, device)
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
    return rows


def main(words):
    if words == ["models"]:
        return int(report(models.HEADER, models.rows(), "models"))
    if words[:1] == ["diagnose"]:
        return int(report(diagnosis.HEADER, diagnosis.rows(words[1:]), None if words[1:] else "diagnose"))

    def chosen(name):
        return not words or any(word.lower() in name.lower() for word in words)

    rows = target_rows([target for target in TARGETS if chosen(target.name)], "cpu")
    others = {
        "start-up": startup_rows,
        "changing": changing_rows,
        "memory": memory_rows,
        "interfaces": interface_rows,
    }
    for name, more in others.items():
        rows += more() if chosen(name) else ()
    missed = bool(rows) and report(HEADER, rows, None if words else "cpu")
    targets = [target for target in GPU_TARGETS if chosen(target.name)]
    if targets and not (torch.cuda.is_available() and jax.default_backend() == "gpu"):
        print("\nThe GPU rows are left out: they need a GPU that both PyTorch and JAX can use.")
    elif targets:
        missed |= report(
            HEADER, target_rows(targets, "cuda"), "cuda" if targets == GPU_TARGETS else None, "cuda"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
