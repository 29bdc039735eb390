"""Which of a scan's results depend on which of its inputs, as autograd would find in the plain loop.

Inputs are numbered: `xs`, the state's members, then what the cell was given. Results are numbered alike:
the outputs, then the members of the last state.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from speedgap.engine.capture.tensors import graph_of

_FIRST_MEMBER = 1
_ANSWERS_KEPT = 256


class Reach(NamedTuple):
    inputs: frozenset[int]  # those that get a gradient
    # Whether the compiled pass also differentiates, with zeros, something that autograd would skip.
    has_idle_work: bool


class Dependencies:
    def __init__(self, leaves: Sequence[Tensor], new_state: Sequence[Tensor]) -> None:
        """`new_state` is one step's result, computed from `leaves`."""
        self.members = frozenset(range(_FIRST_MEMBER, _FIRST_MEMBER + len(new_state)))
        numbers = {id(leaf): number for number, leaf in enumerate(leaves)}
        self.sources: dict[int, frozenset[int]] = {}
        self.work: dict[int, frozenset[int]] = {}
        graphs = [graph_of([tensor]) for tensor in new_state]
        for member, (tensor, nodes) in enumerate(zip(new_state, graphs, strict=True), _FIRST_MEMBER):
            ends = [tensor] if tensor.requires_grad and tensor.is_leaf else []
            ends += [node.variable for node in nodes if hasattr(node, "variable")]
            self.sources[member] = frozenset(numbers[id(end)] for end in ends if id(end) in numbers)
            self.work[member] = frozenset(id(node) for node in nodes if not hasattr(node, "variable"))
        self.constant_results = lru_cache(_ANSWERS_KEPT)(self._constant_results)
        self.reach = lru_cache(_ANSWERS_KEPT)(self._reach)

    def _constant_results(self, requires_grad: tuple[bool, ...], length: int) -> list[int]:
        """The results that depend on no input that requires a gradient."""
        tracked = {number for number, required in enumerate(requires_grad) if required}
        lasting, outputs_tracked = tracked - self.members, False
        for _ in range(length):
            before, tracked = tracked, lasting | {m for m in self.members if self.sources[m] & tracked}
            outputs_tracked |= _FIRST_MEMBER in tracked
            if tracked == before:
                break
        return ([] if outputs_tracked else [0]) + sorted(self.members - tracked)

    def _reach(self, seeded: tuple[bool, ...], length: int) -> Reach:
        """Where a backward pass from the `seeded` results gets to."""
        from_outputs = frozenset([_FIRST_MEMBER] if seeded[0] else [])
        live = frozenset(member for member in self.members if seeded[member])
        all_work = frozenset().union(*self.work.values())
        reached: frozenset[int] = frozenset()
        idle = False
        for _ in range(length):
            before, used = live, live | from_outputs
            idle |= all_work != frozenset().union(*(self.work[member] for member in used))
            sources = frozenset().union(*(self.sources[member] for member in used))
            live, reached = sources & self.members, reached | (sources - self.members)
            if live == before:
                break
        return Reach(reached | live, idle)
