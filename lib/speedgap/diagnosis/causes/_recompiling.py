"""What the causes about repeated compilation share: which arguments change, and how to steady them."""

import ast
from collections.abc import Sequence
from typing import Any

from speedgap.diagnosis.evidence import Evidence, ranked
from speedgap.diagnosis.flow import assigned, is_within, variable
from speedgap.diagnosis.records import Site
from speedgap.diagnosis.source import Edit, Source, find, keyword, last_name


def signature(args: Sequence[Any], options: dict[str, Any]) -> tuple[tuple[Any, str, Any], ...]:
    """Each argument's position or name, its kind, and what a compiler would specialise on."""

    def describe(value: Any) -> tuple[str, Any]:
        if isinstance(value, int | float):
            return "number", value
        if isinstance(value, list) and value and isinstance(value[0], int | float):
            return "number", hash(tuple(value))
        return "shape", str(getattr(value, "shape", ""))

    return tuple((key, *describe(value)) for key, value in (*enumerate(args), *options.items()))


def changing(signatures: Sequence[tuple[tuple[Any, str, Any], ...]], kind: str) -> list[Any]:
    values = ranked((entry, 1) for entries in signatures for entry in entries if entry[1] == kind)
    return [key for key, count in ranked((entry[0], 1) for entry in values).items() if count > 2]


def as_tensors(source: Source, site: Site, keys: Sequence[Any], convert: str) -> list[Edit]:
    call = source.at(site, ast.Call)
    arguments = (
        [keyword(call, str(key), key if isinstance(key, int) else None) for key in keys] if call else []
    )
    return [
        source.replace(argument, f"{convert}({source.code(argument)})") for argument in arguments if argument
    ]


def _wraps(node: Any) -> bool:
    """Unlike Keras's `model.compile`, whose result is not kept."""
    return not any(pair.arg in ("optimizer", "loss") for pair in getattr(node, "keywords", ()))


def compilers(seen: Evidence, name: str) -> list[tuple[Source, Any]]:
    """Each use of `name` in the user's files, as a call or as a bare decorator."""
    found = []
    for source in seen.sources():
        bare = [
            d
            for f in find(source.tree, ast.FunctionDef)
            for d in f.decorator_list
            if not isinstance(d, ast.Call)
        ]
        uses = [node for node in (*bare, *find(source.tree, ast.Call)) if last_name(node) == name]
        found += [(source, node) for node in uses if not source.code(node).startswith("re.") and _wraps(node)]
    return found


def with_option(uses: Sequence[tuple[Source, Any]], name: str, value: str) -> list[Edit]:
    return [
        source.set_keyword(node, name, value)
        if isinstance(node, ast.Call)
        else source.replace(node, f"{source.code(node)}({name}={value})")
        for source, node in uses
    ]


def hoisted(source: Source, node: Any) -> list[Edit]:
    """Make the compiled function once: before its loops, or else before the function that makes it."""
    statement = source.enclosing(node, ast.stmt)
    loops = source.loops(statement)
    home = loops[-1] if loops else source.top(statement)
    made = statement if isinstance(statement, ast.FunctionDef) else node
    # What the definition itself evaluates must already have its last value, and a closure must stay one.
    now = [*made.decorator_list, made.args] if isinstance(made, ast.FunctionDef) else [made]
    needed = find(now if loops else [made], ast.Name)
    local = {*assigned([home]), *(argument.arg for argument in find(home, ast.arg))}
    local |= {function.name for function in find(home, ast.FunctionDef) if function is not made}
    outer = (x for x in needed if not is_within(source, variable(source, x)[0] or source.tree, [made]))
    if home is statement or any(name.id in local for name in outer):
        return []
    if isinstance(statement, ast.FunctionDef) or (
        isinstance(statement, ast.Assign) and statement.value is node
    ):
        return [source.before(home, source.block([statement])), source.remove(statement)]
    name = source.unused("compiled")
    return [source.before(home, f"{name} = {source.code(node)}"), source.replace(node, name)]


def without(source: Source, node: Any) -> list[Edit]:
    if isinstance(node, ast.Call) and keyword(node, "input_signature"):  # which also converts the arguments
        return []
    if node in getattr(source.parent(node), "decorator_list", ()):
        start, end = source.span(node)
        return [Edit(source.file, start - 1, source.text.index("\n", end) + 1 + len(source.indent(node)), "")]
    return [source.replace(node, source.code(node.args[0]))] if node.args else []
