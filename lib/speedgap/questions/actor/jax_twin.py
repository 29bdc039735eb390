"""The actor and the agent in JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from speedgap.frameworks import to_numpy
from speedgap.questions.actor import LEARNING_RATES, TARGET_ENTROPY, TAU, Agent, Batch, torch_noise
from speedgap.questions.actor.formulas import Formulas, part
from speedgap.questions.jax_training import Loop, adam_slots, adam_state, adam_update
from speedgap.questions.weights import Weights, twin_weights
from speedgap.timing.variant import Variant

FORMULAS = Formulas(
    *(jax.nn.relu, jax.nn.softplus, jnp.tanh, jnp.exp, jnp.clip, jnp.concatenate),
    *(jnp.sum, jnp.mean, jax.lax.stop_gradient),
)


def _descend(weights: Weights, slots: dict[str, Any], name: str, gradients: Weights) -> None:
    updated, slots[name] = adam_update(part(weights, name), gradients, slots[name], LEARNING_RATES[name])
    weights.update(updated)


def _sampling(step: Callable[..., Any], initial: Weights, batch: Batch, draws: int) -> Variant:
    """Timed with JAX's own generator, and checked with PyTorch's noise."""
    slots = {name: adam_slots(own) for name in LEARNING_RATES if (own := part(initial, name))}

    def with_noise(state: Any, inputs: Batch, noise: jax.Array | None = None) -> Any:
        weights, slots, key = state
        key, fresh = jax.random.split(key)
        if noise is None:
            noise = jax.random.normal(fresh, (draws, *batch.a.shape), jnp.float32)
        output = step(weights, slots, inputs, noise)
        return (weights, slots, key), output

    loop = Loop(with_noise, (initial, slots, jax.random.PRNGKey(0)), [Batch(*map(to_numpy, batch))])
    return Variant(
        loop,
        checked_call=lambda: loop(torch_noise(draws, batch)),
        state=lambda: adam_state(initial, loop.state[0], *loop.state[1].values()),
        framework="JAX",
    )


def actor_update(agent: Agent, batch: Batch) -> Variant:
    def step(weights: Weights, slots: dict[str, Any], batch: Batch, noise: jax.Array) -> jax.Array:
        loss, gradients = jax.value_and_grad(FORMULAS.actor_loss)(weights, batch.s, noise[0])
        _descend(weights, slots, "actor", gradients)
        return loss

    return _sampling(step, part(twin_weights(agent), "actor"), batch, 1)


def learn(agent: Agent, batch: Batch) -> Variant:
    def step(weights: Weights, slots: dict[str, Any], batch: Batch, noise: jax.Array) -> Any:
        for name in weights:
            if "_target" in name:
                weights[name] = TAU * weights[name] + (1 - TAU) * weights[name.replace("_target", "")]
        (critic_loss, value), critic_gradients = jax.value_and_grad(
            lambda critic: FORMULAS.critic_loss(weights | critic, batch, noise), has_aux=True
        )(part(weights, "critic"))
        (delta, log_p), pull_back = jax.vjp(
            lambda actor: FORMULAS.actor_terms(weights | actor, batch, value, noise), part(weights, "actor")
        )
        _descend(weights, slots, "log_lambda", {"log_lambda": -delta})
        _descend(weights, slots, "log_alpha", {"log_alpha": -(log_p + TARGET_ENTROPY)})
        weight, temperature = FORMULAS.multipliers(weights)
        _descend(weights, slots, "actor", pull_back((weight, temperature))[0])
        _descend(weights, slots, "critic", critic_gradients)
        return weight * delta + temperature * log_p, critic_loss

    return _sampling(step, twin_weights(agent), batch, 3)
