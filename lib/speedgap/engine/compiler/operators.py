"""ATen operations as graph nodes. Whatever is missing here runs in PyTorch's own kernel.

Each function takes the operation's arguments in schema order. NaNs go where PyTorch sends them, and an
input that PyTorch would refuse is passed to `forbid`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from speedgap.engine.compiler.graph import Declined
from speedgap.engine.compiler.values import COMPARISONS, Operand, Value

Lowering = Callable[..., Any]
MEAN, SUM = 1, 2
_MOST_WORTH_CHECKING = 2**14


def exp(x: Value) -> Value:
    return x.apply("exp")


def log(x: Value) -> Value:
    return x.apply("log")


def sqrt(x: Value) -> Value:
    return x.apply("sqrt")


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else x.apply("max", low)
    return x if high is None else x.apply("min", high)


def power(x: Value, exponent: Operand) -> Value:
    if not isinstance(x, Value):
        return exponent.graph.map("pow", x, exponent)
    shortcuts: dict[float, Callable[[], Value]] = {
        1: lambda: x,
        2: lambda: x * x,
        3: lambda: x * x * x,
        0.5: lambda: sqrt(x),
        -0.5: lambda: 1 / sqrt(x),
        -1: lambda: 1 / x,
        -2: lambda: 1 / (x * x),
    }
    if not isinstance(exponent, Value) and exponent in shortcuts:
        return shortcuts[exponent]()
    return x.apply("pow", exponent)


def divide(a: Value, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise Declined
    return a / b


def lerp(start: Value, end: Value, weight: Operand) -> Value:
    """From the nearer end, as PyTorch does, so that weights 0 and 1 are exact."""
    gap = end - start
    if not isinstance(weight, Value):
        return start + gap * weight if abs(weight) < 0.5 else end - gap * (1 - weight)
    near = weight.apply("abs") < 0.5
    return near.where(start, end) + gap * near.where(weight, weight - 1)


def _gelu_gate(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return 0.5 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).apply("tanh"))
    return 0.5 * (1 + (x * math.sqrt(0.5)).apply("erf"))


def gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = 2 * gate * (1 - gate) * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x)
    else:
        slope = exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return grad * (gate + x * slope)


def softplus_backward(grad: Value, x: Value, beta: float, threshold: float) -> Value:
    z = exp(x * beta)
    return (x * beta > threshold).where(grad, grad * z / (z + 1))


def _refuse_nans(x: Value) -> None:
    """PyTorch's CPU kernel treats a NaN one way in its vector loop, and another in the few elements after it.

    A small tensor's NaNs are left to it. In a large one, nearly all elements are in the vector loop.
    """
    if x.numel <= _MOST_WORTH_CHECKING:
        x.graph.forbid(x.apply("ne", x))


def elu_backward(grad: Value, alpha: float, scale: float, inner: float, is_result: bool, x: Value) -> Value:
    slope = inner * (x + alpha * scale) if is_result else inner * alpha * scale * exp(x * inner)
    if x.graph.on_gpu:
        return (x <= 0).where(grad * slope, grad * scale)
    _refuse_nans(x)
    return (x > 0).where(grad * scale, grad * slope)


def hardtanh_backward(grad: Value, x: Value, low: float, high: float) -> Value:
    if x.graph.on_gpu:
        return ((x <= low) | (x >= high)).where(0, grad)
    _refuse_nans(x)
    return ((x > low) & (x < high)).where(grad, 0)


def log_sigmoid(x: Value) -> Value:
    return x.apply("min", 0) - exp(-x.apply("abs")).apply("log1p")


def reduce_loss(losses: Value, reduction: int) -> Value:
    if reduction not in (MEAN, SUM):
        return losses
    return (losses.mean() if reduction == MEAN else losses.sum()).permute([])


def _loss_gradient(slopes: Value, grad: Value, reduction: int) -> Value:
    return slopes * (grad / slopes.numel if reduction == MEAN else grad)


def _huber(error: Value, delta: float) -> Value:
    if delta <= 0:
        raise Declined
    distance = error.apply("abs")
    return (distance < delta).where(0.5 * error * error, delta * (distance - 0.5 * delta))


def _smooth_l1_backward(grad: Value, x: Value, y: Value, reduction: int, beta: float) -> Value:
    if beta <= 0:
        raise Declined
    return _loss_gradient(clamp((x - y) / beta, -1, 1), grad, reduction)


def _bce_with_logits(x: Value, y: Value, weight: Any, positive: Any, reduction: int) -> Value:
    likelihood = log_sigmoid(x) if positive is None else log_sigmoid(x) * ((positive - 1) * y + 1)
    return reduce_loss(((1 - y) * x - likelihood) * (1 if weight is None else weight), reduction)


def _unary(op: str) -> Lowering:
    return lambda x: x.apply(op)


def _binary(op: str) -> Lowering:
    return lambda a, b: a.apply(op, b)


# Their tensor arguments are first converted to the result's floating-point type.
FLOATING: dict[str, Lowering] = {
    **{op: _unary(op) for op in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sin", "cos", "erf")},
    **{op: _unary(op) for op in ("floor", "ceil", "trunc")},
    "round.default": _unary("roundeven"),
    "rsqrt": lambda x: 1 / sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "div": divide,
    "pow": power,
    "lerp": lerp,
    "addcdiv": lambda x, a, b, value=1: x + a * value / b,
    "native_dropout_backward": lambda grad, mask, scale: grad * mask * scale,
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "threshold_backward": lambda grad, x, threshold: (x <= threshold).where(0, grad),
    "leaky_relu": lambda x, slope: (x > 0).where(x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, _: (x > 0).where(grad, grad * slope),
    "hardtanh": clamp,
    "hardtanh_backward": hardtanh_backward,
    "elu": lambda x, a, scale, inner: (x > 0).where(x * scale, (x * inner).apply("expm1") * (a * scale)),
    "elu_backward": elu_backward,
    "gelu": lambda x, approximate="none": x * _gelu_gate(x, approximate),
    "gelu_backward": gelu_backward,
    "silu": lambda x: x / (1 + exp(-x)),
    "softplus": lambda x, beta, limit: (x * beta > limit).where(x, exp(x * beta).apply("log1p") / beta),
    "softplus_backward": softplus_backward,
    "mse_loss": lambda x, y, reduction: reduce_loss(power(x - y, 2), reduction),
    "mse_loss_backward": lambda grad, x, y, reduction: _loss_gradient(2 * (x - y), grad, reduction),
    "huber_loss": lambda x, y, reduction, delta: reduce_loss(_huber(x - y, delta), reduction),
    "huber_loss_backward": lambda grad, x, y, how, d: _loss_gradient(clamp(x - y, -d, d), grad, how),
    "smooth_l1_loss": lambda x, y, reduction, beta: reduce_loss(_huber(x - y, beta) / beta, reduction),
    "smooth_l1_loss_backward": _smooth_l1_backward,
    "binary_cross_entropy_with_logits": _bce_with_logits,
}
# The same, for a result that may also be int64.
ARITHMETIC: dict[str, Lowering] = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": lambda a, b: a * b,
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "neg": _unary("neg"),
    "abs": _unary("abs"),
    "sign": sign,
    "sgn": sign,
    "relu": lambda x: (x < 0).where(0, x),
    "maximum": _binary("max"),
    "minimum": _binary("min"),
    "clamp": clamp,
    "clamp_min": clamp,
    "clamp_max": lambda x, high: clamp(x, None, high),
}
# Their arguments are converted to bool.
LOGICAL: dict[str, Lowering] = {
    **{f"{kind}_{op}": _binary(op) for op in ("and", "or", "xor") for kind in ("logical", "bitwise")},
    **{f"{kind}_not": lambda x: x.apply("xor", True) for kind in ("logical", "bitwise")},
}


def _compare(op: str, a: Value, b: Operand) -> Value:
    def example(x: Operand) -> Any:
        return torch.empty((1,) * bool(x.ndim), dtype=x.dtype) if isinstance(x, Value) else x

    dtype = torch.result_type(example(a), example(b))
    tests_equality = dtype == torch.bool and op in ("eq", "ne")
    if dtype not in (torch.float32, torch.float64, torch.int64) and not tests_equality:
        raise Declined
    return a.to(dtype).apply(op, b.to(dtype) if isinstance(b, Value) else b)


PREDICATES: dict[str, Lowering] = {
    **{op: partial(_compare, op) for op in COMPARISONS},
    "isnan": lambda x: _compare("ne", x, x),
}
