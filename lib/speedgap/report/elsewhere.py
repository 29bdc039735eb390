"""Shows a notebook's stored runs on other hardware beside the present one."""

from pathlib import Path

from speedgap.display import Table, duration
from speedgap.report.figures import figures_of
from speedgap.report.records import FILE_NAME, Record, load_record
from speedgap.report.showing import say, show, show_figure


def answers(records: list[Record]) -> Table:
    """One row for each machine. Records may come from anyone, so their text goes only into tables."""
    rows = [
        (
            record.machine.label,
            duration(answer.before),
            *(f"{duration(fix.seconds)}, {fix.gain}: {fix.changes}" for fix in (answer.stock, answer.best)),
            answer.rival,
        )
        for record in records
        if (answer := record.answer)
    ]
    return Table(
        ("Hardware", "As posted", "With stock PyTorch", "Best fix", "Against the fastest peer"), rows
    )


def show_other_machines(figures: Path, present: Record) -> None:
    others, faults = [], []
    for path in sorted((figures / present.name).glob(f"*/{FILE_NAME}")):
        try:
            others += [load_record(path)] * (path.parent.name != present.machine.name)
        except ValueError as error:
            faults.append(str(error))
    if not (others or faults):
        return
    say("## On other hardware\n\nThis run is first. The others are stored runs of the same notebook.")
    show(answers([present, *others]), *(Table((), [], [fault]) for fault in faults))
    for record in others:
        say("---")
        cause = [(f"Cause: {record.answer.cause}.",)] if record.answer else []
        show(Table((f"On {record.machine.label}",), [*cause, *((text,) for text in record.findings)]))
        for key, draw in figures_of(record).items():
            show_figure(draw(), f"{key}, on {record.machine.label}")
            if (profile := record.profiles.get(key)) and profile.gpu:
                show(profile.table(6))
        show(record.environment())
