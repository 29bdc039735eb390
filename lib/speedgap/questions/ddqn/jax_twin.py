"""The DDQN in JAX."""

import jax
import jax.numpy as jnp

from speedgap.questions.ddqn import LEARNING_RATE, Batch, QNetwork, q_values
from speedgap.questions.jax_training import training
from speedgap.questions.weights import Weights, twin_weights
from speedgap.timing.variant import Variant


def loss(weights: Weights, states: jax.Array, actions: jax.Array, targets: jax.Array) -> jax.Array:
    taken = jnp.take_along_axis(q_values(weights, states, jax.nn.leaky_relu), actions, axis=1)
    return jnp.mean(jnp.square(taken - targets))


def step(model: QNetwork, batch: Batch) -> Variant:
    return training(loss, twin_weights(model), LEARNING_RATE, batch)
