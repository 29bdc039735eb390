"""Scores `diagnose` and `compare` on the scripts in cases/."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from speedgap.display import significant

CASES = Path(__file__).parent / "cases"
HEADER = (
    "Case",
    "Found",
    "Answer",
    "With fixes",
    "Claimed",
    "Applied",
    "Reference fix",
    "Reached",
    "Verdict",
)
ROUNDS = 3
# Apart from speedgap's own clock: import what the script will need, then time the script.
TIMER = """
import runpy, sys, time
text = open(sys.argv[1]).read()
if "torch" in text:
    import torch, torch._dynamo
if "keras" in text or "tensorflow" in text:
    import keras, tensorflow
sys.argv, start = sys.argv[1:], time.perf_counter()
runpy.run_path(sys.argv[0], run_name="__main__")
print(time.perf_counter() - start)
"""


def ask(folder: Path, *words: str) -> tuple[dict, float]:
    start = time.monotonic()
    command = [sys.executable, "-m", "speedgap", *words, "--json", "answer.json"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return json.loads((folder / "answer.json").read_text()), time.monotonic() - start


def seconds(script: Path) -> float:
    command = [sys.executable, "-c", TIMER, script.name]
    return float(
        subprocess.run(command, cwd=script.parent, check=True, capture_output=True).stdout.split()[-1]
    )


def verdict(**checks: bool) -> str:
    missed = [name for name, passed in checks.items() if not passed]
    return f"MISSED: {', '.join(missed)}" if missed else "met"


def gains(folder: Path, answer: dict) -> tuple[float, float, float]:
    """The speed-ups that the best fix claims, that it has once applied, and that the reference has."""
    best = max(answer["fixes"], key=lambda fix: fix["speedup"], default={"speedup": 1.0, "patch": ""})
    patched = shutil.copytree(folder, folder.with_suffix(".patched"))
    patch = (answer["patch"] or best["patch"]).encode()
    subprocess.run(["git", "apply", "--allow-empty"], input=patch, cwd=patched, check=True)
    scripts = (folder / "train.py", patched / "train.py", folder / "fixed.py")
    rounds = [[seconds(script) for script in scripts] for _ in range(ROUNDS)]
    original, ours, reference = map(statistics.median, zip(*rounds, strict=True))
    return best["speedup"], original / ours, original / reference


def score_case(folder: Path, expected: dict) -> tuple[list[str], float | None]:
    quick, naming = ask(folder, "diagnose", "train.py", "--no-fix")
    answer, fixing = ask(folder, "diagnose", "train.py")
    wanted = [(cause, expected["file"], expected["line"]) for cause in expected["causes"]]
    right = all(
        [(f["cause"], f["file"], expected["line"] and f["line"]) for f in each["findings"]] == wanted
        for each in (quick, answer)
    )
    row = [
        folder.name,
        ", ".join(f["cause"] for f in answer["findings"]) or "nothing",
        f"{naming:.0f} s",
        f"{fixing:.0f} s",
    ]
    outcome = verdict(findings=right, time=naming <= 30 and fixing <= 120) + " (busy)" * answer["busy"]
    if not wanted:
        return [*row, "", "", "", "", outcome], None
    speedups = gains(folder, answer)
    reached = speedups[1] / speedups[2]
    return [*row, *(f"{significant(x)}×" for x in speedups), f"{reached:.0%}", outcome], reached


def score_pair(folder: Path, expected: dict) -> tuple[list[str], None]:
    answer, taken = ask(folder, "compare", "a.py", "b.py")
    ratio, right = answer["work_ratio"] or 0, answer["equal_work"] == expected["equal_work"]
    kinds = ", ".join(text.partition(":")[0] for text in answer["differences"]) or "equal"
    outcome = verdict(equality=right, ratio=abs(ratio / expected["work_ratio_a_over_b"] - 1) <= 0.1)
    return [folder.name, f"{kinds}, {ratio:.2f}× the work", f"{taken:.0f} s", *[""] * 5, outcome], None


def rows(only: list[str]) -> list[list[str]]:
    scored = []
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(CASES, Path(scratch, "cases"))
        for file, score in {"expected.json": score_case, "expected_pairs.json": score_pair}.items():
            for name, expected in json.loads((copy / file).read_text()).items():
                if name in only or not only:
                    scored.append(score(copy / name, expected))
                    print(*scored[-1][0], flush=True)
    table = [row for row, _ in scored]
    if reached := [share for _, share in scored if share is not None]:
        median = statistics.median(reached)
        table.append(["Median", *[""] * 6, f"{median:.0%}", verdict(median=median >= 0.8)])
    return table
