"""The words, outputs and questions of `diagnose` and `compare`, around a diagnosis that is made up."""

import os
import pty
import stat
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from containment_modes import run_contained, use
from typer.testing import CliRunner

from speedgap import cli
from speedgap.diagnosis.containment.permissions import NoGuard, Permissions
from speedgap.diagnosis.containment.secrets import without_secrets
from speedgap.diagnosis.launch import launcher
from speedgap.diagnosis.records import CannotDiagnose
from speedgap.diagnosis.targets import find_program
from speedgap.files import write_atomically

RECORD = Path(__file__).parent.parent / "records" / "0.1.0.json"


@pytest.fixture
def pretend(write, monkeypatch):
    """Runs the command in this process. Its `calls` are what would have been measured."""
    write("train.py", "pass")

    def measure(*programs, permissions, **_):
        run.calls.append((*programs, permissions))
        if not (run.guarded or permissions.uncontained):
            raise NoGuard("no guard; pass --uncontained")
        return SimpleNamespace(json=lambda: "{}", html=lambda: "<p>", patch=run.patch)

    def run(words):
        return CliRunner().invoke(cli.app, words.split())

    run.calls, run.patch, run.guarded = [], "", True
    monkeypatch.setattr("speedgap.diagnosis.diagnose.diagnose", measure)
    monkeypatch.setattr("speedgap.diagnosis.comparison.compare_programs", measure)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return run


@pytest.mark.parametrize(
    ("words", "arguments", "timeout"),
    [
        ("train.py --epochs 3 -lr=0.1 -m 0.9", "--epochs 3 -lr=0.1 -m 0.9", 20),
        ("train.py --epochs 3 --timeout 5 -- --timeout 7", "--epochs 3 --timeout 7", 5),
        ("--timeout 5 -m train data.csv", "data.csv", 5),
    ],
)
def test_arguments_reach_the_script(pretend, words, arguments, timeout):
    assert pretend(f"diagnose {words}").exit_code == 0
    ((program, permissions),) = pretend.calls
    assert (program.name, program.timeout, permissions) == ("train.py", timeout, Permissions())
    assert program.arguments == tuple(arguments.split())


@pytest.mark.parametrize("words", ["diagnose train.py", "compare train.py train.py"])
def test_permissions_are_passed_on(pretend, words):
    pretend.guarded = False
    refused = pretend(words)
    assert refused.exit_code == 2 and "--uncontained" in refused.output
    assert pretend(f"{words} --allow-network --uncontained").exit_code == 0
    assert [call[-1] for call in pretend.calls] == [Permissions(), Permissions(True, True)]


@pytest.mark.parametrize(("answer", "runs"), [("y", True), ("n", False), ("", False)])
def test_at_a_terminal_the_user_is_asked(pretend, monkeypatch, answer, runs):
    pretend.guarded = False
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    with open(terminal) as typed, open(terminal, "w", closefd=False) as shown, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", typed)
        patch.setattr(sys, "stderr", shown)
        status = cli.app(["diagnose", "train.py"], standalone_mode=False)
    os.close(keyboard)
    assert status == (None if runs else 2) and pretend.calls[-1][-1].uncontained == runs


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("absent.py", "not there"),
        ("bad.ipynb", "not a notebook"),
        ("run.sh", "shell script"),
        ("launch", "shell script"),
        ("-m", "needs a module"),
        ("-m pkg.absent", "no module pkg.absent"),
        ("--jsno out train.py", "--jsno is no option"),
        ("train.py --json train.py", "not overwritten"),
        ("train.py --json link", "not overwritten"),
        ("train.py --json out --html ./out", "two outputs"),
        ("train.py --json run.sh/out", "cannot be written"),
        ("train.py --json loop", "cannot be written"),
    ],
)
def test_bad_input_is_refused_before_the_run(pretend, write, words, said):
    write("bad.ipynb", "{}")
    write("run.sh", "python train.py")
    write("launch", "#!/usr/bin/env bash\npython train.py")
    write("pkg/__init__.py", "raise SystemExit('its code ran')")
    os.symlink("pkg/__init__.py", "link")
    os.symlink("loop", "loop")
    done = pretend(f"diagnose {words}")
    assert done.exit_code == 2 and said in done.output and pretend.calls == []


def test_an_old_patch_is_replaced_or_mentioned(pretend, write):
    old = write("fix.diff", "old")
    for script in ("train.py", "absent.py"):
        assert "fix.diff is from before" in pretend(f"diagnose {script} --patch fix.diff").output
    assert old.read_text() == "old"
    pretend.patch = "new"
    assert (
        "from before" not in pretend("diagnose train.py --patch fix.diff").output and old.read_text() == "new"
    )


