"""One file's syntax tree, and edits to its text that leave everything else as it was."""

import ast
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, takewhile
from typing import Any, NamedTuple, TypeVar

from speedgap.diagnosis.records import Site

N = TypeVar("N", bound=ast.AST)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
LOOPS = (ast.For, ast.While)


class Edit(NamedTuple):
    file: str
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Rewrite:
    """One way to fix a cause. Only a trial says whether it is right and faster."""

    title: str
    edits: Sequence[Edit]
    changes_results: bool = False
    rivals: bool = False  # whether to try it even after an earlier one has won
    assumes: str = ""  # what later steps could make untrue, so that only a whole run can check it
    drops: Sequence[str] = ()  # variables that it does not keep, and that no other line reads
    defers: Sequence[str] = ()  # variables that have their value only after the loop

    def named(self, title: str, imports: Sequence[Edit]) -> "Rewrite":
        return replace(self, title=title, edits=[*imports, *self.edits])

    @classmethod
    def of(cls, title: str, parts: Iterable["Rewrite | None"]) -> "Rewrite":
        """All of the parts at once."""
        given = [part for part in parts if part]
        return cls(
            title,
            [edit for part in given for edit in part.edits],
            assumes=" and ".join(dict.fromkeys(part.assumes for part in given if part.assumes)),
            drops=list(dict.fromkeys(name for part in given for name in part.drops)),
            defers=[name for part in given for name in part.defers],
        )


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    ordered = sorted(dict.fromkeys(edits), key=lambda edit: (edit.start, edit.end))
    if any(first.end > second.start for first, second in pairwise(ordered)):
        raise SyntaxError("two edits overlap")
    for edit in reversed(ordered):
        text = text[: edit.start] + edit.text + text[edit.end :]
    return text


def find(nodes: ast.AST | Sequence[ast.AST], kind: type[N] | tuple[type[N], ...]) -> list[N]:
    """In the order of the text."""
    roots = [nodes] if isinstance(nodes, ast.AST) else nodes
    found: list[Any] = [node for root in roots for node in ast.walk(root) if isinstance(node, kind)]
    return sorted(found, key=lambda node: (node.lineno, node.col_offset))


def names(nodes: ast.AST | Sequence[ast.AST], context: type[ast.expr_context]) -> list[str]:
    return list(dict.fromkeys(name.id for name in find(nodes, ast.Name) if isinstance(name.ctx, context)))


def last_name(node: ast.AST) -> str:
    """`cat` for `torch.cat`, `cat` or a call of either."""
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", None) or getattr(node, "id", "")


def is_plain(node: ast.AST) -> bool:
    """Whether evaluating the expression earlier, or twice, runs no function."""
    return not find(node, ast.Call) and not find(node, ast.NamedExpr)


