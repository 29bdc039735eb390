"""Each operation, forward and backward, against eager PyTorch."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution, kl_divergence
from torch.nn import functional as F
from twins import everything_in, run_twins

from speedgap import accelerate
from speedgap.engine.compiler import machine_code

pytestmark = pytest.mark.usefixtures("device")

POINTWISE = [
    lambda x, y: x + 2 * y,
    lambda x, y: torch.sub(x, y, alpha=0.5) * y,
    lambda x, y: (1 - x) / (y.abs() + 1),
    lambda x, y: torch.maximum(x, y) - torch.minimum(x, y.neg()),
    lambda x, y: torch.where(x > y, x, y * 0.3),
    lambda x, y: x.clamp(-0.5, 0.7) + y.relu(),
    lambda x, y: x.tanh() * y.sigmoid(),
    lambda x, y: F.gelu(x) + F.gelu(y, approximate="tanh"),
    lambda x, y: F.silu(x) + F.elu(y) + F.selu(x),
    lambda x, y: F.softplus(x, 2) + F.leaky_relu(y, 0.2) + F.relu6(x),
    lambda x, y: (x.square() + 1).log() + (y.square() + 1).rsqrt(),
    lambda x, y: x.sin() * y.cos() + x.erf(),
    lambda x, y: x.tanh().exp() + y.tanh().expm1() + x.abs().log1p(),
    lambda x, y: (x.abs() + 0.5) ** 1.5 + 2 ** y.tanh(),
    lambda x, y: torch.lerp(x, y, 0.7) + torch.addcmul(x, x, y, value=0.1),
    lambda x, y: x.masked_fill((y > 0) & ~(x > 1), 0.25) * (y <= 0.3).to(x.dtype),
]
STRUCTURED = [
    lambda x, y: x - y.mean(0) + x.sum(1, keepdim=True) * 0.1,
    lambda x, y: x.softmax(1) + y.log_softmax(0),
    lambda x, y: x - y.logsumexp(1, True) + x.logsumexp((0, 1)),
    lambda x, y: x * y.amax(1, True) + x.max(0).values,
    lambda x, y: x + y.norm(dim=1, keepdim=True) + x.min(),
    lambda x, y: (x @ y.T).tanh() @ x * 0.1,
    lambda x, y: x @ (x.T @ y).tanh() * 0.1,
    lambda x, y: x + (y @ x[0])[:, None] * 0.1,
    lambda x, y: torch.cat([x[:, 1:], y[:, :1]], 1),
    lambda x, y: torch.stack([x, y], 1).transpose(0, 1).reshape(-1, x.shape[1])[::2],
    lambda x, y: x.T.reshape(x.shape) + y.flip(0),
    lambda x, y: F.pad(x, (2, -1, 0, 1))[:-1, 1:] + y.tril(1),
    lambda x, y: x + y.gather(1, x.argmax(1, keepdim=True)),
    lambda x, y: x + y[torch.arange(len(x)), x.argmin(1)].unsqueeze(1),
    lambda x, y: x.cumsum(1) * 0.1 + y.sort(0).values,
    lambda x, y: x.clone().mul_(y).add_(1).T.contiguous().T,
    lambda x, y: F.dropout(x, 0.3) + torch.randn_like(y),
]


def differentiated(function, *shapes, dtype=torch.float32):
    def program(wrap):
        @wrap
        def step(inputs, weights):
            output = function(*inputs)
            (output * weights).sum().backward()
            return output.detach()

        seen = []
        for _ in range(5):
            inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
            weights = torch.randn(function(*inputs).shape, dtype=dtype)
            seen.append([step(inputs, weights), [x.grad for x in inputs]])
        return seen

    return program


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", POINTWISE + STRUCTURED)
def test_operation(function, dtype):
    run_twins(differentiated(function, (37, 21), (37, 21), dtype=dtype), atol=0)


@pytest.mark.parametrize(
    ("device", "target"),
    [
        *(("cpu", target) for target in (None, (8, 16), (4, 16))),
        pytest.param("simulated", None, marks=pytest.mark.simulated),
        pytest.param("cuda", None, marks=pytest.mark.gpu),
    ],
    indirect=["device"],
)
@pytest.mark.slow
@pytest.mark.only_on()
@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from(POINTWISE + STRUCTURED), st.integers(0, 9), st.integers(0, 9)),
        min_size=2,
        max_size=6,
    ),
    st.sampled_from([1, 2, 5, 16, 33, 130]),
    st.sampled_from([2, 3, 16, 19, 70]),
)
def test_random_programs(target, recipe, rows, columns):
    def function(x, y):
        values = [x, y]
        for operation, first, second in recipe:
            values.append(operation(values[-1 - first % len(values)], values[second % len(values)]))
        return values[-1] + values[-2]

    with pytest.MonkeyPatch.context() as patch:
        if target:
            host = machine_code.target()
            patch.setattr(
                machine_code, "target", lambda: machine_code.Target(host.processor, host.features, *target)
            )
        run_twins(
            differentiated(function, (rows, columns), (rows, columns), dtype=torch.float64),
            rtol=1e-8,
            atol=1e-11,
        )


@pytest.mark.slow
@settings(max_examples=30)
@given(*[st.sampled_from([1, 3, 16, 47, 100, 257])] * 3, st.booleans(), st.booleans())
def test_products_of_any_shape_and_layout(m, k, n, flip_left, flip_right):
    def product(a, b, bias):
        return torch.addmm(bias, a.T if flip_left else a, b.T if flip_right else b).tanh()

    shapes = ((k, m) if flip_left else (m, k), (n, k) if flip_right else (k, n), (n,))
    run_twins(differentiated(product, *shapes), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "function",
    [
        *(
            torch.exp,
            torch.tanh,
            torch.sigmoid,
            torch.relu,
            torch.log,
            torch.sqrt,
            F.softplus,
            F.leaky_relu,
            F.silu,
        ),
        *(lambda x: x.clamp(-1, 1), lambda x: x.view(2, -1).amax(0), lambda x: x.view(2, -1).argmax(0)),
        *(lambda x: x.view(2, -1).softmax(0), lambda x: x * 0, lambda x: x.sign(), lambda x: x.round()),
        *(lambda x: x.view(2, -1).logsumexp(0), lambda x: x.view(-1, 1).logsumexp(1)),
    ],
)
def test_extreme_values(function, dtype):
    edges = [
        0.0,
        1e-30,
        1e-8,
        0.17,
        0.5,
        2.5,
        20.5,
        87.0,
        89.0,
        100.0,
        709.0,
        740.0,
        1e30,
        math.inf,
        math.nan,
    ]
    x = torch.tensor(edges + [-value for value in edges[::-1]], dtype=dtype)
    fast = accelerate(lambda x: function(x))
    for _ in range(3):
        fast(torch.rand_like(x))
    tiny = torch.finfo(dtype).tiny
    torch.testing.assert_close(
        fast(x), function(x), rtol=8 * torch.finfo(dtype).eps, atol=tiny, equal_nan=True
    )
    assert fast.explain().eager_calls == 3


def test_a_long_sum_keeps_its_precision():
    fast, x = accelerate(lambda x: (x * 2).sum()), torch.full((3_000_000,), 0.1)
    assert [fast(x) for _ in range(4)][-1].item() == pytest.approx(6e5, rel=1e-6)
    assert fast.explain().eager_calls == 3


class Last(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0][:, -1]


NETWORKS = {
    "norms": (lambda: [nn.Linear(9, 12, bias=False), nn.BatchNorm1d(12), nn.ReLU(), nn.LayerNorm(12)], (9,)),
    "convolution": (
        lambda: [nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.Flatten()],
        (2, 6, 6),
    ),
    "lstm": (lambda: [Last(nn.LSTM(4, 12, batch_first=True))], (3, 4)),
    "gru": (lambda: [Last(nn.GRU(4, 12, batch_first=True))], (3, 4)),
    "transformer": (
        lambda: [nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), nn.Linear(8, 4), nn.Flatten()],
        (3, 8),
    ),
    "embedding": (lambda: [nn.Embedding(7, 4, padding_idx=1), nn.Dropout(0.2), nn.Flatten()], None),
}
LOSSES = [
    lambda y, k: F.cross_entropy(y, k),
    lambda y, k: F.cross_entropy(y, k, torch.linspace(1, 2, 12), ignore_index=2, label_smoothing=0.1),
    lambda y, k: F.nll_loss(y, k, reduction="none").square().mean(),
    lambda y, k: (
        nn.SmoothL1Loss(beta=0.5)(y[:, 0], k.float())
        + F.huber_loss(y[:, 1], k * 0.1)
        + F.l1_loss(y, y.detach() + 1)
    ),
    lambda y, k: F.binary_cross_entropy_with_logits(y, F.one_hot(k, 12).float()) + y.std() + y.var(0).sum(),
    lambda y, k: (
        -(policy := Categorical(logits=y)).log_prob(policy.sample()).mean() - policy.entropy().mean()
    ),
    lambda y, k: kl_divergence(Normal(y, F.softplus(y)), Normal(0.0, 1.0)).mean(),
    lambda y, k: (
        (d := TransformedDistribution(Normal(y.tanh(), 0.3), TanhTransform(1))).log_prob(d.rsample()).mean()
    ),
]


@pytest.mark.parametrize(
    ("network", "loss_of"), [(n, LOSSES[0]) for n in NETWORKS] + [("norms", f) for f in LOSSES[1:]]
)
def test_layers_and_losses(network, loss_of):
    layers, shape = NETWORKS[network]

    def program(wrap):
        model = nn.Sequential(*layers())
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)

        @wrap
        def step(x, classes):
            optimizer.zero_grad()
            loss = loss_of(model(x), classes)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss, norm

        batches = [
            (torch.randn(20, *shape) if shape else torch.randint(7, (20, 3)), torch.randint(12, (20,)))
            for _ in range(7)
        ]
        return [step(*batch) for batch in batches], everything_in(model, optimizer)

    run_twins(program)


def test_writes_to_views_and_swaps():
    def program(wrap):
        a, b, table = torch.randn(40, 30), torch.randn(40, 30), torch.zeros(6, 30)

        @wrap
        def step(x):
            old = a.clone()
            a.copy_(b)
            b.copy_(old)
            a[1:] += a[:-1].clone()
            scratch = torch.zeros(40, 30)
            scratch[:, ::2] = x[:, 1::2]
            before = scratch.clone()
            scratch[3] = 1.0
            table[2:4].T.mul_(0.5).add_(scratch[2:4].T)
            return before + scratch + a

        return [step(torch.randn(40, 30)) for _ in range(6)], a, b, table

    run_twins(program)
