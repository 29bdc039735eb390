"""What one script computes, in terms that every framework shares, and how two such accounts differ."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from speedgap.diagnosis.evidence import Evidence
from speedgap.diagnosis.records import Loop, Observation, Op, Stack
from speedgap.diagnosis.steps import planned_passes
from speedgap.display import quantity

# Frameworks skip different gradients of the first layer, so counts this close are equal.
TOLERANCE = 1.1
_HEAVY = re.compile(
    r"mm$|matmul|conv|fft|linalg_|matrix|svd|cholesky|rnn|lstm|gru|attention|cdist|trilinear"
    r"|PartitionedCall|^numpy",
    re.IGNORECASE,
)


def _input(model: Any, *args: Any, **options: Any) -> Any:
    tensor = next((x for x in (*args, *options.values()) if hasattr(x, "shape")), None)
    shape = tuple(getattr(tensor, "shape", ()))
    is_integer = "int" in str(getattr(tensor, "dtype", ""))
    return (shape, is_integer) if shape and None not in shape else None


HOOKS: list[tuple[str, str, str, Callable[..., Any]]] = [
    ("input", "torch.nn.modules.module", "Module.__call__", _input),
    ("input", "keras.src.layers.layer", "Layer.__call__", _input),
    ("input", "tf_keras.src.engine.base_layer", "Layer.__call__", _input),
    ("update", "torch.optim.optimizer", "Optimizer._optimizer_step_code", lambda _: True),
    ("update", "keras.src.optimizers.base_optimizer", "BaseOptimizer.apply", lambda *_, **__: True),
    ("update", "tf_keras.src.optimizers.optimizer", "Optimizer.apply_gradients", lambda *_, **__: True),
]


class Input(NamedTuple):
    batch: int
    sizes: tuple[int, ...]  # the others
    is_sequence: bool


@dataclass
class Account:
    """`counted` is a run under inspection, which may have left its loops early; `seen` ran at full speed."""

    name: str
    seen: Evidence
    counted: Observation

    def _twin(self, loop: Loop) -> Loop:
        return next((other for other in self.counted.loops if other.site == loop.site), loop)

    def _in_step(self, stack: Stack) -> bool:
        return not self.seen.step or self.seen.inside(self.seen.step, stack)

    def _scale(self, stack: Stack) -> float:
        """How many passes of a whole run each counted one stands for."""
        around = [loop for loop in self.seen.pace.chain if self.seen.inside(loop, stack)]
        if self.counted.finished or not around:
            return 1.0
        return around[-1].passes / max(self._twin(around[-1]).passes, 1)

    @cached_property
    def products(self) -> list[Op]:
        """The step's, in the order in which they first ran."""
        products = [op for op in self.counted.ops if op.is_matrix and op.stack]
        return [op for op in products if self._in_step(op.stack)] or products

    @property
    def uncounted(self) -> list[str]:
        names = (op.name for op in self.counted.ops if op.flops is None and self._in_step(op.stack))
        return list(dict.fromkeys(name for name in names if _HEAVY.search(name) and "norm" not in name))

    @property
    def counted_steps(self) -> int:
        return max(self._twin(self.seen.step).passes, 1) if self.seen.step else 1

    def flops(self, whole: bool) -> float:
        if whole:
            ops = (op for op in self.counted.ops if op.is_matrix)
            return sum(op.calls * (op.flops or 0) * self._scale(op.stack) for op in ops)
        return sum(op.calls * (op.flops or 0) for op in self.products) / self.counted_steps

    @cached_property
    def updates_a_step(self) -> float:
        """Where no optimizer tells, the rarest product that runs in every step does."""
        calls = [e.calls for e in self.counted.events if e.name == "update" and self._in_step(e.stack)]
        regular = [op.calls for op in self.products if op.calls >= self.counted_steps]
        return (sum(calls) or min(regular, default=self.counted_steps)) / self.counted_steps

    @property
    def updates(self) -> float | None:
        steps = self.seen.pace.steps if self.seen.step else 1
        return steps and steps * self.updates_a_step

    @property
    def iterations(self) -> float | None:
        chain = self.seen.pace.chain[:1]
        if not chain or chain[0].in_library:
            return None
        return chain[0].passes if self.seen.run.finished else planned_passes(chain)

    @property
    def updates_an_iteration(self) -> float:
        chain = self.seen.pace.chain
        return self.updates_a_step * chain[-1].passes / chain[0].passes

    @cached_property
    def input(self) -> Input:
        first = self.products[0]
        inputs = [e.detail for e in self.counted.events if e.name == "input" and self._in_step(e.stack)]
        shape, is_integer = inputs[0] if inputs else (first.shapes[first.name == "addmm"], False)
        # A sequence may have time first. The batch is then the size that products have as their rows.
        rows = {op.output[0] for op in self.products if len(op.output) == 2}
        is_sequence = len(shape) + is_integer == 3
        axis = int(is_sequence and shape[0] not in rows and shape[1] in rows)
        if len(shape) == 1 and not is_integer:
            return Input(1, shape, False)
        return Input(shape[axis], shape[:axis] + shape[axis + 1 :], is_sequence)

    @property
    def has_model(self) -> bool:
        return any(event.name == "input" for event in self.counted.events)

    @property
    def strides(self) -> list[int]:
        forward = (op for op in self.products if op.stride and not re.search("backward|Backprop", op.name))
        return [max(op.stride) for op in forward if op.shapes[0][0] == self.products[0].shapes[0][0]]

    @property
    def heaviest(self) -> Op:
        return max(self.products, key=lambda op: op.calls * (op.flops or 0))


