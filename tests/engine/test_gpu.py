"""What only a GPU can get wrong: graphs that freeze things, streams, its own random numbers, precision."""

import subprocess
import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from twins import everything_in, run_twins

import speedgap
from speedgap import accelerate, check_equal, scan
from speedgap.engine.scan.plain import plain_loop
from speedgap.questions import autoencoder
from speedgap.questions.lstm.cells import GruCell

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def forget_earlier_cells():
    scan.__init__()


def on_gpu(*shape):
    return torch.randn(shape, device="cuda")


def trainer(wrap, model, loss_of=lambda y: y.square().mean(), **options):
    optimizer = torch.optim.Adam(model.cuda().parameters(), 0.01, **options)

    def step(x):
        optimizer.zero_grad()
        loss = loss_of(model(x))
        loss.backward()
        optimizer.step()
        return loss

    return wrap(step), optimizer


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}])
def test_a_host_that_runs_far_ahead_freezes_no_rate_and_overwrites_no_result(options):
    def program(wrap):
        step, optimizer = trainer(wrap, model := nn.Sequential(nn.Linear(6, 9), nn.Tanh()), **options)
        batches, seen = [on_gpu(5, 6) for _ in range(40)], []
        for call, x in enumerate(batches):
            optimizer.param_groups[0]["lr"] = 0.01 * 0.9**call
            if call == 5:
                torch.cuda._sleep(10**8)
            seen.append([step(x), model[0].weight.grad])
        return seen, everything_in(model, optimizer)

    run_twins(program)


def test_a_step_is_one_graph():
    step, _ = trainer(accelerate, nn.Sequential(nn.Linear(6, 9), nn.Dropout(), nn.Linear(9, 2)))
    x = on_gpu(8, 6)
    for _ in range(4):
        step(x)
    activity = speedgap.profile(lambda: step(x), "torch", calls=5).gpu
    assert activity.launches <= 2, "one for the table, and one for the graph"
    assert 3 < activity.kernel_count < 10


@pytest.mark.parametrize("shape", [(4,), (37, 12), (700, 2000)])
@pytest.mark.parametrize(
    "draw",
    [
        torch.randn_like,
        lambda x: torch.rand_like(x.t()),
        lambda x: torch.empty_like(x).uniform_(-2, 3) + torch.empty_like(x).normal_(1, 2),
        lambda x: torch.normal(x, x.abs()),
        lambda x: F.dropout(x * 2, 0.3),
    ],
)
def test_fused_noise_is_pytorchs(draw, shape):
    def program(wrap):
        torch.manual_seed(2**63 + 5)
        f = wrap(lambda x: draw(x) + 1)
        return [f(on_gpu(*shape)) for _ in range(6)], on_gpu(3)

    assert run_twins(program, rtol=1e-6).attempts[0].left_to_pytorch == ()


def test_copies_to_and_from_the_host():
    def program(wrap):
        model, total = nn.Linear(4, 3).cuda().requires_grad_(False), torch.zeros(3)

        @wrap
        def step(x, array):
            y = model(x.to("cuda", non_blocking=True) + torch.tensor(array, device="cuda"))
            total.add_(y.sum(0).to("cpu", non_blocking=False))
            return y.cpu() * 2, y.max().item(), y

        return [step(torch.randn(5, 4), torch.randn(4).numpy()) for _ in range(7)], total

    run_twins(program)


def test_other_streams_and_threads():
    def program(wrap):
        step, optimizer = trainer(wrap, model := nn.Linear(6, 6))
        seen = [step(on_gpu(5, 6)) for _ in range(4)]
        for _ in range(3):
            (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(10**7)
                seen.append(step(on_gpu(5, 6)))
            torch.cuda.current_stream().wait_stream(side)
        x = on_gpu(5, 6)
        (thread := threading.Thread(target=lambda: seen.append(step(x)))).start()
        thread.join()
        return seen, everything_in(model, optimizer)

    run_twins(program)


def test_inside_the_users_own_graph():
    f, x, graph = accelerate(lambda x: x * 2), on_gpu(4), torch.cuda.CUDAGraph()
    for _ in range(4):
        f(x)
    with torch.cuda.graph(graph):
        y = f(f(f(f(x))))
    x.fill_(1)
    graph.replay()
    assert y.tolist() == [16] * 4


def test_an_input_at_an_odd_address():
    def program(wrap):
        weight, data = on_gpu(64, 64), on_gpu(10_000)
        f = wrap(lambda x: x @ weight.T)
        return [f(on_gpu(8, 64)) for _ in range(5)], [f(data[n : n + 512].view(8, 64)) for n in range(12)]

    run_twins(program, eager_calls=7)


def test_a_guess_never_reaches_a_kernel_that_would_end_the_process():
    def program(wrap):
        table = on_gpu(4, 3)
        f = wrap(lambda k: table[k] + table.take(k).sum() if (k < 4).all() else -table[:2])
        return [f(torch.tensor([1, 99 if call == 5 else 2], device="cuda")) for call in range(8)]

    run_twins(program, eager_calls=4)


def test_a_bad_index_is_a_device_assertion_as_in_eager(tmp_path):
    (script := tmp_path / "bad.py").write_text(
        "import speedgap, torch\nfrom speedgap.engine import choice\nchoice._WORTH_SWITCHING = 1e9\n"
        "x = torch.ones(3, device='cuda')\nf = speedgap.accelerate(lambda k: x[k])\n"
        "for k in (0, 1, 2, 1, 7):\n    print(f(torch.tensor([k], device='cuda')).item())\n"
    )
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert run.returncode and run.stdout.count("1.0") == 4 and "an index is out of range" in run.stderr


def test_large_products_follow_the_precision_setting(monkeypatch):
    a, b = on_gpu(2048, 1024), on_gpu(1024, 1024)
    f, exact = accelerate(lambda a: (a @ b).abs()), (a.double() @ b.double()).abs().float()
    for tf32 in (False, True, False):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", tf32)
        assert (check_equal([f(a) for _ in range(5)][-1], exact, rtol=1).error > 1e-4) == tf32
        assert f.explain().accelerated and f.explain().attempts[-1].left_to_pytorch == ("mm",)


def test_convolutions_with_cudnn_free_to_use_tf32():
    step, _ = trainer(accelerate, autoencoder.network(2))
    for _ in range(5):
        step(torch.rand(128, 1, 20, 24, device="cuda"))
    assert [candidate.verdict[:5] for candidate in step.explain().attempts[0].candidates].count("wrong") == 0
    assert step.explain().accelerated


def test_a_wide_network_keeps_cudnn_inside_the_graph(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def program(wrap):
        layers = [nn.Conv2d(64, 64, 3, bias=False), nn.BatchNorm2d(64), nn.Tanh(), nn.AvgPool2d(3, 2)]
        step, _ = trainer(wrap, nn.Sequential(*layers, nn.Dropout2d(0.2)))
        return [step(on_gpu(4, 64, 9, 9)) for _ in range(7)], on_gpu(2)

    assert "convolution" in run_twins(program, rtol=1e-3).attempts[0].left_to_pytorch


def test_scan_without_a_default_device():
    cell, xs, h = GruCell(8, 16).cuda(), on_gpu(131, 4, 8).requires_grad_(), on_gpu(4, 16)

    def outcome(loop):
        outputs, _ = loop(cell, xs, h)
        return outputs, torch.autograd.grad(outputs.sin().sum(), [xs, *cell.parameters()])

    assert check_equal(outcome(scan), outcome(plain_loop)) and scan.explain(cell).accelerated
