"""Writes a new notebook with the kit's outline."""

import json
import re
from pathlib import Path

from speedgap.display import templates

_NAME = re.compile(r"\w[\w .-]{0,99}")
_KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}


def project_root(folder: Path) -> Path:
    """The folder that holds notebooks/, also for someone who stands in notebooks/ itself."""
    is_inside = folder.resolve().name == "notebooks" and (
        any(folder.glob("*.ipynb")) or not (folder / "notebooks").is_dir()
    )
    return folder.resolve().parent if is_inside else folder


def new_notebook(root: Path, name: str) -> Path:
    name = name.removesuffix(".ipynb")
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"a notebook's name has up to 100 letters, digits, spaces, dots and dashes; got {name!r}"
        )
    text = templates().get_template("new_notebook.py.j2").render(name=name, title=name.replace("_", " "))
    parts = re.split(r"^# %% *(\w*)\n", text, flags=re.MULTILINE)
    cells = [
        {"id": f"cell-{number:02}", "source": source.strip().splitlines(keepends=True)} | _kind(tag)
        for number, (tag, source) in enumerate(zip(parts[1::2], parts[2::2], strict=True))
    ]
    notebook = {"cells": cells, "metadata": {"kernelspec": _KERNEL}, "nbformat": 4, "nbformat_minor": 5}
    path = project_root(root) / "notebooks" / f"{name}.ipynb"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False) + "\n")
    except FileExistsError:
        raise ValueError(f"{path} exists already, and is left as it is") from None
    return path


def _kind(tag: str) -> dict[str, object]:
    if tag == "markdown":
        return {"cell_type": "markdown", "metadata": {}}
    metadata = {"tags": [tag]} if tag else {}
    return {"cell_type": "code", "metadata": metadata, "execution_count": None, "outputs": []}
