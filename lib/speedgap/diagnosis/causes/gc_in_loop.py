"""A full garbage collection, or an emptied GPU cache, on every pass."""

import ast
from collections.abc import Iterator

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.evidence import Evidence, share, sites
from speedgap.diagnosis.records import Site
from speedgap.diagnosis.source import Rewrite


def detect(seen: Evidence) -> Suspect | None:
    samples = seen.where(lambda s: s.callee in ("gc.collect", "torch.empty_cache") and seen.loops(s.stack))
    if not samples:
        return None
    evidence = (
        "Memory is swept inside the loop. A collection visits every Python object, the framework's too."
    )
    return Suspect(sites(samples)[0], share(samples), evidence, _rewrites(seen, sites(samples)), samples)


def _rewrites(seen: Evidence, culprits: list[Site]) -> Iterator[Rewrite]:
    calls = [(source, source.at(site, ast.Call)) for site in culprits if (source := seen.source(site))]
    statements = [(source, source.parent(call)) for source, call in calls if call]
    edits = [source.remove(statement) for source, statement in statements if isinstance(statement, ast.Expr)]
    relied_on = seen.code.says(r"__del__|weakref|Weak\w+|finalize|set_threshold") or any(
        ast.unparse(call.func) == "gc.disable" for _, call in seen.code.find(ast.Call)
    )
    yield Rewrite("drop the call", edits, assumes="nothing waits for that collection" * relied_on)


CAUSE = Cause(
    "gc-in-loop",
    detect,
    "Delete the call. A tensor is freed as soon as its last reference goes.",
    order=10,
)
