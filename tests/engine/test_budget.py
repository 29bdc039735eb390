"""No program takes more than 1.1 times its eager time, plus one compilation. The clock here is a fake."""

import random
import types

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from speedgap import accelerate
from speedgap.engine import dispatch, notices
from speedgap.engine.explanation import Attempt, Candidate
from speedgap.engine.paths import Winner
from speedgap.engine.trace import MISS, Trace

COMPILING = 2.0
INPUTS = [torch.empty(size) for size in range(100)]


@pytest.fixture(scope="module")
def no_stopwatch():
    """Replaces the fixture that makes compiling free."""


class World:
    """A function, and an engine whose paths each take one shape on one hidden branch."""

    def __init__(self, eager, compiled, refusal):
        self.eager, self.compiled, self.refusal = eager, compiled, refusal
        self.now, self.branch, self.hits = 0.0, 0, 0

    def function(self, x):
        self.now += self.eager

    def contest(self, function, name, args, kwargs, started):
        made_for = len(args[0]), self.branch

        def replay(args, kwargs):
            if (len(args[0]), self.branch) != made_for:
                self.now += self.refusal * self.compiled
                return MISS
            self.now, self.hits = self.now + self.compiled, self.hits + 1

        def decide(result, real_seconds, call, started):
            rows = Candidate("eager", self.eager, ""), Candidate("fast", self.compiled, "")
            return Winner(replay, self.compiled, self.eager, False), Attempt(call, "fast", rows, COMPILING)

        def prepare():
            self.now += COMPILING

        facts = {"seconds_spent": COMPILING, "price": COMPILING, "has_compiled": True, "trace": Trace()}
        return types.SimpleNamespace(prepare=prepare, decide=decide, **facts)

    def run(self, calls):
        """`calls` are pairs of a shape and a branch."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dispatch, "time", types.SimpleNamespace(perf_counter=lambda: self.now))
            patch.setattr(dispatch, "engine_module", lambda _: types.SimpleNamespace(Contest=self.contest))
            fast = accelerate(self.function)
            for shape, self.branch in calls:
                fast(INPUTS[shape])
            return fast.explain()


@given(
    eager=st.sampled_from([1e-4, 3e-3, 0.05]),
    gain=st.sampled_from([1.1, 2, 20]),
    refusal=st.sampled_from([0.01, 0.5, 1.0]),
    shapes=st.sampled_from([1, 2, 9, 100]),
    branches=st.sampled_from([1, 2, 30, 10**6]),
    run_length=st.sampled_from([1, 4, 300]),
)
@example(eager=3e-3, gain=2, refusal=1.0, shapes=100, branches=1, run_length=4)
def test_the_bound_holds_and_explain_reports_what_happened(
    eager, gain, refusal, shapes, branches, run_length
):
    draw, world = random.Random(0).randrange, World(eager, eager / gain, refusal)
    runs = [(draw(shapes), draw(branches)) for _ in range(3000 // run_length)]
    calls = [call for call in runs for _ in range(run_length)]
    explanation = world.run(calls)
    assert world.now <= 1.1 * eager * len(calls) + COMPILING + 0.03
    assert explanation.eager_calls == len(calls) - world.hits
    assert sum(route.calls for route in explanation.routes) == len(calls)
    # A refusal after a run of hits is not timed, and is taken to be as slow as it can be.
    saved = eager * len(calls) - world.now
    doubt = world.compiled * (world.hits + len(explanation.attempts))
    assert saved - doubt - 1e-6 <= explanation.seconds_saved <= saved + 1e-6


def test_shapes_that_recur_for_long_are_all_compiled():
    explanation = World(0.01, 0.001, 0.01).run([(call % 3, 0) for call in range(9000)])
    assert len(explanation.attempts) == 3 and explanation.eager_calls < 2000


def test_a_short_program_compiles_once():
    explanation = World(0.003, 0.001, 0.01).run([(call // 4 % 50, 0) for call in range(300)])
    assert len(explanation.attempts) == 1
    assert "With compiling counted, it has lost 1.9" in repr(explanation)


def test_the_first_compilation_waits_for_a_shape_that_recurs():
    explanation = World(0.003, 0.001, 0.01).run([(size, 0) for size in [*range(20), 50, 50, 50, 50]])
    assert [attempt.call for attempt in explanation.attempts] == [23]


def test_a_path_that_turns_out_slower_is_left_alone():
    world = World(0.01, 0.005, 0.01)

    def calls():
        for call in range(3000):
            world.compiled = 0.005 if call < 10 else 0.03
            yield 1, 0

    world.run(calls())
    assert world.now <= 1.1 * 0.01 * 3000 + COMPILING


def test_calls_that_never_repeat_are_announced(capsys, monkeypatch):
    monkeypatch.setattr(notices, "_said", set())
    World(0.001, 0.0005, 0.01).run([(1, call) for call in range(200)])
    assert capsys.readouterr().err.count("runs eagerly, because too few of its calls") == 1
