"""The user's script or notebook: its text as Python, its places, and patches to its files."""

import ast
import difflib
import io
import os
import re
import tokenize
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from speedgap.diagnosis import notebook
from speedgap.diagnosis.records import CannotDiagnose, Failure, Plan, Site
from speedgap.diagnosis.source import Edit, Source, apply_edits
from speedgap.optional import what_is_missing

_LARGEST_BYTES = 2**28
_NO_GPU = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|invalid device ordinal|is_available\(\) is False"
    r"|not linked with support for|Could not satisfy device specification|from the '(CUDA|MPS)' backend"
)


@dataclass(frozen=True)
class Place:
    file: str  # relative to the working folder, or empty for the notebook that is running
    line: int
    cell: int | None = None  # in a notebook, where `line` counts from the top of the cell
    code: str = ""

    def __str__(self) -> str:
        if self.cell is None:
            return f"{self.file}:{self.line}"
        return f"{self.file}, cell {self.cell}, line {self.line}".removeprefix(", ")


def _decode(path: str) -> tuple[str, str]:
    """The text with its own line ends, and its encoding."""
    content = Path(path).read_bytes()
    encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0]
    return content.decode(encoding), encoding


def _lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def _carry_over(original: str, before: str, after: str) -> str:
    """Make the change from `before` to `after` in `original`, which spells the same lines its own way."""
    kept, new = _lines(original), _lines(after)
    newline = "\r\n" if "\r\n" in original else "\n"
    lines: list[str] = []
    for change, a, b, c, d in difflib.SequenceMatcher(None, _lines(before), new, False).get_opcodes():
        lines += kept[a:b] if change == "equal" else [line.replace("\n", newline) for line in new[c:d]]
    return "".join(lines)


def _unified(name: str, old: bytes, new: bytes) -> str:
    before, after = ([x.decode(errors="surrogateescape") for x in io.BytesIO(side)] for side in (old, new))
    end = "\t" if " " in name else ""  # tells git and patch where the name stops
    lines = difflib.unified_diff(before, after, f"a/{name}{end}", f"b/{name}{end}")
    return "".join(x if x.endswith("\n") else f"{x}\n\\ No newline at end of file\n" for x in lines)


