"""The same data copied into a tensor, or to another device, on every step."""

import ast
import math
from collections.abc import Iterator

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.causes.list_to_tensor import CONSTRUCTORS
from speedgap.diagnosis.evidence import Evidence, share, sites
from speedgap.diagnosis.records import Site
from speedgap.diagnosis.source import Rewrite, last_name, names

_COPIES = (".to", ".cuda", ".cpu", ".float", ".numpy", ".tolist", *CONSTRUCTORS)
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
    elements = seen.per_step(op.calls * math.prod(op.output) for op in copies if op.stack[-1] == site)
    evidence = f"Each step copies {f'{elements:,.0f} elements' if elements else 'a tensor'} here."
    return Suspect(site, cost, evidence, _rewrites(seen, sites(samples)), samples)


def _rewrites(seen: Evidence, culprits: list[Site]) -> Iterator[Rewrite]:
    hoisted, shared = [], []
    for site in culprits:
        source = seen.source(site)
        if not (call := source.at(site, ast.Call)):
            continue
        steady = [
            loop for loop in source.loops(call) if not {*names(call, ast.Load)} & {*names(loop, ast.Store)}
        ]
        inner = [other for other in culprits if other != site and other[:3] == site[:3] and other > site]
        if steady and not inner:
            name = source.unused(f"copied_{call.lineno}_{call.col_offset}")
            hoisted += [
                source.before(steady[-1], f"{name} = {source.code(call)}"),
                source.replace(call, name),
            ]
        if last_name(call) == "tensor" and isinstance(call.func, ast.Attribute):
            shared.append(source.replace(call.func, f"{source.code(call.func.value)}.as_tensor"))
    yield Rewrite("copy it once, before the loop", hoisted)
    yield Rewrite("share the array's memory", shared)


CAUSE = Cause(
    "host-copy",
    detect,
    "Convert the data and move it to its device once, before the loop, and index it there.",
    order=35,
)
