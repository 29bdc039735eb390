import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from speedgap import Mismatch, check_equal, keras_adam
from speedgap.checks.equality import snapshot


def test_across_frameworks_and_containers():
    tf, jax = pytest.importorskip("tensorflow"), pytest.importorskip("jax")
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    got = {"a": (torch.tensor(x, requires_grad=True), tf.Variable(x)), "b": jax.numpy.asarray(x), "c": 1.5}
    assert check_equal(got, {"c": torch.tensor(1.5), "b": x.tolist(), "a": [x, x]}).error == 0


@given(st.integers(-30, 30), st.integers(1, 50), st.sampled_from([np.float32, np.float64]))
def test_the_limit_is_relative_at_any_scale(exponent, size, dtype):
    x = (np.random.default_rng(size).uniform(1, 2, size) * 10.0**exponent).astype(dtype)
    limit = 1e-4 if dtype is np.float32 else 1e-10
    assert check_equal(x * dtype(1 + limit / 2), x)
    assert check_equal(x * dtype(1 + limit * 5), x, steps=100)
    with pytest.raises(Mismatch, match="relative error"):
        check_equal(x * dtype(1 + limit * 2), x)


@pytest.mark.parametrize(
    ("got", "expected", "message"),
    [
        (np.ones((4, 1)), np.ones(4), r"shape \(4, 1\), expected \(4,\)"),
        ([1.0], [1.0, 2.0], "1 items, expected 2"),
        ({"a": 1}, {"b": 1}, "keys"),
        (None, np.ones(1), "is None"),
        (np.array([np.nan, 1]), np.ones(2), "NaN"),
        (np.array([np.inf]), np.array([-np.inf]), "infinite"),
        (np.array([10**6 + 1]), np.array([10**6]), "differs"),
        (np.array([2**60 + 1]), np.array([2**60]), "differs"),
        (np.array([1e-20]), np.zeros(1), "differs"),
        ([np.full(9, 1e6), np.ones(1)], [np.full(9, 1e6), np.full(1, 2.0)], r"result\[1\] differs"),
        ("cat", "dog", "'cat', expected 'dog'"),
    ],
)
def test_mismatches_are_named(got, expected, message):
    with pytest.raises(Mismatch, match=message):
        check_equal(got, expected)


def test_special_values_that_agree():
    x = torch.tensor([float("nan"), float("inf"), 1.0])
    assert check_equal(x, x.clone())
    assert check_equal(torch.eye(2).to_sparse(), np.eye(2, dtype=np.float32))
    assert check_equal(torch.tensor([1.001]).bfloat16(), torch.tensor([1.001])).lower_precision
    assert check_equal(np.array([1e-9]), np.zeros(1), atol=1e-8)
    assert check_equal(np.zeros((0, 2)), np.zeros((0, 2)))


def test_a_snapshot_does_not_follow_its_tensor():
    weight = torch.zeros(2)
    before = snapshot(weight)
    weight += 1
    with pytest.raises(Mismatch):
        check_equal(before, weight)


def test_unknown_objects_are_refused():
    with pytest.raises(TypeError, match="cannot compare a object"):
        check_equal(object(), object())


def test_keras_adam_follows_pytorch_where_the_stock_one_does_not():
    tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
    weight = torch.zeros(20, requires_grad=True)
    weight.grad = torch.logspace(-8, -5, 20)
    adam, matched, stock = torch.optim.Adam([weight]), keras_adam(), keras.optimizers.Adam(epsilon=1e-8)
    ours, theirs, gradient = (
        tf.Variable(tf.zeros(20)),
        tf.Variable(tf.zeros(20)),
        tf.constant(weight.grad.numpy()),
    )
    step = tf.function(lambda: matched.apply_gradients([(gradient, ours)]))
    for _ in range(5):
        adam.step()
        step()
        stock.apply_gradients([(gradient, theirs)])
    assert check_equal(ours, weight)
    with pytest.raises(Mismatch):
        check_equal(theirs, weight)
