"""The `%%speedgap` cell magic.

Its line becomes a call in front of the cell's own code. IPython then runs that code as it would any cell,
with the same output, tracebacks, `await` and stop button.
"""

import sys
import textwrap
import traceback
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from speedgap.interrupts import uninterrupted

if TYPE_CHECKING:
    from speedgap.diagnosis.history import History
    from speedgap.diagnosis.live import Watcher
    from speedgap.diagnosis.results import Diagnosis

_OPTIONS = ("--no-fix", "--allow-network", "--uncontained")
# Diagnosis imports these as it goes, and one that is stopped halfway stays broken.
_HEAVY_IMPORTS = ("torch", "scipy.special", "jinja2", "cloudpickle", "speedgap.diagnosis.live")


def register(shell: Any) -> None:
    if "speedgap" not in shell.magics_manager.magics["cell"]:
        magic = _Magic(shell)
        shell.input_transformers_cleanup.append(magic.transform)
        shell.events.register("pre_run_cell", magic.before_cell)
        shell.events.register("post_run_cell", magic.after_cell)
        shell.register_magic_function(magic.speedgap, "line_cell", "speedgap")


class _Magic:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.cells: list[str] = []  # those that are running: one may run another
        self.watching: tuple[Watcher, Any, int] | None = None  # with its display, and its place in `cells`

    def transform(self, lines: list[str]) -> list[str]:
        name, *options = "".join(lines[:1]).split() or [""]
        if name != "%%speedgap":
            return lines
        body = textwrap.dedent("".join(lines[1:]))
        if body.lstrip().startswith("%%"):  # another cell magic, which IPython expects on the first line
            body = self.shell.transform_cell(body)
        return [f"get_ipython().run_line_magic('speedgap', {' '.join(options)!r})\n", *body.splitlines(True)]

    def before_cell(self, info: Any) -> None:
        self.cells.append(info.raw_cell)

    def after_cell(self, _: Any) -> None:
        del self.cells[-1:]
        if self.watching and self.watching[2] > len(self.cells):
            (watcher, shown, _), self.watching = self.watching, None
            shown.update(watcher.finish())

    def speedgap(self, line: str, cell: str | None = None) -> None:
        """Diagnose this cell from a copy of its variables, then run it once.

        --no-fix         try no fixes
        --allow-network  let the trial runs reach the network
        --uncontained    run trials even where the system cannot guard your files
        """
        from IPython.core.error import UsageError

        if unknown := [option for option in line.split() if option not in _OPTIONS]:
            raise UsageError(f"%%speedgap takes {', '.join(_OPTIONS)}, not {unknown[0]!r}")
        if cell is not None:  # called by another magic, or through `run_cell_magic`
            if not self.shell.run_cell(f"%%speedgap {line}\n{cell}").success:
                raise UsageError("the cell failed")
        elif self.cells and self.cells[-1].lstrip().startswith("%%speedgap"):
            self._prepare(line.split())
        else:
            raise UsageError("%%speedgap must be the first line of a cell, after the cell that loads it")

    def _prepare(self, options: list[str]) -> None:
        from IPython.display import Pretty, display

        with uninterrupted():
            for module in _HEAVY_IMPORTS:
                import_module(module)
        from speedgap.diagnosis.history import History
        from speedgap.diagnosis.live import Watcher

        callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        file = next(
            frame for frame in callers if frame.f_globals is self.shell.user_global_ns
        ).f_code.co_filename
        history = History(self.shell, self.cells[-1], file)
        notice, shown = (display(Pretty(text), display_id=True) for text in ("", "Starting"))
        try:
            shown.update(_diagnose(self.shell.user_ns, history, options, notice, shown))
        except KeyboardInterrupt:
            shown.update(Pretty("Stopped. The cell was not run."))
            raise KeyboardInterrupt from None
        except Exception as obstacle:  # whatever it is, the user's cell must still run
            shown.update(Pretty(f"Watching this cell as it runs: {obstacle}"))
            with suppress(SyntaxError), uninterrupted():  # code that only IPython can read runs unwatched
                self.watching = Watcher(history, f"{str(obstacle).rstrip('.')}."), shown, len(self.cells)
                self.watching[0].start()


def _diagnose(
    namespace: dict[str, Any], history: "History", options: list[str], *displays: Any
) -> "Diagnosis":
    from IPython.display import Pretty

    from speedgap.diagnosis import notebook
    from speedgap.diagnosis.records import CannotDiagnose

    if sys.platform == "win32":
        raise CannotDiagnose("those need Linux, macOS or WSL")
    if obstacle := notebook.needs_the_kernel(history.cells[history.number]):
        raise CannotDiagnose(f"{obstacle} works only in the notebook itself")
    with uninterrupted():
        from speedgap.diagnosis import session
        from speedgap.diagnosis.containment.permissions import Permissions
        from speedgap.diagnosis.diagnose import diagnose

    notice, shown = displays
    return diagnose(
        session.capture(namespace, history),
        fix="--no-fix" not in options,
        permissions=Permissions("--allow-network" in options, "--uncontained" in options),
        tell=lambda text: notice.update(Pretty(text)),
        progress=lambda text: shown.update(Pretty(text)),
    )
