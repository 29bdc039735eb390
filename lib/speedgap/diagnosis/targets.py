"""Finds the program that the words of a command line name, without running any of it."""

import ast
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from speedgap.diagnosis.program import Program
from speedgap.diagnosis.records import CannotDiagnose

_SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".pbs", ".bat", ".ps1")
_SHELLS = {b"sh", b"bash", b"zsh", b"dash", b"ksh", b"csh", b"tcsh", b"fish"}


def find_program(words: Sequence[str], timeout: float) -> Program:
    """The words are those that would follow `python`."""
    first, *arguments = words
    if first == "-m":
        if not arguments:
            raise CannotDiagnose("-m needs a module's name, as in `speedgap diagnose -m pkg.train`")
        path, module = _find_module(arguments[0])
        program = Program.load(path, arguments[1:], timeout)
        program.module = module
        return program
    path = Path(first)
    if first.startswith("-") and not path.exists():
        raise CannotDiagnose(
            f"{first.partition('=')[0]} is no option of speedgap. The script's own go after its name"
        )
    if _is_shell_script(path):
        raise CannotDiagnose(
            f"{path} is a shell script. Set the same variables, and diagnose the command that it runs: "
            "`python train.py --epochs 3` becomes `speedgap diagnose train.py --epochs 3`"
        )
    program = Program.load(path, arguments, timeout)
    program.module = _needed_module_name(program)
    return program


def _is_shell_script(path: Path) -> bool:
    if not path.is_file() or path.suffix.lower() in (".py", ".ipynb"):
        return False
    with path.open("rb") as file:
        line = file.readline(200)
    names = {os.path.basename(word) for word in line[2:].split()} if line.startswith(b"#!") else set()
    return path.suffix.lower() in _SHELL_SUFFIXES or bool(names & _SHELLS)


def _find_module(name: str) -> tuple[Path, str]:
    """Its file and its full name. Importing its packages, as importlib would, runs the user's code."""
    top, *parts = name.split(".")
    spec = top and (PathFinder.find_spec(top, [os.getcwd(), *sys.path]) or _installed(top))
    for part in parts:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if not spec:
        raise CannotDiagnose(f"there is no module {name}, in this folder or installed")
    if spec.submodule_search_locations is not None:
        return _find_module(f"{name}.__main__")
    if not (spec.origin or "").endswith(".py"):
        raise CannotDiagnose(f"{name} has no Python source")
    return Path(spec.origin or ""), name


def _installed(top: str) -> ModuleSpec | None:
    """Leaves out the working folder, which is on this process's path only after `python -m speedgap`."""
    path = sys.path[:]
    sys.path[:] = [entry for entry in path if os.path.abspath(entry) != os.getcwd()]
    try:
        return None if top == "__main__" else importlib.util.find_spec(top)
    finally:
        sys.path[:] = path


def _needed_module_name(program: Program) -> str:
    """For a file that can only run as a part of its package, such as one with relative imports."""
    parts = Path(os.path.relpath(program.script)).with_suffix("").parts
    if len(parts) < 2 or not program.script.endswith(".py") or not all(map(str.isidentifier, parts)):
        return ""
    imported = set()
    for node in ast.walk(program.source(program.script).tree):
        if isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add("." if node.level else (node.module or "").partition(".")[0])
    text = program.source(program.script).text
    # It may also find its package beside itself, installed, or by extending its own path.
    found = PathFinder.find_spec(parts[0], [os.path.dirname(program.script)]) or _installed(parts[0])
    needed = "." in imported or (parts[0] in imported and not found and "sys.path" not in text)
    return ".".join(parts) if needed else ""
