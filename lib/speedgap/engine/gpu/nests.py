"""GPU kernels that map, reduce or transpose.

A kernel is a few sections, each a function of the block and the thread. A barrier stands between one
section and the next, and only shared memory is carried across it.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

import torch

from speedgap.engine.compiler.fusion import Kernel
from speedgap.engine.compiler.graph import Node
from speedgap.engine.compiler.ir import Function, Index
from speedgap.engine.compiler.loops import Nest
from speedgap.engine.compiler.values import Buffer, Value
from speedgap.engine.compiler.vectors import TYPES
from speedgap.engine.gpu.driver import THREADS
from speedgap.engine.gpu.vectors import ThreadVectors

WARP = 32
# With fewer elements, every one can have a thread to itself, which finishes sooner.
_WORTH_VECTORS = 2**16
_SLOT_BYTES, _MOST_IN_ONE_SUM = 8, 16


def power_of_two(least: float) -> int:
    return 1 << max(0, math.ceil(least) - 1).bit_length()


class BlockNest(Nest):
    blocks = 1
    shared_bytes = 0
    vectors: ThreadVectors

    def __init__(self, kernel: Kernel, flags: Collection[Buffer], processors: int) -> None:
        super().__init__(kernel, 1)
        self.flags, self.processors = flags, processors
        self.sections: list[Function] = []

    @contextmanager
    def section(self, width: int = 1) -> Iterator[Function]:
        self.code, self.width = Function(), width
        self.vectors = ThreadVectors(self.code, width)
        yield self.code
        self.code.do("ret void")
        self.sections.append(self.code)

    def widest(self, size: int) -> int:
        """The vector that suits `size` neighbouring elements."""
        double = any(x.dtype == torch.float64 and x.stored > 1 for x in self.kernel.accesses())
        return next(width for width in (4, 2, 1)[double:] if size % width == 0)

    def digits(self, number: Index, sizes: Sequence[int]) -> list[Index]:
        """`number` as one index for each of `sizes`, the last changing fastest. The first may overrun."""
        found: list[Index] = []
        for size in reversed(sizes[1:]):
            found.insert(0, self.code.integer("urem", number, size) if size > 1 else 0)
            number = self.code.integer("udiv", number, size) if size > 1 else number
        return [number, *found][: len(sizes)]

    def below(self, *pairs: tuple[Index, Index]) -> str:
        inside = "true"
        for index, limit in pairs:
            inside = self.code.let(f"and i1 {inside}, {self.code.integer('icmp ult', index, limit)}")
        return inside

    def address(self, x: Value, indices: Sequence[Index], *more: tuple[Index, int]) -> str:
        # A name of its own, so that what is known of this pointer is not taken for another's.
        pointer = self.code.let(f"getelementptr i8, ptr {super().address(x, indices, *more)}, i64 0")
        if x.buffer.aligned and not any(step % self.width for step in (x.offset, *x.strides[:-1])):
            self.vectors.aligned.add(pointer)
        return pointer

    def keep(self, out: Value, value: str, indices: Sequence[Index], lanes: int) -> None:
        if out.buffer not in self.flags:
            super().keep(out, value, indices, lanes)
            return
        ticket = self.vectors.lane("i64", self.vectors.across_lanes("max", out.dtype, value), 0)
        with self.code.when(self.code.integer("icmp ne", ticket, 0)):
            self.code.put("i64", ticket, self.pointers[out.buffer])


class Map(BlockNest):
    def write(self) -> None:
        count = math.prod(self.shape)
        width = self.widest(self.shape[-1]) if count >= _WORTH_VECTORS else 1
        self.blocks = math.ceil(count / width / THREADS)
        with self.section(width) as code:
            first = code.affine(0, [("%block", THREADS * width), ("%thread", width)])
            with code.when(self.below((first, count))):
                self.elements(self.digits(first, self.shape), width, {})


class Reduction(BlockNest):
    """A block makes `results` results, each from `splits` threads, whose totals meet in shared memory."""

    def write(self) -> None:
        self.reductions = [node for node in self.nodes if node.kind == "reduce"]
        self.summed = [dim for dim, stride in enumerate(self.reductions[0].out.strides) if not stride]
        self.kept = [dim for dim in range(len(self.shape)) if dim not in self.summed]
        self.along, self.chunks_of_sum = len(self.shape) - 1 in self.summed, self.reductions[0].chunks
        self.length, self.count = (
            math.prod(self.shape[d] for d in dims) for dims in (self.summed, self.kept)
        )
        width = self.widest(self.shape[-1]) if self.along and self.length >= 4 * THREADS else 1
        # Neighbouring threads read neighbouring elements, be those terms of one sum or of several.
        side_by_side = min(power_of_two(self.count), max(8, min(WARP, self.count // self.processors)))
        most_splits = THREADS // (1 if self.along else power_of_two(side_by_side))
        self.splits = min(most_splits, power_of_two(self.length / width / self.chunks_of_sum))
        self.results = THREADS // self.splits
        self.blocks = self.chunks_of_sum * math.ceil(self.count / self.results)
        self.shared_bytes = _SLOT_BYTES * THREADS * len(self.reductions)
        with self.section(width):
            self.gather_terms()
        left = min(self.splits, _MOST_IN_ONE_SUM)
        if left < self.splits:
            self.combine(left, self.splits // left, lambda node, total, *_: self.put_slot(node, total))
        self.combine(1, left, self.store_result)

    def place(self) -> tuple[Index, Index, Index]:
        """This thread's chunk, result and split."""
        if self.along:
            result, split = self.digits("%thread", [self.results, self.splits])
        else:
            split, result = self.digits("%thread", [self.splits, self.results])
        chunk, group = self.digits("%block", [self.chunks_of_sum, self.blocks // self.chunks_of_sum])
        return chunk, self.code.affine(0, [(group, self.results), (result, 1)]), split

    def indices_of(self, result: Index, term: Index) -> list[Index]:
        found: dict[int, Index] = {}
        for number, dims in ((result, self.kept), (term, self.summed)):
            found |= dict(zip(dims, self.digits(number, [self.shape[d] for d in dims]), strict=True))
        return [found[dim] for dim in range(len(self.shape))]

    def slot(self, node: Node, further: int = 0) -> str:
        slots = self.code.affine(THREADS * self.reductions.index(node) + further, [("%thread", 1)])
        return self.code.at("i64", "%shared", slots)

    def put_slot(self, node: Node, total: str) -> None:
        element = TYPES[node.out.dtype][0]
        self.code.put(element, self.vectors.lane(element, total, 0), self.slot(node))

    def gather_terms(self) -> None:
        code, vectors, (chunk, result, split) = self.code, self.vectors, self.place()
        kinds = {node: vectors.type(node.out.dtype) for node in self.reductions}
        totals = {
            node: code.variable(kinds[node], vectors.neutral(node.op, node.out.dtype)) for node in kinds
        }
        stride = self.splits * self.width
        trips = math.ceil(self.length / stride / self.chunks_of_sum)
        with code.when(self.below((result, self.count))), code.loop(0, trips) as trip:
            term = code.affine(0, [(chunk, trips * stride), (trip, stride), (split, self.width)])
            exact = trips * stride * self.chunks_of_sum == self.length
            with code.when("true" if exact else self.below((term, self.length))):
                for node, value in self.elements(self.indices_of(result, term), self.width, {}).items():
                    total = vectors.apply(node.op, node.out.dtype, code.get(kinds[node], totals[node]), value)
                    code.put(kinds[node], total, totals[node])
        for node, kind in kinds.items():
            self.put_slot(node, vectors.across_lanes(node.op, node.out.dtype, code.get(kind, totals[node])))

    def combine(self, takers: int, each: int, finish: Callable[[Node, str, Index, Index], None]) -> None:
        """Each of the first `takers` splits combines `each` slots."""
        with self.section() as code:
            chunk, result, split = self.place()
            apart = takers * (1 if self.along else self.results)
            with code.when(self.below((split, takers), (result, self.count))):
                for node in self.reductions:
                    dtype, element = node.out.dtype, TYPES[node.out.dtype][0]
                    slots = [self.slot(node, n * apart) for n in range(each)]
                    parts = [self.vectors.joined(element, [code.get(element, slot)]) for slot in slots]
                    while len(parts) > 1:
                        parts = [*parts[2:], self.vectors.apply(node.op, dtype, *parts[:2])]
                    finish(node, parts[0], chunk, result)

    def store_result(self, node: Node, total: str, chunk: Index, result: Index) -> None:
        pointer = self.address(node.out, self.indices_of(result, 0), (chunk, self.count))
        self.vectors.store(node.out.dtype, total, pointer, 0, 1)


class Transposition(BlockNest):
    """Reads a square along its source's rows, and writes it along its result's."""

    def write(self) -> None:
        (node,) = self.nodes
        source, element = node.args[0], TYPES[node.out.dtype][2]
        sides = (source.strides.index(1), len(self.shape) - 1)
        counts = [math.ceil(size / WARP) if dim in sides else size for dim, size in enumerate(self.shape)]
        self.blocks, self.shared_bytes = math.prod(counts), WARP * (WARP + 1) * node.out.dtype.itemsize
        for reading in (True, False):
            with self.section() as code:
                corner = self.digits("%block", counts)
                first, lane = self.digits("%thread", [THREADS // WARP, WARP])
                for start in range(0, WARP, THREADS // WARP):
                    within, indices = (
                        (lane, code.affine(start, [(first, 1)]))[:: 1 if reading else -1],
                        [*corner],
                    )
                    for dim, index in zip(sides, within, strict=True):
                        indices[dim] = code.affine(0, [(corner[dim], WARP), (index, 1)])
                    slot = code.at(
                        element, "%shared", code.affine(0, zip(within, (1, WARP + 1), strict=True))
                    )
                    with code.when(self.below(*((indices[dim], self.shape[dim]) for dim in sides))):
                        if reading:
                            code.put(element, code.get(element, self.address(source, indices)), slot)
                        else:
                            code.put(element, code.get(element, slot), self.address(node.out, indices))
