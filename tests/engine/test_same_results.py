"""N accelerated calls leave what N eager calls leave, whatever the program does in and between them."""

import collections
import copy
import dataclasses
import logging
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from twins import everything_in, run_twins

from speedgap import accelerate
from speedgap.engine import choice
from speedgap.questions import actor

pytestmark = pytest.mark.usefixtures("device")

SCALE = 1.0


class Trainer:
    def __init__(self, make_optimizer=optim.Adam):
        self.model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 2))
        self.target = copy.deepcopy(self.model).requires_grad_(False)
        self.optimizer = make_optimizer(self.model.parameters())
        self.steps, self.weight, self.best, self.__hidden = 0, 0.5, 9.0, 0
        self.losses, self.recent, self.stats = [], collections.deque(maxlen=3), {}
        self.rng, self.memory, self.average = np.random.default_rng(0), [(1.0, 2.0)] * 4, torch.zeros(())
        self.data = torch.randn(50, 5)

    def step(self, x, extras=()):
        self.optimizer.zero_grad()
        loss = F.mse_loss(self.model(x), x[:, :2]) * self.weight * SCALE
        for extra in extras:
            loss = extra(self, loss)
        loss.backward()
        self.optimizer.step()
        return loss

    def count_privately(self, loss):
        self.__hidden += 1
        return loss / self.__hidden

    def left(self):
        python = [
            self.steps,
            self.weight,
            self.best,
            self.losses,
            list(self.recent),
            self.stats,
            self.rng.random(),
        ]
        return [
            everything_in(self.model, self.optimizer),
            dict(self.target.state_dict()),
            python,
            self.average,
        ]


def counts(self, loss):
    self.steps += 1
    return loss * min(1.0, self.steps / 10)


def decays(self, loss):
    self.weight = max(0.1, self.weight * 0.9)
    return loss


def keeps_losses(self, loss):
    self.losses.append(loss.item())
    self.recent.append(loss.detach())
    self.stats["mean"] = sum(self.losses[-3:]) / len(self.losses[-3:])
    self.average = 0.9 * self.average + 0.1 * loss.detach()
    return loss


def draws(self, loss):
    noise = torch.as_tensor(self.rng.normal(size=3), dtype=torch.float32)
    a, b = random.choice(self.memory)
    return loss * (random.random() + np.random.rand() * a + noise.abs().sum() * b)


def samples_rows(self, loss):
    rows = np.random.randint(0, len(self.data), size=4)
    start = random.randrange(40)
    return loss + self.model(self.data[rows]).mean() + self.model(self.data[start : start + 4]).mean()


def tracks_target(self, loss):
    for old, new in zip(self.target.parameters(), self.model.parameters(), strict=True):
        old.data.copy_(self.weight * new.data + (1 - self.weight) * old.data)
    return loss


def feeds_a_number_back(self, loss):
    return loss / (1 + float(loss.detach()) ** 2)


def syncs_rarely(self, loss):
    self.steps += 1
    if self.steps % 11 == 0:
        self.target.load_state_dict(self.model.state_dict())
    return loss


def branches_on_a_tensor(self, loss):
    return loss * 2 if loss > 0.6 else loss


def branches_on_chance(self, loss):
    self.losses.append(0.0)
    return loss + torch.rand(()) if random.random() < 0.15 else loss


def keeps_the_best(self, loss):
    if loss.item() < self.best:
        self.best = loss.item()
    return loss


STRAIGHT = [
    counts,
    decays,
    keeps_losses,
    draws,
    samples_rows,
    tracks_target,
    feeds_a_number_back,
    Trainer.count_privately,
]
BRANCHING = [syncs_rarely, branches_on_a_tensor, branches_on_chance, keeps_the_best]


def replace_optimizer(trainer):
    trainer.optimizer = optim.RMSprop(trainer.model.parameters(), 1e-3)


def replace_layer(trainer):
    trainer.model[1] = nn.ELU()


def replace_weight(trainer):
    trainer.model[0].weight = nn.Parameter(torch.randn(8, 5))
    replace_optimizer(trainer)


def replace_storage(trainer):
    trainer.model[3].weight.data = torch.randn(8, 2).T


def load_checkpoint(trainer):
    trainer.model.load_state_dict(trainer.target.state_dict())
    trainer.optimizer.load_state_dict(copy.deepcopy(trainer.optimizer.state_dict()))


def patch_forward(trainer):
    trainer.model[1].forward = torch.sin


