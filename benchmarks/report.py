"""Prints a table, and writes it into docs/speed.md."""

from pathlib import Path

import torch

from speedgap.display import Table
from speedgap.report.markdown import replace_between_marks
from speedgap.timing.machine import describe_machine


def report(header, rows, mark=None, device="cpu"):
    """Returns whether a target was missed. Without a `mark` the page stays as it is."""
    machine = describe_machine(torch.get_num_threads(), device)
    note = f"{machine.label}; {', '.join(f'{name} {version}' for name, version in machine.versions.items())}."
    print(f"\n{Table(header, rows, [note])}", flush=True)
    if mark:
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        replace_between_marks(Path("docs/speed.md"), "\n".join(["", *lines, "", note, ""]), mark)
    return any("MISSED" in row[-1] for row in rows)