def keyword(call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
    positional = call.args[position] if position is not None and position < len(call.args) else None
    return next((pair.value for pair in call.keywords if pair.arg == name), positional)


class Source:
    def __init__(self, file: str, text: str) -> None:
        self.file, self.text, self.tree = file, text, ast.parse(text, file)
        self.lines = text.split("\n")
        self._starts = [0, *accumulate(len(line) + 1 for line in self.lines)]
        self._parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        indents = (self.indent(node) for node in find(self.tree, ast.stmt))
        self.tab = next(filter(None, indents), "    ")
        self.stored = {*names(self.tree, ast.Store), *(argument.arg for argument in find(self.tree, ast.arg))}
        imported = (alias for node in find(self.tree, ast.Import) for alias in node.names)
        self.modules = {alias.asname or alias.name.partition(".")[0] for alias in imported}

    def span(self, node: Any) -> tuple[int, int]:
        def offset(line: int, column: int) -> int:
            return self._starts[line - 1] + len(self.lines[line - 1].encode()[:column].decode())

        return offset(node.lineno, node.col_offset), offset(node.end_lineno, node.end_col_offset)

    def code(self, node: ast.AST, edits: Iterable[Edit] = ()) -> str:
        """A node's text, with those of the edits that lie inside it."""
        start, end = self.span(node)
        inside = [e for e in edits if start <= e.start and e.end <= end]
        return apply_edits(self.text[:end], inside)[start:]

    def block(self, statements: Sequence[ast.stmt], edits: Iterable[Edit] = ()) -> str:
        """Whole lines, moved to the margin."""
        start, end = self._whole_lines(statements[0])[0], self._whole_lines(statements[-1])[1]
        inside = [e for e in edits if start <= e.start and e.end <= end]
        lines = apply_edits(self.text[:end], inside)[start:].rstrip("\n").split("\n")
        return "\n".join(line.removeprefix(self.indent(statements[0])) for line in lines)

    def moved(self, line: int, edits: Iterable[Edit]) -> int:
        """Where a line stands once the edits are made, or 0 if they drop it."""
        header = self.lines[line - 1].strip()
        start = self._starts[line - 1] + self.lines[line - 1].index(header)
        ours = [edit for edit in edits if edit.file == self.file]
        around = next((edit for edit in ours if edit.start <= start < edit.end), None)
        start = around.start if around else start
        before = apply_edits(self.text[:start], (edit for edit in ours if edit.end <= start))
        if around and header not in around.text:
            return 0
        return (before + (around.text.partition(header)[0] if around else "")).count("\n") + 1

    def indent(self, node: Any) -> str:
        return "".join(takewhile(str.isspace, self.lines[node.lineno - 1]))

    def site(self, node: Any) -> Site:
        return Site(self.file, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)

    def parent(self, node: ast.AST) -> Any:
        return self._parents.get(node)

    def ancestors(self, node: ast.AST) -> Iterator[Any]:
        while node := self.parent(node):
            yield node

    def enclosing(self, node: ast.AST, kinds: Any) -> Any:
        return next((other for other in (node, *self.ancestors(node)) if isinstance(other, kinds)), None)

    def scope(self, node: ast.AST) -> Any:
        return self.enclosing(self.parent(node), (*FUNCTIONS, ast.Module))

    def loops(self, node: ast.AST) -> list[Any]:
        """Those around a node in its own function, innermost first."""
        near = takewhile(lambda other: not isinstance(other, FUNCTIONS), self.ancestors(node))
        return [other for other in near if isinstance(other, LOOPS)]

    def siblings(self, statement: ast.stmt) -> list[ast.stmt]:
        blocks = (block for _, block in ast.iter_fields(self.parent(statement)) if isinstance(block, list))
        return next(block for block in blocks if statement in block)

    def top(self, node: ast.AST) -> Any:
        return [node, *self.ancestors(node)][-2]

    def at(self, site: Site, kind: type[N]) -> N | None:
        """The node of this kind that ends where the site does."""
        ending = [node for node in find(self.tree, kind) if self.site(node)[3:] == site[3:]]
        return next((node for node in ending if self.site(node) == site), ending[-1] if ending else None)

    def statement(self, site: Site) -> Any:
        around = [node for node in find(self.tree, ast.stmt) if self.site(node).covers(site)]
        return around[-1] if around else ast.Pass(lineno=site.line, col_offset=0)

    def unused(self, name: str) -> str:
        return self.unused(f"{name}_") if re.search(rf"\b{name}\b", self.text) else name

    def _whole_lines(self, statement: Any) -> tuple[int, int]:
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        return self._starts[first - 1], min(self._starts[statement.end_lineno], len(self.text))

    def replace(self, node: ast.AST, text: str) -> Edit:
        return Edit(self.file, *self.span(node), text)

    def through(self, node: ast.AST, function: str) -> list[Edit]:
        """Pass an expression to a function, and leave its inside free for other edits."""
        start, end = self.span(node)
        return [Edit(self.file, start, start, f"{function}("), Edit(self.file, end, end, ")")]

    def replace_lines(self, statements: Sequence[ast.stmt], text: str) -> Edit:
        start, end = self._whole_lines(statements[0])[0], self._whole_lines(statements[-1])[1]
        return Edit(self.file, start, end, textwrap.indent(text + "\n", self.indent(statements[0])))

    def remove(self, statement: ast.stmt) -> Edit:
        siblings = self.siblings(statement)
        if sum(other.lineno == statement.lineno for other in siblings) > 1 or len(siblings) == 1:
            parent = self.parent(statement)
            plain_test = isinstance(parent, ast.If) and not parent.orelse and not find(parent.test, ast.Call)
            if plain_test and len(siblings) == 1 and self.code(parent).startswith("if"):
                return self.remove(parent)
            return self.replace(statement, "pass")
        return Edit(self.file, *self._whole_lines(statement), "")

    def before(self, statement: ast.stmt, text: str) -> Edit:
        start = self._whole_lines(statement)[0]
        return Edit(self.file, start, start, textwrap.indent(text + "\n", self.indent(statement)))

    def after(self, statement: ast.stmt, text: str) -> Edit:
        end = self._whole_lines(statement)[1]
        gap = "" if self.text[:end].endswith("\n") else "\n"
        return Edit(self.file, end, end, gap + textwrap.indent(text + "\n", self.indent(statement)))

    def set_keyword(self, call: ast.Call, name: str, value: str) -> Edit:
        if old := keyword(call, name):
            return self.replace(old, value)
        ends = [self.span(part)[1] for part in (*call.args, *call.keywords)]
        end = max(ends, default=self.span(call)[1] - 1)
        # An argument's own brackets lie outside its span.
        closing = re.match(r"[\s)]*\)", self.text[end : self.span(call)[1] - 1])
        end += closing.end() if closing else 0
        return Edit(self.file, end, end, f"{', ' if ends else ''}{name}={value}")

    def at_start(self, text: str) -> Edit:
        """After the first run of imports."""
        body = self.tree.body
        imports = [index for index, node in enumerate(body) if isinstance(node, ast.Import | ast.ImportFrom)]
        if not imports:
            return self.before(body[ast.get_docstring(self.tree) is not None], text)
        return self.after(body[next(index for index in imports if index + 1 not in imports)], text)

    def module(self, name: str, alias: str = "") -> tuple[str, list[Edit]]:
        """What this file calls a module, and the import that it lacks for that, if any."""
        first = self.at_start("").start
        for node in self.tree.body:
            for imported in node.names if isinstance(node, ast.Import) and self.span(node)[0] < first else ():
                if imported.name == name:
                    return imported.asname or name, []
        clashes = alias in names(self.tree, ast.Store)
        line = f"import {name} as {alias}" if alias and not clashes else f"import {name}"
        return line.split()[-1], [self.at_start(line)]
