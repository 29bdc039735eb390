"""Records each tensor operation with its place in the script. This is slow, so the clock stands still."""

import sys
from bisect import bisect_right
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from speedgap.diagnosis.child.frames import user_stack
from speedgap.diagnosis.records import Op, Stack

# Given a PyTorch operation that has run, its arguments and its result, a probe returns a number or None.
Probe = Callable[[Any, Any, Any, Any], float | None]
_PROBED_SECONDS = 20e-6


class Inspector:
    def __init__(self, probes: Mapping[str, Probe]) -> None:
        self.probes = probes
        self.ops: dict[tuple[Any, ...], Op] = {}
        self.watchers = ExitStack()
        self.is_open = False
        self._latest: tuple[Any, ...] = ()
        self._probed: set[int] = set()
        self._numbers: list[int] = []  # autograd's sequence numbers, and the place that made each node
        self._origins: list[Stack] = []

    def watch(self, framework: str) -> None:
        from speedgap.checks.work import watch

        self.is_open = True
        options = {"run": self._run} if framework == "torch" else {}
        self.watchers.enter_context(watch(framework, self._record, **options))

    def close(self) -> None:
        self.watchers.close()
        self.is_open = False
        self._probed.clear()

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        cuda = sys.modules["torch"].cuda
        wait = cuda.synchronize if cuda.is_initialized() else int
        wait()
        start = perf_counter()
        result = op(*args, **kwargs)
        wait()
        self._latest = perf_counter() - start, op, args, kwargs, result
        return result

    def _record(self, operation: Any) -> None:
        latest, self._latest = self._latest, ()
        stack = user_stack()
        origin, node = self._origin(stack) if latest else (stack, "")
        key = operation, stack, origin, node
        if (op := self.ops.get(key)) is None:
            facts: dict[str, Any] = {
                name: getattr(operation, name) for name in Op.__annotations__ if hasattr(operation, name)
            }
            facts["calls"] = 0
            op = self.ops[key] = Op(**facts, stack=stack, origin=origin, node=node)
        op.calls += 1
        if latest:
            op.seconds += latest[0]
            if latest[0] > _PROBED_SECONDS and id(op) not in self._probed:
                self._probed.add(id(op))
                for name, probe in self.probes.items():
                    if (value := probe(*latest[1:])) is not None:
                        op.notes[name] = value

    def _origin(self, stack: Stack) -> tuple[Stack, str]:
        torch = sys.modules["torch"]
        if node := torch._C._current_autograd_node():
            name = node.name().rpartition(":")[2]
            # This node is made after its operation has run, and every other before.
            index = bisect_right(self._numbers, node._sequence_nr() - (name == "CopySlices")) - 1
            return self._origins[index] if index >= 0 and name != "AccumulateGrad" else stack, name
        number = torch.autograd._get_sequence_nr() - 1
        if not self._numbers or number > self._numbers[-1]:
            self._numbers.append(number)
            self._origins.append(stack)
        return stack, ""
