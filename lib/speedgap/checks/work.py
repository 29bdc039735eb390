"""How much arithmetic a call does, operation by operation."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Literal

from speedgap.display import ShownAsTable, Table, quantity, significant
from speedgap.frameworks import loaded

Kind = Literal["product", "convolution", "elementwise", "movement", "uncounted"]
_MATRIX_KINDS = ("product", "convolution")
_NOTHING_SEEN = "everything: no PyTorch or TensorFlow operation ran (NumPy and JAX are not counted)"
_METHOD = "A multiply-add is 2 FLOPs, other arithmetic 1 an element. Only PyTorch and TensorFlow are seen."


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

    def signature(self) -> str:
        def spell(shape: Sequence[int]) -> str:
            return "×".join(map(str, shape)) or "scalar"

        return f"{', '.join(map(spell, self.shapes[:4]))} → {spell(self.output)}"


@dataclass(frozen=True, repr=False)
class Work(ShownAsTable):
    operations: tuple[Operation, ...]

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
            return (_NOTHING_SEEN,)
        return tuple(dict.fromkeys(op.name for op in self.operations if op.flops is None))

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


def _spell_flops(op: Operation) -> str:
    return "not counted" if op.flops is None else quantity(op.flops, "FLOP")


def count_work(call: Callable[[], object]) -> Work:
    """Run `call` once, with compiled functions run eagerly, and count what PyTorch and TensorFlow do."""
    if not callable(call):
        raise TypeError(f"count_work needs a callable without arguments, got a {type(call).__name__}")
    seen: Counter[Operation] = Counter()
    with ExitStack() as watchers:
        if loaded("torch"):
            from speedgap.checks import work_torch

            watchers.enter_context(work_torch.watch(lambda op: seen.update([op])))
        if loaded("tensorflow"):
            from speedgap.checks import work_tensorflow

            watchers.enter_context(work_tensorflow.watch(lambda op: seen.update([op])))
        call()
    return Work(tuple(replace(op, calls=n, flops=op.flops and op.flops * n) for op, n in seen.items()))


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
