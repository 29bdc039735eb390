"""Where the interpreter keeps variables, and how a call's arguments get there."""

import ast
import inspect
import re
import types
from dataclasses import dataclass, field
from typing import Any

from speedgap.engine.capture.source import Definition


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


def outermost(function: types.FunctionType) -> Scope:
    # A qualified name's last class is the last part before the function that no function's locals follow.
    classes = re.sub(r"[^.]+\.<locals>\.", "", function.__code__.co_qualname).split(".")[:-1]
    return Scope(function, owner=classes[-1] if classes else "")


def mangled(name: str, scope: Scope) -> str:
    private = name.startswith("__") and not name.endswith("__") and scope.owner.strip("_")
    return f"_{scope.owner.lstrip('_')}{name}" if private else name


def bind(closure: Closure, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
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
