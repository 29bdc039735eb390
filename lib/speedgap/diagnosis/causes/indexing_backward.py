"""Many slices of a tensor that needs gradients, each with a gradient as large as the whole."""

import ast
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.codebase import Codebase
from speedgap.diagnosis.evidence import Evidence, costliest, ranked
from speedgap.diagnosis.flow import is_within, mentions, unpacked, variable
from speedgap.diagnosis.records import Site
from speedgap.diagnosis.source import LOOPS, Rewrite, Source, find, last_name, names

_NODES = ("SelectBackward", "SliceBackward", "CopySlices", "IndexBackward", "IndexPutBackward")
_FEWEST_SLICES, _SMALLEST_WHOLE = 6, 2**13
_NEW = re.compile(r"(new_)?(zeros|ones|empty|full)(_like)?|clone")


def detect(seen: Evidence) -> Suspect | None:
    ops = [op for op in seen.ops if op.node.startswith(_NODES) and op.origin]
    whole = [op for op in ops if math.prod(op.output) >= _SMALLEST_WHOLE]
    calls = ranked(((op.origin[-1], op.name), op.calls) for op in whole)
    repeated = {site for (site, _), count in calls.items() if seen.per_step([count]) >= _FEWEST_SLICES}
    ops = [op for op in whole if op.origin[-1] in repeated]
    if not ops:
        return None
    culprits = costliest((op.origin[-1], op.seconds) for op in ops)
    worst = max((op for op in ops if op.origin[-1] == culprits[0]), key=lambda op: op.seconds)
    evidence = (
        f"Backward fills and adds a whole {'×'.join(map(str, worst.output))} gradient for each of about "
        f"{seen.per_step([worst.calls]):,.0f} slices a step."
    )
    return Suspect(culprits[0], seen.op_share(ops), evidence, _rewrites(seen, culprits), ops=ops)


def _rewrites(seen: Evidence, culprits: list[Site]) -> Iterator[Rewrite]:
    parts = []
    for site in culprits:
        source = seen.source(site)
        for pick in find(source.statement(site), ast.Subscript):
            if source.site(pick) == site or (isinstance(pick.ctx, ast.Store) and pick.lineno == site.line):
                parts.append(_split_once(seen.code, source, pick))
    yield Rewrite.of("split the tensor once, outside the loop", parts)


def _chunk(index: ast.Slice, loop: Any) -> tuple[str, str] | None:
    """The size and number of a slice like `i * n : (i + 1) * n`, or `i : i + n` where `i` steps by `n`."""
    if spelt := re.fullmatch(r"(\w+):\1 \+ ([\w.]+)", ast.unparse(index)):
        head = loop if isinstance(loop, LOOPS) else loop.generators[0]
        steps = isinstance(head, ast.For | ast.comprehension) and re.fullmatch(
            rf"{spelt[1]} range\(0, .+, {re.escape(spelt[2])}\)",
            f"{ast.unparse(head.target)} {ast.unparse(head.iter)}",
        )
        if spelt[2] == "1":
            return "1", spelt[1]
        return (spelt[2], f"{spelt[1]} // {spelt[2]}") if steps else None
    spelt = re.fullmatch(r"(\w+) \* ([\w.]+):\(\1 \+ 1\) \* \2", ast.unparse(index))
    return (spelt[2], spelt[1]) if spelt else None


class _Piece(NamedTuple):
    """How a subscript is had from pieces of its tensor."""

    split: str
    join: str
    axis: int
    number: str
    rest: str


