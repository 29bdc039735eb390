"""The causes. Each module here defines one `CAUSE`, and is found by being here."""

import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from speedgap.diagnosis.child.inspection import Probe
from speedgap.diagnosis.evidence import Evidence
from speedgap.diagnosis.records import Op, Sample, Site
from speedgap.diagnosis.source import Rewrite

# A module, a function in it, and what to record of a call: something hashable, or None for nothing.
Hook = tuple[str, str, Callable[..., Any]]
OPTIMIZER_MADE: Hook = (
    "torch.optim.optimizer",
    "Optimizer.__init__",
    lambda self, *_, **__: ("optimizer", type(self).__name__),
)


@dataclass(frozen=True)
class Suspect:
    site: Site
    share: float | None  # None if only a run with the first rewrite can tell
    evidence: str
    rewrites: Iterable[Rewrite] = ()  # alternatives, the likeliest first
    samples: Sequence[Sample] = ()  # which no later cause may count again
    ops: Sequence[Op] = ()  # nor these
    refutable: bool = True  # its rewrites remove the whole cause, so it is none if they gain nothing


@dataclass(frozen=True)
class Cause:
    id: str
    detect: Callable[[Evidence], Suspect | None]
    change: str  # what to write
    order: int = 50  # the more specific of two overlapping causes goes first
    hooks: Sequence[Hook] = ()
    callees: Sequence[str] = ()  # whose arguments the sampler should measure
    probe: Probe | None = None


def all_causes() -> list[Cause]:
    modules = (module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))
    return sorted((import_module(f"{__name__}.{name}").CAUSE for name in modules), key=lambda c: c.order)
