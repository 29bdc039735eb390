"""A model called on one sample at a time, where the samples do not depend on each other."""

import ast
import math
from typing import Any

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.causes._vectorising import sink_of, vectorised
from speedgap.diagnosis.evidence import Evidence, ranked, share
from speedgap.diagnosis.flow import read_first
from speedgap.diagnosis.records import Loop, Op, Site
from speedgap.diagnosis.source import find, names
from speedgap.diagnosis.steps import OPTIMIZER

_FEWEST_SAMPLES = 6
_SMALL_OP_SECONDS = 25e-6
_AMPLE_FLOPS, _AMPLE_REUSE, _AMPLE_ELEMENTS = 2**22, 32, 2**16


def _is_independent(node: Any) -> bool:
    """No pass reads what an earlier one wrote, but for adding to it, and each reads an item of its own."""
    if not isinstance(node, ast.For):
        return hasattr(node, "elt") and bool(
            {*names(node.generators[0].target, ast.Store)} & {*names(node.elt, ast.Load)}
        )
    sinks = {statement: sink for statement in find(node.body, ast.stmt) if (sink := sink_of(statement))}
    plain = [ast.Expr(sinks[s].value) if s in sinks else s for s in node.body]
    collectors = {ast.unparse(sink.collector) for sink in sinks.values()}
    nested = {ast.unparse(sink.collector) for s, sink in sinks.items() if s not in node.body}
    targets = set(names(node.target, ast.Store))
    carried = (set(names(node.body, ast.Store)) | collectors) - nested - targets
    stateful = [a for a in find(plain, ast.Attribute) if isinstance(a.ctx, ast.Store) or a.attr == "step"]
    needed = set(read_first(plain))
    return (
        bool(needed & targets)
        and not needed & carried
        and not [a for a in stateful if ast.unparse(a) not in nested]
    )


def _is_single(op: Op) -> bool:
    data = op.shapes[1 if op.name == "addmm" else 0]
    return len(data) == 1 or data[0] == 1 or op.name in ("mv", "addmv")


def _is_ample(op: Op) -> bool:
    """One sample already keeps the processor busy, as a large image does, so a batch would gain nothing."""
    elements = max(map(math.prod, (op.output, *op.shapes)))
    if op.is_matrix:
        return (op.flops or 0) >= max(_AMPLE_FLOPS, _AMPLE_REUSE * elements)
    return op.kind != "movement" and not op.node and elements >= _AMPLE_ELEMENTS


def detect(seen: Evidence) -> Suspect | None:
    suspects = filter(None, (_judge(seen, loop) for loop in seen.run.loops if not loop.in_library))
    return max(suspects, key=lambda suspect: suspect.share or 0, default=None)


def _judge(seen: Evidence, loop: Loop) -> Suspect | None:
    count = loop.length or loop.passes // max(loop.entries, 1)
    samples = seen.where(lambda sample: seen.inside(loop, sample.stack))
    if count < _FEWEST_SAMPLES or not samples or any(sample.within(*OPTIMIZER) for sample in samples):
        return None
    source = seen.source(loop.site)
    node = source.at(loop.site, ast.For) or source.at(loop.site, ast.expr)
    ops = [op for each in seen.run.loops for op in each.ops if seen.inside(loop, op.origin)]
    forward = [op for op in ops if not op.node and seen.loops(op.origin)[-1] is loop]
    products = [op for op in ops if op.is_matrix and not op.node]
    single = products and sum(map(_is_single, products)) >= len(products) / 2
    picked = any(op.name in ("select", "unbind") for op in forward)
    calls = sum(op.calls for op in ops)
    small = calls and 0 < sum(op.seconds for op in ops) / calls < _SMALL_OP_SECONDS
    computes = any(op.kind != "movement" for op in forward)
    if not (computes and (single or (small and picked and loop is not seen.step)) and _is_independent(node)):
        return None
    if _steps_through_time(ops, products) or (loop is seen.step and _updates_weights(ops)):
        return None
    weights = ranked((_is_ample(op), op.seconds or op.calls * (op.flops or 0)) for op in ops)
    if next(iter(weights)):
        return None
    backward = [op for op in seen.ops if seen.inside(loop, op.origin) and not seen.inside(loop, op.stack)]
    evidence = (
        f"The loop makes {count:,} passes of one sample each, and each pays every operation's overhead."
    )
    cost = share(samples) + seen.op_share(backward)
    site = Site(source.file, _main_line(loop, products or [op for op in forward if op.kind != "movement"]))
    return Suspect(site, cost, evidence, vectorised(seen.code, source, node), samples, backward)


def _main_line(loop: Loop, ops: list[Op]) -> int:
    """By counts of operations, which unlike samples are the same on every run."""
    calls = ranked((next(site.line for site in op.origin if loop.site.covers(site)), op.calls) for op in ops)
    return max(sorted(calls), key=calls.__getitem__)


def _steps_through_time(ops: list[Op], products: list[Op]) -> bool:
    """Slices of a sequence that needs gradients, each a whole batch, are a matter of indexing."""
    sliced = any(
        op.node.startswith(("Select", "Slice")) and op.seconds > op.calls * _SMALL_OP_SECONDS for op in ops
    )
    return sliced and not any(map(_is_single, products))


def _updates_weights(ops: list[Op]) -> bool:
    return any(op.node or op.name in ("sub_", "AssignSubVariableOp") for op in ops)


CAUSE = Cause(
    "per-sample-loop",
    detect,
    "Call the model once on the whole batch, as in `loss = criterion(model(xs), ys)`, or use `torch.vmap`.",
    order=30,
)
