from collections import namedtuple
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from twins import everything_in, run_twins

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


@pytest.fixture(autouse=True)
def forget_earlier_cells():
    scan.__init__()


def problem(kind, length=6, batch=(3,), inputs=5, hidden=4):
    scan.__init__()  # so that the first call compiles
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


@pytest.mark.slow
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


def test_rows_wider_than_the_last_dimension_of_x():
    project = nn.Linear(3 * 20 * 20, 4).double()
    xs, h = torch.randn(7, 2, 3, 20, 20).double().requires_grad_(), torch.zeros(2, 4).double()
    assert_same(lambda x, h: (project(x.flatten(1)) + h).tanh(), xs, h, extra=list(project.parameters()))


def test_a_context_that_was_zero_when_the_cell_was_checked():
    gru, xs, h = problem(nn.GRUCell, inputs=8)
    context = torch.zeros(3, 3, dtype=torch.float64, requires_grad=True)

    def cell(x, h):
        return gru(torch.cat([x, context], 1), h)

    for _ in range(2):
        assert_same(cell, xs[..., :5], h, extra=[context, *gru.parameters()])
        context.data.normal_()


def test_partials_and_defaults_made_for_each_call_share_one_plan():
    gru, xs, h = problem(GruCell)

    def step(scale, x, h, shift=None, *, context):
        return gru(x, h) * scale + context + shift

    for scale in (0.5, 0.7, 0.9):
        context, step.__defaults__ = torch.randn(4).double().requires_grad_(), (torch.randn(4).double(),)
        assert_same(partial(step, scale, context=context), xs, h, extra=[context])
    assert len(scan.explain(step).attempts) == 1


def second_order(loss, inputs):
    first = torch.autograd.grad(loss, inputs, create_graph=True)
    return first, torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)


def test_gradients_of_gradients_when_the_inputs_depend_on_the_weights():
    cell, xs, _ = problem(nn.GRUCell, inputs=4)

    def gradients(loop):
        outputs, h = loop(cell, xs, None)
        return second_order(loop(cell, outputs, h)[0].sin().sum(), [xs, *cell.parameters()])

    assert check_equal(gradients(scan), gradients(plain_loop), steps=12)
    assert scan.explain(cell).eager_calls == 0


def test_gradients_of_gradients_after_the_cell_has_changed():
    def gradients(loop):
        cell, xs, state = problem(Odd)
        tied, cell.leak = cell.tied, 0.4
        outputs, _ = loop(cell, xs, state)
        assert loop is plain_loop or scan.explain(cell).accelerated
        cell.tied, cell.leak = nn.Parameter(torch.zeros_like(tied)), 0.9
        return second_order(outputs.sin().sum(), [xs, tied])

    assert check_equal(gradients(scan), gradients(plain_loop), steps=6)


@pytest.mark.parametrize("padded", [False, True])
def test_state_that_the_loss_ignores_is_not_differentiated(padded):
    gru, xs, h = problem(nn.GRUCell)
    monitor, xs = nn.Linear(4, 1).double(), xs.detach()
    total = torch.zeros(3, dtype=torch.float64, requires_grad=True)

    def cell(x, state):
        h = gru(x, state[0])
        return h, state[1] + (monitor(h) * x).square().sum(1).sqrt(), state[2] + 1

    def gradients(loop):
        outputs, last = loop(cell, xs, (h, total, torch.zeros(3)))
        assert not last[2].requires_grad
        return torch.autograd.grad(outputs.sum(), [gru.weight_hh, monitor.weight, total], allow_unused=True)

    gradients(scan)
    if padded:  # the square root's slope is infinite there
        xs[-1] = 0
    got = gradients(scan)
    assert check_equal(got, gradients(plain_loop), steps=6) and got[1:] == (None, None)
    assert got[0].isfinite().all() and scan.explain(cell).eager_calls == 0


@pytest.mark.parametrize("create_graph", [False, True])
def test_inputs_may_be_overwritten_before_the_backward_pass(create_graph):
    def gradients(loop):
        gru, xs, h = problem(Cell)
        inputs = steps, *state, context = [x.clone() for x in (xs, *h, h[0])]

        def cell(x, state):
            return gru(x, (state[0] + context, state[1] + 0))

        loss = loop(cell, steps, tuple(state))[0].sin().sum()
        assert loop is plain_loop or scan.explain(cell).accelerated
        for tensor in inputs:
            tensor.zero_()
        wanted = [xs, *h, gru.gates.weight]
        return second_order(loss, wanted) if create_graph else torch.autograd.grad(loss, wanted)

    assert check_equal(gradients(scan), gradients(plain_loop), steps=6)


