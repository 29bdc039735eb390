"""A `tf.function` that is traced again and again."""

import sys
from collections.abc import Iterator
from typing import Any

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.causes import _recompiling as recompiling
from speedgap.diagnosis.causes._tensorflow import with_frozen_values
from speedgap.diagnosis.evidence import COMPILING, Evidence, ranked, share
from speedgap.diagnosis.records import Event, Sample, Site
from speedgap.diagnosis.source import Rewrite

_MODULE = "tensorflow.python.eager.polymorphic_function.polymorphic_function"
_FEWEST_TRACES = 4


def _call(function: Any, *args: Any, **options: Any) -> Any:
    if not sys.modules["tensorflow"].executing_eagerly():
        return None
    traces = function.experimental_get_tracing_count()
    return function._name, traces, recompiling.signature(args, options)


def _traces(events: list[Event]) -> int:
    """A function that is made anew starts each time from no traces."""
    fresh = sum(event.calls for event in events if event.detail[1] == 0)
    return max(fresh, len({event.detail[1] for event in events}) - 1)


def detect(seen: Evidence) -> Suspect | None:
    calls: dict[tuple[Any, str], list[Event]] = {}
    for event in seen.events(CAUSE.id):
        calls.setdefault((event.stack, event.detail[0]), []).append(event)
    repeated = {stack: events for (stack, _), events in calls.items() if _traces(events) >= _FEWEST_TRACES}

    def caller(sample: Sample) -> Any:
        return next((stack for stack in repeated if sample.stack[: len(stack)] == stack), None)

    samples = seen.where(
        lambda sample: caller(sample) and sample.within("polymorphic_function:Function.__call__")
    )
    samples = [
        sample
        for sample in samples
        if sample.within(*COMPILING, "_initialize", "add_function", "AtomicFunction")
    ]
    if not samples:
        return None
    stack = next(iter(ranked((caller(sample), sample.seconds) for sample in samples)))
    events = repeated[stack]
    numbers, shapes = (
        recompiling.changing([e.detail[2] for e in events], kind) for kind in ("number", "shape")
    )
    anew = sum(event.calls for event in events if event.detail[1] == 0) >= _FEWEST_TRACES
    reason = "its arguments are ever new Python objects"
    if anew or numbers or shapes:
        reason = (
            "it is made anew"
            if anew
            else f"the {'Python number' if numbers else 'shape'} in an argument changes"
        )
    evidence = f"`{events[0].detail[0]}` was traced at least {_traces(events):,} times, because {reason}."
    rewrites = _rewrites(seen, stack[-1], anew, numbers, bool(shapes))
    return Suspect(stack[-1], share(samples) * (1 - 1 / _traces(events)), evidence, rewrites, samples)


def _rewrites(seen: Evidence, site: Site, anew: bool, numbers: list[Any], shapes: bool) -> Iterator[Rewrite]:
    source, uses = seen.source(site), recompiling.compilers(seen, "function")
    tf, imports = source.module("tensorflow", "tf")
    edits = recompiling.with_option(uses, "reduce_retracing", "True") if shapes and not anew else []
    if numbers:
        edits += imports + recompiling.as_tensors(source, site, numbers, f"{tf}.constant")
    if anew:
        inner = [(home, node) for home, node in uses if home.loops(node)] or uses
        edits += [edit for use in inner for edit in recompiling.hoisted(*use)]
        yield with_frozen_values(seen, Rewrite("make the function once", edits))
    else:
        title = "pass tensors, not Python numbers" if numbers else "trace once for all shapes"
        yield with_frozen_values(seen, Rewrite(title, edits))
    eager = Rewrite("run it eagerly", [edit for use in uses for edit in recompiling.without(*use)])
    yield with_frozen_values(seen, eager, ())


CAUSE = Cause(
    "retracing",
    detect,
    "Make the `tf.function` once, pass changing numbers as `tf.constant(n)`, and give changing shapes an "
    "`input_signature` with `None` in it.",
    order=15,
    hooks=[(_MODULE, "Function.__call__", _call)],
)
