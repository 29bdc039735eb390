"""Where the interpreter keeps variables, and how a call's arguments get there."""

import ast
import inspect
import re
import types
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from speedgap.engine.capture.source import Definition
from speedgap.engine.places import ABSENT


@dataclass
class Scope:
    function: types.FunctionType  # the real function whose globals and cells are in view
    parent: "Scope | None" = None
    variables: dict[str, Any] = field(default_factory=dict)
    outer: dict[str, type[ast.stmt]] = field(default_factory=dict)  # declared global or nonlocal
    owner: str = ""  # the enclosing class, for mangling private names


@dataclass
class Closure:
    """A function that is defined during the step."""

    node: Definition
    scope: Scope
    defaults: tuple[Any, ...]
    keyword_defaults: dict[str, Any]


def new_scope(closure: Closure, args: Any, kwargs: dict[str, Any]) -> Scope:
    """Python settles which names are a function's own before it runs, whichever branch binds them."""
    own, declared = _names(closure.node)
    variables = dict.fromkeys(own, ABSENT) | _bind(closure, args, kwargs)
    return Scope(closure.scope.function, closure.scope, variables, declared, closure.scope.owner)


@lru_cache(maxsize=1024)
def _names(function: Definition) -> tuple[frozenset[str], dict[str, type[ast.stmt]]]:
    """Its local variables, and the names that it declares global or nonlocal."""
    bound: set[str] = set()
    declared: dict[str, type[ast.stmt]] = {}
    pending: list[ast.AST] = [function.body] if isinstance(function, ast.Lambda) else [*function.body]
    while pending:
        match node := pending.pop():
            case ast.Global(names) | ast.Nonlocal(names):
                declared |= dict.fromkeys(names, type(node))
            case ast.Name(name, ast.Store() | ast.Del()):
                bound.add(name)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                bound.add(name)
            case ast.alias(name, renamed):
                bound.add(renamed or name.partition(".")[0])
            case ast.Lambda() | ast.comprehension():
                pass
            case _:
                pending += ast.iter_child_nodes(node)
    return frozenset(bound - declared.keys()), declared


def outermost(function: types.FunctionType) -> Scope:
    # A qualified name's last class is the last part before the function that no function's locals follow.
    classes = re.sub(r"[^.]+\.<locals>\.", "", function.__code__.co_qualname).split(".")[:-1]
    return Scope(function, owner=classes[-1] if classes else "")


def mangled(name: str, scope: Scope) -> str:
    private = name.startswith("__") and not name.endswith("__") and scope.owner.strip("_")
    return f"_{scope.owner.lstrip('_')}{name}" if private else name


def _bind(closure: Closure, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    arguments, kinds = closure.node.args, inspect.Parameter
    positional = [(a.arg, kinds.POSITIONAL_ONLY) for a in arguments.posonlyargs]
    positional += [(a.arg, kinds.POSITIONAL_OR_KEYWORD) for a in arguments.args]  # type: ignore[misc]
    defaults = dict(zip([name for name, _ in positional][::-1], closure.defaults[::-1], strict=False))
    defaults |= closure.keyword_defaults
    rest = [
        (arguments.vararg, kinds.VAR_POSITIONAL),
        *((a, kinds.KEYWORD_ONLY) for a in arguments.kwonlyargs),
    ]
    named = [(a.arg, kind) for a, kind in (*rest, (arguments.kwarg, kinds.VAR_KEYWORD)) if a]
    parameters = [
        kinds(name, kind, default=defaults.get(name, kinds.empty)) for name, kind in positional + named
    ]
    bound = inspect.Signature(parameters).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)
