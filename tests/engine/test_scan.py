from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from speedgap import check_equal, scan
from speedgap.engine.compiler import machine_code
from speedgap.engine.scan.plain import members_of, plain_loop
from speedgap.questions.lstm import Cell
from speedgap.questions.lstm.cells import GruCell, LayerNormCell, MultiplicativeCell, PeepholeCell

pytestmark = pytest.mark.usefixtures("device")


class Odd(nn.Module):
    """Tied and frozen weights, a weight that is also used whole, a changing number, and x used directly."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.tied, self.unused = (
            nn.Parameter(torch.randn(hidden, hidden) / hidden),
            nn.Parameter(torch.ones(1)),
        )
        self.frozen, self.leak = nn.Linear(2 * inputs, hidden).requires_grad_(False), 0.3

    def forward(self, x, state):
        h, previous = state
        drive = (
            self.frozen(torch.cat([x, x], -1))
            + x.mean(-1, keepdim=True)
            + (h @ self.tied).tanh_() @ self.tied.T
        )
        return self.leak * previous + (drive * self.tied[0]).tanh(), h


TWO_TENSORS = [Cell, nn.LSTMCell, PeepholeCell, LayerNormCell, MultiplicativeCell, Odd]
CELLS = [*TWO_TENSORS, GruCell, nn.GRUCell, nn.RNNCell]


def problem(kind, length=6, batch=(3,), inputs=5, hidden=4):
    torch.manual_seed(0)
    h, c = (torch.randn(*batch, hidden, dtype=torch.float64, requires_grad=True) for _ in "hc")
    xs = torch.randn(length, *batch, inputs, dtype=torch.float64, requires_grad=True)
    return kind(inputs, hidden).double(), xs, (h, c) if kind in TWO_TENSORS else h


def outcome(loop, cell, xs, state, extra=()):
    outputs, last = loop(cell, xs, state)
    loss = outputs.sin().sum() + sum(member.square().sum() for member in members_of(last))
    weights = cell.parameters() if isinstance(cell, nn.Module) else extra
    inputs = [x for x in (xs, *members_of(state), *weights) if x is not None and x.requires_grad]
    return outputs, last, torch.autograd.grad(loss, inputs, allow_unused=True)


def assert_same(cell, xs, state, *, compiled=True, extra=()):
    assert check_equal(
        outcome(scan, cell, xs, state, extra), outcome(plain_loop, cell, xs, state, extra), steps=len(xs)
    )
    assert scan.explain(cell).accelerated == compiled, scan.explain(cell)


@pytest.mark.parametrize("kind", CELLS)
def test_gradcheck(kind):
    cell, xs, state = problem(kind, length=3, batch=(2,), inputs=2, hidden=3)
    weights = [weight for weight in cell.parameters() if weight.requires_grad]

    def run(*_):
        outputs, last = scan(cell, xs, state)
        return outputs, *members_of(last)

    assert torch.autograd.gradcheck(run, (xs, *members_of(state), *weights), check_batched_grad=True)
    assert scan.explain(cell).accelerated, scan.explain(cell)


@pytest.mark.slow
@settings(max_examples=14)
@given(
    st.sampled_from(CELLS),
    st.sampled_from([1, 3, 20]),
    st.sampled_from([2, 37]),
    st.sampled_from([5, 33]),
    st.lists(st.integers(1, 70), min_size=2, max_size=3),
)
def test_any_sizes_and_lengths(kind, batch, inputs, hidden, lengths):
    cell, _, state = problem(kind, 1, (batch,), inputs, hidden)
    for length in lengths:
        assert_same(cell, torch.randn(batch, length, inputs).double().requires_grad_().transpose(0, 1), state)


def test_weights_large_enough_to_be_packed():
    cell, xs, state = problem(Cell, 14, (19,), 170, 150)
    assert_same(cell, xs, state)
    assert_same(cell.float(), xs.float(), tuple(member.float() for member in state))


def test_a_new_length_or_new_weights_compile_nothing(monkeypatch):
    cell, xs, state = problem(Odd)
    assert_same(cell, xs, state)
    monkeypatch.setattr(machine_code, "load", None)
    cell.leak = 0.9
    with torch.no_grad():
        cell.tied.mul_(0.5)
    assert_same(cell, xs.repeat(50, 1, 1), state)


def test_no_product_with_x_and_no_weight_gradient_is_left_in_the_loop():
    from speedgap.engine.scan.cell import capture_step
    from speedgap.engine.trace import Operation

    cell, xs, state = problem(Cell)
    for backward, shape in ((False, (3, 16)), (True, (3, 4))):
        events = capture_step(cell, xs[0], state, backward=backward).trace.events
        products = [e for e in events if isinstance(e, Operation) and "mm" in e.target.__name__]
        assert [product.outputs.geometry.shape for product in products] == [shape]


def test_closures_made_for_each_call_share_one_plan():
    cell, xs, h = problem(GruCell)
    for scale in (0.5, 0.7, 0.9):
        context = cell.gates.bias[:4].detach().clone().requires_grad_()

        def step(x, h, /):
            return cell(x, h) * scale + context  # noqa: B023

        assert_same(step, xs, h, extra=[context, *cell.parameters()])
    assert len(scan.explain(step).attempts) == 1


def test_changes_to_the_cell_are_seen():
    cell, xs, state = problem(PeepholeCell)
    changes = [
        lambda: None,
        lambda: cell.gates.requires_grad_(False),
        lambda: setattr(cell, "gates", nn.Linear(9, 16).double()),
    ]
    for change in changes:
        change()
        assert_same(cell, xs, state)
    cell.gates.register_forward_hook(lambda _, __, y: -y)
    assert_same(cell, xs, state, compiled=False)


def test_several_graphs_at_once_and_twice_through_one():
    cell, xs, state = problem(Cell, inputs=4)

    def gradients(loop):
        first, _ = loop(cell, xs, state)
        second, _ = checkpoint(loop, cell, first.flip(0), state, use_reentrant=False)
        loss = (first * second).sum()
        return [torch.autograd.grad(loss, [xs, cell.gates.weight], retain_graph=True) for _ in range(2)]

    assert check_equal(gradients(scan), gradients(plain_loop))


def test_gradients_of_gradients():
    cell, xs, h = problem(GruCell, length=3, batch=(1,), inputs=2, hidden=2)
    assert torch.autograd.gradgradcheck(lambda xs, h, _: scan(cell, xs, h)[0], (xs, h, cell.gates.weight))


def test_no_batch_no_state_no_steps_and_no_gradients():
    cell, xs, state = problem(nn.LSTMCell, batch=())
    assert_same(cell, xs, state)
    assert_same(cell, xs, None)
    outputs, last = scan(cell, xs[:0], state)
    assert outputs.shape == (0, 4) and last is state
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert check_equal(scan(cell, xs, state), plain_loop(cell, xs, state))
            assert scan.explain(cell).accelerated


def test_a_nan_stays_where_the_plain_loop_has_it():
    cell, xs, state = problem(Cell)
    assert_same(cell, xs, state)
    spoiled = xs.detach().repeat(3, 1, 1)
    spoiled[9, 1, 0] = torch.nan
    assert_same(cell, spoiled.requires_grad_(), state)
    assert_same(cell, xs, state)


def test_a_cell_that_cannot_be_compiled_runs_plainly_and_says_why():
    calls, (_, xs, h) = [], problem(GruCell, inputs=4)

    def counting(x, h):
        calls.append(1)
        return (x + h).tanh()

    scan(counting, xs, h)
    assert len(calls) == 6 and "side effects" in repr(scan.explain(counting))

    def noisy(x, h):
        return nn.functional.dropout(x + h)

    results = []
    for loop in (scan, plain_loop):
        torch.manual_seed(1)
        results.append(loop(noisy, xs, h))
    assert check_equal(*results) and "random numbers" in repr(scan.explain(noisy))


def test_a_branch_on_a_tensor_is_followed():
    def cell(x, h):
        return h + x if (x < 50).all() else h - x

    _, xs, h = problem(GruCell, inputs=4)
    assert_same(cell, xs, h)
    assert_same(cell, torch.cat([xs, xs + 100]), h, compiled=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c, xs, s: (c, xs[..., :2], s), r"x of shape \[3, 2\].*state \(\[3, 4\], \[3, 4\]\)"),
        (lambda c, xs, s: (c, xs.transpose(0, 1), s), r"x of shape \[6, 5\].*time first"),
        (lambda c, xs, s: (lambda x, s: c(x, s)[0], xs, s), r"returned \[3, 4\]"),
        (lambda c, xs, s: (c, list(xs), s), "torch.stack"),
        (lambda c, xs, s: (c, xs, (s[0], 0.0)), r"\(\[3, 4\], float\)"),
    ],
)
def test_wrong_shapes_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scan(*change(*problem(Cell)))


def test_compiling_inside_a_checkpoint():
    cell, xs, h = problem(GruCell, hidden=6)
    assert check_equal(
        outcome(partial(checkpoint, scan, use_reentrant=False), cell, xs, h), outcome(plain_loop, cell, xs, h)
    )
    assert scan.explain(cell).accelerated


def test_a_state_that_changes_dtype_runs_plainly():
    _, xs, h = problem(GruCell, inputs=4)
    assert_same(lambda x, h: (x + h).tanh(), xs, h.float(), compiled=False)
