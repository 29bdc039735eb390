"""A compiled cell as an autograd function."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from speedgap.engine import internals
from speedgap.engine.budget import Budget
from speedgap.engine.capture.trial import unobserved
from speedgap.engine.compiler.lowering import Lowerer, views_in
from speedgap.engine.compiler.program import Compiler
from speedgap.engine.replay import Linker
from speedgap.engine.scan.cell import Step, capture_step
from speedgap.engine.scan.dependencies import Dependencies
from speedgap.engine.scan.plain import members_of
from speedgap.engine.scan.sequence import CompiledCell
from speedgap.engine.trace import MISS, Block, Unsupported, engine_module

# A context up to this size is copied, so that the caller may overwrite it before the backward pass.
_LARGEST_COPIED_BYTES = 2**20


class _Departed(Exception):
    """A branch on a tensor went the other way, or an index was out of range."""


class Plan:
    def __init__(self, cell: Any, xs: Tensor, state: Any, name: str) -> None:
        forward = capture_step(cell, xs[0], state, backward=False)
        backward = capture_step(cell, xs[0], state, backward=True) if forward.differentiable else None
        if backward and backward.outline() != forward.outline():
            raise Unsupported("it does not do the same each time that it is called")
        self.members = len(members_of(state))
        kind = engine_module("gpu.cell").GpuCell if forward.trace.on_gpu else CompiledCell
        self.compiled = kind(forward, backward, self.members, name)
        self.structure, self.transcript = forward.structure, forward.transcript
        self.given, self.wait = forward.given, forward.trace.wait
        self.operations = len(forward.trace.operations)
        computed = (view.block for x in forward.trace.operations for view in views_in((x.args, x.outputs)))
        self.dtypes = {block.dtype for block in computed}
        lowered = Lowerer(guard := forward.guard()).run()
        self.fetch = Linker(guard, lowered, Compiler(lowered, [], name).program(1)).link()
        self.dependencies = self._dependencies(cell, forward) if backward else None
        self.copied = [n for n, block in enumerate(forward.given) if backward and _worth_copying(block)]
        # The contest fills these in. They are what a step of the plain loop takes in each direction.
        self.forward_seconds = self.backward_seconds = 0.0
        self.budget = Budget()

    def _dependencies(self, cell: Any, step: Step) -> Dependencies:
        if (given := self.fetch((cell,), {})) is MISS:
            raise Unsupported("what it reads changes each time that it is called")
        tensors = (*step.slots[: 1 + self.members], *self.as_tensors(given))
        x, *rest = leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
        with unobserved():
            return Dependencies(leaves, self.transcript.step(x, rest[: self.members], rest[self.members :]))

    def note_plain_step(self, seconds: float) -> None:
        """Follow the machine's speed, which may have changed since the contest."""
        change = min(max(seconds / self.forward_seconds, 0.5), 2) ** 0.5
        self.forward_seconds *= change
        self.backward_seconds *= change

    def as_tensors(self, given: Sequence[Any]) -> list[Tensor]:
        return [
            x if isinstance(x, Tensor) else torch.tensor(x, dtype=block.dtype, device="cpu")
            for x, block in zip(given, self.given, strict=True)
        ]

    def __call__(self, cell: Any, xs: Tensor, state: Any) -> Any:
        """The outputs and the last state, or MISS."""
        if (given := self.fetch((cell,), {})) is MISS:
            return MISS
        for index in self.copied:
            given[index] = given[index].clone()
        try:
            results = _Scan.apply(self, xs, *members_of(state), *given)
        except _Departed:
            return MISS
        return results[0], self.structure.unflatten(results[1 : 1 + self.members])


def _worth_copying(block: Block) -> bool:
    if block.origin != "input" or isinstance(block.tensor, torch.nn.Parameter):
        return False
    is_weight = block.requires_grad and block.tensor.is_leaf
    return not is_weight and block.geometry.dense and block.tensor.nbytes <= _LARGEST_COPIED_BYTES


