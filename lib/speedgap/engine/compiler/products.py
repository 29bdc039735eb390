"""Matrix products, each turned whichever way costs least given its operands' layouts."""

import math

from speedgap.engine.compiler.graph import Graph, Value, order_of

# Estimated cycles: a vector multiply-add and its latency, transposing one element, a sum across lanes.
_MULTIPLY_ADD, _LATENCY, _TRANSPOSE, _ACROSS_LANES = 0.5, 4, 0.3, 4


def lanes_for(graph: Graph, value: Value) -> int:
    return graph.lanes * 4 // value.dtype.itemsize


def matmul(left: Value, right: Value) -> Value:
    """[..., m, k] by [..., k, n].

    The kernel reads one operand an element at a time, in any layout, and the other in vectors along the
    result's innermost dimension. Making that the batch spares a large weight from being repacked.
    """
    graph, lanes = left.graph, lanes_for(left.graph, left)
    left, right = left.in_memory(), right.in_memory()
    *batch, m, k = left.shape
    shape = (*batch, m, right.shape[-1], k)
    rows, columns, depth = range(len(batch), len(shape))
    a = left.unsqueeze(-2).expand(shape)
    b = right.permute([*range(len(batch)), columns, rows]).unsqueeze(-3).expand(shape)
    out_shape, count = shape[:-1], math.prod(shape[:-1])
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
        moved = count if native and native[-1] != inner else 0
        if not ready:  # it is transposed in whole blocks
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
    if vectors.strides[inner] != 1:
        vectors = graph.relaid(vectors, layout_for(inner))
    order = (*range(len(batch)), rows + columns - inner, inner)
    return contract(scalars, vectors, out_shape, order)


def _by_dots(a: Value, b: Value) -> Value:
    graph = a.graph
    if a.shape[-1] == 1:
        return a.drop([-1]) * b.drop([-1])
    terms = graph.empty(a.shape, a.dtype)
    return graph.add("map", "mul", terms, [a, b], terms.order).sum([-1]).drop([-1])


def contract(scalars: Value, vectors: Value, shape: tuple[int, ...], order: tuple[int, ...]) -> Value:
    """Sum the products over the dimensions beyond `shape`, into a new buffer laid out in `order`."""
    graph = scalars.graph
    beyond = [dim for dim in range(len(shape), scalars.ndim) if scalars.shape[dim] > 1]
    depth = tuple((scalars.shape[dim], scalars.strides[dim], vectors.strides[dim]) for dim in beyond)
    out = graph.empty(shape, scalars.dtype, order)
    return graph.add("product", "", out, [scalars, vectors], out.order, depth=depth)