@pytest.mark.only_on("cpu")  # a GPU has no compiled gradient of an embedding
def test_whole_numbers_as_inputs_and_state():
    gru, _, h = problem(GruCell)
    table, tokens = nn.Embedding(7, 5).double(), torch.randint(7, (6, 3))

    def cell(token, state):
        h, count = state
        return torch.where(token[:, None] > 0, gru(table(token), h), h), count + (token > 0)

    assert_same(cell, tokens, (h, tokens[0]), extra=[table.weight, *gru.parameters()])
    assert check_equal(*(loop(lambda x, n: n + x, tokens, tokens[0]) for loop in (scan, plain_loop)))


def test_the_last_state_is_nested_as_the_cell_returns_it():
    cell, xs, state = problem(Cell)
    assert type(scan(cell, xs, list(state))[1]) is tuple and scan.explain(cell).accelerated


def test_saved_tensors_that_come_back_in_another_layout():
    cell, xs, state = problem(Cell)
    cell.gates.weight = nn.Parameter(cell.gates.weight.detach().T.contiguous().T)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        assert_same(cell, xs, state)


def test_scan_inside_an_accelerated_step():
    def program(wrap):
        cell, xs, _ = problem(nn.LSTMCell, length=3)
        optimizer = torch.optim.SGD(cell.parameters(), 0.1)

        @wrap
        def step(xs):
            optimizer.zero_grad()
            outputs, (_, c) = scan(cell, xs, None)
            (outputs.square().sum() + c.sum()).backward()
            optimizer.step()
            return outputs.detach()

        return [step(torch.randn_like(xs)) for _ in range(6)], everything_in(cell)

    run_twins(program)


def test_gradients_of_gradients_through_swapped_weights():
    """The inner step of meta-learning. The module has its own weights back before any backward pass."""

    class Network(nn.Module):
        def __init__(self, loop):
            super().__init__()
            self.loop, (self.cell, self.xs, self.h) = loop, problem(nn.GRUCell)

        def forward(self):
            return self.loop(self.cell, self.xs, self.h)[0].sin().sum()

    def gradients(loop):
        network = Network(loop)
        weights = {name: weight * 0.9 for name, weight in network.named_parameters()}
        loss = torch.func.functional_call(network, weights)
        assert loop is plain_loop or scan.explain(network.cell).accelerated, scan.explain(network.cell)
        return second_order(loss, list(network.parameters()))

    assert check_equal(gradients(scan), gradients(plain_loop), steps=6)


Pair = namedtuple("Pair", "h memory")


def attending(x, state, keys):
    seen = F.scaled_dot_product_attention(state.h[:, None], keys, keys)[:, 0]
    return Pair((x + seen + state.memory[..., 0]).tanh(), keys.mT)


def with_constants(x, state, keys):
    ramp = torch.tensor([1.0, 2.0, 3.0, 4.0]).to(x) + torch.arange(4) + torch.ones_like(x).data
    return Pair(
        (x * ramp + state.h + state.memory.mean(-1)).sin(), state.memory * torch.tensor(0.5) + keys.mT
    )


def shifting(x, state, keys):
    memory = state.memory.clone()
    memory[..., 1:], memory[..., 0] = state.memory[..., :-1], x
    return Pair((memory @ keys).amax(1).tanh() + state.h.detach(), memory)


@pytest.mark.parametrize("step", [attending, with_constants, shifting])
def test_less_usual_cells_to_the_second_order(step):
    _, xs, h = problem(GruCell, inputs=4)
    keys = torch.randn(3, 5, 4, dtype=torch.float64, requires_grad=True)
    cell, state = partial(step, keys=keys), Pair(h, torch.randn(3, 4, 5, dtype=torch.float64))
    assert_same(cell, xs, state, extra=[keys])
    got, expected = (
        second_order(loop(cell, xs, state)[0].sin().sum(), [xs, keys]) for loop in (scan, plain_loop)
    )
    assert check_equal(got, expected, steps=6) and type(scan(cell, xs, state)[1]) is Pair
