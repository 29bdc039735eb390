"""Captures one step of a cell twice: forward, and backward from what the forward pass kept."""

import ast
import functools
import types
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from speedgap.engine import internals
from speedgap.engine.capture.calls import Calls
from speedgap.engine.capture.recorder import Recorder
from speedgap.engine.capture.scopes import Closure, outermost
from speedgap.engine.capture.source import definition
from speedgap.engine.capture.tensors import graph_of
from speedgap.engine.capture.trial import trial
from speedgap.engine.scan.plain import members_of, shapes_of
from speedgap.engine.scan.taps import CellTensors, Tap
from speedgap.engine.scan.transcript import Transcript
from speedgap.engine.trace import Block, Event, Trace, Unsupported


@dataclass
class Step:
    """`tracked` starts with the slots; each direction adds its own blocks after them."""

    trace: Trace = field(default_factory=Trace)
    slots: list[Tensor] = field(default_factory=list)
    taps: list[Tap] = field(default_factory=list)
    tracked: list[Block] = field(default_factory=list)
    given: list[Block] = field(default_factory=list)  # the cell's own tensors and numbers
    structure: Any = None  # how the new state's members are nested
    transcript: Transcript = field(init=False)
    differentiable: bool = False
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

    def outline(self) -> list[Any]:
        """What the two directions must agree on, to share their memory."""
        kept = [(slot.shape, slot.dtype) for slot in self.slots]
        return kept + [(block.geometry, block.dtype) for block in self.given]

    def row_widths(self) -> list[int]:
        """For each slot, the widest row that a whole-sequence product reads from it."""
        widths = [0] * len(self.slots)
        for tap in self.taps:
            for piece in tap.pieces:
                for slot, width in zip((piece.source, tap.result), piece.matrix.shape, strict=True):
                    widths[slot] = max(widths[slot], width)
        return widths


