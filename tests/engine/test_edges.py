"""Values and memory layouts at which a compiled step could part from PyTorch."""

import math

import pytest
import torch
from native import Native
from torch.nn import functional as F

from speedgap import accelerate
from speedgap.engine import runtime
from speedgap.engine.compiler.lowering import Handover, Lowerer
from speedgap.engine.trace import Unsupported


def settled(function, *args):
    fast = accelerate(function)
    for _ in range(4):
        fast(*args)
    assert fast.explain().accelerated, fast.explain()
    return fast


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(50, 3), (3, 1000), (7, 90, 100)])
def test_equal_values_have_no_spread(shape, dtype):
    def spreads(x):
        return [x.std(), *(f(x, dim) for f in (torch.var, torch.std) for dim in range(x.ndim))]

    native = Native(spreads, [torch.randn(shape, dtype=dtype)])
    for value in (0.1, -7.7, 1000.1, 1e30):
        assert not any(spread.any() for spread in native(torch.full(shape, value, dtype=dtype)))


@pytest.mark.parametrize("shape", [(50, 7), (3, 1000), (9, 3, 50, 50)])
def test_equal_values_are_normalised_to_zero(shape):
    def norms(x):
        return F.layer_norm(x, x.shape[1:]), F.batch_norm(x, None, None, training=True)

    native = Native(norms, [torch.randn(shape)])
    for value in (0.1, -7.7, 1000.1):
        assert not any(norm.any() for norm in native(torch.full(shape, value)))


@pytest.mark.parametrize("size", [5, 70, 2**15])
@pytest.mark.parametrize("activation", [F.elu, F.relu6, F.hardtanh])
def test_the_gradient_at_a_nan(activation, size):
    def slope(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(activation(x).sum(), x)[0]

    x = torch.randn(size)
    fast = settled(slope, x)
    x[[0, -1]] = math.nan
    torch.testing.assert_close(fast(x), slope(x), equal_nan=True)


@pytest.mark.parametrize("spoiled", range(3))
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_causal_attention_keeps_a_late_nan_from_earlier_rows(spoiled, value):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    tensors = [torch.randn(1, 2, 40, 8) for _ in "qkv"]
    fast = settled(attend, *tensors)
    tensors[spoiled][:, :, -1] = value
    torch.testing.assert_close(fast(*tensors), attend(*tensors), equal_nan=True)


@pytest.mark.parametrize("use", [lambda n: torch.binomial(n, n / 9), lambda n: n * 2 ** n.sum().item()])
def test_nothing_that_a_failed_check_guards_is_run(use, monkeypatch):
    def step(n):
        if not (n < 10).all():
            raise ValueError("too many")
        return use(n)

    programs, lower = [], Lowerer.run
    monkeypatch.setattr(Lowerer, "run", lambda self: programs.append(lower(self)) or programs[-1])
    fast = settled(step, torch.full((4,), 5.0))
    steps = programs[0].steps
    first, second, *_ = (n for n, step in enumerate(steps) if isinstance(step, Handover))
    assert first < steps.index("if departed: raise Miss") < second
    with pytest.raises(ValueError, match="too many"):
        fast(torch.full((4,), math.nan))


class Intruder:
    """Writes to the other rows in the middle of a compiled step, as another process might."""

    def __init__(self, table, monkeypatch):
        self.table, run = table, Lowerer.finish

        def finish(lowerer):
            lowerer.lowered.steps.append(f"{lowerer.trace.constant(self.write)}()")
            run(lowerer)

        monkeypatch.setattr(Lowerer, "finish", finish)

    def write(self):
        self.table[[0, 2]] += 1


def test_a_step_stores_only_the_elements_that_it_wrote(monkeypatch):
    def step(table):
        table[1] += 1
        table[3, ::2] = 5
        return table.cumsum(0)  # PyTorch's kernel, before which the table is read

    table = torch.zeros(4, 3)
    Intruder(table, monkeypatch)
    Native(step, [table])(table)
    assert table.tolist() == [[1, 1, 1], [1, 1, 1], [1, 1, 1], [5, 0, 5]]


@pytest.mark.parametrize(
    "write",
    [
        lambda x, i: x.index_add_(0, i, x[:1] + 1),
        lambda x, i: x.masked_fill_(i > 0, 1),
        lambda x, i: x.scatter_(0, i, 1),
    ],
)
def test_writes_at_computed_places_are_left_to_pytorch_once_memory_is_shared(write):
    index = torch.tensor([1])
    native = Native(write, [torch.zeros(3), index])
    assert native(torch.zeros(3), index) is not None
    assert native(torch.zeros(3).share_memory_(), index) is None


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.sub_(x[:, :1]),
        lambda x: x[:, 1:].add_(x[:, :-1]),
        lambda x: x[0].expand(4, 6).zero_(),
        lambda x: x.view(-1).unfold(0, 3, 2).add_(1),
    ],
)
def test_writes_whose_result_depends_on_their_order_are_refused(write):
    with pytest.raises(Unsupported, match="clone"):
        Native(write, [torch.zeros(4, 6)])


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[:, :-1].copy_(x[:, 1:]),
        lambda x: x[:, 0].add_(x[:, 1]),
        lambda x: x[:, ::2].mul_(x[:, 1::2]),
    ],
)
def test_other_writes_within_one_tensor(write):
    x = torch.randn(4, 6)
    expected = x.clone()
    write(expected)
    Native(write, [x])(x)
    assert torch.equal(x, expected)


def test_memory_between_an_inputs_elements_is_not_touched():
    with pytest.raises(Unsupported, match="between its elements"):
        Native(lambda x: x.as_strided((3,), (1,)).add_(1), [torch.zeros(6)[::2]])


def test_a_result_does_not_see_later_writes_to_its_operand():
    def step(x, weight):
        x, weight = x.clone(), weight.clone()
        x[0], weight[0] = 1, 1
        left, right, image = F.pad(x, (0, 9)), F.pad(x, (9, 0)), F.conv1d(x, weight)
        x[1], weight[1] = 2, 2
        return left + right, image[..., 1:] * 2

    tensors = torch.randn(8, 2, 9), torch.randn(3, 2, 2)
    torch.testing.assert_close(Native(step, tensors)(*tensors), step(*tensors))


def test_an_exception_inside_native_code_reaches_its_caller():
    def interrupted():
        raise TimeoutError

    with pytest.raises(TimeoutError):
        runtime.builtin([(runtime.SAME_ANSWER, [id(interrupted), id(None)])], interrupted)()
