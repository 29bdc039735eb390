"""Captures one step of a cell twice: forward, and backward from what the forward pass kept."""

import ast
import types
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from speedgap.engine import internals
from speedgap.engine.capture.calls import Calls
from speedgap.engine.capture.scopes import Closure, Scope
from speedgap.engine.capture.source import definition
from speedgap.engine.capture.tensors import graph_of
from speedgap.engine.capture.trial import trial
from speedgap.engine.scan.taps import CellTensors, Tap
from speedgap.engine.trace import Block, Event, Trace, Unsupported


@dataclass
class Step:
    """`tracked` starts with the slots; each direction adds its own blocks after them."""

    trace: Trace = field(default_factory=Trace)
    slots: list[Tensor] = field(default_factory=list)
    taps: list[Tap] = field(default_factory=list)
    tracked: list[Block] = field(default_factory=list)
    given: list[Block] = field(default_factory=list)  # the cell's own tensors and numbers
    # Backward only. Slots with equal gradients share one of the sequences that follow the carried ones.
    carried: list[int] = field(default_factory=list)  # the state's floating-point members
    gradient_of: dict[int, int] = field(default_factory=dict)
    summed: list[int] = field(default_factory=list)  # which of `given` gather a gradient inside the loop

    def guard(self) -> Trace:
        """The host program alone. It checks that a cell still fits, and returns `given`."""
        inputs = {block for block in self.given if block.origin == "input"}
        events: list[Event] = [
            e for e in self.trace.events if isinstance(e, str) or (isinstance(e, Block) and e in inputs)
        ]
        names = ", ".join(block.name for block in self.given)
        return replace(self.trace, events=events, returns=f"[{names}]")


def _callee(calls: Calls, cell: Any) -> Any:
    """A lambda or an inner function is made anew for each call, so it is known by its code."""
    host = calls.host
    fresh = isinstance(cell, types.FunctionType) and not (cell.__defaults__ or cell.__kwdefaults__)
    if not fresh or any(isinstance(node, ast.Nonlocal) for node in ast.walk(definition(cell))):
        return host.adopt("args[0]", cell)
    for name in ("__code__", "__globals__"):
        host.require(f"args[0].{name} is {host.constant(getattr(cell, name))}")
    cells = enumerate(zip(cell.__code__.co_freevars, cell.__closure__ or (), strict=True))
    variables = {
        name: host.adopt(f"args[0].__closure__[{n}].cell_contents", c.cell_contents) for n, (name, c) in cells
    }
    return Closure(definition(cell), Scope(cell, variables=variables), (), {})


def capture_step(cell: Any, x: Tensor, state: Any, *, backward: bool) -> Step:
    leaves, structure = internals.tree_flatten(state)
    step = Step()
    for tensor in (x, *leaves):
        step.slots.append(tensor.detach().clone(memory_format=torch.contiguous_format))
        step.slots[-1].requires_grad_(tensor.is_floating_point() and torch.is_grad_enabled())

    def body(calls: Calls) -> None:
        host, trace = calls.host, calls.host.trace
        tensors = calls.tensors = CellTensors(calls.heap, step.slots, backward)
        before = step.slots[1:]
        after = calls.call(
            _callee(calls, cell), [step.slots[0], internals.tree_unflatten(before, structure)], {}
        )
        after = internals.tree_leaves(host.fix(after))
        if [(x.shape, x.dtype) for x in after] != [(x.shape, x.dtype) for x in before]:
            raise Unsupported("it returns a state of another shape or dtype than it was given")
        step.taps, step.tracked = tensors.taps, list(tensors.blocks)
        own = {("contents", block) for block in tensors.blocks[1 + len(before) :]}
        if trace.effects or trace.places.keys() - own:
            random = any(place.label == "a random stream" for place in trace.places.values())
            raise Unsupported(
                "it draws random numbers; draw them first, and pass them in xs"
                if random
                else "it has side effects"
            )
        blocks = (event for event in trace.events if isinstance(event, Block))
        step.given = [block for block in blocks if block.origin != "constant" and block not in step.tracked]

        def track(like: Tensor) -> Tensor:
            with host.tensors.paused():
                tensor = torch.zeros_like(
                    like, memory_format=None if like in given_tensors else torch.contiguous_format
                )
            step.tracked.append(host.tensors.add_input(tensor, ""))
            return tensor

        given_tensors = {block.tensor for block in step.given}
        if backward:
            _differentiate(step, before, after, track, host.tensors)
        else:
            for new in after:
                track(new).copy_(new.detach())

    step.trace = trial(body)
    return step


def _differentiate(step: Step, before: list[Tensor], after: list[Tensor], track: Any, recorder: Any) -> None:
    """Tracks, in order: each carried gradient, the output's gradient, the sequences, the sums."""
    step.carried = [index for index, tensor in enumerate(before) if tensor.requires_grad]
    weights = {n: b.tensor for n, b in enumerate(step.given) if b.origin == "input" and b.requires_grad}
    upstream = {getattr(node, "variable", node) for node in graph_of(list(weights.values()))}
    for weight in weights.values():
        if any(getattr(weight, hooks) for hooks in internals.TENSOR_HOOKS) or weight.retains_grad:
            raise Unsupported("a hook is registered on one of its tensors")
        if weight in upstream or any(
            weight.grad_fn in graph_of([w]) for w in weights.values() if w is not weight
        ):
            raise Unsupported("one of its tensors is computed from another; compute it inside the cell")
    carries, from_output = [track(before[index]) for index in step.carried], track(before[0])
    seeds = [
        (after[i], carry + from_output if i == 0 else carry)
        for i, carry in zip(step.carried, carries, strict=True)
    ]
    seeds = [(tensor, seed) for tensor, seed in seeds if tensor.requires_grad]
    sequences = [slot for slot in (0, *(tap.result for tap in step.taps)) if step.slots[slot].requires_grad]
    wanted = [
        *(before[index] for index in step.carried),
        *(step.slots[slot] for slot in sequences),
        *weights.values(),
    ]
    outputs, gradients = zip(*seeds, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, gradients, allow_unused=True))
    # A gradient may be one of the carries itself, so copy them all before overwriting any.
    to_state = [(grad := next(found)) is not None and grad.clone() for _ in carries]
    shared: dict[Any, int] = {}
    for slot in sequences:
        if (grad := next(found)) is not None:
            if (view := recorder.view(grad)) not in shared:
                shared[view] = len(shared)
                track(step.slots[slot]).copy_(grad)
            step.gradient_of[slot] = shared[view]
    for index, weight in weights.items():
        if (grad := next(found)) is not None:
            step.summed.append(index)
            track(weight).add_(grad)
    for carry, grad in zip(carries, to_state, strict=True):
        carry.zero_() if grad is False else carry.copy_(grad)
