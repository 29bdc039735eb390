"""A notebook from `speedgap new`, with other people's code in place of its example."""

import json
import time
import types
from pathlib import Path

import pytest
import torch

from speedgap.report import study
from speedgap.report.records import FILE_NAME, OUTPUT_VARIABLE, load_record
from speedgap.report.reproduce import Project
from speedgap.scaffold import new_notebook
from speedgap.timing import sampling

RELEASED = load_record(Path(__file__).parent / "records" / "0.1.0.json")

TRAINING = """
import torch
def setup(**options):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, **options), torch.randn(6, 4)
def original(model, optimizer, x):
    optimizer.zero_grad()
    sum(model(row).square().sum() for row in x).backward()
    optimizer.step()
"""
TRAINING_FIXES = """
def batched(model, optimizer, x, clear=True, reduce=torch.sum):
    reduce(model(x).square()).backward()
    optimizer.step()
    if clear:
        optimizer.zero_grad()
fixes = {
    "verified": batched,
    "verified with its own setup": code.version(batched, setup=lambda: setup(foreach=True)),
    "wrong from the second call": lambda *given: batched(*given, clear=False),
    "wrong scale": lambda *given: batched(*given, reduce=torch.mean),
    "failed": lambda model, optimizer, x: model(x.T),
}
"""
GRADIENTS = """
import torch
class Agent:
    def __init__(self):
        self.net, self.x = torch.nn.Linear(3, 2), torch.randn(5, 3)
def setup():
    return Agent()
def original(agent):
    for row in agent.x:
        agent.net(row).sum().backward()
"""
GRADIENTS_FIXES = """
fixes = {"verified": lambda a: a.net(a.x).sum().backward(), "wrong": lambda a: a.net(a.x).mean().backward()}
"""
NO_PRODUCT = """
import torch
def setup():
    return torch.rand(30)
def original(x):
    return torch.stack([x[: n + 1].sum() for n in range(len(x))])
"""
NO_PRODUCT_FIXES = """
same_numbers = code.version(lambda x: x).call().numpy()
fixes = {"verified": lambda x: x.cumsum(0), "verified in NumPy": lambda: same_numbers.cumsum()}
"""
NUMPY = """
import numpy as np
def setup():
    return np.zeros(3), np.random.randn(20, 3)
def original(w, x):
    w -= 0.01 * sum((row @ w - 1) * row for row in x)
"""
NUMPY_FIXES = """
def batched(w, x):
    w -= 0.01 * x.T @ (x @ w - 1)
fixes = {"verified": batched, "wrong": lambda w, x: None}
"""
PLAIN = """
def setup():
    pass
def original():
    return sum([n * n for n in range(200)])
"""
RANDOM = """
import torch
def setup():
    return torch.ones(4, 40)
def original(x):
    return torch.stack([row + torch.rand(40) for row in x])
"""
RANDOM_FIXES = """
fixes = {"verified": lambda x: x + torch.rand(4, 40), "wrong order": lambda x: x + torch.rand(40, 4).T}
"""
OBJECTS = """
import collections, types
import numpy as np
def setup():
    return collections.deque(maxlen=4), np.arange(5.0)
def original(recent, x, keep=float, label="a"):
    recent.append(keep(x.sum()))
    return types.SimpleNamespace(mean=x.mean(), labels={label, "b"})
"""
OBJECTS_FIXES = """
fixes = {
    "verified": lambda *given: original(*given, keep=np.array),
    "wrong log": lambda *given: original(*given, keep=np.sqrt),
    "wrong label": lambda *given: original(*given, label="c"),
}
"""
ALL_NAN = NO_PRODUCT.replace("torch.rand(30)", "torch.full([30], torch.nan)")
UNSEEDED = NUMPY.replace("np.random.randn(20, 3)", "np.random.default_rng().normal(size=(20, 3))")
MADE_OUTSIDE = TRAINING + "shared = setup()\ndef setup():\n    return shared"


