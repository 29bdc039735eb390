import json
import pstats
import time
import urllib.error
import urllib.request

import psutil
import pytest
import torch
from torch import nn

from speedgap import profile
from speedgap.profilers import run
from speedgap.profilers.spans import Span, covered_seconds, summarise


@pytest.fixture
def forward():
    model, x = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), nn.Linear(8, 8)), torch.ones(2, 8)
    return lambda: model(x)


def calls_of(result, name):
    return next(row.calls for row in result.rows if row.name == name)


def test_cprofile_counts_and_its_icicle_adds_up_despite_nested_modules(forward, tmp_path):
    result = profile(forward, calls=20, path=tmp_path / "é x.prof")
    assert calls_of(result, "torch._C._nn.linear") == 2
    assert pstats.Stats(str(result.path)).total_calls > 20
    assert result.boxes[0].seconds == pytest.approx(result.self_seconds, rel=0.02)
    for box in result.boxes[1:]:
        above = [b for b in result.boxes if b.depth == box.depth - 1]
        assert any(
            b.start <= box.start and box.start + box.seconds <= b.start + b.seconds + 1e-12 for b in above
        )
    assert "overhead" in repr(result)


def test_torch_profiler(forward):
    result = profile(forward, "torch", calls=4)
    assert calls_of(result, "aten::addmm") == 2
    assert json.loads(result.path.read_text())["traceEvents"]


@pytest.mark.parametrize("graph", [False, True])
def test_tensorflow_profiler_names_operations(graph):
    tf = pytest.importorskip("tensorflow")
    x = tf.Variable(tf.ones((32, 32)))

    def call():
        return tf.math.erf(x @ x)

    result = profile(tf.function(call) if graph else call, "tensorflow", calls=30)
    assert calls_of(result, "Erf") > 0 and result.share("MatMul") > 0
    assert json.loads(result.path.read_text())["traceEvents"]


@pytest.mark.parametrize("tool", ["cprofile", "torch", "tensorflow"])
def test_a_failing_call_leaves_the_profiler_usable(tool):
    pytest.importorskip("tensorflow" if tool == "tensorflow" else "torch")
    remaining = iter(range(2))
    with pytest.raises(StopIteration):
        profile(lambda: next(remaining), tool, calls=1)
    assert profile(int, tool, calls=1).rows


def test_self_time_is_what_children_leave():
    spans = [Span("a", 0, 0, 100), Span("b", 0, 10, 50), Span("a", 0, 20, 30), Span("b", 1, 0, 5)]
    rows, _ = summarise(spans, calls=1)
    times = {
        row.name: (row.calls, round(row.self_seconds * 1e9), round(row.total_seconds * 1e9)) for row in rows
    }
    assert times == {"a": (2, 70, 100), "b": (2, 35, 45)}


def test_snakeviz_serves_on_loopback_only(forward):
    pytest.importorskip("snakeviz")
    address = profile(forward, calls=2).snakeviz().src
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert b"linear" in direct.open(address).read()
    listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"}
    with pytest.raises(urllib.error.HTTPError, match="404"):
        direct.open(urllib.request.Request(address, headers={"Host": "example.invalid"}))


@pytest.mark.parametrize("tool", ["torch", "tensorflow"])
def test_a_trace_past_the_limit_is_refused(tool, monkeypatch):
    x = pytest.importorskip(tool).ones((2,))
    monkeypatch.setattr(run, "MOST_OPERATIONS", 50)
    assert profile(lambda: [x + x for _ in range(10)], tool, calls=2).rows
    with pytest.raises(ValueError, match="over 50 operations"):
        profile(lambda: [x + x for _ in range(100)], tool, calls=2)


def test_overlapping_kernels_count_once():
    spans = [Span("a", 0, 0, 10), Span("b", 1, 5, 8), Span("c", 0, 7, 12), Span("d", 0, 20, 21)]
    assert covered_seconds(spans) == 13e-9


@pytest.mark.gpu
def test_a_gpus_kernels_launches_and_idle_time():
    small, large = (torch.randn(n, n, device="cuda") for n in (4, 8192))
    waiting = profile(lambda: (small.exp().sin(), time.sleep(0.002)), "torch", calls=5)
    assert (waiting.gpu.launches, waiting.gpu.kernel_count) == (2, 2) and waiting.gpu_utilisation < 0.1
    assert "leave it idle" in repr(waiting) and "GPU: " in repr(waiting)
    assert profile(lambda: large @ large, "torch", calls=3).gpu.busy_seconds > 1e-3


def test_unknown_tool():
    with pytest.raises(ValueError, match=r"choose from .*cprofile"):
        profile(int, "perf")
