"""Turns a `Step` into variants: eager, accelerated, `torch.compile`, TensorFlow and JAX."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import optax
import torch
from torch import nn

from benchmarks.peers import compiled, in_tensorflow_modes, tensorflow_training, tf
from speedgap import Variant, accelerate
from speedgap.frameworks import to_numpy
from speedgap.questions import jax_training
from speedgap.questions.weights import training_state, twin_weights

LEARNING_RATE = 1e-3

TENSORFLOW = tf and SimpleNamespace(
    **{
        name: getattr(tf.nn, name)
        for name in ("relu", "tanh", "gelu", "softmax", "log_softmax", "softplus", "sigmoid")
    },
    **{name: getattr(tf, name) for name in ("exp", "minimum", "reshape", "einsum", "one_hot")},
    mean=tf.reduce_mean,
    sum=tf.reduce_sum,
    rsqrt=tf.math.rsqrt,
    clip=tf.clip_by_value,
    rows=tf.gather,
    cross_entropy=lambda logits, y: tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)),
)
JAX = SimpleNamespace(
    **{
        name: getattr(jax.nn, name)
        for name in ("relu", "tanh", "softmax", "log_softmax", "softplus", "one_hot", "sigmoid")
    },
    **{name: getattr(jnp, name) for name in ("exp", "minimum", "reshape", "einsum", "mean", "sum", "clip")},
    gelu=partial(jax.nn.gelu, approximate=False),
    rsqrt=jax.lax.rsqrt,
    rows=lambda table, index: table[index],
    cross_entropy=lambda logits, y: optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(),
)


def problem(step):
    torch.manual_seed(0)
    return step.model(), step.batch()


def in_torch(step, wrap=lambda f: f, wrap_loss=lambda f: f, device="cpu", **adam_options):
    model, batch = problem(step)
    model, batch = model.to(device), [x.to(device) for x in batch]
    optimizer, loss_of = (
        torch.optim.Adam(model.parameters(), LEARNING_RATE, **adam_options),
        wrap_loss(step.loss),
    )

    def train(*batch):
        optimizer.zero_grad()
        loss = loss_of(model, *batch)
        loss.backward()
        if step.clip:
            nn.utils.clip_grad_norm_(model.parameters(), step.clip)
        optimizer.step()
        return loss

    return Variant(partial(wrap(train), *batch), state=lambda: training_state(model, optimizer))


class Twin:
    """What both peers need: the weights in their layout, and PyTorch's noise for the check."""

    def __init__(self, step):
        model, batch = problem(step)
        self.step, self.batch, self.weights = step, [to_numpy(x) for x in batch], twin_weights(model)
        self.batch = [
            x.transpose(0, 2, 3, 1).copy() if x.ndim == 4 else x for x in self.batch
        ]  # channels last
        self.tables = [f"{name}.weight" for name, m in model.named_modules() if isinstance(m, nn.Embedding)]
        self.weights |= {name: self.weights[name].T.copy() for name in self.tables}
        self.draws = []
        step.formula(JAX, self.weights, lambda *draw: self.draws.append(draw) or 1.0, *self.batch)

    def torch_noise(self):
        return [
            to_numpy(nn.functional.dropout(torch.ones(shape), *p) if p else torch.randn(shape))
            for shape, *p in self.draws
        ]

    def loss(self, ops, weights, noise, batch):
        remaining = iter(noise)
        return self.step.formula(ops, weights, lambda *_: next(remaining), *batch)

    def variant(self, call, checked_call, state):
        def in_torch_layout():
            flipped = [name in self.tables for name in self.weights]
            return {
                k: [x.T if flip else x for x, flip in zip(v, flipped, strict=True)]
                for k, v in state().items()
            }

        return Variant(call, checked_call=checked_call if self.draws else None, state=in_torch_layout)

    def in_tensorflow(self, mode):
        weights, batch = tensorflow_training.variables(self.weights), [tf.constant(x) for x in self.batch]
        optimizer = tensorflow_training.Adam(weights, LEARNING_RATE)

        def draw(shape, p=None):
            return tf.nn.dropout(tf.ones(shape), p) if p else tf.random.normal(shape)

        def train(*arguments):
            inputs, noise = arguments[: len(batch)], arguments[len(batch) :]
            with tf.GradientTape() as tape:
                loss = self.loss(TENSORFLOW, weights, noise or [draw(*d) for d in self.draws], inputs)
            gradients = [tf.convert_to_tensor(g) for g in tape.gradient(loss, list(weights.values()))]
            if self.step.clip:
                gradients = tf.clip_by_global_norm(gradients, self.step.clip)[0]
            optimizer.apply(dict(zip(weights, gradients, strict=True)))
            return loss

        call = partial(tensorflow_training.in_mode(train, mode), *batch)
        state = partial(tensorflow_training.adam_state, weights, optimizer)
        return self.variant(call, lambda: call(*self.torch_noise()), state)

    def in_jax(self):
        def draw(key, shape, p=None):
            return jax.random.bernoulli(key, 1 - p, shape) / (1 - p) if p else jax.random.normal(key, shape)

        def train(state, batch, *noise):
            weights, slots, key = state
            if self.draws and not noise:
                key, *keys = jax.random.split(key, 1 + len(self.draws))
                noise = [draw(k, *d) for k, d in zip(keys, self.draws, strict=True)]
            loss, gradients = jax.value_and_grad(lambda w: self.loss(JAX, w, noise, batch))(weights)
            if self.step.clip:
                gradients = optax.clip_by_global_norm(self.step.clip).update(gradients, None)[0]
            return (*jax_training.adam_update(weights, gradients, slots, LEARNING_RATE), key), loss

        start = (
            self.weights,
            jax_training.adam_slots(self.weights),
            jax.random.PRNGKey(0) if self.draws else None,
        )
        loop = jax_training.Loop(train, start, [self.batch])
        return self.variant(
            loop,
            lambda: loop(*self.torch_noise()),
            lambda: jax_training.adam_state(self.weights, *loop.state[:2]),
        )


def variants(step):
    twin = Twin(step)
    return {
        "eager": in_torch(step),
        "speedgap": in_torch(step, accelerate),
        "torch.compile": in_torch(step, wrap_loss=compiled, fused=True),
        **in_tensorflow_modes(twin.in_tensorflow),
        "JAX": twin.in_jax(),
    }
