"""Many slices of a tensor that needs gradients, each with a gradient as large as the whole."""

import ast
import math
import re
from collections.abc import Iterator

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.evidence import Evidence, ranked
from speedgap.diagnosis.records import Site
from speedgap.diagnosis.source import LOOPS, Edit, Rewrite, Source, find, last_name, names

_NODES = ("SelectBackward", "SliceBackward", "CopySlices", "IndexBackward", "IndexPutBackward")
_FEWEST_SLICES, _SMALLEST_WHOLE = 6, 2**13


def detect(seen: Evidence) -> Suspect | None:
    ops = [op for op in seen.ops if op.node.startswith(_NODES) and op.origin]
    whole = [op for op in ops if math.prod(op.output) >= _SMALLEST_WHOLE]
    calls = ranked(((op.origin[-1], op.name), op.calls) for op in whole)
    repeated = {site for (site, _), count in calls.items() if seen.per_step([count]) >= _FEWEST_SLICES}
    ops = [op for op in whole if op.origin[-1] in repeated]
    if not ops:
        return None
    culprits = list(ranked((op.origin[-1], op.seconds) for op in ops))
    worst = max((op for op in ops if op.origin[-1] == culprits[0]), key=lambda op: op.seconds)
    evidence = (
        f"Backward fills and adds a whole {'×'.join(map(str, worst.output))} gradient for each of about "
        f"{seen.per_step([worst.calls]):,.0f} slices a step."
    )
    return Suspect(culprits[0], seen.op_share(ops), evidence, _rewrites(seen, culprits), ops=ops)


def _rewrites(seen: Evidence, culprits: list[Site]) -> Iterator[Rewrite]:
    edits = []
    for site in culprits:
        source = seen.source(site)
        for pick in find(source.statement(site), ast.Subscript):
            if source.site(pick) == site or (isinstance(pick.ctx, ast.Store) and pick.lineno == site.line):
                edits += _split_once(source, pick)
    yield Rewrite("split the tensor once, outside the loop", edits)


def _chunk(index: ast.Slice) -> tuple[str, str] | None:
    """The size and number of a slice like `i : i + n` or `i * n : (i + 1) * n`."""
    if spelt := re.fullmatch(r"(\w+):\1 \+ ([\w.]+)", ast.unparse(index)):
        return spelt[2], spelt[1] if spelt[2] == "1" else f"{spelt[1]} // {spelt[2]}"
    spelt = re.fullmatch(r"(\w+) \* ([\w.]+):\(\1 \+ 1\) \* \2", ast.unparse(index))
    return (spelt[2], spelt[1]) if spelt else None


def _split_once(source: Source, pick: ast.Subscript) -> list[Edit]:
    loop = source.enclosing(pick, (*LOOPS, ast.ListComp, ast.GeneratorExp))
    if not loop or not re.fullmatch(r"[\w.]+", whole := source.code(pick.value)):
        return []
    parts = pick.slice.elts if isinstance(pick.slice, ast.Tuple) else [pick.slice]
    texts, varying = [source.code(part) for part in parts], set(names(loop, ast.Store))
    chosen = [place for place, part in enumerate(parts) if varying & set(names(part, ast.Load))]
    if len(chosen) != 1:
        return []
    loop, place = source.enclosing(loop, ast.stmt), chosen[0]
    axis = place - len(texts) if "..." in texts[:place] else place
    pieces = source.unused(f"{last_name(pick.value)}_pieces")
    split, join, number = f"{whole}.unbind({axis})", "stack", texts.pop(place)
    if isinstance(index := parts[place], ast.Slice):
        if not (chunk := _chunk(index)):
            return []
        split, join, number = f"{whole}.split({chunk[0]}, {axis})", "cat", chunk[1]
        texts.insert(place, ":")
    rest = f"[{', '.join(texts)}]" if set(texts) - {":", "..."} else ""
    edits = [source.replace(pick, f"{pieces}[{number}]{rest}")]
    if isinstance(pick.ctx, ast.Load):
        return [*edits, source.before(loop, f"{pieces} = {split}")]
    torch, imports = source.module("torch")
    edits.append(source.before(loop, f"{pieces} = list({split})"))
    return [*edits, *imports, source.after(loop, f"{whole} = {torch}.{join}({pieces}, {axis})")]


CAUSE = Cause(
    "indexing-backward",
    detect,
    "Take all slices at once with `steps = x.unbind(0)`, and collect results in a list for `torch.stack`.",
)
