"""Python that hides state or effects from a capture. Each step is followed rightly, or runs eagerly."""

import collections
import contextlib
import ctypes
import dataclasses
import enum
import functools
import io
import threading
import types
import typing
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from twins import run_twins

COUNT = 0
FOLLOWED, REFUSED = [], []


def followed(case):
    FOLLOWED.append(case)


def refused(case):
    REFUSED.append(case)


def box():
    return types.SimpleNamespace(value=1.0)


def setter(holder, name="value"):
    return lambda value: setattr(holder, name, value)


# Each case returns a step, and a function that changes what the step depends on.


@followed
def singleton_by_metaclass():
    class Singleton(type):
        def __call__(cls):
            return only

    class Config(metaclass=Singleton):
        pass

    only = box()
    return lambda x: x * Config().value, setter(only)


@followed
def property_of_a_metaclass():
    state = box()

    class Meta(type):
        rate = property(lambda cls: state.value)

        def __getattr__(cls, name):
            return state.value * 2

    class Config(metaclass=Meta):
        rate = 7.0

    return lambda x: x * Config.rate + getattr(Config, "other", 0.0), setter(state)


@followed
def data_descriptor_over_a_field():
    class Capped:
        def __get__(self, owner, kind=None):
            return min(self.limit, 3.5)

        def __set__(self, owner, value):
            self.limit = value + 1

    class Holder:
        rate = Capped()

    holder = Holder()
    holder.rate, vars(holder)["rate"] = 1.0, 99.0
    return lambda x: x * holder.rate, setter(holder, "rate")


@followed
def descriptor_that_is_set_in_the_step():
    class Doubling:
        def __set__(self, owner, value):
            owner.total = owner.total + 2 * value

    class Holder:
        total, add = 0.0, Doubling()

    holder = Holder()

    def step(x):
        holder.add = 1.0
        return x * holder.total

    return step, setter(holder, "total")


@followed
def class_property():
    class ClassProperty:
        def __get__(self, instance, owner):
            return owner.value

    class Config:
        value, rate = 1.0, ClassProperty()

    return lambda x: x * Config.rate, setter(Config)


@followed
def decorator_that_is_a_class():
    class Counted:
        def __init__(self, function):
            self.function, self.calls = function, 0

        def __get__(self, instance, owner):
            self.calls += 1
            return functools.partial(self.function, self.calls)

        def __call__(self, *args):
            raise NotImplementedError

    class Model:
        @Counted
        def scale(calls, x):
            return x * calls

    model = Model()
    return lambda x: model.scale(x), lambda value: None


@followed
def data_of_a_thread():
    local = threading.local()
    local.value = 1.0
    return lambda x: x * getattr(local, "value", 0.5), setter(local)


@followed
def weak_proxy():
    class Holder:
        value = 1.0

    holder = Holder()
    proxy = weakref.proxy(holder)
    return lambda x: x * getattr(proxy, "value", 0.5), setter(holder)


@followed
def module_with_a_fallback():
    module, state = types.ModuleType("settings"), box()
    module.__getattr__ = lambda name: state.value
    return lambda x: x * getattr(module, "rate", 0.5), setter(state)


@followed
def switch_of_pytorchs():
    def change(value):
        torch.backends.cudnn.benchmark = value == 2

    return lambda x: x * (2 if torch.backends.cudnn.benchmark else 1), change


@followed
def truth_of_a_c_object():
    flag = ctypes.c_bool(True)
    return lambda x: x * (2 if flag else 1), lambda value: setattr(flag, "value", value != 2)


@followed
def number_with_attributes():
    class Rate(float):
        pass

    rate = Rate(2)
    rate.value = 1.0
    return lambda x, rate=rate: x * rate.value, setter(rate)


