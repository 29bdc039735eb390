"""The wrapper: what it accepts, what it explains, its limits and its cache."""

import copy
import gc
import importlib.util
import os
import pickle
import subprocess
import sys
import time
import tracemalloc
import types

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn
from twins import run_twins

from speedgap import accelerate
from speedgap.engine import choice, internals
from speedgap.engine.compiler import machine_code, operators
from speedgap.engine.trace import MOST_PATHS
from speedgap.questions import tiny


def settled(function, *args):
    fast = accelerate(function)
    for _ in range(5):
        fast(*args)
    return fast


def test_a_module_is_still_a_module_to_its_user():
    model, x = tiny.problem()
    fast = settled(model, x)
    assert fast.explain().accelerated and fast.first is model.first
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert torch.equal(twin(x), model(x))


def test_arrays_stand_in_for_tensors():
    model, x = tiny.problem()
    fast = settled(model, x.numpy())
    torch.testing.assert_close(fast(np.arange(20.0)[::-1]), model(torch.arange(20.0).double().flip(0)))
    assert fast.explain().eager_calls == 3
    assert type(settled(lambda a: a * 2, np.ones(2))(np.ones(2))) is np.ndarray


def test_arrays_stand_in_for_tensors_before_the_optimizer_has_state():
    model = nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    assert settled(step, np.ones((2, 3), np.float32)).explain().accelerated
    assert optimizer.state[model.bias]["step"] == 5


def test_a_function_that_copes_with_arrays_gets_them():
    def size(x):
        try:
            return x.numel()
        except AttributeError:
            return -x.size

    assert settled(size, np.ones(2))(np.ones(2)) == -2


@accelerate
def doubled(x, factor=2):
    return x * factor


def test_a_decorated_function_can_be_pickled(monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, types.SimpleNamespace(doubled=doubled))
    monkeypatch.setitem(sys.modules, __name__.partition(".")[0], sys.modules[__name__])
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    monkeypatch.delitem(sys.modules, __name__)
    assert pickle.loads(cloudpickle.dumps(doubled))(torch.ones(1)) == 2


def test_a_float64_loss_of_a_float32_model_is_held_to_float32s_rounding():
    def program(wrap):
        model, targets = (
            nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 1)),
            torch.rand(32, 1).double(),
        )

        @wrap
        def step(x):
            (loss := (model(x) - targets).square().mean()).backward()
            return loss, np.mean([loss.item(), 1.0])

        return [step(torch.randn(32, 20)) for _ in range(6)]

    run_twins(program, rtol=1e-4)


def test_a_step_that_stays_eager_says_so_once_at_its_line(capsys):
    def waits(x):
        time.sleep(0)
        return x + 1

    fast = accelerate(waits)
    for _ in range(400):
        fast(torch.ones(1))
    (notice,) = capsys.readouterr().err.splitlines()
    assert notice.startswith("speedgap: waits runs eagerly, because sleep may have side effects")
    assert notice.endswith(f"At test_accelerate.py:{waits.__code__.co_firstlineno + 1}: time.sleep(0)")


def test_as_a_decorator_on_a_method_and_inside_another():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @accelerate
        def scale(self, x):
            return x * self.factor

    two, three, x = Scaler(2.0), Scaler(3.0), torch.ones(1)
    assert [(two.scale(x) + three.scale(x)).item() for _ in range(12)] == [5] * 12
    assert two.scale.explain().accelerated
    assert settled(lambda x: two.scale(x) + 1, x).explain().accelerated


def test_explain_gives_the_choice_and_the_pay_off():
    (attempt,) = settled(*tiny.problem()).explain().attempts
    assert (attempt.call, attempt.chosen, attempt.operations) == (3, "compiled, 1 thread", 6)
    timed = choice.Attempt(
        3, "a", (choice.Candidate("eager", 0.003, ""), choice.Candidate("a", 0.001, "")), 1.0
    )
    assert timed.pays_off_after == 500 and "pays off after about 500 calls" in timed.summary()


def test_explain_names_the_line_and_the_change():
    def step(x):
        time.sleep(0)
        return x + 1

    text = repr(settled(step, torch.ones(1)).explain())
    assert f"test_accelerate.py:{step.__code__.co_firstlineno + 1}: time.sleep(0)" in text
    assert "call it outside the step" in text


