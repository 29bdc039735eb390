"""How far apart two arrays of finite numbers are, against what could have been wrong in them."""

import math
from collections.abc import Iterator

import numpy as np

# Elements are huge when this many powers of two lie between them and the rest.
_GAP = 6
_FEW = 0.1
# What is left where terms cancel, in units of the terms' last place.
_CANCELLATION = 16
# A larger difference among ordinary elements is never put down to the rounding of huge ones.
_MOST_NOISE = 1e-2


def rms(values: np.ndarray) -> float:
    """The root mean square, scaled so that the squares neither overflow nor vanish."""
    magnitudes = np.abs(values)
    largest = float(magnitudes.max(initial=0))
    if not 0 < largest < math.inf:
        return largest
    return largest * math.sqrt(np.square(magnitudes / largest).mean())


def relative_error(got: np.ndarray, expected: np.ndarray, atol: float = 0.0) -> float:
    """By norm. A root-mean-square difference within `atol` counts as none."""
    distance = 2 * rms(got / 2 - expected / 2)  # halves, whose difference cannot overflow
    return 0.0 if distance <= atol else distance / (rms(expected) or rms(got))


def error_beside_huge(got: np.ndarray, expected: np.ndarray, epsilon: float, atol: float) -> float:
    """The worst relative error that remains once a mask, or a few huge elements, is set aside."""
    worst = 0.0
    for huge in _huge_sets(np.maximum(np.abs(got), np.abs(expected))):
        size, spread = rms(expected[huge]), np.ptp(np.abs(expected[huge]))
        difference = rms(got[huge] - expected[huge])
        # Many varied elements that carry rounding are the tensor's substance, and the rest is what cancelled.
        if huge.mean() > _FEW and spread > _FEW * size and difference:
            continue
        noise = max(_CANCELLATION * epsilon * min(size, 1), min(_CANCELLATION * difference, _MOST_NOISE))
        worst = max(worst, relative_error(got[~huge], expected[~huge], max(atol, noise)))
    return worst


def _huge_sets(magnitudes: np.ndarray) -> Iterator[np.ndarray]:
    """The elements above each wide gap in the magnitudes, and those far above nine tenths of the others."""
    exponents = np.frexp(magnitudes[magnitudes > 0])[1]
    if not exponents.size:
        return
    lowest = int(exponents.min())
    counts = np.bincount(exponents - lowest)
    present = np.flatnonzero(counts)
    bulk = np.searchsorted(counts.cumsum(), (1 - _FEW) * exponents.size)
    for cut in {*present[:-1][np.diff(present) > _GAP], bulk + _GAP}:
        if cut < present[-1]:
            yield magnitudes >= np.ldexp(1.0, lowest + cut)
