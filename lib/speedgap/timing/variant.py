"""What `compare` accepts besides a bare callable."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace


@dataclass(frozen=True)
class Variant:
    """A callable without arguments, and what `compare` should know about it."""

    call: Callable[[], object]
    _: KW_ONLY
    state: Callable[[], object] | None = None  # weights and gradients, checked beside the return value
    checked_call: Callable[[], object] | None = None  # replaces `call` while checking, to share noise
    threads: int | None = None  # PyTorch's thread count for this variant alone
    items: int = 1  # a call that handles many items is timed per item
    changes_results: bool = False
    builds_on: str | None = None  # the variant from which it differs by one change
    framework: str = ""

    def on(self, rung: str) -> "Variant":
        """This variant, marked as one change on top of `rung`."""
        return replace(self, builds_on=rung)


@dataclass(frozen=True)
class FreshProcess:
    """A variant that lives in a process of its own, for settings that are process-wide.

    `build` is pickled, runs there with `env` added to the environment, and returns a callable or a `Variant`.
    """

    build: Callable[[], Callable[[], object] | Variant]
    env: Mapping[str, str] = field(default_factory=dict)


Entry = Callable[[], object] | Variant | FreshProcess