def _piece(source: Source, pick: ast.Subscript, loop: Any) -> _Piece | None:
    parts = pick.slice.elts if isinstance(pick.slice, ast.Tuple) else [pick.slice]
    texts, varying = [source.code(part) for part in parts], set(names(loop, ast.Store))
    chosen = [place for place, part in enumerate(parts) if varying & set(names(part, ast.Load))]
    if len(chosen) != 1 or "None" in texts:
        return None
    place = chosen[0]
    axis = place - len(texts) if "..." in texts[:place] else place
    split, join, number = f"unbind({axis})", "stack", texts.pop(place)
    if isinstance(index := parts[place], ast.Slice):
        if not (chunk := _chunk(index, loop)) or chunk[0] in varying:
            return None
        split, join, number = f"split({chunk[0]}, {axis})", "cat", chunk[1]
        texts.insert(place, ":")
    return _Piece(split, join, axis, number, f"[{', '.join(texts)}]" if set(texts) - {":", "..."} else "")


def _split_once(code: Codebase, source: Source, pick: ast.Subscript) -> Rewrite | None:
    loop = source.enclosing(pick, (*LOOPS, ast.ListComp, ast.GeneratorExp))
    if not loop or not re.fullmatch(r"[\w.]+", whole := source.code(pick.value)):
        return None
    statement, pieces = source.enclosing(loop, ast.stmt), source.unused(f"{last_name(pick.value)}_pieces")
    if not (piece := _piece(source, pick, loop)) or code.may_be_rebound(source, pick.value, statement):
        return None
    if not code.may_change(source, pick.value, statement):
        read = source.replace(pick, f"{pieces}[{piece.number}]{piece.rest}")
        return Rewrite("", [read, source.before(statement, f"{pieces} = {whole}.{piece.split}")])
    return _written_in_pieces(source, loop, pick, piece, pieces) if loop is statement else None


def _written_in_pieces(source: Source, loop: Any, pick: Any, piece: _Piece, pieces: str) -> Rewrite | None:
    """The result is a new tensor, so the old one must be this function's own, and have no other name."""
    if not isinstance(pick.value, ast.Name) or find(loop, ast.Return) or source.enclosing(loop, ast.Try):
        return None
    uses, (torch, edits) = mentions(source, variable(source, pick.value)), source.module("torch")
    before = [use for use in uses if use.lineno < loop.lineno]
    updates = [source.enclosing(use, ast.stmt) for use in before if isinstance(use.ctx, ast.Store)]
    pairs = [pair for x in updates if isinstance(x, ast.Assign) for pair in unpacked(x.targets[0], x.value)]
    made = [value for target, value in pairs if target in before and _is_new(value)]
    fresh = len(made) == len(updates) > 0 and all(len(update.targets) == 1 for update in updates)
    shared = any(isinstance(use.ctx, ast.Load) and not _is_written(source.parent(use)) for use in before)
    if not fresh or shared or any(source.scope(use) is not source.scope(loop) for use in uses):
        return None
    for each in (source.parent(use) for use in uses if is_within(source, use, [loop])):
        other = isinstance(each, ast.Subscript) and _piece(source, each, loop)
        if not other or other.split != piece.split:
            return None
        edits.append(source.replace(each, f"{pieces}[{other.number}]{other.rest}"))
        if _is_written(each):
            update = source.parent(each)
            if not isinstance(update, ast.Assign) or other.rest:
                return None
            # As the assignment did, this copies, converts and broadcasts.
            edits += source.through(update.value, f"{torch}.empty_like({pieces}[{other.number}]).copy_")
    whole = pick.value.id
    edits.append(source.before(loop, f"{pieces} = list({whole}.{piece.split})"))
    edits.append(source.after(loop, f"{whole} = {torch}.{piece.join}({pieces}, {piece.axis})"))
    return Rewrite("", edits, defers=[whole])


def _is_new(value: Any) -> bool:
    while last_name(value) in ("to", "cuda") and isinstance(value, ast.Call):
        value = getattr(value.func, "value", None)
    return isinstance(value, ast.Call) and bool(_NEW.fullmatch(last_name(value)))


def _is_written(node: Any) -> bool:
    return isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)


CAUSE = Cause(
    "indexing-backward",
    detect,
    "Take all slices at once with `steps = x.unbind(0)`, and collect results in a list for `torch.stack`.",
)
