"""Kernels that sum products in register tiles: matrix products and convolutions."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from speedgap.engine.compiler.fusion import Kernel
from speedgap.engine.compiler.ir import Index
from speedgap.engine.compiler.loops import Nest
from speedgap.engine.compiler.products import CORE_CACHE_BYTES, choose_tile
from speedgap.engine.compiler.schedule import CACHE_LINE
from speedgap.engine.compiler.values import Value
from speedgap.engine.compiler.vectors import TYPES

# Far enough ahead in a packed operand to hide the shared cache's latency.
_PREFETCH_BYTES = 4096


class Sums(Nest):
    """A product's operands, and its loops over the summed dimensions."""

    def __init__(self, kernel: Kernel, lanes: int) -> None:
        super().__init__(kernel, lanes)
        self.node = next(node for node in self.nodes if node.kind != "map")
        self.left, self.right, *self.positions = self.node.args
        self.dtype = self.node.out.dtype

    def only_in(self, operand: Value, other: Value) -> list[int]:
        """The dimensions along which `operand` moves and nothing else does."""
        fixed = (other, *self.positions)
        return [
            d for d, stride in enumerate(operand.strides) if stride and not any(x.strides[d] for x in fixed)
        ]

    @contextmanager
    def depths(self, indices: list[Index], count: int) -> Iterator[tuple[str, str]]:
        """Loops over the first `count` summed dimensions, skipping padding; gives both addresses."""
        code, positions = self.code, iter(self.positions)
        left, right = [], []
        with ExitStack() as nest:
            for depth in self.node.depth[:count]:
                k = at = nest.enter_context(code.loop(0, depth.size))
                if window := depth.window:
                    origin = next(positions)
                    at = code.affine(
                        origin.offset, [*zip(indices, origin.strides, strict=True), (k, window.step)]
                    )
                    inside = code.integer("icmp ult", at, window.size * window.spacing)
                    aligned = code.integer("icmp eq", code.integer("urem", at, window.spacing), 0)
                    nest.enter_context(code.when(code.let(f"and i1 {inside}, {aligned}")))
                    at = code.integer("udiv", at, window.spacing)
                left.append((k, depth.left))
                right.append((at, depth.right))
            if self.node.panel:
                # Each panel holds its columns for every step of the sum, so it starts `depth` times later.
                right.append((indices[-1], self.node.depth[0].size - 1))
            yield self.address(self.left, indices, *left), self.address(self.right, indices, *right)


class Tiled(Sums):
    def __init__(self, kernel: Kernel, lanes: int, registers: int) -> None:
        super().__init__(kernel, lanes)
        self.registers = registers

    def longest_in(self, operand: Value, other: Value) -> int | None:
        return max(self.only_in(operand, other), key=lambda dim: self.shape[dim], default=None)

    def tiles(self, *sides: tuple[int | None, int]) -> Iterator[tuple[list[Index], list[int]]]:
        """Emits this part's share of the tiles, given two (dimension, step), the last changing fastest."""
        code, steps = self.code, {dim: step for dim, step in sides if dim is not None}
        dims = [dim for dim in range(len(self.shape)) if dim not in steps] + list(steps)
        counts = {dim: math.ceil(self.shape[dim] / steps.get(dim, 1)) for dim in dims}
        with code.loop(*self.share(math.prod(counts.values()))) as tile:
            indices: list[Index] = [0] * len(self.shape)
            for dim in reversed(dims):
                indices[dim] = code.integer("mul", code.integer("urem", tile, counts[dim]), steps.get(dim, 1))
                tile = code.integer("udiv", tile, counts[dim])
            for outer in self.extents(indices, *sides[0]):
                for inner in self.extents(indices, *sides[1]):
                    yield indices, [outer, inner]

    def extents(self, indices: list[Index], dim: int | None, step: int) -> Iterator[int]:
        """Emits one branch for whole tiles and one for the tile at the edge."""
        if dim is None:
            yield 1
            return
        edge = self.shape[dim] - self.shape[dim] % step
        for test, extent in (("slt", step if edge else 0), ("sge", self.shape[dim] % step)):
            if extent:
                with self.code.when(self.code.integer(f"icmp {test}", indices[dim], edge)):
                    yield extent

    def multiply_add(self, a: str, b: str, total: str) -> None:
        kind = self.vectors.type(self.dtype)
        self.code.put(
            kind, self.vectors.intrinsic("fmuladd", self.dtype, a, b, self.code.get(kind, total)), total
        )

    def load(self, pointer: str, offset: int, stride: int, lanes: int) -> str:
        return self.vectors.load(
            self.dtype, self.code.at(TYPES[self.dtype][2], pointer, offset), stride, lanes
        )

    def totals(self, rows: int, columns: int) -> list[list[str]]:
        kind = self.vectors.type(self.dtype)
        return [[self.code.variable(kind, "zeroinitializer") for _ in range(columns)] for _ in range(rows)]

    def fetch(self, pointer: str, locality: int) -> None:
        self.code.call(
            "void", "llvm.prefetch.p0", ("ptr", pointer), ("i32", 0), ("i32", locality), ("i32", 1)
        )


