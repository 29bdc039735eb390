"""Turns part of a step into a function, for a compiler to take whole."""

import ast
import textwrap
from collections.abc import Sequence

from speedgap.diagnosis.source import Edit, Source, find, last_name, names, read_first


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
    """It reads a number only to keep or show it, which can wait until the step is over."""
    reads = {"item", "numpy", "float", "print"} & set(map(last_name, find(statement, ast.Call)))
    return bool(reads) and isinstance(statement, ast.Expr | ast.AugAssign | ast.If)


def decorate(source: Source, statements: Sequence[ast.stmt], decorator: str) -> list[Edit]:
    """Put the statements under a decorator, in the function that they already fill or else in a new one."""
    if not statements:
        return []
    scope = source.scope(statements[0])
    if isinstance(scope, ast.FunctionDef):
        others = [s for s in scope.body if s not in statements and not isinstance(s, ast.Return)]
        returns = [s for s in scope.body if isinstance(s, ast.Return) and s not in statements]
        only_text = all(isinstance(getattr(s, "value", None), ast.Constant) for s in others)
        whole = source.parent(statements[0]) is scope and only_text and not find(returns, ast.Call)
        if whole and not any(map(_is_logging, statements)):
            start = source.span(scope)[0]
            return [Edit(source.file, start, start, f"@{decorator}\n{source.indent(scope)}")]
    return _outline(source, statements, scope, decorator)


def _outline(source: Source, statements: Sequence[ast.stmt], scope: ast.AST, decorator: str) -> list[Edit]:
    if any(find(statements, kind) for kind in (ast.Break, ast.Continue, ast.Yield, ast.Await)):
        return []
    everything, logging = statements, list(filter(_is_logging, statements))
    if not (statements := [statement for statement in everything if statement not in logging]):
        return []
    top = source.top(statements[0])
    # At the top level the function is made once, and so compiled once.
    local = names(top, ast.Store) + [argument.arg for argument in find(top, ast.arg)]
    local += [node.name for node in find(top, ast.FunctionDef) if source.scope(node) is not source.tree]
    inputs = ", ".join(name for name in read_first(statements) if name in local)
    inside = set(find(statements, ast.Name))
    later = {n.id for n in find(scope, ast.Name) if n not in inside and isinstance(n.ctx, ast.Load)}
    later.update(read_first(statements))
    outputs = ", ".join(name for name in names(statements, ast.Store) if name in later)
    name, body = source.unused("fast_step"), source.block(everything, map(source.remove, logging))
    call = f"{name}({inputs})"
    if isinstance(statements[-1], ast.Return):
        call = f"return {call}"
    elif outputs:
        body, call = f"{body}\nreturn {outputs}", f"{outputs} = {call}"
    call = "\n".join([call, *(source.block([statement]) for statement in logging)])
    definition = f"@{decorator}\ndef {name}({inputs}):\n{textwrap.indent(body, source.tab)}\n\n"
    return [source.before(top, definition), source.replace_lines(everything, call)]
