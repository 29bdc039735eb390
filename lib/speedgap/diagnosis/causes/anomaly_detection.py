"""Autograd's debugging mode, left on."""

import ast
import sys
from collections.abc import Iterator
from typing import Any

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.evidence import Evidence, share, sites
from speedgap.diagnosis.source import Edit, Rewrite, last_name

_CHECKS = ("isnan", "_is_any_true", "any", "ne", "_local_scalar_dense")


def _set_directly(enabled: bool, *_: Any, **__: Any) -> bool | None:
    """The usual switches call this too, and so does code that restores the mode."""
    return (enabled and not sys._getframe(3).f_globals["__name__"].startswith("torch")) or None


def detect(seen: Evidence) -> Suspect | None:
    switches = [event.stack[-1] for event in seen.events(CAUSE.id)]
    checks = [op for op in seen.ops if op.node and op.name in _CHECKS]
    if not switches and not any(op.name == "isnan" for op in checks):
        return None
    samples = seen.where(lambda sample: sample.within("traceback:format_stack"))
    edits = []
    for site in switches:
        source = seen.source(site)
        if (call := source.at(site, ast.Call)) and last_name(call).endswith(
            ("detect_anomaly", "anomaly_enabled")
        ):
            torch, imports = source.module("torch")
            off = source.replace(call, f"{torch}.autograd.set_detect_anomaly(False)")
            alone = isinstance(source.parent(call), ast.Expr)
            edits += [source.remove(source.parent(call))] if alone else [off, *imports]
    evidence = (
        "Anomaly detection records a stack trace for each operation, and searches each gradient for NaN."
    )
    site = (switches or sites(samples) or checks[0].stack[-1:])[0]
    return Suspect(
        site, share(samples) + seen.op_share(checks), evidence, _rewrites(seen, edits), samples, checks
    )


def _rewrites(seen: Evidence, edits: list[Edit]) -> Iterator[Rewrite]:
    relied_on = "the script never catches the error for a NaN" * seen.code.catches("RuntimeError")
    yield Rewrite("turn anomaly detection off", edits, assumes=relied_on)


CAUSE = Cause(
    "anomaly-detection",
    detect,
    "Remove `set_detect_anomaly(True)` or `detect_anomaly()`, except while you are hunting a NaN.",
    order=5,
    hooks=[
        ("torch.autograd.anomaly_mode", "set_detect_anomaly.__init__", lambda _, mode, *a, **k: mode or None),
        ("torch.autograd.anomaly_mode", "detect_anomaly.__init__", lambda *_, **__: True),
        ("torch", "set_anomaly_enabled", _set_directly),
    ],
)
