"""Self-contained HTML pages, and the README's table."""

import base64
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from urllib.parse import quote

from speedgap.display import duration, significant, templates
from speedgap.files import write_atomically
from speedgap.report.records import FILE_NAME, Answer, Record

_PROGRESS = re.compile(r"(speedgap: compiling .*\n)+")


def notebook_page(executed: Path, title: str, index: str) -> bytes:
    import nbformat
    from nbconvert import HTMLExporter
    from nbconvert.preprocessors import TagRemovePreprocessor

    exporter = HTMLExporter(
        template_file="notebook.html.j2",
        extra_template_paths=[str(resources.files("speedgap") / "templates")],
        embed_images=True,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        exclude_anchor_links=True,
    )
    exporter.register_preprocessor(TagRemovePreprocessor(remove_input_tags={"prose"}), enabled=True)
    notebook = nbformat.read(executed, as_version=4)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = [output for output in cell.outputs if not _PROGRESS.fullmatch(output.get("text", ""))]
    notebook.metadata["title"] = title
    return exporter.from_notebook_node(notebook, {"index": index})[0].encode()


def by_machine(records: Sequence[Record]) -> dict[str, list[Record]]:
    """Machines with the newest run first."""
    groups: dict[str, list[Record]] = {}
    for record in sorted(records, key=lambda record: record.date, reverse=True):
        groups.setdefault(record.machine.label, []).append(record)
    return {label: sorted(group, key=lambda record: record.name) for label, group in groups.items()}


def write_index(reports: Path, stored: Mapping[Path, Record], failures: Mapping[str, str]) -> None:
    """`stored` maps each folder under figures/ to its record."""
    records = list(stored.values())
    folders = {id(record): folder for folder, record in stored.items()}

    def pictures(record: Record) -> dict[str, str]:
        files = {key: folders[id(record)] / f"{key}.png" for key in (*record.ladders, *record.sweeps)}
        return {key: base64.b64encode(file.read_bytes()).decode() for key, file in files.items()}

    def report_of(record: Record) -> str | None:
        """A stored record has a page only where it was measured."""
        own = reports / record.name / FILE_NAME
        same_run = own.exists() and own.read_bytes() == (folders[id(record)] / FILE_NAME).read_bytes()
        return f"{record.name}.html" if same_run else None

    groups = sorted(by_machine(records).items(), key=lambda item: not any(map(report_of, item[1])))
    page = templates().get_template("index.html.j2")
    helpers = {"pictures": pictures, "report_of": report_of, "duration": duration, "significant": significant}
    write_atomically(
        reports / "index.html", page.render(groups=groups, failures=failures, **helpers).encode()
    )


def _text(value: str) -> str:
    return re.sub(r"([|<>\[\]*`\\])", r"\\\1", " ".join(value.split()))


def results_table(records: Sequence[Record]) -> str:
    """One row a question. The newest run without a GPU gives its cause, and each machine a column."""
    answered = [record for record in records if record.answer and not record.example]
    groups = sorted(by_machine(answered).items(), key=lambda item: bool(item[1][0].machine.gpu))
    answers = [{record.name: record.answer for record in group if record.answer} for _, group in groups]
    titles = {record.name: record.title for _, group in reversed(groups) for record in group}
    rows = [["Question", "Cause", *(f"Best fix on {_text(label)}" for label, _ in groups)]]
    rows.append(["---"] * len(rows[0]))
    for name in sorted(titles):
        cause = next(machine[name].cause for machine in answers if name in machine)
        fixes = (_gains(machine[name]) if name in machine else "" for machine in answers)
        rows.append([f"[{_text(titles[name])}](notebooks/{quote(name)}.ipynb)", _text(cause), *fixes])
    return "".join(["\n", *(f"| {' | '.join(row)} |\n" for row in rows)])


def _gains(answer: Answer) -> str:
    stock, best = (f"{significant(fix.gain.estimate)}×" for fix in (answer.stock, answer.best))
    return (
        f"**{best}** by {_text(answer.best.changes)}: {_text(answer.rival)}. "
        f"Stock PyTorch: {stock} by {_text(answer.stock.changes)}{' (on a busy machine)' * answer.busy}"
    )


def replace_between_marks(document: Path, table: str, mark: str = "results") -> None:
    """Rewrite the part of a Markdown file between its two comments of that name."""
    if document.exists():
        old = document.read_bytes().decode()
        table = table.replace("\n", "\r\n" if "\r\n" in old else "\n")
        marked = re.compile(f"(?<=<!-- {mark} -->).*?(?=<!-- /{mark} -->)", re.DOTALL)
        write_atomically(document, marked.sub(lambda _: table, old).encode())
