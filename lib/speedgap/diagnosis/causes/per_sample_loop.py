"""A model called on one sample at a time, where the samples do not depend on each other."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.evidence import Evidence, ranked, share
from speedgap.diagnosis.records import Loop, Op, Site
from speedgap.diagnosis.source import (
    Edit,
    Rewrite,
    Source,
    find,
    last_name,
    names,
    read_first,
)
from speedgap.diagnosis.steps import OPTIMIZER

_FEWEST_SAMPLES = 6
_SMALL_OP_SECONDS = 25e-6
_NUMBERS = ("item", "float", "int")


def _sink(statement: ast.AST) -> tuple[str, ast.expr, ast.expr] | None:
    """How a statement collects a sample's result: the kind, the collector and the value."""
    match statement:
        case ast.AugAssign(target, ast.Add(), value):
            return "sum", target, value
        case ast.Assign([target], ast.BinOp(left, ast.Add(), value)) if ast.unparse(left) == ast.unparse(
            target
        ):
            return "sum", target, value
        case ast.Expr(ast.Call(ast.Attribute(target, "append"), [value])):
            return "list", target, value
        case ast.Assign([ast.Subscript(target, ast.Name())], value):
            return "rows", target, value
    return None


def _is_independent(node: Any) -> bool:
    """No pass reads what an earlier one wrote, but for adding to it, and each reads an item of its own."""
    if not isinstance(node, ast.For):
        return hasattr(node, "elt") and bool(
            {*names(node.generators[0].target, ast.Store)} & {*names(node.elt, ast.Load)}
        )
    sinks = {statement: sink for statement in find(node.body, ast.stmt) if (sink := _sink(statement))}
    plain = [ast.Expr(sinks[s][2]) if s in sinks else s for s in node.body]
    collectors = {ast.unparse(sink[1]) for sink in sinks.values()}
    nested = {ast.unparse(sink[1]) for s, sink in sinks.items() if s not in node.body}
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
    ops = [op for op in seen.ops if seen.inside(loop, op.origin)]
    forward = [op for op in ops if not op.node and seen.loops(op.origin)[-1] is loop]
    products = [op for op in ops if op.is_matrix and not op.node]
    single = products and sum(map(_is_single, products)) >= len(products) / 2
    picked = any(op.name == "select" for op in forward) or (loop.entries > 1 and loop is not seen.step)
    calls = sum(op.calls for op in ops)
    small = calls and 0 < sum(op.seconds for op in ops) / calls < _SMALL_OP_SECONDS
    computes = any(op.kind != "movement" for op in forward)
    if not (computes and (single or (small and picked and loop is not seen.step)) and _is_independent(node)):
        return None
    if _steps_through_time(ops, products) or (loop is seen.step and _updates_weights(ops)):
        return None
    own = (next(site for site in sample.stack if loop.site.covers(site)) for sample in samples)
    lines = ranked((site.line, sample.seconds) for site, sample in zip(own, samples, strict=True))
    backward = [op for op in ops if op.node and not seen.inside(loop, op.stack)]
    evidence = (
        f"The loop makes {count:,} passes of one sample each, and each pays every operation's overhead."
    )
    cost = share(samples) + seen.op_share(backward)
    return Suspect(Site(source.file, next(iter(lines))), cost, evidence, _rewrites(source, node), samples)


def _steps_through_time(ops: list[Op], products: list[Op]) -> bool:
    """Slices of a sequence that needs gradients, each a whole batch, are a matter of indexing."""
    sliced = any(
        op.node.startswith(("Select", "Slice")) and op.seconds > op.calls * _SMALL_OP_SECONDS for op in ops
    )
    return sliced and not any(map(_is_single, products))


def _updates_weights(ops: list[Op]) -> bool:
    return any(op.node or op.name in ("sub_", "AssignSubVariableOp") for op in ops)


def _batches(source: Source, target: ast.expr, over: ast.expr) -> tuple[str, str, dict[str, str]]:
    """The index's name, what it runs over as a subscript, and each item's whole batch."""
    function, arguments = (last_name(over), over.args) if isinstance(over, ast.Call) else ("", [])
    parts = target.elts if isinstance(target, ast.Tuple) else []
    if function == "range":
        bounds = ":".join(map(source.code, arguments))
        whole = re.fullmatch(r"len\(\w+\)|\w+\.(size\(0\)|shape\[0\])", bounds)
        return ast.unparse(target), "" if whole else f"[{':' * (len(arguments) == 1)}{bounds}]", {}
    if function == "enumerate" and parts:
        return ast.unparse(parts[0]), "", _batches(source, parts[1], arguments[0])[2]
    if function == "zip" and parts:
        return "", "", dict(zip(map(ast.unparse, parts), map(source.code, arguments), strict=False))
    return ast.unparse(target), f"[{source.code(over)}]", {ast.unparse(target): source.code(over)}