CHANGES = [
    *(replace_optimizer, replace_layer, replace_weight, replace_storage, load_checkpoint, patch_forward),
    lambda t: t.model.train(not t.model.training),
    lambda t: t.model[0].requires_grad_(not t.model[0].weight.requires_grad),
    lambda t: t.optimizer.param_groups[0].update(lr=0.003, weight_decay=0.1),
    lambda t: (
        t.optimizer.param_groups[0]["params"].reverse() or t.optimizer.param_groups[0]["params"].reverse()
    ),
    lambda t: t.optimizer.state.clear(),
    lambda t: t.model.zero_grad(),
    lambda t: setattr(t, "weight", 1),
    lambda t: setattr(t.model[2], "p", 0.5),
    lambda t: setattr(t, "losses", [1.0]),
    lambda t: t.model.append(nn.Tanh()) and t.target.append(nn.Tanh()),
    lambda t: t.model[3].register_forward_hook(lambda _, __, y: y * 2),
    lambda t: t.model[3].bias.register_hook(lambda grad: -grad),
    lambda t: t.optimizer.register_step_post_hook(lambda *_: t.losses.append(7.0)),
    lambda t: nn.utils.parametrize.register_parametrization(t.model[3], "bias", nn.Tanh()),
    lambda t: torch.manual_seed(5),
    lambda t: globals().update(SCALE=0.5),
]


def training(extras=(), changes=(), calls=14, make_optimizer=optim.Adam):
    def program(wrap):
        globals().update(SCALE=1.0)
        trainer, results = Trainer(make_optimizer), []
        step = wrap(trainer.step)
        for call in range(calls):
            for change in (change for when, change in changes if when == call):
                change(trainer)
            results.append([step(torch.randn(6, 5), extras), trainer.model[3].weight.grad])
        return results, trainer.left()

    return program


@pytest.mark.parametrize("extra", STRAIGHT)
def test_side_effects_keep_the_fast_path(extra):
    run_twins(training([extra]))


@pytest.mark.parametrize("extra", BRANCHING)
def test_branches(extra):
    run_twins(training([extra], calls=60), eager_calls=25)


@pytest.mark.parametrize("change", CHANGES)
def test_changes_between_calls(change):
    run_twins(training(changes=[(6, change)]), eager_calls=None)


@pytest.mark.parametrize("change", [replace_optimizer, replace_weight, replace_storage, load_checkpoint])
def test_the_fast_path_returns_after_a_change(change):
    assert run_twins(training(changes=[(6, change)]), eager_calls=6).accelerated


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.lists(st.sampled_from(STRAIGHT + BRANCHING[1:]), max_size=4),
    st.lists(st.tuples(st.integers(0, 15), st.sampled_from(CHANGES[:-3])), max_size=3),
)
def test_random_programs(extras, changes):
    run_twins(training(extras, changes, calls=18), eager_calls=None, rtol=2e-3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "foreach": True}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}),
        (optim.SGD, {"momentum": 0.5, "dampening": 0.2, "maximize": True}),
        (optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
        (optim.Adam, {"fused": True, "lr": torch.tensor(0.01)}),
        (optim.AdamW, {"betas": (0.3, 0.9)}),
        (optim.RMSprop, {}),
        (optim.RMSprop, {"centered": True, "momentum": 0.8, "weight_decay": 0.1}),
    ],
)
def test_optimizers(kind, options):
    run_twins(training(make_optimizer=lambda weights: kind(weights, **copy.deepcopy(options))))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=20),
        lambda o: lr_scheduler.LambdaLR(o, lambda n: 0.8**n),
    ],
)
def test_a_scheduler_keeps_the_fast_path(make, inside):
    def program(wrap):
        trainer = Trainer()
        scheduler = make(trainer.optimizer)

        @wrap
        def step(x):
            trainer.step(x)
            if inside:
                scheduler.step()
            return scheduler.get_last_lr()[0], trainer.optimizer.param_groups[0]["lr"]

        rates = [(step(torch.randn(6, 5)), inside or scheduler.step()) for _ in range(12)]
        return rates, trainer.left(), scheduler.last_epoch

    run_twins(program)


@pytest.mark.parametrize("for_chains", [0, 99], ids=["in chains", "split"])
def test_the_lyapunov_agent(for_chains, monkeypatch):
    monkeypatch.setattr(choice, "_FOR_CHAINS", for_chains)

    def program(wrap):
        agent = actor.Agent()
        learn = wrap(agent.learn)
        losses = [learn(actor.transitions(128, seed, torch.get_default_device())) for seed in range(12)]
        return losses, everything_in(agent, *agent.optimizers.values())

    run_twins(program)


