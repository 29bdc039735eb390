"""A tensor built from a Python list, one element at a time."""

import ast
import math
import re
from collections.abc import Iterator

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.evidence import LOADING, Evidence, share, sites
from speedgap.diagnosis.records import Op, Sample, Site
from speedgap.diagnosis.source import Edit, Rewrite, Source, find, keyword, last_name

_TYPED = {"FloatTensor": "float32", "Tensor": "float32", "DoubleTensor": "float64", "LongTensor": "int64"}
_TENSORFLOW = ("constant", "constant_v1", "convert_to_tensor_v2_with_dispatch")
CONSTRUCTORS = (
    *(f"torch.{name}" for name in ("tensor", "as_tensor", "asarray", "IntTensor", *_TYPED)),
    *(f"tensorflow.{name}" for name in _TENSORFLOW),
    ".new_tensor",
)
_NAMES = {name.rpartition(".")[2] for name in CONSTRUCTORS}
_AROUND_A_CONSTRUCTOR = ("lift_fresh", "empty", "_to_copy", "detach")
# Copying an array takes about a nanosecond an element, and walking a list tens.
_WALKING_SECONDS, _FEWEST_ELEMENTS = 8e-9, 24
_AS_ARRAY = """

def {name}(items):
    \"""One array, of the dtype that `torch.tensor` would choose.\"""
    array = {numpy}.array(items)
    while isinstance(items, (list, tuple)) and items:
        items = items[0]
    from_python = array.dtype == {numpy}.float64 and not hasattr(items, "dtype")
    return array.astype({numpy}.float32) if from_python else array

"""


def _made_at(seen: Evidence, site: Site) -> list[Op]:
    return [op for op in seen.ops if op.stack[-1:] == (site,)]


def walks_a_list(seen: Evidence, site: Site) -> bool:
    samples = [sample for sample in seen.all_samples if sample.stack[-1] == site]
    made = max(_made_at(seen, site), key=lambda op: op.calls, default=None)
    if made and math.prod(made.output) < _FEWEST_ELEMENTS:
        return False
    if kinds := {sample.argument for sample in samples} - {""}:
        return not kinds <= {"ndarray", "memmap", "Tensor", "EagerTensor"}
    if not made or not seen.pace.step_seconds:
        return True
    elements = seen.per_step(op.calls * math.prod(op.output) for op in _made_at(seen, site))
    return share(samples) * seen.pace.step_seconds / elements > _WALKING_SECONDS


def detect(seen: Evidence) -> Suspect | None:
    # A constructor may also be reached through `map`, `partial` or a library, and then shows by its result.
    lifts = {op.stack[-1] for op in seen.ops if op.stack and op.name == "lift_fresh"}
    lifts -= {op.stack[-1] for op in seen.ops if op.stack and op.name not in _AROUND_A_CONSTRUCTOR}
    samples = seen.where(
        lambda s: (
            s.callee in CONSTRUCTORS or (s.stack[-1] in lifts and not s.within(*LOADING, "numpy", "PIL"))
        )
    )
    slow = [site for site in sites(samples) if walks_a_list(seen, site)]
    if not slow:
        return None
    samples = [sample for sample in samples if sample.stack[-1] in slow]
    size = "".join(f" of {math.prod(op.output):,} elements" for op in _made_at(seen, slow[0])[:1])
    evidence = f"A tensor{size} is filled from a Python sequence, which is read one element at a time."
    return Suspect(slow[0], share(samples), evidence, _rewrites(seen, samples), samples)


def _rewrites(seen: Evidence, samples: list[Sample]) -> Iterator[Rewrite]:
    callees = {sample.stack[-1]: sample.callee for sample in samples}
    yield Rewrite.of("stack the items with NumPy first", (_with_numpy(seen, *x) for x in callees.items()))
    edits = []
    for site, callee in callees.items():
        source = seen.source(site)
        if callee.startswith("torch") and (call := source.at(site, ast.Call)) and call.args:
            torch, imports = source.module("torch")
            stacked = f"{torch}.stack(list({source.code(call.args[0])})).detach()"
            edits += [*imports, *_given(source, call, stacked)]
    yield Rewrite("stack the tensors", edits)


def _given(source: Source, call: ast.Call, items: str) -> list[Edit]:
    """The constructor gets a new array or tensor, which it need not copy again."""
    edits = [source.replace(call.args[0], items)]
    plain = {pair.arg for pair in call.keywords} <= {"dtype", "device"}
    if last_name(call) == "tensor" and isinstance(call.func, ast.Attribute) and plain:
        edits.append(source.replace(call.func, f"{source.code(call.func.value)}.as_tensor"))
    return edits


def _with_numpy(seen: Evidence, site: Site, callee: str) -> Rewrite | None:
    source, name = seen.source(site), callee.rpartition(".")[2]
    numpy, imports = source.module("numpy", "np")
    helper = source.unused("as_array")
    defined = [
        *imports,
        source.at_start(_AS_ARRAY.format(name=helper, numpy=numpy).replace("    ", source.tab)),
    ]
    maps = [call for call in find(source.statement(site), ast.Call) if last_name(call) == "map"]
    if maps and name not in _NAMES:
        through = f"lambda items: {source.code(maps[0].args[0])}({helper}(items))"
        return Rewrite("", [*defined, source.replace(maps[0].args[0], through)])
    if not (call := source.at(site, ast.Call)) or not call.args:
        return None
    items, assumes = call.args[0], ""
    seen_dtype = "".join(op.dtype for op in _made_at(seen, site)[:1])
    if last_name(items) == "tolist" and isinstance(items, ast.Call) and seen_dtype:
        items, dtype = items.func.value, seen_dtype  # type: ignore[attr-defined]
    elif name in _TYPED or keyword(call, "dtype") or name == "new_tensor":
        dtype = _TYPED.get(name, "")  # or else the constructor converts
    elif callee.startswith("torch"):
        # The dtype that was seen may not last, as when rewards have only been whole numbers so far.
        return Rewrite("", [*defined, *_given(source, call, f"{helper}({source.code(items)})")])
    else:
        dtype = seen_dtype or "float32"
        assumes = "the items stay whole numbers" * ("float" not in dtype)
    typed = f", dtype={numpy}.{dtype}" if re.fullmatch(r"(float|int)\d+", dtype) else ""
    return Rewrite(
        "", [*imports, *_given(source, call, f"{numpy}.array({source.code(items)}{typed})")], assumes=assumes
    )


CAUSE = Cause(
    "list-to-tensor",
    detect,
    "Use `torch.from_numpy(np.stack(items))`, or keep the data in one array and index it.",
    order=10,
    callees=CONSTRUCTORS,
)
