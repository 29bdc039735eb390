import gzip
import json
import pickle
import sqlite3
from collections import OrderedDict, deque
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from speedgap.diagnosis.child.contents import Reader
from speedgap.diagnosis.child.written import read_file
from speedgap.diagnosis.records import END, Observation, Snapshot
from speedgap.diagnosis.source import Rewrite
from speedgap.diagnosis.verification import verify

PASSES = (1, 2, 16, 256, END)
STEPS = dict(zip(PASSES, (1, 2, 16, 256, 300), strict=True))


def run(
    errors=(0,) * 5, printed="loss 0.1234\n", generators="", files=None, rate=0.01, logged="", **variables
):
    def snapshot(passes, error):
        weights = torch.nn.Parameter(torch.ones(4).double() + STEPS[passes] * rate + error)
        values = {("", name): Reader(4096).read(x) for name, x in (variables | {"net": weights}).items()}
        last = passes == END
        written = files if last and files else {}
        return Snapshot(values, generators, len(printed) * last, logged, written, STEPS[passes])

    snapshots = {passes: snapshot(passes, error) for passes, error in zip(PASSES, errors, strict=False)}
    return Observation(finished=True, snapshots=snapshots, printed=printed.encode())


@pytest.mark.parametrize(
    ("patched", "same", "words"),
    [
        (run(), True, "identical results over all 300 steps"),
        (run([1e-7] * 5, "loss 0.1235\n"), True, "over all 300 steps"),
        (run([1e-7, 1e-7, 1e-5, 1e-2, 0.3], "loss 0.2\n"), True, "same results for 16 steps"),
        (run([1e-3] * 5), False, "within 1 step;"),
        (run([0, 0, 0, 1e-2, 1e-2]), False, "within 256 steps"),
        (run([1e-8, 1e-8, 1e-8, 1e-8, 0.5]), False, "by the end"),
        (run([np.nan] * 5), False, "weights"),
        (run(printed="loss 0.1334\n"), False, "printed output"),
        (run(printed="gain 0.1234\n"), False, "printed output"),
        (run([1e-7] * 5, "loss 0.1334\n"), False, "printed output"),
        (run(printed=""), False, "printed output"),
        (run(logged="INFO:root:skipped\n"), False, "logged output"),
        (run(logged="speedgap: step runs eagerly, because of this. At a.py:3\n"), True, "identical"),
        (run(generators="other"), False, "random"),
        (run([0] * 4), False, "did not reach the end"),
        (run(files={"/new.txt": {}}), False, "list of written files"),
    ],
)
def test_verdicts(patched, same, words):
    verdict = verify(patched, run(), run())
    assert verdict.same == same and words in verdict.detail


def test_a_run_that_was_cut_says_how_far_it_was_checked():
    cut = run()
    cut.finished = False
    verdict = verify(cut, cut, cut, total=100_000)
    assert verdict.steps == 300 and verdict.detail.endswith("over the first 300 steps of 100,000")
    del cut.snapshots[END]
    assert verify(cut, cut, cut).detail.endswith("first 256 steps, without the code after the loop")
    assert not verify(cut, cut, cut, Rewrite("", (), defers=["rows"])).same


def test_large_weights_do_not_hide_a_wrong_update():
    verdict = verify(run(rate=2e-5), run(rate=1e-5), run(rate=1e-5))
    assert not verdict.same and "updates of `net`" in verdict.detail


def test_nothing_is_verified_without_evidence():
    assert verify(run(), run(), run([0.1] * 5)).difference is None
    empty = Observation(snapshots={END: Snapshot()})
    assert not verify(empty, empty, empty).same


class Tracker:
    __module__ = "__main__"

    def __init__(self, calls):
        self._calls = calls


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (np.ones((2, 3)), [np.ones(3)] * 2),
        (np.ones((2, 3)), np.ones((3, 2))),
        (np.ones(3, "f4"), np.ones(3)),
        (1.5, torch.tensor(1.5)),
        (None, 0),
        ([1.0] * 100, [1.0] * 101),
        ([0.0, *[1.0] * 9999], [1.0] * 10_000),
        (100_000, 100_001),
        (np.array([1e9, *[1.0] * 99]), np.array([1e9, *[2.0] * 99])),
        (np.arange(4096.0), np.roll(np.arange(4096.0), 2048)),
        (np.array([1j]), np.array([-1j])),
        ("cat", "dog"),
        ({"a": 1}, {"a": 1, "b": 1}),
        ({1, 2}, {1, 3}),
        (deque([1]), deque([2])),
        (Tracker(32), Tracker(1)),
    ],
)
def test_a_variable_that_changes(before, after):
    assert verify(run(x=before), run(x=before), run(x=before)).same
    verdict = verify(run(x=after), run(x=before), run(x=before))
    assert not verdict.same and "`x`" in verdict.detail


