"""Keras's whole-data-set methods, called for one small batch at a time."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.evidence import COMPILING, LOADING, Evidence, ranked, share, sites
from speedgap.diagnosis.records import Sample, Site
from speedgap.diagnosis.source import Rewrite, Source, find, last_name

_TWINS = {"predict": "predict_on_batch", "fit": "train_on_batch", "evaluate": "test_on_batch"}
_TAKEN = {"predict": (), "fit": ("y", "sample_weight", "class_weight"), "evaluate": ("y", "sample_weight")}
_REPEATABLE = ("len", "array", "asarray", "stack", "vstack", "reshape", "expand_dims", "astype")
_FEWEST_CALLS, _USUAL_BATCH = 4, 32
_MODULES = ("keras.src.models.model", "tf_keras.src.engine.training")


def _rows(method: str, _: Any, x: Any = None, *args: Any, **options: Any) -> Any:
    first = x[0] if isinstance(x, list | tuple) and x else x
    return method, (*getattr(first, "shape", ()), 0)[0]


def _is_running(sample: Sample) -> bool:
    return sample.within("atomic_function:", *COMPILING) and not sample.within(*LOADING)


def detect(seen: Evidence) -> Suspect | None:
    events = seen.events(CAUSE.id)
    calls = ranked((event.stack[-1], event.calls) for event in events if seen.loops(event.stack))
    # A call that makes many steps spreads its set-up over them.
    long = {loop.site for loop in seen.run.loops if loop.in_library and loop.passes > 4 * loop.entries}
    repeated = [site for site, count in calls.items() if count >= _FEWEST_CALLS and site not in long]
    samples = seen.where(lambda sample: sample.stack[-1] in repeated and not _is_running(sample))
    if not samples:
        return None
    site = sites(samples)[0]
    method, rows = next(event.detail for event in events if event.stack[-1] == site)
    evidence = (
        f"`{method}` was called {calls[site]:,.0f} times{f', on {rows:,} rows' * bool(rows)}. "
        "Each call builds a data pipeline and callbacks anew."
    )
    return Suspect(
        site, share(samples), evidence.replace(" 1 rows", " 1 row"), _rewrites(seen, sites(samples)), samples
    )


def _rewrites(seen: Evidence, culprits: list[Site]) -> Iterator[Rewrite]:
    calls = [(seen.source(site), seen.source(site).at(site, ast.Call)) for site in culprits]
    uses = [(source, call) for source, call in calls if call and last_name(call) in _TWINS]
    predictions = [(source, call) for source, call in uses if last_name(call) == "predict"]
    for chosen in (predictions if seen.code.says("history") else uses, predictions):
        yield Rewrite.of("use the methods for one batch", (_for_one_batch(*use) for use in chosen))
    direct = Rewrite.of("call the model directly", (_for_one_batch(*use, direct=True) for use in predictions))
    yield replace(direct, rivals=True)


def _for_one_batch(source: Source, call: Any, direct: bool = False) -> Rewrite | None:
    """None if the call has an argument that the twin lacks, or if the history that `fit` returns is used."""
    method, code = last_name(call), source.code
    positional = ("x", "batch_size") if method == "predict" else ("x", "y", "batch_size")
    given = dict(zip(positional, call.args, strict=False)) | {pair.arg: pair.value for pair in call.keywords}
    given.pop("verbose", None)
    if method == "fit":
        given.pop("shuffle", None)  # the order within one batch changes no gradient
        given = {name: x for name, x in given.items() if (name, code(x)) != ("epochs", "1")}
    size = given.pop("batch_size", None)
    spread = len(call.args) > len(positional) or any(isinstance(x, ast.Starred) for x in call.args)
    used = method == "fit" and not isinstance(source.parent(call), ast.Expr)
    if (
        spread
        or used
        or "x" not in given
        or given.keys() - {"x", *_TAKEN[method]}
        or isinstance(call.func, ast.Name)
    ):
        return None
    model, data = code(call.func.value), given.pop("x")
    arguments = code(data) + "".join(f", {name}={code(value)}" for name, value in given.items())
    twin = (
        f"{model}({arguments}, training=False).numpy()"
        if direct
        else f"{model}.{_TWINS[method]}({arguments})"
    )
    if method == "predict" and not size:
        return Rewrite("", [source.replace(call, twin)])
    # A later call may hold more than one batch, and is then left as it was.
    first = data.elts[0] if isinstance(data, ast.List | ast.Tuple) and data.elts else data
    calls = find([first, *filter(None, [size])], ast.Call)
    if any(last_name(inner) not in _REPEATABLE for inner in calls):
        return None
    rows = f"len({code(first)})"
    if not isinstance(data, ast.List | ast.Tuple):
        rows = f"getattr({code(first)}, 'shape', [float('inf')])[0]"
    guarded = f"{twin} if {rows} <= {code(size) if size else _USUAL_BATCH} else {code(call)}"
    alone = isinstance(source.parent(call), ast.Expr | ast.Assign | ast.Return)
    return Rewrite("", [source.replace(call, guarded if alone else f"({guarded})")])


CAUSE = Cause(
    "predict-in-loop",
    detect,
    "Use `model.predict_on_batch(x)` or `model(x, training=False)`, and `train_on_batch` in place of `fit`.",
    order=10,
    hooks=[(module, f"Model.{name}", partial(_rows, name)) for module in _MODULES for name in _TWINS],
)
