"""Scores `diagnose` and `compare` on a folder of cases: `python -m benchmarks.diagnosis FOLDER [CASE ...]`.

Each `NAME/train.py` has an entry in `expected.json`, and beside it a reference fix, `fixed.py`. Each pair
`NAME/a.py` and `NAME/b.py` has an entry in `expected_pairs.json`. Times are without fixes, then with.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from speedgap.display import Table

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


def score_case(folder: Path, expected: dict) -> tuple[list[str], float | None]:
    _, naming = ask(folder, "diagnose", "train.py", "--no-fix")
    answer, taken = ask(folder, "diagnose", "train.py")
    found = answer["findings"]
    right = [finding["cause"] for finding in found] == expected["causes"]
    if right and expected["line"]:
        right = (found[0]["file"], found[0]["line"]) == (expected["file"], expected["line"])
    named = ", ".join(f"{f['cause']} at {f['file']}:{f['line']}" for f in found) or "none"
    row = [
        folder.name,
        named,
        "right" if right else "WRONG",
        f"{naming:.0f} s, {taken:.0f} s",
        "busy" * ("busy" in str(answer["notes"])),
    ]
    if not expected["causes"]:
        return [*row, "", "", "", ""], None
    if not answer["fixes"]:
        return [*row, "none", "", "", "0%"], 0.0
    best = max(answer["fixes"], key=lambda fix: fix["speedup"])
    patched = shutil.copytree(folder, folder.with_suffix(".patched"))
    subprocess.run(
        ["git", "apply"], input=(answer["patch"] or best["patch"]).encode(), cwd=patched, check=True
    )
    scripts = (folder / "train.py", patched / "train.py", folder / "fixed.py")
    rounds = [[seconds(script) for script in scripts] for _ in range(ROUNDS)]
    original, ours, reference = map(statistics.median, zip(*rounds, strict=True))
    gains = (best["speedup"], original / ours, original / reference)
    return [*row, *(f"{gain:.2f}×" for gain in gains), f"{reference / ours:.0%}"], reference / ours


def score_pair(folder: Path, expected: dict) -> list[str]:
    answer, taken = ask(folder, "compare", "a.py", "b.py")
    ratio = (answer["work_ratio"] or 0) / expected["work_ratio_a_over_b"]
    right = answer["equal_work"] == expected["equal_work"] and abs(ratio - 1) <= 0.1
    kinds = ", ".join(text.partition(":")[0] for text in answer["differences"]) or "none"
    return [
        folder.name,
        kinds,
        f"{answer['work_ratio'] or 0:.3f}",
        "right" if right else "WRONG",
        f"{taken:.0f} s",
    ]


def main(cases: str, *only: str) -> None:
    def chosen(file: str) -> dict:
        listed = json.loads(Path(cases, file).read_text())
        return {name: expected for name, expected in listed.items() if name in only or not only}

    rows, reached = [], []
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(cases, Path(scratch, "cases"))
        for name, expected in chosen("expected.json").items():
            row, share = score_case(copy / name, expected)
            print(*row, file=sys.stderr, flush=True)
            rows.append(row)
            reached += [] if share is None else [share]
        pairs = [
            score_pair(copy / name, expected) for name, expected in chosen("expected_pairs.json").items()
        ]
    header = ("Case", "Findings", "Verdict", "Took", "Machine", "Claimed", "Applied", "Reference", "Reached")
    notes = (
        [f"Median: {statistics.median(reached):.0%} of the reference's speed-up; must be 80%."]
        if reached
        else []
    )
    print(Table(header, rows, notes))
    print(Table(("Pair", "Differences", "Work ratio", "Verdict", "Took"), pairs))


if __name__ == "__main__":
    main(*sys.argv[1:])
