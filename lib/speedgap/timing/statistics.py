"""Speed ratios with their uncertainty."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from speedgap.display import significant

# Identical code can differ this much for a whole run, through memory alignment alone.
TIE_MARGIN = 1.02
# Noise comes in bursts, so this share of the rounds is set aside at each end.
_TRIM = 0.2
# Below this, trimming leaves too few degrees of freedom to keep the interval's coverage.
_FEWEST_ROUNDS_TO_TRIM = 10
_ROUGH_WIDTH = 1.5


def as_printed(value: float) -> float:
    return float(f"{value:.3g}")


def reported_time(seconds: Sequence[float]) -> float:
    """The median, to the digits that are printed, so that a reader's own division gives our ratio."""
    return as_printed(statistics.median(seconds))


@dataclass(frozen=True)
class Ratio:
    """How many times faster one variant is than another: the quotient of their times, in a 95% interval."""

    estimate: float
    low: float
    high: float

    @property
    def faster(self) -> bool:
        return self.low > 1 and self.estimate > TIE_MARGIN

    @property
    def slower(self) -> bool:
        return self.high < 1 and self.estimate < 1 / TIE_MARGIN

    @property
    def tie(self) -> bool:
        return not (self.faster or self.slower)

    @property
    def rough(self) -> bool:
        """Whether the interval is too wide for the estimate to be quoted without it."""
        return self.high > _ROUGH_WIDTH * self.low

    def words(self) -> str:
        """A phrase to put between two names: "2.10× faster than", "tied with" or "1.30× slower than"."""
        if self.tie:
            return "tied with"
        if self.faster:
            return f"{significant(self.estimate)}× faster than"
        return f"{significant(1 / self.estimate)}× slower than"

    def __str__(self) -> str:
        interval = f"{significant(self.low)}–{significant(self.high)}"
        return f"{significant(self.estimate)}× ({interval}){' tie' if self.tie else ''}"


def _trimmed(logs: np.ndarray) -> tuple[float, float, int]:
    """The trimmed mean, its squared standard error by Tukey and McLaughlin, and its degrees of freedom."""
    logs, rounds = np.sort(logs), len(logs)
    cut = int(_TRIM * rounds) if rounds >= _FEWEST_ROUNDS_TO_TRIM else 0
    kept = logs[cut : rounds - cut]
    winsorised = np.clip(logs, kept[0], kept[-1])
    return kept.mean(), rounds * winsorised.var() / (len(kept) * (len(kept) - 1)), len(kept) - 1


def _ratio(quotient: float, centre: float, variance: float, freedom: float) -> Ratio:
    """The t interval around a mean of logarithms, widened where needed to hold the quotient of the times."""
    from scipy.special import stdtrit

    reach = stdtrit(freedom, 0.975) * math.sqrt(variance)
    return Ratio(quotient, min(quotient, math.exp(centre - reach)), max(quotient, math.exp(centre + reach)))


def paired_ratio(seconds: Sequence[float], baseline_seconds: Sequence[float]) -> Ratio:
    """The interval is from the log ratios of the rounds that both ran, which cancels the drift they met."""
    shared = min(len(seconds), len(baseline_seconds))
    logs = np.log(baseline_seconds[:shared]) - np.log(seconds[:shared])
    return _ratio(reported_time(baseline_seconds) / reported_time(seconds), *_trimmed(logs))


def unpaired_ratio(seconds: Sequence[float], baseline_seconds: Sequence[float]) -> Ratio:
    """For samples of separate runs. The interval is from Yuen's test on their logarithms."""
    ours, theirs = _trimmed(np.log(seconds)), _trimmed(np.log(baseline_seconds))
    variance, spread = ours[1] + theirs[1], sum(side[1] ** 2 / side[2] for side in (ours, theirs))
    quotient = reported_time(baseline_seconds) / reported_time(seconds)
    return _ratio(quotient, theirs[0] - ours[0], variance, variance**2 / spread if spread else 1)
