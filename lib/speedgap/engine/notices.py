"""Tells the user, once, that a step stays eager, and where in their code the reason lies."""

import linecache
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch

_NOT_THE_USERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/", "<speedgap")
_said: set[tuple[str, str]] = set()


def users_line(lines: Iterable[tuple[str, int]]) -> str:
    """The first of these files and line numbers that is the user's, with its text."""
    for file, line in lines:
        if not file.startswith(_NOT_THE_USERS):
            name = "cell" if "ipykernel_" in file else Path(file).name
            return f"{name}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": ")
    return ""


def say_eager(name: str, reason: str, where: str = "") -> None:
    """Without `where`, the line is the one that made this call.

    It is not a warning, because a program that turns those into errors would stop.
    """
    callers = traceback.walk_stack(sys._getframe())
    where = where or users_line((frame.f_code.co_filename, line) for frame, line in callers)
    if (name, where) not in _said:
        _said.add((name, where))
        print(f"speedgap: {name} runs eagerly, because {reason}. At {where}", file=sys.stderr)
