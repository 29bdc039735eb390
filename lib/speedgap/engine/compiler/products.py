"""Matrix products, each turned whichever way costs least given its operands' layouts."""

import itertools
import math

from speedgap.engine.compiler.graph import Depth
from speedgap.engine.compiler.values import Value, order_of

# Estimated cycles: a vector multiply-add and its latency, transposing one element, a sum across lanes.
_MULTIPLY_ADD, _LATENCY, _TRANSPOSE, _ACROSS_LANES = 0.5, 4, 0.3, 4


# What can be counted on to stay in a core's own cache, beside everything else.
CORE_CACHE_BYTES = 400_000
# Packing an operand pays once this many rows will pass over it.
_ROWS_WORTH_PACKING = 96


def choose_tile(rows: int, vectors: int, registers: int, wide: int = 0) -> tuple[int, int]:
    """The tile, in rows and vectors, that covers the result in the fewest estimated cycles."""

    def step(high: int, wide: int) -> float:
        """Bound by its multiply-adds, its loads, or one multiply-add's latency."""
        return max(_MULTIPLY_ADD * high * wide, high / 2 + wide, _LATENCY) + 0.1 * (high + wide)

    def cycles(tile: tuple[int, int]) -> float:
        pieces = [
            [(size // n, n), (size % n > 0, size % n)] for size, n in zip((rows, vectors), tile, strict=True)
        ]
        exact = sum(
            down * across * step(high, wide) for (down, high), (across, wide) in itertools.product(*pieces)
        )
        # Threads share tiles by number, so small ones at the edge leave a thread waiting.
        return exact + 0.5 * math.ceil(rows / tile[0]) * math.ceil(vectors / tile[1]) * step(*tile)

    tiles = itertools.product(range(1, min(rows, 14) + 1), [wide] if wide else range(1, min(vectors, 8) + 1))
    return min((t for t in tiles if t[0] == 1 or t[0] * t[1] + t[1] + 2 <= registers), key=cycles)


def matmul(left: Value, right: Value) -> Value:
    """[..., m, k] by [..., k, n].

    The kernel reads one operand an element at a time, in any layout, and the other in vectors along the
    result's innermost dimension. Making that the batch spares a large weight from being repacked.
    """
    graph, lanes = left.graph, left.graph.lanes * 4 // left.dtype.itemsize
    left, right = left.in_memory(), right.in_memory()
    *batch, m, k = left.shape
    shape = (*batch, m, right.shape[-1], k)
    rows, columns, depth = range(len(batch), len(shape))
    a = left.unsqueeze(-2).expand(shape)
    b = right.permute([*range(len(batch)), columns, rows]).unsqueeze(-3).expand(shape)
    out_shape, count = shape[:-1], math.prod(shape[:-1])
    if graph.on_gpu:
        return _by_dots(a, b) if k == 1 or count == 1 else _in_any_layout(a, b)
    native = order_of(*graph.native) if graph.wants_native and graph.native[0] == out_shape else ()

    def layout_for(inner: int) -> tuple[int, ...]:
        return (*range(len(batch)), depth, inner)

    def padded(size: int) -> int:
        return math.ceil(size / lanes) * lanes

    def cost(option: tuple[Value, Value, int]) -> float:
        _, vectors, inner = option
        if shape[inner] == 1 or not vectors.strides[inner]:
            return math.inf
        ready = vectors.strides[inner] == 1 or graph.relaid(vectors, layout_for(inner), only_existing=True)
        moved: float = count if native and native[-1] != inner else 0
        if not (ready or vectors.buffer.steady):  # it is transposed in whole blocks
            moved += vectors.stored / (shape[inner] * k) * padded(shape[inner]) * padded(k)
        steps = count / shape[inner] * padded(shape[inner]) / lanes
        return max(_MULTIPLY_ADD * steps, _LATENCY) * k + _TRANSPOSE * moved

    scalars, vectors, inner = best = min((a, b, columns), (b, a, rows), key=cost)
    by_dots = (
        count * (math.ceil(k / lanes) + _ACROSS_LANES)
        if {a.strides[-1], b.strides[-1]} <= {0, 1}
        else math.inf
    )
    if k == 1 or by_dots <= cost(best):
        return _by_dots(a, b)
    outer, panel = rows + columns - inner, 0
    large = vectors.stored * left.dtype.itemsize > CORE_CACHE_BYTES / 2
    reused = vectors.buffer.steady or vectors.strides[inner] != 1 or shape[outer] >= _ROWS_WORTH_PACKING
    if large and reused and not batch and shape[inner] > 8 * lanes:
        # With few rows, a narrow panel is read in fewer passes, so it streams from the shared cache evenly.
        narrow = 2 * (graph.registers // 2 <= shape[outer] <= graph.registers - 4)
        panel = lanes * choose_tile(shape[outer], padded(shape[inner]) // lanes, graph.registers, narrow)[1]
        vectors = _packed(vectors.permute([depth, inner]), panel).window(
            shape, (int(inner == 0), int(inner == 1), panel)
        )
    elif vectors.strides[inner] != 1:
        vectors = graph.relaid(vectors, layout_for(inner))
    out = graph.empty(out_shape, left.dtype, (*range(len(batch)), outer, inner))
    sums = (Depth(k, scalars.strides[depth], vectors.strides[depth]),)
    return graph.add("product", "", out, [scalars, vectors], out.order, depth=sums, panel=panel)


def _in_any_layout(a: Value, b: Value) -> Value:
    """A GPU's kernel arranges its threads to suit the operands, so nothing is moved."""
    out = a.graph.empty(a.shape[:-1], a.dtype)
    sums = (Depth(a.shape[-1], a.strides[-1], b.strides[-1]),)
    return a.graph.add("product", "", out, [a, b], out.order, depth=sums)


def _packed(matrix: Value, panel: int) -> Value:
    """A copy as (panels, rows, columns of a panel), which a tile reads from start to end."""
    graph, (rows, columns), (down, across) = matrix.graph, matrix.shape, matrix.strides
    key = ("packed", matrix.shape, matrix.strides, matrix.offset, panel)
    if key not in matrix.buffer.copies:
        packed = matrix.buffer.copies[key] = graph.empty(
            (math.ceil(columns / panel), rows, panel), matrix.dtype
        )
        whole, rest = divmod(columns, panel)
        for first, count, width in ((0, whole, panel), (whole, 1, rest)):
            if count and width:
                source = matrix.window(
                    (count, rows, width), (panel * across, down, across), first * panel * across
                )
                graph.copy(source, packed.narrow(0, first, count).narrow(2, 0, width), disjoint=True)
    return matrix.buffer.copies[key]


def _by_dots(a: Value, b: Value) -> Value:
    graph = a.graph
    if a.shape[-1] == 1:
        return a.drop([-1]) * b.drop([-1])
    terms = graph.empty(a.shape, a.dtype)
    return graph.add("map", "mul", terms, [a, b], terms.order).sum([-1]).drop([-1])