class _Scan(torch.autograd.Function):
    """Its inputs and results are numbered as in `Dependencies`, and more results follow: the anchors.

    The lease keeps the values of `xs` and the first state, so the caller may overwrite them. An anchor has
    no values, and stands for one of them in the graph, for gradients of gradients to flow back through.
    """

    @staticmethod
    def forward(ctx: Any, plan: Plan, xs: Tensor, *rest: Any) -> Any:
        state, given = rest[: plan.members], rest[plan.members :]
        if (outcome := plan.compiled.forward(xs, state, given)) is None:
            raise _Departed
        (lease, results), needed = outcome, ctx.needs_input_grad[1:]
        if plan.dependencies is None:
            ctx.mark_non_differentiable(*results)
            return tuple(results)
        ctx.plan, ctx.length = plan, xs.shape[0]
        if constant := plan.dependencies.constant_results(needed, ctx.length):
            ctx.mark_non_differentiable(*(results[n] for n in constant))
        ctx.set_materialize_grads(False)
        # Of a tensor only the strides are kept here: saving it is autograd's job.
        ctx.given = [x.stride() if isinstance(x, Tensor) else x for x in given]
        anchored = (x for x, wanted in zip((xs, *state), needed, strict=False) if wanted)
        anchors = [x.new_empty_strided(x.shape, (0,) * x.ndim) for x in anchored]
        ctx.save_for_backward(lease, *(x for x in given if isinstance(x, Tensor)), *anchors)
        return *results, *anchors

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        plan, needed = ctx.plan, ctx.needs_input_grad[1:]
        seeds, through_anchors = seeds[: 1 + plan.members], seeds[1 + plan.members :]
        gradients: list[Any] = [None] * len(needed)
        if any(seed is not None for seed in seeds):
            gradients = _Backward(ctx, seeds).gradients()
        anchored = (number for number, wanted in enumerate(needed) if wanted)
        for number, extra in zip(anchored, through_anchors, strict=False):
            if extra is not None:
                gradients[number] = extra if gradients[number] is None else gradients[number] + extra
        return None, *gradients


class _Attach(torch.autograd.Function):
    """`values`, whose gradient goes to `anchor`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, anchor: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, grad


class _Backward:
    """One backward pass: compiled if it can be, and otherwise through the cell's transcript."""

    def __init__(self, ctx: Any, seeds: Sequence[Any]) -> None:
        self.plan, self.length, self.seeds = ctx.plan, ctx.length, seeds
        self.needed = ctx.needs_input_grad[1:]
        self.lease, *saved = ctx.saved_tensors
        remaining = iter(saved)
        self.given = [_laid_out(next(remaining), x) if isinstance(x, tuple) else x for x in ctx.given]
        self.anchors = list(remaining)

    def gradients(self) -> list[Any]:
        start = time.perf_counter()
        ordinary = not torch.is_grad_enabled() and not any(map(internals.is_wrapped, self.seeds))
        if ordinary and (gradients := self._compiled()):
            eager_seconds = self.length * self.plan.backward_seconds
        else:
            gradients, eager_seconds = self._transcribed()
        self.plan.budget.count_calls(eager_seconds, time.perf_counter() - start)
        return gradients

    def _compiled(self) -> list[Any] | None:
        plan = self.plan
        reach = plan.dependencies.reach(tuple(seed is not None for seed in self.seeds), self.length)
        found = plan.compiled.backward(self.lease, self.length, self.given, self.seeds, self.needed[0])
        if found is None:
            return None
        found = [grad if self.needed[n] and n in reach.inputs else None for n, grad in enumerate(found)]
        # Idle work adds only zeros, unless it multiplies them by an infinity or a NaN.
        if reach.has_idle_work and not all(grad.sum().isfinite() for grad in found if grad is not None):
            return None
        return found

    def _transcribed(self) -> tuple[list[Any], float]:
        """The gradients, and the part of the time that the plain loop's backward pass would take too."""
        plan, create_graph, anchors = self.plan, torch.is_grad_enabled(), iter(self.anchors)
        with torch.enable_grad():
            kept = zip(plan.compiled.inputs(self.lease, self.length), self.needed, strict=False)
            xs, *state = [_Attach.apply(x, next(anchors)) if wanted else x for x, wanted in kept]
            # Each use gets a node of its own, or a weight would be counted again through the first state.
            given = [x.view_as(x) for x in plan.as_tensors(self.given)]
            results = plan.transcript.loop(xs, state, given)
        start = time.perf_counter()
        used = [n for n, seed in enumerate(self.seeds) if seed is not None and results[n].requires_grad]
        inputs = {n: x for n, x in enumerate((xs, *state, *given)) if self.needed[n]}
        found = torch.autograd.grad(
            [results[n] for n in used],
            list(inputs.values()),
            [self.seeds[n] for n in used],
            create_graph=create_graph,
            allow_unused=True,
        )
        by_number = dict(zip(inputs, found, strict=True))
        return [by_number.get(n) for n in range(len(self.needed))], time.perf_counter() - start


def _laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Saved-tensor hooks may hand back a copy with other strides than the kernels were compiled for."""
    if tensor.stride() == strides:
        return tensor
    distinct = tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]
    return tensor.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(tensor.shape)
