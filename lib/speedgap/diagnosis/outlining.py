"""Turns part of a step into a function, for a compiler to take whole."""

import ast
import textwrap
from collections.abc import Sequence

from speedgap.diagnosis.flow import assigned, bound_before, declared_outside, read_first, surely_assigned
from speedgap.diagnosis.source import Edit, Rewrite, Source, find, last_name, names

_READS = {"item", "numpy", "float", "print"}
# What a statement may call on the way, and still change nothing that the step uses.
_HARMLESS = _READS | {"append", "detach", "cpu", "tolist", "size", "len", "int", "round", "format"}
_HARMLESS |= {"sum", "mean", "max", "min", "argmax", "eq"}


def span_between(source: Source, nodes: Sequence[ast.AST]) -> list[ast.stmt]:
    """The shortest run of neighbouring statements that holds all the nodes."""
    for statement in (nodes[0], *source.ancestors(nodes[0])):
        if isinstance(statement, ast.stmt):
            block = source.siblings(statement)
            holders = [[s for s in (node, *source.ancestors(node)) if s in block] for node in nodes]
            if all(holders):
                places = [block.index(holder[0]) for holder in holders]
                return block[min(places) : max(places) + 1]
    return []


def _is_logging(statement: ast.stmt) -> bool:
    """It reads a number only to keep or show it."""
    reads = _READS & set(map(last_name, find(statement, ast.Call)))
    return bool(reads) and isinstance(statement, ast.Expr | ast.AugAssign | ast.If)


def _can_follow(statement: ast.stmt, later: Sequence[ast.stmt], fresh: Sequence[str]) -> bool:
    """Whether it does the same after the `later` statements. `fresh` names the values of this very pass."""
    if not later:
        return True
    calls = find(statement, ast.Call)
    # An attribute may lead to weights or gradients, which the rest of the step changes.
    fields = set(find(statement, ast.Attribute)) - {call.func for call in calls}
    fields -= {part for call in calls if last_name(call) == "append" for part in ast.walk(call.func)}
    in_place = [node for node in find(later, ast.Subscript) if not isinstance(node.ctx, ast.Load)]
    in_place += [call.func for call in find(later, ast.Call) if last_name(call).endswith("_")]  # type: ignore[misc]
    changed = {*assigned(later), *names(in_place, ast.Load)}
    reads = set(read_first([statement]))
    read_out = names([call for call in calls if last_name(call) in _READS - {"print"}], ast.Load)
    return (
        set(map(last_name, calls)) <= _HARMLESS
        and not fields
        and not reads & changed
        and set(read_out) <= {*fresh, *_HARMLESS}
        and not ({*assigned([statement]), *reads} - {*fresh, *_HARMLESS}) & set(names(later, ast.Load))
        and not set(assigned([statement])) & set(names(later, ast.Load))
    )


def decorate(source: Source, statements: Sequence[ast.stmt], decorator: str) -> Rewrite | None:
    """Put the statements under a decorator, in the function that they already fill or else in a new one."""
    if not statements:
        return None
    scope = source.scope(statements[0])
    if isinstance(scope, ast.FunctionDef):
        others = [s for s in scope.body if s not in statements and not isinstance(s, ast.Return)]
        returns = [s for s in scope.body if isinstance(s, ast.Return) and s not in statements]
        only_text = all(isinstance(getattr(s, "value", None), ast.Constant) for s in others)
        whole = source.parent(statements[0]) is scope and only_text and not find(returns, ast.Call)
        if whole and not any(map(_is_logging, statements)):
            start = source.span(scope)[0]
            return Rewrite("", [Edit(source.file, start, start, f"@{decorator}\n{source.indent(scope)}")])
    return _outline(source, statements, scope, decorator)


def _split_off_logging(
    source: Source, statements: Sequence[ast.stmt]
) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """The step, and the logging that can wait until it is over."""
    home = (source.loops(statements[0]) or [source.scope(statements[0])])[-1]
    fresh = assigned([home]) + [argument.arg for argument in find(home, ast.arg) if argument.arg != "self"]
    step: list[ast.stmt] = []
    logging: list[ast.stmt] = []
    for statement in reversed(statements):
        waits = _is_logging(statement) and not isinstance(statements[-1], ast.Return)
        (logging if waits and _can_follow(statement, step, fresh) else step).insert(0, statement)
    return step, logging


def _outline(
    source: Source, everything: Sequence[ast.stmt], scope: ast.AST, decorator: str
) -> Rewrite | None:
    leaving = (
        ast.Break,
        ast.Continue,
        ast.Yield,
        ast.YieldFrom,
        ast.Await,
        ast.Delete,
        ast.Global,
        ast.Nonlocal,
    )
    early_returns = [node for node in find(everything, ast.Return) if node is not everything[-1]]
    statements, logging = _split_off_logging(source, everything)
    if not statements or early_returns or any(find(everything, kind) for kind in leaving):
        return None
    top, inside = source.top(statements[0]), set(find(statements, ast.Name))
    # At the top level the function is made once, and so compiled once.
    local = names(top, ast.Store) + [argument.arg for argument in find(top, ast.arg)]
    local += [node.name for node in find(top, ast.FunctionDef) if source.scope(node) is not source.tree]
    adding = {node.target for node in find(scope, ast.AugAssign)}
    outside = (node for node in find(scope, ast.Name) if node not in inside)
    later = {node.id for node in outside if node in adding or not isinstance(node.ctx, ast.Store)}
    later.update(read_first(statements), declared_outside(scope))
    outputs = [name for name in assigned(statements) if name in later]
    # A name that only a branch assigns keeps its old value otherwise, if it has one.
    kept = [name for name in outputs if name not in surely_assigned(statements)]
    inputs = [name for name in dict.fromkeys(read_first(statements) + kept) if name in local]
    unsure = [name for name in inputs if name not in bound_before(source, everything[0])]
    body = source.block(everything, map(source.remove, logging))
    drops = [name for name in assigned(statements) if name not in outputs]
    if scope is source.tree:
        shared = [name for name in unsure if name in outputs]
        inputs, outputs = ([name for name in each if name not in unsure] for each in (inputs, outputs))
        body = f"global {', '.join(shared)}\n{body}" if shared else body
    elif set(unsure) & {*assigned(scope.body)} - declared_outside(scope):  # type: ignore[attr-defined]
        return None
    call = header = f"{source.unused('fast_step')}({', '.join(inputs)})"
    if isinstance(statements[-1], ast.Return):
        call = f"return {call}"
    elif outputs:
        body, call = f"{body}\nreturn {', '.join(outputs)}", f"{', '.join(outputs)} = {call}"
    call = "\n".join([call, *(source.block([statement]) for statement in logging)])
    definition = f"@{decorator}\ndef {header}:\n{textwrap.indent(body, source.tab)}\n\n"
    return Rewrite("", [source.before(top, definition), source.replace_lines(everything, call)], drops=drops)
