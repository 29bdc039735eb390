"""The LSTM cell in JAX."""

from typing import Any

import jax
import jax.numpy as jnp

from speedgap.frameworks import to_numpy
from speedgap.questions.jax_training import Loop
from speedgap.questions.lstm import Cell, Inputs
from speedgap.questions.weights import Weights, dense, in_torch_layout, twin_weights
from speedgap.timing.variant import Variant

State = tuple[jax.Array, jax.Array]


def update(gates: jax.Array, c: jax.Array) -> State:
    i, f, g, o = jnp.split(gates, 4, axis=1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def one_step(weights: Weights, x: jax.Array, h: jax.Array, c: jax.Array) -> State:
    return update(dense(weights, "gates", jnp.concatenate([x, h], axis=1)), c)


def sequence(weights: Weights, xs: jax.Array, h: jax.Array, c: jax.Array) -> State:
    """`lax.scan`, with the input's share of the gates computed for all steps at once."""
    from_input, from_state = jnp.split(weights["gates.weight"], [xs.shape[-1]])

    def advance(state: State, projected: jax.Array) -> tuple[State, None]:
        return update(projected + state[0] @ from_state, state[1]), None

    return jax.lax.scan(advance, (h, c), xs @ from_input + weights["gates.bias"])[0]


def forward_backward(cell: Cell, inputs: Inputs) -> Variant:
    """Gradients accumulate, as PyTorch's do."""
    weights = twin_weights(cell)
    x, h, c, *given = map(to_numpy, inputs)

    def step(totals: Any, primals: Any, given: State) -> Any:
        state, pull_back = jax.vjp(one_step if x.ndim == 2 else sequence, *primals)
        return jax.tree.map(jnp.add, totals, pull_back(given)), state

    primals = (weights, x, h, c)
    loop = Loop(step, jax.tree.map(jnp.zeros_like, primals), (primals, tuple(given)))
    return Variant(
        loop, state=lambda: [*in_torch_layout(loop.state[0], weights), *loop.state[1:]], framework="JAX"
    )
