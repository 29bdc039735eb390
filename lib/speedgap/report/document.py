"""An executed notebook, reduced to the parts that its report shows."""

import base64
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from speedgap.report.prose import fenced

_TERMINAL_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_PROGRESS = re.compile(r"^speedgap: compiling .*\n", re.MULTILINE)
_PICTURES = {"image/png": "png", "image/jpeg": "jpg", "image/svg+xml": "svg"}


@dataclass(frozen=True)
class Part:
    markdown: str = ""
    html: str = ""  # for the page, where it is richer than the Markdown
    picture: bytes = b""
    picture_type: str = "image/png"
    attachments: dict[str, Any] = field(default_factory=dict)  # pictures pasted into a text cell
    folded: str = ""  # the line that a reader clicks to see it
    # The rest are the marks that `showing` can put on an output.
    alt: str = "A figure drawn by the code above"
    figure: str = ""  # its name in the record
    passage: str = ""  # its name in the record
    page_only: bool = False  # it makes no sense in the Markdown answer

    @property
    def suffix(self) -> str:
        return _PICTURES[self.picture_type]


def _printed(text: str) -> Iterator[Part]:
    if text := _TERMINAL_COLOUR.sub("", _PROGRESS.sub("", text)).rstrip():
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        yield Part(f"{fence}text\n{text}\n{fence}")


def _of_output(output: dict[str, Any]) -> Iterator[Part]:
    """Standard error holds libraries' logs. It stays in the executed notebook, and off the report."""
    if output.get("name") == "stdout":
        yield from _printed("".join(output["text"]))
    data = {kind: "".join(content) for kind, content in output.get("data", {}).items() if "json" not in kind}
    marks = output.get("metadata", {}).get("speedgap", {})
    if kind := next((kind for kind in _PICTURES if kind in data), None):
        content = data[kind].encode() if kind.endswith("xml") else base64.b64decode(data[kind])
        yield Part(picture=content, picture_type=kind, **marks)
    elif "text/markdown" in data or "text/html" in data:
        html = data.get("text/html", "")
        yield Part(data.get("text/markdown", html), html, **marks)
    else:
        yield from _printed(data.get("text/plain", ""))


def _merged_streams(outputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The kernel sends what is printed in pieces."""
    merged: list[dict[str, Any]] = []
    for output in (output for output in outputs if output.get("name") != "stderr"):
        if merged and output.get("name") == merged[-1].get("name") == "stdout":
            merged[-1]["text"] = [*merged[-1]["text"], *output["text"]]
        else:
            merged.append(output)
    return merged


def parts_of(executed: Path, *, on_gpu: bool) -> list[Part]:
    """The tag `prose` hides a cell's code, `gpu` does on a CPU, and `folded` puts it under its comment."""
    parts, appendix = [], []
    hidden = {"prose", "injected-parameters", *(() if on_gpu else ["gpu"])}
    for cell in json.loads(executed.read_bytes())["cells"]:
        source, tags = "".join(cell["source"]), set(cell["metadata"].get("tags", ()))
        if cell["cell_type"] == "markdown" and not tags & hidden:
            parts.append(Part(source, attachments=cell.get("attachments", {})))
        elif "parameters" in tags:
            appendix.append(Part(fenced(source), folded="The notebook's parameters, with their defaults"))
        elif cell["cell_type"] == "code" and source.strip() and not tags & hidden:
            heading, _, rest = (
                source.partition("\n") if source.startswith("# ") else ("# The code", "", source)
            )
            parts.append(Part(fenced(rest), folded=heading[2:]) if "folded" in tags else Part(fenced(source)))
        for output in _merged_streams(cell.get("outputs", [])):
            parts += _of_output(output)
    return parts + appendix
