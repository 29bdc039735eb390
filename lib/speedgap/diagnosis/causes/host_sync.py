"""Numbers read out of tensors one at a time, each of which also stops a GPU."""

import ast
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.codebase import Codebase
from speedgap.diagnosis.evidence import Evidence, ranked, share
from speedgap.diagnosis.flow import can_wait_for, is_read_later
from speedgap.diagnosis.records import Site
from speedgap.diagnosis.source import Edit, Rewrite, Source, find, last_name

_READS = (".item", "builtins.float", "builtins.int", "builtins.bool")
_READERS, _READ_OP = [name.rpartition(".")[2] for name in _READS], "_local_scalar_dense"
_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)


def detect(seen: Evidence) -> Suspect | None:
    reads = [op for op in seen.ops if op.name == _READ_OP and op.stack and not op.node]
    if on_device := [op for op in reads if op.device != "cpu"]:
        # Waiting for queued kernels is no loss, so only the round trips count, timed on an idle device.
        reads, cost, samples = on_device, seen.op_share(on_device), []
    else:
        # Here the cost is in the many calls, with the indexing that feeds them.
        calls = ranked((op.stack[-1], op.calls) for op in reads)
        called = {sample.stack[-1] for sample in seen.samples if sample.callee in _READS}
        busy = [site for site, count in calls.items() if seen.per_step([count]) >= 16 and site in called]
        reads = [op for op in reads if op.stack[-1] in busy]
        heavy = {op.stack[-1] for op in seen.ops if op.stack and op.is_matrix}
        samples = seen.where(
            lambda s: s.stack[-1] not in heavy and any(site.covers(s.stack[-1]) for site in busy)
        )
        cost = share(samples)
    if not reads:
        return None
    culprits = list(ranked((op.stack[-1], op.calls) for op in reads))
    evidence = f"A step reads {seen.per_step(op.calls for op in reads):,.0f} single numbers back into Python."
    return Suspect(culprits[0], cost, evidence, _rewrites(seen, culprits), samples)


def _rewrites(seen: Evidence, culprits: list[Site]) -> Iterator[Rewrite]:
    found = [(seen.source(site), seen.source(site).at(site, ast.Call)) for site in culprits]
    calls = [(source, call) for source, call in found if call]
    yield Rewrite.of("read the whole tensor once, with tolist", (_at_once(seen.code, *use) for use in calls))
    floats = {op.stack[-1][3:] for op in seen.ops if op.name == _READ_OP and "float" in op.dtype and op.stack}
    totals = (_deferred(source, call, source.site(call)[3:] in floats) for source, call in calls)
    yield Rewrite.of("keep the running total on the device", totals)


def _tensor_of(call: Any) -> Any:
    return call.args[0] if call.args else getattr(call.func, "value", call)


def _read(source: Source, call: Any, number: str) -> Edit:
    """`int(...)` and its like still convert."""
    return source.replace(call.args[0] if call.args else call, number)


def _at_once(code: Codebase, source: Source, call: ast.Call) -> Rewrite | None:
    """The list is a copy, so the tensor must stay as it is while the loop runs."""
    value, loop = _tensor_of(call), source.enclosing(call, (ast.For, ast.ListComp, ast.GeneratorExp))
    if not loop or source.scope(loop) is not source.scope(call):
        return None
    head: Any = loop if isinstance(loop, ast.For) else loop.generators[0]
    if isinstance(value, ast.Subscript) and isinstance(value.value, ast.Name):
        statement = source.enclosing(loop, ast.stmt)
        if not code.is_steady(source, value.value, statement):
            return None
        name = source.unused(f"{value.value.id}_numbers")
        indices = value.slice.elts if isinstance(value.slice, ast.Tuple) else [value.slice]
        number = name + "".join(f"[{source.code(index)}]" for index in indices)
        listed = source.before(statement, f"{name} = {value.value.id}.tolist()")
        return Rewrite("", [listed, _read(source, call, number)])
    pairs = [(head.target, head.iter)]
    if last_name(head.iter) == "zip":
        pairs = list(zip(getattr(head.target, "elts", ()), head.iter.args, strict=False))
    items = next((items for target, items in pairs if ast.unparse(target) == ast.unparse(value)), None)
    if not items or not isinstance(value, ast.Name) or code.may_change(source, items, loop):
        return None
    # The loop's variable becomes a number, so every use of it must be such a read.
    uses = [
        name for name in find(loop, ast.Name) if name.id == value.id and name not in ast.walk(head.target)
    ]
    reads = [source.enclosing(use, ast.Call) for use in uses]
    only_read = all(
        x and last_name(x) in _READERS and _tensor_of(x) is use for x, use in zip(reads, uses, strict=True)
    )
    if not only_read or (head is loop and is_read_later(source, value.id, [loop])):
        return None
    whole = source.code(items) if isinstance(items, _ATOMS) else f"({source.code(items)})"
    edits = [source.replace(items, f"{whole}.tolist()"), *(_read(source, read, value.id) for read in reads)]
    return Rewrite("", edits, drops=[value.id] * (head is loop))


def _deferred(source: Source, call: ast.Call, is_float: bool) -> Rewrite | None:
    """The total is summed in Python's precision, and is a Python number again after the loop."""
    update = source.enclosing(call, ast.stmt)
    if not isinstance(update, ast.AugAssign) or not isinstance(update.op, ast.Add):
        return None
    on_the_way = takewhile(lambda node: node is not update, source.ancestors(call))
    converts = last_name(call) not in ("item", "float" if is_float else "int")
    loops = [loop for loop in source.loops(update) if can_wait_for(source, loop, update, update.target)]
    if converts or not loops or not all(isinstance(node, ast.BinOp) for node in on_the_way):
        return None
    (torch, imports), total = source.module("torch"), source.code(update.target)
    divides = any(isinstance(node.op, ast.Div) for node in find(update, ast.BinOp))
    kept = f"({source.code(_tensor_of(call))}).detach().{'double' if is_float or divides else 'long'}()"
    read = f"if {torch}.is_tensor({total}):\n{source.tab}{total} = {total}.item()"
    return Rewrite("", [*imports, source.replace(call, kept), source.after(loops[-1], read)], defers=[total])


CAUSE = Cause(
    "host-sync",
    detect,
    "Keep totals in tensors, as in `total += loss.detach()`, and read each tensor once, with `.tolist()`.",
    order=28,
)
