"""ATen operations that reduce, index or rearrange, as graph nodes.

Each function takes the `Result` that PyTorch gave, then the operation's arguments in schema order.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from speedgap.engine.compiler.graph import Declined, Graph
from speedgap.engine.compiler.operators import Lowering, exp, log, sqrt
from speedgap.engine.compiler.products import matmul
from speedgap.engine.compiler.values import Number, Operand, Shape, Value

STRUCTURED: dict[str, Lowering] = {}


@dataclass(frozen=True)
class Result:
    """The shape and dtype of an operation's first output."""

    graph: Graph
    shape: Shape
    dtype: torch.dtype
    blocked: bool  # images have their batch split in two dimensions

    def full(self, value: Operand) -> Value:
        return value.to(self.dtype) if isinstance(value, Value) else self.graph.constant(value, self.dtype)

    def floating(self, *values: Value) -> None:
        if not self.dtype.is_floating_point or any(value.dtype != self.dtype for value in values):
            raise Declined


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        STRUCTURED.update(dict.fromkeys(names, function))
        return function

    return register


def _filled(value: Number) -> Lowering:
    return lambda out, *_, **__: out.full(value)


lowers("zeros", "zeros_like", "new_zeros", "zero")(_filled(0))
lowers("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")(_filled(0))
lowers("ones", "ones_like", "new_ones")(_filled(1))
lowers("full", "full_like", "fill")(lambda out, _, value, **__: out.full(value))
lowers("new_full")(lambda out, _, __, value, **___: out.full(value))
lowers("scalar_tensor", "clone", "_to_copy", "lift_fresh_copy")(lambda out, value, **_: out.full(value))
lowers("copy")(lambda out, _, source, __: out.full(source))
lowers("where.self")(lambda out, mask, a, b: mask.to(torch.bool).where(out.full(a), out.full(b)))
lowers("masked_fill")(lambda out, x, mask, value: mask.where(out.full(value), x))


@lowers("arange")
def arange(out: Result, *bounds: Number, **_: Any) -> Value:
    start, _end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    counts = out.graph.iota(out.shape, 0)
    return (counts.to(torch.float64 if out.dtype.is_floating_point else torch.int64) * step + start).to(
        out.dtype
    )


def _triangle(op: str) -> Lowering:
    def lower(out: Result, x: Value, diagonal: int) -> Value:
        return (out.graph.iota(x.shape, -1) - out.graph.iota(x.shape, -2)).apply(op, diagonal).where(x, 0)

    return lower


lowers("tril")(_triangle("le"))
lowers("triu")(_triangle("ge"))


@lowers("mm", "bmm")
def product(out: Result, a: Value, b: Value) -> Value:
    out.floating(a, b)
    return matmul(a, b)


@lowers("mv")
def matrix_vector(out: Result, a: Value, b: Value) -> Value:
    return product(out, a, b.unsqueeze(1)).drop([1])