def test_a_variable_may_go_only_if_the_rewrite_says_so():
    assert not verify(run(), run(x=1), run(x=1)).same
    verdict = verify(run(), run(x=1), run(x=1), Rewrite("", (), drops=["x"]))
    assert verdict.same and "`x`" in verdict.detail


@given(st.integers(1, 30_000), st.integers(1, 20), st.data())
def test_one_wrong_row_shows_in_any_table(rows, columns, data):
    table = np.random.default_rng(0).random((rows // columns + 1, columns))
    wrong = table.copy()
    wrong[data.draw(st.integers(0, len(table) - 1))] += 1
    original = run((0,), x=table)
    assert not verify(run((0,), x=wrong), original, original).same
    assert verify(run((0,), x=table * (1 + 1e-7)), original, original).same


def save_image(path, rows):
    image = pytest.importorskip("PIL.Image")
    image.fromarray((rows[:, 1:2] * 50).astype("u1")).save(path, "PNG")


def save_plot(path, rows):
    figure = pytest.importorskip("matplotlib.figure").Figure((1, 1))
    figure.add_axes((0, 0, 1, 1), xticks=[], yticks=[]).plot(rows[:, 1])
    figure.savefig(path)


def save_hdf5(path, rows):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file["group/rows"] = rows


def save_sqlite(path, rows):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("create table log (step, loss, seconds)")
        database.executemany("insert into log values (?, ?, ?)", rows.tolist())


def records(rows):
    return [{"step": int(step), "loss": loss, "wall": wall} for step, loss, wall in rows.tolist()]


def frame(rows):
    return pytest.importorskip("pandas").DataFrame(records(rows))


WRITERS = {
    "npy": lambda path, rows: np.save(path, rows),
    "npz": lambda path, rows: np.savez_compressed(path, rows=rows),
    "txt": lambda path, rows: np.savetxt(path, rows),
    "pt": lambda path, rows: torch.save(
        {"model": OrderedDict(w=torch.tensor(rows[:, 1])), "log": records(rows)}, path
    ),
    "pkl": lambda path, rows: path.write_bytes(pickle.dumps(0) + pickle.dumps(rows.tolist())),
    "gz": lambda path, rows: path.write_bytes(gzip.compress(pickle.dumps(frame(rows)))),
    "joblib": lambda path, rows: pytest.importorskip("joblib").dump({"rows": rows}, path),
    "json": lambda path, rows: path.write_text(json.dumps(records(rows))),
    "jsonl": lambda path, rows: path.write_text("\n".join(map(json.dumps, records(rows)))),
    "csv": lambda path, rows: frame(rows).to_csv(path),
    "safetensors": lambda path, rows: pytest.importorskip("safetensors.numpy").save_file({"w": rows}, path),
    "png": save_image,
    "pdf": save_plot,
    "svg": save_plot,
    "h5": save_hdf5,
    "db": save_sqlite,
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_files_are_compared_by_content_without_their_clocks(tmp_path, suffix):
    def written(pace, error=0.0):
        steps = np.arange(40.0)
        rows = np.stack([steps, 1.01 + steps / 12 + error * (steps == 3), steps * pace], 1)
        WRITERS[suffix](path := tmp_path / f"{pace}-{error}.{suffix}", rows)
        return run(files={f"/runs/170{pace}/secret.{suffix}": read_file(str(path))})

    first, second = written(0.51), written(0.26)
    assert verify(written(0.11, 1e-7), first, second).same
    verdict = verify(written(0.11, 0.5), first, second)
    assert not verdict.same and "a written" in verdict.detail and "secret" not in verdict.detail


def test_a_file_of_no_known_format_is_compared_byte_for_byte(tmp_path):
    def written(content):
        Path(path := tmp_path / "raw").write_bytes(b"\0\xff" + content)
        return run(files={"/raw": read_file(str(path))})

    assert not verify(written(b"b"), written(b"a"), written(b"a")).same
    assert "left out" in verify(written(b"c"), written(b"a"), written(b"b")).detail


@pytest.mark.parametrize(
    "line",
    [
        "loss 0.5 in {}s",
        "2031-05-06 10:{}:07,123 INFO loss 0.5",
        "loss=0.5 SPS={}",
        "7,0.5,{}.25",
        "run_{}_b loss 0.5",
    ],
)
def test_a_field_that_varies_is_left_out_and_its_neighbours_are_not(line):
    first, second, patched = (line.format(field) for field in (40, 20, 11))
    originals = run(printed=first, start=1.0), run(printed=second, start=2.0)
    assert verify(run(printed=patched, start=9.0), *originals).same
    assert not verify(run(printed=patched.replace("0.5", "0.7"), start=9.0), *originals).same


def test_a_verdict_holds_no_text_of_the_run():
    first = run(scores={"patient 17": 1.0})
    assert "patient" not in verify(run(scores={"patient 17": 2.0}), first, first).detail
