"""The actor and the agent in TensorFlow, with the post's bijector or by hand."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp

from speedgap.frameworks import to_numpy
from speedgap.questions.actor import LEARNING_RATES, TARGET_ENTROPY, TAU, Agent, Batch, torch_noise
from speedgap.questions.actor.formulas import Formulas, part
from speedgap.questions.tensorflow_training import Adam, Mode, adam_state, in_mode, variables
from speedgap.questions.weights import twin_weights
from speedgap.timing.variant import Variant

BY_HAND = Formulas(
    *(tf.nn.relu, tf.nn.softplus, tf.tanh, tf.exp, tf.clip_by_value, tf.concat),
    *(tf.reduce_sum, tf.reduce_mean, tf.stop_gradient),
)


class SquashBijector(tfp.bijectors.Bijector):
    def __init__(self) -> None:
        super().__init__(forward_min_event_ndims=0, name="squash")

    def _forward(self, u: tf.Tensor) -> tf.Tensor:
        return tf.tanh(u)

    def _inverse(self, action: tf.Tensor) -> tf.Tensor:
        return tf.atanh(action)

    def _forward_log_det_jacobian(self, u: tf.Tensor) -> tf.Tensor:
        return BY_HAND.log_jacobian(u)


class WithBijector(Formulas):
    def squash(self, mean: tf.Tensor, log_std: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        shift, scale = tfp.bijectors.Shift(mean), tfp.bijectors.Scale(tf.exp(log_std))
        chain = tfp.bijectors.Chain([SquashBijector(), shift, scale])
        base = tfp.distributions.Sample(tfp.distributions.Normal(0.0, 1.0), mean.shape[-1])
        action = chain.forward(noise)
        return action, tfp.distributions.TransformedDistribution(base, chain).log_prob(action)


BIJECTOR = WithBijector(**vars(BY_HAND))


def _sampling(step: Callable[..., Any], batch: Batch, draws: int, mode: Mode, state: Any) -> Variant:
    """Timed with TensorFlow's own generator, and checked with PyTorch's noise."""
    inputs, shape = Batch(*(tf.constant(to_numpy(x)) for x in batch)), (draws, *batch.a.shape)
    drawing, given = in_mode(lambda x: step(x, tf.random.normal(shape)), mode), in_mode(step, mode)
    return Variant(
        lambda: drawing(inputs),
        checked_call=lambda: given(inputs, tf.constant(torch_noise(draws, batch))),
        state=state,
        framework="TensorFlow",
    )


def forward(agent: Agent, batch: Batch, mode: Mode, formulas: Formulas = BIJECTOR) -> Variant:
    weights = variables(part(twin_weights(agent), "actor"))
    return _sampling(lambda x, noise: formulas.act(weights, "actor", x.s, noise[0]), batch, 1, mode, None)


def actor_update(agent: Agent, batch: Batch, mode: Mode, formulas: Formulas = BIJECTOR) -> Variant:
    weights = variables(part(twin_weights(agent), "actor"))
    optimizer = Adam(weights, LEARNING_RATES["actor"])

    def step(batch: Batch, noise: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = formulas.actor_loss(weights, batch.s, noise[0])
        optimizer.apply(tape.gradient(loss, weights))
        return loss

    return _sampling(step, batch, 1, mode, lambda: adam_state(weights, optimizer))


def learn(agent: Agent, batch: Batch, mode: Mode, formulas: Formulas = BIJECTOR) -> Variant:
    weights = variables(twin_weights(agent))
    adam = {name: Adam(part(weights, name), rate) for name, rate in LEARNING_RATES.items()}

    def step(batch: Batch, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        for name, target in weights.items():
            if "_target" in name:
                target.assign(TAU * target + (1 - TAU) * weights[name.replace("_target", "")])
        with tf.GradientTape() as critic_tape:
            critic_loss, value = formulas.critic_loss(weights, batch, noise)
        with tf.GradientTape(watch_accessed_variables=False) as actor_tape:
            actor_tape.watch(adam["actor"].weights)
            delta, log_p = formulas.actor_terms(weights, batch, value, noise)
        adam["log_lambda"].apply({"log_lambda": -delta})
        adam["log_alpha"].apply({"log_alpha": -(log_p + TARGET_ENTROPY)})
        weight, temperature = formulas.multipliers(weights)
        adam["actor"].apply(actor_tape.gradient([delta, log_p], adam["actor"].weights, [weight, temperature]))
        adam["critic"].apply(critic_tape.gradient(critic_loss, adam["critic"].weights))
        return weight * delta + temperature * log_p, critic_loss

    return _sampling(step, batch, 3, mode, lambda: adam_state(weights, *adam.values()))