@lowers("addmm", "baddbmm", "addmv")
def added_product(out: Result, x: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    value = (matrix_vector if b.ndim == 1 else product)(out, a, b) * alpha
    return value + x * beta if beta else value


def _dims(dims: int | Sequence[int] | None) -> Sequence[int] | None:
    return [dims] if isinstance(dims, int) else dims or None


def _shaped(out: Result, value: Value) -> Value:
    """`value` with its dimensions of size one arranged as in the result."""
    strides = iter(stride for size, stride in zip(value.shape, value.strides, strict=True) if size > 1)
    return value.window(out.shape, [next(strides) if size > 1 else 0 for size in out.shape])


def _reduction(op: str, *dtypes: torch.dtype) -> Lowering:
    def lower(out: Result, x: Value, dims: Any = None, *_: Any, **__: Any) -> Value:
        if out.dtype not in dtypes or (dims == [] and out.dtype == torch.bool):
            raise Declined
        return _shaped(out, out.graph.reduce(op, x.to(out.dtype), _dims(dims)))

    return lower


_NUMBERS = (torch.float32, torch.float64, torch.int64)
lowers("sum")(_reduction("add", *_NUMBERS))
lowers("amax", "max.default")(_reduction("max", *_NUMBERS))
lowers("amin", "min.default")(_reduction("min", *_NUMBERS))
lowers("all", "_is_all_true")(_reduction("and", torch.bool))
lowers("any", "_is_any_true")(_reduction("or", torch.bool))
lowers("mean")(lambda out, x, dims=None, *_, **__: _shaped(out, x.to(out.dtype).mean(_dims(dims))))
lowers("dot")(lambda out, a, b: out.floating(a, b) or _shaped(out, (a * b).sum()))


def _extreme(op: str, with_values: bool) -> Lowering:
    def lower(out: Result, x: Value, dim: int | None, _: bool) -> Any:
        if not x.dtype.is_floating_point or not x.ndim or (dim is None and x.ndim > 1):
            raise Declined
        dims = [dim or 0]
        best = out.graph.reduce(op, x, dims)
        places = (x.apply("eq", best) | x.apply("ne", x)).where(out.graph.iota(x.shape, dims[0]), x.numel)
        first = _shaped(out, out.graph.reduce("min", places, dims))
        return (_shaped(out, best), first) if with_values else first

    return lower


for _op in ("max", "min"):
    lowers(f"{_op}.dim")(_extreme(_op, True))
    lowers(f"arg{_op}")(_extreme(_op, False))


@lowers("linalg_vector_norm")
def vector_norm(out: Result, x: Value, order: float, dims: Any, _: bool, **__: Any) -> Value:
    out.floating(x)
    if order == 2:
        return _shaped(out, sqrt((x * x).sum(_dims(dims))))
    if order not in (1, math.inf):
        raise Declined
    return _shaped(out, out.graph.reduce("add" if order == 1 else "max", x.apply("abs"), _dims(dims)))


def _moments(x: Value, dims: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, the centred values and the biased variance."""
    # Normalising would magnify the rounding in a float32 mean of equal values.
    exact = x.dtype == torch.float32 and not x.graph.on_gpu
    mean = x.graph.reduce("mean", x, dims) if exact else x.mean(dims)
    centred = x - mean
    return mean, centred, (centred * centred).mean(dims)


@lowers("var.correction")
def variance(out: Result, x: Value, dims: Any, correction: float | None = None, **_: Any) -> Value:
    """In float64 on a CPU, as in PyTorch. Measuring from the first element makes equal values give zero."""
    dims = _dims(dims) or range(x.ndim)
    x = first = x if out.graph.on_gpu else x.to(torch.float64)
    for dim in dims if x.ndim else ():
        first = first.narrow(dim, 0, 1)
    biased = _moments(x - first, dims)[2]
    count, correction = x.numel // biased.numel, 1 if correction is None else correction
    if count <= correction:
        raise Declined
    return _shaped(out, biased * (count / (count - correction)))


lowers("std.correction")(lambda *args, **options: sqrt(variance(*args, **options)))


@lowers("_softmax")
def softmax(out: Result, x: Value, dim: int, _: Any = None) -> Value:
    out.floating(x)
    powers = exp(x - out.graph.reduce("max", x, [dim]))
    return powers * (1 / powers.sum([dim]))


@lowers("_safe_softmax")
def softmax_of_masked_rows(out: Result, x: Value, dim: int, _: Any = None) -> Value:
    out.floating(x)
    largest = out.graph.reduce("max", x, [dim])
    powers = exp(x - largest)
    return largest.apply("eq", -math.inf).where(0, powers * (1 / powers.sum([dim])))


@lowers("_log_softmax")
def log_softmax(out: Result, x: Value, dim: int, _: Any) -> Value:
    out.floating(x)
    shifted = x - out.graph.reduce("max", x, [dim])
    return shifted - log(exp(shifted).sum([dim]))


@lowers("logsumexp")
def log_sum_exp(out: Result, x: Value, dims: Any, _: bool) -> Value:
    out.floating(x)
    largest = out.graph.reduce("max", x, _dims(dims))
    shift = largest.apply("abs").apply("eq", math.inf).where(0, largest)
    return _shaped(out, log(exp(x - shift).sum(_dims(dims))) + shift)


lowers("_softmax_backward_data")(lambda _, grad, y, dim, __: y * (grad - (grad * y).sum([dim])))
lowers("_log_softmax_backward_data")(lambda _, grad, y, dim, __: grad - exp(y) * grad.sum([dim]))


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _normalisation_gradient(grad: Value, unit: Value, scale: Value, dims: Sequence[int]) -> Value:
    return (grad - grad.mean(dims) - unit * (grad * unit).mean(dims)) * scale


@lowers("native_layer_norm")
def layer_norm(out: Result, x: Value, shape: Shape, weight: Any, bias: Any, eps: float) -> Any:
    mean, centred, biased = _moments(x, range(x.ndim - len(shape), x.ndim))
    scale = 1 / sqrt(biased + eps)
    return _affine(centred * scale, weight, bias), mean, scale


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    _: Result, grad: Value, x: Value, shape: Shape, mean: Value, scale: Value, weight: Any, *__: Any
) -> Any:
    outer, inner = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    unit = (x - mean) * scale
    to_input = _normalisation_gradient(_affine(grad, weight, None), unit, scale, inner)
    return to_input, (grad * unit).sum(outer).drop(outer), grad.sum(outer).drop(outer)


def _by_channel(out: Result, x: Value, values: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """`values` lined up with the channels, and the other dimensions."""
    channel = 1 + out.blocked
    after = (1,) * (x.ndim - channel - 1)
    lined_up = [v and v.window((*v.shape, *after), (*v.strides, *after)) for v in values]
    return lined_up, [dim for dim in range(x.ndim) if dim != channel]


@lowers("native_batch_norm")
def batch_norm(out: Result, x: Value, *arguments: Any) -> Any:
    """Returns the three outputs, then the new running statistics if it has updated them."""
    (weight, bias, running_mean, running_var), dims = _by_channel(out, x, arguments[:4])
    training, momentum, eps = arguments[4:]
    out.floating(x, *filter(None, arguments[:4]))
    if not training:
        return _affine((x - running_mean) * (1 / sqrt(running_var + eps)), weight, bias), None, None
    mean, centred, biased = _moments(x, dims)
    count = x.numel // mean.numel
    scale = 1 / sqrt(biased + eps)
    pairs = ((running_mean, mean), (running_var, biased * (count / (count - 1))))
    updated = [(new * momentum + old * (1 - momentum)).drop(dims) for old, new in pairs if old]
    return _affine(centred * scale, weight, bias), mean.drop(dims), scale.drop(dims), *updated


@lowers("cudnn_batch_norm")
def cudnn_batch_norm(out: Result, *arguments: Any) -> Any:
    """Its fourth output is scratch space for its own backward pass."""
    results = batch_norm(out, *arguments)
    return *results[:3], out.graph.constant(0, torch.uint8), *results[3:]


@lowers("cudnn_batch_norm_backward")
def cudnn_batch_norm_backward(out: Result, x: Value, grad: Value, *arguments: Any) -> Any:
    return batch_norm_backward(out, grad, x, *arguments[:5], True, arguments[5])


@lowers("native_batch_norm_backward")
def batch_norm_backward(out: Result, grad: Value, x: Value, *arguments: Any) -> Any:
    training, eps = arguments[5:7]
    (weight, running_mean, running_var, mean, scale), dims = _by_channel(out, x, arguments[:5])
    if not training:
        mean, scale = running_mean, 1 / sqrt(running_var + eps)
    unit, gain = (x - mean) * scale, _affine(scale, weight, None)
    to_input = _normalisation_gradient(grad, unit, gain, dims) if training else grad * gain
    return to_input, (grad * unit).sum(dims).drop(dims), grad.sum(dims).drop(dims)
