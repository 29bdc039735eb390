"""A notebook as one Python text, in which each code cell follows a marker line."""

import ast
import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from inspect import CO_COROUTINE
from types import CodeType
from typing import Any

MARKER = "# %% speedgap cell "
_MAGIC = re.compile(r"(\s*)(?:([\w, ]+?)\s*=\s*)?(!|%%?[a-zA-Z_]\w*|\?)\s*(.*)|(\s*)[\w.]+\?\??\s*")
# Cell magics whose body is Python that runs once.
_TRANSPARENT = ("%%time", "%%timeit", "%%capture", "%%prun", "%%snakeviz", "%%speedgap")
_TIMERS, _WITH_EFFECT = ("%time", "%timeit", "%prun"), ("%cd", "%env", "%set_env", "%run")
# A cell of one line may leave out the % of these.
_AUTOMAGIC = re.compile(
    r"(pip|conda|mamba|cd|env|run|time|timeit|matplotlib|load_ext|ls|cat|cp|mv|rm|mkdir) +[^\s=(\[,].*|ls|pwd"
)
COMPILER_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


def _line_as_python(line: str) -> str:
    if line.startswith("from __future__ import"):  # Python allows it only at the top of a file
        return "pass"
    if not (match := _MAGIC.fullmatch(line)):
        return line
    indent, target, magic, rest = match[1] or match[5] or "", match[2], match[3], match[4]
    if magic in _TRANSPARENT:  # no statement, so that a patch puts nothing above it
        statement = f"# {magic}"
    elif magic in _TIMERS:
        statement = re.sub(r"^(-[nrp] ?\d+ +|-[a-z] +)*", "", rest)
    elif magic in _WITH_EFFECT:
        statement = f"get_ipython().run_line_magic({magic[1:]!r}, {rest!r})"
    else:
        statement = "[]" if target else "pass"
    return f"{indent}{target} = {statement}" if target else indent + statement


def is_python(text: str) -> bool:
    try:
        compile(text, "cell", "exec", COMPILER_FLAGS, dont_inherit=True)
    except SyntaxError:
        return False
    return True


def cell_as_python(source: str) -> str:
    """Line for line. Shell commands and most magics only set the scene, so they do nothing here."""
    lines = source.replace("\r\n", "\n").split("\n")
    first = next((line.split()[0] for line in lines if line.strip()), "")
    if first in ("%%writefile", "%%file"):
        header, _, body = "\n".join(lines).lstrip().partition("\n")
        arguments = "writefile", header.removeprefix(first).strip(), body.removesuffix("\n") + "\n"
        return f"get_ipython().run_cell_magic{arguments!r}" + "\n" * (len(lines) - 1)
    if _AUTOMAGIC.fullmatch(source.strip()):
        lines = [f"%{line.strip()}" if line.strip() else line for line in lines]
    if first.startswith("%%") and first not in _TRANSPARENT:
        return "\n".join(f"# {line}" for line in lines)
    done: list[str] = []
    continued = False
    for line in lines:
        translated = "" if continued else _line_as_python(line)
        # Inside a string or brackets, a line that starts with % is no magic.
        if translated != line and not continued and _is_unfinished("\n".join(done)):
            translated = line
        continued = translated != line and line.endswith("\\")
        done.append(translated)
    return "\n".join(done)


def unindented(source: str) -> str:
    """IPython lets a whole cell be indented, and so too the code below a magic's line."""
    header = re.match(r"(\s*%%speedgap.*\n)?", source)[0]  # type: ignore[index]
    body = source.removeprefix(header)
    return header + textwrap.dedent(body) if re.match(r"\s*^[ \t]+\S", body, re.MULTILINE) else source


def needs_the_kernel(source: str) -> str | None:
    """What in a cell would act differently in another process, if anything."""
    python = cell_as_python(source)
    for line, translated in zip(source.splitlines(), python.splitlines(), strict=False):
        magic = line != translated and (match := _MAGIC.fullmatch(line)) and match[3]
        if magic and magic not in ("%time", "%%time", "%%speedgap", "%matplotlib", *_WITH_EFFECT):
            return "a shell command" if magic == "!" else f"`{magic}`"
    if "get_ipython" in source:
        return "`get_ipython`"
    if not is_python(python):
        return "its syntax"
    return "`await`" if compile(python, "cell", "exec", COMPILER_FLAGS).co_flags & CO_COROUTINE else None


def execute(code: CodeType, namespace: dict[str, Any]) -> None:
    """As `exec`, but code with `await` at its top level runs in an event loop, as it does in Jupyter."""
    if coroutine := eval(code, namespace):
        import asyncio

        asyncio.run(coroutine)


def _is_unfinished(text: str) -> bool:
    try:
        ast.parse(text + "\n")
    except SyntaxError as error:
        return any(sign in error.msg for sign in ("never closed", "unterminated triple", "unexpected EOF"))
    return False


def join_cells(cells: Sequence[tuple[int, str]]) -> str:
    return "".join(f"{MARKER}{number}\n{source}\n" for number, source in cells)


def split_cells(text: str) -> dict[int, str]:
    parts = re.split(rf"^{MARKER}(\d+)\n", text, flags=re.MULTILINE)
    return {int(number): source[:-1] for number, source in zip(parts[1::2], parts[2::2], strict=True)}


def cell_starts(text: str) -> list[int]:
    return [number for number, line in enumerate(text.split("\n"), 1) if line.startswith(MARKER)]


def cell_at(text: str, line: int) -> int:
    """The number of the cell that holds this line."""
    markers = [x for x in text.split("\n")[:line] if x.startswith(MARKER)]
    return int(markers[-1].removeprefix(MARKER)) if markers else 0


def code_cells(document: str) -> list[tuple[int, str]]:
    """Numbered from 1 among all cells, as they stand on the page."""
    cells = enumerate(json.loads(document)["cells"], 1)
    return [(n, unindented("".join(cell["source"]))) for n, cell in cells if cell["cell_type"] == "code"]


def _members(document: str, start: int) -> Iterator[tuple[Any, int, int]]:
    """The key or index, start and end of each value in the JSON object or array that opens at `start`."""
    decoder, gap, index = json.JSONDecoder(), re.compile(r"[\s,:]*"), 0
    position = gap.match(document, start + 1).end()  # type: ignore[union-attr]
    while document[position] not in "]}":
        key = index = index + 1
        if document[start] == "{":
            key, position = decoder.raw_decode(document, position)
            position = gap.match(document, position).end()  # type: ignore[union-attr]
        end = decoder.raw_decode(document, position)[1]
        yield key, position, end
        position = gap.match(document, end).end()  # type: ignore[union-attr]


def with_sources(document: str, sources: dict[int, str]) -> str:
    """The notebook's JSON with these cells' sources replaced, and every other byte kept."""
    cells = next(start for key, start, _ in _members(document, document.index("{")) if key == "cells")
    for number, cell, _ in reversed(list(_members(document, cells))):
        if number in sources:
            start, end = next((a, b) for key, a, b in _members(document, cell) if key == "source")
            old, source = document[start:end], sources[number]
            new = json.dumps(source, ensure_ascii=document.isascii())
            if layout := re.fullmatch(r"\[(\s*).*?(\s*)\]", old, re.DOTALL):
                lines = [
                    json.dumps(x, ensure_ascii=document.isascii()) for x in re.findall(".*\n|.+", source)
                ]
                new = f"[{layout[1]}{f',{layout[1] or chr(32)}'.join(lines)}{layout[2]}]"
            document = document[:start] + new + document[end:]
    return document