class Doubling(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[x > 0], "depends on the data"),
        (lambda x: x.numpy().sum(), "numpy works outside"),
        (lambda x: Doubling.apply(x), "cannot be"),
        (lambda x: x * torch.ones(3, requires_grad=True), "still needs its gradient"),
        (lambda x: x.half().float(), "float16"),
        (eval("lambda x: x + 1"), "source"),
    ],
)
def test_what_cannot_be_captured_runs_eagerly(function, reason):
    def program(wrap):
        f = wrap(function)
        return [f(torch.randn(3)) for _ in range(6)]

    assert reason in repr(run_twins(program, eager_calls=6))


def test_source_that_changed_on_disk_is_not_trusted(tmp_path):
    (path := tmp_path / "edited.py").write_text("def f(x):\n    return x if x > 5 else x + 1\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text("def f(x):\n    return x if x > 9 else x + 1\n")
    assert "not the code that was loaded" in repr(settled(module.f, torch.ones(1)).explain())


def test_a_wrong_candidate_never_wins(monkeypatch):
    monkeypatch.setitem(operators.FLOATING, "exp", lambda x: x.apply("exp") * 1.001)
    fast = settled(lambda x: x.exp(), torch.ones(3))
    assert torch.equal(fast(torch.ones(3)), torch.ones(3).exp()) and "wrong: the return value" in repr(
        fast.explain()
    )


def test_eager_wins_when_it_is_as_fast(monkeypatch, capsys):
    monkeypatch.setattr(choice, "_WORTH_SWITCHING", 0)
    assert not settled(*tiny.problem()).explain().accelerated
    assert "both right and faster. At test_accelerate.py:" in capsys.readouterr().err


def test_a_missing_private_call_means_eager(monkeypatch):
    internals.layout.cache_clear()
    monkeypatch.delattr(torch._C, "_len_torch_dispatch_stack")
    assert "lacks a private part" in repr(settled(*tiny.problem()).explain())


def test_paths_in_use_are_kept_and_their_number_is_bounded():
    fast = accelerate(lambda x: x * 2)
    assert all(fast(torch.ones(size)).sum() == 2 * size for _ in range(6) for size in range(1, 13))
    explanation = fast.explain()
    assert len(explanation.attempts) == MOST_PATHS
    assert [route.calls for route in explanation.routes] == [3] * MOST_PATHS + [6 * 12 - 3 * MOST_PATHS]


def test_memory_stays_flat():
    model = nn.Linear(3, 3)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        optimizer.zero_grad()
        (loss := model(x + torch.rand(3)).square().sum()).backward()
        optimizer.step()
        return loss

    fast, kept = settled(step, torch.ones(3)), None
    gc.collect()
    counts = [sys.getrefcount(x) for x in (True, False, model.weight)]
    tracemalloc.start()
    for _ in range(100_000):
        kept = fast(torch.ones(3)), kept and kept[0]
    gc.collect()
    assert tracemalloc.get_traced_memory()[0] < 100_000
    tracemalloc.stop()
    assert np.allclose([sys.getrefcount(x) for x in (True, False, model.weight)], counts, atol=2000)
    assert fast.explain().eager_calls == 3


def test_the_cache_survives_damage_and_version_changes(tmp_path, monkeypatch, capsys):
    def compilations():
        machine_code._announced.clear()
        assert settled(lambda x: x.sin() * 3, torch.ones(3)).explain().accelerated
        return capsys.readouterr().err.count("compiling")

    monkeypatch.setenv("SPEEDGAP_CACHE", str(tmp_path))
    assert (compilations(), compilations()) == (1, 0)
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:100])
    compilations()
    assert all(file.stat().st_size > 100 for file in tmp_path.iterdir())
    monkeypatch.setattr(machine_code.llvmlite, "__version__", "next")
    assert compilations() == 1
    monkeypatch.setenv("SPEEDGAP_CACHE", os.devnull)
    assert compilations() == 1


@pytest.mark.slow
def test_concurrent_processes_share_the_cache(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import speedgap\nfrom speedgap.questions import tiny\nmodel, x = tiny.problem()\n"
        "f = speedgap.accelerate(model)\n[f(x) for _ in range(4)]\n"
        "assert f.explain().attempts[0].candidates[1].seconds and f(x).allclose(model(x))\n"
    )
    environment = os.environ | {"SPEEDGAP_CACHE": str(tmp_path / "cache")}
    runs = [subprocess.Popen([sys.executable, script], env=environment) for _ in range(3)]
    assert [run.wait() for run in runs] == [0, 0, 0]


def test_not_a_callable():
    with pytest.raises(TypeError, match="got a Tensor"):
        accelerate(torch.ones(1))
