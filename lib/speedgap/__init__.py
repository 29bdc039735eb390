"""Why is my PyTorch code slower than X, and what do I change?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from speedgap.checks.adam import keras_adam as keras_adam
    from speedgap.checks.equality import Mismatch as Mismatch
    from speedgap.checks.equality import check_equal as check_equal
    from speedgap.checks.work import compare_work as compare_work
    from speedgap.checks.work import count_work as count_work
    from speedgap.engine.accelerate import accelerate as accelerate
    from speedgap.engine.scan.api import scan as scan
    from speedgap.profilers.run import profile as profile
    from speedgap.timing.ceilings import measure_ceilings as measure_ceilings
    from speedgap.timing.compare import compare as compare
    from speedgap.timing.variant import FreshProcess as FreshProcess
    from speedgap.timing.variant import Variant as Variant

# Names load on first use, so that importing the package costs nothing and loads no framework.
_HOMES = {
    "FreshProcess": "timing.variant",
    "Mismatch": "checks.equality",
    "Variant": "timing.variant",
    "accelerate": "engine.accelerate",
    "check_equal": "checks.equality",
    "compare": "timing.compare",
    "compare_work": "checks.work",
    "count_work": "checks.work",
    "keras_adam": "checks.adam",
    "measure_ceilings": "timing.ceilings",
    "scan": "engine.scan.api",
    "profile": "profilers.run",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'speedgap' has no attribute {name!r}")
    return getattr(import_module(f"speedgap.{_HOMES[name]}"), name)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext speedgap` adds the `%%speedgap` cell magic."""
    import_module("speedgap.magic").register(shell)


def __dir__() -> list[str]:
    return __all__
