"""A compiled cell as an autograd function, checked against the plain loop and timed beside it."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from speedgap.checks.equality import TOLERANCES, Mismatch, check_equal
from speedgap.engine import choice, internals
from speedgap.engine.capture.trial import unobserved
from speedgap.engine.compiler.lowering import Lowerer
from speedgap.engine.compiler.program import Compiler
from speedgap.engine.explanation import EAGER, Attempt, Candidate
from speedgap.engine.replay import Linker
from speedgap.engine.scan.cell import capture_step
from speedgap.engine.scan.plain import plain_loop
from speedgap.engine.scan.sequence import CompiledCell
from speedgap.engine.trace import MISS, engine_module
from speedgap.engine.verification import TF32_ROUGHNESS
from speedgap.frameworks import dtype_name

_TRIAL_STEPS = 10


class _Departed(Exception):
    """A branch on a tensor went the other way, or an index was out of range."""


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: "Plan", cell: Any, structure: Any, xs: Tensor, *rest: Any) -> Any:
        members = plan.compiled.members
        if (outcome := plan.compiled.forward(xs, rest[:members], rest[members:])) is None:
            raise _Departed
        ctx.plan, ctx.cell, ctx.structure = plan, cell, structure
        ctx.numbers = [None if isinstance(x, Tensor) else x for x in rest]
        ctx.save_for_backward(outcome[0], xs, *(x if isinstance(x, Tensor) else None for x in rest))
        ctx.set_materialize_grads(False)
        return tuple(outcome[1])

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        lease, xs, *tensors = ctx.saved_tensors
        rest = [
            number if tensor is None else tensor for tensor, number in zip(tensors, ctx.numbers, strict=True)
        ]
        compiled, needed = ctx.plan.compiled, ctx.needs_input_grad[3:]
        given = rest[compiled.members :]
        # Saved-tensor hooks may hand back copies that are laid out differently.
        moved = [x.stride() for x in given if isinstance(x, Tensor)] != ctx.plan.strides
        plain = torch.is_grad_enabled() or moved or any(internals.is_wrapped(seed) for seed in seeds)
        if not plain and (gradients := compiled.backward(lease, len(xs), given, seeds, needed[0])):
            return None, None, None, *gradients
        # Gradients of gradients, and batched ones, come from the plain loop.
        higher = torch.is_grad_enabled()
        with torch.enable_grad():
            own = [x.view_as(x) for x in (xs, *rest[: compiled.members])]
            outputs = internals.tree_leaves(
                plain_loop(ctx.cell, own[0], internals.tree_unflatten(own[1:], ctx.structure))
            )
        pairs = [
            (y, seed) for y, seed in zip(outputs, seeds, strict=True) if seed is not None and y.requires_grad
        ]
        inputs = [x for x, wanted in zip((*own, *given), needed, strict=True) if wanted]
        found = iter(
            torch.autograd.grad(
                [y for y, _ in pairs], inputs, [s for _, s in pairs], create_graph=higher, allow_unused=True
            )
        )
        return None, None, None, *(next(found) if wanted else None for wanted in needed)


class Plan:
    def __init__(self, cell: Any, xs: Tensor, state: Any, name: str) -> None:
        forward = capture_step(cell, xs[0], state, backward=False)
        backward = capture_step(cell, xs[0], state, backward=True) if torch.is_grad_enabled() else None
        kind = engine_module("gpu.cell").GpuCell if forward.trace.on_gpu else CompiledCell
        self.compiled = kind(forward, backward, len(internals.tree_leaves(state)), name)
        self.wait = forward.trace.wait
        self.roughness = TF32_ROUGHNESS if xs.is_cuda and internals.gpu_precisions()[0] == "tf32" else 1
        self.strides = [block.geometry.strides for block in forward.given if block.origin == "input"]
        self.operations = len(forward.trace.operations)
        lowered = Lowerer(guard := forward.guard()).run()
        self.fetch = Linker(guard, lowered, Compiler(lowered, [], name).program(1)).link()

    def __call__(self, cell: Any, xs: Tensor, state: Any) -> Any:
        """The outputs and the last state, or MISS."""
        if (given := self.fetch((cell,), {})) is MISS:
            return MISS
        members, structure = internals.tree_flatten(state)
        try:
            outputs, *members = _Scan.apply(self, cell, structure, xs, *members, *given)
        except _Departed:
            return MISS
        return outputs, internals.tree_unflatten(members, structure)

    def contest(self, cell: Any, xs: Tensor, state: Any, call: int, started: float) -> Attempt:
        """Check and time both ways on a short sequence, leaving no gradient and drawing no global number."""
        tracking = torch.is_grad_enabled()

        def leaf(x: Tensor) -> Tensor:
            return x.detach().clone().requires_grad_(tracking and x.is_floating_point())

        xs, state = (
            leaf(xs.detach()[torch.arange(_TRIAL_STEPS, device=xs.device) % len(xs)]),
            internals.tree_map_only(Tensor, leaf, state),
        )
        given = self.fetch((cell,), {})
        inputs = [
            x for x in internals.tree_leaves((xs, state, given)) if isinstance(x, Tensor) and x.requires_grad
        ]

        def outcome(loop: Callable[..., Any]) -> tuple[Any, float]:
            self.wait()
            generator, start = torch.Generator(xs.device).manual_seed(0), time.perf_counter()
            with unobserved():
                results = loop(cell, xs, state)
            if results is MISS:
                raise Mismatch("it branches on a tensor, and not always the same way")
            outputs = [y for y in internals.tree_leaves(results) if y.requires_grad]
            self.wait()
            seconds = time.perf_counter() - start
            seeds = [
                torch.rand(y.shape, generator=generator, dtype=y.dtype, device=xs.device) for y in outputs
            ]
            start = time.perf_counter()
            found = torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True) if outputs else ()
            self.wait()
            return (results, found), seconds + time.perf_counter() - start

        expected, plain = min((outcome(plain_loop) for _ in range(2)), key=lambda pair: pair[1])
        name, seconds = self.compiled.forward_loop.description, None
        try:
            got, seconds = min((outcome(self) for _ in range(3)), key=lambda pair: pair[1])
            largest = max((float(grad.abs().nan_to_num(0, 0, 0).max()) for grad in expected[1]), default=0)
            precision = self.roughness * max(
                TOLERANCES.get(dtype_name(x.dtype), 0) for x in internals.tree_leaves((xs, state))
            )
            rtol = precision if self.roughness > 1 else None
            check_equal(got, expected, steps=_TRIAL_STEPS, rtol=rtol, atol=0.01 * precision * largest)
            verdict = "chosen" if choice.worth_switching(seconds, plain) else "not faster"
        except Mismatch as mismatch:
            verdict = f"wrong: {mismatch}"
        won = verdict == "chosen"
        rows = Candidate(EAGER, plain, "slower" if won else "chosen"), Candidate(name, seconds, verdict)
        chosen, spent, kernels = (
            name if won else EAGER,
            time.perf_counter() - started,
            self.compiled.forward_loop.kernels,
        )
        return Attempt(
            call, chosen, rows, spent, operations=self.operations, kernels=kernels, steps=_TRIAL_STEPS
        )
