"""What is known of PyTorch's kernels: which accept any values, suit a CUDA graph, or are worth using."""

import math

import torch

from speedgap.engine import internals
from speedgap.engine.trace import Operation, Trace, View

_MATRIX_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
PRODUCTS = (*_MATRIX_PRODUCTS, "convolution", "convolution_backward")
# A capture that fails can leave CUDA unusable, so only kernels that never wait for the GPU are named.
_NEVER_WAIT = {
    *PRODUCTS,
    *("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "upsample_nearest2d"),
    *("upsample_bilinear2d", "reflection_pad2d", "native_group_norm", "log_sigmoid_forward", "log_sigmoid"),
    *("native_dropout", "bernoulli", "bernoulli_", "normal_", "uniform_", "exponential_"),
    *("rand", "randn", "rand_like", "randn_like", "randint", "cumsum", "flip", "roll", "repeat", "sort"),
    *("topk", "embedding_dense", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"),
    "_thnn_fused_lstm_cell_backward_impl",
}
# On a CPU these too either return or raise, whatever their tensors hold.
_NEVER_HANG = {*_NEVER_WAIT, "normal", "multinomial"}
# In multiply-adds. Below the first cuBLAS cannot make up for ending a fused kernel; above the second it must.
_SMALL_PRODUCT, _LARGE_PRODUCT = 2**25, 2**30


def can_be_captured(operation: Operation) -> bool:
    known = operation.name.removesuffix("_backward") in _NEVER_WAIT
    # A graph advances only the default generator.
    own_generator = operation.generator and operation.generator not in torch.cuda.default_generators
    return (known or torch.Tag.pointwise in operation.target.tags) and not own_generator


def takes_any_values(operation: Operation, given: list[View]) -> bool:
    """Whether a kernel that can be captured accepts whatever its tensors hold."""
    return all(view.block.dtype.is_floating_point for view in given) and "bernoulli" not in operation.name


def always_returns(operation: Operation) -> bool:
    """Whether a CPU kernel may run before the step's own validation of its inputs is confirmed."""
    plain = torch.Tag.pointwise in operation.target.tags and not operation.name.startswith("special_")
    return plain or operation.name in _NEVER_HANG


def _multiply_adds(operation: Operation) -> int:
    left, right = (view.geometry.shape for view in operation.args[-2:])
    return math.prod(left) * right[-1]


def choices(trace: Trace) -> dict[str, set[int]]:
    """The ways to share a step's products with cuBLAS and cuDNN, as the ids of the operations they get."""
    products = [x for x in trace.operations if x.name in PRODUCTS and x.args[0].block.on_gpu]
    sizes = {id(x): _multiply_adds(x) if x.name in _MATRIX_PRODUCTS else _LARGE_PRODUCT for x in products}
    few, many = ({key for key, n in sizes.items() if n > limit} for limit in (_LARGE_PRODUCT, _SMALL_PRODUCT))
    return {"CUDA graph": few} | ({"CUDA graph, with cuBLAS and cuDNN": many} if many != few else {})


def may_use_tf32(trace: Trace) -> bool:
    """Whether the settings let eager PyTorch round any of this step's products to ten bits."""
    return any(
        internals.gpu_precisions()[operation.name not in _MATRIX_PRODUCTS] == "tf32"
        for operation in trace.operations
        if operation.name in PRODUCTS and operation.args[0].block.on_gpu
    )
