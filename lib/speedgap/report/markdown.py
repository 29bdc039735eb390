"""What someone browsing the repository reads: each run's whole answer, and the README's table."""

import html
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from speedgap.display import as_markdown, markdown_rows
from speedgap.files import write_atomically
from speedgap.report import tables
from speedgap.report.document import Part
from speedgap.report.figures import figures_of
from speedgap.report.records import Record, by_machine
from speedgap.report.summary import COLUMNS, WHAT_ACCELERATE_IS, passage, summary

# Under this name, a code host shows the answer when its folder is opened.
ANSWER_FILE = "README.md"


def _with_host_anchors(text: str) -> str:
    """Jupyter keeps a heading's capitals and punctuation in its anchor, and code hosts do not."""
    return re.sub(r"(?<=\]\(#)[^)]+", lambda anchor: re.sub(r"[^\w-]", "", anchor[0].lower()), text)


def _marked(record: Record, name: str) -> str:
    return f"\n\n{_with_host_anchors(passage(record, name))}\n\n"


def _picture(alt: str, file: str) -> str:
    return f"![{as_markdown(alt)}]({quote(file)})"


def write_answer(folder: Path, record: Record, parts: Sequence[Part]) -> None:
    """The whole report. Passages are marked, so that `reword_answer` can find them."""
    blocks = []
    for number, part in enumerate(part for part in parts if not part.page_only):
        if part.picture:
            file = f"{part.figure or f'output_{number}'}.{part.suffix}"
            if not part.figure:
                write_atomically(folder / file, part.picture)
            blocks.append(_picture(part.alt, file))
        elif part.passage:
            mark = f"passage {part.passage}"
            blocks.append(f"<!-- {mark} -->{_marked(record, part.passage)}<!-- /{mark} -->")
        elif part.folded:
            blocks.append(
                f"<details><summary>{html.escape(part.folded)}</summary>\n\n{part.markdown}\n\n</details>"
            )
        else:
            blocks.append(_with_host_anchors(part.markdown))
    write_atomically(folder / ANSWER_FILE, "\n\n".join(blocks).encode() + b"\n")


def _parts_from(record: Record) -> Iterator[Part]:
    yield Part(f"# {as_markdown(record.title)}")
    cells = zip(COLUMNS.values(), summary(record), strict=True) if record.answer else ()
    yield from (Part(f"**{heading}.** {text}") for heading, text in cells if text)
    yield from (Part(as_markdown(text)) for text in record.findings)
    yield Part(WHAT_ACCELERATE_IS)
    for key, drawing in figures_of(record).items():
        yield Part(_picture(drawing.alt, f"{key}.png"))
        if key in record.ladders:
            yield Part(
                tables.timings_table(record.ladders[key], "The time of each version")._repr_markdown_()
            )
    yield Part(record.environment()._repr_markdown_())


def reword_answer(folder: Path, record: Record) -> None:
    """Bring an answer up to date. A run that came without its notebook gets one made from its record."""
    file = folder / ANSWER_FILE
    if not (file.exists() and "<!-- passage " in (text := file.read_text(encoding="utf-8"))):
        return write_answer(folder, record, list(_parts_from(record)))
    pictures = {quote(f"{key}.png"): _picture(x.alt, f"{key}.png") for key, x in figures_of(record).items()}
    text = re.sub(r"(?m)^!\[.*\]\((.*)\)$", lambda link: pictures.get(link[1], link[0]), text)
    for name in record.passages:
        text = _between_marks(text, f"passage {name}", _marked(record, name))
    write_atomically(file, text.encode())


def results_table(stored: Mapping[Path, Record]) -> str:
    """A table for each machine. `stored` maps each folder under figures/ to its record."""
    folders = {id(record): "/".join(folder.parts[-3:]) for folder, record in stored.items()}
    groups = by_machine(record for record in stored.values() if record.answer and not record.example)
    sections = [""]
    for label, records in sorted(groups.items(), key=lambda item: bool(item[1][0].machine.gpu)):
        rows = [
            [f"[{as_markdown(record.title)}]({quote(folders[id(record)])}/{ANSWER_FILE})", *summary(record)]
            for record in records
        ]
        sections += [
            markdown_rows(["Question", *COLUMNS.values()], rows),
            f"Measured on {as_markdown(label)}.\n",
        ]
    return "\n".join(sections)


def _between_marks(text: str, mark: str, content: str) -> str:
    marked = re.compile(f"(?<=<!-- {re.escape(mark)} -->).*?(?=<!-- /{re.escape(mark)} -->)", re.DOTALL)
    return marked.sub(lambda _: content.replace("\n", "\r\n" if "\r\n" in text else "\n"), text)


def replace_between_marks(document: Path, table: str, mark: str = "results") -> None:
    """Rewrite the part of a Markdown file between its two comments of that name."""
    if document.exists():
        write_atomically(document, _between_marks(document.read_bytes().decode(), mark, table).encode())
