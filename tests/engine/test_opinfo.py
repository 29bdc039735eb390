"""Every lowering against PyTorch's own OpInfo samples, forward and backward, with ordinary and edge values.

SPEEDGAP_SAMPLES=1000 takes all the samples in place of a seeded few.
"""

import itertools
import math
import operator
import os
from functools import partial

import opinfo
import pytest
import torch
from native import Native
from torch.nn import functional as F
from torch.utils._pytree import tree_flatten

from speedgap.engine.trace import Unsupported

SAMPLES = int(os.environ.get("SPEEDGAP_SAMPLES", "4"))


def own(names):
    return {name: name for name in names.split()}


def with_backward(names):
    return {name: f"{name} {name}_backward" for name in names.split()}


CONVOLUTIONS = [f"{kind}{n}d" for kind in ("conv", "conv_transpose") for n in (1, 2, 3)]
# An OpInfo's name, and the lowerings that its samples must reach.
ELEMENTWISE = {
    **own("exp expm1 log log1p sqrt rsqrt sin cos erf floor ceil trunc reciprocal neg abs sign"),
    **own("add sub rsub mul pow lerp addcmul addcdiv maximum minimum clamp clamp_min clamp_max"),
    **own("eq ne lt le gt ge isnan logical_and logical_or logical_xor logical_not"),
    **own("bitwise_and bitwise_or bitwise_xor bitwise_not native_dropout_backward"),
    **own("silu clone fill masked_fill tril triu"),
    **with_backward("sigmoid tanh leaky_relu hardtanh elu gelu softplus"),
    **dict.fromkeys(["bool", "byte", "int", "long", "float", "double"], "_to_copy"),
    "abs": "abs sgn",
    "div.no_rounding_mode": "div",
    "__rpow__": "pow",
    "relu": "relu threshold_backward",
    "selu": "elu",
    "celu": "elu_backward",
    "round": "round.default",
    "where": "where.self",
    "zero_": "zero",
}
OTHERS = {
    **own("zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full scalar_tensor arange"),
    **own("mm bmm mv dot addmm addmv baddbmm sum mean amax amin argmax argmin all any logsumexp"),
    **own("cat stack gather index_select scatter_add constant_pad_nd"),
    **with_backward("mse_loss huber_loss smooth_l1_loss native_layer_norm native_batch_norm avg_pool2d"),
    **own("binary_cross_entropy_with_logits"),
    **dict.fromkeys(CONVOLUTIONS, "convolution convolution_backward"),
    "matmul": "mul",
    "linear": "mm",
    "max.reduction_no_dim": "max.default",
    "min.reduction_no_dim": "min.default",
    "max.reduction_with_dim": "max.dim",
    "min.reduction_with_dim": "min.dim",
    "linalg.vector_norm": "linalg_vector_norm",
    "var": "var.correction",
    "std": "std.correction",
    "softmax": "_softmax _softmax_backward_data",
    "log_softmax": "_log_softmax _log_softmax_backward_data",
    "torch.ops.aten._safe_softmax.default": "_safe_softmax",
    "layer_norm": "native_layer_norm",
    "batch_norm": "native_batch_norm",
    "nll_loss": "nll_loss_forward nll_loss_backward",
    "cross_entropy": "nll_loss_forward",
    "embedding": "embedding embedding_dense_backward",
    "__getitem__": "index.Tensor",
    "scatter": "scatter.src scatter.value",
    "select": "select_backward",
    "slice": "slice_backward",
    "diff": "slice_backward",
    "pad.circular": "copy new_empty new_empty_strided",
    "max_pool2d": "max_pool2d_with_indices max_pool2d_with_indices_backward",
    "interpolate.nearest": "upsample_nearest2d upsample_nearest2d_backward",
}
ENTRIES = ELEMENTWISE | OTHERS
WITHOUT_OPINFO = "empty empty_like empty_strided lift_fresh_copy _is_all_true _is_any_true"
ONLY_ON_A_GPU = "cudnn_batch_norm cudnn_batch_norm_backward"
# Which of the two these give depends on the order of their arithmetic, or on PyTorch's choice of kernel.
INFINITY_OR_NAN = {"addcmul", "gelu", "layer_norm", "native_layer_norm", "native_batch_norm", "batch_norm"}
QUICK = {"add", "pow", "int", "elu", "hardtanh", "std", "nll_loss", "scatter"}
ORDINARY = [opinfo.unchanged, opinfo.non_finite, opinfo.tied, opinfo.constant]