@followed
def method_shadowed_on_a_record():
    @dataclasses.dataclass
    class Config:
        def rate(self):
            return 1.0

    config, others = Config(), {2.0: lambda: 2.0, 3.0: lambda: 3.0}
    return lambda x: x * config.rate(), lambda value: vars(config).update(rate=others[value])


@followed
def list_bound_by_partial():
    rows = [0, 1]
    return functools.partial(lambda rows, x: x[rows] * 2, rows), lambda value: rows.__setitem__(0, int(value))


@followed
def list_in_a_default_tuple():
    sizes = [1, 3]

    def change(value):
        sizes[:] = int(value), 4 - int(value)

    return lambda x, options=(sizes,): x.split(options[0])[0] * 2, change


@followed
def list_on_a_stock_module():
    layer = nn.Identity()
    layer.columns = [0, 1]
    return lambda x: x[(layer.columns,)] + 1, lambda value: layer.columns.__setitem__(1, int(value))


@followed
def list_default_that_the_step_changes():
    def step(x, recent=[0.0, 0.0]):  # noqa: B006
        recent[0] = recent[0] + 1
        return x * sum(value for value in recent)

    return step, lambda value: None


@followed
def text_of_a_bound_list():
    items = [1.0]
    return lambda x, items=items: (x + 1, "%s" % (items,)), items.append  # noqa: UP031


@followed
def numbers_of_tensors_in_text():
    def step(x):
        total = (x > 0).sum()
        return "%d of %s" % (total, "four"), "{:.1f}".format(x.sum()), f"{total}"  # noqa: UP031, UP032

    return step, lambda value: None


@followed
def builtin_pow_keeps_the_gradient():
    weight = nn.Parameter(torch.tensor(0.5))

    def step(x):
        return torch.autograd.grad(weight * x.sum() + pow(torch.relu(weight - 1), 2), weight)

    return step, lambda value: weight.data.fill_(value)


@followed
def global_declared_in_another_branch():
    globals()["COUNT"] = 0

    def step(x, reset=False):
        if reset:
            global COUNT
        COUNT += 1
        return x * COUNT

    return step, lambda value: None


@followed
def nonlocal_that_is_not_bound_yet():
    globals()["COUNT"] = 0

    def step(x):
        def define():
            nonlocal COUNT
            COUNT = 3

        if x is None:
            COUNT = 0
        define()
        return x * COUNT, read_count()

    return step, lambda value: globals().update(COUNT=int(value))


def read_count():
    return COUNT


@followed
def narrow_integers_and_a_growing_number():
    state = types.SimpleNamespace(value=100)

    def step(x):
        levels = (x.abs() * 50).to(torch.uint8)
        return levels / state.value, levels.int() < state.value

    return step, lambda value: setattr(state, "value", int(value) * 128)


@followed
def sign_of_zero():
    state = types.SimpleNamespace(value=0.0)
    return lambda x: 1 / torch.full_like(x, state.value) > 0, lambda value: setattr(state, "value", -0.0)


@followed
def context_manager_in_python():
    state = box()

    class Doubled:
        def __enter__(self):
            state.value *= 2

        def __exit__(self, *error):
            state.value -= 1

    def step(x):
        with Doubled():
            return x * state.value

    return step, setter(state)


@followed
def enumerations_and_named_tuples():
    Mode = enum.IntEnum("Mode", "ONE TWO THREE")
    Pair = collections.namedtuple("Pair", "left right")
    state = types.SimpleNamespace(mode=Mode.ONE, pair=Pair(1.0, 2.0))

    def step(x):
        made = Pair(x, state.pair.right)
        return made.left * made.right * state.mode.value * (state.mode in (Mode.ONE, Mode.THREE))

    return step, lambda value: vars(state).update(mode=Mode(int(value)), pair=Pair(0.0, value))


@followed
def tensor_method_of_the_users(monkeypatch):
    state = box()
    monkeypatch.setattr(torch.Tensor, "scaled", lambda self: self * state.value, raising=False)
    return lambda x: x.scaled(), setter(state)


