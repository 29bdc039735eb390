import importlib.util
import json
from pathlib import Path

import pytest

from speedgap.diagnosis.comparison import compare_programs
from speedgap.diagnosis.diagnose import diagnose
from speedgap.diagnosis.launch import launcher
from speedgap.diagnosis.program import Program
from speedgap.diagnosis.records import CannotDiagnose
from speedgap.report.reproduce import Project

# NumPy starts quickly, and both faults dwarf any noise.
TWO_FAULTS = """
    import gc
    import sys

    import numpy as np

    held, rows = [[] for _ in range(150_000)], np.zeros((0, 64))
    for step in range(int(sys.argv[1])):
        rows = np.concatenate([rows, np.random.default_rng().random((2500, 64))])  # <script>alert(1)</script>
        gc.collect()
    print(rows.sum())
    """


@pytest.mark.slow
def test_diagnose_from_end_to_end(write, command, git_apply):
    script = write("entraîne moi.py", TWO_FAULTS)
    files = ["--json", "out.json", "--html", "out.html", "--patch", "out.diff"]
    done = command("diagnose", script.name, *files, "--", "50")
    assert done.returncode == 0 and "Watching" in done.stderr, done.stderr
    answer, page = json.loads(Path("out.json").read_text()), Path("out.html").read_text()
    findings = {(finding["cause"], finding["file"], finding["line"]) for finding in answer["findings"]}
    assert answer["format"] == 1 and answer["finished"] and answer["step"]["total"] == 50
    assert findings == {("growing-concat", script.name, 8), ("gc-in-loop", script.name, 9)}
    assert all(fix["verified"] and 1 < fix["low"] <= fix["speedup"] <= fix["high"] for fix in answer["fixes"])
    assert "<script>" not in page and "&lt;script&gt;alert" in page
    assert Path("out.diff").read_text() == answer["patch"]
    git_apply(answer["patch"])
    assert "gc.collect" not in script.read_text() or "concatenate([rows, np" not in script.read_text()


@pytest.mark.slow
def test_a_long_run_is_cut_short_and_projected(write):
    script = write(
        "long.py",
        """
        import gc
        import numpy as np

        x = np.eye(8)
        for epoch in range(1000):
            for step, _ in enumerate(range(500)):
                x = x @ x
                gc.collect()
        """,
    )
    report = diagnose(Program.load(script), fix=False, seconds=0.5)
    assert not report.finished and report.step.total == 500_000 > report.step.observed
    assert (
        report.step.place.line == 6 and report.step.matrix_flops == 2 * 8**3 and "Projected" in repr(report)
    )


@pytest.mark.slow
def test_finalizers_never_run_in_the_sampler_while_it_walks(write):
    script = write(
        "litter.py",
        """
        import gc, sys, threading, time

        class Cycle:
            def __init__(self):
                self.me = self

            def __del__(self):
                if sys._getframe(1).f_code.co_name == "walk" and threading.get_ident() != main:
                    print("unsafe")

        def descend(depth):
            return descend(depth - 1) if depth else [Cycle() for _ in range(9)]

        main = threading.get_ident()
        (sampler,) = (thread for thread in threading.enumerate() if hasattr(thread, "samples"))
        while not sampler.samples:
            time.sleep(0.01)
        gc.set_threshold(20)
        for _ in range(100_000):
            descend(40)
        """,
    )
    with launcher(print) as runs:
        run = runs.run(Program.load(script).plan("watch"))
    assert run.failure is None and run.samples and run.printed == b""


@pytest.mark.slow
def test_a_loops_own_time_is_not_its_last_calls(write):
    slow = "import gc, time\nfor _ in map(time.sleep, [0.02] * 30):\n    gc.collect(0)\n"
    assert diagnose(Program.load(write("slow.py", slow)), fix=False).findings == []