def _call(calls: Calls, cell: Any, expression: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Lambdas, inner functions and partials are made anew for each call, so they are known by their parts."""
    host = calls.host

    def each(name: str, values: Any) -> tuple[Any, ...]:
        host.require(f"len({expression}.{name} or ()) == {len(values or ())}")
        return tuple(host.adopt(f"{expression}.{name}[{n}]", x) for n, x in enumerate(values or ()))

    def each_named(name: str, values: Any) -> dict[str, Any]:
        host.require(f"tuple({expression}.{name} or ()) == {host.constant(tuple(values or ()))}")
        keys = {key: host.constant(key) for key in values or ()}
        return {key: host.adopt(f"{expression}.{name}[{text}]", values[key]) for key, text in keys.items()}

    if type(cell) is functools.partial:
        host.require(f"type({expression}) is {host.constant(functools.partial)}")
        args, kwargs = [*each("args", cell.args), *args], each_named("keywords", cell.keywords) | kwargs
        return _call(calls, cell.func, f"{expression}.func", args, kwargs)
    if not isinstance(cell, types.FunctionType) or any(
        isinstance(node, ast.Nonlocal) for node in ast.walk(definition(cell))
    ):
        return calls.call(host.adopt(expression, cell), args, kwargs)
    for name in ("__code__", "__globals__"):
        host.require(f"{expression}.{name} is {host.constant(getattr(cell, name))}")
    variables = {
        name: host.adopt(f"{expression}.__closure__[{n}].cell_contents", holder.cell_contents)
        for n, (name, holder) in enumerate(
            zip(cell.__code__.co_freevars, cell.__closure__ or (), strict=True)
        )
    }
    scope = replace(outermost(cell), variables=variables)
    defaults = each("__defaults__", cell.__defaults__), each_named("__kwdefaults__", cell.__kwdefaults__)
    return calls.call(Closure(definition(cell), scope, *defaults), args, kwargs)


def capture_step(cell: Any, x: Tensor, state: Any, *, backward: bool) -> Step:
    leaves, structure = internals.tree_flatten(state)
    step = Step()
    for tensor in (x, *leaves):
        step.slots.append(tensor.detach().clone(memory_format=torch.contiguous_format))
        step.slots[-1].requires_grad_(tensor.is_floating_point() and torch.is_grad_enabled())

    def body(calls: Calls) -> None:
        recorder = calls.host.tensors
        tensors = calls.tensors = CellTensors(calls.heap, step.slots, backward)
        before, own = step.slots[1:], list(tensors.blocks)
        with tensors.transcriber:
            new_state = _call(calls, cell, "args[0]", [step.slots[0], structure.unflatten(before)], {})
        after, step.structure = internals.tree_flatten(new_state := calls.host.fix(new_state))
        if shapes_of(new_state) != shapes_of(state) or _types(after) != _types(members_of(state)):
            raise Unsupported("it returns a state of another shape or dtype than it was given")
        _refuse_side_effects(calls.host.trace, tensors.blocks[len(own) :])
        step.taps, step.tracked = tensors.taps, list(tensors.blocks)
        blocks = (event for event in calls.host.trace.events if isinstance(event, Block))
        step.given = [block for block in blocks if block.origin != "constant" and block not in step.tracked]
        step.transcript = tensors.transcriber.transcript([*own, *step.given], after)
        step.differentiable = torch.is_grad_enabled() and any(member.requires_grad for member in after)
        if backward:
            _differentiate(step, before, after, recorder)
        else:
            for old, new in zip(before, after, strict=True):
                _track(step, old, recorder).copy_(new.detach())

    step.trace = trial(body)
    return step


def _types(tensors: list[Tensor]) -> list[Any]:
    return [(tensor.dtype, tensor.device) for tensor in tensors]


def _refuse_side_effects(trace: Trace, scratch: list[Block]) -> None:
    if any(place.label == "a random stream" for place in trace.places.values()):
        raise Unsupported("it draws random numbers; draw them first, and pass them in xs")
    if trace.effects or trace.places.keys() - {("contents", block) for block in scratch}:
        raise Unsupported("it has side effects")


def _track(step: Step, like: Tensor, recorder: Recorder) -> Tensor:
    """A new input of the step, laid out as `torch.zeros_like(like)` is."""
    with recorder.paused():
        tensor = torch.zeros_like(like)
    step.tracked.append(recorder.add_input(tensor, ""))
    return tensor


def _trained_weights(step: Step) -> dict[int, Tensor]:
    """Those of `given` that get a gradient. The trials differentiate them, which must run nothing else."""
    weights = {n: b.tensor for n, b in enumerate(step.given) if b.origin == "input" and b.requires_grad}
    for weight in weights.values():
        if any(getattr(weight, hooks) for hooks in internals.TENSOR_HOOKS) or weight.retains_grad:
            raise Unsupported("a hook is registered on one of its tensors")
        upstream = graph_of([other for other in weights.values() if other is not weight])
        if weight.grad_fn in upstream or any(getattr(node, "variable", None) is weight for node in upstream):
            raise Unsupported("one of its tensors is computed from another; compute it inside the cell")
    return weights


def _differentiate(step: Step, before: list[Tensor], after: list[Tensor], recorder: Recorder) -> None:
    """Tracks, in order: each carried gradient, the output's gradient, the sequences, the sums."""
    step.carried = [index for index, tensor in enumerate(before) if tensor.requires_grad]
    weights = _trained_weights(step)
    carries = [_track(step, before[index], recorder) for index in step.carried]
    from_output = _track(step, before[0], recorder)
    seeds = {
        index: carry + from_output if index == 0 else carry
        for index, carry in zip(step.carried, carries, strict=True)
        if after[index].requires_grad
    }
    sequences = [slot for slot in (0, *(tap.result for tap in step.taps)) if step.slots[slot].requires_grad]
    wanted = [
        *(before[index] for index in step.carried),
        *(step.slots[slot] for slot in sequences),
        *weights.values(),
    ]
    outputs = [after[index] for index in seeds]
    found = iter(torch.autograd.grad(outputs, wanted, list(seeds.values()), allow_unused=True))
    # A gradient may be one of the carries itself, so copy them all before overwriting any.
    to_state = [None if (grad := next(found)) is None else grad.clone() for _ in carries]
    shared: dict[Any, int] = {}
    for slot in sequences:
        if (grad := next(found)) is not None:
            if (view := recorder.view(grad)) not in shared:
                shared[view] = len(shared)
                _track(step, step.slots[slot], recorder).copy_(grad)
            step.gradient_of[slot] = shared[view]
    for index, weight in weights.items():
        if (grad := next(found)) is not None:
            step.summed.append(index)
            _track(step, weight, recorder).add_(grad)
    for carry, grad in zip(carries, to_state, strict=True):
        if grad is None:
            carry.zero_()
        else:
            carry.copy_(grad)
