"""Counts PyTorch operations as the dispatcher sees them, backward included."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from speedgap.checks.work import Kind, Operation
from speedgap.frameworks import dtype_name
from speedgap.interrupts import uninterrupted


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> int:
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _linear(inputs: torch.Tensor, *weights: torch.Tensor) -> int:
    return 2 * math.prod(inputs.shape[:-1]) * sum(weight.numel() for weight in weights if weight.ndim > 1)


def _recurrent_backward(inputs: torch.Tensor, *weights: torch.Tensor) -> int:
    """The first weight meets the input, whose gradient counts only if it is wanted."""
    return 2 * _linear(inputs, *weights) - _linear(inputs, weights[0]) * (not inputs.requires_grad)


def _convolution_backward(
    gradient: torch.Tensor, inputs: torch.Tensor, weight: torch.Tensor, *rest: Any
) -> int:
    """Each gradient repeats the forward work. PyTorch's own formula forgets the groups."""
    transposed, wanted = rest[4], rest[7]
    features = inputs if transposed else gradient
    return 2 * features.numel() * math.prod(weight.shape[1:]) * sum(wanted[:2])


# Products for which PyTorch's own counter has no formula, from their positional arguments.
_PRODUCTS: dict[str, Callable[..., int]] = {
    "dot": lambda a, b: 2 * a.numel(),
    "vdot": lambda a, b: 2 * a.numel(),
    "mv": lambda matrix, vector: 2 * matrix.numel(),
    "addmv": lambda _, matrix, vector: 2 * matrix.numel(),
    "addr": lambda _, a, b: 2 * a.numel() * b.numel(),
    "addmm": lambda _, a, b: _linear(a, b),
    "_addmm_activation": lambda _, a, b: _linear(a, b),
    "addbmm": lambda _, a, b: 2 * a.numel() * b.shape[-1],
    "baddbmm": lambda _, a, b: 2 * a.numel() * b.shape[-1],
    "mkldnn_linear": lambda x, weight, *_: _linear(x, weight),
    "mkldnn_linear_backward": lambda x, _, weight, wanted: _linear(x, weight) * sum(wanted[:2]),
    "mkldnn_rnn_layer": lambda *args: _linear(*args[:3]),
    "mkldnn_rnn_layer_backward": lambda *args: _recurrent_backward(*args[:3]),
    "_cudnn_rnn": lambda inputs, weights, *_: _linear(inputs, *weights),
    "_cudnn_rnn_backward": lambda inputs, weights, *_: _recurrent_backward(inputs, *weights),
    "_scaled_dot_product_flash_attention_for_cpu": lambda *args: _attention(*args[:3]),
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda *args: 2 * _attention(*args[1:4]),
}
_MOVEMENT = frozenset(
    """_local_scalar_dense _mkldnn_reshape _to_copy _to_dense _unsafe_view arange cat clone constant_pad_nd
    copy embedding empty empty_like empty_strided eye fill flip full full_like gather index index_select
    lift_fresh_copy new_empty new_empty_strided new_full new_ones new_zeros ones ones_like repeat resize roll
    scalar_tensor select_backward set slice_backward stack to_mkldnn tril triu unsafe_split zero zeros
    zeros_like""".split()  # noqa: SIM905
)
# Arithmetic that is linear in its largest tensor but that PyTorch does not tag as pointwise.
_LINEAR_COST = frozenset(
    """_fused_adam _fused_adamw _fused_sgd _log_softmax _softmax all amax amin any argmax argmin avg_pool2d
    bernoulli binary_cross_entropy binary_cross_entropy_with_logits cumsum elu embedding_dense gelu hardtanh
    huber_loss index_add index_put leaky_relu linalg_vector_norm log_sigmoid log_sigmoid_forward masked_fill
    max max_pool2d_with_indices mean min mse_loss native_batch_norm native_dropout native_group_norm
    native_layer_norm nll_loss nll_loss_forward normal prod rand rand_like randint randn randn_like scatter
    scatter_add sigmoid silu smooth_l1_loss softplus std sum tanh threshold uniform var _is_all_true
    _is_any_true eq ne rsub _safe_softmax _native_batch_norm_legit _native_batch_norm_legit_no_training
    cudnn_batch_norm logsumexp _adaptive_avg_pool2d""".split()  # noqa: SIM905
)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _cost(op: Any, args: Any, kwargs: Any, result: Any) -> tuple[Kind, int | None]:
    name = op.overloadpacket.__name__.removesuffix("_")
    tensors = _tensors((args, result))
    if op.namespace != "aten" or any(tensor.is_nested for tensor in tensors):
        return "uncounted", None
    if op.is_view or torch.Tag.inplace_view in op.tags or name in _MOVEMENT:
        return "movement", 0
    if any(tensor.layout not in (torch.strided, torch._mkldnn) for tensor in tensors):  # type: ignore[attr-defined]
        return "uncounted", None  # the dense formulas would overstate sparse work
    if name == "convolution_backward":
        return "convolution", _convolution_backward(*args)
    if name in _PRODUCTS:
        return "product", _PRODUCTS[name](*args)
    if formula := flop_registry.get(op.overloadpacket):
        options = {key: value for key, value in kwargs.items() if key != "out"}
        return "convolution" if "conv" in name else "product", formula(*args, **options, out_val=result)
    if name.startswith(("_foreach_", "_fused_")) and isinstance(args[0], list | tuple):
        return "elementwise", sum(tensor.numel() for tensor in args[0])
    forward_name = name.removesuffix("_data").removesuffix("_backward")
    if torch.Tag.pointwise in op.tags or forward_name in _LINEAR_COST:
        return "elementwise", max(tensor.numel() for tensor in tensors)
    return "uncounted", None


def _stride(name: str, args: Any) -> tuple[int, ...]:
    position = {"convolution": 3, "convolution_backward": 4}.get(name)
    return tuple(args[position]) if position else ()


def _call(op: Any, args: Any, kwargs: Any) -> Any:
    return op(*args, **kwargs)


class _Watcher(TorchDispatchMode):
    def __init__(self, report: Callable[[Operation], None], run: Callable[..., Any]) -> None:
        super().__init__()
        self.report, self.run = report, run

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Under inference mode, composites such as `linear` arrive whole.
        if op._can_decompose():
            with self:
                return op.decompose(*args, **kwargs)
        result = self.run(op, args, kwargs)
        inputs, outputs = ([t for t in _tensors(side) if not t.is_nested] for side in (args, result))
        if _tensors((args, result)):
            kind, flops = _cost(op, args, kwargs, result)
            shapes = tuple(tuple(tensor.shape) for tensor in inputs)
            output = tuple(outputs[0].shape) if outputs else ()
            name, first = op.overloadpacket.__name__, _tensors((result, args))[0]
            dtype, stride = dtype_name(first.dtype), _stride(name, args)
            self.report(Operation(name, kind, shapes, output, dtype, flops, 1, stride, first.device.type))
        return result


@contextmanager
def watch(report: Callable[[Operation], None], run: Callable[..., Any] = _call) -> Iterator[None]:
    """`run(op, args, kwargs)` executes each operation, and may time it."""
    with uninterrupted():  # half an import would leave SymPy broken for the rest of the session
        import_module("torch._dynamo")
    # The fused Transformer path is one opaque operation.
    fused_transformer = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.compiler.set_stance("force_eager"), _Watcher(report, run):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused_transformer)
