"""A small writer of LLVM IR text."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

Index = int | str


class Function:
    def __init__(self) -> None:
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.count = 0

    def fresh(self, prefix: str) -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def let(self, instruction: str) -> str:
        name = self.fresh("%v")
        self.do(f"{name} = {instruction}")
        return name

    def call(self, returns: str, function: str, *arguments: tuple[str, Index], flags: str = "") -> str:
        self.declarations.add(f"declare {returns} @{function}({', '.join(kind for kind, _ in arguments)})")
        call = (
            f"call {flags} {returns} @{function}({', '.join(f'{kind} {value}' for kind, value in arguments)})"
        )
        if returns != "void":
            return self.let(call)
        self.do(call)
        return ""

    def variable(self, kind: str, initial: Index | None = None) -> str:
        name = self.fresh("%s")
        self.entry.append(f"{name} = alloca {kind}, align 64")
        if initial is not None:
            self.put(kind, initial, name)
        return name

    def get(self, kind: str, pointer: str) -> str:
        return self.let(f"load {kind}, ptr {pointer}")

    def put(self, kind: str, value: Index, pointer: str) -> None:
        self.do(f"store {kind} {value}, ptr {pointer}")

    def at(self, kind: str, pointer: str, index: Index) -> str:
        return self.let(f"getelementptr {kind}, ptr {pointer}, i64 {index}") if index != 0 else pointer

    def integer(self, op: str, a: Index, b: Index) -> str:
        return self.let(f"{op} i64 {a}, {b}")

    def affine(self, constant: int, terms: Iterable[tuple[Index, int]]) -> Index:
        """`constant` plus the sum of each index times its stride."""
        total: Index | None = None
        for index, stride in terms:
            if isinstance(index, int):
                constant += index * stride
            elif stride:
                term = index if stride == 1 else self.integer("mul nsw", index, stride)
                total = term if total is None else self.integer("add nsw", total, term)
        if total is None:
            return constant
        return self.integer("add nsw", total, constant) if constant else total

    @contextmanager
    def loop(self, start: Index, stop: Index) -> Iterator[Index]:
        if isinstance(start, int) and stop == start + 1:
            yield start
            return
        counter, label = self.variable("i64", start), self.fresh("loop")
        self.do(f"br label %{label}\n{label}:")
        index = self.get("i64", counter)
        with self.when(self.integer("icmp slt", index, stop), then=label):
            yield index
            self.put("i64", self.integer("add nsw", index, 1), counter)

    @contextmanager
    def when(self, condition: str, then: str = "") -> Iterator[None]:
        label = self.fresh("when")
        self.do(f"br i1 {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.do(f"br label %{then or f'{label}.end'}\n{label}.end:")

    def body(self) -> str:
        return "\n".join(["{", *self.entry, *self.lines, "}"])
