"""Printing and logging cannot be undone, so a replay does them once the call is sure to complete."""

import logging
import sys
from typing import Any

import torch

from speedgap.engine.capture.objects import Objects
from speedgap.engine.capture.values import ATOMS, concrete
from speedgap.engine.trace import Unsupported

_LEVELS = ("debug", "info", "warning", "error", "log")
LOGGING = [getattr(home, level) for home in (logging, logging.Logger) for level in _LEVELS]


def defer(objects: Objects, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    host, options = objects.host, dict(kwargs)
    file = options.pop("file", None)
    shown = [x for x in args if not isinstance(x, logging.Logger)]
    shown += [x for key, x in options.items() if key != "extra"]
    shown += [x for _, x in objects.pairs(options.get("extra") or {})]
    # Anything else could have changed by the time that it is shown.
    if not all(isinstance(concrete(x), (*ATOMS, torch.Size)) for x in shown):
        raise Unsupported(
            "it prints or logs something other than numbers and text; use .item() or an f-string"
        )
    names = [host.reference(x)[1] for x in args] + [f"**{host.reference(options)[1]}"]
    if function is print:  # the step may redirect standard output, and put it back
        stream = host.assign(f"{host.constant(sys)}.stdout") if file is None else host.reference(file)[1]
        names.append(f"file={stream}")
    host.trace.effects.append(f"{host.constant(function)}({', '.join(names)})")
