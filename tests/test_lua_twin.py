"""Tests that compute need a Lua Torch, and are skipped without one. The others use stand-in interpreters."""

import gc
import os

import psutil
import pytest
import torch

from speedgap import Variant, compare
from speedgap.questions import lstm
from speedgap.questions.lstm import lua_twin
from speedgap.questions.lstm.lua_twin import INTERPRETER_VARIABLE, LuaTorchError

pytestmark = pytest.mark.filterwarnings("ignore::speedgap.timing.compare.BusyMachineWarning")


@pytest.fixture
def installed():
    try:
        return lua_twin.installation()
    except LuaTorchError as error:
        pytest.skip(f"Lua Torch {error}")


@pytest.fixture
def interpreter(tmp_path, monkeypatch):
    def named(script):
        path = tmp_path / "é th"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv(INTERPRETER_VARIABLE, str(path))

    return named


def in_pytorch(cell, inputs):
    def iteration():
        state = inputs.h, inputs.c
        for x in inputs.x if inputs.x.ndim == 3 else [inputs.x]:
            state = cell(x, state)
        torch.autograd.backward(state, (inputs.grad_h, inputs.grad_c))
        return state

    return Variant(iteration, state=lambda: lstm.gradients(cell, inputs))


@pytest.mark.parametrize(("batch", "hidden", "length"), [(3, 12, None), (1, 1, None), (4, 4, 5)])
def test_outputs_and_accumulated_gradients_match_pytorchs(installed, batch, hidden, length):
    variants = {
        "PyTorch": in_pytorch(*lstm.problem(batch, hidden, length=length)),
        "Lua": lua_twin.forward_backward(*lstm.problem(batch, hidden, length=length)),
        "other weights": lua_twin.forward_backward(*lstm.problem(batch, hidden, seed=1, length=length)),
    }
    result = compare(variants, check=True, steps=3, rounds=3)
    assert [timing.status for timing in result.timings] == ["verified", "verified", "wrong"]
    assert installed.version.startswith("7 on Lua") and installed.blas


def test_a_timed_call_does_as_many_iterations_as_it_claims(installed):
    twin, original = lua_twin.forward_backward(*lstm.problem(2, 8)), in_pytorch(*lstm.problem(2, 8))
    twin.call()
    original.call()
    for total, once in zip(twin.state(), original.state(), strict=True):
        torch.testing.assert_close(torch.from_numpy(total) / twin.items, once, rtol=1e-3, atol=1e-5)


def test_it_is_suspended_between_calls_and_ends_with_its_variant(interpreter):
    interpreter('echo "a greeting"; while read request; do sleep 0.02; echo "done "; done')
    before = set(psutil.Process().children())
    twin = lua_twin.forward_backward(*lstm.problem(1, 1))
    (child,) = set(psutil.Process().children()) - before
    os.waitpid(child.pid, os.WUNTRACED)
    assert child.status() == psutil.STATUS_STOPPED
    del twin
    gc.collect()
    assert not child.is_running()


def test_why_it_cannot_take_part(interpreter, monkeypatch, tmp_path):
    interpreter("echo \"luajit: /home/someone/twin.lua:3: module 'nngraph' not found:\" >&2; exit 1")
    with pytest.raises(LuaTorchError, match=r"cell: twin.lua:3: module 'nngraph' not found$"):
        lua_twin.installation()
    monkeypatch.setenv(INTERPRETER_VARIABLE, str(tmp_path))
    with pytest.raises(LuaTorchError, match="names no program"):
        lua_twin.installation()
    monkeypatch.delenv(INTERPRETER_VARIABLE)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LuaTorchError, match="is not installed"):
        lua_twin.installation()