def test_printing_and_logging_happen_once_a_call(capsys, caplog):
    logger = logging.getLogger("training")

    def reports(self, loss):
        self.steps += 1
        print(f"step {self.steps:03}: {loss:.2f}", "{'\"\n", sep="|")
        logger.warning("step %d", self.steps)
        return loss

    run_twins(training([reports, branches_on_a_tensor]), eager_calls=10)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 56 and lines[:28] == lines[28:]
    assert caplog.messages == [f"step {n}" for n in range(1, 15)] * 2


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda x, k: x.fill_(float("nan")), ValueError),
        (lambda x, k: k.fill_(9), IndexError),
        (lambda x, k: k.fill_(-1), IndexError),
        (lambda x, k: k.zero_(), ZeroDivisionError),
        (lambda x, k: x.resize_(4, 4), RuntimeError),
    ],
)
def test_an_exception_leaves_what_it_would_have(spoil, error, device):
    if device == "cuda" and error is IndexError:
        pytest.skip("on a GPU a bad index ends the process, which test_gpu.py tests")

    def program(wrap):
        trainer, table = Trainer(), nn.Embedding(4, 5)

        @wrap
        def step(x, k):
            tracks_target(trainer, counts(trainer, 0))
            x = torch.distributions.Normal(x, 1.0, validate_args=True).sample() + table(k).detach()
            trainer.losses.append(1 / k.sum().item())
            return trainer.step(x)

        for call in range(9):
            arguments = torch.randn(6, 5), torch.randint(1, 4, (6,))
            if call == 6:
                spoil(*arguments)
                with pytest.raises(error):
                    step(*arguments)
            else:
                step(*arguments)
        return trainer.left()

    run_twins(program, eager_calls=4)


def test_other_shapes_dtypes_strides_and_modes():
    def program(wrap):
        f = wrap(lambda x, scale=2: (x * scale).sum(-1))
        base = torch.randn(8, 8)
        inputs = [
            base,
            base.T,
            base[::2],
            base[1:5],
            base.double(),
            base[0],
            base.long(),
            base[:0],
            base.half(),
            base.expand(2, 8, 8),
        ]
        results = [f(x) for x in inputs for _ in range(4)] + [f(x, scale=0.5) for x in inputs]
        tracked = f(base.clone().requires_grad_())
        with torch.inference_mode():
            inferred = [f(base).is_inference() for _ in range(5)]
        return results, [str(y.dtype) for y in results], tracked.requires_grad, inferred

    run_twins(program, eager_calls=None)


@pytest.mark.parametrize(
    "keep",
    [
        lambda y: y,
        lambda y: y[1:],
        lambda y: y.detach(),
        lambda y: y.cpu().numpy(),
        lambda y: torch.empty(0).set_(y.untyped_storage()),
    ],
)
def test_later_calls_never_overwrite_a_result(keep):
    def program(wrap):
        f = wrap(lambda x: x.exp())
        return [keep(f(torch.randn(4))) for _ in range(12)]

    run_twins(program)


@pytest.mark.only_on("cpu", "simulated")
def test_a_dropped_result_comes_back_as_new():
    f, x = accelerate(lambda x: x + 1), torch.ones(2, 2)
    for spoil in (
        torch.Tensor.t_,
        torch.Tensor.requires_grad_,
        torch.Tensor.share_memory_,
        lambda y: setattr(y, "tag", 1),
    ):
        for _ in range(5):
            y = f(x)
            assert y.is_contiguous() and not (y.requires_grad or y.is_shared() or vars(y))
            spoil(y)
            del y
    watched = [weakref.ref(f(x * n)) for n in range(6)]
    assert all(ref() is None or ref()[0, 0] == n + 1 for n, ref in enumerate(watched))


def test_aliased_arguments_and_results():
    def program(wrap):
        @wrap
        def step(a, b):
            a.add_(1)
            y = a + b
            return y, y, y[0], a

        results = [step(torch.ones(2, 2), torch.ones(2, 2)) for _ in range(5)]
        results.append(step(same := torch.ones(2, 2), same))
        for y, _, _, a in results:
            y += a
        return results

    run_twins(program, eager_calls=4)


