"""The command line."""

import io
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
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
AllowNetwork = Annotated[
    bool, typer.Option("--allow-network", help="Let the script reach the network and servers, on every run.")
]
Uncontained = Annotated[
    bool, typer.Option("--uncontained", help="Run even where the kernel cannot guard your files.")
]


@app.callback()
def main() -> None:
    """Why is my PyTorch code slower than X, and what do I change?"""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows lacks many of the signs that we print
        sys.stdout.reconfigure(errors="replace")


def _project(root: Path) -> Any:
    from speedgap.report.reproduce import Project
    from speedgap.scaffold import project_root

    return Project(project_root(root), typer.echo)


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
        if hasattr(signal, name):  # Windows lacks the last
            signal.signal(getattr(signal, name), signal.default_int_handler)
    errors: tuple[type[Exception], ...] = (ValueError, OSError, ModuleNotFoundError, *expected)
    try:
        yield
    except errors as error:
        typer.echo(f"speedgap: {error}", err=True)
        raise typer.Exit(2) from None
    except (KeyboardInterrupt, typer.Abort):  # the second comes from a prompt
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


def _run_guarded(measure: Callable[..., Any], allow_network: bool, uncontained: bool) -> Any:
    """Where the kernel cannot guard the user's files, someone at a terminal may agree to go on."""
    from speedgap.diagnosis.containment.permissions import NoGuard, Permissions

    try:
        with _progress() as told:
            return measure(permissions=Permissions(allow_network, uncontained), **told)
    except NoGuard as refusal:
        if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
            raise
        typer.echo(f"speedgap: {refusal}", err=True)
        if not typer.confirm("Run it uncontained now?", err=True):
            raise typer.Exit(2) from None
    return _run_guarded(measure, allow_network, uncontained=True)


def _check_outputs(scripts: list[str], *outputs: Path | None) -> None:
    """Before the run, so that minutes of measuring are not lost to a wrong path."""
    files: set[Path] = set()
    for output in filter(None, outputs):
        real = Path(os.path.realpath(output))
        nearest = output if output.exists() else next(folder for folder in real.parents if folder.exists())
        if output.is_dir():
            raise ValueError(f"{output} is a folder; name a file to write")
        if output.exists() and (
            real.suffix.lower() in (".py", ".ipynb") or any(map(output.samefile, scripts))
        ):
            raise ValueError(f"{output} is source code, and is not overwritten")
        if real.is_symlink() or not os.access(nearest, os.W_OK) or not (output.exists() or nearest.is_dir()):
            raise ValueError(f"{output} cannot be written")
        if real in files:
            raise ValueError(f"{output} is named for two outputs")
        if output.is_file() or not output.exists():
            files.add(real)


def _deliver(report: Any, files: Iterable[tuple[Path | None, str]] = ()) -> None:
    from speedgap.files import write_atomically

    typer.echo(repr(report))
    for path, text in files:
        if path:
            write_atomically(path, text.encode(errors="surrogateescape"))


def _say_no_patch(patch: Path) -> None:
    stale = f" {patch} is from before this run, and was left as it is." if patch.is_file() else ""
    typer.echo(f"No patch was written.{stale}", err=True)


@app.command(context_settings={"ignore_unknown_options": True})
def diagnose(
    script: Annotated[str, typer.Argument(help="A Python script, a notebook, or -m and a module's name.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The script's own. Put -- before any that speedgap also has.")
    ] = None,
    fix: Annotated[bool, typer.Option(help="Try the fixes on a copy, and offer those that win.")] = True,
    json: Json = None,
    html: Html = None,
    patch: Annotated[Path | None, typer.Option(help="Write the combined patch to this file.")] = None,
    timeout: Timeout = 20,
    allow_network: AllowNetwork = False,
    uncontained: Uncontained = False,
) -> None:
    """Find why a script is slow, and what to change. Its files stay as they are."""
    from speedgap.diagnosis.diagnose import diagnose
    from speedgap.diagnosis.launch import require_posix
    from speedgap.diagnosis.targets import find_program

    patched = False
    try:
        with _reported("No file was changed."):
            require_posix()
            program = find_program([script, *(arguments or ())], timeout)
            _check_outputs([program.script], json, html, patch)
            report = _run_guarded(partial(diagnose, program, fix=fix), allow_network, uncontained)
            patches = [(patch, report.patch)] if report.patch else []
            _deliver(report, [(json, report.json()), (html, report.html()), *patches])
            patched = bool(patches)
    finally:
        if patch and not patched:
            _say_no_patch(patch)


@app.command()
def compare(
    a: Path,
    b: Path,
    json: Json = None,
    html: Html = None,
    timeout: Timeout = 20,
    allow_network: AllowNetwork = False,
    uncontained: Uncontained = False,
) -> None:
    """Whether two scripts do equal work, how their times compare, and where the gap lies."""
    from speedgap.diagnosis.comparison import compare_programs
    from speedgap.diagnosis.launch import require_posix
    from speedgap.diagnosis.targets import find_program

    with _reported("No file was changed."):
        require_posix()
        programs = [find_program([str(script)], timeout) for script in (a, b)]
        _check_outputs([program.script for program in programs], json, html)
        report = _run_guarded(partial(compare_programs, *programs), allow_network, uncontained)
        _deliver(report, [(json, report.json()), (html, report.html())])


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
        _deliver(changes)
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

    project = _project(root)
    with _reported("Earlier figures and reports are as they were.", NotebookFailed):
        failures = project.reproduce(notebook, parse_parameters(shlex.split(params)))
    _finish(failures, project.reports / "index.html")


@app.command()
def redraw(root: Root = Path()) -> None:
    """Rebuild the figures, the index and the README's table from the stored records, measuring nothing."""

    project = _project(root)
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

    with _reported("", NotebookFailed):
        parameters = parse_parameters(shlex.split(params))
        failures = pack_records(_project(root), notebook, parameters, archive)
    raise typer.Exit(1 if failures else 0)


@app.command()
def unpack(archive: Path, root: Root = Path()) -> None:
    """Store an archive's records under figures/, and rebuild the figures, pages and README table."""
    from speedgap.report.archive import unpack_records

    project = _project(root)
    with _reported():
        failures = unpack_records(project, archive)
    _finish(failures, project.reports / "index.html")
