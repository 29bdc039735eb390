"""A function's syntax tree, confirmed to be the source of the code that really runs."""

import __future__

import ast
import linecache
import sys
import types
import weakref
from functools import lru_cache

from speedgap.code_objects import essence, nested
from speedgap.engine import internals
from speedgap.engine.trace import Unsupported

Definition = ast.FunctionDef | ast.Lambda
_definitions: weakref.WeakKeyDictionary[types.CodeType, Definition] = weakref.WeakKeyDictionary()


@lru_cache(maxsize=64)
def _parsed(text: str, flags: int) -> tuple[ast.Module, list[types.CodeType]]:
    tree = ast.parse(text)
    # A notebook compiles each statement apart, which gives other bytecode for calls through imported names.
    modules = [tree, *(ast.Module([statement], []) for statement in tree.body)]
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return tree, [code for m in modules for code in nested(compile(m, "", "exec", flags, dont_inherit=True))]


def definition(function: types.FunctionType) -> Definition:
    code = function.__code__
    if code not in _definitions:
        with internals.untraced():
            _definitions[code] = _find(function)
    return _definitions[code]


def _find(function: types.FunctionType) -> Definition:
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if not text and code.co_filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        text = sys.orig_argv[sys.orig_argv.index("-c") + 1]
    if not text:
        raise Unsupported(f"the source of {code.co_name} is not available; define it in a file or a notebook")
    tree, compiled = _parsed(text, code.co_flags & __future__.annotations.compiler_flag)
    same = (other for other in compiled if other.co_firstlineno == code.co_firstlineno)
    if not any(essence(other) == essence(code) for other in same):
        raise Unsupported(f"the source of {code.co_name} is not the code that was loaded; reload its module")
    spans = {span for span in code.co_positions() if span[2] or span[3]}
    candidates = [node for node in ast.walk(tree) if isinstance(node, Definition) and _starts(node, code)]
    # Several lambdas can share a line: ours is the innermost one that covers all of the code.
    found = [
        node for node in candidates if len(candidates) == 1 or all(_covers(node, span) for span in spans)
    ]
    if not found or (len(candidates) > 1 and not spans):
        raise Unsupported(f"{code.co_name} cannot be told from its neighbours; give it a line of its own")
    return found[-1]


def _starts(node: Definition, code: types.CodeType) -> bool:
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return first == code.co_firstlineno and getattr(node, "name", "<lambda>") == code.co_name


def _covers(node: Definition, span: tuple[int | None, ...]) -> bool:
    line, end_line, column, end_column = (part or 0 for part in span)
    body = node.body if isinstance(node, ast.Lambda) else node
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return start <= (line, column) and (end_line, end_column) <= end
