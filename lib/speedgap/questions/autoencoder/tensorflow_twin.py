"""The autoencoder in TensorFlow."""

from functools import partial

import tensorflow as tf
import torch

from speedgap.frameworks import to_numpy
from speedgap.questions.autoencoder import LEARNING_RATE, Autoencoder, reconstruct
from speedgap.questions.tensorflow_training import Mode, training, training_in_slices, variables
from speedgap.questions.weights import Weights, twin_weights
from speedgap.timing.variant import Variant


def network(weights: Weights, images: tf.Tensor, stride: int) -> tf.Tensor:
    def convolve(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, stride, "SAME"), bias))

    def transposed(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
        return tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d_transpose(x, kernel, shape, stride, "SAME"), bias))

    return reconstruct(weights, images, convolve, transposed)


def loss(weights: Weights, images: tf.Tensor, stride: int) -> tf.Tensor:
    return 0.5 * tf.reduce_sum(tf.square(network(weights, images, stride) - images))


def step(
    model: Autoencoder, images: torch.Tensor, stride: int, mode: Mode, at_a_time: int | None = None
) -> Variant:
    channels_last = images.permute(0, 2, 3, 1)
    train, inputs = (
        (training_in_slices, channels_last.split(at_a_time)) if at_a_time else (training, [channels_last])
    )
    return train(partial(loss, stride=stride), twin_weights(model), LEARNING_RATE, inputs, mode)


def forward(model: Autoencoder, images: torch.Tensor, stride: int) -> tf.Tensor:
    """The reconstruction, in PyTorch's layout."""
    channels_last = tf.constant(to_numpy(images.permute(0, 2, 3, 1)))
    return tf.transpose(network(variables(twin_weights(model)), channels_last, stride), (0, 3, 1, 2))
