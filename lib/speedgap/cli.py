"""The command line."""

import shlex
import signal
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
Root = Annotated[Path, typer.Option(help="The folder that holds notebooks/, figures/ and reports/.")]


@app.callback()
def main() -> None:
    """Why is my PyTorch code slower than X, and what do I change?"""


def _finish(failures: dict[str, str], index: Path) -> None:
    for name, reason in failures.items():
        typer.echo(f"FAILED {name}: {reason}", err=True)
    typer.echo(f"Open {index}")
    raise typer.Exit(1 if failures else 0)


@app.command()
def reproduce(
    notebook: Annotated[str, typer.Argument(help="The start of one notebook's name, such as 03.")] = "",
    params: Annotated[str, typer.Option(help='Other parameters, such as "batch=128 threads=1".')] = "",
    root: Root = Path(),
) -> None:
    """Run the notebooks, then rebuild figures/, reports/ and the README's table."""
    from speedgap.report.execution import NotebookFailed, parse_parameters
    from speedgap.report.reproduce import Project

    # Being told to stop must also stop the kernel, which runs in a session of its own.
    for name in ("SIGTERM", "SIGHUP"):
        signal.signal(getattr(signal, name), signal.default_int_handler)
    project = Project(root, typer.echo)
    try:
        failures = project.reproduce(notebook, parse_parameters(shlex.split(params)))
    except (ValueError, NotebookFailed) as error:
        typer.echo(f"speedgap: {error}", err=True)
        raise typer.Exit(2) from None
    except KeyboardInterrupt:
        typer.echo("\nInterrupted. Earlier figures and reports are as they were.", err=True)
        raise typer.Exit(130) from None
    _finish(failures, project.reports / "index.html")


@app.command()
def redraw(root: Root = Path()) -> None:
    """Rebuild the figures, the index and the README's table from the stored records, measuring nothing."""
    from speedgap.report.reproduce import Project

    project = Project(root, typer.echo)
    _finish(project.redraw(), project.reports / "index.html")


@app.command()
def pack(
    notebook: Annotated[str, typer.Argument(help="The start of one notebook's name, such as 03.")] = "",
    archive: Annotated[Path, typer.Option(help="The file to write.")] = Path("records.zip"),
    params: Annotated[str, typer.Option(help='Other parameters, such as "device=cpu".')] = "",
    root: Root = Path(),
) -> None:
    """Time the notebooks' variants without Jupyter, and pack the records into one archive."""
    from speedgap.report.archive import pack_records
    from speedgap.report.execution import NotebookFailed, parse_parameters
    from speedgap.report.reproduce import Project

    try:
        parameters = parse_parameters(shlex.split(params))
        failures = pack_records(Project(root, typer.echo), notebook, parameters, archive)
    except (ValueError, NotebookFailed) as error:
        typer.echo(f"speedgap: {error}", err=True)
        raise typer.Exit(2) from None
    raise typer.Exit(1 if failures else 0)


@app.command()
def unpack(archive: Path, root: Root = Path()) -> None:
    """Store an archive's records under figures/, and rebuild the figures, pages and README table."""
    from speedgap.report.archive import unpack_records
    from speedgap.report.reproduce import Project

    project = Project(root, typer.echo)
    try:
        failures = unpack_records(project, archive)
    except ValueError as error:
        typer.echo(f"speedgap: {error}", err=True)
        raise typer.Exit(2) from None
    _finish(failures, project.reports / "index.html")
