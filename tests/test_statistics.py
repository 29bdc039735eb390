import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from speedgap.timing.results import Comparison, Timing
from speedgap.timing.statistics import Ratio, as_printed, paired_ratio, unpaired_ratio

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


def printed_seconds(text):
    number, unit = text.replace(",", "").split()
    return float(number) * {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}[unit]


samples = st.lists(st.floats(1e-8, 2000), min_size=3, max_size=15).map(tuple)


@given(samples, samples, samples)
def test_every_printed_ratio_is_the_quotient_of_the_printed_times(a, b, c):
    timings = Timing("a", "verified", "", a), Timing("b", "verified", "", b)
    result = Comparison((*timings, Timing("c", "verified", "", c, builds_on="b")), threads=1)
    table = result.table()
    rows = {row[0]: dict(zip(table.header, row, strict=True)) for row in table.rows}
    times = {name: printed_seconds(row["Median"]) for name, row in rows.items()}
    for name, over, column in ("b", "a", "Speed-up (95%)"), ("c", "b", "This change alone"):
        quotient = times[over] / times[name]
        printed = float(rows[name][column].split("×")[0].replace(",", ""))
        # A quotient such as 1.125 may be rounded either way.
        assert printed in {as_printed(quotient * (1 + nudge)) for nudge in (-1e-12, 1e-12)}
        for ratio in result.speedup(name, over), unpaired_ratio(result[name].samples, result[over].samples):
            assert ratio.low <= ratio.estimate <= ratio.high
            assert ratio.estimate == pytest.approx(quotient, rel=1e-12)


def test_a_tie_is_never_recommended():
    def comparison(**variants):
        timings = (
            Timing(name, "verified", "", tuple(seconds), builds_on=base)
            for name, (base, *seconds) in variants.items()
        )
        return Comparison(tuple(timings), threads=1)

    posted, fixed = (None, 9, 9, 9), ("posted", 3, 3.1, 2.9)
    assert comparison(posted=posted, erratic=("posted", 1, 5, 12)).recommended() is None
    assert comparison(posted=posted, fixed=fixed, more=("fixed", 2.9, 2.8, 3.1)).recommended() == "fixed"
    assert comparison(posted=posted, fixed=fixed, rival=("posted", 2.9, 2.8, 3.1)).winner is None
    clear = comparison(posted=posted, fixed=fixed, more=("fixed", 1, 1, 1))
    assert (clear.recommended(), clear.recommended(["posted", "fixed"])) == ("more", "fixed")
    assert Ratio(12.7, 5.5, 30).rough and not Ratio(12.7, 12, 13).rough
