"""Trials leave nothing behind, and neither a signal nor another thread or process can split a step."""

import contextlib
import gc
import mmap
import os
import signal
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from twins import everything_in, run_twins

from speedgap import accelerate
from speedgap.engine import choice
from speedgap.engine.capture import trial
from speedgap.engine.capture.recorder import Recorder


@pytest.mark.parametrize(
    "change",
    [
        lambda x, weight: x.add_(weight),
        lambda x, weight: x[1:].mul_(weight[1:]),
        lambda x, weight: x.__setitem__(0, weight[0]),
        lambda x, weight: nn.functional.leaky_relu(x, 0.2, inplace=True),
    ],
)
@pytest.mark.parametrize("tracked", [False, True])
def test_an_input_changed_in_place_gets_only_the_real_calls_history(change, tracked):
    def program(wrap):
        weight, source, grads = nn.Parameter(torch.ones(3)), torch.randn(3, requires_grad=tracked), []

        @wrap
        def step(x):
            change(x, weight)
            return x * weight

        for _ in range(5):
            step(x := source * 1).sum().backward()
            grads.append([weight.grad.clone(), tracked and source.grad.clone(), x.requires_grad])
        return grads

    run_twins(program, eager_calls=None)


def test_changing_a_detached_alias_keeps_the_fast_path():
    def program(wrap):
        weight, average = nn.Parameter(torch.ones(3)), torch.zeros(3)

        @wrap
        def step():
            average.data.copy_(average.data * 0.5 + weight)

        return [step() for _ in range(6)], average, average.requires_grad

    run_twins(program)


@pytest.mark.parametrize("when", [0, 5])
@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
def test_a_hook_on_a_gradients_node_runs_once_a_call(when, register):
    def program(wrap):
        model, calls, nodes = nn.Linear(3, 1), [], []
        step = wrap(lambda x: model(x).sum().backward())
        for call in range(8):
            if call == when:
                nodes.append(torch.autograd.graph.get_gradient_edge(model.bias).node)
                getattr(nodes[0], register)(lambda *_: calls.append(1))
            step(torch.ones(3))
        return len(calls), everything_in(model)

    run_twins(program, eager_calls=6 if when else 8)


@pytest.mark.parametrize("when", [0, 5])
def test_hooks_for_saved_tensors_run_once_a_call(when):
    def program(wrap):
        model, packed = nn.Linear(3, 1), []
        step = wrap(lambda x: model(x).tanh().sum().backward())
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda x: packed.append(1) or x.detach(), lambda x: x
        )
        for call in range(8):
            with hooks if call >= when else contextlib.nullcontext():
                step(torch.ones(3))
        return len(packed)

    run_twins(program, eager_calls=8)


def test_a_schedulers_function_is_called_once_a_call():
    def program(wrap):
        model, asked = nn.Linear(3, 1), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: asked.append(n) or 1 / (1 + n))

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
            scheduler.step()

        return [step(torch.ones(3)) for _ in range(8)], asked, everything_in(model), scheduler.state_dict()

    run_twins(program)


