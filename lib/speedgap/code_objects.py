"""Telling whether two code objects come from the same text."""

from types import CodeType


def nested(code: CodeType) -> list[CodeType]:
    return [code, *(inner for c in code.co_consts if isinstance(c, CodeType) for inner in nested(c))]


def essence(code: CodeType, instructions: bool = True) -> tuple[object, ...]:
    """Without its place. Even the `instructions` depend on what else was compiled with it."""
    constants = (essence(c, instructions) if isinstance(c, CodeType) else repr(c) for c in code.co_consts)
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars
    return *names, instructions and code.co_code, *constants
