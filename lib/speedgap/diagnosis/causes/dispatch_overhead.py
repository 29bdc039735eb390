"""Operations so small that starting them takes longer than running them."""

import ast
import math
import textwrap
from collections.abc import Iterator
from typing import Any

from speedgap.diagnosis.causes import OPTIMIZER_MADE, Cause, Suspect
from speedgap.diagnosis.causes._tensorflow import is_overhead, with_frozen_values
from speedgap.diagnosis.evidence import COMPILING, Evidence, share, sites
from speedgap.diagnosis.outlining import decorate, span_between
from speedgap.diagnosis.records import Op
from speedgap.diagnosis.source import Edit, Rewrite, Source, find, keyword, last_name
from speedgap.diagnosis.steps import OPTIMIZER
from speedgap.display import duration

# Up to this size, an operation's arithmetic is over within the time that it takes to call it.
_SMALL_ELEMENTS, _SMALL_FLOPS = 2**13, 2**19
# Every model pays some of this. It is the cause only when it is most of the time.
_DOMINANT, _MOST_SECONDS_AN_OP, _SHORTEST_RUN_SECONDS = 0.5, 30e-6, 0.2
_FUSABLE = ("Adam", "AdamW", "SGD", "Adagrad")
# `accelerate` spends seconds compiling.
_WORTH_COMPILING_SECONDS = 2


def _is_small(op: Op) -> bool:
    elements = max(map(math.prod, (op.output, *op.shapes)))
    return (op.kind == "movement" and op.seconds < op.calls * 10e-6) or (
        elements <= _SMALL_ELEMENTS and (op.flops or 0) <= _SMALL_FLOPS
    )


def detect(seen: Evidence) -> Suspect | None:
    if seen.found or not seen.step or seen.pace.seconds < _SHORTEST_RUN_SECONDS:
        return None
    stepping = seen.where(
        lambda sample: seen.inside(seen.step, sample.stack) and not sample.within(*COMPILING)
    )
    ops = [op for op in seen.ops if op.seconds]
    count = seen.per_step(op.calls for op in ops or seen.ops)
    if ops:
        samples = [
            s
            for s in stepping
            if seen.is_array_work(s) and not s.within("speedgap.engine", "_TorchDynamoContext")
        ]
        cost = share(samples) - seen.op_share([op for op in ops if not _is_small(op)])
        if seen.run.whole_steps:
            cost = min(cost, share(stepping) * count * _MOST_SECONDS_AN_OP / seen.pace.step_seconds)
    else:
        samples = [sample for sample in stepping if is_overhead(sample)]
        cost = share(samples)
    if not samples or cost < _DOMINANT * share(stepping):
        return None
    step = f"A step of {duration(seen.pace.step_seconds)}" + f" has {count:,.0f} operations, and" * bool(
        count
    )
    evidence = f"{step} mostly goes on starting operations that are too small to repay it."
    rewrites = (_in_torch if ops else _in_tensorflow)(seen)
    return Suspect(sites(samples)[0], cost, evidence, rewrites, refutable=False)


def _statements(seen: Evidence, wanted: Any) -> tuple[Source, list[ast.stmt]] | None:
    """The statements that hold the wanted operations, in the innermost function that has them all."""
    stacks = list(dict.fromkeys(op.stack for op in seen.ops if op.stack and wanted(op)))
    for depth in reversed(range(min(map(len, stacks), default=0))):
        source = seen.source(stacks[0][depth])
        nodes = [source.statement(stack[depth]) for stack in stacks if stack[depth].file == source.file]
        same_caller = len({stack[:depth] for stack in stacks}) == 1 and len(nodes) == len(stacks)
        scopes = {getattr(source.scope(node), "name", "") for node in nodes}
        if same_caller and not scopes & {"forward", "call"}:
            return source, span_between(source, nodes)
    return None


