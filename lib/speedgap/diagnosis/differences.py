"""What one script computes, in terms that every framework shares, and how two such accounts differ."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from speedgap.diagnosis.evidence import Evidence
from speedgap.diagnosis.records import Loop, Observation, Op, Stack
from speedgap.diagnosis.steps import planned_passes
from speedgap.display import quantity

# Frameworks skip different gradients of the first layer, so counts this close are equal.
TOLERANCE = 1.1
_HEAVY = re.compile(
    r"mm$|matmul|conv|fft|linalg_|matrix|svd|cholesky|rnn|lstm|gru|attention|cdist|trilinear|PartitionedCall|^numpy",
    re.IGNORECASE,
)


def _input(model: Any, *args: Any, **options: Any) -> Any:
    tensor = next((x for x in (*args, *options.values()) if hasattr(x, "shape")), None)
    shape = tuple(getattr(tensor, "shape", ()))
    is_integer = "int" in str(getattr(tensor, "dtype", ""))
    return (shape, is_integer) if shape and None not in shape else None


HOOKS = [
    ("input", "torch.nn.modules.module", "Module.__call__", _input),
    ("input", "keras.src.layers.layer", "Layer.__call__", _input),
    ("input", "tf_keras.src.engine.base_layer", "Layer.__call__", _input),
    ("update", "torch.optim.optimizer", "Optimizer._optimizer_step_code", lambda _: True),
    ("update", "keras.src.optimizers.base_optimizer", "BaseOptimizer.apply", lambda *_, **__: True),
    ("update", "tf_keras.src.optimizers.optimizer", "Optimizer.apply_gradients", lambda *_, **__: True),
]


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
    def batch_and_rest(self) -> tuple[int, tuple[int, ...], bool]:
        """The first input's batch, its other sizes, and whether it is a sequence."""
        first = self.products[0]
        inputs = [e.detail for e in self.counted.events if e.name == "input" and self._in_step(e.stack)]
        shape, is_integer = inputs[0] if inputs else (first.shapes[first.name == "addmm"], False)
        # A sequence may have time first. The batch is then the size that products have as their rows.
        rows = {op.output[0] for op in self.products if len(op.output) == 2}
        is_sequence = len(shape) + is_integer == 3
        axis = int(is_sequence and shape[0] not in rows and shape[1] in rows)
        if len(shape) == 1 and not is_integer:
            return 1, shape, False
        return shape[axis], shape[:axis] + shape[axis + 1 :], is_sequence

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


def differences(a: Account, b: Account) -> Iterator[str]:
    def both(kind: str, ours: object, theirs: object, what: str = "") -> str:
        ours, theirs = (
            f"{x:,.4g}" if isinstance(x, float) and x < 1e4 else f"{x:,.0f}" if isinstance(x, float) else x
            for x in (ours, theirs)
        )
        return f"{kind}: {what}{ours} in {a.name}, {theirs} in {b.name}"

    (batch_a, rest_a, sequence_a), (batch_b, rest_b, sequence_b) = a.batch_and_rest, b.batch_and_rest
    explained = False
    if a.strides and b.strides:
        same_depth = len(a.strides) == len(b.strides)
        if a.strides[0] != b.strides[0] or (same_depth and sorted(a.strides) != sorted(b.strides)):
            explained = True
            yield both("stride", a.strides, b.strides, "the convolutions have strides ")
    # NumPy code often keeps the samples in columns, on the right of each product.
    sizes_a, sizes_b = ({n for shape in side.products[0].shapes for n in shape} for side in (a, b))
    same_batch = batch_a == batch_b or (
        batch_a in sizes_b and batch_b in sizes_a and not (a.has_model and b.has_model)
    )
    if not same_batch:
        yield both("batch size", batch_a, batch_b)
    if len(rest_a) == len(rest_b) and sorted(rest_a) != sorted(rest_b) and a.has_model and b.has_model:
        explained = True
        if sequence_a and sequence_b and rest_a[1:] == rest_b[1:]:
            yield both("sequence length", rest_a[0], rest_b[0])
        else:
            kind = "input size or sequence length" if sequence_a else "input size"
            yield both(kind, *("×".join(map(str, rest)) for rest in (rest_a, rest_b)))  # type: ignore[call-arg]
    for kind in ("dtype", "device"):
        if getattr(a.heaviest, kind) != getattr(b.heaviest, kind):
            yield both(kind, getattr(a.heaviest, kind), getattr(b.heaviest, kind))
    samples_a, samples_b = (
        side.updates_a_step * (1 if same_batch else side.batch_and_rest[0]) for side in (a, b)
    )
    each_a, each_b = a.flops(False) / samples_a, b.flops(False) / samples_b
    if a.updates and b.updates:
        seen_a, seen_b = a.updates * samples_a / a.updates_a_step, b.updates * samples_b / b.updates_a_step
        if (
            differ(a.updates, b.updates)
            and differ(seen_a, seen_b)
            and differ(a.flops(False) * (a.seen.pace.steps or 1), b.flops(False) * (b.seen.pace.steps or 1))
        ):
            if a.iterations and a.iterations == b.iterations:
                yield both("updates per iteration", a.updates / a.iterations, b.updates / a.iterations)
            else:
                yield both(
                    "number of updates", float(a.updates), float(b.updates), "the steps or epochs add up to "
                )
    elif a.seen.step and b.seen.step and not (a.updates or b.updates):
        if differ(a.updates_an_iteration, b.updates_an_iteration) and same_batch:
            yield both("updates per iteration", a.updates_an_iteration, b.updates_an_iteration)
    if differ(each_a, each_b) and differ(a.flops(False), b.flops(False)) and not explained:
        what = "layer sizes, depth or sequence length differ, so that an update takes "
        yield both(
            "model", *(quantity(side.flops(False) / side.updates_a_step, "FLOP") for side in (a, b)), what
        )  # type: ignore
