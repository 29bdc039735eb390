"""Carries records from a machine without Jupyter to any other, as one zip file."""

import io
import tempfile
import time
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from speedgap.files import write_atomically
from speedgap.report.execution import NotebookFailed, execute_as_script, uses_magics
from speedgap.report.records import FILE_NAME, parse_record
from speedgap.report.reproduce import Project

_MOST_BYTES = 2**27


def pack_records(
    project: Project, prefix: str, parameters: Mapping[str, Any], archive: Path
) -> dict[str, str]:
    """Run the notebooks' code cells, and return what failed. The archive grows as each one finishes."""
    if archive.exists():
        raise ValueError(f"{archive} exists already: move it, or name another with --archive")
    failures, content = {}, io.BytesIO()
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
                packed.write(Path(folder, FILE_NAME), f"{notebook.stem}.json")
        write_atomically(archive, content.getvalue())
        project.tell(f"{notebook.stem}: {time.monotonic() - started:.0f} s, packed into {archive}")
    return failures


def unpack_records(project: Project, archive: Path) -> dict[str, str]:
    """Store every record, or none. Each goes where its own contents say, whatever its name in the archive."""
    try:
        with zipfile.ZipFile(archive) as packed:
            members = [x for x in packed.infolist() if Path(x.filename).match("[!.]*.json")]
            if sum(member.file_size for member in members) > _MOST_BYTES:
                raise ValueError(
                    f"{archive} holds over {_MOST_BYTES >> 20} MiB, which no set of records does"
                )
            contents = {member.filename: packed.read(member) for member in members}
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{archive} cannot be read as an archive: {error}") from None
    if not contents:
        raise ValueError(f"{archive} holds no record: make it with `speedgap pack`")
    records = {name: parse_record(content, f"{name} in {archive}") for name, content in contents.items()}
    for name, record in records.items():
        project.store(record, contents[name])
        project.tell(f"{record.name}: stored the run on {record.machine.label}")
    return project.redraw()
