"""The five posts' own steps, as posted, beside their peers."""

from functools import partial

import torch
from torch.nn import functional as F

import speedgap
from speedgap import Variant
from speedgap.questions import actor, autoencoder, ddqn
from speedgap.questions.autoencoder.images import generated_images
from speedgap.questions.weights import training_state


def unchanged(function):
    return function


def compiled(function):
    return torch.compile(function, dynamic=False, options={"fallback_random": True})


def descent(loss_of, model, optimizer, wrap):
    def step():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        return loss

    return Variant(wrap(step), state=lambda: training_state(model, optimizer))


def ddqn_step(wrap=unchanged, wrap_loss=unchanged, **adam_options):
    model, batch = ddqn.problem()
    actions, targets = torch.from_numpy(batch.actions), torch.from_numpy(batch.targets)
    states = batch.states if wrap_loss is unchanged else torch.from_numpy(batch.states)
    optimizer = torch.optim.Adam(model.parameters(), ddqn.LEARNING_RATE, **adam_options)
    return descent(
        wrap_loss(lambda: F.mse_loss(model(states).gather(1, actions), targets)), model, optimizer, wrap
    )


def autoencoder_step(wrap=unchanged):
    model, images = autoencoder.network(2), generated_images()
    optimizer = torch.optim.Adam(model.parameters(), autoencoder.LEARNING_RATE)
    return descent(lambda: 0.5 * (model(images) - images).square().sum(), model, optimizer, wrap)


def agent_and_batch(**adam_options):
    torch.manual_seed(0)
    return actor.Agent(**adam_options), actor.transitions()


def actor_update(wrap=unchanged, wrap_loss=unchanged, **adam_options):
    agent, batch = agent_and_batch(**adam_options)
    agent.actor.validate = wrap_loss is unchanged

    def loss_of():
        action, log_p = agent.actor(batch.s)
        return log_p.mean() + action.square().mean()

    return descent(wrap_loss(loss_of), agent.actor, agent.optimizers["actor"], wrap)


def learn_step(wrap=unchanged, wrap_loss=unchanged, **adam_options):
    agent, batch = agent_and_batch(**adam_options)
    for network in (agent.actor, agent.actor_target, agent.critic, agent.critic_target):
        network.validate, network.forward = wrap_loss is unchanged, wrap_loss(network.forward)
    return Variant(
        partial(wrap(agent.learn), batch), state=lambda: training_state(agent, *agent.optimizers.values())
    )


def beside_peers(build, in_tensorflow, in_jax):
    return {
        "eager": build(),
        "speedgap": build(speedgap.accelerate),
        "torch.compile": build(wrap_loss=compiled, fused=True),
        "tf.function": in_tensorflow("graph"),
        "TensorFlow XLA": in_tensorflow("xla"),
        "JAX": in_jax,
    }


def question_1():
    from speedgap.questions.ddqn import jax_twin, tensorflow_twin

    return beside_peers(
        ddqn_step, partial(tensorflow_twin.step, *ddqn.problem()), jax_twin.step(*ddqn.problem())
    )


def question_5(build, task):
    from speedgap.questions.actor import jax_twin, tensorflow_twin

    in_tensorflow = partial(
        getattr(tensorflow_twin, task), *agent_and_batch(), formulas=tensorflow_twin.BY_HAND
    )
    return beside_peers(build, in_tensorflow, getattr(jax_twin, task)(*agent_and_batch()))
