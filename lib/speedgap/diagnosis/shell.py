"""Stands in for IPython while a notebook is diagnosed: the magics that later cells depend on take effect."""

import os
import re
import runpy
import shlex
import sys
from contextlib import suppress
from typing import Any


class Shell:
    """What `get_ipython()` returns. Shell commands and other magics only set the scene, and do nothing."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.user_ns = namespace

    def run_line_magic(self, name: str, line: str) -> None:
        if name == "cd":
            os.chdir(os.path.expanduser(re.sub(r"^-q +", "", self._expanded(line)).strip("\"' ") or "~"))
        elif name in ("env", "set_env") and (
            setting := re.fullmatch(r"(\w+)[= ]+(.*)", self._expanded(line))
        ):
            os.environ[setting[1]] = setting[2]
        elif name == "run" and (command := re.fullmatch(r"(?:-i +)?([^-].*)", self._expanded(line))):
            self._run(*shlex.split(command[1]))

    def run_cell_magic(self, name: str, line: str, cell: str) -> None:
        if name in ("writefile", "file"):
            *options, path = shlex.split(self._expanded(line))
            with open(os.path.expanduser(path), "a" if options else "w", encoding="utf-8") as file:
                file.write(cell)

    def system(self, command: str) -> None:
        pass

    def getoutput(self, command: str) -> list[str]:
        return []

    def _run(self, script: str, *arguments: str) -> None:
        script = script if os.path.isfile(script) else f"{script}.py"
        if script.endswith(".py"):
            before, sys.argv = sys.argv, [script, *arguments]
            try:
                self.user_ns.update(runpy.run_path(os.path.abspath(script), self.user_ns, "__main__"))
            finally:
                sys.argv = before

    def _expanded(self, line: str) -> str:
        """`{expression}` and `$name` stand for their values, where they have one."""

        def value(match: re.Match[str]) -> str:
            with suppress(Exception):
                return str(eval(match[1] or match[2], self.user_ns))
            return match[0]

        return re.sub(r"\{([^{}]+)\}|\$([\w.]+)", value, line.strip())
