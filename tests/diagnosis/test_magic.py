import ast
import json
import os
import pickle
import sys
import textwrap
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from speedgap.diagnosis import diagnose, live, notebook, session
from speedgap.diagnosis.containment.permissions import NoGuard, Permissions
from speedgap.diagnosis.records import Plan
from speedgap.diagnosis.shell import Shell

interactiveshell = pytest.importorskip("IPython.core.interactiveshell")


@pytest.fixture
def shell(tmp_path, monkeypatch):
    from traitlets.config import Config

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    config = Config(HistoryManager={"enabled": False}, InteractiveShell={"colors": "nocolor"})
    shell = interactiveshell.InteractiveShell.instance(config=config)
    shell.run = lambda *cells: [shell.run_cell(cell, store_history=True) for cell in cells][-1]
    shell.run("%load_ext speedgap")
    yield shell
    interactiveshell.InteractiveShell.clear_instance()


@pytest.fixture
def asked(monkeypatch):
    """Stands in for the other processes, and lists what they were asked."""
    calls = []
    monkeypatch.setattr(diagnose, "diagnose", lambda program, **options: calls.append((program, options)))
    return calls


def restored(program, *patch):
    """The variables with which another process would start the cell, after `patch`, an old and a new text."""
    text = program.source(program.script).text
    text = text.replace(*patch) if patch else text
    plan = replace(Plan(program.script, (), "watch", {program.script: text}, 1), state=program.state)
    earlier = [node for node in ast.parse(text).body if node.lineno < notebook.cell_starts(text)[-1]]
    namespace = {}
    session.restore(plan, namespace, ast.Module(earlier, []), lambda x: compile(x, program.script, "exec"))
    return namespace


def test_no_earlier_cell_runs_again(shell, asked):
    Path("sub").mkdir()
    Path("sends.py").write_text("open('../log', 'a').write('import ')")
    shell.run(
        "import sys; sys.path.append('..')",
        "%cd sub",
        "import sends\nopen('../log', 'a').write('cell')\nscale = 2\ndef f(x):\n    return scale * x",
        "paths = !echo a b",
        "%%speedgap\nf(len(paths))",
    )
    sys.modules.pop("sends")
    ((program, _),) = asked
    variables = restored(program)
    assert variables["paths"] == ["a b"] and variables["f"](1) == 2 and "sends" not in variables
    assert Path("../log").read_text() == "import cell" and Path(program.script).parent == Path.cwd()


def test_a_function_gets_the_patched_code_of_its_own_cell(shell, asked):
    shell.run(
        "\n\ndef f(x):\n    return x + 1", "g = f", "def f(x):\n    return x - 1", "%%speedgap\nf(g(0))"
    )
    program = asked[0][0]
    assert [number for number, _ in program.cells] == [2, 4, 5]
    variables = restored(program, "x + 1", "x + 7")
    assert (variables["g"](0), variables["f"](0)) == (7, -1)
    decorated = restored(
        program,
        "def f(x):\n    return x - 1",
        "import functools\n@functools.cache\ndef f(x):\n    return x - 1",
    )
    assert decorated["f"].cache_info


def test_a_patch_cannot_make_an_earlier_statement_run(shell, asked):
    shell.run("size = 3\ndef f():\n    return size", "%%speedgap\nf()")
    with pytest.raises(RuntimeError, match="never run again"):
        restored(asked[0][0], "size = 3", "size = 4")


def test_a_modules_settings_travel_and_leftovers_do_not(shell, asked):
    Path("my_settings.py").write_text("SIZE = 1")
    cell = "%%speedgap\nwith open('log', 'w') as file:\n    file.write(str(my_settings.SIZE))"
    shell.run("import sys; sys.path.append('.')\nimport my_settings\nmy_settings.SIZE = 8", cell, cell)
    del sys.modules["my_settings"]
    assert len(asked) == 2 and pickle.loads(asked[1][0].state).module_settings["my_settings"] == {"SIZE": 8}


def test_cells_keep_their_numbers_after_a_reset(shell, asked):
    shell.run("1", "%reset -f", "def f():\n    pass")
    count = shell.run("%%speedgap\nf()").execution_count
    assert [number for number, _ in asked[0][0].cells] == [count - 1, count] == [4, 5]


@pytest.mark.parametrize(
    ("cell", "result"),
    [
        ("runs.append(1)\n6 * 7", 42),
        ("runs.append(1)\n6 * 7;", None),
        ("  runs.append(1)\n  6 * 7", 42),
        ("import asyncio\nruns.append(1)\nawait asyncio.sleep(0, 42)", 42),
        ("%%capture\nruns.append(1)", None),
    ],
)
def test_the_cell_runs_once_as_any_other(shell, asked, cell, result):
    outcome = shell.run("runs = []", f"%%speedgap\n{cell}")
    assert outcome.success and outcome.result == result and shell.user_ns["runs"] == [1]


def test_it_can_be_called_as_a_function(shell, asked):
    shell.run_cell_magic("speedgap", "--no-fix", "x = 1")
    assert shell.user_ns["x"] == 1 and not asked[0][1]["fix"]


def test_an_error_is_the_cells_own(shell, asked):
    assert isinstance(shell.run("%%speedgap\n1 / 0").error_in_exec, ZeroDivisionError)


def test_options(shell, asked, capsys):
    shell.run("%%speedgap\n1", "%%speedgap --allow-network --uncontained\n1")
    assert [options["permissions"] for _, options in asked] == [Permissions(), Permissions(True, True)]
    assert not shell.run("%%speedgap --fast\nx = 1").success and "x" not in shell.user_ns
    assert "not '--fast'" in capsys.readouterr().err