def test_outputs_keep_links_and_permissions(write):
    private, twin = write("private", "old"), write("twin", "old")
    private.chmod(0o640)
    os.symlink("private", "link")
    os.symlink("folder/new", "dangling")
    os.link("twin", "other")
    for name in ("link", "dangling", "other"):
        write_atomically(Path(name), b"new")
    assert private.read_text() == twin.read_text() == Path("folder/new").read_text() == "new"
    assert (
        os.path.islink("link")
        and os.path.islink("dangling")
        and stat.S_IMODE(private.stat().st_mode) == 0o640
    )


def test_outputs_go_through_pipes_and_after_what_was_printed(write, capfd):
    os.mkfifo("pipe")
    writer = threading.Thread(target=write_atomically, args=(Path("pipe"), b"new"))
    writer.start()
    assert Path("pipe").read_text() == "new" and Path("pipe").is_fifo()
    writer.join()
    os.write(1, b"report ")
    write_atomically(Path("/dev/stdout"), b"json")
    assert capfd.readouterr().out == "report json"


@pytest.mark.parametrize(
    ("words", "module"),
    [
        ("-m pkg", "pkg.__main__"),
        ("-m pkg.plain.relative", "pkg.plain.relative"),
        ("pkg/absolute.py", "pkg.absolute"),
        ("pkg/sibling.py", ""),
    ],
)
def test_a_packages_module_runs_as_python_would_run_it(write, words, module):
    write("pkg/__init__.py", "")
    write("pkg/model.py", "N = 3")
    imports = {"__main__": ".", "plain/relative": "..", "absolute": "pkg.", "sibling": ""}
    for name, package in imports.items():
        write(f"pkg/{name}.py", f"from {package}model import N\nprint(N, __name__)")
    program = find_program(words.split(), 20)
    with launcher(print) as runs:
        run = runs.run(program.plan("trial"))
    assert program.module == module and run.printed == b"3 __main__\n", run.failure


@pytest.mark.parametrize(
    "ending",
    [
        "subprocess.run(['false', '--token', 'made' + 'up-4711'], check=True)",
        "os.environ['MY_KEY'] = 'made' + 'up-4711'; int(os.environ['MY_KEY'])",
        "print('bad', os.environ['HOOK'], file=sys.stderr); sys.exit(3)",
    ],
)
def test_a_failure_shows_no_secret(write, monkeypatch, ending):
    monkeypatch.setenv("HOOK", "services/madeup-4711")
    run = run_contained(
        write("train.py", f"import os, subprocess, sys\n{ending}"), use("overlay", monkeypatch)
    )
    assert run.failure.site.line == 2 and "madeup" not in run.failure.message


def test_only_secrets_are_hidden(monkeypatch, tmp_path):
    monkeypatch.setenv("DATA", str(tmp_path))
    assert without_secrets(f"no {tmp_path}/a at pg://me:word@host/db") == f"no {tmp_path}/a at pg://host/db"


def test_windows_is_sent_to_wsl(pretend, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    for words in ("diagnose train.py", "compare train.py train.py"):
        assert (done := pretend(words)).exit_code == 2 and "WSL" in done.output
    with pytest.raises(CannotDiagnose, match="WSL"), launcher(print):
        pass


# Other libraries know that they are on POSIX, so only speedgap's own code is denied what Windows lacks.
WITHOUT_POSIX = """
    import builtins, sys, types
    import speedgap

    LACKING = {
        "os": "fork killpg getuid geteuid chown setsid uname getloadavg sysconf register_at_fork O_PATH "
        "sched_getaffinity sched_setaffinity getxattr mkfifo pread",
        "signal": "SIGHUP SIGKILL SIGALRM SIGCHLD SIGUSR1 setitimer pthread_sigmask",
        "socket": "AF_UNIX send_fds",
    }

    def load(name, scope=None, *args, real=builtins.__import__, **options):
        module = real(name, scope, *args, **options)
        if not (scope or {}).get("__name__", "").startswith("speedgap"):
            return module
        if name in ("fcntl", "posix", "pwd", "resource", "termios"):
            raise ModuleNotFoundError(name)
        if name not in LACKING:
            return module
        kept = vars(module).keys() - LACKING[name].split()
        return types.SimpleNamespace(**{key: getattr(module, key) for key in kept})

    builtins.__import__ = load
    for name in speedgap.__all__:
        getattr(speedgap, name)
    import speedgap.diagnosis.comparison, speedgap.diagnosis.targets, speedgap.magic
    from speedgap.cli import app

    for words in (["new", "q"], ["diff", *sys.argv[1:] * 2], ["reproduce", "--params", "seconds=0.01"]):
        assert not app(words, standalone_mode=False), words
    """


@pytest.mark.slow
def test_the_library_and_the_other_commands_need_no_posix(write):
    pytest.importorskip("papermill")
    script = write("windows.py", WITHOUT_POSIX)
    windows_pipe = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([sys.executable, script, RECORD], capture_output=True, env=windows_pipe)
    assert done.returncode == 0 and Path("reports/index.html").exists(), done.stderr.decode(errors="replace")
