"""The command line."""

import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
Root = Annotated[Path, typer.Option(help="The folder that holds notebooks/, figures/ and reports/.")]
Json = Annotated[Path | None, typer.Option("--json", help="Also write the answer to this file, as JSON.")]
Html = Annotated[Path | None, typer.Option("--html", help="Also write the answer to this file, as a page.")]
Timeout = Annotated[
    float,
    typer.Option(min=1, help="Seconds without progress that count as a hang; three times that while busy."),
]


@app.callback()
def main() -> None:
    """Why is my PyTorch code slower than X, and what do I change?"""


def _finish(failures: dict[str, str], index: Path) -> None:
    for name, reason in failures.items():
        typer.echo(f"FAILED {name}: {reason}", err=True)
    typer.echo(f"Open {index}")
    raise typer.Exit(1 if failures else 0)


@contextmanager
def _reported(interrupted: str = "", *expected: type[Exception]) -> Iterator[None]:
    """Bad input ends with its message and status 2, and an interruption with status 130."""
    # Being told to stop must also stop our children, which run in sessions of their own.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        signal.signal(getattr(signal, name), signal.default_int_handler)
    errors: tuple[type[Exception], ...] = (ValueError, OSError, ModuleNotFoundError, *expected)
    try:
        yield
    except errors as error:
        typer.echo(f"speedgap: {error}", err=True)
        raise typer.Exit(2) from None
    except KeyboardInterrupt:
        typer.echo(f"\nInterrupted. {interrupted}", err=True)
        raise typer.Exit(130) from None


@contextmanager
def _progress() -> Iterator[dict[str, Callable[[str], None]]]:
    """A spinner on a terminal, and plain lines elsewhere."""
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True, soft_wrap=True)
    with console.status("") as status:

        def tell(text: str) -> None:
            console.print(Text(text))

        yield {
            "tell": tell,
            "progress": (lambda text: status.update(Text(text))) if console.is_terminal else tell,
        }


def _check_outputs(scripts: list[Path], *outputs: Path | None) -> None:
    """Before the run, so that minutes of measuring are not lost to a wrong path."""
    for output in filter(None, outputs):
        if output.is_dir():
            raise ValueError(f"{output} is a folder; name a file to write")
        if output.exists() and (
            output.suffix.lower() in (".py", ".ipynb") or any(map(output.samefile, scripts))
        ):
            raise ValueError(f"{output} is source code, and is not overwritten")


def _deliver(report: Any, files: dict[Path | None, str]) -> None:
    from speedgap.files import write_atomically

    typer.echo(repr(report).encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
    for path, text in files.items():
        if path:
            write_atomically(path, text.encode(errors="surrogateescape"))


@app.command()
def diagnose(
    script: Annotated[Path, typer.Argument(help="A Python script or a notebook.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own, after --.")] = None,
    fix: Annotated[bool, typer.Option(help="Try the fixes on a copy, and offer those that win.")] = True,
    json: Json = None,
    html: Html = None,
    patch: Annotated[Path | None, typer.Option(help="Write the combined patch to this file.")] = None,
    timeout: Timeout = 20,
) -> None:
    """Find why a script is slow, and what to change. Its files stay as they are."""
    from speedgap.diagnosis.diagnose import diagnose
    from speedgap.diagnosis.program import Program

    with _reported("No file was changed."):
        program = Program.load(script, arguments or (), timeout)
        _check_outputs([script], json, html, patch)
        with _progress() as told:
            report = diagnose(program, fix=fix, tell=told["tell"], progress=told["progress"])
        _deliver(
            report, {json: report.json(), html: report.html(), patch if report.patch else None: report.patch}
        )


@app.command()
def compare(a: Path, b: Path, json: Json = None, html: Html = None, timeout: Timeout = 20) -> None:
    """Whether two scripts do equal work, how their times compare, and where the gap lies."""
    from speedgap.diagnosis.comparison import compare_programs
    from speedgap.diagnosis.program import Program

    with _reported("No file was changed."):
        programs = Program.load(a, (), timeout), Program.load(b, (), timeout)
        _check_outputs([a, b], json, html)
        with _progress() as told:
            report = compare_programs(*programs, tell=told["tell"], progress=told["progress"])
        _deliver(report, {json: report.json(), html: report.html()})


@app.command()
def diff(
    old: Annotated[Path, typer.Argument(help="A notebook's results.json, or a file of `diagnose --json`.")],
    new: Path,
    threshold: Annotated[float, typer.Option(min=0, help="A change of up to this share is noise.")] = 0.15,
) -> None:
    """What got faster or slower between two runs. The exit status is 1 if anything got worse."""
    from speedgap.report.changes import changes_between
    from speedgap.report.runs import load_run

    with _reported():
        changes = changes_between(load_run(old), load_run(new), threshold)
        _deliver(changes, {})
    raise typer.Exit(1 if changes.regressions else 0)


@app.command()
def new(name: Annotated[str, typer.Argument(help="Such as slow_attention.")], root: Root = Path()) -> None:
    """Write a notebook for your own question into notebooks/."""
    from speedgap.scaffold import new_notebook

    with _reported():
        typer.echo(f"Wrote {new_notebook(root, name)}")


@app.command()
def reproduce(
    notebook: Annotated[str, typer.Argument(help="The start of one notebook's name, such as 03.")] = "",
    params: Annotated[str, typer.Option(help='Other parameters, such as "batch=128 threads=1".')] = "",
    root: Root = Path(),
) -> None:
    """Run the notebooks, then rebuild figures/, reports/ and the README's table."""
    from speedgap.report.execution import NotebookFailed, parse_parameters
    from speedgap.report.reproduce import Project

    project = Project(root, typer.echo)
    with _reported("Earlier figures and reports are as they were.", NotebookFailed):
        failures = project.reproduce(notebook, parse_parameters(shlex.split(params)))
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

    with _reported("", NotebookFailed):
        parameters = parse_parameters(shlex.split(params))
        failures = pack_records(Project(root, typer.echo), notebook, parameters, archive)
    raise typer.Exit(1 if failures else 0)


@app.command()
def unpack(archive: Path, root: Root = Path()) -> None:
    """Store an archive's records under figures/, and rebuild the figures, pages and README table."""
    from speedgap.report.archive import unpack_records
    from speedgap.report.reproduce import Project

    project = Project(root, typer.echo)
    with _reported():
        failures = unpack_records(project, archive)
    _finish(failures, project.reports / "index.html")
