"""Recurrent cells, forward and backward, beside JAX's `scan` and `nn.LSTM`."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import torch

from benchmarks.peers import GRAPHED, compiled
from benchmarks.small_steps import layer_norm
from benchmarks.trainers import JAX
from speedgap import Variant, accelerate, scan
from speedgap.engine.scan.plain import members_of, plain_loop
from speedgap.frameworks import to_numpy
from speedgap.questions import lstm
from speedgap.questions.cuda_graphs import as_cuda_graph
from speedgap.questions.jax_training import Loop
from speedgap.questions.lstm import cells, jax_twin
from speedgap.questions.weights import in_torch_layout, twin_weights

LENGTH = 100
sigmoid = jax.nn.sigmoid


def iteration(cell, inputs, forward, wrap=lambda step: step):
    def step():
        state = forward(inputs.x, (inputs.h, inputs.c))
        torch.autograd.backward(state, (inputs.grad_h, inputs.grad_c))
        return state

    return Variant(wrap(step), state=lambda: lstm.gradients(cell, inputs))


def single_cell(device="cpu"):
    def in_torch(wrap):
        cell, inputs = lstm.problem(device=device)
        return iteration(cell, inputs, cell, wrap)

    variants = {"eager": in_torch(lambda step: step), "speedgap": in_torch(accelerate)}
    if device == "cuda":
        cell, inputs = lstm.problem(device=device)
        graphed = partial(as_cuda_graph, weights=[*cell.parameters(), *inputs[:3]])
        variants[GRAPHED] = iteration(cell, inputs, compiled(cell), graphed)
    return variants | {"JAX": jax_twin.forward_backward(*lstm.problem())}


def looped(loop, length=LENGTH, device="cpu"):
    cell, inputs = lstm.problem(length=length, device=device)
    return iteration(cell, inputs, lambda xs, state: loop(cell, xs, state)[1])


def posted_sequence(device="cpu"):
    cell, inputs = lstm.problem(length=LENGTH, device=device)
    layer = lstm.as_builtin(cell)
    builtin = iteration(cell, inputs, lambda xs, s: [x[0] for x in layer(xs, (s[0][None], s[1][None]))[1]])
    return {
        "eager": looped(plain_loop, device=device),
        "speedgap": looped(scan, device=device),
        "nn.LSTM": replace(builtin, state=lambda: lstm.builtin_gradients(layer, inputs)),
        "JAX": jax_twin.forward_backward(*lstm.problem(length=LENGTH)),
    }


# Each twin returns what it can compute from the inputs alone, and its step.
def _halves(w, layer, xs):
    from_x, from_h = jnp.split(w[f"{layer}.weight"], [xs.shape[-1]])
    return xs @ from_x + w[f"{layer}.bias"], from_h


def gru(w, xs):
    (gates, to_gates), (candidates, to_candidate) = _halves(w, "gates", xs), _halves(w, "candidate", xs)

    def step(state, ready):
        (h,) = state
        reset, update = jnp.split(sigmoid(ready[0] + h @ to_gates), 2, -1)
        return ((1 - update) * h + update * jnp.tanh(ready[1] + (reset * h) @ to_candidate),)

    return (gates, candidates), step


def peephole(w, xs):
    gates, to_gates = _halves(w, "gates", xs)

    def step(state, ready):
        h, c = state
        i, f, g, o = jnp.split(ready + h @ to_gates, 4, -1)
        c = sigmoid(f + w["peep_f"] * c) * c + sigmoid(i + w["peep_i"] * c) * jnp.tanh(g)
        return sigmoid(o + w["peep_o"] * c) * jnp.tanh(c), c

    return gates, step


def layer_normalised(w, xs):
    def step(state, ready):
        h, c = state
        i, f, g, o = jnp.split(ready + layer_norm(JAX, w, "norm_h", h @ w["from_h.weight"]), 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        return sigmoid(o) * jnp.tanh(layer_norm(JAX, w, "norm_c", c)), c

    return layer_norm(JAX, w, "norm_x", xs @ w["from_x.weight"]), step


def multiplicative(w, xs):
    gates, to_gates = _halves(w, "gates", xs)

    def step(state, ready):
        return jax_twin.update(ready[0] + (ready[1] * (state[0] @ w["from_h.weight"])) @ to_gates, state[1])

    return (gates, xs @ w["from_x.weight"]), step


CELLS = {
    "GRU, hidden 64, batch 1": (cells.GruCell, gru, 64, 1),
    "peephole, hidden 128, batch 64": (cells.PeepholeCell, peephole, 128, 64),
    "layer-normalised, hidden 256, batch 16": (cells.LayerNormCell, layer_normalised, 256, 16),
    "multiplicative, hidden 512, batch 8": (cells.MultiplicativeCell, multiplicative, 512, 8),
}


def other_cell(kind, twin, hidden, batch, device="cpu"):
    def problem():
        torch.manual_seed(0)
        xs, seeds = torch.randn(2, LENGTH, batch, hidden).to(device)
        cell, state = kind(hidden, hidden).to(device), torch.zeros(batch, hidden, device=device)
        return cell, xs.requires_grad_(), state if twin is gru else (state, state), seeds

    def in_torch(loop):
        cell, xs, state, seeds = problem()

        def step():
            outputs, _ = loop(cell, xs, state)
            return outputs, torch.autograd.grad(outputs, [xs, *cell.parameters()], seeds)

        return step

    cell, xs, state, seeds = problem()
    weights, start = twin_weights(cell), tuple(map(to_numpy, members_of(state)))

    def unrolled(w, xs):
        ready, step = twin(w, xs)
        return jax.lax.scan(lambda state, x: (state := step(state, x), state[0]), start, ready)[1]

    def forward_backward(_, w, xs, seeds):
        outputs, pull_back = jax.vjp(unrolled, w, xs)
        return (), (outputs, pull_back(seeds))

    loop = Loop(forward_backward, (), [weights, to_numpy(xs), to_numpy(seeds)])

    def in_pytorchs_layout():
        outputs, (to_weights, to_xs) = loop()
        return outputs, [to_xs, *in_torch_layout(to_weights, weights)]

    return {
        "eager": in_torch(plain_loop),
        "speedgap": in_torch(scan),
        "JAX": Variant(loop, checked_call=in_pytorchs_layout),
    }
