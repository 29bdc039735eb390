"""GPU kernels that sum products: matrix products, convolutions and their weight gradients.

Each thread keeps a tile of totals and reads its operands through the cache. The totals then meet in shared
memory, from where the fused map nodes finish them.
"""

import itertools
import math
from collections.abc import Collection

from speedgap.engine.compiler.fusion import Kernel
from speedgap.engine.compiler.ir import Index
from speedgap.engine.compiler.tiles import Sums
from speedgap.engine.compiler.values import Buffer, Value
from speedgap.engine.compiler.vectors import TYPES
from speedgap.engine.gpu import tiling
from speedgap.engine.gpu.driver import THREADS
from speedgap.engine.gpu.nests import WARP, BlockNest
from speedgap.engine.trace import ALIGNMENT


class Product(BlockNest, Sums):
    def __init__(self, kernel: Kernel, flags: Collection[Buffer], processors: int) -> None:
        super().__init__(kernel, flags, processors)
        own = [
            max(self.only_in(*pair), default=-1)
            for pair in ((self.left, self.right), (self.right, self.left))
        ]
        # The operand whose dimension is further in gives the columns. One without a dimension has -1.
        self.order = (0, 1) if own[0] <= own[1] else (1, 0)
        self.dims = [own[operand] for operand in self.order]
        self.outer = [dim for dim in range(len(self.shape)) if dim not in self.dims]
        *windows, last = self.node.depth
        self.problem = tiling.Problem(
            self.side(self.order[0], self.dims[0]),
            self.side(self.order[1], self.dims[1]),
            math.prod(self.shape[dim] for dim in self.outer),
            last.size,
            math.prod(math.ceil(d.size / d.window.spacing) if d.window else d.size for d in windows),
            self.dtype.itemsize,
            processors,
        )
        self.tiling, self.element = tiling.choose(self.problem), TYPES[self.dtype][0]

    def side(self, operand: int, dim: int) -> tiling.Side:
        x: Value = self.node.args[operand]
        *windows, last = [(depth.size, (depth.left, depth.right)[operand]) for depth in self.node.depth]
        axes = [*zip(self.shape, x.strides, strict=True), *windows, last]
        size, stride = axes[dim] if dim >= 0 else (1, 0)

        def widest(axis: int) -> int:
            others = [step for n, (length, step) in enumerate(axes) if n != axis and length > 1]
            usable = axis >= 0 and axes[axis][1] == 1 and x.buffer.aligned
            return math.gcd(ALIGNMENT // x.dtype.itemsize, axes[axis][0], x.offset, *others) if usable else 1

        outer_stride = x.strides[self.outer[-1]] if self.outer else 0
        if operand and self.outer and any(position.strides[self.outer[-1]] for position in self.positions):
            outer_stride = windows[-1][1]
        return tiling.Side(size, stride, last[1], outer_stride, widest(dim), widest(len(axes) - 1))

    def write(self) -> None:
        plan = self.tiling
        self.blocks = math.prod(plan.counts(self.problem))
        # Each total has a row of slots, one a thread. The padding spreads a warp's reads over the banks.
        self.pitch = THREADS + (1 if plan.lanes > 1 else min(8, max(1, WARP // plan.wide)))
        self.shared_bytes = plan.high * plan.wide * self.pitch * self.dtype.itemsize
        with self.section():
            self.multiply()
        totals_a_thread = plan.high * plan.wide // plan.splits
        width = self.widest(math.gcd(plan.wide, self.shape[-1])) if self.dims[1] == len(self.shape) - 1 else 1
        with self.section(width if totals_a_thread >= 2 else 1):
            self.finish()

    def corner(self, outer: Index, down: Index, across: Index) -> tuple[list[Index], list[Index], Index]:
        """Where a thread's tile starts, where its rows and columns were meant to, and its outer number.

        A tile that would cross the edge moves back inside, so no load needs a test.
        """
        code, plan, problem = self.code, self.tiling, self.problem
        spans = zip(
            self.digits("%block", plan.counts(problem)), plan[3:6], (outer, down, across), strict=True
        )
        number, *tiles = (code.affine(0, [(block, count), (own, 1)]) for block, count, own in spans)

        def within(index: Index, last: int) -> str:
            return code.call("i64", "llvm.umin.i64", ("i64", index), ("i64", last))

        sizes = [self.shape[dim] for dim in self.outer]
        found = dict(zip(self.outer, self.digits(within(number, problem.outer - 1), sizes), strict=True))
        meant = [code.affine(0, [(tile, size)]) for tile, size in zip(tiles, plan[:2], strict=True)]
        for dim, start, size in zip(self.dims, meant, plan[:2], strict=True):
            found[dim] = within(start, self.shape[dim] - size) if dim >= 0 else 0
        return [found[dim] for dim in range(len(self.shape))], meant, number

    def multiply(self) -> None:
        code, plan = self.code, self.tiling
        shape = [plan.splits // plan.lanes, *plan[3:]]
        slow, *place, lane = self.digits("%thread", shape)
        split = code.affine(0, [(slow, plan.lanes), (lane, 1)])
        totals = [code.variable(self.element, "0.0") for _ in range(plan.high * plan.wide)]
        steps = self.problem.length // plan.step
        whole, rest = divmod(steps, plan.splits)
        group = plan.in_flight(self.problem)
        looped = whole // group if whole + bool(rest) > group else 0
        with self.depths(self.corner(*place)[0], len(self.node.depth) - 1) as operands:
            pointers = [operands[operand] for operand in self.order]
            if looped:
                with code.loop(0, looped) as turn:
                    terms = [(split, 1), (turn, group * plan.splits)]
                    self.add(
                        totals,
                        [self.load(pointers, code.affine(n * plan.splits, terms)) for n in range(group)],
                    )
            places = [code.affine(n * plan.splits, [(split, 1)]) for n in range(looped * group, whole + 1)]
            loaded = [self.load(pointers, place) for place in places[:-1]]
            if rest:
                # Threads past the end read the first step and use zeros, which keeps all loads in flight.
                inside = self.below((places[-1], steps))
                last = self.load(pointers, code.let(f"select i1 {inside}, i64 {places[-1]}, i64 0"))
                kept = f"select i1 {inside}, {self.element} {{}}, {self.element} 0.0"
                loaded.append([{key: code.let(kept.format(x)) for key, x in side.items()} for side in last])
            self.add(totals, loaded)
        for row, total in enumerate(totals):
            slot = code.at(self.element, "%shared", code.affine(row * self.pitch, [("%thread", 1)]))
            code.put(self.element, code.get(self.element, total), slot)

    def load(self, pointers: list[str], step: Index) -> list[dict[tuple[int, int], str]]:
        """Each operand's elements for one step, by their place in the tile and in the step."""
        code, plan, sides = self.code, self.tiling, []
        for pointer, side, tile in zip(pointers, self.problem[:2], plan[:2], strict=True):
            along_tile, along_sum = side.widths(tile, plan.step)
            width, found = along_tile * along_sum, {}
            start = code.at(self.element, pointer, code.affine(0, [(step, plan.step * side.sum_stride)]))
            for index, term in itertools.product(range(0, tile, along_tile), range(0, plan.step, along_sum)):
                at, kind = index * side.stride + term * side.sum_stride, f"<{width} x {self.element}>"
                place = code.at(self.element, start, at)
                vector = code.let(f"load {kind}, ptr {place}, align {width * self.dtype.itemsize}")
                for lane in range(width):
                    key = (index, term + lane) if along_sum > 1 else (index + lane, term)
                    found[key] = code.let(f"extractelement {kind} {vector}, i32 {lane}")
            sides.append(found)
        return sides

    def add(self, totals: list[str], loaded: list[list[dict[tuple[int, int], str]]]) -> None:
        code, plan, element = self.code, self.tiling, self.element
        values = [code.get(element, total) for total in totals]
        for (rows, columns), term in itertools.product(loaded, range(plan.step)):
            for n, (row, column) in enumerate(itertools.product(range(plan.high), range(plan.wide))):
                operands = [(element, x) for x in (rows[row, term], columns[column, term], values[n])]
                values[n] = code.call(element, f"llvm.fmuladd.{TYPES[self.dtype][1]}", *operands)
        for value, total in zip(values, totals, strict=True):
            code.put(element, value, total)

    def finish(self) -> None:
        code, plan, width = self.code, self.tiling, self.width
        shape = [plan.outers, plan.down, plan.high, plan.across, plan.wide // width]
        with code.loop(0, math.ceil(math.prod(shape) / THREADS)) as turn:
            mine = code.affine(0, [(turn, THREADS), ("%thread", 1)])
            outer, down, row, across, vector = self.digits(mine, shape)
            indices, meant, number = self.corner(outer, down, across)
            inside = self.below((outer, plan.outers), (number, self.problem.outer))
            for dim, start, within in zip(
                self.dims, meant, (row, code.affine(0, [(vector, width)])), strict=True
            ):
                index = code.affine(0, [(indices[dim], 1), (within, 1)]) if dim >= 0 else 0
                inside = code.let(f"and i1 {inside}, {code.integer('icmp uge', index, start)}")
                if dim >= 0:
                    indices[dim] = index
            strides = (plan.down * plan.across * plan.lanes, plan.across * plan.lanes, plan.lanes)
            slot = [*zip((outer, down, across), strides, strict=True)]
            slot += [(row, plan.wide * self.pitch), (vector, width * self.pitch)]
            with code.when(inside):
                total = self.total(code.at(self.element, "%shared", code.affine(0, slot)))
                self.elements(indices, width, {self.node.out.buffer: total})

    def total(self, first: str) -> str:
        """The sum over the splits, from the first one's slot."""
        plan, vectors = self.tiling, self.vectors
        starts = range(0, THREADS, THREADS * plan.lanes // plan.splits)
        slots = [
            self.code.at(self.element, first, start + lane) for start in starts for lane in range(plan.lanes)
        ]
        parts = [vectors.load(self.dtype, slot, self.pitch, self.width) for slot in slots]
        while len(parts) > 1:
            parts = [*parts[2:], vectors.apply("add", self.dtype, *parts[:2])]
        return parts[0]
