import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from twins import everything_in, run_twins

from speedgap.engine.compiler import stock_kernels
from speedgap.questions import autoencoder

pytestmark = pytest.mark.usefixtures("device")


def training(make_model, shape, dtype=torch.float64):
    def program(wrap):
        model = make_model().to(dtype)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        @wrap
        def step(x):
            optimizer.zero_grad()
            y = model(x)
            y.square().mean().backward()
            optimizer.step()
            return y.detach()

        inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for _ in range(5)]
        return [step(x) for x in inputs], [x.grad for x in inputs], everything_in(model)

    return program


def assert_all_native(program):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stock_kernels, "choices", lambda trace: {"CUDA graph": set()})
        assert run_twins(program, atol=1e-13).attempts[0].left_to_pytorch == ()


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.booleans(),
    pairs(1, 7),
    pairs(1, 4),
    pairs(1, 3),
    pairs(0, 3),
    pairs(1, 2),
    pairs(3, 11),
    st.sampled_from([8, 13, 48, 70]),
    st.booleans(),
)
def test_any_stride_padding_and_dilation(
    transposed, channels, kernel, stride, padding, dilation, size, batch, bias
):
    def layer():
        options = {"stride": stride, "padding": padding, "dilation": dilation, "bias": bias}
        if transposed:
            return nn.ConvTranspose2d(*channels, kernel, output_padding=(stride[0] - 1, 0), **options)
        return nn.Conv2d(*channels, kernel, **options)

    try:
        assume(layer()(torch.zeros(1, channels[0], *size)).numel())
    except RuntimeError:
        assume(False)
    assert_all_native(training(layer, (batch, channels[0], *size)))


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(2, 4, 3, padding="same"), nn.Conv2d(6, 3, 3)

    def forward(self, x):
        low = F.avg_pool2d(self.down(F.pad(x, (1, 0, 2, -1))[:, :, 1:, 1:]).tanh(), 2)
        y = self.up(torch.cat([F.interpolate(low, scale_factor=2), x], 1))
        return (y.softmax(1) + y[:, :1] * y.mean((2, 3), keepdim=True) - y.mean(0))[:, :, 1:-1].sum(2)


@pytest.mark.parametrize("batch", [9, pytest.param(64, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (lambda: autoencoder.network(2), (1, 13, 18)),
        (lambda: autoencoder.network(1), (1, 6, 7)),
        (Skip, (2, 8, 10)),
        (lambda: nn.Sequential(nn.Conv1d(2, 5, 4, 2), nn.GELU(), nn.ConvTranspose1d(5, 1, 3, 3)), (2, 31)),
        (lambda: nn.Sequential(nn.Conv3d(1, 3, 2), nn.ReLU(), nn.Conv3d(3, 2, 2, 2)), (1, 4, 5, 6)),
        (
            lambda: nn.Sequential(
                nn.Conv2d(3, 6, 3, bias=False),
                nn.BatchNorm2d(6),
                nn.ReLU(True),
                nn.MaxPool2d(2),
                nn.Conv2d(6, 4, 2),
                nn.MaxPool2d((2, 3)),
                nn.Flatten(),
                nn.Linear(16, 3),
            ),
            (3, 13, 16),
        ),
    ],
)
def test_networks(model, shape, batch):
    assert_all_native(training(model, (batch, *shape)))


@pytest.mark.slow
def test_single_precision_and_large_images():
    run_twins(training(lambda: autoencoder.network(2), (64, 1, 84, 96), torch.float32), atol=1e-9)


def test_grouped_convolutions_use_pytorchs_kernel():
    program = training(lambda: nn.Sequential(nn.Conv2d(2, 4, 3), nn.Conv2d(4, 4, 3, groups=2)), (16, 2, 7, 7))
    assert run_twins(program).attempts[0].left_to_pytorch == ("convolution", "convolution_backward")
