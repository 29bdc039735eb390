"""An array that grows by being copied whole, again and again."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.codebase import Codebase
from speedgap.diagnosis.evidence import Evidence, share, sites
from speedgap.diagnosis.flow import can_wait_for
from speedgap.diagnosis.records import Sample, Site
from speedgap.diagnosis.source import Rewrite, Source, find, keyword, last_name, names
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
        if whole is filled and filled is not None:
            lead = (slice(None),) * (axis % whole.ndim)
            added = join([whole[(*lead, slice(0))], *pieces])
            start = whole.shape[len(lead)]
            end = start + added.shape[len(lead)]
            fits = end <= storage.shape[len(lead)] and added.dtype == storage.dtype
            if fits and not getattr(added, "requires_grad", False):
                storage[(*lead, slice(start, end))] = added
                filled = storage[(*lead, slice(end))]
                return filled
        joined = join([whole, *pieces])
        if getattr(joined, "requires_grad", False):
            return joined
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

    def joined_once(self) -> Rewrite | None:
        """Copies of the pieces are joined after the loop, before whose end nothing reads the target."""
        source, update = self.source, self.source.enclosing(self.call, ast.Assign)
        options = [*self.call.args[1 + (last_name(self.call) == "append") :], *self.call.keywords]
        settled = not find(options, ast.Name) and self.target not in names(self.pieces, ast.Load)
        if update.value is not self.call or len(update.targets) > 1 or not settled:
            return None
        loops = [
            loop for loop in source.loops(update) if can_wait_for(source, loop, update, update.targets[0])
        ]
        if not loops:
            return None
        pieces = source.unused(f"{self.target}_pieces")
        copied = self.joined(f"[{', '.join(map(source.code, self.pieces))}]")
        whole = self.joined(f"[{self.target}, *{pieces}]")
        edits = [
            source.before(loops[-1], f"{pieces} = []"),
            source.replace(update, f"{pieces}.append({copied})"),
            source.after(loops[-1], f"if {pieces}:\n{source.tab}{self.target} = {whole}"),
        ]
        return Rewrite("", edits, defers=[self.target])

    def in_spare_room(self, code: Codebase) -> Rewrite | None:
        """The target is always whole. Its old values share its memory, so none may be written to."""
        source, call = self.source, self.call
        if code.may_change(source, call) or keyword(call, "out"):
            return None
        helper, extend = source.unused("with_spare_room"), source.unused(f"extend_{call.lineno}")
        given = keyword(call, "dim") or keyword(call, "axis", 1 + (last_name(call) == "append"))
        axis = source.code(given) if given else str(int(last_name(call) in ("hstack", "column_stack")))
        made = f"{extend} = {helper}(lambda pieces: {self.joined('pieces')}, {axis})"
        edits = [
            source.at_start(_SPARE_ROOM.format(name=helper).replace("    ", source.tab)),
            source.at_start(made),
            source.replace(call, f"{extend}({', '.join([self.target, *map(source.code, self.pieces)])})"),
        ]
        viewed = axis != "0" and any(node.attr == "view" for _, node in code.attributes_read(source, call))
        return Rewrite("", edits, assumes="no later `view` needs contiguous memory" * viewed)


def _rewrites(seen: Evidence, growing: list[Site]) -> Iterator[Rewrite]:
    source = seen.source(growing[0])
    if hottest := source.at(growing[0], ast.Call):
        # Its neighbours grow in the same way, whether or not they are slow yet.
        block = source.siblings(source.enclosing(hottest, ast.stmt))
        twins = [call for call in find(block, ast.Call) if last_name(call) == last_name(hottest)]
        calls = [(seen.source(site), seen.source(site).at(site, ast.Call)) for site in growing]
        for chosen in (dict.fromkeys(calls + [(source, call) for call in twins]), calls[:1]):
            growths = list(filter(None, (_Growth.of(home, call) for home, call in chosen if call)))
            if growths and growths[0].joined_once():
                parts = (growth.joined_once() or growth.in_spare_room(seen.code) for growth in growths)
                yield Rewrite.of("collect the pieces, and join them once", parts)
            yield Rewrite.of("grow into spare room", (growth.in_spare_room(seen.code) for growth in growths))


CAUSE = Cause(
    "growing-concat",
    detect,
    "Collect the pieces with `pieces.append(x.clone())`, and call `torch.cat(pieces)` once, after the loop.",
    order=10,
    callees=_CALLEES,
)