def test_a_stale_graph_is_still_refused():
    trainer = Trainer()
    step = accelerate(trainer.step)
    for _ in range(4):
        step(torch.randn(6, 5))
    stale = trainer.model(torch.randn(6, 5)).sum()
    step(torch.randn(6, 5))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_gradients_accumulate_across_calls():
    def program(wrap):
        trainer = Trainer()
        step = wrap(lambda x: trainer.model(x).square().mean().backward())
        for call in range(30):
            step(torch.randn(6, 5))
            if call % 5 == 4:
                trainer.optimizer.step()
                trainer.optimizer.zero_grad()
        return trainer.left()

    run_twins(program, eager_calls=9)


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale: float


def test_structured_arguments_closures_and_state():
    def program(wrap):
        calls, state = 0, torch.zeros(3)

        @wrap
        def step(batch, options, *rest, array):
            nonlocal calls, state
            calls += 1
            first, *others = (x * k for k, x in enumerate(rest, 1))
            state = (
                state + batch.x * batch.scale + sum(others) + torch.from_numpy(array * 2).to(state)
            ).tanh()
            return {"state": state, "calls": calls, "batch": Batch(first, options["b"] + 1)}

        return [
            step(Batch(torch.randn(3), n / 3), {"b": n}, *torch.randn(3, 3), array=np.random.rand(3))
            for n in range(8)
        ]

    run_twins(program)


def test_threads_can_share_one_function():
    f, wrong = accelerate(lambda x: x * x.sum().item()), []

    def work(n):
        x = torch.full((3,), float(n))
        wrong.extend(y for y in (f(x) for _ in range(3000)) if y[0] != 3 * n * n)

    work(9)
    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_arrays_and_tensors_bound_as_defaults_are_read_afresh():
    def program(wrap):
        array, weight = np.ones(2), nn.Parameter(torch.ones(2), requires_grad=False)
        f = wrap(lambda x, array=array: x * weight * float((array.T * 2)[0]))
        results = [f(weight) for _ in range(5)]
        array += 1
        return results, f(weight), f(torch.zeros(2))

    run_twins(program, eager_calls=4)


def test_hand_written_descent_and_new_keys_in_order():
    def program(wrap):
        model, log = nn.Linear(3, 1), {}

        @wrap
        def step(x, n):
            model.zero_grad(set_to_none=False)
            model(x).square().mean().backward()
            for weight in model.parameters():
                weight.data -= 0.1 / n * weight.grad
            log[n], log[-n] = n, n

        for n in range(1, 9):
            step(torch.randn(4, 3), n)
        return everything_in(model), list(log)

    run_twins(program)


@pytest.mark.only_on("cpu")
def test_a_default_device_is_followed():
    def program(wrap):
        f, seen = wrap(lambda x: (x + 1, torch.ones(2).device.type)), []
        for name in ("cpu", "meta"):
            with torch.device(name):
                seen += [f(torch.ones(2, device="cpu")) for _ in range(5)]
        return seen

    run_twins(program, eager_calls=8)


def test_a_warning_is_never_dropped():
    f = accelerate(lambda x: F.mse_loss(x, x[:, :1]))
    for _ in range(6):
        with pytest.warns(UserWarning, match="target size"):
            f(torch.ones(2, 2))


def test_a_trial_inside_a_checkpoint_leaves_it_whole():
    def program(wrap):
        f, x = wrap(lambda x: x.sin().exp()), torch.randn(3, requires_grad=True)
        for _ in range(5):
            checkpoint(f, x, use_reentrant=False).sum().backward()
        return x.grad

    run_twins(program, eager_calls=None)


class Settings(dict):
    __getattr__ = dict.__getitem__


class SettingsInPython(dict):
    def __getattr__(self, name):
        return self[name]


class MirroredSettings(dict):
    def __init__(self, **values):
        super().__init__(values)
        self.__dict__ = self


@pytest.mark.parametrize("kind", [Settings, SettingsInPython, MirroredSettings])
def test_settings_that_are_dicts_are_read_afresh(kind):
    def program(wrap):
        settings, results = kind(rate=1.0), []
        f = wrap(lambda x: x * settings.rate + settings["rate"])
        for n in range(8):
            results.append(f(torch.ones(2)))
            settings["rate"] = n / 7 if n > 4 else 1.0
        return results

    run_twins(program)


def test_a_cleared_defaultdict_is_seen_as_empty():
    def program(wrap):
        totals = collections.defaultdict(float, scale=2.0)
        f = wrap(lambda x: x * totals.get("scale", 5.0))
        return [f(torch.ones(1)) for _ in range(5)], totals.clear(), f(torch.ones(1)), len(totals)

    run_twins(program, eager_calls=4)
