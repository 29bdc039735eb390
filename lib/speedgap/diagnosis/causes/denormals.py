"""Numbers so near zero that the processor takes a slow path for them."""

import sys
from typing import Any

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.evidence import THRESHOLD, Evidence, costliest
from speedgap.diagnosis.source import Rewrite

_SAMPLED, _RARE = 4096, 0.002


def _is_float(value: Any) -> bool:
    torch = sys.modules["torch"]
    is_plain = isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided
    return is_plain and not value.is_nested and value.dtype in (torch.float32, torch.float64)


def _fraction(tensor: Any) -> float:
    sizes = tensor.reshape(-1)[:: tensor.numel() // _SAMPLED | 1].abs()
    return ((sizes > 0) & (sizes < sys.modules["torch"].finfo(tensor.dtype).tiny)).float().mean().item()


def _probe(op: Any, args: Any, kwargs: Any, result: Any) -> float | None:
    if op.is_view or "empty" in op.name():
        return None
    found = max((_fraction(x) for x in (*args, result) if _is_float(x) and x.numel()), default=0.0)
    return found if found > _RARE else None


def detect(seen: Evidence) -> Suspect | None:
    ops = [op for op in seen.ops if CAUSE.id in op.notes and op.origin]
    if seen.op_share(ops) < THRESHOLD:
        return None
    site = costliest((op.origin[-1], op.seconds) for op in ops)[0]
    fraction = max(op.notes[CAUSE.id] for op in ops if op.origin[-1] == site)
    source = seen.program.source(seen.program.script)
    torch, imports = source.module("torch")
    # Worker threads take the setting from the main thread only when they start.
    flush = Rewrite(
        "flush subnormal numbers to zero",
        [*imports, source.at_start(f"{torch}.set_flush_denormal(True)")],
        assumes="no result depends on numbers that small",
    )
    return Suspect(site, None, f"Up to {fraction:.0%} of a tensor's values here are subnormal.", [flush])


CAUSE = Cause(
    "denormals",
    detect,
    "Call `torch.set_flush_denormal(True)` before the first operation.",
    order=70,
    probe=_probe,
)
