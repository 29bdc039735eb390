"""Loop nests for kernels that map, reduce, scatter or transpose."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from speedgap.engine.compiler.fusion import Kernel
from speedgap.engine.compiler.graph import Node
from speedgap.engine.compiler.ir import Function, Index
from speedgap.engine.compiler.values import Buffer, Value
from speedgap.engine.compiler.vectors import TYPES, Vectors

# A longer float32 sum would lose more than PyTorch's pairwise one does, so it runs in float64.
_LONGEST_SINGLE_PRECISION_SUM = 1024

_Fold = Callable[[dict[Node, str], int], None]


def _coalesced(nodes: list[Node]) -> list[Node]:
    """The same nodes over as few dimensions as their strides allow, and at least one."""
    values = [x for node in nodes for x in (*node.args, node.out)]
    shape = values[0].shape
    kept: list[int] = []
    sizes: list[int] = []
    for dim, size in enumerate(shape):
        if sizes and all(x.strides[dim - 1] == x.strides[dim] * size for x in values):
            sizes[-1], kept[-1] = sizes[-1] * size, dim
        else:
            sizes, kept = [*sizes, size], [*kept, dim]

    def narrowed(x: Value) -> Value:
        return x.window(sizes or [1], [x.strides[dim] for dim in kept] or [0])

    return [replace(node, out=narrowed(node.out), args=tuple(map(narrowed, node.args))) for node in nodes]


class Nest:
    """Writes one kernel: a function of its buffers, and of which `part` of how many `parts` to do."""

    def __init__(self, kernel: Kernel, lanes: int) -> None:
        self.kernel, self.code = kernel, Function()
        self.nodes = (
            kernel.nodes if kernel.kind in ("product", "dots", "transpose") else _coalesced(kernel.nodes)
        )
        self.shape = self.nodes[0].out.shape
        self.pointers = {buffer: f"%p{index}" for index, buffer in enumerate(kernel.buffers)}
        double = any(x.dtype == torch.float64 for x in kernel.accesses())
        clashing = kernel.kind == "scatter" and self.nodes[0].args[0].strides[-1]
        self.width = 1 if self.shape == (1,) or clashing else lanes // 2 if double else lanes
        self.vectors = Vectors(self.code, self.width)

    def address(self, x: Value, indices: Sequence[Index], *more: tuple[Index, int]) -> str:
        offset = self.code.affine(x.offset, [*zip(indices, x.strides, strict=True), *more])
        return self.code.at(TYPES[x.dtype][2], self.pointers[x.buffer], offset)

    def share(self, count: int) -> tuple[Index, Index]:
        """This part's range of `count` items."""
        code = self.code
        parts = ("%part", code.integer("add", "%part", 1))
        start, stop = (code.integer("udiv", code.integer("mul", part, count), "%parts") for part in parts)
        return start, stop

    def chunks(self, size: int, base: Index = 0, shared: bool = False) -> Iterator[tuple[Index, int]]:
        """Emits a loop over whole vectors, then the remainder; yields each one's start and lanes."""
        whole, rest = divmod(size, self.width)
        if whole:
            with self.code.loop(*(self.share(whole) if shared else (0, whole))) as chunk:
                yield self.code.affine(0, [(base, 1), (chunk, self.width)]), self.width
        if rest:
            with self.code.when(self.code.integer("icmp eq", "%part", 0) if shared else "true"):
                yield self.code.affine(whole * self.width, [(base, 1)]), rest

    @contextmanager
    def loops(self, dims: Sequence[int], indices: list[Index], shared: bool = False) -> Iterator[None]:
        with ExitStack() as nest:
            for dim in dims:
                bounds = self.share(self.shape[dim]) if shared and dim == dims[0] else (0, self.shape[dim])
                indices[dim] = nest.enter_context(self.code.loop(*bounds))
            yield

    def elements(self, indices: Sequence[Index], lanes: int, known: dict[Buffer, str]) -> dict[Node, str]:
        """Computes and stores one vector of every map node; returns the operands of the reduce nodes."""
        vectors, loaded, reduced = self.vectors, {}, {}

        def operand(x: Value) -> str:
            if x.buffer in known:
                return known[x.buffer]
            if x.buffer.kind == "constant":
                return vectors.constant(x.buffer.value, x.dtype)
            if x.buffer.kind == "iota":
                first = vectors.splat("i64", self.code.affine(x.offset, zip(indices, x.strides, strict=True)))
                return vectors.apply("add", x.dtype, first, vectors.steps(x.strides[-1]))
            if x.key not in loaded:
                loaded[x.key] = vectors.load(x.dtype, self.address(x, indices), x.strides[-1], lanes)
            return loaded[x.key]

        def indexed(x: Value, offsets: Value) -> tuple[str, str]:
            """Where `x` is at `offsets`: a pointer, and one offset a lane unless they all share theirs."""
            pointer, value = self.address(x, indices), operand(offsets)
            if offsets.strides[-1] and self.width > 1:
                return pointer, vectors.apply("add", torch.int64, value, vectors.steps(x.strides[-1]))
            first = self.code.let(f"extractelement {vectors.of('i64')} {value}, i32 0")
            return self.code.at(TYPES[x.dtype][2], pointer, first), ""

        for node in self.nodes:
            out, dtype = node.out, node.args[-1].dtype
            if node.kind == "reduce":
                reduced[node] = operand(node.args[0])
                continue
            if node.kind == "scatter":
                pointer, _ = indexed(out, node.args[0])
                total = vectors.apply(
                    "add", dtype, vectors.load(dtype, pointer, 1, lanes), operand(node.args[1])
                )
                vectors.store(dtype, total, pointer, 1, lanes)
                continue
            if node.op == "take":
                pointer, offsets = indexed(*node.args)
                known[out.buffer] = vectors.load(out.dtype, pointer, node.args[0].strides[-1], lanes, offsets)
            elif node.op == "cast":
                known[out.buffer] = vectors.cast(operand(node.args[0]), dtype, out.dtype)
            elif node.kind == "map":
                known[out.buffer] = vectors.apply(node.op, dtype, *map(operand, node.args))
            if out.buffer in self.kernel.stored:
                self.keep(out, known[out.buffer], indices, lanes)
        return reduced

    def keep(self, out: Value, value: str, indices: Sequence[Index], lanes: int) -> None:
        self.vectors.store(out.dtype, value, self.address(out, indices), out.strides[-1], lanes)

    def write(self) -> None:
        last = len(self.shape) - 1
        reductions = [node for node in self.nodes if node.kind == "reduce"]
        summed = [d for d in range(last + 1) if reductions and not reductions[0].out.strides[d]]
        kept = [dim for dim in range(last) if dim not in summed]
        indices: list[Index] = [0] * (last + 1)
        with self.loops(kept, indices, shared=True):
            if last in summed:
                with self.accumulating(reductions, indices, 1) as add, self.loops(summed[:-1], indices):
                    for indices[-1], lanes in self.chunks(self.shape[-1]):
                        add(self.elements(indices, lanes, {}), lanes)
                return
            for indices[-1], lanes in self.chunks(self.shape[-1], shared=not kept):
                with self.accumulating(reductions, indices, lanes) as add, self.loops(summed, indices):
                    add(self.elements(indices, lanes, {}), self.width)

    @contextmanager
    def accumulating(self, nodes: list[Node], indices: list[Index], lanes: int) -> Iterator[_Fold]:
        """Gives a function that folds operands into each node's total, and stores the totals at the end."""
        code, vectors = self.code, self.vectors
        totals = {node: self._start_total(node) for node in nodes}

        def add(operands: dict[Node, str], valid: int) -> None:
            for node, (op, dtype, total) in totals.items():
                value = vectors.cast(operands[node], node.out.dtype, dtype)
                if valid < self.width:
                    value = vectors.select(dtype, vectors.mask(valid), value, vectors.neutral(op, dtype))
                kind = vectors.type(dtype)
                code.put(kind, vectors.apply(op, dtype, code.get(kind, total), value), total)

        yield add
        for node, (op, dtype, total) in totals.items():
            value, out = code.get(vectors.type(dtype), total), node.out
            if not out.strides[-1]:
                value = vectors.across_lanes(op, dtype, value)
            if node.op == "mean":
                share = vectors.constant(out.stored / math.prod(self.shape), dtype)
                value = vectors.apply("mul", dtype, value, share)
            self.keep(out, vectors.cast(value, dtype, out.dtype), indices, lanes)

    def _start_total(self, node: Node) -> tuple[str, torch.dtype, str]:
        """How a reduction combines its terms, in which type, and in which variable."""
        op, dtype = node.op, node.out.dtype
        terms_a_lane = math.prod(self.shape) / node.out.stored / (1 if node.out.strides[-1] else self.width)
        long_sum = op == "add" and dtype == torch.float32 and terms_a_lane > _LONGEST_SINGLE_PRECISION_SUM
        if long_sum or op == "mean":
            op, dtype = "add", torch.float64
        return op, dtype, self.code.variable(self.vectors.type(dtype), self.vectors.neutral(op, dtype))