@pytest.mark.parametrize(
    "shared",
    [
        lambda: torch.zeros(4).share_memory_(),
        lambda: torch.from_numpy(np.frombuffer(mmap.mmap(-1, 16), np.float32)),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_no_trial_writes_what_another_process_can_see(shared):
    total = shared()
    step = accelerate(lambda x: total.add_(x).sum())
    assert [step(torch.ones(4)).item() for _ in range(5)] == [4, 8, 12, 16, 20]
    assert "other processes" in step.explain().attempts[0].obstacle


def during(monkeypatch, holder, name, act):
    """Do `act` each time the engine reaches a function of its own."""
    original = getattr(holder, name)

    def acting(*args, **kwargs):
        tracing = sys.gettrace()
        sys.settrace(None)
        act()
        sys.settrace(tracing)
        return original(*args, **kwargs)

    code = acting.__code__.replace(co_filename=original.__code__.co_filename)
    monkeypatch.setattr(holder, name, type(acting)(code, globals(), closure=acting.__closure__))


def test_a_trial_leaves_global_settings_and_other_threads_warnings_alone(monkeypatch):
    def warn_elsewhere():
        thread = threading.Thread(target=warnings.warn, args=("from another thread",))
        thread.start()
        thread.join()

    def settings():
        return list(warnings.filters), gc.isenabled(), sys.gettrace(), torch.backends.cuda.flash_sdp_enabled()

    during(monkeypatch, Recorder, "_record", warn_elsewhere)
    step = accelerate(lambda x: nn.functional.scaled_dot_product_attention(x, x, x))
    with pytest.warns(UserWarning, match="another thread"):
        before = settings()
        for _ in range(4):
            step(torch.ones(1, 1, 2, 2))
        assert settings() == before
    assert step.explain().accelerated


def test_threads_that_share_a_step_lose_none_of_its_effects():
    seen, total = [], torch.zeros(())

    @accelerate
    def step(x, n):
        seen.append(n)
        return total.add_(x.sum()) * 0

    def work(first):
        for n in range(first, first + 300):
            with turn if n % 2 else contextlib.nullcontext():
                step(torch.zeros(3), n)

    turn, threads = threading.Lock(), [threading.Thread(target=work, args=(300 * k,)) for k in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen) == list(range(900))


class Training:
    def __init__(self):
        torch.manual_seed(0)
        self.model, self.begun, self.losses = nn.Linear(3, 2), 0, []
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def step(self, x):
        self.begun += 1
        self.optimizer.zero_grad()
        loss = nn.functional.dropout(self.model(x), 0.1).square().mean()
        self.losses.append(loss.item())
        loss.backward()
        self.optimizer.step()

    def progress(self):
        return self.begun, len(self.losses), int(self.optimizer.state[self.model.bias]["step"])


@pytest.fixture
def on_signal():
    previous = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError, ValueError])
@pytest.mark.parametrize(
    ("holder", "name", "steps"), [(Recorder, "_record", 2), (choice, "fuse", 2), (choice, "verify", 3)]
)
def test_a_signal_while_choosing_sees_real_state_and_is_not_swallowed(
    error, holder, name, steps, on_signal, monkeypatch
):
    training, seen = Training(), []

    def handler(*_):
        seen.append(training.progress())
        raise error

    on_signal(handler)
    during(monkeypatch, holder, name, lambda: os.kill(os.getpid(), signal.SIGUSR1))
    step = accelerate(training.step)
    with pytest.raises(error):
        for _ in range(3):
            step(torch.ones(3))
    assert seen == [training.progress()] == [(steps,) * 3]
    assert signal.getsignal(signal.SIGUSR1) is handler


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError, ValueError])
def test_an_interruption_after_any_call_of_a_replay_leaves_a_whole_step_or_none(error, device):
    training, x, outcomes = Training(), torch.ones(3), set()
    step = accelerate(training.step)
    for _ in range(4):
        step(x)
    for turn in range(1, 500):
        returns, before = iter(range(turn - 1, -1, -1)), training.progress()[0]

        def interrupt(frame, event, _, returns=returns):
            in_replay = event == "c_return" and frame.f_code.co_name == "replay"
            if in_replay and next(returns, None) == 0:
                raise error

        sys.setprofile(interrupt)
        try:
            step(x)
        except error:
            outcomes.add(training.progress()[0] - before)
        else:
            assert next(returns, None) is not None, "the interruption was swallowed"
            break
        finally:
            sys.setprofile(None)
        assert len(set(training.progress())) == 1
    assert outcomes == {0, 1} and step.explain().eager_calls == 3


def test_a_trial_runs_no_finalizer_of_the_users(monkeypatch):
    class Cycle:
        def __del__(self):
            finalized.append(1)

    def litter():
        cycle = Cycle()
        cycle.itself = cycle

    finalized, thresholds = [], gc.get_threshold()
    during(monkeypatch, trial, "_follow", litter)
    gc.set_threshold(50)
    try:
        trial.capture(lambda x: x.exp().sum(), (torch.ones(3),), {})
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert finalized == [1]
