"""Numbers read out of tensors one at a time, each of which also stops a GPU."""

import ast
from collections.abc import Iterator
from typing import Any

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.evidence import Evidence, ranked, share
from speedgap.diagnosis.records import Site
from speedgap.diagnosis.source import Rewrite, last_name

_READS = (".item", "builtins.float", "builtins.int", "builtins.bool")


def detect(seen: Evidence) -> Suspect | None:
    reads = [op for op in seen.ops if op.name == "_local_scalar_dense" and op.stack and not op.node]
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
    at_once, deferred = [], []
    for site in culprits:
        source = seen.source(site)
        if not (call := source.at(site, ast.Call)):
            continue
        value = call.args[0] if call.args else getattr(call.func, "value", call)
        loop = source.enclosing(call, (ast.For, ast.ListComp, ast.GeneratorExp))
        if loop and isinstance(value, ast.Subscript) and isinstance(value.value, ast.Name):
            name = source.unused(f"{value.value.id}_numbers")
            at_once.append(
                source.before(source.enclosing(loop, ast.stmt), f"{name} = {value.value.id}.tolist()")
            )
            indices = value.slice.elts if isinstance(value.slice, ast.Tuple) else [value.slice]
            at_once.append(
                source.replace(call, name + "".join(f"[{source.code(index)}]" for index in indices))
            )
        elif loop and isinstance(value, ast.Name):
            head: Any = loop if isinstance(loop, ast.For) else loop.generators[0]
            pairs = [(head.target, head.iter)]
            if last_name(head.iter) == "zip":
                pairs = list(zip(getattr(head.target, "elts", ()), head.iter.args, strict=False))
            for items in (items for target, items in pairs if ast.unparse(target) == value.id):
                at_once += [
                    source.replace(items, f"{source.code(items)}.tolist()"),
                    source.replace(call, value.id),
                ]
        if isinstance(source.enclosing(call, ast.stmt), ast.AugAssign):
            deferred.append(source.replace(call, f"({source.code(value)}).detach()"))
    yield Rewrite("read the whole tensor once, with tolist", at_once)
    yield Rewrite("keep the running total on the device", deferred)


CAUSE = Cause(
    "host-sync",
    detect,
    "Keep totals in tensors, as in `total += loss.detach()`, and read each tensor once, with `.tolist()`.",
    order=28,
)