def write(root, code=None, fixes=None):
    path = new_notebook(root, "my question")
    notebook = json.loads(path.read_bytes())
    replaceable = [cell for cell in notebook["cells"] if cell["source"][0].startswith("# Replace")]
    for cell, source in zip(replaceable, (code, fixes), strict=True):
        cell["source"] = source or cell["source"]
    path.write_text(json.dumps(notebook))
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the cells in this process, without figures and with known ceilings, to be quick."""
    monkeypatch.setenv(OUTPUT_VARIABLE, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(study, "measure_ceilings", lambda **_: RELEASED.ceilings)
    monkeypatch.setattr(study.frameworks, "size_thread_pools", lambda _: None)
    monkeypatch.setattr(study.Study, "_draw", lambda *_: None)

    def run(code=None, fixes=None):
        names = {}
        for cell in write(tmp_path, code, fixes):
            exec("".join(cell["source"]), names)
            names |= {"seconds": 0.01, "device": "cpu", "threads": torch.get_num_threads()}
        return load_record(tmp_path / FILE_NAME)

    return run


@pytest.mark.parametrize(
    ("code", "fixes", "tool", "said"),
    [
        (TRAINING, TRAINING_FIXES, "torch", "An error stopped “failed”"),
        (GRADIENTS, GRADIENTS_FIXES, "torch", "“wrong” differ from the original's"),
        (NO_PRODUCT, NO_PRODUCT_FIXES, "torch", "array operations"),
        (NUMPY, NUMPY_FIXES, "cprofile", "largest share"),
        (PLAIN, "fixes = {}", "cprofile", "No change"),
        (RANDOM, RANDOM_FIXES, "torch", "draws random numbers"),
        (OBJECTS, OBJECTS_FIXES, "cprofile", "differ from the original's"),
        (ALL_NAN, "fixes = {'unchecked': original}", "torch", "no numbers to compare"),
        (UNSEEDED, "fixes = {'unchecked': original}", "cprofile", "No fix was checked"),
        (MADE_OUTSIDE, "fixes = {'unchecked': original}", "torch", "No fix was checked"),
    ],
    ids=[
        "training",
        "gradients",
        "no product",
        "NumPy",
        "plain",
        "random",
        "objects",
        "NaN",
        "unseeded",
        "made outside",
    ],
)
def test_each_fix_gets_the_verdict_that_it_is_named_for(run, code, fixes, tool, said):
    record = run(code, fixes)
    for fix in record.ladders["ladder"].timings[1:]:
        assert fix.status == fix.name.split()[0], fix.verdict()
    assert record.profiles["profile"].tool == tool
    assert f"{record.profiles['profile'].rows[0].name.split(',')[0]}" in record.answer.cause
    assert said in record.passages["answer"] and "wrong" not in record.answer.best.changes
    assert ("draws random numbers" in record.passages["answer"]) == (code == RANDOM)


@pytest.mark.parametrize("slow", ["original", "fix"])
def test_a_plain_function_is_recommended_only_if_it_is_faster(run, monkeypatch, slow):
    """By a clock that only the code itself moves."""
    clock = types.SimpleNamespace(
        now=0.0, process_time=time.process_time, monotonic=time.monotonic, sleep=time.sleep
    )
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(sampling, "time", clock)
    taking = "from speedgap.timing.sampling import time\ndef {}():\n    time.now += {}\n    return 1.0\n"
    code, fix = (taking.format(name, 0.05 if name == slow else 0.01) for name in ("original", "fix"))
    record = run(f"{code}setup = tuple", f"{fix}fixes = {{'mine': fix}}")
    assert ("“mine”, the time falls" in record.passages["answer"]) == (slow == "original")


@pytest.mark.slow
@pytest.mark.parametrize(
    "own", [(), (TRAINING, TRAINING_FIXES), (NUMPY, NUMPY_FIXES)], ids=["example", "training", "NumPy"]
)
def test_it_becomes_a_report(tmp_path, own):
    pytest.importorskip("papermill")
    write(tmp_path, *own)
    assert Project(tmp_path).reproduce(parameters={"seconds": 0.01}) == {}
    (page,) = (path.read_text() for path in tmp_path.glob("reports/custom/*/my question.html"))
    assert "largest share of the time" in page and "Run all cells" not in page
    assert ("one call for the whole batch" in page) == (not own)


@pytest.mark.parametrize("start", [".", "notebooks"])
def test_it_goes_beside_the_other_notebooks(tmp_path, monkeypatch, start):
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / start)
    new_notebook(Path(), "mine")
    assert list(tmp_path.rglob("*.ipynb")) == [tmp_path / "notebooks" / "mine.ipynb"]
