"""Runs samples of an operation through the compiler, many samples a program, and compares with PyTorch."""

import math
import random
import warnings
from dataclasses import dataclass
from functools import cache

import torch
from native import Native, like
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from speedgap.engine.compiler import operators, structured

LOWERINGS = {
    *operators.FLOATING,
    *operators.ARITHMETIC,
    *operators.LOGICAL,
    *operators.PREDICATES,
    *structured.STRUCTURED,
}
DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)
_NON_FINITE = [math.nan, math.inf, -math.inf, 0.0, -0.0]
_MAGNITUDES = [1e-42, 1e-30, 1e-8, 0.5, 1.0, 2.5, 6.0, 20.5, 87.0, 89.0, 104.0, 740.0, 2.0**31, 1e19, 1e30]
_SAMPLES_A_PROGRAM, _MOST_ELEMENTS = 24, 20_000
# These leave a call with a NaN to PyTorch.
_REFUSE_NANS = {"_safe_softmax", "elu_backward", "hardtanh_backward"}


@cache
def database():
    """Importing it takes seconds, and freezes the flags of `torch.backends`."""
    flags = vars(torch.backends.m)
    allowed = flags["__allow_nonbracketed_mutation_flag"]
    from torch.testing._internal.common_methods_invocations import op_db

    flags["__allow_nonbracketed_mutation_flag"] = allowed
    return {info.full_name.removeprefix("nn.functional."): info for info in op_db}


def lowering_of(operation):
    name = operation.name.removesuffix("_")
    overloaded = f"{name}.{operation.target.__name__.partition('.')[2]}"
    return overloaded if overloaded in LOWERINGS else name


