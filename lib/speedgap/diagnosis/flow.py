"""Which variable a name stands for, where it surely has a value, and where that value is read."""

import ast
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from speedgap.diagnosis.source import FUNCTIONS, Source, find, last_name, names

Variable = tuple[Any, str]  # the function that owns it, or None for a global, and its name


def _private(nodes: ast.AST | Sequence[ast.AST]) -> list[str]:
    """The names that only a comprehension or a lambda knows."""
    roots = [nodes] if isinstance(nodes, ast.AST) else nodes
    parts = [part for root in roots for part in ast.walk(root)]
    targets = names([part.target for part in parts if isinstance(part, ast.comprehension)], ast.Store)
    return targets + [
        x.arg for part in parts if isinstance(part, ast.Lambda) for x in find(part.args, ast.arg)
    ]


def assigned(statements: Sequence[ast.stmt]) -> list[str]:
    """The names that these statements may give a value."""
    stores = [name for name in find(statements, ast.Name) if isinstance(name.ctx, ast.Store)]
    parts = (part for root in statements for part in ast.walk(root) if isinstance(part, ast.comprehension))
    private = find([part.target for part in parts], ast.Name)
    return list(dict.fromkeys(name.id for name in stores if name not in private))


def surely_assigned(statements: Sequence[ast.stmt]) -> set[str]:
    """Whichever branches are taken. A `for` loop is taken to pass at least once."""
    made: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.If):
            made |= surely_assigned(statement.body) & surely_assigned(statement.orelse)
        elif isinstance(statement, ast.With | ast.For):
            made |= {*names(_head(statement), ast.Store), *surely_assigned(statement.body)}
        elif isinstance(statement, ast.FunctionDef):
            made.add(statement.name)
        elif not isinstance(statement, ast.While | ast.Try | ast.Match | ast.ClassDef):
            made.update(assigned([statement]))
    return made


def _head(statement: ast.With | ast.For) -> Sequence[ast.AST]:
    return statement.items if isinstance(statement, ast.With) else [statement.iter, statement.target]


def read_first(statements: Sequence[ast.stmt]) -> list[str]:
    """The names whose values these statements may take from outside."""
    needed: list[str] = []
    made: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.With | ast.For):
            head = _head(statement)
            inner = [name for name in read_first(statement.body) if name not in names(head, ast.Store)]
            reads = names(head, ast.Load) + inner + read_first(getattr(statement, "orelse", ()))
        elif isinstance(statement, ast.If):
            reads = (
                names(statement.test, ast.Load) + read_first(statement.body) + read_first(statement.orelse)
            )
        else:
            reads = [name for name in names(statement, ast.Load) if name not in _private(statement)]
            reads += names([node.target for node in find(statement, ast.AugAssign)], ast.Store)
        needed += [name for name in reads if name not in made]
        made |= surely_assigned([statement])
    return list(dict.fromkeys(needed))


def bound_before(source: Source, statement: ast.stmt) -> set[str]:
    """The names of its own function that surely have a value when the statement is reached."""
    bound: set[str] = set()
    for node in (statement, *source.ancestors(statement)):
        if isinstance(node, FUNCTIONS) and node is not statement:
            return bound | {argument.arg for argument in find(node.args, ast.arg)}
        if isinstance(node, ast.With | ast.For) and node is not statement:
            bound.update(names(_head(node), ast.Store))
        if isinstance(node, ast.stmt):
            block = source.siblings(node)
            bound |= surely_assigned(block[: block.index(node)])
    return bound


def declared_outside(scope: ast.AST) -> set[str]:
    declarations: list[Any] = [*find(scope, ast.Global), *find(scope, ast.Nonlocal)]
    return {name for declaration in declarations for name in declaration.names}


@cache
def _locals(source: Source, function: Any) -> set[str]:
    own = [node for node in ast.walk(function) if node is not function and source.scope(node) is function]
    stored = {node.id for node in own if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    outside = {name for node in own if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    return (stored | {argument.arg for argument in find(function.args, ast.arg)}) - outside


def variable(source: Source, name: ast.Name) -> Variable:
    functions = (node for node in source.ancestors(name) if isinstance(node, FUNCTIONS))
    return next((node for node in functions if name.id in _locals(source, node)), None), name.id


def mentions(source: Source, wanted: Variable) -> list[ast.Name]:
    return [x for x in find(source.tree, ast.Name) if x.id == wanted[1] and variable(source, x) == wanted]


def is_within(source: Source, node: ast.AST, region: Iterable[ast.AST]) -> bool:
    return not {node, *source.ancestors(node)}.isdisjoint(region)


def is_read_later(source: Source, name: str, region: Sequence[ast.stmt]) -> bool:
    """Whether a line outside the region may read the value that the region gives the name."""
    ours = next(node for node in find(region, ast.Name) if node.id == name)
    around = {region[0], *source.ancestors(region[0])}
    for use in mentions(source, variable(source, ours)):
        reads = not isinstance(use.ctx, ast.Store) or isinstance(source.parent(use), ast.AugAssign)
        if not reads or is_within(source, use, region):
            continue
        if source.scope(use) is not source.scope(region[0]):
            return True
        earlier = use.lineno < region[0].lineno and around.isdisjoint(source.loops(use))
        if not earlier and not _is_set_anew(source, use, {*around, *region}):
            return True
    return False


def _is_set_anew(source: Source, use: ast.Name, region: set[ast.AST]) -> bool:
    """Whether each way from the region to this use passes an assignment."""
    statement = source.enclosing(use, ast.stmt)
    if use.id in _private(statement) and use.id not in read_first([statement]):
        return True
    for node in (statement, *source.ancestors(statement)):
        if node is not statement and isinstance(node, ast.For) and use.id in names(node.target, ast.Store):
            return True
        if not isinstance(node, ast.stmt) or node in region:
            return False
        block = source.siblings(node)
        for earlier in reversed(block[: block.index(node)]):
            if earlier in region:
                return False
            if use.id in surely_assigned([earlier]):
                return True
    return False


def can_wait_for(source: Source, loop: Any, update: ast.stmt, target: ast.expr) -> bool:
    """Whether nothing could notice if the target of `update` got its value only after the loop."""
    if not isinstance(target, ast.Name) or find(loop, ast.Return) or source.enclosing(loop, ast.Try):
        return False
    others = [
        use for use in mentions(source, variable(source, target)) if not is_within(source, use, [update])
    ]
    return all(
        source.scope(use) is source.scope(loop) and not is_within(source, use, [loop]) for use in others
    )


def unpacked(target: Any, value: Any) -> list[tuple[Any, Any]]:
    """Each part of an assignment's target, with its own value where that can be told."""
    is_zip = isinstance(value, ast.Call) and last_name(value) == "zip"
    parts = value.args if is_zip else getattr(value, "elts", ())
    if isinstance(target, ast.Tuple) and len(parts) == len(target.elts):
        return list(zip(target.elts, parts, strict=True))
    return [(target, value)]
