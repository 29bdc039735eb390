"""Decides who runs in each round, so that the time goes where the intervals are wide."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from speedgap.timing.results import Comparison

Pair = tuple[str, str]

FEWEST_ROUNDS, _USUAL_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 7, 200
# Settling and warming up, which each turn spends besides its block.
_TURN_OVERHEAD_SECONDS = 0.025
# An interval's high end over its low end, at which more rounds would tell a reader nothing.
_NARROW, _NARROW_FOR_THE_PRICE = 1.04, 1.1


@dataclass(frozen=True)
class _Claim:
    """A pair runs for `fewest` rounds, and up to `most` while its interval is wider than `width`."""

    pair: Pair
    fewest: int
    most: int
    width: float


class Budget:
    """All variants run the common rounds. One that then leaves never returns, so samples pair by position."""

    def __init__(
        self, blocks: dict[str, float], seconds: float, rounds: int | None, headline_seconds: float
    ) -> None:
        self.blocks, self.seconds, self.headline_seconds = blocks, seconds, headline_seconds
        self.exact = rounds is not None
        self.common_rounds = rounds or max(self._fewest(blocks), self._affordable(blocks, seconds / 2))
        self.claims: list[_Claim] = []

    def plan(self, so_far: Comparison, headline: Iterable[tuple[str | None, str | None]]) -> None:
        """Share out the rounds that follow the common ones."""
        for name, over in headline:
            if name and over and so_far.ratio(name, over):
                most = self._affordable((name, over), self.headline_seconds)
                self.claims.append(_Claim((name, over), _USUAL_FEWEST_ROUNDS, most, _NARROW_FOR_THE_PRICE))
        for pair in () if self.exact else _pairs_of_interest(so_far):
            self.claims.append(
                _Claim(pair, self._fewest(pair), self._affordable(pair, self.seconds), _NARROW)
            )

    def next_round(self, so_far: Comparison) -> list[str]:
        def is_open(claim: _Claim) -> bool:
            ratio, rounds = so_far.ratio(*claim.pair), len(so_far[claim.pair[0]].samples)
            if ratio is None or claim.pair[0] == claim.pair[1]:
                return False
            return rounds < claim.fewest or (rounds < claim.most and ratio.high > claim.width * ratio.low)

        self.claims = list(filter(is_open, self.claims))
        return list(dict.fromkeys(name for claim in self.claims for name in claim.pair))

    def _turn(self, names: Iterable[str]) -> float:
        blocks = [self.blocks[name] for name in names]
        return sum(blocks) / max(1, len(blocks)) + _TURN_OVERHEAD_SECONDS

    def _fewest(self, names: Iterable[str]) -> int:
        """Slow calls may overrun the budget tenfold to get a usable interval."""
        return max(FEWEST_ROUNDS, min(_USUAL_FEWEST_ROUNDS, int(10 * self.seconds / self._turn(names))))

    def _affordable(self, names: Iterable[str], seconds: float) -> int:
        return min(_MOST_ROUNDS, round(seconds / self._turn(names)))


def _pairs_of_interest(so_far: Comparison) -> list[Pair]:
    """The table's ratios, and those that decide the order of the variants."""
    pairs = [(t.name, over) for t in so_far.timings for over in (so_far.timings[0].name, t.builds_on) if over]
    pairs += pairwise(timing.name for timing in so_far.ranking())
    return [pair for pair in pairs if so_far.ratio(*pair)]
