"""A full garbage collection, or an emptied GPU cache, on every pass."""

import ast

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.evidence import Evidence, share, sites
from speedgap.diagnosis.source import Rewrite


def detect(seen: Evidence) -> Suspect | None:
    samples = seen.where(lambda s: s.callee in ("gc.collect", "torch.empty_cache") and seen.loops(s.stack))
    if not samples:
        return None
    edits = []
    for site in sites(samples):
        source = seen.source(site)
        if call := source.at(site, ast.Call):
            alone = isinstance(source.parent(call), ast.Expr)
            edits.append(source.remove(source.parent(call)) if alone else source.replace(call, "0"))
    evidence = (
        "Memory is swept inside the loop. A collection visits every Python object, the framework's too."
    )
    return Suspect(sites(samples)[0], share(samples), evidence, [Rewrite("drop the call", edits)], samples)


CAUSE = Cause(
    "gc-in-loop",
    detect,
    "Delete the call. A tensor is freed as soon as its last reference goes.",
    order=10,
)