def lowered_forms(name, dtype):
    """Calls to add where few of PyTorch's samples, or none, have the form that is lowered."""

    def make(*shape):
        return (5 * torch.randn(shape)).to(dtype).requires_grad_(dtype.is_floating_point)

    column, images = torch.randint(7, (5, 1)), make(2, 3, 7, 9)
    forms = {
        "scatter": [(make(5, 7), 1, column, make(6, 2)), (make(7, 5), 0, column.T, 3)],
        "scatter_add": [(make(5, 7), -1, column, make(5, 1)), (make(7, 5), 0, column.T.int(), make(2, 6))],
        "max_pool2d": [(images, 2), (images, (3, 2)), (images[0], [4])],
        "avg_pool2d": [(images, 2), (images, (3, 2)), (images[0], [4])],
        "interpolate.nearest": [(images, None, 2), (images, (7, 27))],
        "__getitem__": [(images, (slice(None), column % 3 - 3, column.T)), (images, [1, 0, -1])],
        "nll_loss": [(make(5, 7), column[:, 0]), (make(7), column[0, 0])],
        "linalg.vector_norm": [(images, order, (1, 3)) for order in (1, 2, torch.inf)],
        "argmax": [(images, 2)],
        "argmin": [(images, -1)],
        "constant_pad_nd": [(images, (1, -2, 0, 3))],
    }
    return [(opinfo.database()[name].op, args, {}) for args in forms.get(name, [])]


def with_nine_images(call):
    function, (x, weight, *rest), options = call
    shape = (9, *x.shape[1 - weight.ndim :])
    images = (5 * torch.randn(shape)).to(x.dtype).requires_grad_(x.requires_grad)
    return function, (images, weight, *rest), options


def can_be_captured(name, args, kwargs):
    masked = name == "__getitem__" and any(
        torch.is_tensor(x) and x.dtype in (torch.bool, torch.uint8) for x in tree_flatten(args[1:])[0]
    )
    return not masked and "max_norm" not in kwargs


def cases_of(name, dtypes=opinfo.DTYPES):
    torch.manual_seed(0)
    info, calls = opinfo.database()[name], []
    for dtype in (dtype for dtype in dtypes if info.supports_dtype(dtype, "cpu")):
        calls += opinfo.calls_of(info, dtype, SAMPLES) + lowered_forms(name, dtype)
    calls = [call for call in calls if can_be_captured(name, *call[1:])]
    return opinfo.cases_from(map(with_nine_images, calls) if name in CONVOLUTIONS else calls)


def test_every_lowering_has_samples():
    reached = " ".join([*ENTRIES.values(), WITHOUT_OPINFO, ONLY_ON_A_GPU]).split()
    assert set(reached) == opinfo.LOWERINGS


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in ENTRIES]
)
def test_samples(name):
    changes = ORDINARY + [opinfo.extreme, opinfo.extreme_without_nans] * (name in ELEMENTWISE)
    if name in CONVOLUTIONS:  # some of PyTorch's kernels multiply the padding by the weights, and some do not
        changes = [opinfo.unchanged, opinfo.tied] + [non_finite_images] * ("transpose" not in name)
    if name == "std":  # PyTorch's is not always zero for equal values, and its gradient then is noise
        changes.remove(opinfo.constant)
    used = opinfo.check(cases_of(name), changes, infinity_as_nan=name in INFINITY_OR_NAN)
    assert used >= set(ENTRIES[name].split())


def non_finite_images(x):
    return opinfo.non_finite(x) if len(x) == 9 else x


def test_lowerings_without_an_opinfo():
    def function(x):
        blanks = torch.empty(5, 3), torch.empty_like(x), torch.ops.aten.empty_strided((5, 3), (1, 5))
        tests = (x > -1)._is_all_true(), (x > 1)._is_any_true()
        return [blank.copy_(x) for blank in blanks], tests, torch.ops.aten.lift_fresh_copy(x)

    torch.manual_seed(0)
    used = opinfo.check(
        opinfo.cases_from([(function, (torch.randn(5, 3),), {})]), [*ORDINARY, torch.zeros_like]
    )
    assert used >= set(WITHOUT_OPINFO.split())


