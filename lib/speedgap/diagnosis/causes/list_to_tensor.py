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
    callees = {sample.stack[-1]: sample.callee.rpartition(".")[2] for sample in samples}
    for how in ("array", "tensors", "float32"):
        edits: list[Edit] = []
        for site, callee in callees.items():
            source = seen.source(site)
            made = [op.dtype for op in _made_at(seen, site)[:1]]
            maps = [call for call in find(source.statement(site), ast.Call) if last_name(call) == "map"]
            if maps and callee not in _NAMES:
                numpy, imports = source.module("numpy", "np")
                function, typed = maps[0].args[0], "".join(f", dtype={numpy}.{dtype}" for dtype in made)
                through = f"lambda items: {source.code(function)}({numpy}.array(items{typed}))"
                edits += [source.replace(function, through), *imports]
            elif (call := source.at(site, ast.Call)) and call.args:
                dtype = _TYPED.get(callee) or "".join(made) or (how if how == "float32" else "")
                edits += _through_array(source, call, callee, dtype, how == "tensors")
        yield Rewrite("stack the items with NumPy first" if how != "tensors" else "stack the tensors", edits)


def _through_array(source: Source, call: ast.Call, callee: str, dtype: str, of_tensors: bool) -> list[Edit]:
    items = call.args[0]
    if of_tensors:
        torch, imports = source.module("torch")
        return [source.replace(call, f"{torch}.stack(list({source.code(items)}))"), *imports]
    if isinstance(items, ast.Call) and last_name(items) == "tolist":
        items = items.func.value  # type: ignore[attr-defined]
    numpy, imports = source.module("numpy", "np")
    typed = f", dtype={numpy}.{dtype}" if re.fullmatch(r"(float|int)\d+", dtype) else ""
    edits = [source.replace(call.args[0], f"{numpy}.array({source.code(items)}{typed})"), *imports]
    if callee == "tensor" and isinstance(call.func, ast.Attribute) and not keyword(call, "requires_grad"):
        edits.append(source.replace(call.func, f"{source.code(call.func.value)}.as_tensor"))
    return edits


CAUSE = Cause(
    "list-to-tensor",
    detect,
    "Use `torch.from_numpy(np.stack(items))`, or keep the data in one array and index it.",
    order=10,
    callees=CONSTRUCTORS,
)
