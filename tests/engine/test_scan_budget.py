"""When `scan` compiles and when it leaves a cell alone, by a clock that the tests move."""

import itertools
import types

import pytest
import torch
from torch import nn

from speedgap.engine import budget, notices
from speedgap.engine.explanation import Attempt, Candidate
from speedgap.engine.scan import account, contest, plan
from speedgap.engine.scan.api import Scan
from speedgap.engine.trace import MISS

COMPILATION, PLAIN_STEP = 1.0, 0.001
REAL_SHARES = budget.FOR_LOOKING, budget.PROOF_OF_USE


@pytest.fixture
def world(monkeypatch):
    """A plan takes `plan_seconds` a call, and fits while `fits(cell, cell it was made for)`."""
    world = types.SimpleNamespace(now=0.0, eager=0.0, compilations=0, plan_seconds=0.001, scan=Scan())
    world.fits, world.plain_step = lambda cell, first: True, PLAIN_STEP

    class Plan(plan.Plan):
        forward_seconds = backward_seconds = PLAIN_STEP

        def __init__(self, cell, xs, state, name):
            self.cell = cell
            world.now += COMPILATION
            world.compilations += 1

        def __call__(self, cell, xs, state):
            world.now += world.plan_seconds
            return (xs, state) if world.fits(cell, self.cell) else MISS

    class Contest:
        def __init__(self, *_):
            pass

        def decide(self, call, started):
            return Attempt(call, "compiled", (Candidate("compiled", 1, "chosen"),), world.now - started)

    def plain_loop(cell, xs, state):
        world.now += world.plain_step * len(xs)
        return xs, state

    def run(cell, length=20, batch=1):
        world.eager += world.plain_step * length
        world.scan(cell, torch.empty(length, batch), torch.empty(batch))

    monkeypatch.setattr(plan, "Plan", Plan)
    monkeypatch.setattr(contest, "Contest", Contest)
    monkeypatch.setattr(account, "plain_loop", plain_loop)
    monkeypatch.setattr(account, "time", types.SimpleNamespace(perf_counter=lambda: world.now))
    monkeypatch.setattr(budget, "FOR_LOOKING", REAL_SHARES[0])
    monkeypatch.setattr(budget, "PROOF_OF_USE", REAL_SHARES[1])
    world.run = run
    return world


def add(x, h):
    return x + h


def assert_within_the_promise(world):
    assert world.now <= 1.1 * world.eager + COMPILATION + 0.05


@pytest.mark.parametrize("kinds", [3, 40, 1000])
def test_varying_batch_sizes(world, kinds):
    for call in range(3000):
        world.run(add, batch=1 + call % kinds)
        assert_within_the_promise(world)
    assert world.compilations == kinds if kinds == 3 else world.compilations <= kinds / 2


def test_a_closure_whose_plan_never_fits_again(world):
    world.fits = lambda cell, first: cell is first
    for _ in range(3000):
        world.run(lambda x, h: x)
        assert_within_the_promise(world)


def test_a_module_made_for_each_call(world):
    for _ in range(300):
        world.run(nn.Identity())
    assert world.compilations == 1


def test_each_module_that_lasts_is_compiled_by_its_third_call(world):
    layers = [nn.Identity() for _ in range(3)]
    for layer in layers * 3:
        world.run(layer)
    assert all(world.scan.explain(layer).accelerated for layer in layers)


def test_sequences_too_short_for_the_plan_to_pay(world):
    world.plan_seconds = 5 * PLAIN_STEP
    for _ in range(5000):
        world.run(add, length=1)
        assert_within_the_promise(world)


def test_a_plan_that_fails_every_other_call(world):
    world.plan_seconds, turns = 15 * PLAIN_STEP, itertools.cycle([True, False])
    world.fits = lambda cell, first: next(turns)
    for _ in range(3000):
        world.run(add)
        assert_within_the_promise(world)


def test_one_hiccup_does_not_end_a_good_plan(world):
    for world.plan_seconds in [0.001, 5.0, *[0.001] * 100]:
        world.run(add)
    assert world.scan.explain(add).eager_calls == 1


def test_nor_does_a_machine_that_becomes_slower(world):
    world.run(add)
    world.plain_step, world.plan_seconds = 8 * PLAIN_STEP, 50 * PLAIN_STEP
    for _ in range(300):
        world.run(add)
    assert world.scan.explain(add).eager_calls < 30


def test_the_explanation_counts_calls_and_time(world):
    for batch in (1, 1, 1, 2):
        world.run(add, batch=batch)
    explanation = world.scan.explain(add)
    assert [route.calls for route in explanation.routes] == [3, 1]
    assert explanation.seconds_saved == pytest.approx(world.eager - world.now)


def test_a_cell_that_stays_eager_says_so_once_at_its_line(capsys, monkeypatch):
    def noisy(x, h):
        return h + x.numpy().sum()

    monkeypatch.setattr(notices, "_said", set())
    scan = Scan()
    for call in range(300):
        scan(noisy, torch.ones(2, 1 + call % 2), torch.ones(1))
    (line,) = capsys.readouterr().err.splitlines()
    assert "noisy runs eagerly" in line and line.endswith("return h + x.numpy().sum()")
