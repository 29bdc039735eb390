"""`torch.optim` steps as plain tensor arithmetic, with every setting a number that may vary.

The first real call after each capture confirms that these formulas still match PyTorch's.
"""

import ast
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from speedgap.engine import internals
from speedgap.engine.capture.objects import Objects
from speedgap.engine.places import ABSENT
from speedgap.engine.trace import Unsupported


class Group:
    """A parameter group's settings. Those derived in Python are derived once for the group."""

    def __init__(self, objects: Objects, settings: dict[str, Any]) -> None:
        self.objects, self.settings = objects, settings
        self.derived: dict[Any, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self.derived:
            key, _, index = name.partition(" ")
            value = self.objects.heap.read(self.settings, key)
            self.derived[name] = self.objects.item(value, int(index)) if index else value
        return self.derived[name]

    def on(self, name: str) -> bool:
        return self[name] is not ABSENT and self.objects.truth(self[name])

    def uses_foreach(self, weight: Tensor) -> bool:
        by_default = self["foreach"] is None and self["fused"] is None and weight.is_cuda
        return by_default or self.on("foreach")

    def number(self, name: str, dtype: torch.dtype) -> Tensor:
        value = self.objects.tensors.lift(self[name])
        device = value.device if isinstance(value, Tensor) else "cpu"
        return self._once(
            (name, dtype), lambda: torch.as_tensor(value, dtype=dtype, device=device).reshape(())
        )

    def rest(self, name: str, dtype: torch.dtype) -> Tensor:
        """One minus a setting, subtracted in double precision."""
        return self._once((ast.Sub, name, dtype), lambda: (1 - self.number(name, torch.float64)).to(dtype))

    def towards(self, name: str, average: Tensor, new: Tensor) -> Tensor:
        """Move a running average, whose decay is the setting `name`."""
        return average.lerp_(new, self.rest(name, new.dtype).to(new.device))

    def _once(self, key: Any, make: Callable[[], Tensor]) -> Tensor:
        if key not in self.derived:
            self.derived[key] = make()
        return self.derived[key]


State = Callable[[str], Tensor]


def _decayed(grad: Tensor, weight: Tensor, group: Group) -> Tensor:
    return grad + group.number("weight_decay", grad.dtype) * weight if group.on("weight_decay") else grad


def _sgd(weight: Tensor, grad: Tensor, state: State, group: Group) -> None:
    grad, dtype = _decayed(grad, weight, group), weight.dtype
    if group.on("momentum"):
        momentum = group.number("momentum", dtype)
        velocity = state("momentum_buffer").mul_(momentum).add_(grad * group.rest("dampening", dtype))
        if not group.on("nesterov"):
            grad = velocity
        elif group.uses_foreach(weight):  # which adds into `.grad` itself, unless it has made a copy
            grad.add_(momentum * velocity)
        else:
            grad = grad + momentum * velocity
    weight.sub_(group.number("lr", dtype) * grad)


def _adam(weight: Tensor, grad: Tensor, state: State, group: Group) -> None:
    dtype, double = weight.dtype, torch.float64
    step, rate = state("step").add_(1).to(double), group.number("lr", double)
    if not group.on("decoupled_weight_decay"):
        grad = _decayed(grad, weight, group)
    elif group.on("weight_decay"):
        weight.mul_((1 - rate * group.number("weight_decay", double)).to(dtype))
    average = group.towards("betas 0", state("exp_avg"), grad)
    square = state("exp_avg_sq").mul_(group.number("betas 1", dtype))
    square.add_(group.rest("betas 1", dtype) * grad * grad)
    if group.on("amsgrad"):
        square = state("max_exp_avg_sq").copy_(torch.maximum(state("max_exp_avg_sq"), square))
    step_size = (rate / (1 - group.number("betas 0", double) ** step)).to(dtype)
    correction = (1 - group.number("betas 1", double) ** step).rsqrt().to(dtype)
    weight.sub_(step_size * average / (square.sqrt() * correction + group.number("eps", dtype)))


def _rmsprop(weight: Tensor, grad: Tensor, state: State, group: Group) -> None:
    grad, dtype = _decayed(grad, weight, group), weight.dtype
    state("step").add_(1)
    square = (
        state("square_avg").mul_(group.number("alpha", dtype)).add_(group.rest("alpha", dtype) * grad * grad)
    )
    if group.on("centered"):
        square = square - group.towards("alpha", state("grad_avg"), grad).square()
    update = grad / (square.sqrt() + group.number("eps", dtype))
    if group.on("momentum"):
        update = state("momentum_buffer").mul_(group.number("momentum", dtype)).add_(update)
    weight.sub_(group.number("lr", dtype) * update)


_UPDATES = {
    torch.optim.SGD: _sgd,
    torch.optim.Adam: _adam,
    torch.optim.AdamW: _adam,
    torch.optim.RMSprop: _rmsprop,
}


def groups_of(
    objects: Objects, optimizer: torch.optim.Optimizer
) -> list[tuple[dict[str, Any], list[Tensor]]]:
    heap = objects.heap
    groups = heap.items_of(heap.settle(heap.read(heap.fields(optimizer), "param_groups", fixed=True)))
    return [(group, heap.items_of(heap.settle(heap.read(group, "params", fixed=True)))) for group in groups]


def zero_gradients(objects: Objects, weights: list[Tensor], set_to_none: Any = True) -> None:
    for weight in weights:
        if objects.truth(set_to_none):
            objects.tensors.set(weight, "grad", None)
        elif (grad := objects.tensors.gradient(weight)) is not None:
            grad.zero_()


def step(objects: Objects, optimizer: torch.optim.Optimizer, closure: Any = None) -> None:
    heap, name = objects.heap, type(optimizer).__name__
    if heap.class_of(optimizer) not in _UPDATES or closure is not None:
        known = ", ".join(cls.__name__ for cls in _UPDATES)
        raise Unsupported(f"{name}.step cannot be captured; use {known} without a closure, or step outside")
    fields = heap.fields(optimizer)
    slots = [
        *internals.global_hook_slots()["optimizer"],
        *((fields, key) for key in internals.OPTIMIZER_HOOKS),
    ]
    for slot in slots:
        heap.require_empty(heap.read(*slot), f"a step hook is registered on {name}")
    if any(heap.read(fields, key) is not ABSENT for key in ("grad_scale", "found_inf")):
        raise Unsupported("a gradient scaler is in use")
    for settings, weights in groups_of(objects, optimizer):
        group = Group(objects, settings)
        if group.on("differentiable"):
            raise Unsupported(f"{name} is differentiable")
        for weight in weights:

            def state(key: str, weight: Tensor = weight) -> Tensor:
                own = heap.read(heap.read(fields, "state"), weight)
                if own is ABSENT or not isinstance(value := heap.read(own, key, fixed=True), Tensor):
                    raise Unsupported(f"{name} has no state yet for one of its parameters")
                return value

            if (grad := objects.tensors.gradient(weight)) is not None:
                with torch.no_grad():
                    _UPDATES[type(optimizer)](weight, -grad if group.on("maximize") else grad, state, group)
