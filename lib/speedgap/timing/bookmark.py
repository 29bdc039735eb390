"""A point in a variant's run, from which one of its calls can be made again."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from speedgap import frameworks
from speedgap.checks.snapshots import Leaf, leaves, snapshot


class Bookmark:
    """Holds the tensors of `state()`, what PyTorch's optimizers keep for them, and the random generators."""

    def __init__(self, state: Callable[[], object] | None) -> None:
        self.read_state = state or (lambda: None)
        self.optimizers = _optimizers_of([tensor for _, tensor in leaves(self._live_state())])
        self.saved, self.generators = self._save(), frameworks.remember_generators()
        self.state = self.saved[0]

    @contextmanager
    def revisited(self) -> Iterator[bool]:
        """Go back, tell whether that worked, and afterwards return to the present."""
        present, generators = self._save(), frameworks.remember_generators()
        try:
            arrived = self._load(self.saved, self.generators)
            if not arrived:
                self._load(present, generators)
            frameworks.wait_for_devices()
            yield arrived
        except BaseException:
            self._load(present, generators)
            raise
        if arrived:
            self._load(present, generators)

    def _live_state(self) -> Any:
        state = self.read_state()
        return list(state) if isinstance(state, Iterator) else state

    def _live(self) -> list[Any]:
        slots = [slot for optimizer in self.optimizers for _, slot in leaves(list(optimizer.state.values()))]
        return [self._live_state(), [slot for slot in slots if hasattr(slot, "dtype")]]

    def _save(self) -> Any:
        return snapshot(self._live())

    def _load(self, saved: Any, generators: list[Callable[[], object]]) -> bool:
        for restore in generators:
            restore()
        wanted, now = dict(leaves(saved)), dict(leaves(self._save()))
        for path, tensor in leaves(self._live()):
            if isinstance(wanted.get(path), Leaf) and not _same(now.get(path), wanted[path]):
                with suppress(RuntimeError, ValueError, TypeError):  # read-only, sparse or resized
                    frameworks.overwrite(tensor, wanted[path].array)
        # `state()` may return copies, which writing does not reach.
        now = dict(leaves(self._save()))
        return now.keys() == wanted.keys() and all(_same(now[path], wanted[path]) for path in wanted)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Leaf) and isinstance(other, Leaf):
        return np.array_equal(one.array, other.array, equal_nan=bool(one.precision and other.precision))
    return type(one) is type(other) and one == other


def _optimizers_of(tensors: list[Any]) -> list[Any]:
    torch = frameworks.loaded("torch")
    weights = {id(x) for x in tensors if torch and isinstance(x, torch.Tensor) and x.requires_grad}
    if not weights:
        return []
    # By type, since `isinstance` would wake every lazy proxy in the process.
    optimizers = (x for x in gc.get_objects() if torch.optim.Optimizer in type(x).__mro__)
    return [x for x in optimizers if weights.intersection(map(id, getattr(x, "state", ())))]
