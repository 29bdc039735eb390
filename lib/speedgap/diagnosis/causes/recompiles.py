"""A function under `torch.compile` that is compiled again and again."""

import time
from collections.abc import Iterator
from typing import Any

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.causes import _recompiling as recompiling
from speedgap.diagnosis.evidence import COMPILING, Evidence, ranked, share
from speedgap.diagnosis.records import Site
from speedgap.diagnosis.source import Rewrite

# A second compilation is usual: it is how a changing size becomes a variable.
_FEWEST_COMPILES = 3


def _compile(code: Any, _: Any, variables: dict[str, Any], *args: Any, **options: Any) -> Any:
    arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount] if name != "self"]
    return (
        (code.co_filename, code.co_firstlineno, code.co_name),
        time.perf_counter(),
        recompiling.signature(arguments, {}),
    )


def detect(seen: Evidence) -> Suspect | None:
    events = sorted(seen.events(CAUSE.id), key=lambda event: event.first)
    counts = ranked((event.detail[0], 1) for event in events)
    if max(counts.values(), default=0) < _FEWEST_COMPILES:
        return None
    events = [event for event in events if event.detail[0] == next(iter(counts))]
    samples = seen.where(lambda sample: sample.time > events[1].first and sample.within(*COMPILING))
    numbers, shapes = (
        recompiling.changing([e.detail[2] for e in events], kind) for kind in ("number", "shape")
    )
    reason = "a shape" if shapes else "a Python number" if numbers else "something that it reads"
    evidence = f"`{events[0].detail[0][2]}` was compiled {len(events)} times, because {reason} changes."
    site = events[-1].stack[-1]
    return Suspect(site, share(samples), evidence, _rewrites(seen, site, numbers), samples)


def _rewrites(seen: Evidence, site: Site, numbers: list[Any]) -> Iterator[Rewrite]:
    source, uses = seen.source(site), recompiling.compilers(seen, "compile")
    if inner := [(home, node) for home, node in uses if home.loops(node)]:
        yield Rewrite("compile it once", [edit for use in inner for edit in recompiling.hoisted(*use)])
    elif numbers:
        torch, imports = source.module("torch")
        edits = recompiling.as_tensors(source, site, numbers, f"{torch}.tensor")
        yield Rewrite("pass tensors, not Python numbers", edits and edits + imports)
    else:
        yield Rewrite("compile once for all shapes", recompiling.with_option(uses, "dynamic", "True"))
    # A compiled model's weights are saved under other names.
    assumes = "no compiled model is saved or loaded" * seen.code.says(r"\w*state_dict|_orig_mod")
    edits = [edit for use in uses for edit in recompiling.without(*use)]
    yield Rewrite("run it eagerly", edits, rivals=True, assumes=assumes)


CAUSE = Cause(
    "recompiles",
    detect,
    "Compile once, with `dynamic=True` if shapes vary, and pass changing numbers as tensors. "
    "`TORCH_LOGS=recompiles` prints each reason.",
    order=15,
    hooks=[("torch._dynamo.convert_frame", "_compile", _compile)],
)
