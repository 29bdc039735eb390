"""Runs one notebook headless: through papermill, or as a plain script."""

import ast
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from speedgap.report.records import FILE_NAME, OUTPUT_VARIABLE

_LINES_OF_AN_ERROR = 25


class NotebookFailed(Exception):
    """The message names the cell and its error."""


def parse_parameters(assignments: Sequence[str]) -> dict[str, Any]:
    """`name=value` pairs. A value is a Python literal, or else text."""
    parameters = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals or not name.isidentifier():
            raise ValueError(f"a parameter is written name=value, got {assignment!r}")
        parameters[name] = value
        with suppress(ValueError, SyntaxError):
            parameters[name] = ast.literal_eval(value)
    return parameters


def parameter_names(notebook: Path) -> set[str]:
    return {
        line.partition("=")[0].partition(":")[0].strip()
        for cell in cells_of(notebook)
        if "parameters" in cell["metadata"].get("tags", ())
        for line in "".join(cell["source"]).splitlines()
        if "=" in line.partition("#")[0]
    }


def uses_magics(notebook: Path) -> bool:
    sources = ("".join(cell["source"]) for cell in cells_of(notebook) if cell["cell_type"] == "code")
    return any(re.search(r"^[%!]", source, re.MULTILINE) for source in sources)


def cells_of(notebook: Path) -> list[dict[str, Any]]:
    try:
        return json.loads(notebook.read_bytes())["cells"]
    except (ValueError, KeyError, TypeError) as error:
        raise NotebookFailed(f"{notebook.name} is not a notebook: {error!r}") from None


def execute(notebook: Path, parameters: Mapping[str, Any], folder: Path, cwd: Path) -> Path:
    """Run `notebook` with its results going to `folder`, and return the executed copy."""
    executed = folder / notebook.name
    cells_of(notebook)
    # papermill reads only plain UTF-8, and some editors add a byte-order mark.
    executed.write_text(notebook.read_text(encoding="utf-8-sig"), encoding="utf-8")
    command = [sys.executable, "-m", "speedgap.report.execution", str(executed), json.dumps(dict(parameters))]
    if status := _run(command, folder, cwd):
        raise NotebookFailed(_failure(executed, status))
    return executed


def execute_as_script(notebook: Path, parameters: Mapping[str, Any], folder: Path, cwd: Path) -> None:
    """Run its code cells in plain Python. They go into a file, where `accelerate` can read them."""
    cells = []
    for cell in (cell for cell in cells_of(notebook) if cell["cell_type"] == "code"):
        cells.append("".join(cell["source"]))
        if "parameters" in cell["metadata"].get("tags", ()):
            cells += [f"{name} = {value!r}" for name, value in parameters.items()]
    script, log = folder / f"{notebook.stem}.py", folder / "output.txt"
    script.write_text("\n\n".join(cells), encoding="utf-8")
    with log.open("wb") as output:
        status = _run([sys.executable, "-X", "utf8", str(script)], folder, cwd, stdout=output, stderr=output)
    if status:
        ending = log.read_text(encoding="utf-8", errors="replace").splitlines()[-_LINES_OF_AN_ERROR:]
        raise NotebookFailed("\n".join([f"it ended with status {status}, after:", *ending]))


def _run(command: list[str], folder: Path, cwd: Path, **streams: Any) -> int:
    environment = os.environ | {OUTPUT_VARIABLE: str(folder), "JUPYTER_PREFER_ENV_PATH": "1"}
    # In a session of its own, Ctrl-C reaches us alone, while the kernel can still be found and stopped.
    child = psutil.Popen(
        command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, start_new_session=True, **streams
    )
    try:
        status = child.wait() or 0
    except BaseException:
        for process in [child, *child.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        raise
    if not status and not (folder / FILE_NAME).exists():
        raise NotebookFailed("it saved no record: end it with `study.conclude(...)`")
    return status


def _failure(executed: Path, status: int) -> str:
    added_by_papermill = {"injected-parameters", "papermill-error-cell-tag"}
    cells = [c for c in cells_of(executed) if not added_by_papermill & set(c["metadata"].get("tags", ()))]
    started = [cell for cell in cells if cell["metadata"].get("papermill", {}).get("start_time")]
    if not started:
        return f"papermill stopped with status {status} before the first cell"
    errors = [f"{o['ename']}: {o['evalue']}" for o in started[-1].get("outputs", ()) if "ename" in o]
    first_line = "".join(started[-1]["source"]).strip().partition("\n")[0]
    cause = errors[0] if errors else "the kernel died, perhaps for lack of memory"
    return f"cell {len(started)} ({first_line[:80]}): {cause}"


def _run_papermill(path: str, parameters: dict[str, Any]) -> None:
    import papermill
    from nbclient.exceptions import DeadKernelError

    try:
        papermill.execute_notebook(
            path,
            path,
            parameters,
            kernel_name="python3",
            language="python",
            progress_bar={"desc": Path(path).stem, "unit": "cell"},
            extra_arguments=["--log-level=ERROR"],
        )
    except (papermill.PapermillExecutionError, DeadKernelError):
        sys.exit(1)  # the executed notebook holds the error


if __name__ == "__main__":
    _run_papermill(sys.argv[1], json.loads(sys.argv[2]))
