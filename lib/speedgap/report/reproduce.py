"""Runs the notebooks, stores their records, and rebuilds every figure and page."""

import re
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speedgap.files import write_atomically
from speedgap.optional import require
from speedgap.report import markdown, pages
from speedgap.report.document import Part, parts_of
from speedgap.report.execution import NotebookFailed, execute, parameter_names
from speedgap.report.figures import figures_of
from speedgap.report.passages import Passages
from speedgap.report.records import FILE_NAME, Record, load_record

# These are part of the hardware's name, so runs that change only them are stored like any other.
HARDWARE_PARAMETERS = {"device", "threads"}


@dataclass(frozen=True)
class Project:
    root: Path
    tell: Callable[[str], None] = print

    @property
    def figures(self) -> Path:
        return self.root / "figures"

    @property
    def reports(self) -> Path:
        return self.root / "reports"

    def notebooks(self, prefix: str = "", parameters: Collection[str] = ()) -> list[Path]:
        """Those whose names start with `prefix`. Each must have all of `parameters`."""
        everything = sorted((self.root / "notebooks").glob("[!.]*.ipynb"))
        if not everything:
            raise ValueError(f"there is no notebook in {self.root / 'notebooks'}")
        wanted = Path(prefix).name.removesuffix(".ipynb")
        chosen = [path for path in everything if path.stem.startswith((wanted, f"0{wanted}_"))]
        if not chosen:
            raise ValueError(f"no notebook starts with {prefix!r}; there are {[x.stem for x in everything]}")
        for notebook in chosen if parameters else ():
            if unknown := sorted(set(parameters) - (known := parameter_names(notebook))):
                raise ValueError(f"{notebook.stem} has no parameter {unknown[0]!r}; it has {sorted(known)}")
        return chosen

    def reproduce(self, prefix: str = "", parameters: Mapping[str, Any] | None = None) -> dict[str, str]:
        """Run the notebooks whose names start with `prefix`, and return what failed, with the reasons."""
        require("running a notebook", "papermill", "nbconvert", "ipykernel")
        parameters = parameters or {}
        failures = {}
        for notebook in self.notebooks(prefix, parameters):
            started = time.monotonic()
            try:
                page = self._run(notebook, parameters)
                self.tell(
                    f"{notebook.stem}: {time.monotonic() - started:.0f} s, {page.relative_to(self.root)}"
                )
            except NotebookFailed as failure:
                failures[notebook.stem] = str(failure)
                self.tell(f"{notebook.stem} failed: {failure}")
        return failures | self.redraw(failures)

    def _run(self, notebook: Path, parameters: Mapping[str, Any]) -> Path:
        """Nothing outside a scratch folder changes until the notebook has finished."""
        published = parameters.keys() <= HARDWARE_PARAMETERS
        settings = re.sub(r"[^\w.]+", "-", " ".join(f"{k} {v}" for k, v in parameters.items()))[:120]
        home = self.reports if published else self.reports / "custom" / settings
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home, prefix=".") as scratch:
            folder = Path(scratch, notebook.stem).absolute()
            folder.mkdir()
            try:
                executed = execute(notebook, parameters, folder, self.root)
            except NotebookFailed:
                if (folder / notebook.name).exists():
                    (folder / notebook.name).replace(home / f"{notebook.stem}.failed.ipynb")
                raise
            record = load_record(folder / FILE_NAME)
            if record.name != notebook.stem:
                raise NotebookFailed(f"its Study is named {record.name!r}: give it the notebook's own name")
            parts = parts_of(executed, on_gpu=bool(record.machine.gpu))
            if published:
                self.store(record, (folder / FILE_NAME).read_bytes(), parts)
            markdown.write_answer(folder, record, parts)
            index = "index.html" if published else "../../index.html"
            page = pages.notebook_page(parts, record, notebook.parent, index)
            shutil.rmtree(home / notebook.stem, ignore_errors=True)
            folder.rename(home / notebook.stem)
        (home / f"{notebook.stem}.failed.ipynb").unlink(missing_ok=True)
        write_atomically(home / f"{notebook.stem}.html", page)
        return home / f"{notebook.stem}.html"

    def store(self, record: Record, content: bytes, parts: Sequence[Part] = ()) -> None:
        """`parts` are those of the notebook that made the record, if it ran here."""
        folder = self.figures / record.name / record.machine.name
        write_atomically(folder / FILE_NAME, content)
        # What the run before it left would contradict this one.
        for earlier in (folder / markdown.ANSWER_FILE, *folder.glob("*.png"), *folder.glob("output_*")):
            earlier.unlink(missing_ok=True)
        if parts:
            markdown.write_answer(folder, record, parts)
        self._draw(record, folder)

    @staticmethod
    def _draw(record: Record, folder: Path) -> None:
        for key, drawing in figures_of(record).items():
            write_atomically(folder / f"{key}.png", drawing.png())
        markdown.reword_answer(folder, record)

    def redraw(self, failures: Mapping[str, str] | None = None) -> dict[str, str]:
        """Rebuild figures, answers, index and README table from the records; return the unreadable ones."""
        records, unreadable = {}, {}
        for path in sorted(self.figures.glob(f"*/*/{FILE_NAME}")):
            try:
                record = load_record(path)
            except ValueError as error:
                unreadable[str(path.relative_to(self.root))] = str(error).replace(str(path), "it")
            else:
                records[path.parent] = Passages(self.root / "notebooks", record.name).reworded(record)
                self._draw(records[path.parent], path.parent)
        pages.write_index(self.reports, records, {**(failures or {}), **unreadable})
        markdown.replace_between_marks(self.root / "README.md", markdown.results_table(records))
        return unreadable
