"""Self-contained HTML pages: a notebook's report, and the index of them all."""

import base64
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from markdown_it import MarkdownIt

from speedgap.display import templates
from speedgap.files import write_atomically
from speedgap.report.document import Part
from speedgap.report.figures import figures_of
from speedgap.report.records import FILE_NAME, Record, by_machine
from speedgap.report.summary import COLUMNS, WHAT_ACCELERATE_IS, summary

_BEFORE_A_UNIT = re.compile(r"(?<=\d) (?=[mµn]?s\b)")


def _data_url(content: bytes, kind: str = "image/png") -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def notebook_page(parts: Sequence[Part], record: Record, notebooks: Path, index: str) -> bytes:
    from bs4 import BeautifulSoup
    from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
    from pygments.formatters import HtmlFormatter

    def html(part: Part) -> str:
        """As Jupyter renders it, so that a link to a heading works in both places."""
        options = {"embed_images": True, "exclude_anchor_links": True, "path": str(notebooks)}
        renderer = IPythonRenderer(escape=False, attachments=part.attachments, **options)
        return part.html or MarkdownWithMath(renderer=renderer).render(part.markdown)

    template = templates().get_template("notebook.html.j2")
    helpers = {
        "html": html,
        "data_url": _data_url,
        "code_style": HtmlFormatter().get_style_defs(".highlight"),
    }
    page = BeautifulSoup(template.render(parts=parts, record=record, index=index, **helpers), "html.parser")
    contents = page.select("nav ol")[0]
    for heading in page.select("main h2, main h3"):
        anchor = heading["id"] = heading.get("id") or heading.get_text().replace(" ", "-")
        if heading.name == "h2":
            contents.append(page.new_tag("li"))
            contents.select("li")[-1].append(page.new_tag("a", href=f"#{anchor}", string=heading.get_text()))
        heading.append(
            page.new_tag("a", attrs={"href": f"#{anchor}", "class": "anchor", "aria-label": "Link here"})
        )
    # The reader meets the question and its answer first, and then the list of what else there is.
    if sections := page.select("main h2")[:2]:
        sections[-1].insert_before(page.select("nav")[0])
    for text in page.find_all(string=_BEFORE_A_UNIT):
        if not text.find_parent(["pre", "code", "style", "script"]):
            text.replace_with(_BEFORE_A_UNIT.sub("\N{NO-BREAK SPACE}", text))
    return str(page).encode()


def write_index(reports: Path, stored: Mapping[Path, Record], failures: Mapping[str, str]) -> None:
    """`stored` maps each folder under figures/ to its record."""
    folders = {id(record): folder for folder, record in stored.items()}

    def pictures(record: Record) -> list[tuple[str, str]]:
        drawings = figures_of(record)
        files = {key: folders[id(record)] / f"{key}.png" for key in (*record.ladders, *record.sweeps)}
        return [(drawings[key].alt, _data_url(file.read_bytes())) for key, file in files.items()]

    def report_of(record: Record) -> str | None:
        """A stored record has a page only where it was measured."""
        own = reports / record.name / FILE_NAME
        same_run = own.exists() and own.read_bytes() == (folders[id(record)] / FILE_NAME).read_bytes()
        return f"{record.name}.html" if same_run else None

    page = (
        templates()
        .get_template("index.html.j2")
        .render(
            groups=sorted(
                by_machine(stored.values()).items(), key=lambda item: not any(map(report_of, item[1]))
            ),
            failures=failures,
            pictures=pictures,
            report_of=report_of,
            summary=lambda record: zip(COLUMNS.values(), summary(record), strict=True),
            inline=MarkdownIt("zero").enable(["emphasis", "backticks", "escape"]).renderInline,
            what_accelerate_is=WHAT_ACCELERATE_IS,
        )
    )
    write_atomically(reports / "index.html", page.encode())