def with_index(value, x):
    """The last of an index's elements is replaced."""
    if x.dtype not in (torch.int64, torch.int32):
        return x
    flat = x.flatten().clone()
    flat[-1] = max(min(value, torch.iinfo(x.dtype).max), torch.iinfo(x.dtype).min)
    return flat.view(x.shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gather", "index_select", "embedding", "__getitem__", "scatter", "scatter_add", "nll_loss"]
)
def test_an_index_is_refused_exactly_when_pytorch_refuses_it(name):
    changes = [partial(with_index, value) for value in (*range(-11, 12), -100, 2**32, 2**63 - 1, -(2**63))]
    for change in changes:
        change.__name__ = f"index {change.args[0]}"
    opinfo.check(cases_of(name, [torch.float32]), changes, together=1)


@pytest.mark.slow
def test_no_input_that_pytorch_refuses_is_compiled():
    infos = [opinfo.database()[name] for name in ENTRIES]
    refused = 0
    for info in (info for info in infos if info.error_inputs_func):
        for sample in (error.sample_input for error in info.error_inputs("cpu")):
            leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
            case = opinfo.Case(info.op, leaves, structure, [x for x in leaves if torch.is_tensor(x)], [])
            try:
                case.forward(case.arguments)
            except Exception:
                refused += 1
                with pytest.raises(Unsupported):
                    Native(lambda *tensors, case=case: case.forward(tensors), case.arguments)
    assert refused > 100


NUMBERS = [True, 0, 1, -1, 3, 300, -(2**31) - 1, 2**53 + 1, 2**63, 0.5, -2.5, 1e-42, 1e39, math.inf, math.nan]
WITH_A_NUMBER = {
    "arithmetic": [operator.add, operator.sub, operator.mul, operator.truediv, operator.pow],
    "reflected": [lambda x, n: n - x, lambda x, n: n / x, lambda x, n: n**x, lambda x, n: x.add(x, alpha=n)],
    "comparisons": [operator.eq, operator.lt, operator.ge, operator.and_, operator.xor],
    "bounds": [torch.clamp_min, torch.clamp_max, lambda x, n: x.clamp(2, n), F.leaky_relu],
    "weights": [lambda x, n: x.lerp(x.flip(0), n), lambda x, n: x.addcmul(x, x, value=n)],
    "fills": [
        torch.full_like,
        lambda x, n: x.masked_fill(x.flip(0).bool(), n),
        lambda x, n: torch.where(x.bool(), n, x),
        lambda x, n: x.scatter(0, torch.tensor([2]), n),
    ],
    "conversions": [
        lambda x, n: [torch.full_like(x, n).to(dtype) for dtype in opinfo.DTYPES],
        lambda x, n: [x * torch.tensor(n), x < torch.tensor(n), x.clone().copy_(torch.tensor(n))],
        lambda x, n: torch.arange(n, n + 4, 1.5, dtype=x.dtype) if abs(n) < 1000 else x,
        lambda x, n: torch.arange(n, n - 600, -7, dtype=x.dtype) if abs(n) < 2**40 else x,
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("family", WITH_A_NUMBER)
def test_python_numbers_of_any_size_with_any_dtype(family):
    torch.manual_seed(0)
    calls = [
        (function, ((9 * torch.rand(37)).to(dtype), number), {})
        for function in WITH_A_NUMBER[family]
        for dtype in opinfo.DTYPES
        for number in NUMBERS
    ]
    opinfo.check(opinfo.cases_from(calls), [opinfo.unchanged, opinfo.non_finite, opinfo.extreme])


@pytest.mark.slow
def test_any_two_dtypes():
    torch.manual_seed(0)
    functions = [
        *(torch.add, torch.div, torch.maximum, torch.lt, torch.logical_and, torch.clamp_min),
        lambda x, y: x.clone().mul_(y),
        lambda x, y: x.clone().copy_(y),
        lambda x, y: torch.where(x.bool(), x, y),
        lambda x, y: torch.cat([x, y.view(-1)]),
    ]
    calls = [
        (function, ((9 * torch.rand(19)).to(first), (9 * torch.rand(shape)).to(second)), {})
        for function in functions
        for first, second in itertools.permutations(opinfo.DTYPES, 2)
        for shape in ((19,), ())
    ]
    opinfo.check(opinfo.cases_from(calls), [opinfo.unchanged, opinfo.extreme, opinfo.extreme])
