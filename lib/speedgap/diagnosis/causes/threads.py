"""A thread count that does not suit the machine or the work."""

import ast
import os
from typing import Any

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.evidence import Evidence
from speedgap.diagnosis.source import Edit, Rewrite, Source, find, names

_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")


def _variable(name: Any, value: Any) -> Any:
    wanted = os.fsdecode(name) in _VARIABLES and os.fsdecode(value).isdigit()
    return int(value) if wanted else None


def _unset(source: Source, statement: ast.stmt) -> list[Edit]:
    """Only a statement that sets nothing else is removed."""
    heads = [loop.iter for loop in source.loops(statement) if isinstance(loop, ast.For)]
    words = [x.value for x in find([statement, *heads], ast.Constant)] + [
        x.arg for x in find(statement, ast.keyword)
    ]
    variables = [word for word in words if isinstance(word, str) and word.isupper()]
    alone = isinstance(statement, ast.Expr | ast.Assign) and not names(statement, ast.Store)
    return [source.remove(statement)] if alone and all("THREADS" in word for word in variables) else []


def detect(seen: Evidence) -> Suspect | None:
    from speedgap.frameworks import default_threads, usable_cores

    cores, usual = len(usable_cores()), default_threads()
    settings = [event for event in seen.events(CAUSE.id) if event.detail not in (0, cores, usual)]
    settings = [
        e
        for e in settings
        if not isinstance(seen.source(e.stack[-1]).statement(e.stack[-1]), ast.Import | ast.ImportFrom)
    ]
    inherited = os.environ.get(_VARIABLES[0], "")
    if settings:
        site, count = settings[0].stack[-1], settings[0].detail
        statements = [(seen.source(e.stack[-1]), e.stack[-1]) for e in settings]
        edits = [edit for source, where in statements for edit in _unset(source, source.statement(where))]
        rewrite, who = Rewrite("leave the thread count to the framework", edits), "This line"
    elif seen.step and inherited.isdigit() and int(inherited) > cores and "torch" in seen.run.frameworks:
        site, count, source = seen.step.site, int(inherited), seen.program.source(seen.program.script)
        torch, imports = source.module("torch")
        edits = [*imports, source.at_start(f"{torch}.set_num_threads({usual})")]
        rewrite, who = Rewrite(f"use {usual} threads", edits), _VARIABLES[0]
    else:
        return None
    return Suspect(
        site, None, f"{who} asks for {count} thread{'s' * (count > 1)} on {cores} cores.", [rewrite]
    )


CAUSE = Cause(
    "threads",
    detect,
    "Use one thread for each core, which is the default. Only very small operations gain from fewer.",
    order=70,
    hooks=[
        ("torch", "set_num_threads", int),
        ("os", "putenv", _variable),
        ("tensorflow", "config.threading.set_intra_op_parallelism_threads", lambda num_threads: num_threads),
    ],
)
