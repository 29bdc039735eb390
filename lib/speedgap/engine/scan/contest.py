"""Checks a plan against the plain loop on a short sequence, and times the two.

It leaves no gradient behind, and draws no number from a global stream.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speedgap.checks.equality import TOLERANCES, Mismatch, check_equal
from speedgap.engine import choice, internals
from speedgap.engine.capture.trial import unobserved
from speedgap.engine.explanation import EAGER, Attempt, Candidate
from speedgap.engine.scan.plain import plain_loop
from speedgap.engine.scan.plan import Plan
from speedgap.engine.trace import MISS, Unsupported
from speedgap.engine.verification import TF32_ROUGHNESS
from speedgap.frameworks import dtype_name

_TRIAL_STEPS = 10


class _Run(NamedTuple):
    results: Any
    gradients: tuple[Tensor, ...]
    forward_seconds: float
    backward_seconds: float

    @property
    def seconds(self) -> float:
        return self.forward_seconds + self.backward_seconds


def _leaf(x: Tensor) -> Tensor:
    return x.detach().clone().requires_grad_(torch.is_grad_enabled() and x.is_floating_point())


class Contest:
    def __init__(self, plan: Plan, cell: Any, xs: Tensor, state: Any) -> None:
        self.plan, self.cell = plan, cell
        self.xs = _leaf(xs.detach()[torch.arange(_TRIAL_STEPS, device=xs.device) % len(xs)])
        self.state = internals.tree_map_only(Tensor, _leaf, state)
        everything = internals.tree_leaves((self.xs, self.state, plan.fetch((cell,), {})))
        self.tensors = [x for x in everything if isinstance(x, Tensor)]

    def decide(self, call: int, started: float) -> Attempt:
        # The plan goes first: on a branch that was not captured, the cell might have side effects.
        got, expected = self._best_run(self.plan, 3), self._best_run(plain_loop, 2)
        self.plan.forward_seconds = expected.forward_seconds / _TRIAL_STEPS
        self.plan.backward_seconds = expected.backward_seconds / _TRIAL_STEPS
        try:
            self._verify(got, expected)
            won = choice.worth_switching(got.seconds, expected.seconds)
            verdict = "chosen" if won else "not faster"
        except Mismatch as mismatch:
            won, verdict = False, f"wrong: {mismatch}"
        loop = self.plan.compiled.forward_loop
        candidates = (
            Candidate(EAGER, expected.seconds, "slower" if won else "chosen"),
            Candidate(loop.description, got.seconds, verdict),
        )
        return Attempt(
            call,
            loop.description if won else EAGER,
            candidates,
            time.perf_counter() - started,
            operations=self.plan.operations,
            kernels=loop.kernels,
            steps=_TRIAL_STEPS,
        )

    def _best_run(self, loop: Callable[..., Any], runs: int) -> _Run:
        return min((self._run(loop) for _ in range(runs)), key=lambda run: run.seconds)

    def _clock(self) -> float:
        self.plan.wait()
        return time.perf_counter()

    def _run(self, loop: Callable[..., Any]) -> _Run:
        start = self._clock()
        with unobserved():
            results = loop(self.cell, self.xs, self.state)
        forward_seconds = self._clock() - start
        if results is MISS:
            raise Unsupported("it branches on a tensor, and not always the same way")
        outputs = [y for y in internals.tree_leaves(results) if y.requires_grad]
        inputs = [x for x in self.tensors if x.requires_grad]
        generator = torch.Generator(self.xs.device).manual_seed(0)
        seeds = [torch.rand(y.shape, generator=generator, dtype=y.dtype, device=y.device) for y in outputs]
        start = self._clock()
        gradients = torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True) if outputs else ()
        return _Run(results, gradients, forward_seconds, self._clock() - start)

    def _verify(self, got: _Run, expected: _Run) -> None:
        floats = [dtype_name(dtype) for dtype in self.plan.dtypes if dtype.is_floating_point]
        tolerance = max((TOLERANCES[name] for name in floats), default=0)
        uses_tf32 = self.xs.is_cuda and internals.gpu_precisions()[0] == "tf32"
        tolerance *= TF32_ROUGHNESS if uses_tf32 else _TRIAL_STEPS**0.5
        largest = max((float(grad.abs().nan_to_num(0, 0, 0).max()) for grad in expected.gradients), default=0)
        check_equal(got.results, expected.results, rtol=tolerance)
        check_equal(got.gradients, expected.gradients, rtol=tolerance, atol=0.01 * tolerance * largest)
