"""Random cells, tensor programs, products and convolutions. A rejected candidate here is a compiler fault.

SPEEDGAP_SEEDS=1000 tries more of each than the usual few.
"""

import os
import random

import opinfo
import pytest
import torch
from native import Native, like
from random_programs import RandomCell, random_image_program, random_program
from torch.nn import functional as F

from speedgap.engine.compiler import machine_code
from speedgap.engine.scan.api import Scan
from speedgap.engine.scan.plain import plain_loop

_QUICK_SEEDS = 6
SEEDS = [
    pytest.param(seed, marks=[] if seed < _QUICK_SEEDS else pytest.mark.slow)
    for seed in range(int(os.environ.get("SPEEDGAP_SEEDS", "30")))
]
pytestmark = pytest.mark.parametrize("seed", SEEDS)


@pytest.fixture
def dtype(seed):
    return torch.float32 if seed % 2 else torch.float64


@pytest.fixture(autouse=True)
def vector_width(seed, monkeypatch):
    """Two seeds in five compile for narrower vectors, and fewer registers."""
    host = machine_code.target()
    if (lanes := {3: 8, 4: 4}.get(seed % 5, host.lanes)) < host.lanes:
        monkeypatch.setattr(
            machine_code, "target", lambda: machine_code.Target(host.processor, host.features, lanes, 16)
        )


def assert_close(got, expected):
    assert [x is None for x in got] == [x is None for x in expected]
    got, expected = ([x for x in tensors if x is not None] for tensors in (got, expected))
    assert [x.requires_grad for x in got] == [x.requires_grad for x in expected]
    scale = max(opinfo.largest(expected), 1)
    assert [opinfo.difference(*pair, scale) for pair in zip(got, expected, strict=True)] == [None] * len(got)


def assert_native(function, tensors, seed):
    """On one thread, on three, or in chains."""
    threads, chains = [(1, False), (3, False), (2, True)][seed % 3]
    native = Native(function, tensors, threads=threads, chains=chains)
    for _ in range(2):
        ours = [like(x, torch.randn_like(x)) for x in tensors]
        theirs = [like(x, x) for x in ours]
        assert_close([*native(*ours), *ours], [*function(*theirs), *theirs])
    return {operation.name for operation in native.lowered}


def with_gradients(function):
    def step(*tensors):
        result = function(*tensors)
        return result.detach(), *torch.autograd.grad(result.sin().sum(), tensors)

    return step


def test_tensor_programs(seed, dtype):
    assert assert_native(*random_program(seed, dtype), seed)


@pytest.mark.slow
def test_programs_on_images(seed, dtype):
    assert "convolution" in assert_native(*random_image_program(seed, dtype), seed)


def test_products(seed, dtype):
    chooser = random.Random(seed)
    m, k, n = (chooser.choice([1, 2, 7, 15, 17, 33, 97, 131, 263, 401]) for _ in "mkn")
    batch = chooser.choice([(), (), (), (3,)])

    def matrix(rows, columns):
        turned, stepped = (
            torch.randn(*batch, columns, rows).mT,
            torch.randn(*batch, rows, 2 * columns)[..., ::2],
        )
        layout = chooser.choice([torch.randn(*batch, rows, columns), turned, stepped])
        made = torch.empty_strided(layout.shape, layout.stride(), dtype=dtype)
        return made.copy_(layout).requires_grad_()

    step = with_gradients(lambda a, b, bias: (a @ b / k + bias).tanh())
    assert assert_native(step, [matrix(m, k), matrix(k, n), matrix(1, n)], seed) & {"mm", "bmm"}


def test_convolutions(seed, dtype):
    chooser = random.Random(seed)
    rank, transposed = chooser.choice([1, 2, 2, 3]), chooser.random() < 0.4

    def each(*choices):
        return [chooser.choice(choices) for _ in range(rank)]

    batch, channels = chooser.choice([8, 11, 17, 34, 51]), [chooser.choice([1, 2, 5, 13]) for _ in "io"]
    options = {"stride": each(1, 2, 3), "padding": each(0, 1, 2), "dilation": each(1, 1, 2)}
    convolve = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    pads = each(0, 1, 2)[:1] * 2

    def layer(x, weight, bias):
        y = convolve(F.pad(x, pads), weight / 8, bias, **options)
        return y[..., 1:] if seed % 4 == 0 and y.shape[-1] > 1 else y

    x = torch.randn(batch, channels[0], *each(5, 6, 7, 9), dtype=dtype)
    weight = torch.randn(*channels[:: 1 if transposed else -1], *each(1, 2, 3), dtype=dtype)
    tensors = [tensor.requires_grad_() for tensor in (x, weight, torch.randn(channels[1], dtype=dtype))]
    assert assert_native(with_gradients(layer), tensors, seed) >= {"convolution", "convolution_backward"}


def test_cells(seed, dtype, device):
    cell, scan, chooser = RandomCell(seed, dtype), Scan(), random.Random(seed)

    def outcome(loop, xs, state, used, second_order):
        outputs, last = loop(cell, xs, state)
        results = [outputs, *last]
        inputs = [x for x in (xs, *state, *cell.contexts, *cell.weights) if x.requires_grad]
        losses = [results[n].sin().sum() for n in used if results[n].requires_grad]
        if not losses:
            return results
        gradients = torch.autograd.grad(losses, inputs, allow_unused=True, create_graph=second_order)
        penalties = [grad.sin().sum() for grad in gradients if grad is not None and grad.requires_grad]
        higher = torch.autograd.grad(penalties, inputs, materialize_grads=True) if penalties else ()
        return [*results, *gradients, *(grad.detach() for grad in higher)]

    for length in (1, 2, 9, chooser.choice([3, 29, 49])):
        xs, state = cell.inputs(length)
        used = chooser.sample(range(1 + len(state)), chooser.choice([1, 1, 2]))
        second_order = length == 2 and dtype == torch.float64
        assert_close(*(outcome(loop, xs, state, used, second_order) for loop in (scan, plain_loop)))
        assert scan.explain(cell).eager_calls == 0, scan.explain(cell)