def _in_torch(seen: Evidence) -> Iterator[Rewrite]:
    script = seen.program.source(seen.program.script)
    torch, imports = script.module("torch")
    fused = []
    for event in seen.events(CAUSE.id, "optimizer"):
        source = seen.source(event.stack[-1])
        if event.detail[1] in _FUSABLE and (call := source.at(event.stack[-1], ast.Call)):
            fused += (
                []
                if keyword(call, "foreach") or keyword(call, "fused")
                else [source.set_keyword(call, "fused", "True")]
            )
    single = [*imports, script.at_start(f"{torch}.set_num_threads(1)")]
    updates = {s.stack for s in seen.all_samples if s.within(*OPTIMIZER)}
    found = _statements(seen, lambda op: op.is_matrix or op.node or op.stack in updates)
    if found and found[1] and seen.pace.seconds > _WORTH_COMPILING_SECONDS:
        source, statements = found
        block = source.siblings(statements[0])
        clears = [s for s in block if any(last_name(call) == "zero_grad" for call in find(s, ast.Call))]
        statements = span_between(source, [*statements, *clears[:1]])
        name, needed = source.module("speedgap")
        if step := decorate(source, statements, f"{name}.accelerate"):
            yield step.named("compile the step with speedgap.accelerate", needed)
    if fused:
        yield Rewrite("fuse the optimizer, and use one thread", fused + single, rivals=True)
        yield Rewrite("fuse the optimizer", fused, rivals=True)
    else:
        yield Rewrite("use one thread", single, rivals=True)
    if seen.step and not any(op.node for op in seen.ops):
        source, outer = seen.source(seen.pace.chain[0].site), seen.pace.chain[0].site
        if loop := source.at(outer, ast.For) or source.at(outer, ast.While):
            torch, needed = source.module("torch")
            text = f"with {torch}.inference_mode():\n{textwrap.indent(source.block([loop]), source.tab)}"
            edits = [*needed, source.replace_lines([loop], text)]
            assumes = "no later step needs a gradient" * seen.code.says("backward|grad|jacobian|fit|learn")
            yield Rewrite("run under inference_mode", edits, rivals=True, assumes=assumes)


def _in_tensorflow(seen: Evidence) -> Iterator[Rewrite]:
    if seen.step and seen.step.in_library:
        # Callbacks would then hear of only one batch in 32.
        listening = seen.code.says(r"on_\w*batch\w*|save_freq|update_freq|TerminateOnNaN")
        assumes = "no callback acts on single batches" * seen.code.says("callbacks")
        for event in [] if listening else seen.events(CAUSE.id, "compile"):
            source = seen.source(event.stack[-1])
            if (call := source.at(event.stack[-1], ast.Call)) and not keyword(call, "steps_per_execution"):
                edit = source.set_keyword(call, "steps_per_execution", "32")
                yield Rewrite("run 32 steps a call", [edit], assumes=assumes)
    elif (found := _statements(seen, lambda op: op.is_matrix)) and found[1]:
        source, statements = found
        tf, imports = source.module("tensorflow", "tf")
        # Only the call itself is compiled, because its result often goes straight on to NumPy.
        calls = {op.stack[-1] for op in seen.ops if op.is_matrix and op.stack}
        if (
            len(calls) == 1
            and (call := seen.source(site := calls.pop()).at(site, ast.Call))
            and site.file == source.file
        ):
            name = source.unused("in_graph")
            helper = f"\n\n@{tf}.function\ndef {name}(model, *args, **kwargs):\n"
            helper += f"{source.tab}return model(*args, **kwargs)\n"
            start = source.span(call.func)
            opening = Edit(source.file, start[0], start[1] + 1, f"{name}({source.code(call.func)}, ")
            edits = [*imports, source.at_start(helper), opening]
            yield with_frozen_values(seen, Rewrite("call the model as a tf.function", edits))
        elif step := decorate(source, statements, f"{tf}.function"):
            yield with_frozen_values(seen, step.named("run the step as a tf.function", imports))


CAUSE = Cause(
    "dispatch-overhead",
    detect,
    "Make fewer, larger calls: a larger batch, a fused optimizer, or the whole step under "
    "`@speedgap.accelerate` (PyTorch) or `@tf.function` (TensorFlow).",
    order=90,
    hooks=[
        OPTIMIZER_MADE,
        ("keras.src.models.model", "Model.compile", lambda *_, **__: ("compile",)),
    ],
)