@dataclass
class Case:
    """One call and its backward pass, as a function of tensors alone."""

    function: object
    leaves: list
    structure: object
    arguments: list
    seeds: list  # a gradient for each output that has one

    def forward(self, arguments):
        remaining = iter(arguments)
        leaves = [next(remaining) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.structure)
        return [y for y in tree_leaves(self.function(*args, **kwargs)) if isinstance(y, torch.Tensor)]

    def __call__(self, arguments, seeds):
        outputs = self.forward(arguments)
        if seeds:
            differentiable, wanted = ([x for x in xs if x.requires_grad] for xs in (outputs, arguments))
            outputs += torch.autograd.grad(differentiable, wanted, seeds, materialize_grads=True)
        return [y.detach().clone() for y in outputs]

    def __repr__(self):
        described = [f"{x.dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return f"{getattr(self.function, '__name__', '')}{tree_unflatten(described, self.structure)}"


def _fits(tensors):
    return all(0 < x.numel() <= _MOST_ELEMENTS and x.ndim <= 5 and x.dtype in DTYPES for x in tensors)


def cases_from(calls):
    """Leaves out each (function, args, kwargs) that PyTorch refuses, or whose tensors no step can take."""
    cases = []
    for function, args, kwargs in calls:
        leaves, structure = tree_flatten((args, kwargs))
        arguments = [x for x in leaves if isinstance(x, torch.Tensor)]
        if not _fits(arguments):
            continue
        case = Case(function, leaves, structure, [like(x, x) for x in arguments], [])
        try:
            with warnings.catch_warnings(action="ignore"):
                case.seeds = [torch.randn_like(y) for y in case.forward(case.arguments) if y.requires_grad]
                if _fits(case(case.arguments, case.seeds)):
                    cases.append(case)
        except (RuntimeError, TypeError, ValueError, OverflowError):
            continue
    return cases


def calls_of(info, dtype, most):
    """Up to `most` of its samples, and as many in other layouts, in place, or from its longer list."""
    chooser = random.Random(0)
    differentiable = info.supports_autograd and dtype.is_floating_point

    def some(samples):
        samples = list(samples)
        return chooser.sample(samples, min(most, len(samples)))

    def in_place(x, *args, **kwargs):
        return info.inplace_variant(x.clone(), *args, **kwargs)

    with warnings.catch_warnings(action="ignore"):
        samples = some(info.sample_inputs("cpu", dtype, requires_grad=differentiable))
        variants = [(info.op, sample.noncontiguous()) for sample in samples]
        variants += [(in_place, sample) for sample in samples if info.inplace_variant]
        variants += [(info.op, sample) for sample in some(info.reference_inputs("cpu", dtype))]
    chosen = [*((info.op, sample) for sample in samples), *some(variants)]
    return [(function, (sample.input, *sample.args), sample.kwargs) for function, sample in chosen]


def _drawn(x, choices):
    return torch.tensor(choices, dtype=x.dtype)[torch.randint(len(choices), x.shape)]


def _sprinkled(x, choices):
    return torch.where(torch.rand(x.shape) < 0.1, _drawn(x, choices), x) if x.is_floating_point() else x


# Each of these gives a tensor other values.
def unchanged(x):
    return x


def non_finite(x):
    return _sprinkled(x, _NON_FINITE)


def tied(x):
    return x.round().clamp(-2, 2) if x.is_floating_point() else x


def constant(x):
    return torch.full_like(x, 0.1) if x.requires_grad and x.dtype == torch.float32 else x


def extreme(x):
    if x.is_floating_point():
        return _drawn(x, [*_NON_FINITE, *_MAGNITUDES, *(-size for size in _MAGNITUDES)])
    if x.dtype == torch.bool:
        return x
    limits = torch.iinfo(x.dtype)
    return _drawn(x, [limits.min, limits.min + 1, 0, 1, 2, 127, 128, limits.max - 1, limits.max])


def extreme_without_nans(x):
    return extreme(x).nan_to_num(1, math.inf, -math.inf)


def difference(got, expected, scale, precision=None):
    """How two results differ, if by more than rounding in numbers of the size `scale`."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"got {got.dtype}{list(got.shape)}, expected {expected.dtype}{list(expected.shape)}"
    if got.is_floating_point():
        precision = precision or (3e-5 if got.dtype == torch.float32 else 1e-11)
        wrong = ~torch.isclose(got, expected, precision, precision * scale, equal_nan=True)
    else:
        wrong = got != expected
    if wrong.any():
        return f"at {wrong.nonzero()[0].tolist()} got {got[wrong][:3]}, expected {expected[wrong][:3]}"
    return None


def largest(tensors):
    finite = (x.detach().nan_to_num(0, 0, 0).abs().max().item() for x in tensors if x.is_floating_point())
    return max(finite, default=1)


class Batch:
    """Several cases in one program."""

    def __init__(self, cases):
        self.cases = cases
        tensors, structure = tree_flatten([(case.arguments, case.seeds) for case in cases])
        self.native = Native(lambda *given: self.run(tree_unflatten(given, structure)), tensors)
        self.used = set(map(lowering_of, self.native.lowered))

    def run(self, inputs):
        with warnings.catch_warnings(action="ignore"):
            return [case(*tensors) for case, tensors in zip(self.cases, inputs, strict=True)]

    def faults(self, change, infinity_as_nan=False):
        def inputs_of(case):
            seeds = [_sprinkled(x, [math.nan]) if change is non_finite else x for x in case.seeds]
            return [like(x, change(x)) for x in case.arguments], list(map(like, case.seeds, seeds))

        inputs = list(map(inputs_of, self.cases))
        results = self.native(*tree_leaves(inputs))
        try:
            expected = self.run(inputs)
        except (RuntimeError, IndexError) as error:
            if results is not None:
                yield f"{change.__name__}: {self.cases[0]} accepts what PyTorch refuses: {error}"
            return
        if results is None:
            if not (self.used & _REFUSE_NANS and change in (non_finite, extreme)):
                yield f"{change.__name__}: {self.cases[0]} refuses what PyTorch accepts"
            return
        for case, tensors, ours, theirs in zip(self.cases, inputs, results, expected, strict=True):
            given = tree_leaves(tensors)
            scale = 1 if change in (extreme, extreme_without_nans) else largest([*given, *theirs])
            precision = 3e-5 if any(x.dtype == torch.float32 for x in given) else None
            for index, pair in enumerate(zip(ours, theirs, strict=True)):
                pair = [x + x * 0 for x in pair] if infinity_as_nan else pair
                if found := difference(*pair, scale, precision):
                    yield f"{change.__name__}: {case}, result {index}: {found}"
                    break


def check(cases, changes, *, together=_SAMPLES_A_PROGRAM, **options):
    """Asserts that each change of values leaves the results equal. Returns the lowerings that were used."""
    faults, used = [], set()
    for start in range(0, len(cases), together):
        batch = Batch(cases[start : start + together])
        used |= batch.used
        faults += [fault for change in changes for fault in batch.faults(change, **options)]
    assert not faults, "\n".join([f"{len(faults)} faults:", *faults[:: 1 + len(faults) // 8]])
    return used
