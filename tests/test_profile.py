import html
import itertools
import json
import pstats
import re
import signal
import sys
import threading
import time

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from speedgap import profile
from speedgap.profilers import run
from speedgap.profilers.results import Profile
from speedgap.profilers.spans import OUTSIDE, WAITING, WHOLE, Span, covered_seconds, summarise
from speedgap.profilers.stacks import Entry, stack_seconds
from speedgap.report.icicle import draw_profile


@pytest.fixture
def forward():
    model, x = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), nn.Linear(8, 8)), torch.ones(2, 8)
    return lambda: model(x)


def calls_of(result, name):
    return next(row.calls for row in result.rows if row.name == name)


TENSORFLOW = pytest.param("tensorflow", marks=pytest.mark.slow)  # importing it takes seconds


def interrupt():
    signal.raise_signal(signal.SIGINT)


def width_of(name, boxes):
    """Of all its boxes, but for those that hang below another of them."""
    own = [box for box in boxes if box.name == name]

    def is_below(box, other):
        middle = box.start + box.seconds / 2
        in_span = other.start < middle < other.start + other.seconds
        return in_span and box.thread == other.thread and box.depth > other.depth

    return sum(box.seconds for box in own if not any(is_below(box, other) for other in own))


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


def test_callers_that_share_a_wrapper_keep_their_own_callees_and_totals():
    def wrapper(function):
        function()

    def model():
        wrapper(layer)

    def layer():
        pass

    def rare():
        pass

    def key(function):
        code = function.__code__
        return code.co_filename, code.co_firstlineno, code.co_name

    stats = {
        key(wrapper): Entry(1, 2, 2.0, 10.0, {}),
        key(model): Entry(1, 1, 1.0, 9.5, {}),
        key(layer): Entry(1, 1, 4.0, 7.0, {}),
        key(rare): Entry(1, 1, 3.0, 3.0, {key(layer): (1, 1, 3.0, 3.0)}),
    }
    seconds = stack_seconds(lambda: wrapper(model), 1, stats)
    names = [wrapper, model, wrapper, layer, rare]
    assert list(seconds) == [tuple(map(key, names[:depth])) for depth in range(1, 6)]
    assert list(seconds.values()) == pytest.approx([10, 9.5, 8.5, 7, 3], rel=0.02)


def test_torch_profiler(forward):
    result = profile(forward, "torch", calls=4)
    assert calls_of(result, "aten::addmm") == 2
    assert json.loads(result.path.read_text())["traceEvents"]


@pytest.mark.slow
@pytest.mark.parametrize("graph", [False, True])
def test_tensorflow_profiler_names_operations(graph):
    tf = pytest.importorskip("tensorflow")
    x = tf.Variable(tf.ones((32, 32)))

    def call():
        return tf.math.erf(x @ x)

    result = profile(tf.function(call) if graph else call, "tensorflow", calls=30)
    assert calls_of(result, "Erf") > 0 and result.share("MatMul") > 0
    assert json.loads(result.path.read_text())["traceEvents"]


@pytest.mark.parametrize("tool", ["cprofile", "torch", TENSORFLOW])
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


def test_threads_each_start_at_zero_and_waiting_is_no_self_time():
    caller = [Span(WHOLE, "main", 0, 1000), Span("run", "main", 100, 1000)]
    workers = [Span("add", "a", 200, 500), Span("mul", "b", 150, 950), Span("add", "b", 200, 300)]
    rows, boxes = summarise([*workers, *caller], calls=1, waiter="run")
    assert {(b.thread, b.depth, b.name, round(b.start * 1e9), round(b.seconds * 1e9)) for b in boxes} == {
        (0, 0, WHOLE, 0, 1000),
        (0, 1, "run", 0, 900),
        (0, 1, OUTSIDE, 900, 100),
        (0, 2, WAITING, 0, 900),
        (1, 0, "mul", 0, 800),
        (1, 1, "add", 0, 100),
        (2, 0, "add", 0, 300),
    }
    own = {row.name: round(row.self_seconds * 1e9) for row in rows}
    assert own == {OUTSIDE: 100, "run": 0, "add": 400, "mul": 700}
    axes = draw_profile(Profile("tensorflow", tuple(rows), tuple(boxes), 1, 1e-6, 1e-6), "")
    assert axes.get_xlim() == pytest.approx((0, 1e-6)) and len(axes.get_yticks()) == 3


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 2), st.integers(0, 50), st.integers(1, 50))))
def test_the_widths_of_any_trace_are_the_tables(events):
    spans = [Span(name, thread, start, start + length) for name, thread, start, length in events]
    rows, boxes = summarise([Span(WHOLE, 0, 0, 101), *spans], calls=1)
    for row in rows:
        assert width_of(row.name, boxes) == pytest.approx(row.total_seconds, abs=1e-15)


