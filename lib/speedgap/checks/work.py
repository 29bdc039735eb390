"""How much arithmetic a call does, operation by operation."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Literal

from speedgap.checks.work_elsewhere import work_elsewhere
from speedgap.display import ShownAsTable, Table, quantity, significant
from speedgap.frameworks import loaded
from speedgap.interrupts import uninterrupted

Kind = Literal["product", "convolution", "elementwise", "movement", "uncounted"]
_MATRIX_KINDS = ("product", "convolution")
_NOTHING_SEEN = "everything: no PyTorch or TensorFlow operation ran, nor a NumPy product (JAX is not seen)"
_NUMPY_UNSEEN = "NumPy's elementwise arithmetic"
_METHOD = "A multiply-add is 2 FLOPs, other arithmetic 1 an element. Of NumPy, only products are seen."


@dataclass(frozen=True)
class Operation:
    """Calls of one operation on one set of shapes. `flops` covers them all, and is None when unknown."""

    name: str
    kind: Kind
    shapes: tuple[tuple[int, ...], ...]
    output: tuple[int, ...]
    dtype: str
    flops: int | None
    calls: int = 1
    stride: tuple[int, ...] = ()  # of a convolution
    device: str = "cpu"

    def signature(self) -> str:
        def spell(shape: Sequence[int]) -> str:
            return "×".join(map(str, shape)) or "scalar"

        return f"{', '.join(map(spell, self.shapes[:4]))} → {spell(self.output)}"


@dataclass(frozen=True, repr=False)
class Work(ShownAsTable):
    operations: tuple[Operation, ...]
    unseen: tuple[str, ...] = ()  # what the call set going out of the counters' sight

    @property
    def flops(self) -> int:
        """All counted arithmetic: a lower bound when `uncounted` is not empty."""
        return sum(op.flops or 0 for op in self.operations)

    @property
    def matrix_flops(self) -> int:
        """Products and convolutions alone, which every framework spells alike."""
        return sum(op.flops or 0 for op in self.matrix_operations)

    @property
    def matrix_operations(self) -> list[Operation]:
        return [op for op in self.operations if op.kind in _MATRIX_KINDS]

    @property
    def calls(self) -> int:
        return sum(op.calls for op in self.operations)

    @property
    def dtypes(self) -> list[str]:
        return sorted({op.dtype for op in self.matrix_operations or self.operations if op.flops})

    @property
    def uncounted(self) -> tuple[str, ...]:
        if not self.operations:
            return (*self.unseen, _NOTHING_SEEN)
        names = [*self.unseen, *(op.name for op in self.operations if op.flops is None)]
        if any(op.name.startswith("numpy.") for op in self.operations):
            names.append(_NUMPY_UNSEEN)
        return tuple(dict.fromkeys(names))

    def table(self, rows: int = 12) -> Table:
        largest = sorted(self.operations, key=lambda op: -(op.flops or 0))[:rows]
        total = f"{quantity(self.flops, 'FLOP')} in {self.calls:,} operations"
        notes = [f"{'At least ' if self.uncounted else ''}{total}. {_METHOD}"]
        if self.uncounted:
            notes.append(f"Not counted: {', '.join(self.uncounted)}.")
        return Table(
            ("Operation", "Shapes", "dtype", "Calls", "Work"),
            [(op.name, op.signature(), op.dtype, str(op.calls), _spell_flops(op)) for op in largest],
            notes,
        )


def einsum_flops(equation: str, shapes: Sequence[tuple[int, ...]]) -> int:
    sizes: dict[str | int, int] = {}
    for term, shape in zip(equation.split("->")[0].split(","), shapes, strict=True):
        before, _, after = term.partition("...")
        broadcast = range(len(before) + len(after) - len(shape), 0)
        for label, size in zip([*before, *broadcast, *after], shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 0))
    return len(shapes) * math.prod(sizes.values())


def _spell_flops(op: Operation) -> str:
    return "not counted" if op.flops is None else quantity(op.flops, "FLOP")


def watch(
    framework: str, report: Callable[[Operation], None], **options: Any
) -> AbstractContextManager[None]:
    """While this is entered, each of the framework's operations is passed to `report`."""
    with uninterrupted():
        counter = import_module(f"speedgap.checks.work_{framework}")
    return counter.watch(report, **options)


def count_work(call: Callable[[], object]) -> Work:
    """Run `call` once, compiled functions eagerly, and count what PyTorch, TensorFlow and NumPy do."""
    if not callable(call):
        raise TypeError(f"count_work needs a callable without arguments, got a {type(call).__name__}")
    seen: Counter[Operation] = Counter()
    with ExitStack() as watchers:
        for framework in filter(loaded, ("torch", "tensorflow", "numpy")):
            watchers.enter_context(watch(framework, lambda op: seen.update([op])))
        with work_elsewhere() as unseen:
            call()
    operations = (replace(op, calls=n, flops=op.flops and op.flops * n) for op, n in list(seen.items()))
    return Work(tuple(operations), tuple(unseen))


def compare_work(works: Mapping[str, Work], *, rows: int = 8) -> Table:
    """Counts side by side: totals, then the first products and convolutions in the order they ran."""
    if not works:
        raise ValueError("compare_work needs at least one count")
    base_name, base = next(iter(works.items()))

    def ratio(work: Work) -> str:
        if not base.matrix_flops or not work.operations:
            return "unknown"
        caveat = " of what was counted" if work.uncounted or base.uncounted else ""
        return f"{significant(work.matrix_flops / base.matrix_flops)}×{caveat}"

    def nth(work: Work, index: int) -> str:
        ops = work.matrix_operations[index : index + 1]
        return "".join(f"{op.calls} × {op.name} {op.signature()}: {_spell_flops(op)}" for op in ops)

    facts: dict[str, Callable[[Work], str]] = {
        "Matrix work": lambda work: quantity(work.matrix_flops, "FLOP") if work.operations else "unknown",
        f"Against {base_name}": ratio,
        "Other arithmetic": lambda work: quantity(work.flops - work.matrix_flops, "FLOP"),
        "Operations": lambda work: f"{work.calls:,}",
        "dtype": lambda work: ", ".join(work.dtypes),
        "Not counted": lambda work: ", ".join(work.uncounted) or "nothing",
    }
    lines = [(label, *map(fact, works.values())) for label, fact in facts.items()]
    shown = min(rows, max(len(work.matrix_operations) for work in works.values()))
    lines += [(f"Product {n + 1}", *(nth(work, n) for work in works.values())) for n in range(shown)]
    return Table(("", *works), lines, [_METHOD])
