"""An array that grows by being copied whole, again and again."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.evidence import Evidence, share, sites
from speedgap.diagnosis.records import Sample, Site
from speedgap.diagnosis.source import Edit, Rewrite, Source, find, keyword, last_name, names
from speedgap.diagnosis.steps import MODEL

_CALLEES = (
    *(f"torch.{name}" for name in ("cat", "concat", "concatenate", "vstack", "hstack", "stack", "row_stack")),
    *(f"numpy.{name}" for name in ("concatenate", "append", "vstack", "hstack", "column_stack", "stack")),
    "tensorflow.concat",
    "pandas.concat",
)
# A network that joins its layers' outputs has a few sizes; an accumulator has ever new ones.
_FEWEST_SIZES, _FEWEST_PASSES = 6, 16

_SPARE_ROOM = """

def {name}(join, axis):
    \"""A concatenation that doubles its storage when full, and so seldom copies the earlier pieces.\"""
    storage = filled = None

    def extend(whole, *pieces):
        nonlocal storage, filled
        if whole is filled:
            lead = (slice(None),) * (axis % whole.ndim)
            added = join([whole[(*lead, slice(0))], *pieces])
            start = whole.shape[len(lead)]
            end = start + added.shape[len(lead)]
            if end <= storage.shape[len(lead)] and added.dtype == storage.dtype:
                storage[(*lead, slice(start, end))] = added
                filled = storage[(*lead, slice(end))]
                return filled
        joined = join([whole, *pieces])
        storage = join([joined, joined])
        filled = storage[tuple(map(slice, joined.shape))]
        return filled

    return extend

"""


def _grows(seen: Evidence, samples: list[Sample]) -> bool:
    sizes = [sample.size for sample in samples if sample.size]
    loops = seen.loops(samples[0].stack)
    long = any(loop.passes >= _FEWEST_PASSES * loop.entries for loop in loops[-1:])
    fixed_depth = samples[0].within(*MODEL) and not (long and len(set(sizes)) > _FEWEST_PASSES)
    return (
        bool(loops) and not fixed_depth and len(set(sizes)) >= _FEWEST_SIZES and max(sizes) > 1.5 * min(sizes)
    )


def detect(seen: Evidence) -> Suspect | None:
    joining = seen.where(lambda sample: sample.callee in _CALLEES)
    growing = [site for site in sites(joining) if _grows(seen, [s for s in joining if s.stack[-1] == site])]
    if not growing:
        return None
    samples = seen.where(lambda sample: any(site.covers(sample.stack[-1]) for site in growing))
    sizes = [sample.size for sample in joining if sample.stack[-1] == growing[0] and sample.size]
    evidence = f"Each call copies all that came before it: from {min(sizes):,} to {max(sizes):,} elements."
    cost = share(samples)
    if not seen.run.finished and seen.step and seen.pace.steps and sizes == sorted(sizes):
        # The copies of the steps that never ran would have been larger still.
        later = cost * seen.pace.steps / seen.step.passes
        cost = later / (1 - cost + later)
    return Suspect(growing[0], cost, evidence, _rewrites(seen, growing), samples)


