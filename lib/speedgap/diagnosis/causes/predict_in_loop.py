"""Keras's whole-data-set methods, called for one small batch at a time."""

import ast
from collections.abc import Iterator
from functools import partial
from typing import Any

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.evidence import COMPILING, LOADING, Evidence, ranked, share, sites
from speedgap.diagnosis.records import Sample, Site
from speedgap.diagnosis.source import Rewrite, keyword

_TWINS = {"predict": "predict_on_batch", "fit": "train_on_batch", "evaluate": "test_on_batch"}
_FEWEST_CALLS = 4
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
    for how in ("all", "predict", "call"):
        edits = []
        for site in culprits:
            source = seen.source(site)
            call = source.at(site, ast.Call)
            if not call or not isinstance(call.func, ast.Attribute) or call.func.attr not in _TWINS:
                continue
            method, model = call.func.attr, source.code(call.func.value)
            data = [keyword(call, "x", 0), keyword(call, "y", 1) if method != "predict" else None]
            arguments = ", ".join(source.code(part) for part in data if part)
            if method == "predict" and how == "call":
                edits.append(source.replace(call, f"{model}({arguments}, training=False).numpy()"))
            elif method == "predict" or how == "all":
                edits.append(source.replace(call, f"{model}.{_TWINS[method]}({arguments})"))
        yield Rewrite(
            "call the model directly" if how == "call" else "use the methods for one batch",
            edits,
            rivals=how == "call",
        )


CAUSE = Cause(
    "predict-in-loop",
    detect,
    "Use `model.predict_on_batch(x)` or `model(x, training=False)`, and `train_on_batch` in place of `fit`.",
    order=10,
    hooks=[(module, f"Model.{name}", partial(_rows, name)) for module in _MODULES for name in _TWINS],
)