def _as_tensor(node: ast.expr) -> tuple[ast.expr, bool]:
    """The tensor under `.item()` or `float(...)`, and whether there was such a call."""
    if isinstance(node, ast.Call) and last_name(node) in _NUMBERS:
        return _as_tensor(node.args[0] if node.args else node.func.value)[0], True  # type: ignore[attr-defined]
    return node, False


def _rewrites(source: Source, node: Any) -> Iterator[Rewrite]:
    head = node if isinstance(node, ast.For) else node.generators[0]
    body = node.body if head is node else []
    sinks = [sink for statement in body if (sink := _sink(statement))] or [
        ("value", node, getattr(node, "elt", None))
    ]
    steps = [statement for statement in body if not _sink(statement)]
    if (
        not all(isinstance(step, ast.Assign) for step in steps)
        or not sinks[0][2]
        or getattr(head, "ifs", None)
    ):
        return
    index, rows, items = _batches(source, head.target, head.iter)
    values = [_as_tensor(value) for _, _, value in sinks]
    code = [*steps, *(value for value, _ in values)]
    picks = [
        n
        for n in find(code, ast.Subscript)
        if re.fullmatch(rf"{index}(:{index} \+ 1)?", ast.unparse(n.slice))
    ]
    indices = {name for pick in picks for name in find(pick.slice, ast.Name)}
    wholes = {pick: source.code(pick.value) + rows for pick in picks}
    wholes |= {n: items[n.id] for n in find(code, ast.Name) if n.id in items and n not in indices}  # type: ignore[misc]
    if not wholes:
        return
    torch, imports = source.module("torch")
    count = f"len({next(iter(wholes.values()))})"

    def rewrite(title: str, lines: list[str], results: list[str], total: str) -> Rewrite:
        for (kind, collector, _), (_, numbers), result in zip(sinks, values, results, strict=True):
            name, result = (
                source.code(collector),
                result if re.fullmatch(r"[\w.]+(\(.*\))?", result) else f"({result})",
            )
            if kind == "sum":
                lines.append(f"{name} = {name} + {total.format(result)}{'.item()' * numbers}")
            elif kind == "rows":
                lines.append(f"{name}{rows or '[:]'} = {result}")
            elif kind == "list":
                lines.append(f"{name}.extend({result}{'.flatten().tolist()' * numbers})")
        if head is node:
            return Rewrite(title, [*imports, source.replace_lines([node], "\n".join(lines))])
        stacked = (
            last_name(parent := source.parent(node)) == "stack" and len(parent.args + parent.keywords) == 1
        )
        text = (
            results[0]
            if stacked
            else f"{results[0]}.flatten().tolist()"
            if values[0][1]
            else f"list({results[0]})"
        )
        first = [source.before(source.enclosing(node, ast.stmt), "\n".join(lines))] if lines else []
        return Rewrite(title, [*imports, *first, source.replace(parent if stacked else node, text)])

    # First as one would write it by hand, which suits a model that takes batches.
    direct = [source.replace(part, whole) for part, whole in wholes.items()] + _without_batch_of_one(
        source, code
    )
    lines = [source.code(step, direct) for step in steps]
    results = [source.code(value, direct) for value, _ in values]
    for total in (f"{{}} * {count}", "{}.sum()"):
        yield rewrite("call the model once, on the whole batch", list(lines), results, total)

    batches = list(dict.fromkeys(wholes.values()))
    parameters = [source.unused(f"item{number}") for number in range(len(batches))]
    mapped = [
        source.replace(
            part,
            parameters[batches.index(whole)] + "[None]" * isinstance(getattr(part, "slice", 0), ast.Slice),
        )
        for part, whole in wholes.items()
    ]
    name, results = source.unused("one_sample"), [source.unused(f"each{n}") for n in range(len(values))]
    inner = [source.code(step, mapped) for step in steps]
    inner.append(f"return {', '.join(source.code(value, mapped) for value, _ in values)}")
    lines = [f"def {name}({', '.join(parameters)}):", *(source.tab + line for line in inner), ""]
    lines.append(f"{', '.join(results)} = {torch}.vmap({name})({', '.join(batches)})")
    yield rewrite("map the loop's body over the batch with torch.vmap", lines, results, "{}.sum(0)")


def _without_batch_of_one(source: Source, code: list[Any]) -> list[Edit]:
    """Drops `.unsqueeze(0)`, `.squeeze(0)` and `[None]`."""
    edits = []
    for node in find(code, ast.expr):
        if isinstance(node, ast.Call | ast.Subscript):
            if added := re.search(
                r"(\.(un)?squeeze\((dim=)?0\)|\[None(, (:|\.\.\.))?\])$", source.code(node)
            ):
                end = source.span(node)[1]
                edits.append(Edit(source.file, end - len(added[0]), end, ""))
    return edits


CAUSE = Cause(
    "per-sample-loop",
    detect,
    "Call the model once on the whole batch, as in `loss = criterion(model(xs), ys)`, or use `torch.vmap`.",
    order=30,
)
