"""The five posts' own steps, as posted, beside their peers."""

from functools import partial

import torch
from torch.nn import functional as F

import speedgap
from benchmarks.peers import GRAPHED, compiled, in_tensorflow_modes, tensorflow_twin_of
from speedgap import Variant
from speedgap.questions import actor, autoencoder, ddqn
from speedgap.questions.autoencoder.images import generated_images
from speedgap.questions.cuda_graphs import as_cuda_graph
from speedgap.questions.weights import training_state


def unchanged(function):
    return function


def descent(loss_of, model, optimizer, wrap):
    def step():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        return loss

    return trained(step, model, [optimizer], wrap)


def trained(step, model, optimizers, wrap):
    call = wrap(step, model.parameters(), optimizers) if wrap is as_cuda_graph else wrap(step)
    return Variant(call, state=lambda: training_state(model, *optimizers))


def ddqn_step(wrap=unchanged, wrap_loss=unchanged, device="cpu", **adam_options):
    model, batch = ddqn.problem()
    states, actions, targets = (torch.from_numpy(part).to(device) for part in batch)
    if wrap_loss is unchanged and device == "cpu":  # on a GPU, every side keeps its inputs there
        states = batch.states
    optimizer = torch.optim.Adam(model.to(device).parameters(), ddqn.LEARNING_RATE, **adam_options)
    return descent(
        wrap_loss(lambda: F.mse_loss(model(states).gather(1, actions), targets)), model, optimizer, wrap
    )


def autoencoder_step(wrap=unchanged, wrap_loss=unchanged, device="cpu", **adam_options):
    model, images = autoencoder.network(2).to(device), generated_images().to(device)
    optimizer = torch.optim.Adam(model.parameters(), autoencoder.LEARNING_RATE, **adam_options)
    return descent(wrap_loss(lambda: 0.5 * (model(images) - images).square().sum()), model, optimizer, wrap)


def agent_and_batch(device="cpu", **adam_options):
    torch.manual_seed(0)
    return actor.Agent(**adam_options).to(device), actor.transitions(device=device)


def actor_update(wrap=unchanged, wrap_loss=unchanged, **options):
    agent, batch = agent_and_batch(**options)
    agent.actor.validate = wrap_loss is unchanged

    def loss_of():
        action, log_p = agent.actor(batch.s)
        return log_p.mean() + action.square().mean()

    return descent(wrap_loss(loss_of), agent.actor, agent.optimizers["actor"], wrap)


def learn_step(wrap=unchanged, wrap_loss=unchanged, **options):
    agent, batch = agent_and_batch(**options)
    for network in (agent.actor, agent.actor_target, agent.critic, agent.critic_target):
        network.validate, network.forward = wrap_loss is unchanged, wrap_loss(network.forward)
    return trained(partial(agent.learn, batch), agent, agent.optimizers.values(), wrap)


def beside_peers(build, in_tensorflow, in_jax, device):
    variants = {"eager": build(device=device), "speedgap": build(speedgap.accelerate, device=device)}
    if device == "cuda":
        variants[GRAPHED] = build(as_cuda_graph, compiled, device=device, fused=True, capturable=True)
    else:
        variants |= {
            "torch.compile": build(wrap_loss=compiled, fused=True),
            **in_tensorflow_modes(in_tensorflow),
        }
    return variants | {"JAX": in_jax}


def question_1(device="cpu"):
    from speedgap.questions.ddqn import jax_twin

    def in_tensorflow(mode):
        return tensorflow_twin_of("ddqn").step(*ddqn.problem(), mode)

    return beside_peers(ddqn_step, in_tensorflow, jax_twin.step(*ddqn.problem()), device)


def question_5(build, task, device="cpu"):
    from speedgap.questions.actor import jax_twin

    def in_tensorflow(mode):
        twin = tensorflow_twin_of("actor")
        return getattr(twin, task)(*agent_and_batch(), mode, twin.BY_HAND)

    return beside_peers(build, in_tensorflow, getattr(jax_twin, task)(*agent_and_batch(device)), device)
