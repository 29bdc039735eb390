"""Carries records from a machine without Jupyter to any other, as one zip file."""

import ast
import io
import shutil
import tempfile
import time
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from speedgap.files import write_atomically
from speedgap.report.execution import NotebookFailed, cells_of, execute_as_script, uses_magics
from speedgap.report.records import FILE_NAME, Record, load_record, parse_record
from speedgap.report.reproduce import HARDWARE_PARAMETERS, Project

_MOST_BYTES = 2**27
_ENCRYPTED = 1  # a bit of a zip member's flags
# Not every parameter is in the record, so `pack` also marks a run that was given any.
_CUSTOM_SUFFIX = ".custom.json"


def pack_records(
    project: Project, prefix: str, parameters: Mapping[str, Any], archive: Path
) -> dict[str, str]:
    """Run the notebooks' code cells, and return what failed. The archive grows as each one finishes."""
    if archive.exists():
        raise ValueError(f"{archive} exists already: move it, or name another with --archive")
    failures, content = {}, io.BytesIO()
    suffix = ".json" if parameters.keys() <= HARDWARE_PARAMETERS else _CUSTOM_SUFFIX
    for notebook in project.notebooks(prefix, parameters):
        if uses_magics(notebook):
            project.tell(f"{notebook.stem} is skipped: its magics need Jupyter")
            continue
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            try:
                execute_as_script(notebook, parameters, Path(folder), project.root)
            except NotebookFailed as failure:
                failures[notebook.stem] = str(failure)
                project.tell(f"{notebook.stem} failed: {failure}")
                continue
            with zipfile.ZipFile(content, "a", zipfile.ZIP_DEFLATED) as packed:
                packed.write(Path(folder, FILE_NAME), notebook.stem + suffix)
        write_atomically(archive, content.getvalue())
        project.tell(f"{notebook.stem}: {time.monotonic() - started:.0f} s, packed into {archive}")
    return failures


def unpack_records(project: Project, archive: Path) -> dict[str, str]:
    """Store every record, or none. Each goes where its own contents say, whatever its name in the archive.

    As in `reproduce`, a run with other parameters is kept under reports/custom/, and is not published.
    """
    apart = Project(project.reports / "custom" / archive.stem.strip("."), project.tell)
    plan: dict[tuple[Project, str, str], tuple[Record, bytes]] = {}
    for name, content in _contents(archive).items():
        source = f"{name} in {archive}"
        record = parse_record(content, source)
        _rehearse(project, record, content, source)
        home = apart if name.endswith(_CUSTOM_SUFFIX) or _has_other_parameters(project, record) else project
        if plan.setdefault((home, record.name, record.machine.name), (record, content))[0] != record:
            raise ValueError(f"{archive} holds two runs of {record.name} on {record.machine.label}: keep one")
    for (home, *_), (record, content) in plan.items():
        home.store(record, content)
        outcome = f"with other parameters is not published: see {apart.reports / 'index.html'}"
        project.tell(
            f"{record.name}: the run on {record.machine.label} {outcome if home is apart else 'is stored'}"
        )
    if apart.figures.exists():
        apart.redraw()
    return project.redraw()


def _contents(archive: Path) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(archive) as packed:
            members = [
                x for x in packed.infolist() if Path(x.filename).match("[!.]*.json") and not x.is_dir()
            ]
            if any(member.flag_bits & _ENCRYPTED for member in members):
                raise ValueError("it has a password; zip its files again without one")
            if sum(member.file_size for member in members) > _MOST_BYTES:
                raise ValueError(f"it holds over {_MOST_BYTES >> 20} MiB, which no set of records does")
            contents = {member.filename: packed.read(member) for member in members}
    except NotImplementedError as error:
        raise ValueError(f"{archive} must be zipped again with the usual compression: {error}") from None
    except Exception as error:  # each decompressor has errors of its own
        raise ValueError(f"{archive} cannot be read as an archive: {error}") from None
    if not contents:
        raise ValueError(f"{archive} holds no record: make it with `speedgap pack`")
    if len(contents) < len(members):
        raise ValueError(f"{archive} holds two files of one name: keep one")
    return contents


def _rehearse(project: Project, record: Record, content: bytes, source: str) -> None:
    """Publish it in a scratch project, since a record can be well formed and still lack what a page needs."""
    if not record.answer:
        raise ValueError(f"{source} is from a run that did not finish")
    with tempfile.TemporaryDirectory() as folder:
        if (prose := project.root / "notebooks" / "prose").is_dir():
            shutil.copytree(prose, Path(folder, "notebooks", "prose"))
        try:
            (scratch := Project(Path(folder))).store(record, content)
            unreadable = scratch.redraw()
        except Exception as error:
            raise ValueError(f"{source} cannot be drawn, so nothing was stored: {error!r}") from None
    if unreadable:
        raise ValueError(f"{source} cannot be drawn, so nothing was stored: {' '.join(unreadable.values())}")


def _has_other_parameters(project: Project, record: Record) -> bool:
    """Whether they are neither those of the run that it would replace, nor the notebook's defaults."""
    published: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        published = load_record(project.figures / record.name / record.machine.name / FILE_NAME).parameters
    defaults = _defaults(project.root / "notebooks" / f"{record.name}.ipynb")

    def departs_from(usual: Mapping[str, Any]) -> bool:
        shared = (usual.keys() & record.parameters.keys()) - HARDWARE_PARAMETERS
        return any(to_jsonable_python(usual[name]) != record.parameters[name] for name in shared)

    return departs_from(published | defaults) and (not published or departs_from(published))


def _defaults(notebook: Path) -> dict[str, Any]:
    """The plain values in its parameters cell."""
    defaults = {}
    with suppress(OSError, SyntaxError, NotebookFailed):
        cells = [cell for cell in cells_of(notebook) if "parameters" in cell["metadata"].get("tags", ())]
        for statement in ast.parse("\n".join("".join(cell["source"]) for cell in cells)).body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                    ast.Name(name), _, ast.expr() as value
                ):
                    with suppress(ValueError):
                        defaults[name] = ast.literal_eval(value)
    return defaults
