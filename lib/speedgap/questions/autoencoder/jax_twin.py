"""The autoencoder in JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import torch

from speedgap.questions.autoencoder import LEARNING_RATE, Autoencoder, reconstruct
from speedgap.questions.jax_training import training
from speedgap.questions.weights import Weights, twin_weights
from speedgap.timing.variant import Variant


def loss(weights: Weights, images: jax.Array, stride: int) -> jax.Array:
    def linear_part(x: jax.Array, kernel: jax.Array) -> jax.Array:
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=layout)

    def convolve(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
        return jax.nn.relu(linear_part(x, kernel) + bias)

    def transposed(x: jax.Array, kernel: jax.Array, bias: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        target = jax.ShapeDtypeStruct(shape, x.dtype)
        return jax.nn.relu(jax.linear_transpose(partial(linear_part, kernel=kernel), target)(x)[0] + bias)

    return 0.5 * jnp.sum(jnp.square(reconstruct(weights, images, convolve, transposed) - images))


def step(model: Autoencoder, images: torch.Tensor, stride: int) -> Variant:
    channels_last = images.permute(0, 2, 3, 1)
    return training(partial(loss, stride=stride), twin_weights(model), LEARNING_RATE, [channels_last])