@dataclass
class Program:
    script: str
    arguments: tuple[str, ...] = ()
    timeout: float = 20.0
    cells: list[tuple[int, str]] = field(default_factory=list)
    live: bool = False  # a running notebook, whose last cell is the one in question
    state: bytes = b""
    module: str = ""  # the script's name, if it runs as with `python -m`
    _sources: dict[str, Source] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path, arguments: Sequence[str] = (), timeout: float = 20.0) -> "Program":
        if not path.is_file():
            raise CannotDiagnose(f"{path} is {'a folder, not a script' if path.is_dir() else 'not there'}")
        if path.stat().st_size > _LARGEST_BYTES:
            raise CannotDiagnose(f"{path} is over {_LARGEST_BYTES >> 20} MiB, too large for a script")
        program = cls(os.path.realpath(path), tuple(arguments), timeout)
        try:
            if program.is_notebook(program.script):
                program.cells = notebook.code_cells(_decode(program.script)[0])
            program.source(program.script)
        except SyntaxError as error:
            where = program.place(Site(program.script, error.lineno)) if error.lineno else path
            raise CannotDiagnose(f"{where}: SyntaxError: {error.msg}") from None
        except (ValueError, KeyError, TypeError) as error:
            kind = "a notebook" if program.is_notebook(program.script) else "Python source"
            raise CannotDiagnose(f"{path} is not {kind}: {error}") from None
        return program

    @property
    def name(self) -> str:
        return self._name(self.script) or "this cell"

    def _name(self, file: str) -> str:
        return "" if self.live and file == self.script else os.path.relpath(file)

    def is_notebook(self, file: str) -> bool:
        return file.lower().endswith(".ipynb")

    def _text(self, file: str) -> str:
        if file in self._sources:
            return self._sources[file].text
        if self.is_notebook(file):
            return notebook.join_cells([(n, notebook.cell_as_python(text)) for n, text in self.cells])
        return io.StringIO(_decode(file)[0], newline=None).read()

    def source(self, file: str) -> Source:
        if file not in self._sources:
            self._sources[file] = Source(file, self._text(file) if self._exists(file) else "")
        return self._sources[file]

    def _exists(self, file: str) -> bool:
        return file == self.script or (file.endswith(".py") and os.path.isfile(file))

    def place(self, site: Site) -> Place:
        lines = self._text(site.file).split("\n") if self._exists(site.file) else []
        code = "".join(lines[site.line - 1 : site.line]).strip()
        starts = notebook.cell_starts("\n".join(lines[: site.line])) if self.is_notebook(site.file) else []
        if not starts:
            return Place(self._name(site.file), site.line, None, code)
        return Place(self._name(site.file), site.line - starts[-1], self.cells[len(starts) - 1][0], code)

    def edited(self, edits: Sequence[Edit]) -> dict[str, str]:
        """The new text of each file that the edits touch. Raises SyntaxError if they do not fit together."""
        files = dict.fromkeys(edit.file for edit in edits)
        texts = {f: apply_edits(self.source(f).text, (e for e in edits if e.file == f)) for f in files}
        for file, text in texts.items():
            compile(text, file, "exec", dont_inherit=True)
        return texts

    def plan(self, task: Any, edits: Sequence[Edit] = (), **options: Any) -> Plan:
        sources = {self.script: self.source(self.script).text} | self.edited(edits)
        history = notebook.cell_starts(sources[self.script])[-1] if self.live else 0
        statements = self.source(self.script).tree.body if self.state else []
        done = frozenset(
            ast.dump(node) for node in statements if not isinstance(node, ast.Import | ast.ImportFrom)
        )
        return Plan(
            self.script,
            self.arguments,
            task,
            sources,
            self.timeout,
            module=self.module,
            lazy_annotations=any("__future__ import annotations" in text for _, text in self.cells),
            history=history,
            state=self.state,
            done=done,
            **options,
        )

    def patch(self, edits: Sequence[Edit]) -> str:
        return "".join(
            chain.from_iterable(self._diffs(file, text) for file, text in self.edited(edits).items())
        )

    def _diffs(self, file: str, text: str) -> list[str]:
        before = self.source(file).text
        if self.is_notebook(file):
            old, new, cells = notebook.split_cells(before), notebook.split_cells(text), dict(self.cells)
            changed = {
                n: _carry_over(f"{cells[n]}\n", f"{old[n]}\n", f"{new[n]}\n")[:-1]
                for n in old
                if old[n] != new[n]
            }
            if self.live:
                return [
                    _unified(f"cell {n}", f"{cells[n]}\n".encode(), f"{x}\n".encode())
                    for n, x in changed.items()
                ]
        original, encoding = _decode(file)
        if self.is_notebook(file):
            patched = notebook.with_sources(original, changed)
        else:
            patched = _carry_over(original, before, text)
        return [_unified(self._name(file), original.encode(encoding), patched.encode(encoding))]

    def explain(self, failure: Failure) -> CannotDiagnose:
        """A failed run in a line or two."""
        message = " ".join(failure.message.split())[:400]
        if failure.kind == "hang":
            cause = f"seems to hang: {message}. If it only needs longer, raise --timeout"
        elif failure.kind == "refused":
            cause = message
        elif failure.kind == "input":
            cause = "waits for input, and diagnosis has none to give. Pass the value as an argument"
        elif _NO_GPU.search(message):
            cause = f"needs a GPU, and there is none to use here ({message[:120]})"
        elif missing := what_is_missing(message):
            cause = missing
        elif message.startswith(("FileNotFoundError", "NotFoundError")):
            cause = f"lacks a file that it needs ({message})"
        else:
            cause = f"{'exited with' if failure.kind == 'exit' else 'crashed:'} {message}"
        place = failure.site and self.place(failure.site)
        return CannotDiagnose(f"{self.name} {cause}" + (f"\n  at {place}: {place.code}" if place else ""))