@refused
def patched_function_of_pytorchs(monkeypatch):
    calls, original = [], nn.Module.__call__

    @functools.wraps(original)
    def counting(self, *args):
        calls.append(1)
        return original(self, *args)

    monkeypatch.setattr(nn.Module, "__call__", counting)
    layer = nn.Tanh()
    return lambda x: layer(x) * len(calls), lambda value: None


@followed
def list_that_comes_to_hold_tensors():
    history, total = [1.0], torch.zeros(())

    def step(x):
        total.add_(x.sum())
        return x + 1, f"{history}".count("-")

    return step, lambda value: history.append(total)


@followed
def array_that_comes_to_share_a_tensors_memory():
    total, state = torch.zeros(4), types.SimpleNamespace(array=np.zeros(4, np.float32))

    def step(x):
        total.add_(x)
        return x * float(state.array.sum())

    return step, lambda value: setattr(state, "array", total.numpy())


@followed
def array_of_objects():
    names = np.array(["cat", "dog"], dtype=object)
    return lambda x: names[(x > 0).long().tolist()].tolist(), lambda value: names.__setitem__(0, str(value))


@refused
def text_of_a_tensor():
    return lambda x: "%s" % x.sum().long(), lambda value: None  # noqa: UP031


@refused
def text_of_a_tensor_by_format():
    return lambda x: "{!r} {}".format(x.sum(), x[:1]), lambda value: None  # noqa: UP032


@refused
def text_of_a_stored_tensor():
    history = []

    def step(x):
        history.append(x.sum())
        return f"{history[-1:]}"

    return step, lambda value: None


@refused
def stored_tensors_turned_into_one():
    history = collections.deque([torch.zeros(())], maxlen=2)

    def step(x):
        history.append(x.sum())
        return torch.tensor(history)

    return step, lambda value: None


@refused
def list_changed_through_where_it_was_stored():
    history = []

    def step(x):
        row = []
        history.append(row)
        history[-1].append(1.0)
        return x * len(row)

    return step, lambda value: None


@refused
def index_that_is_a_list_of_tensors():
    return lambda x: x[[x.argmax(), x.argmin()],], lambda value: None


@refused
def lengths_read_inside_pytorch():
    lengths, targets = torch.tensor([2], dtype=torch.int32), torch.tensor([[1]])

    def step(x):
        scores = (x[:, None, None] * torch.arange(3.0)).log_softmax(2)
        return F.ctc_loss(scores, targets, lengths, lengths.clamp(max=1))

    return step, lambda value: lengths.fill_(int(value) + 1)


@refused
def places_to_split_at():
    places = torch.tensor([1])
    return lambda x: x.tensor_split(places)[0].sum(), lambda value: places.fill_(int(value))


@refused
def array_read_after_its_tensor_is_written():
    array = np.zeros(4, np.float32)
    tensor = torch.from_numpy(array)

    def step(x):
        tensor.add_(x)
        return x * float(array[0])

    return step, lambda value: None


@refused
def expanded_tensor_that_is_changed():
    rows = torch.zeros(4).expand(2, 4)
    return lambda x: rows.fill_(2) + x, lambda value: None


@refused
def array_given_for_a_result():
    array, out = np.ones(4), np.zeros(4)

    def step(x):
        np.cumsum(array + out, 0, None, out)
        return x * float(out[-1])

    return step, lambda value: None


@refused
def data_assigned_by_pytorch():
    weights = [nn.Parameter(torch.zeros(4), requires_grad=False)]

    def step(x):
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights) + x, weights)
        return weights[0] * 1

    return step, lambda value: None


@refused
def setattr_of_a_dataclass():
    state = box()

    @dataclasses.dataclass
    class Scaled:
        x: torch.Tensor

        def __setattr__(self, name, value):
            object.__setattr__(self, name, value * state.value)

    return lambda x: Scaled(x).x, setter(state)