class Product(Tiled):
    """Reads the left operand by elements and the right by vectors. Fused map nodes finish each tile."""

    def write(self) -> None:
        last, self.down = len(self.shape) - 1, self.longest_in(self.left, self.right)
        rows, vectors = (
            1 if self.down is None else self.shape[self.down],
            math.ceil(self.shape[-1] / self.width),
        )
        high, wide = choose_tile(rows, vectors, self.registers, self.node.panel // self.width)
        sides = [(self.down, high), (last, wide * self.width)]
        depth = math.prod(depth.size for depth in self.node.depth)
        # While the right operand fits a core's own cache, results are written row after row.
        by_rows = depth * self.shape[-1] * self.dtype.itemsize <= CORE_CACHE_BYTES
        for indices, sizes in self.tiles(*(sides if by_rows else sides[::-1])):
            self.tile(indices, *(sizes if by_rows else sizes[::-1]))

    def tile(self, indices: list[Index], rows: int, columns: int) -> None:
        code, kind = self.code, self.vectors.type(self.dtype)
        spans = [min(self.width, columns - start) for start in range(0, columns, self.width)]
        totals = self.totals(rows, len(spans))
        self.prefetch(indices, rows, columns)
        row_stride = 0 if self.down is None else self.left.strides[self.down]
        with self.depths(indices, len(self.node.depth)) as (scalars, line):
            loaded = [self.load(line, n * self.width, 1, lanes) for n, lanes in enumerate(spans)]
            for ahead in range(0, self.node.panel * self.dtype.itemsize, CACHE_LINE):
                self.fetch(code.at("i8", line, _PREFETCH_BYTES + ahead), 3)
            if self.node.panel and row_stride == 1:  # the left operand is walked across its rows
                self.fetch(code.at("i8", scalars, CACHE_LINE + CACHE_LINE // 2), 2)
            for row, row_totals in enumerate(totals):
                scalar = self.load(scalars, row * row_stride, 0, self.width)
                for vector, total in zip(loaded, row_totals, strict=True):
                    self.multiply_add(scalar, vector, total)
        # Passing the tile through the stack keeps the fused nodes' code to one copy.
        spill = code.variable(f"[{rows * len(spans)} x {kind}]")
        for place, total in enumerate(itertools.chain(*totals)):
            code.put(kind, code.get(kind, total), code.at(kind, spill, place))
        with code.loop(0, rows) as done:
            here = list(indices)
            if self.down is not None:
                here[self.down] = code.integer("add", indices[self.down], done)
            for start, lanes in self.chunks(columns):
                here[-1] = code.integer("add", indices[-1], start)
                spot = code.affine(0, [(done, len(spans) * self.width), (start, 1)])
                value = code.get(kind, code.at(TYPES[self.dtype][2], spill, spot))
                self.elements(here, lanes, {self.node.out.buffer: value})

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
                    self.fetch(
                        self.address(x, indices, (row, x.strides[self.down]), (column, x.strides[-1])), 2
                    )


class Dots(Tiled):
    """Both operands are read in vectors, along the last summed dimension: a convolution's weight gradient."""

    def write(self) -> None:
        down, across = self.longest_in(self.left, self.right), self.longest_in(self.right, self.left)
        sizes = [1 if dim is None else self.shape[dim] for dim in (down, across)]
        strides = [
            (0, 0) if d is None else (x.strides[d], self.node.out.strides[d])
            for d, x in ((down, self.left), (across, self.right))
        ]

        def loads_and_steps(tile: tuple[int, ...]) -> float:
            return math.prod(math.ceil(n / t) for n, t in zip(sizes, tile, strict=True)) * max(
                sum(tile), tile[0] * tile[1] / 2, 4
            )

        options = itertools.product(*(range(1, min(size, 12) + 1) for size in sizes))
        high, wide = min(
            (t for t in options if t[0] * t[1] + t[1] + 1 <= self.registers), key=loads_and_steps
        )
        for indices, (rows, columns) in self.tiles((down, high), (across, wide)):
            totals = self.totals(rows, columns)
            with self.depths(indices, len(self.node.depth) - 1) as pointers:
                for start, lanes in self.chunks(self.node.depth[-1].size):
                    left, right = (self.code.at(TYPES[self.dtype][2], pointer, start) for pointer in pointers)
                    loaded = [self.load(right, column * strides[1][0], 1, lanes) for column in range(columns)]
                    for row, row_totals in enumerate(totals):
                        vector = self.load(left, row * strides[0][0], 1, lanes)
                        for other, total in zip(loaded, row_totals, strict=True):
                            self.multiply_add(vector, other, total)
            for row, column in itertools.product(range(rows), range(columns)):
                total = self.code.get(self.vectors.type(self.dtype), totals[row][column])
                pointer = self.address(self.node.out, indices, (row, strides[0][1]), (column, strides[1][1]))
                self.vectors.store(
                    self.dtype, self.vectors.across_lanes("add", self.dtype, total), pointer, 0, 1
                )
