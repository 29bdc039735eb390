import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from speedgap.timing.statistics import Ratio, paired_ratio

NOISES = {
    "normal": lambda rng, n: rng.normal(0, 0.2, n),
    "skewed": lambda rng, n: rng.exponential(0.3, n),
    "bursts": lambda rng, n: rng.normal(0, 0.05, n) + 2 * (rng.random(n) < 0.1),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("rounds", [3, 7, 10, 25])
def test_identical_callables_are_rarely_called_different(noise, rounds):
    rng = np.random.default_rng(0)
    drift = np.linspace(1, 3, rounds)
    runs = [paired_ratio(*(drift * np.exp(NOISES[noise](rng, rounds)) for _ in "ab")) for _ in range(1500)]
    assert np.mean([not ratio.tie for ratio in runs]) < 0.065


def test_interval_covers_the_true_ratio_and_finds_a_small_gain():
    rng = np.random.default_rng(1)
    runs = [paired_ratio(rng.lognormal(0, 0.05, 20), 1.1 * rng.lognormal(0, 0.05, 20)) for _ in range(1000)]
    assert 0.93 < np.mean([ratio.low < 1.1 < ratio.high for ratio in runs]) < 0.97
    assert np.mean([ratio.faster for ratio in runs]) > 0.99


@given(st.lists(st.tuples(*[st.floats(1e-7, 20)] * 2), min_size=3, max_size=30))
def test_swapping_the_sides_inverts_the_ratio(rounds):
    a, b = zip(*rounds, strict=True)
    forward, backward = paired_ratio(a, b), paired_ratio(b, a)
    assert forward.low <= forward.estimate <= forward.high
    assert (forward.estimate, forward.low) == pytest.approx((1 / backward.estimate, 1 / backward.high))


def test_words():
    assert Ratio(2, 1.9, 2.1).words() == "2.00× faster than"
    assert Ratio(0.5, 0.4, 0.6).words() == "2.00× slower than"
    assert Ratio(1.3, 0.9, 1.8).words() == Ratio(1.01, 1.005, 1.015).words() == "tied with"
