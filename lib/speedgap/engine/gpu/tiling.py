"""Chooses how a product's threads share its rows, its columns and its sum, by an estimate of the cycles."""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from speedgap.engine.gpu.driver import THREADS
from speedgap.engine.gpu.nests import WARP, power_of_two

_LINE, _SECTOR = 128, 32
# A thread's totals, in bytes. All of a block's must fit the 48 KiB of shared memory that every GPU offers.
_MOST_TOTAL_BYTES, _MOST_LOADED_BYTES = 160, 256
# Cycles for a load from the second-level cache, and the bytes that it gives one processor in a cycle.
_LATENCY, _BYTES_A_CYCLE = 300, 32


class Side(NamedTuple):
    """An operand: its length along the result, its strides, and the widest aligned loads along each."""

    size: int
    stride: int
    sum_stride: int
    outer_stride: int
    widest: int
    widest_along_sum: int

    def widths(self, tile: int, step: int) -> tuple[int, int]:
        """How many elements one load takes along the tile, and along the sum."""
        along_sum = math.gcd(self.widest_along_sum, step)
        return (1, along_sum) if along_sum > 1 else (math.gcd(self.widest, tile), 1)


class Problem(NamedTuple):
    rows: Side
    columns: Side
    outer: int  # how many independent products there are
    length: int  # of the innermost sum
    repeats: int  # of the sums around that, over a convolution's windows
    itemsize: int
    processors: int


class Tiling(NamedTuple):
    """A thread has `high` by `wide` totals, and takes `step` terms at a time.

    A block's threads are, slowest first: splits of the sum, `outers`, `down`, `across`, then `lanes` splits.
    """

    high: int
    wide: int
    step: int
    outers: int
    down: int
    across: int
    lanes: int

    @property
    def splits(self) -> int:
        return THREADS // (self.outers * self.down * self.across)

    def counts(self, problem: Problem) -> list[int]:
        """The blocks along the outer dimensions, the rows and the columns."""
        sizes = (problem.outer, problem.rows.size, problem.columns.size)
        spans = (self.outers, self.down * self.high, self.across * self.wide)
        return [-(-size // span) for size, span in zip(sizes, spans, strict=True)]

    def in_flight(self, problem: Problem) -> int:
        """How many steps' loads a thread can hold at once."""
        return max(1, _MOST_LOADED_BYTES // (self.step * (self.high + self.wide) * problem.itemsize))


def _touched(extent: int, moves: Iterable[tuple[int, int]], granule: int) -> int:
    """The granules that runs of `extent` bytes cover, when repeated at each (stride, count)."""
    runs = 1
    for stride, count in sorted(moves):
        if stride <= max(extent, granule):
            extent += (count - 1) * stride
        else:
            runs *= count
    return runs * -(-extent // granule)


def cycles(problem: Problem, tiling: Tiling) -> float:
    high, wide, step, outers, down, across, lanes = tiling
    size, splits = problem.itemsize, tiling.splits
    trips = -(-problem.length // (step * splits))
    room, in_warp = WARP, []
    for count in (lanes, across, down, outers, THREADS):
        in_warp.append(min(room, count))
        room //= in_warp[-1]
    cache_cycles = loads = fetched = 0.0
    for side, tile, threads, near in ((problem.rows, high, down, 2), (problem.columns, wide, across, 1)):
        stride, sum_stride, outer_stride = (size * n for n in side[1:4])
        width = math.prod(side.widths(tile, step))
        moves = [(tile * stride, in_warp[near]), (step * sum_stride, in_warp[0] * in_warp[4])]
        lines = _touched(width * size, [*moves, (outer_stride, in_warp[3])], _LINE)
        loads += tile * step / width
        cache_cycles += tile * step / width * max(lines, width * size / 4)
        moves = [
            (stride, min(side.size, tile * threads)),
            (sum_stride, problem.length),
            (outer_stride, outers),
        ]
        fetched += _SECTOR * _touched(size, moves, _SECTOR)
    issue = (high * wide * step * size / 4 + loads + 4) / 4
    # Threads of one warp that see different windows take turns.
    apart = 2 if problem.repeats > 1 and in_warp[3] > 1 else 1
    summing = THREADS / WARP * problem.repeats * trips * apart * max(cache_cycles, issue)
    # Neighbouring windows overlap, so only some of their pixels are new to a block.
    fetching = fetched * math.sqrt(problem.repeats) / _BYTES_A_CYCLE
    finishing = -(-high * wide // splits)
    results_in_line = min(across * wide, problem.columns.size, WARP)
    meeting = 2 * THREADS / WARP * high * wide + THREADS / splits * high * wide * (0.2 + 2 / results_in_line)
    waiting = _LATENCY * (problem.repeats * -(-trips // tiling.in_flight(problem)) + finishing / 3)
    waves = -(-math.prod(tiling.counts(problem)) // problem.processors)
    return waves * (max(summing, fetching) + meeting + 100) + -(-waves // 2) * (waiting + 6 * splits)


def tilings(problem: Problem) -> Iterator[Tiling]:
    def powers(most: float) -> list[int]:
        return [1 << n for n in range(min(THREADS, power_of_two(most)).bit_length())]

    sides = (problem.rows, problem.columns)
    step = max(side.widest_along_sum for side in sides)
    lane_counts = (1, 8, WARP) if any(side.sum_stride == 1 for side in sides) else (1,)
    tiles = ([n for n in (1, 2, 3, 4, 5, 6, 8, 10) if n in (1, 2, 4, 8) or not s.size % n] for s in sides)
    for high, wide in itertools.product(*tiles):
        too_large = high * wide * problem.itemsize > _MOST_TOTAL_BYTES
        if too_large or high > problem.rows.size or wide > problem.columns.size:
            continue
        threads = powers(problem.outer), powers(problem.rows.size / high), powers(problem.columns.size / wide)
        for outers, down, across in itertools.product(*threads):
            splits = THREADS // (outers * down * across)
            for lanes in {min(lanes, splits) for lanes in lane_counts} if splits else ():
                yield Tiling(high, wide, step, outers, down, across, lanes)


@cache
def choose(problem: Problem) -> Tiling:
    return min(tilings(problem), key=lambda tiling: cycles(problem, tiling))