@pytest.mark.slow
def test_waiting_is_unexplained(write):
    script = write("slow.py", "import time\nfor _ in range(30):\n    time.sleep(0.01)\n")
    report = diagnose(Program.load(script))
    assert (
        report.findings == report.fixes == [] and report.unexplained > 0.5 and "unexplained" in repr(report)
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x = 1\nx / 0", "crashed: ZeroDivisionError.*\n  at a.py:2: x / 0"),
        ("x = (", "a.py:1: SyntaxError"),
        ("input('go?')", "waits for input"),
        ("import sys; sys.stdin.readline()", "waits for input"),
        ("open('data.csv')", "lacks a file.*data.csv"),
        ("import absent_module", "needs absent_module, which is not installed"),
        ("raise ModuleNotFoundError(\"No module named 'keras'\")", r"pip install 'speedgap\[tensorflow\]'"),
        pytest.param("import torch; torch.ones(1, device='cuda')", "needs a GPU", marks=pytest.mark.slow),
        (
            "import argparse; p = argparse.ArgumentParser(); p.add_argument('data'); p.parse_args()",
            "required: data",
        ),
        ("import os; os.abort()", "SIGABRT"),
        ("while True:\n    pass", "seems to hang"),
        ("import time\nwhile True:\n    time.sleep(0.01)", "seems to hang.*\n  at a.py:3"),
    ],
)
def test_a_script_that_cannot_run_is_explained(write, monkeypatch, text, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(CannotDiagnose, match=words):
        diagnose(Program.load(write("a.py", text), timeout=1 if "hang" in words else 20), seconds=0.3)


def test_slow_imports_are_no_hang(write):
    for number in range(15):
        write(f"part{number}.py", "import time; time.sleep(0.2)")
    script = write("a.py", "import " + ", ".join(f"part{number}" for number in range(15)))
    with launcher(print) as runs:
        assert runs.run(Program.load(script, timeout=2).plan("trial")).failure is None


def test_bad_input(command):
    done = command("new", "../up")
    assert done.returncode == 2 and "name" in done.stderr and "Traceback" not in done.stderr


IN_NUMPY = """
    import numpy as np

    w, x = np.ones((32, 32), "{dtype}") / 32, np.ones(({batch}, 32), "{dtype}")
    for iteration in range({iterations}):
        for _ in range({updates}):
            w -= 1e-6 * x.T.dot(x @ w)
    """


@pytest.mark.parametrize(
    ("change", "ratio", "kinds"),
    [
        ({}, 1, []),
        ({"batch": 64, "iterations": 10}, 1, ["batch size"]),
        ({"dtype": "float64"}, 1, ["dtype"]),
        ({"updates": 3}, 3, ["updates per iteration"]),
        ({"iterations": 80}, 2, ["number of updates"]),
    ],
)
@pytest.mark.slow
def test_compare_names_the_difference(write, change, ratio, kinds):
    usual = {"dtype": "float32", "batch": 16, "iterations": 40, "updates": 1}
    a, b = (
        Program.load(write(f"{n}.py", IN_NUMPY.format(**usual | c))) for n, c in (("a", change), ("b", {}))
    )
    report = compare_programs(a, b, rounds=2)
    assert (report.equal_work, report.work_ratio, report.scope) == (not kinds, ratio, "run")
    assert [text.partition(":")[0] for text in report.differences] == kinds


@pytest.mark.slow
def test_compare_admits_what_it_cannot_count(write, command):
    write("a.py", "import numpy as np\nfor _ in range(50):\n    np.linalg.inv(np.eye(9) @ np.eye(9))")
    write("b.py", "print(sum(range(10**5)))")
    assert command("compare", "a.py", "b.py", "--json", "out.json").returncode == 0
    answer = json.loads(Path("out.json").read_text())
    assert (answer["equal_work"], answer["work_ratio"]) == (None, None) and "numpy.inv" in answer["notes"][0]


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs TensorFlow")
@pytest.mark.slow
def test_compare_finds_the_stride_of_question_4(write):
    common = "import torch\nfrom speedgap.questions import autoencoder\nimages = torch.rand(4, 1, 48, 42)\n"
    port = """
model = autoencoder.network(1)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(5):
    optimizer.zero_grad()
    (model(images) - images).square().sum().backward()
    optimizer.step()
"""
    reference = """
import keras
from keras.layers import Conv2D, Conv2DTranspose, Cropping2D
down = [Conv2D(n, k, 2, "same") for n, k in ((10, 5), (20, 3), (30, 3))]
up = [Conv2DTranspose(n, k, 2, "same") for n, k in ((20, 3), (10, 3), (1, 5))]
trim = [Cropping2D(((0, 0), (0, 1))) for _ in range(2)]
model = keras.Sequential([*down, up[0], trim[0], up[1], trim[1], up[2]])
model.compile("adam", "mse")
x = keras.ops.ones((4, 48, 42, 1)).numpy()
model.fit(x, x, epochs=5, verbose=0)
"""
    report = compare_programs(
        *map(Program.load, (write("a.py", common + port), write("b.py", reference))), rounds=2
    )
    assert report.equal_work is False and report.work_ratio == pytest.approx(26.9, rel=0.1)
    assert [text.partition(":")[0] for text in report.differences] == ["stride"]


@pytest.mark.slow
def test_a_new_notebook_runs_and_is_never_overwritten(write, command):
    pytest.importorskip("papermill")
    assert command("new", "ma question é").returncode == 0
    (path,) = Path("notebooks").iterdir()
    assert Project(Path.cwd()).reproduce(parameters={"seconds": 0.01}) == {}
    path.write_text("my work")
    again = command("new", path.name)
    assert again.returncode == 2 and "exists already" in again.stderr and path.read_text() == "my work"
