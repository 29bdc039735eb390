"""The tiny network in JAX."""

import jax
import jax.numpy as jnp
import torch

from speedgap.frameworks import to_numpy
from speedgap.questions.tiny import TinyNet
from speedgap.questions.weights import Weights, dense, twin_weights
from speedgap.timing.variant import Variant


def network(weights: Weights, x: jax.Array) -> jax.Array:
    x = jax.nn.relu(dense(weights, "first", x))
    x = jax.nn.relu(dense(weights, "second", x))
    return jnp.exp(dense(weights, "head", x))


def forward(model: TinyNet, x: torch.Tensor) -> Variant:
    """Needs `jax_enable_x64` for float64. The weights are compiled in, which is JAX's cheapest call."""
    weights, resident = twin_weights(model), jnp.asarray(to_numpy(x))
    compiled = jax.jit(lambda x: network(weights, x))
    return Variant(lambda: compiled(resident), framework="JAX")