@dataclass
class _Growth:
    """`target = join([target, *pieces], ...)`."""

    source: Source
    call: ast.Call
    target: str
    pieces: list[ast.expr]

    @classmethod
    def of(cls, source: Source, call: ast.Call) -> "_Growth | None":
        statement = source.enclosing(call, ast.Assign)
        parts = (
            call.args[:2] if last_name(call) == "append" else getattr((call.args or [call])[0], "elts", [])
        )
        if statement and len(parts) > 1 and ast.unparse(parts[0]) == ast.unparse(statement.targets[0]):
            return cls(source, call, ast.unparse(parts[0]), parts[1:])
        return None

    def joined(self, pieces: str) -> str:
        call, code = self.call, self.source.code
        if last_name(call) != "append":
            return code(call, [self.source.replace(call.args[0], pieces)])
        axis = keyword(call, "axis", 2)
        return f"{code(call.func).removesuffix('append')}concatenate({pieces}, axis={axis and code(axis)})"

    def edits(self) -> list[Edit]:
        """The target becomes a list, which each reader joins."""
        source, edits = self.source, []
        is_name = self.target.isidentifier()
        region = source.scope(self.call) if is_name else source.tree
        added = ", ".join(map(source.code, self.pieces))
        appended = f"append({added})" if len(self.pieces) == 1 else f"extend([{added}])"
        growing = source.enclosing(self.call, ast.Assign)
        for node in find(region, ast.Name if is_name else ast.Attribute):
            if not self.is_target(node) or self.call in source.ancestors(node):
                continue
            parent = source.parent(node)
            if parent is growing and growing.value is self.call:
                edits.append(source.replace(growing, f"{self.target}.{appended}"))
            elif isinstance(node.ctx, ast.Store):  # type: ignore[attr-defined]
                value = getattr(parent, "value", None)
                if isinstance(parent, ast.Tuple):
                    values = getattr(getattr(source.parent(parent), "value", None), "elts", None)
                    value = values and values[parent.elts.index(node)]
                for branch in (value.body, value.orelse) if isinstance(value, ast.IfExp) else (value,):
                    if branch is self.call:
                        edits.append(source.replace(branch, f"[*{self.target}, {added}]"))
                    elif branch and not isinstance(branch, ast.Constant):
                        edits.append(source.replace(branch, f"[{source.code(branch)}]"))
            elif not (isinstance(parent, ast.Compare) and isinstance(parent.ops[0], ast.Is | ast.IsNot)):
                edits.append(source.replace(node, self.joined(source.code(node))))
        return edits

    def edits_with_spare_room(self) -> list[Edit]:
        """The target stays an array, which suits readers inside the loop or in other files."""
        source, call = self.source, self.call
        helper, extend = source.unused("with_spare_room"), source.unused(f"extend_{call.lineno}")
        given = keyword(call, "dim") or keyword(call, "axis", 1 + (last_name(call) == "append"))
        axis = source.code(given) if given else str(int(last_name(call) in ("hstack", "column_stack")))
        made = f"{extend} = {helper}(lambda pieces: {self.joined('pieces')}, {axis})"
        return [
            source.at_start(_SPARE_ROOM.format(name=helper).replace("    ", source.tab)),
            source.at_start(made),
            source.replace(call, f"{extend}({', '.join([self.target, *map(source.code, self.pieces)])})"),
        ]

    def is_target(self, node: Any) -> bool:
        if not isinstance(node, ast.Attribute):
            scope = self.source.scope(node)
            shadowed = [*names(scope, ast.Store), *(argument.arg for argument in find(scope, ast.arg))]
            return node.id == self.target and (
                scope is self.source.scope(self.call) or node.id not in shadowed
            )
        owners = [self.source.enclosing(part, ast.ClassDef) for part in (node, self.call)]
        foreign = ast.unparse(node.value) == "self" and owners[0] is not owners[1]
        return node.attr == self.target.rpartition(".")[2] and not foreign


def _rewrites(seen: Evidence, growing: list[Site]) -> Iterator[Rewrite]:
    source = seen.source(growing[0])
    if hottest := source.at(growing[0], ast.Call):
        # Its neighbours grow in the same way, whether or not they are slow yet.
        block = source.siblings(source.enclosing(hottest, ast.stmt))
        twins = [call for call in find(block, ast.Call) if last_name(call) == last_name(hottest)]
        calls = [(seen.source(site), seen.source(site).at(site, ast.Call)) for site in growing]
        for chosen in (dict.fromkeys(calls + [(source, call) for call in twins]), calls[:1]):
            growths = list(filter(None, (_Growth.of(home, call) for home, call in chosen if call)))
            named = [growth for growth in growths if re.fullmatch(r"[\w.]+", growth.target)]
            yield Rewrite("append to a list, and join it once", [e for g in named for e in g.edits()])
            yield Rewrite("grow into spare room", [e for g in growths for e in g.edits_with_spare_room()])


CAUSE = Cause(
    "growing-concat",
    detect,
    "Collect the pieces with `pieces.append(x)`, and call `torch.cat(pieces)` once, after the loop.",
    order=10,
    callees=_CALLEES,
)
