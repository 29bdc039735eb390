"""The DDQN in TensorFlow."""

from functools import partial

import tensorflow as tf

from speedgap.questions.ddqn import LEARNING_RATE, Batch, QNetwork, q_values
from speedgap.questions.tensorflow_training import Mode, in_mode, training, variables
from speedgap.questions.weights import Weights, twin_weights
from speedgap.timing.variant import Variant


def loss(weights: Weights, states: tf.Tensor, actions: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    taken = tf.gather(q_values(weights, states, tf.nn.leaky_relu), actions, batch_dims=1)
    return tf.reduce_mean(tf.square(taken - targets))


def step(model: QNetwork, batch: Batch, mode: Mode) -> Variant:
    return training(loss, twin_weights(model), LEARNING_RATE, batch, mode)


def forward(model: QNetwork, batch: Batch, mode: Mode) -> Variant:
    weights = variables(twin_weights(model))
    network = in_mode(lambda states: q_values(weights, states, tf.nn.leaky_relu), mode)
    return Variant(partial(network, tf.constant(batch.states)), framework="TensorFlow")
