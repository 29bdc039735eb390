"""The user's script or notebook: its text as Python, its places, and patches to its files."""

import ast
import difflib
import io
import os
import re
import tokenize
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from speedgap.diagnosis import notebook
from speedgap.diagnosis.records import CannotDiagnose, Failure, Plan, Site
from speedgap.diagnosis.source import Edit, Source, apply_edits, find
from speedgap.optional import what_is_missing

_LARGEST_BYTES = 2**28
_NO_GPU = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|invalid device ordinal|is_available\(\) is False"
    r"|not linked with support for|Could not satisfy device specification|from the '(CUDA|MPS)' backend"
)
# In a notebook's diff, these are a heading, a line of a cell's code, or a bracket around those.
_ONLY_CODE = re.compile(r'(--- |\+\+\+ |@@ ).*|[-+ ]\s*("([^"\\]|\\.)*",?|"source": \[|\],?)\s*')


@dataclass(frozen=True)
class Place:
    file: str  # relative to the working folder, or empty for the notebook that is running
    line: int
    cell: int | None = None  # in a notebook, where `line` counts from the top of the cell
    code: str = ""

    def __str__(self) -> str:
        if self.cell is None:
            return f"{self.file}:{self.line}"
        return f"{_cell_name(self.file, self.cell)}, line {self.line}"


def _cell_name(file: str, number: int) -> str:
    return f"{file}, cell {number}" if file else f"cell In[{number}]"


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


def _unified(name: str, old: bytes, new: bytes, context: int) -> str:
    before, after = ([x.decode(errors="surrogateescape") for x in io.BytesIO(side)] for side in (old, new))
    end = "\t" if " " in name else ""  # tells git and patch where the name stops
    lines = difflib.unified_diff(before, after, f"a/{name}{end}", f"b/{name}{end}", n=context)
    return "".join(x if x.endswith("\n") else f"{x}\n\\ No newline at end of file\n" for x in lines)


def _imported_paths(source: Source, home: Path) -> Iterator[Path]:
    modules = [(0, alias.name) for node in find(source.tree, ast.Import) for alias in node.names]
    for node in find(source.tree, ast.ImportFrom):
        modules += [
            (node.level, f"{node.module or ''}.{x}") for x in ("", *(alias.name for alias in node.names))
        ]
    for level, name in modules:
        roots = Path(source.file).parents[level - 1 : level] if level else (home, Path.cwd())
        for path in (root.joinpath(*name.split(".")) for root in roots):
            yield from (Path(f"{path}.py"), path / "__init__.py")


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

    def with_imports(self, sources: Sequence[Source]) -> list[Source]:
        """These, and the files beside the script that they import, whether or not those were seen to run."""
        found = list(sources)
        for source in found:
            for path in _imported_paths(source, Path(self.script).parent):
                with suppress(SyntaxError, ValueError):
                    if path.is_file() and self.source(str(path)) not in found:
                        found.append(self.source(str(path)))
        return found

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
            compile(text, file, "exec", notebook.COMPILER_FLAGS * self.is_notebook(file), dont_inherit=True)
        return texts

    def plan(self, task: Any, edits: Sequence[Edit] = (), **options: Any) -> Plan:
        sources = {self.script: self.source(self.script).text} | self.edited(edits)
        history = notebook.cell_starts(sources[self.script])[-1] if self.live else 0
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
            **options,
        )

    def patch(self, edits: Sequence[Edit]) -> str:
        """For `git apply`, which needs a line of context. That of a running notebook is only to be read."""
        return "".join(self._file_diff(file, text) for file, text in self.edited(edits).items())

    def changed_lines(self, edits: Sequence[Edit]) -> str:
        """For showing: no other line, and of a notebook only the code."""
        return "".join(self._code_diff(file, text) for file, text in self.edited(edits).items())

    def public_patch(self, edits: Sequence[Edit]) -> str:
        """The patch, unless it holds more of a notebook than code, as when that is saved on one line."""
        diffs = {file: self._file_diff(file, text) for file, text in self.edited(edits).items()}
        lines = (line for file in diffs if self.is_notebook(file) for line in diffs[file].split("\n")[:-1])
        return "".join(diffs.values()) if all(map(_ONLY_CODE.fullmatch, lines)) else self.changed_lines(edits)

    def _changed_cells(self, file: str, text: str) -> dict[int, str]:
        old, new, cells = (
            notebook.split_cells(self.source(file).text),
            notebook.split_cells(text),
            dict(self.cells),
        )
        changed = (n for n in old if old[n] != new[n])
        return {n: _carry_over(f"{cells[n]}\n", f"{old[n]}\n", f"{new[n]}\n")[:-1] for n in changed}

    def _code_diff(self, file: str, text: str) -> str:
        if not self.is_notebook(file):
            return _unified(self._name(file), self.source(file).text.encode(), text.encode(), 0)
        cells, name = dict(self.cells), self._name(file)
        return "".join(
            _unified(_cell_name(name, n), f"{cells[n]}\n".encode(), f"{new}\n".encode(), 0)
            for n, new in self._changed_cells(file, text).items()
        )

    def _file_diff(self, file: str, text: str) -> str:
        if self.live and file == self.script:
            return self._code_diff(file, text)
        original, encoding = _decode(file)
        if self.is_notebook(file):
            patched = notebook.with_sources(original, self._changed_cells(file, text))
        else:
            patched = _carry_over(original, self.source(file).text, text)
        return _unified(self._name(file), original.encode(encoding), patched.encode(encoding), 1)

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
