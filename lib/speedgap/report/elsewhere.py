"""Shows a notebook's stored runs on other hardware beside the present one."""

from functools import partial
from pathlib import Path

from speedgap.display import Table
from speedgap.report import showing
from speedgap.report.figures import figures_of
from speedgap.report.records import FILE_NAME, Record, load_record
from speedgap.report.summary import COLUMNS, summary, without_markup
from speedgap.report.tables import profile_table

# Each of those runs has a Markdown answer of its own.
_say, _show, _show_figure = (
    partial(f, page_only=True) for f in (showing.say, showing.show, showing.show_figure)
)


def show_other_machines(figures: Path, present: Record) -> None:
    """Records may come from anyone, so their text goes only into tables."""
    others, faults = [], []
    for path in sorted((figures / present.name).glob(f"*/{FILE_NAME}")):
        try:
            others += [load_record(path)] * (path.parent.name != present.machine.name)
        except ValueError as error:
            faults.append(str(error))
    if not (others or faults):
        return
    _say("## On other hardware\n\nThese are stored runs of the same notebook.")
    _show(*(Table((), [], [fault]) for fault in faults))
    for record in others:
        rows = (
            list(zip(COLUMNS.values(), map(without_markup, summary(record)), strict=True))
            if record.answer
            else []
        )
        rows += [("Also", text) for text in record.findings]
        _show(
            Table(("", ""), [row for row in rows if row[1]], caption=f"The answer on {record.machine.label}")
        )
        for key, drawing in figures_of(record).items():
            _show_figure(drawing.png(), drawing.alt)
            if (profile := record.profiles.get(key)) and profile.gpu:
                _show(profile_table(profile, "Where the time goes, on the host and on the GPU", 6))
        _show(record.environment())
