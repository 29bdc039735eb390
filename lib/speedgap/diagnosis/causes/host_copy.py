"""The same data copied into a tensor, or to another device, on every step."""

import ast
import math
from collections.abc import Iterator

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.causes.list_to_tensor import CONSTRUCTORS
from speedgap.diagnosis.codebase import Codebase
from speedgap.diagnosis.evidence import Evidence, share, sites
from speedgap.diagnosis.records import Site
from speedgap.diagnosis.source import Edit, Rewrite, Source, find, last_name

_COPIES = (".to", ".cuda", ".cpu", ".float", ".numpy", ".tolist", *CONSTRUCTORS)
_CONVERSIONS = {"from_numpy", "detach", *(name.rpartition(".")[2] for name in _COPIES)}
_SMALLEST_COPY = 2**12


def detect(seen: Evidence) -> Suspect | None:
    copies = [op for op in seen.ops if op.stack and not op.node and math.prod(op.output) >= _SMALLEST_COPY]
    samples = seen.where(lambda s: s.callee in _COPIES and seen.inside(seen.step, s.stack))
    large = {op.stack[-1] for op in copies} | {s.stack[-1] for s in samples if s.callee == ".tolist"}
    samples = [sample for sample in samples if sample.stack[-1] in large]
    if not samples:
        return None
    cost = share(samples)
    if any(op.device != "cpu" for op in seen.ops):
        # A copy first waits for queued kernels, which is no loss. Inspection timed it on an idle device.
        cost = seen.op_share([op for op in copies if op.stack[-1] in sites(samples)])
    site = sites(samples)[0]
    # One call may show as several operations on the same elements.
    sizes = [op.calls * math.prod(op.output) for op in copies if op.stack[-1] == site]
    elements = seen.per_step([max(sizes, default=0)])
    evidence = f"Each step copies {f'{elements:,.0f} elements' if elements else 'a tensor'} here."
    return Suspect(site, cost, evidence, _rewrites(seen, sites(samples)), samples)


def _rewrites(seen: Evidence, culprits: list[Site]) -> Iterator[Rewrite]:
    found = [(seen.source(site), seen.source(site).at(site, ast.Call)) for site in culprits]
    calls = [(source, call) for source, call in found if call]
    inner = {part for _, call in calls for part in find(call, ast.Call) if part is not call}
    outermost = [(source, call) for source, call in calls if call not in inner]
    yield Rewrite.of("copy it once, before the loop", (_hoisted(seen.code, *use) for use in outermost))
    yield Rewrite("copy only the rows in use", [edit for use in outermost for edit in _indexed_first(*use)])


def _only_converts(call: ast.Call) -> bool:
    converts = all(last_name(inner) in _CONVERSIONS for inner in find(call, ast.Call))
    return converts and not any(pair.arg in ("requires_grad", None) for pair in find(call, ast.keyword))


def _hoisted(code: Codebase, source: Source, call: ast.Call) -> Rewrite | None:
    """All passes share the one copy, so neither it nor what it is made from may be written to."""
    if not _only_converts(call) or code.may_change(source, call, (source.loops(call) or [None])[-1]):
        return None
    loops = [loop for loop in source.loops(call) if code.is_steady(source, call, loop)]
    if not loops:
        return None
    name = source.unused(f"copied_{call.lineno}_{call.col_offset}")
    edits = [source.before(loops[-1], f"{name} = {source.code(call)}"), source.replace(call, name)]
    # Libraries change weights, and arrays that they lend or are lent, with no line of the user's to show it.
    called = {inner.func for inner in find(call, ast.Call)}
    fields = [
        x for x in find(call, ast.Attribute) if x not in called and last_name(x.value) not in source.modules
    ]
    foreign = any(last_name(field.value) != "self" for field in fields) or code.says(
        "memmap|mmap_mode|buffer"
    )
    lent = any(code.is_lent(source, part, loops[-1]) for part in (*find(call, ast.Name), *fields))
    return Rewrite("", edits, assumes="no library changes the data" * (foreign or lent))


def _indexed_first(source: Source, call: ast.Call) -> list[Edit]:
    """`torch.tensor(data)[rows]` copies the rows alone, and still makes a copy on every pass."""
    pick = source.parent(call)
    is_read = isinstance(pick, ast.Subscript) and pick.value is call and isinstance(pick.ctx, ast.Load)
    if not is_read or not isinstance(call.func, ast.Attribute) or not _only_converts(call):
        return []
    while isinstance(outer := source.parent(pick), ast.Subscript) and outer.value is pick:
        pick = outer
    if not isinstance(pick.ctx, ast.Load):
        return []
    code, owner = source.code, source.code(call.func.value)
    rows = code(pick, [source.replace(call, "")])
    if call.func.attr == "tensor" and call.args:
        data = f"{owner}.as_tensor({code(call.args[0])}){rows}.detach()"
        options = "".join(f"{code(pair)}, " for pair in call.keywords)
        return [source.replace(pick, f"{data}.to({options}copy=True)" if options else f"{data}.clone()")]
    if call.func.attr in ("to", "cuda", "cpu", "float"):
        return [source.replace(pick, code(call, [source.replace(call.func.value, owner + rows)]))]
    return []


CAUSE = Cause(
    "host-copy",
    detect,
    "Convert the data and move it to its device once, before the loop, and index it there.",
    order=35,
)
