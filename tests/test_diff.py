"""`speedgap diff`, on made-up samples so that no test depends on a clock."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from speedgap.cli import app
from speedgap.report.changes import changes_between
from speedgap.report.records import FILE_NAME, Record, save_record
from speedgap.report.runs import Run
from speedgap.timing.ceilings import Ceilings
from speedgap.timing.machine import Machine
from speedgap.timing.results import Comparison, Timing

MACHINE = Machine("Some CPU", 2, 2, 8, "Linux x86_64", None, {"torch": "mkl"}, {"torch": "2.12"})
STORED = sorted(Path(__file__).parent.parent.glob(f"figures/*/*/{FILE_NAME}"))


def timed(seed, noise=0.05, **seconds):
    noises = np.random.default_rng(seed).lognormal(0, noise, (len(seconds), 20))
    pairs = zip(seconds.items(), noises, strict=True)
    return Comparison(tuple(Timing(name, "verified", samples=tuple(x * n)) for (name, x), n in pairs), 2)


def record(ladder, machine=MACHINE, rate=1e11, name="study", batch=64):
    ceilings = Ceilings({"float32": {"NumPy": rate}}, {2**20: 1e10})
    return Record(name, "", "2027-01-01", machine, {"batch": batch}, ceilings, ladders={"ladder": ladder})


@pytest.fixture
def diff(tmp_path):
    def diff(old, new, *options):
        for name, content in (("old.json", old), ("new.json", new)):
            if isinstance(content, Record):
                save_record(content, tmp_path / name)
            elif content is not None:
                (tmp_path / name).write_bytes(content)
        return CliRunner().invoke(app, ["diff", f"{tmp_path}/old.json", f"{tmp_path}/new.json", *options])

    return diff


def test_a_regression_is_named_with_the_versions_and_fails(diff):
    upgraded = replace(MACHINE, versions={"torch": "2.13"})
    old, new = record(timed(0, a=1e-3, b=1e-3, c=1e-3)), record(timed(1, a=2e-3, b=5e-4, c=1e-3), upgraded)
    result = diff(old, new)
    rows = [line.split()[:3] for line in result.stdout.splitlines()]
    assert result.exit_code == 1 and rows[1:3] == [["slower", "ladder", "a"], ["faster", "ladder", "b"]]
    assert (
        "torch: 2.12 → 2.13" in result.stdout and "Of 3 timings, 1 got worse, 1 got better" in result.stdout
    )
    assert diff(old, new, "--threshold", "1.5").exit_code == 0


def test_a_variant_that_became_wrong_is_a_regression(diff):
    wrong = Comparison((replace(timed(1, a=5e-4).timings[0], status="wrong", detail="at call 1"),), 2)
    assert diff(record(timed(0, a=1e-3)), record(wrong)).exit_code == 1
    assert diff(record(wrong), record(timed(0, a=1e-3))).exit_code == 0


def test_a_slower_day_of_the_same_machine_is_no_regression(diff):
    old, slow = record(timed(0, a=1e-3)), timed(1, a=1.5e-3)
    assert diff(old, record(slow, rate=1e11 / 1.5)).exit_code == 0
    elsewhere = diff(old, record(slow, replace(MACHINE, processor="Other CPU"), rate=1e11 / 1.5))
    assert elsewhere.exit_code == 1 and "Some CPU, 2 of 2 cores → Other CPU" in elsewhere.stdout


@given(st.integers(0, 10**6), st.floats(0, 0.2), st.floats(1e-7, 10))
def test_noise_passes_and_a_doubling_does_not(seed, noise, seconds):
    def verdict(factor):
        old, new = (
            Run("", MACHINE, {}, {}, {}, {"": timed(seed + n, noise, a=seconds * factor**n)}) for n in (0, 1)
        )
        return changes_between(old, new, 0.15).changes[0].verdict

    assert [verdict(1), verdict(2), verdict(0.5)] == ["unchanged", "slower", "faster"]


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parts[-3]}-{path.parts[-2][:6]}")
def test_a_stored_record_equals_itself_as_windows_saves_it(diff, path):
    result = diff(path.read_bytes(), path.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert result.exit_code == 0 and "0 got worse, 0 got better" in result.stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is not whole JSON"),
        (STORED[0].read_bytes()[:999], "is not whole JSON"),
        (b"[" * 100_000, "is not whole JSON"),
        (b'{"results": []}', "is not a speedgap record"),
        (b'{"format": 1, "name": "x"}', "is not a speedgap record: title"),
        (b'{"format": 2}', "has format 2, and this speedgap reads up to 1: upgrade"),
        (b'{"format": 1, "equal_work": true}', "is from `speedgap compare`"),
        (record(timed(0, a=1), name="other"), "of notebook study, and the other of notebook other"),
        (record(timed(0, a=1), batch=8), "different work: batch is 64 in one and 8 in the other"),
        (record(timed(0, b=1)), "no timing in common"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_compared_gets_one_line(diff, content, message):
    result = diff(record(timed(0, a=1)), content)
    assert result.exit_code == 2 and message in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.slow
def test_two_diagnoses_of_a_script(diff, tmp_path):
    script, answer = tmp_path / "train.py", tmp_path / "answer.json"
    script.write_text("import torch\nx = torch.ones(200, 200)\nfor _ in range(500):\n    x @ x\n")
    assert (
        CliRunner().invoke(app, ["diagnose", str(script), "--no-fix", "--json", str(answer)]).exit_code == 0
    )
    slower = json.loads(answer.read_text())
    slower["step"]["samples"] = [50 * seconds for seconds in slower["step"]["samples"]]
    assert diff(answer.read_bytes(), answer.read_bytes()).exit_code == 0
    assert diff(answer.read_bytes(), json.dumps(slower).encode()).exit_code == 1