def raising(error):
    def call(*_, **__):
        raise error

    return call


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        ("runs.append(next(stream))", "`stream` cannot be copied"),
        ("names = !echo\nruns.append(1)", "a shell command works only in the notebook"),
        ("runs.append(1)", "there is no guard"),
    ],
)
def test_the_real_run_is_watched_when_no_other_is_possible(shell, monkeypatch, capsys, cell, reason):
    monkeypatch.setattr(diagnose, "diagnose", raising(NoGuard("there is no guard")))
    interval = sys.getswitchinterval()
    assert shell.run("runs, stream = [], (x for x in [1])", f"%%speedgap\n{cell}").success
    shown = " ".join(capsys.readouterr().out.split())
    assert shell.user_ns["runs"] == [1] and "The one real run" in shown and reason in shown
    assert sys.getswitchinterval() == pytest.approx(interval)


def test_the_watched_run_names_its_lines_and_causes(shell, monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(live.Watcher, "run", lambda self: None)
    monkeypatch.setattr(live.frames, "callee_of", lambda node, _: ast.unparse(node.func))
    samplers = []
    monkeypatch.setattr(
        live.Watcher, "start", lambda self: samplers.append(self) or threading.Thread.start(self)
    )

    class Collector:
        @staticmethod
        def collect():
            # From another thread, while this one waits, so that no sample is left to chance.
            thread = threading.Thread(
                target=samplers[0]._sample, args=[0.01 * len(samplers[0].samples), 0.01]
            )
            thread.start()
            thread.join()

    walk = live.frames.place
    monkeypatch.setattr(live.frames, "place", lambda f: None if f.f_code.co_filename == __file__ else walk(f))
    shell.user_ns["gc"] = Collector
    shell.run("\ndef tidy():\n    gc.collect()", "%%speedgap\nfor _ in range(20):\n    tidy()")
    assert "gc-in-loop, 100% of the time, at cell In[2], line 3" in capsys.readouterr().out


def test_stopping_the_diagnosis_stops_the_cell(shell, monkeypatch):
    monkeypatch.setattr(diagnose, "diagnose", raising(KeyboardInterrupt))
    assert isinstance(shell.run("%%speedgap\nx = 1").error_in_exec, KeyboardInterrupt)
    assert "x" not in shell.user_ns and shell.run("6 * 7").result == 42


def test_stopping_a_watched_run_stops_the_watcher(shell, capsys):
    shell.run("stream = (x for x in [1])", "%%speedgap\nnext(stream)\nraise KeyboardInterrupt")
    assert "The one real run" in capsys.readouterr().out
    assert not any(isinstance(thread, live.Watcher) for thread in threading.enumerate())


@pytest.mark.parametrize(
    "cells",
    [
        ["pip list", "ls", "N = 3"],
        ["  x = 1\n  N = x + 2"],
        ["import asyncio\nN = await asyncio.sleep(0, 3)"],
        ["%%writefile made.py\nN = 3", "exec(open('made.py').read())"],
        ["%run helper.py --size 3"],
        ["folder = 'sub'", "%cd {folder}", "%run ../helper 3"],
        ["get_ipython().run_line_magic('matplotlib', 'inline')\nN = 3"],
        ["%%time\nrun = 4\nN = (run\n  % 2) + 3", "run - 1"],
    ],
)
def test_notebooks_are_read_as_jupyter_reads_them(tmp_path, monkeypatch, cells):
    monkeypatch.chdir(tmp_path)
    Path("helper.py").write_text("import sys\nN = int(sys.argv[-1])")
    os.mkdir("sub")
    document = json.dumps({"cells": [{"cell_type": "code", "source": cell} for cell in cells]})
    python = [(n, notebook.cell_as_python(text)) for n, text in notebook.code_cells(document)]
    assert [text.count("\n") for _, text in python] == [cell.count("\n") for cell in cells]
    namespace = {"get_ipython": lambda: Shell(namespace)}
    notebook.execute(compile(notebook.join_cells(python), "x", "exec", notebook.COMPILER_FLAGS), namespace)
    assert namespace["N"] == 3


@pytest.mark.slow
def test_in_a_real_kernel(tmp_path):
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel(cwd=tmp_path)

    def run(cell, stop_at=None):
        shown = []

        def hook(message):
            content = message["content"]
            shown.append(content.get("data", {}).get("text/plain", "") + content.get("ename", ""))
            if stop_at and shown[-1].startswith(stop_at):
                manager.interrupt_kernel()

        client.execute_interactive(textwrap.dedent(cell), output_hook=hook, timeout=400, stop_on_error=False)
        return "\n".join(shown)

    try:
        run("%load_ext speedgap")
        run("import gc, numpy as np\nruns, x = [], np.ones(3)\nopen('log', 'a').write('earlier ')\n1 / 0")
        run("def tidy():\n    runs.append(1)\n    gc.collect()")
        loop = "for _ in range(40):\n    x += 1\n    tidy()"
        cell = f"%%speedgap\n{loop}\nopen('log', 'a').write('cell')\n'the end';"
        assert "KeyboardInterrupt" in run(cell, stop_at="Watching") and run("len(runs)").strip() == "0"
        shown = run(cell)
        assert "gc-in-loop" in shown and "cell In[3], line 3" in shown and "'the end'" not in shown
        assert "-    gc.collect()" in shown
        assert run("len(runs), float(x[0])").strip() == "(40, 41.0)"
        assert (tmp_path / "log").read_text() == "earlier cell"
        assert "42" in run("%%speedgap\nimport asyncio\nawait asyncio.sleep(0.01, 42)")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
