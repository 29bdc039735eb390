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


@given(
    st.sampled_from([-1e4, -1e9, 1e30, float(np.finfo(np.float32).min)]),
    st.sampled_from([0.002, 0.5, 0.98]),
    st.sampled_from([1e-2, 1.0, 10.0]),
    st.booleans(),
)
def test_a_mask_hides_no_error_and_raises_no_alarm(fill, share, scale, fill_is_rounded):
    scores = (scale * np.random.default_rng(0).normal(size=1000)).astype(np.float32)
    mask = np.arange(1000) < 1000 * share
    expected = np.where(mask, np.float32(fill), scores)
    fill = np.nextafter(np.float32(fill), np.float32(0)) if fill_is_rounded else np.float32(fill)
    assert check_equal(np.where(mask, fill, scores * np.float32(1 + 1e-6)), expected)
    for wrong in [-scores] if fill_is_rounded else [-scores, scores * np.float32(1.002)]:
        with pytest.raises(Mismatch):
            check_equal(np.where(mask, fill, wrong), expected)


@pytest.mark.parametrize("huge", [[3e7, -8e9, 2e8], np.logspace(1, 12, 40)])
def test_a_few_huge_elements_of_any_sizes_hide_no_error(huge):
    ordinary = np.random.default_rng(0).normal(size=1000)
    expected = np.concatenate([huge, ordinary]).astype(np.float32)
    got = np.concatenate([np.multiply(huge, 1 + 2e-7), ordinary[::-1]]).astype(np.float32)
    with pytest.raises(Mismatch, match="beside its huge elements"):
        check_equal(got, expected)


@given(st.integers(0, 1000), st.integers(2, 40), st.sampled_from([1e-6, 1.0, 300.0]))
def test_what_cancels_to_rounding_is_no_alarm(seed, size, scale):
    a, b = torch.randn(2, size, size, generator=torch.Generator().manual_seed(seed))
    rotation = torch.linalg.qr(a).Q
    formulas = [
        lambda a, b, q: scale * q.T @ q,
        lambda a, b, q: torch.cat([a - a.mean(0), b]).mul(scale).reshape(2, size, size).sum(1),
        lambda a, b, q: (scale * a @ b).sum(0),
        lambda a, b, q: (a @ b).softmax(1),
        lambda a, b, q: (a @ b).relu() ** 4,
    ]
    for formula in formulas:
        assert check_equal(formula(a, b, rotation), formula(a.double(), b.double(), rotation.double()))


@pytest.mark.parametrize("factor", [0, -1, 2, 1.1])
def test_large_weights_do_not_hide_a_small_update(factor):
    weights, update = np.random.default_rng(0).normal(size=(2, 100)).astype(np.float32) * [[100], [1e-3]]
    start = (weights.astype(np.float32),) * 2
    expected, right, wrong = ((weights + x * update).astype(np.float32) for x in (1, 1.001, factor))
    assert check_equal(right, expected, start=start)
    with pytest.raises(Mismatch, match="in its update"):
        check_equal(wrong, expected, start=start)


@given(st.integers(2**20, 2**70), st.sampled_from([{}, {"rtol": 0.1, "atol": 5}]))
def test_integers_are_exact_against_anything(number, options):
    assert check_equal(number, number, **options) and check_equal(int(float(number)), float(number))
    for other in (number + 1, float(number - 1), np.float32(number - 1)):
        if int(other) != number:
            with pytest.raises(Mismatch, match="exact"):
                check_equal(other, number, **options)


def test_nothing_but_nan_shows_nothing():
    with pytest.raises(Mismatch, match="all NaN"):
        check_equal([np.full(3, np.nan), float("nan")], [np.full(3, np.nan), float("nan")])


def test_float64_from_float32_is_held_to_float32s_limit():
    x = np.random.default_rng(0).normal(size=50).astype(np.float32)
    got, expected = (x * np.float32(1 + 1e-6)).astype(float), x.astype(float)
    assert check_equal(got, expected) and check_equal(got / 3, expected / 3, precision="float32")
    with pytest.raises(Mismatch):
        check_equal(got / 3, expected / 3)
