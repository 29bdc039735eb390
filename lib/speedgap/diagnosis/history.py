"""The cells that a running notebook has run, under the numbers that its user sees."""

import linecache
import os
from functools import cache
from typing import Any

from speedgap.diagnosis import notebook
from speedgap.diagnosis.program import Program
from speedgap.diagnosis.records import Site


class History:
    """As it stands while the cell `text` runs from the made-up `file`."""

    def __init__(self, shell: Any, text: str, file: str) -> None:
        manager = shell.history_manager
        inputs = list(zip(manager.input_hist_raw, manager.input_hist_parsed, strict=True))[1:]
        if inputs and inputs[-1][0].strip() == text.strip():
            inputs.pop()
        # Counted backwards, since `%reset` empties the history while the numbers go on.
        self.number = max(shell.displayhook.prompt_count, len(inputs) + 1)
        numbered = list(enumerate(inputs, self.number - len(inputs)))
        texts = {number: notebook.unindented(raw) for number, (raw, _) in numbered}
        self.cells = {n: x for n, x in texts.items() if notebook.is_python(notebook.cell_as_python(x))}
        self.cells[self.number] = notebook.unindented(text.rstrip())
        self.file, self.script = file, os.path.join(os.getcwd(), f"notebook-{self.number}.ipynb")
        self._numbers = {parsed.strip(): n for n, (_, parsed) in numbered if n in self.cells}
        self.cell_of = cache(self._cell_of)

    def _cell_of(self, file: str) -> int | None:
        """The cell that IPython compiled under this file name."""
        if file == self.file:
            return self.number
        entry = linecache.cache.get(file, ())
        return self._numbers.get("".join(entry[2]).strip()) if len(entry) > 2 else None

    def line_in_cell(self, number: int, line: int) -> int:
        """IPython drops the blank lines at the top of a cell before it numbers the others."""
        text = self.cells[number]
        return line + text[: len(text) - len(text.lstrip())].count("\n")

    def program(self, earlier: set[int] | None = None) -> Program:
        """This cell after some of the earlier ones, by default all, which are there only to be read."""
        wanted = self.cells.keys() if earlier is None else {*earlier, self.number}
        return Program(
            self.script, cells=[cell for cell in self.cells.items() if cell[0] in wanted], live=True
        )

    def in_script(self, site: Site, starts: dict[int, int]) -> Site | None:
        """A place in one of IPython's files, as a place in the program whose cells begin at `starts`."""
        if (number := self.cell_of(site.file)) is None:
            return None
        shift = starts[number] + self.line_in_cell(number, 0)
        return site._replace(file=self.script, line=site.line + shift, end_line=site.end_line + shift)
