"""Reads the script's frames: where each is, and what it is about to call."""

import ast
import gc
import inspect
import math
import sys
import threading
from collections.abc import Iterable
from functools import cache
from itertools import accumulate, chain, islice, repeat, takewhile, tee
from operator import attrgetter, call, itemgetter
from types import FrameType, ModuleType
from typing import Any

from speedgap.diagnosis.child.imports import is_user_file
from speedgap.diagnosis.records import Site, Stack

trees: dict[str, ast.Module] = {}
_places: dict[tuple[int, int], tuple[Any, Site | str | None]] = {}
_UNKNOWN = object()


def place(frame: FrameType, instruction: int | None = None) -> Site | str | None:
    """A user's frame as a site, a library's by name, and None for the watcher's own."""
    code = frame.f_code
    key = id(code), frame.f_lasti if instruction is None else instruction
    if key not in _places:
        found: Site | str | None = f"{frame.f_globals.get('__name__')}:{code.co_qualname}"
        if is_user_file(code.co_filename):
            line, end, column, end_column = next(islice(code.co_positions(), max(key[1], 0) // 2, None))
            line = line or code.co_firstlineno
            found = Site(code.co_filename, line, column or 0, end or line, end_column or 0)
        elif str(found).startswith(("speedgap.diagnosis", "speedgap.patching", "__main__")):
            found = None
        _places[key] = code, found  # holding the code keeps its id from being reused
    return _places[key][1]


def walk(top: Iterable[FrameType | None]) -> tuple[Stack, tuple[str, ...], FrameType | None]:
    """From the one frame in `top`: the user's sites, libraries' functions, and the user's innermost frame."""
    # No bytecode runs while this list is made. Another thread could otherwise move on between two frames,
    # and an optimizer's frames would be seen under a line of the next forward pass.
    path: Any = chain(top, repeat("f_back"))
    frames, same = tee(takewhile(bool, accumulate(path, getattr)))
    positions: list[Any] = list(zip(frames, map(attrgetter("f_lasti"), same), strict=True))
    sites, inside, innermost = [], [], None
    for frame, instruction in positions:
        found = place(frame, instruction)
        if isinstance(found, str):
            inside.append(found)
        elif found:
            sites.append(found)
            innermost = innermost or frame
    return tuple(sites[::-1]), tuple(inside[::-1]), innermost


def walk_main_thread() -> tuple[Stack, tuple[str, ...], FrameType | None]:
    """`walk`, from another thread.

    Python 3.11 may collect garbage while it makes a frame's object. That lets the main thread run on and
    return, after which the frame is read from freed memory.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        return walk(map(itemgetter(threading.main_thread().ident or 0), map(call, [sys._current_frames])))
    finally:
        if collecting:
            gc.enable()


def user_stack() -> Stack:
    return walk([sys._getframe(1)])[0]


@cache
def _nodes(file: str) -> dict[tuple[Any, ...], ast.AST]:
    """By where they end, since Python moves the start of a method call that spans lines."""
    kinds = ast.Call | ast.BinOp | ast.Subscript | ast.AugAssign | ast.Compare | ast.UnaryOp
    nodes = [node for node in ast.walk(trees.get(file, ast.Pass())) if isinstance(node, kinds)]
    return {(node.end_lineno, node.end_col_offset, node.col_offset): node for node in nodes} | {
        (node.end_lineno, node.end_col_offset): node for node in nodes if isinstance(node, ast.Call)
    }


def node_at(site: Site) -> ast.AST | None:
    nodes = _nodes(site.file)
    node: Any = nodes.get((site.end_line, site.end_column, site.column)) or nodes.get(site[3:])
    # A loop's own site ends where its last statement does.
    return node if node and (site.line, site.column) >= (node.lineno, node.col_offset) else None


def value_of(node: ast.AST, frame: FrameType) -> Any:
    """What a dotted name stands for in a frame, found without running any of the script's code."""
    if isinstance(node, ast.Name):
        scopes = (frame.f_locals, frame.f_globals, frame.f_builtins)
        return next((scope[node.id] for scope in scopes if node.id in scope), _UNKNOWN)
    if isinstance(node, ast.Attribute) and (owner := value_of(node.value, frame)) is not _UNKNOWN:
        return inspect.getattr_static(owner, node.attr, _UNKNOWN)
    if isinstance(node, ast.Subscript) and type(owner := value_of(node.value, frame)) is dict:
        key = node.slice.value if isinstance(node.slice, ast.Constant) else value_of(node.slice, frame)
        return owner.get(key, _UNKNOWN) if isinstance(key, str | int) else _UNKNOWN
    return _UNKNOWN


def callee_of(node: ast.AST | None, frame: FrameType) -> str:
    """The package and true name of a function, whatever it was imported as; a method's name after a dot."""
    if not isinstance(node, ast.Call):
        return "operator" if node else ""
    function = node.func
    if isinstance(function, ast.Attribute) and not isinstance(value_of(function.value, frame), ModuleType):
        return f".{function.attr}"
    value = value_of(function, frame)
    if value is _UNKNOWN:
        return ""
    if not hasattr(value, "__name__"):
        value = type(value)
    module = getattr(value, "__module__", None) or type(value).__module__
    return f"{module.partition('.')[0]}.{value.__name__}"


def arguments_of(node: ast.Call, frame: FrameType) -> tuple[str, int]:
    """The type of the first argument, and the elements of the arrays and lists that the call names."""
    first = node.args[0] if node.args else node
    kind = value_of(first, frame)
    if kind is _UNKNOWN and isinstance(first, ast.Subscript):
        kind = value_of(first.value, frame)
    if isinstance(first, ast.List | ast.ListComp | ast.Tuple):
        kind = []
    values = (value_of(part, frame) for argument in node.args for part in ast.walk(argument))
    return "" if kind is _UNKNOWN else type(kind).__name__, sum(map(_elements, values))


def _elements(value: Any) -> int:
    if type(value) in (list, tuple):
        return len(value) and len(value) * max(1, _elements(value[0]))
    return math.prod(value.shape) if type(value).__name__ in ("Tensor", "ndarray", "EagerTensor") else 0