class Transposition(Nest):
    def write(self) -> None:
        (node,) = self.nodes
        last, across = len(self.shape) - 1, node.args[0].strides.index(1)
        others = [dim for dim in range(last) if dim != across]
        indices: list[Index] = [0] * (last + 1)
        with self.loops(others, indices, shared=True):
            for row, rows in self.chunks(self.shape[across], shared=not others):
                indices[across] = row
                for indices[-1], columns in self.chunks(self.shape[-1]):
                    self.block(node, indices, across, rows, columns)

    def block(self, node: Node, indices: list[Index], across: int, rows: int, columns: int) -> None:
        vectors, width, (source,), out = self.vectors, self.width, node.args, node.out
        kind, half = vectors.type(out.dtype), width // 2
        lines = [
            vectors.load(out.dtype, self.address(source, indices, (k, source.strides[-1])), 1, rows)
            for k in range(columns)
        ] + ["zeroinitializer"] * (width - columns)
        # Interleaving line k with line k + half, log2(width) times, transposes the block.
        zips = [vectors.listed("i32", (s + k // 2 + k % 2 * width for k in range(width))) for s in (0, half)]
        for _ in range(width.bit_length() - 1):
            lines = [
                self.code.let(f"shufflevector {kind} {a}, {kind} {b}, {vectors.of('i32')} {order}")
                for a, b in zip(lines[:half], lines[half:], strict=True)
                for order in zips
            ]
        for k, line in enumerate(lines[:rows]):
            vectors.store(out.dtype, line, self.address(out, indices, (k, out.strides[across])), 1, columns)