@refused
def default_of_a_named_tuple():
    rates = [1.0]

    class Options(typing.NamedTuple):
        scales: list = rates

    return lambda x: x * Options().scales[0], lambda value: rates.__setitem__(0, value)


@refused
def operator_of_the_users_on_the_right():
    class Scale:
        value = 1.0

        def __rmul__(self, other):
            return other * self.value

    scale = Scale()
    return lambda x: x * scale, setter(scale)


@refused
def index_of_the_users():
    class Position:
        value = 1.0

        def __index__(self):
            return int(self.value)

    position = Position()
    return lambda x: x[position] * 2, setter(position)


@refused
def text_that_formats_itself():
    state = box()

    class Label(str):
        def __format__(self, _):
            state.value += 1
            return "label"

    label = Label()
    return lambda x: (f"{label}", x * state.value), setter(state)


@refused
def protocol_that_looks_at_attributes():
    @typing.runtime_checkable
    class Scaled(typing.Protocol):
        scale: float

    class Holder:
        pass

    holder = Holder()
    return lambda x: x * (1 + isinstance(holder, Scaled)), setter(holder, "scale")


@refused
def iterator_given_by_keyword():
    numbers = iter(range(100))
    return lambda x: x * next(enumerate(iterable=numbers))[1], lambda value: None


@refused
def set_filled_from_outside():
    names = {"a"}

    def step(x):
        seen = set()
        seen.update(names)
        return x * len(seen)

    return step, lambda value: names.add(str(value))


@refused
def attribute_set_on_a_threads_data():
    local = threading.local()
    local.value = 0.0

    def step(x):
        local.value += 1
        return x * local.value

    return step, setter(local)


@refused
def switch_set_in_the_step(monkeypatch):
    kind = torch.distributions.Distribution
    monkeypatch.setattr(kind, "_validate_args", True)

    def step(x):
        kind.set_default_validate_args(False)
        return x + 1

    def change(value):
        assert not kind._validate_args
        kind.set_default_validate_args(True)

    return step, change


@followed
def callback_inside_a_stock_layer():
    layer, calls = nn.TransformerEncoderLayer(4, 2, 8, 0.0).requires_grad_(False), []

    def counting(forward, *args, **kwargs):
        calls.append(1)
        return forward(*args, **kwargs)

    layer.self_attn.forward = functools.partial(counting, layer.self_attn.forward)
    return lambda x: (layer(x[None]), len(calls)), lambda value: None


def twins_of(case, monkeypatch, **options):
    def program(wrap):
        with monkeypatch.context() as patch:
            step, change = case(*[patch] * case.__code__.co_argcount)
            step, results = wrap(step), []
            for call in range(9):
                if call in (5, 7):
                    change(2.0 if call == 5 else 3.0)
                results.append(step(torch.randn(4)))
            return results

    return run_twins(program, **options)


@pytest.mark.parametrize("case", FOLLOWED)
def test_it_is_followed(case, monkeypatch):
    explanation = twins_of(case, monkeypatch, eager_calls=7)
    assert not explanation.attempts[0].is_eager, explanation


@pytest.mark.parametrize("case", REFUSED)
def test_it_is_refused_at_the_users_line(case, monkeypatch):
    attempt = twins_of(case, monkeypatch, eager_calls=9).attempts[0]
    assert attempt.obstacle and attempt.where.startswith("test_python_semantics.py:"), attempt


def test_printing_follows_a_redirection_inside_the_step():
    def program(wrap):
        inner, outer = io.StringIO(), io.StringIO()

        @wrap
        def step(x):
            with contextlib.redirect_stdout(inner):
                print("inner")
            print("outer")
            return x + 1

        with contextlib.redirect_stdout(outer):
            results = [step(torch.ones(1)) for _ in range(6)]
        return results, inner.getvalue(), outer.getvalue()

    run_twins(program, eager_calls=None)
