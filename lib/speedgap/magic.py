"""The `%%speedgap` cell magic."""

import os
from dataclasses import replace
from typing import Any

from speedgap.diagnosis import notebook, session
from speedgap.diagnosis.diagnose import Progress, diagnose
from speedgap.diagnosis.program import Program
from speedgap.diagnosis.records import CannotDiagnose
from speedgap.diagnosis.results import Diagnosis


def register(shell: Any) -> None:
    from IPython.core.error import UsageError
    from IPython.display import Pretty, display

    def speedgap(line: str, cell: str) -> None:
        """Diagnose this cell in other processes, then run it once. It takes `--no-fix`."""
        if line.split() not in ([], ["--no-fix"]):
            raise UsageError(f"%%speedgap takes only --no-fix, not {line!r}")
        notice, shown = (display(Pretty(text), display_id=True) for text in ("", "Starting"))
        tell, progress = (lambda text: notice.update(Pretty(text))), (lambda text: shown.update(Pretty(text)))
        try:
            shown.update(_diagnose(shell, cell, not line.split(), tell, progress))
        except CannotDiagnose as error:
            shown.update(Pretty(f"speedgap: {error}"))
        result = shell.run_cell(cell)
        if not result.success:
            raise UsageError("the cell failed")

    shell.register_magic_function(speedgap, "cell")


def _diagnose(shell: Any, cell: str, fix: bool, tell: Progress, progress: Progress) -> Diagnosis:
    """Rerunning the earlier cells lets a fix reach into them. Failing that, their variables are copied."""
    history = list(enumerate(shell.history_manager.input_hist_raw))[1:]
    if history and history[-1][1].strip().endswith(cell.strip()):
        history.pop()
    earlier = [
        (number, text) for number, text in history if notebook.is_python(notebook.cell_as_python(text))
    ]
    this = (len(history) + 1, f"%%speedgap\n{cell.rstrip()}")
    if not notebook.is_python(python := notebook.cell_as_python(this[1])):
        raise CannotDiagnose("this cell is not valid Python")
    program = Program(os.path.join(os.getcwd(), "notebook.ipynb"), cells=[*earlier, this], live=True)
    try:
        return diagnose(program, fix=fix, tell=tell, progress=progress)
    except CannotDiagnose:
        program.state = session.capture(shell.user_ns, python, program.source(program.script).text)
    report = diagnose(program, fix=fix, progress=progress)
    note = "The earlier cells' variables were copied, so fixes are only for code that this cell runs."
    return replace(report, notes=[*report.notes, note])
