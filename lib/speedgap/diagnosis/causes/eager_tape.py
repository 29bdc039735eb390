"""A TensorFlow training step that runs operation by operation."""

import ast
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.causes._tensorflow import is_overhead, with_frozen_values
from speedgap.diagnosis.evidence import Evidence, share
from speedgap.diagnosis.outlining import decorate, span_between
from speedgap.diagnosis.records import Site
from speedgap.diagnosis.source import Rewrite, find, keyword, last_name

_FEWEST_STEPS = 3


def _when_eager(kind: str, *_: Any, **__: Any) -> Any:
    return (kind,) if sys.modules["tensorflow"].executing_eagerly() else None


def detect(seen: Evidence) -> Suspect | None:
    tapes = seen.events(CAUSE.id, "tape")
    if not tapes or tapes[0].calls < _FEWEST_STEPS:
        return None
    loops = seen.loops(tapes[0].stack)
    samples = seen.where(lambda s: loops and seen.inside(loops[-1], s.stack) and is_overhead(s))
    forced = [event.stack[-1] for event in seen.events(CAUSE.id, "forced")]
    operations = seen.per_step(op.calls for op in seen.ops)
    count = f"{operations:,.0f} " * bool(operations)
    evidence = f"The step runs eagerly, so Python starts each of its {count}operations."
    site = (forced or tapes[0].stack[-1:])[0]
    return Suspect(site, share(samples), evidence, _rewrites(seen, tapes[0].stack[-1], forced), samples)


def _rewrites(seen: Evidence, tape: Site, forced: list[Site]) -> Iterator[Rewrite]:
    if forced:
        calls = [(seen.source(site), seen.source(site).at(site, ast.Call)) for site in forced]
        values = [(source, keyword(call, "run_eagerly") or call.args[0]) for source, call in calls if call]
        edits = [source.replace(value, "False") for source, value in values]
        yield with_frozen_values(seen, Rewrite("stop forcing eager execution", edits))
        return
    source = seen.source(tape)
    recorded = source.statement(tape)
    tf, imports = source.module("tensorflow", "tf")
    # The whole update is worth most, and may be in a caller of the function that holds the tape.
    updates = [e.stack for e in seen.events(CAUSE.id, "update") + seen.events(CAUSE.id, "gradient")]
    home = seen.events(CAUSE.id, "tape")[0].stack
    for stack in updates[:1] + updates[-1:]:
        ends = next(((a, b) for a, b in zip(home, stack, strict=False) if a != b), None)
        if ends and ends[0].file == source.file:
            statements = span_between(source, [source.statement(site) for site in ends])
            block = source.siblings(statements[-1]) if statements else []
            for statement in block[block.index(statements[-1]) + 1 :] if block else ():
                if not any(
                    last_name(call).startswith(("assign", "apply")) for call in find(statement, ast.Call)
                ):
                    break
                statements.append(statement)
            if step := decorate(source, statements or [recorded], f"{tf}.function"):
                yield with_frozen_values(seen, step.named("run the step as a tf.function", imports))


CAUSE = Cause(
    "eager-tape",
    detect,
    "Put the step, from the tape to `apply_gradients`, in a function under `@tf.function`.",
    order=25,
    hooks=[
        ("tensorflow.python.eager.backprop", "GradientTape.__enter__", partial(_when_eager, "tape")),
        ("tensorflow.python.eager.backprop", "GradientTape.gradient", partial(_when_eager, "gradient")),
        ("keras.src.optimizers.base_optimizer", "BaseOptimizer.apply", partial(_when_eager, "update")),
        (
            "tensorflow",
            "config.run_functions_eagerly",
            lambda run_eagerly: ("forced",) if run_eagerly else None,
        ),
        (
            "keras.src.models.model",
            "Model.compile",
            lambda *_, **k: ("forced",) if k.get("run_eagerly") else None,
        ),
    ],
)
