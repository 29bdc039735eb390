"""What the user's files, read as a whole, could do in steps that no trial saw. In doubt, they could."""

import ast
import builtins
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from speedgap.diagnosis.aliases import MODEL_METHODS, Aliases, Use, is_in_module
from speedgap.diagnosis.flow import is_within, mentions, variable
from speedgap.diagnosis.source import Source, find, last_name

_CALLED_BY_LIBRARIES = (*MODEL_METHODS, "train_step", "test_step", "predict_step")
# Their functions change an argument only in the ways that `Aliases` knows.
_ARRAY_LIBRARIES = ("torch", "np", "numpy", "tf", "tensorflow", "F")
_CONSTRUCTING = ("__init__", "__post_init__", "build")


class Codebase:
    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self._found: dict[Any, list[Use]] = {}
        self.functions: defaultdict[str, list[Use]] = defaultdict(list)
        for source, function in self.find(ast.FunctionDef):
            owner = source.parent(function)
            self.functions[function.name].append((source, function))
            if isinstance(owner, ast.ClassDef) and function.name == "__init__":
                self.functions[owner.name].append((source, function))
        self.aliases = Aliases(self.find((ast.stmt, ast.expr)), self.functions)

    def find(self, kind: Any) -> list[Use]:
        if kind not in self._found:
            self._found[kind] = [
                (source, node) for source in self.sources for node in find(source.tree, kind)
            ]
        return self._found[kind]

    def says(self, pattern: str) -> bool:
        """Whether a name, attribute or keyword matches in full."""
        nodes = self.find((ast.Name, ast.Attribute, ast.keyword, ast.FunctionDef))
        words = (
            last_name(node) or getattr(node, "arg", None) or getattr(node, "name", "") for _, node in nodes
        )
        return any(re.fullmatch(pattern, word) for word in words)

    def catches(self, error: str) -> bool:
        """Whether a handler could catch this error."""
        handlers = (node.type for _, node in self.find(ast.ExceptHandler))
        wide = {error, "Exception", "BaseException"}
        return any(not kind or wide & set(map(last_name, find(kind, ast.expr))) for kind in handlers)

    def reachable(self, code: Iterable[Use]) -> list[Use]:
        """The code, the functions that it may call by name, and the methods through which models are run."""
        found = [*code, *(use for name in _CALLED_BY_LIBRARIES for use in self.functions.get(name, ()))]
        for _, node in found:
            named = (use for part in find(node, ast.expr) for use in self.functions.get(last_name(part), ()))
            found += [
                use for use in dict.fromkeys(named) if use not in found and use[1].name not in _CONSTRUCTING
            ]
        return found

    def may_change(self, source: Source, value: ast.expr, during: Any = None) -> bool:
        """Whether the value's memory may be written, under any name; with `during`, while that loop runs."""
        writes = (write for write in self.aliases.writes if self.aliases.share((source, value), write))
        return any(not during or self._may_run_in(source, during, *write) for write in writes)

    def may_be_rebound(self, source: Source, value: ast.expr, during: Any = None) -> bool:
        """Whether a name or attribute may come to stand for another object."""
        if isinstance(value, ast.Name):
            uses = [(source, use) for use in mentions(source, variable(source, value))]
            uses += [
                (home, x)
                for home, x in self.find(ast.Attribute)
                if x.attr == value.id and is_in_module(home, x)
            ]
        else:
            uses = [(home, use) for home, use in self.find(ast.Attribute) if use.attr == last_name(value)]
        stores = [(home, use) for home, use in uses if not isinstance(use.ctx, ast.Load)]
        stores = [(home, x) for home, x in stores if getattr(home.scope(x), "name", "") not in _CONSTRUCTING]
        if during:
            return any(self._may_run_in(source, during, *store) for store in stores)
        if isinstance(value, ast.Name):
            owner = variable(source, value)[0] or source.tree
            return len(stores) > 1 or any(home.loops(x) or home.scope(x) is not owner for home, x in stores)
        return bool(stores)

    def is_steady(self, source: Source, value: ast.expr, during: Any) -> bool:
        """Whether nothing that the expression names changes while the loop runs."""
        parts: list[Any] = [*find(value, ast.Name), *find(value, ast.Attribute)]
        return not any(
            self.may_be_rebound(source, part, during) or self.may_change(source, part, during)
            for part in parts
        )

    def is_lent(self, source: Source, value: ast.expr, during: Any) -> bool:
        """Whether the loop hands the value to a library of which nothing is known."""
        for home, call in self.find(ast.Call):
            root = ast.unparse(call.func).partition(".")[0]
            known = last_name(call) in self.functions or root in _ARRAY_LIBRARIES or hasattr(builtins, root)
            given = ast.Tuple([*call.args, *(pair.value for pair in call.keywords)])
            lends = not known and self.aliases.share((source, value), (home, given))
            if lends and value not in ast.walk(call) and self._may_run_in(source, during, home, call):
                return True
        return False

    def attributes_read(self, source: Source, value: ast.expr) -> list[Use]:
        """Of the value, under any name."""
        uses = self.find(ast.Attribute)
        return [
            (home, node) for home, node in uses if self.aliases.share((source, value), (home, node.value))
        ]

    @staticmethod
    def _may_run_in(source: Source, loop: Any, home: Source, node: ast.AST) -> bool:
        """Any other function may be called from the loop, or from another thread."""
        scope = home.scope(node)
        if home is source and scope is source.scope(loop):
            return is_within(source, node, [loop])
        pauses = find(loop, ast.Yield)
        return bool(pauses) or (scope is not home.tree and getattr(scope, "name", "") not in _CONSTRUCTING)
