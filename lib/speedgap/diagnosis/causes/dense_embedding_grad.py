"""A gradient for a whole embedding table, of which a step touches few rows."""

import ast
import math
import re
from collections.abc import Iterator
from typing import Any

from speedgap.diagnosis.causes import OPTIMIZER_MADE, Cause, Suspect
from speedgap.diagnosis.evidence import Evidence, ranked
from speedgap.diagnosis.records import Op, Site
from speedgap.diagnosis.source import Edit, Rewrite, Source, keyword, last_name

# With more of the rows in use, a sparse gradient saves nothing.
_ROWS_FOR_EACH_USED = 8
_OPTIMIZERS, _SPARSE_ADAM_TAKES = (
    r"SGD|\w*Ada\w+(?<!Pool1d)(?<!Pool2d)|R\w*prop|ASGD|LBFGS",
    ("lr", "betas", "eps"),
)


def _table(_: Any, num_embeddings: int, embedding_dim: int, *args: Any, **options: Any) -> Any:
    return "table", (num_embeddings, embedding_dim)


def detect(seen: Evidence) -> Suspect | None:
    lookups = [
        op
        for op in seen.ops
        if op.node.startswith(
            ("EmbeddingBackward", "EmbeddingBagBackward", "IndexBackward", "IndexSelectBackward")
        )
        and op.name.startswith(("embedding_dense", "_embedding_bag", "index_put", "_index_put", "index_add"))
        and len(op.output) == 2
        and op.output[0] >= _ROWS_FOR_EACH_USED * _rows(op)
        and seen.per_step([op.calls]) < _ROWS_FOR_EACH_USED
    ]
    if not lookups:
        return None
    tables = list(ranked((op.output, math.prod(op.output)) for op in lookups))
    # The forward look-up and a tied output layer's products also meet the table, but are real work.
    if any(op.is_matrix and {op.output, op.output[::-1]} & set(tables) for op in seen.ops):
        return None
    forward = {op.origin for op in lookups}
    ops = [op for op in seen.ops if op.stack not in forward and {op.output, *op.shapes} & set(tables)]
    made = [e.stack[-1] for table in tables for e in seen.events(CAUSE.id, "table") if e.detail[1] == table]
    largest = next(op for op in lookups if op.output == tables[0])
    evidence = (
        f"A step looks up {_rows(largest):,} rows, but writes a gradient for all {tables[0][0]:,}, "
        "and the optimizer then updates them all."
    )
    made = made or [largest.origin[-1]]
    return Suspect(made[0], seen.op_share(ops), evidence, _rewrites(seen, made, lookups), ops=ops)


def _rows(op: Op) -> int:
    """The indices' count: no operand but the table has more rows than were looked up."""
    return max(math.prod(shape) for shape in op.shapes if shape != op.output) // op.output[1] or 1


def _rewrites(seen: Evidence, made: list[Site], lookups: list[Op]) -> Iterator[Rewrite]:
    calls = [(seen.source(site), seen.source(site).at(site, ast.Call)) for site in made]
    sparse = [source.set_keyword(call, "sparse", "True") for source, call in calls if call]
    # Much that reads a gradient, and most optimizers, refuse a sparse one.
    optimizer_calls = [
        call for _, call in seen.code.find(ast.Call) if re.fullmatch(_OPTIMIZERS, last_name(call))
    ]
    doubtful = seen.code.says(r"grad|clip_grad\w+") or len(optimizer_calls) > 1
    assumes = "nothing needs a dense gradient" * doubtful
    for site in (op.origin[-1] for op in lookups if op.node.startswith("IndexBackward")):
        assumes = assumes or "no index is negative"
        source = seen.source(site)
        if pick := source.at(site, ast.Subscript):
            (torch, imports), rows, table = (
                source.module("torch"),
                source.code(pick.slice),
                source.code(pick.value),
            )
            lookup = f"{torch}.nn.functional.embedding({rows}, {table}, sparse=True)"
            sparse += [*imports, source.replace(pick, lookup)]
    optimizers = [event for event in seen.events(CAUSE.id, "optimizer") if event.detail[1].startswith("Adam")]
    if not optimizers:
        yield Rewrite("give the table sparse gradients", sparse, assumes=assumes)
    for event in optimizers[:1]:
        source = seen.source(event.stack[-1])
        call = source.at(event.stack[-1], ast.Call)
        if sparse and call and call.args and isinstance(statement := source.parent(call), ast.Assign):
            split = _split(source, statement)
            yield Rewrite("update only the rows in use, with SparseAdam", split and sparse + split, True)


def _split(source: Source, statement: Any) -> list[Edit]:
    """Adam refuses sparse gradients, so the tables get their own optimizer, which steps with it."""
    call, parameters = statement.value, statement.value.args[0]
    given = {pair.arg for pair in call.keywords} - {"foreach", "fused"}
    carried = len(call.args) <= 4 and given <= {*_SPARSE_ADAM_TAKES, "maximize"}
    if not (carried and isinstance(parameters, ast.Call) and last_name(parameters) == "parameters"):
        return []
    torch, imports = source.module("torch")
    model, optimizer = source.code(parameters.func.value), source.code(statement.targets[0])  # type: ignore[attr-defined]
    tables, second = source.unused("tables"), source.unused("table_optimizer")
    others = f"[{{'params': [p for p in {source.code(parameters)} if not any(p is t for t in {tables})]}}]"
    options = {
        name: keyword(call, name, place) for place, name in enumerate((*_SPARSE_ADAM_TAKES, "maximize"), 1)
    }
    arguments = "".join(f", {name}={source.code(value)}" for name, value in options.items() if value)
    rate = f"{second}.param_groups[0].update(lr={optimizer}.param_groups[0]['lr'])"
    after = (
        f"{second} = {torch}.optim.SparseAdam({tables}{arguments})\n"
        f"{optimizer}.register_step_pre_hook(lambda *_: {rate})\n"
        f"{optimizer}.register_step_post_hook(lambda *_: ({second}.step(), {second}.zero_grad()))"
    )
    before = f"{tables} = [m.weight for m in {model}.modules() if getattr(m, 'sparse', False)]"
    return [
        *imports,
        source.before(statement, before),
        source.replace(parameters, others),
        source.after(statement, after),
    ]


CAUSE = Cause(
    "dense-embedding-grad",
    detect,
    "Pass `sparse=True` to the embedding. Plain SGD and Adagrad take that; in place of Adam, give the "
    "table to `SparseAdam`, which leaves unused rows alone and so changes the results.",
    hooks=[
        ("torch.nn.modules.sparse", "Embedding.__init__", _table),
        ("torch.nn.modules.sparse", "EmbeddingBag.__init__", _table),
        OPTIMIZER_MADE,
    ],
)
