"""The GPU's code, as far as it can be tested without one."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from speedgap import accelerate
from speedgap.engine.compiler import noise
from speedgap.engine.gpu import program, ptx, tiling
from speedgap.questions import ddqn

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.only_on("simulated")]


def settled(function, *args):
    fast = accelerate(function)
    for _ in range(3):
        fast(*args)
    return fast


@pytest.mark.parametrize("generation", [70, 90])
def test_a_training_step_is_a_few_launches_of_valid_ptx(generation, monkeypatch):
    sources, write = [], program.GpuProgram._source
    monkeypatch.setattr(program.driver.current(), "generation", generation)
    monkeypatch.setattr(
        program.GpuProgram, "_source", lambda self: sources.append(write(self)) or sources[-1]
    )
    model, batch = ddqn.problem(8)
    optimizer = torch.optim.Adam(model.parameters())

    def step(states, actions, targets):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(states).gather(1, actions), targets).backward()
        optimizer.step()

    (attempt,) = settled(step, *map(torch.from_numpy, batch)).explain().attempts
    assert attempt.chosen == "CUDA graph" and attempt.kernels <= 12 < attempt.operations / 10
    code = ptx.assemble(sources[0], generation).decode()
    assert code.count(".entry") == attempt.kernels and ("griddepcontrol" in code) == (generation == 90)


def test_philox_gives_its_published_first_block(monkeypatch):
    monkeypatch.setattr(noise, "covers", lambda trace: True)
    monkeypatch.setattr(noise, "_threads", lambda count: 1)
    monkeypatch.setattr(noise, "_reserve", lambda generator, rounds: (0, 0))
    monkeypatch.setattr("speedgap.engine.choice.verify", lambda *_: None)
    words = np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]) / 2**32
    assert settled(lambda: torch.rand(4))().numpy() == pytest.approx(words, rel=1e-6)
    radii, angles = np.sqrt(-2 * np.log(words[::2])), 2 * np.pi * words[1::2]
    pairs = np.stack([radii * np.sin(angles), radii * np.cos(angles)], 1).ravel()
    assert settled(lambda: torch.randn(4))().numpy() == pytest.approx(pairs, rel=1e-5)


@settings(max_examples=25)
@given(
    st.tuples(*[st.sampled_from([1, 3, 20, 64, 130])] * 3),
    st.booleans(),
    st.booleans(),
    st.integers(0, 10**6),
)
def test_every_tiling_gives_the_product(sizes, flip_left, flip_right, pick):
    def any_tiling(problem):
        options = sorted(tiling.tilings(problem))
        return options[pick % len(options)]

    m, k, n = sizes
    a, b = (
        torch.randn(k, m).T if flip_left else torch.randn(m, k),
        torch.randn(n, k).T if flip_right else torch.randn(k, n),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "choose", any_tiling)
        fast = settled(lambda a, b: a @ b + 1, a.clone(), b.clone())
    torch.testing.assert_close(fast(a, b), a @ b + 1, rtol=1e-4, atol=1e-4)
    assert fast.explain().accelerated


@pytest.mark.parametrize(("shape", "dims"), [((70_001,), None), ((5000, 12), 0), ((9, 3, 4000), (0, 2))])
def test_long_sums_are_taken_in_chunks(shape, dims):
    x = torch.randn(shape, dtype=torch.float64)
    fast = settled(lambda x: (x.exp().sum(dims), x.amax(dims or ())), x)
    torch.testing.assert_close(fast(x), (x.exp().sum(dims), x.amax(dims or ())))
    assert fast.explain().accelerated


def test_a_large_transposition():
    x = torch.randn(3, 230, 201)
    fast = settled(lambda x: x.mT.contiguous(), x)
    assert torch.equal(fast(x), x.mT) and fast.explain().accelerated
