"""The matrix-product kernel: register tiles, each finished by the map nodes that were fused after it."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack

from speedgap.engine.compiler.fusion import Kernel
from speedgap.engine.compiler.ir import Index
from speedgap.engine.compiler.loops import Nest
from speedgap.engine.compiler.schedule import CACHE_LINE
from speedgap.engine.compiler.vectors import TYPES

# While the operand that is read in vectors fits a core's own cache, results are written row after row.
_CORE_CACHE_BYTES = 400_000


def choose_tile(rows: int, vectors: int, registers: int) -> tuple[int, int]:
    """The tile, in rows and vectors, that covers the result in the fewest estimated cycles."""

    def cycles(tile: tuple[int, int]) -> float:
        def pieces(size: int, step: int) -> list[tuple[int, int]]:
            return [(size // step, step), (size % step > 0, size % step)]

        # A step is bound by its multiply-adds, its loads, or one multiply-add's latency.
        return sum(
            down * across * (max(high * wide / 2, high / 2 + wide, 4) + 0.1 * (high + wide))
            for (down, high), (across, wide) in itertools.product(
                pieces(rows, tile[0]), pieces(vectors, tile[1])
            )
        )

    tiles = itertools.product(range(1, min(rows, 14) + 1), range(1, min(vectors, 8) + 1))
    return min((t for t in tiles if t[0] * t[1] + t[1] + 2 <= registers), key=cycles)


class Product(Nest):
    def __init__(self, kernel: Kernel, lanes: int, registers: int) -> None:
        super().__init__(kernel, lanes)
        self.node = next(node for node in self.nodes if node.kind == "product")
        self.last = len(self.shape) - 1
        self.scalars, self.operand = self.node.args
        # A tile's rows lie along a dimension over which the vector operand repeats.
        repeats = [dim for dim in range(self.last) if not self.operand.strides[dim]]
        self.down = max(repeats, key=lambda dim: self.shape[dim], default=None)
        self.rows = 1 if self.down is None else self.shape[self.down]
        self.high, self.wide = choose_tile(self.rows, math.ceil(self.shape[-1] / self.width), registers)

    def write(self) -> None:
        steps = {self.last: self.wide * self.width} | ({} if self.down is None else {self.down: self.high})
        depth = math.prod(size for size, _, _ in self.node.depth)
        fits = depth * self.shape[-1] * self.operand.dtype.itemsize <= _CORE_CACHE_BYTES
        dims = [dim for dim in range(self.last) if dim != self.down] + sorted(steps, reverse=not fits)
        counts = {dim: math.ceil(self.shape[dim] / steps.get(dim, 1)) for dim in dims}
        code = self.code
        with code.loop(*self.share(math.prod(counts.values()))) as tile:
            indices: list[Index] = [0] * len(self.shape)
            for dim in reversed(dims):
                indices[dim] = code.integer("mul", code.integer("urem", tile, counts[dim]), steps.get(dim, 1))
                tile = code.integer("udiv", tile, counts[dim])
            first_row = 0 if self.down is None else indices[self.down]
            for rows in self.extents(first_row, self.rows, self.high):
                for columns in self.extents(indices[-1], self.shape[-1], steps[self.last]):
                    self.tile(indices, rows, columns)

    def extents(self, start: Index, size: int, step: int) -> Iterator[int]:
        """Emits one branch for whole tiles and one for the tile at the edge."""
        edge = size - size % step
        for test, extent in (("slt", step if edge else 0), ("sge", size % step)):
            if extent:
                with self.code.when(self.code.integer(f"icmp {test}", start, edge)):
                    yield extent

    def tile(self, indices: list[Index], rows: int, columns: int) -> None:
        code, vectors, dtype = self.code, self.vectors, self.node.out.dtype
        kind, element = vectors.type(dtype), TYPES[dtype][2]
        spans = [min(self.width, columns - start) for start in range(0, columns, self.width)]
        totals = [[code.variable(kind, "zeroinitializer") for _ in spans] for _ in range(rows)]
        self.prefetch(indices, rows, columns)
        row_stride = 0 if self.down is None else self.scalars.strides[self.down]
        with ExitStack() as nest:
            steps = [(nest.enter_context(code.loop(0, size)), a, b) for size, a, b in self.node.depth]
            scalars = self.address(self.scalars, indices, *((k, stride) for k, stride, _ in steps))
            line = self.address(self.operand, indices, *((k, stride) for k, _, stride in steps))
            loaded = [
                vectors.load(dtype, code.at(element, line, n * self.width), 1, lanes)
                for n, lanes in enumerate(spans)
            ]
            for row, row_totals in enumerate(totals):
                scalar = vectors.load(dtype, code.at(element, scalars, row * row_stride), 0, self.width)
                for vector, total in zip(loaded, row_totals, strict=True):
                    code.put(
                        kind,
                        vectors.intrinsic("fmuladd", dtype, scalar, vector, code.get(kind, total)),
                        total,
                    )
        # Passing the tile through the stack keeps the fused nodes' code to one copy.
        spill = code.variable(f"[{rows * len(spans)} x {kind}]")
        for place, total in enumerate(itertools.chain(*totals)):
            code.put(kind, code.get(kind, total), code.at(kind, spill, place))
        with code.loop(0, rows) as row:
            here = list(indices)
            if self.down is not None:
                here[self.down] = code.integer("add", indices[self.down], row)
            for column, lanes in self.chunks(columns):
                here[-1] = code.integer("add", indices[-1], column)
                place = code.affine(0, [(row, len(spans) * self.width), (column, 1)])
                self.elements(
                    here, lanes, {self.node.out.buffer: code.get(kind, code.at(element, spill, place))}
                )

    def prefetch(self, indices: list[Index], rows: int, columns: int) -> None:
        """Ask for the tensors that the fused nodes will touch, so that they arrive during the product."""
        accesses = [
            x for n in self.nodes for x in (*(() if n is self.node or n.op == "take" else n.args), n.out)
        ]
        streams = {x.key: x for x in accesses if x.buffer.kind == "bound" and x.stored == x.numel}
        if not streams or self.down is None:
            return
        with self.code.loop(0, rows) as row:
            for x in streams.values():
                for column in range(0, columns, CACHE_LINE // x.dtype.itemsize):
                    pointer = self.address(x, indices, (row, x.strides[self.down]), (column, x.strides[-1]))
                    self.code.call(
                        "void", "llvm.prefetch.p0", ("ptr", pointer), ("i32", 0), ("i32", 2), ("i32", 1)
                    )
