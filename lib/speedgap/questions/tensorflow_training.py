"""What the TensorFlow twins share."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from speedgap.checks.adam import keras_epsilon
from speedgap.frameworks import to_numpy
from speedgap.questions.weights import Weights, in_torch_layout
from speedgap.timing.variant import Variant

Mode = Literal["eager", "graph", "xla"]
MODES: dict[str, Mode] = {"TensorFlow eager": "eager", "tf.function": "graph", "tf.function + XLA": "xla"}


def in_mode(function: Callable[..., Any], mode: Mode) -> Callable[..., Any]:
    return function if mode == "eager" else tf.function(function, jit_compile=mode == "xla", autograph=False)


def variables(weights: Mapping[str, np.ndarray]) -> Weights:
    return {name: tf.Variable(value) for name, value in weights.items()}


class Adam:
    """TensorFlow's fused Adam kernel, with epsilon moved to where PyTorch has it."""

    def __init__(self, weights: Weights, learning_rate: float) -> None:
        self.weights, self.learning_rate = weights, learning_rate
        self.steps = tf.Variable(0.0)
        self.averages, self.squares = (
            {name: tf.Variable(tf.zeros_like(weight)) for name, weight in weights.items()} for _ in range(2)
        )

    def apply(self, gradients: Weights) -> None:
        step = self.steps.assign_add(1.0)
        settings = {"beta1": 0.9, "beta2": 0.999, "lr": self.learning_rate}
        settings |= {"beta1_power": 0.9**step, "beta2_power": 0.999**step}
        settings["epsilon"] = keras_epsilon(1e-8, 0.999, step)
        for name, weight in self.weights.items():
            slots = {"m": self.averages[name].handle, "v": self.squares[name].handle}
            tf.raw_ops.ResourceApplyAdam(var=weight.handle, grad=gradients[name], **slots, **settings)


def adam_state(weights: Weights, *optimizers: Adam) -> dict[str, list[np.ndarray]]:
    """The counterpart of `training_state`."""
    averages = {name: value for optimizer in optimizers for name, value in optimizer.averages.items()}
    trained = {name: None for name in weights if name in averages}
    return {"weights": in_torch_layout(weights, weights), "gradients": in_torch_layout(averages, trained)}


def training(
    loss: Callable[..., Any],
    initial: Mapping[str, np.ndarray],
    learning_rate: float,
    inputs: Sequence[Any],
    mode: Mode,
) -> Variant:
    """Adam steps on `loss(weights, *inputs)`, with the inputs already on the device."""
    weights = variables(initial)
    optimizer = Adam(weights, learning_rate)

    def step(*batch: Any) -> Any:
        with tf.GradientTape() as tape:
            value = loss(weights, *batch)
        optimizer.apply(tape.gradient(value, weights))
        return value

    call = partial(in_mode(step, mode), *(tf.constant(to_numpy(part)) for part in inputs))
    return Variant(call, state=lambda: adam_state(weights, optimizer), framework="TensorFlow")


def training_in_slices(
    loss: Callable[..., Any],
    initial: Mapping[str, np.ndarray],
    learning_rate: float,
    slices: Sequence[Any],
    mode: Mode,
) -> Variant:
    """`training`, for a loss that is a sum over `slices`, whose gradients are added up one by one."""
    weights, parts = variables(initial), [tf.constant(to_numpy(part)) for part in slices]
    optimizer = Adam(weights, learning_rate)
    zeros = tf.zeros(()), {name: tf.zeros_like(weight) for name, weight in weights.items()}

    def add(total: Any, sums: Weights, part: Any) -> tuple[Any, Weights]:
        with tf.GradientTape() as tape:
            value = loss(weights, part)
        return total + value, tf.nest.map_structure(tf.add, sums, tape.gradient(value, weights))

    add_slice, update = in_mode(add, mode), in_mode(optimizer.apply, mode)

    def step() -> Any:
        total, sums = zeros
        for part in parts:
            total, sums = add_slice(total, sums, part)
        update(sums)
        return total

    return Variant(step, state=lambda: adam_state(weights, optimizer), framework="TensorFlow")
