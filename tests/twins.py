"""Runs one program twice, eagerly and accelerated, and compares all that each run leaves."""

import random

import numpy as np
import torch

from speedgap import accelerate, check_equal
from speedgap.checks.equality import snapshot
from speedgap.frameworks import seed_generators


def run_twins(program, *, eager_calls=3, rtol=None, atol=1e-6):
    """`program(wrap)` returns what to compare. At most `eager_calls` may miss; None allows any number."""
    made, outcomes = [], []

    def accelerating(function):
        made.append(accelerate(function))
        return made[-1]

    for wrap in (lambda function: function, accelerating):
        seed_generators(0)
        outcomes.append(
            snapshot(
                [
                    program(wrap),
                    random.getrandbits(30),
                    np.random.randint(1 << 30),
                    torch.randint(1 << 30, ()),
                ]
            )
        )
    check_equal(outcomes[1], outcomes[0], steps=10, rtol=rtol, atol=atol)
    explanation = made[-1].explain()
    assert "compiler failed" not in repr(explanation), explanation
    assert eager_calls is None or explanation.eager_calls <= eager_calls, explanation
    assert eager_calls is None or "wrong:" not in repr(explanation), explanation
    return explanation


def everything_in(model, *optimizers):
    states = [list(optimizer.state_dict()["state"].values()) for optimizer in optimizers]
    return [dict(model.state_dict()), [weight.grad for weight in model.parameters()], states]
