"""What the JAX twins share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from speedgap.frameworks import to_numpy
from speedgap.questions.weights import Weights, in_torch_layout
from speedgap.timing.variant import Variant


class Loop:
    """Calls a jitted `step(state, *inputs) -> (state, output)`, letting it reuse the state's buffers."""

    def __init__(self, step: Callable[..., Any], state: Any, inputs: Sequence[Any]) -> None:
        # A flat list is the cheapest structure to pass in and out on every call.
        leaves, self.structure = jax.tree.flatten(state)
        self.leaves = [jax.numpy.array(leaf) for leaf in leaves]
        self.inputs = jax.device_put(tuple(inputs))

        def flat_step(leaves: list[Any], *arguments: Any) -> tuple[list[Any], Any]:
            state, output = step(self.structure.unflatten(leaves), *arguments)
            return jax.tree.leaves(state), output

        self.step = jax.jit(flat_step, donate_argnums=0)

    def __call__(self, *extra: Any) -> Any:
        self.leaves, output = self.step(self.leaves, *self.inputs, *extra)
        return output

    @property
    def state(self) -> Any:
        return self.structure.unflatten(self.leaves)


def adam_update(
    weights: Weights, gradients: Weights, slots: Any, learning_rate: float
) -> tuple[Weights, Any]:
    updates, slots = optax.adam(learning_rate).update(gradients, slots)
    return optax.apply_updates(weights, updates), slots


def adam_slots(weights: Mapping[str, Any]) -> Any:
    return optax.adam(1.0).init(weights)


def adam_state(order: Mapping[str, Any], weights: Weights, *slots: Any) -> dict[str, list[np.ndarray]]:
    """The counterpart of `training_state`. JAX sorts dictionaries, so `order` restores PyTorch's."""
    averages = {name: value for slot in slots for name, value in slot[0].mu.items()}
    trained = {name: None for name in order if name in averages}
    return {"weights": in_torch_layout(weights, order), "gradients": in_torch_layout(averages, trained)}


def training(
    loss: Callable[..., Any], initial: Mapping[str, np.ndarray], learning_rate: float, inputs: Sequence[Any]
) -> Variant:
    """Adam steps on `loss(weights, *inputs)`, with the inputs already on the device."""

    def step(state: Any, *batch: Any) -> Any:
        weights, slots = state
        value, gradients = jax.value_and_grad(loss)(weights, *batch)
        return adam_update(weights, gradients, slots, learning_rate), value

    loop = Loop(step, (dict(initial), adam_slots(initial)), list(map(to_numpy, inputs)))
    return Variant(loop, state=lambda: adam_state(initial, *loop.state), framework="JAX")