def test_snakeviz_is_one_page_that_needs_no_server(forward, tmp_path):
    pytest.importorskip("snakeviz")
    odd = eval(compile("lambda: forward()", "<b></script>.py", "eval"), {"forward": forward})
    shown = profile(odd, calls=2, path=tmp_path / "<i>.prof").snakeviz()
    assert "torch._C._nn.linear" in shown.page and "<b></script>" not in shown.page
    assert not re.search(r"<(script|link)[^>]* (src|href)=", shown.page)
    frame = re.fullmatch(r'<iframe [^>]*srcdoc="([^"]*)"[^>]*></iframe>(.*)', shown._repr_html_())
    assert html.unescape(frame[1]) == shown.page and "run this cell again" in frame[2]
    assert not [c for c in psutil.Process().net_connections() if c.status == "LISTEN"]


@pytest.mark.parametrize("tool", ["cprofile", "torch", TENSORFLOW])
def test_an_interrupt_in_any_call_leaves_the_profiler_usable(tool, forward):
    pytest.importorskip("tensorflow" if tool == "tensorflow" else "torch")
    made = []
    profile(lambda: made.append(1), tool, calls=1)
    for stop_at in range(len(made)):
        with pytest.raises(KeyboardInterrupt):
            numbers = itertools.count()
            profile(lambda n=numbers, at=stop_at: next(n) == at and interrupt(), tool, calls=1)
        assert sys.getprofile() is None and not torch.autograd._profiler_enabled()
    assert profile(forward, tool, calls=1).rows


@pytest.mark.parametrize("moment", ["start", "stop"])
def test_an_interrupt_waits_for_the_profiler_to_start_or_stop(moment, forward, monkeypatch):
    real = getattr(torch.profiler.profile, f"{moment}_trace")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.profiler.profile, f"{moment}_trace", lambda self: (interrupt(), real(self)))
        profile(forward, "torch", calls=1)
    assert not torch.autograd._profiler_enabled()
    assert calls_of(profile(forward, "torch", calls=1), "aten::addmm") == 2


@pytest.mark.parametrize("tool", ["torch", TENSORFLOW])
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


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0.05, 0.4, 0.9])
def test_stopping_a_kernels_first_profile_leaves_it_usable(delay):
    """The first one imports much of PyTorch, so these delays land in different places."""
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel()
    profiling = "speedgap.profile(lambda: x @ x, 'torch', seconds=0.05)"

    def on_output(message):
        if message["msg_type"] == "stream" and "started" in message["content"]["text"]:
            threading.Timer(delay, manager.interrupt_kernel).start()

    def run(cell):
        return client.execute_interactive(cell, output_hook=on_output, stop_on_error=False, timeout=120)[
            "content"
        ]

    try:
        run("import time, torch, speedgap\nspeedgap.profile\nx = torch.ones(4, 4)")
        # It has an end, since Python drops an interrupt that lands in a finaliser.
        run(f"print('started', flush=True)\nend = time.time() + 5\nwhile time.time() < end: {profiling}")
        reply = run(f"assert {profiling}.share('aten::mm')\ntorch.optim.Adam([x]).step()")
        assert reply["status"] == "ok", reply
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