def differ(a: float, b: float) -> bool:
    return not 1 / TOLERANCE <= a / b <= TOLERANCE


def _both(kind: str, what: str, a: Account, ours: Any, b: Account, theirs: Any) -> str:
    ours, theirs = (f"{round(x, 2):,.10g}" if isinstance(x, float) else x for x in (ours, theirs))
    return f"{kind}: {what}{ours} in {a.name}, {theirs} in {b.name}"


def _same_batch(a: Account, b: Account) -> bool:
    """NumPy code often keeps the samples in columns, on the right of each product."""
    sizes_a, sizes_b = ({n for shape in side.products[0].shapes for n in shape} for side in (a, b))
    swapped = a.input.batch in sizes_b and b.input.batch in sizes_a and not (a.has_model and b.has_model)
    return a.input.batch == b.input.batch or swapped


def _in_shape(a: Account, b: Account) -> Iterator[str]:
    if a.strides and b.strides:
        same_depth = len(a.strides) == len(b.strides)
        if a.strides[0] != b.strides[0] or (same_depth and sorted(a.strides) != sorted(b.strides)):
            yield _both("stride", "the convolutions have strides ", a, a.strides, b, b.strides)
    ours, theirs = a.input.sizes, b.input.sizes
    if len(ours) == len(theirs) and sorted(ours) != sorted(theirs) and a.has_model and b.has_model:
        if a.input.is_sequence and b.input.is_sequence and ours[1:] == theirs[1:]:
            yield _both("sequence length", "", a, ours[0], b, theirs[0])
        else:
            kind = "input size or sequence length" if a.input.is_sequence else "input size"
            yield _both(kind, "", a, "×".join(map(str, ours)), b, "×".join(map(str, theirs)))


def _in_updates(a: Account, b: Account, batches: float) -> Iterator[str]:
    """`batches` is A's batch size over B's. More updates on smaller batches are that difference alone."""
    if a.updates and b.updates:
        flops = [side.flops(False) * (side.seen.pace.steps or 1) for side in (a, b)]
        if differ(a.updates, b.updates) and differ(a.updates * batches, b.updates) and differ(*flops):
            if a.iterations and a.iterations == b.iterations:
                yield _both(
                    "updates per iteration", "", a, a.updates / a.iterations, b, b.updates / a.iterations
                )
            else:
                yield _both("number of updates", "the steps or epochs add up to ", a, a.updates, b, b.updates)
    elif (
        not (a.updates or b.updates)
        and batches == 1
        and differ(a.updates_an_iteration, b.updates_an_iteration)
    ):
        yield _both("updates per iteration", "", a, a.updates_an_iteration, b, b.updates_an_iteration)


def differences(a: Account, b: Account) -> Iterator[str]:
    yield from (shapes := list(_in_shape(a, b)))
    batches = 1 if _same_batch(a, b) else a.input.batch / b.input.batch
    if batches != 1:
        yield _both("batch size", "", a, a.input.batch, b, b.input.batch)
    for kind in ("dtype", "device"):
        if (ours := getattr(a.heaviest, kind)) != (theirs := getattr(b.heaviest, kind)):
            yield _both(kind, "", a, ours, b, theirs)
    yield from _in_updates(a, b, batches)
    ours, theirs = (side.flops(False) / side.updates_a_step for side in (a, b))
    if differ(ours, theirs * batches) and differ(a.flops(False), b.flops(False)) and not shapes:
        what = "layer sizes, depth or sequence length differ, so that an update takes "
        yield _both("model", what, a, quantity(ours, "FLOP"), b, quantity(theirs, "FLOP"))
