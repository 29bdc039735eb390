"""Runs the script, contained, and leaves an `Observation` in the run's folder."""

import __future__

import ast
import builtins
import getpass
import importlib.util
import io
import linecache
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
import tokenize
import traceback
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

import psutil

from speedgap.diagnosis.child import frames, loops
from speedgap.diagnosis.child.clock import clock
from speedgap.diagnosis.child.imports import is_user_file, load_user_modules, when_imported
from speedgap.diagnosis.child.state import seed_generators
from speedgap.diagnosis.child.tasks import TASKS
from speedgap.diagnosis.containment.entry import contain
from speedgap.diagnosis.containment.keeper import end_children
from speedgap.diagnosis.containment.secrets import without_secrets
from speedgap.diagnosis.notebook import COMPILER_FLAGS, execute
from speedgap.diagnosis.records import Failure, Plan, Site
from speedgap.diagnosis.shell import Shell

_BEAT_SECONDS = 0.25
# A script that keeps a core busy may just be preparing its data, so it is given this much longer.
_BUSY_PATIENCE = 3
_BUSY_SHARE = 0.1  # of a core, which may be all that a crowded machine gives it


class Runner:
    def __init__(self, plan: Plan, folder: str) -> None:
        self.plan, self.folder = plan, folder
        self.module = ModuleType("__main__")
        self.ending = threading.Lock()
        self.task = TASKS[plan.task](plan, vars(self.module), self.stop)

    def stop(self, failure: Failure | None = None) -> NoReturn:
        """End at once, so that none of the script's clean-up runs on half-done work."""
        if os.getpid() == self.task.process:
            self.ending.acquire()
            clock.hold(1)
            run = self.task.result()
            run.failure = failure or run.failure
            if run.failure:  # here, since the script may have loaded more secrets into its environment
                run.failure.message = without_secrets(run.failure.message)
            with suppress(ValueError, OSError):
                sys.stdout.flush()
            Path(self.folder, "result").write_bytes(pickle.dumps(run))
            end_children()
        os._exit(0)

    def stop_here(self, kind: Any, message: str) -> NoReturn:
        self.stop(Failure(kind, message, _current_site()))

    def guard(self, keeper: socket.socket) -> None:
        """Ends a script that makes no progress, and tells the keeper which line is running when it asks."""
        progress, since, used = None, time.monotonic(), None
        while True:
            if select.select([keeper], [], [], _BEAT_SECONDS)[0]:
                if not keeper.recv(4096):
                    os.killpg(0, signal.SIGKILL)
                keeper.sendall(pickle.dumps(_current_site()))
            self.task.on_beat()
            # On a slow disk, importing a framework can take longer than the timeout.
            if (done := (sum(loop.passes for loop in loops.loops), len(sys.modules))) != progress:
                progress, since, used = done, time.monotonic(), None
            waited = time.monotonic() - since
            if used is None and waited > self.plan.timeout / 2:
                used = _processor_seconds()
            spinning = any(loop.hot and loop.open and not loop.length for loop in loops.loops)
            overdue = used is not None and waited > self.plan.timeout and not spinning
            busy = (
                overdue
                and _processor_seconds() - (used or 0) > (waited - self.plan.timeout / 2) * _BUSY_SHARE
            )
            if waited > self.plan.timeout * (_BUSY_PATIENCE if busy else 1):
                self.stop_here("hang", f"no loop advanced for {waited:.0f} s")

    def refuse_input(self) -> None:
        def refuse(*args: Any, **options: Any) -> NoReturn:
            self.stop_here("input", "it waits for input")

        class Unanswered(io.RawIOBase):
            readinto = refuse

            def readable(self) -> bool:
                return True

            def fileno(self) -> int:
                return 0

        builtins.input = getpass.getpass = sys.breakpointhook = refuse
        sys.stdin = io.TextIOWrapper(io.BufferedReader(Unanswered()))

    def parse(self, path: str) -> ast.Module:
        if (text := self.plan.sources.get(path)) is None:
            with tokenize.open(path) as file:
                text = file.read()
        # Without a time of change, the entry stands in for the file wherever Python shows or reads source.
        linecache.cache[path] = len(text), None, io.StringIO(text).readlines(), path
        frames.trees[path] = ast.parse(text, path)
        return loops.with_counters(path, text, self.task.counts)

    def compile(self, path: str, tree: ast.Module | None = None) -> CodeType:
        # A notebook's own `from __future__` lines are dropped, and this is the one that still matters.
        flags = __future__.annotations.compiler_flag * self.plan.lazy_annotations * (path == self.plan.script)
        flags |= COMPILER_FLAGS * path.lower().endswith(".ipynb")
        return compile(tree or self.parse(path), path, "exec", flags, dont_inherit=True)

    def prepare(self) -> CodeType:
        plan, names = self.plan, {loops.NAME: loops}
        vars(self.module).update(names, __file__=plan.script, __builtins__=builtins)
        if plan.script.lower().endswith(".ipynb"):
            del self.module.__file__  # a spawned worker would run that file as Python
            vars(self.module).update(display=print, get_ipython=lambda: Shell(vars(self.module)))
            os.chdir(os.path.dirname(plan.script))  # as Jupyter does
        self.launcher, sys.modules["__main__"] = sys.modules["__main__"], self.module
        sys.argv = [plan.script, *plan.arguments]
        sys.path.insert(0, os.getcwd() if plan.module else os.path.dirname(plan.script))
        load_user_modules(self.compile, names)
        # `accelerate` interprets the file's text, which differs from the loaded code only by our counters.
        when_imported("speedgap.engine.capture.source", lambda m: setattr(m, "essence", lambda c: c.co_name))
        loops.count_library_loops()
        seed_generators()
        self.refuse_input()
        if plan.module and (spec := importlib.util.find_spec(plan.module)):  # which imports its packages
            vars(self.module).update(__spec__=spec, __package__=spec.parent)
        tree = self.parse(plan.script)
        if plan.history:
            self.restore_notebook([node for node in tree.body if node.lineno <= plan.history])
            tree.body = [node for node in tree.body if node.lineno > plan.history]
        loops.on_pass, loops.on_exit = self.task.on_pass, self.task.on_exit
        return self.compile(plan.script, tree)

    def restore_notebook(self, statements: list[ast.stmt]) -> None:
        from speedgap.diagnosis.session import restore

        plan = self.plan
        restore(plan, vars(self.module), ast.Module(statements, []), lambda x: self.compile(plan.script, x))
        for loop in loops.loops:
            loop.passes, loop.entries, loop.timed = 0, 0, []


def _current_site() -> Site | None:
    stack = frames.walk_main_thread()[0]
    return stack[-1] if stack else None


def _processor_seconds() -> float:
    """With those of workers, for which the script may be waiting."""
    seconds = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def _failure(error: BaseException) -> Failure:
    places = [Site(f.filename, f.lineno or 0) for f in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        places.append(Site(error.filename or "", error.lineno or 0))
    site = next((site for site in reversed(places) if is_user_file(site.file)), None)
    if isinstance(error, SystemExit):
        return Failure("exit", str(error.code), site)
    return Failure("crash", f"{type(error).__name__}: {error}", site)


def _wait_as_python_does() -> None:
    """At its exit, idle pools are told to end, and then all but daemons are waited for."""
    threading._shutdown()  # type: ignore[attr-defined]
    processes = sys.modules.get("multiprocessing")
    if processes and not all(child.daemon for child in processes.active_children()):
        sys.modules["multiprocessing.util"]._exit_function()


def main(folder: str, lifeline: str) -> NoReturn:
    setup, plan = pickle.loads(Path(folder, "plan").read_bytes())
    keeper = contain(setup, socket.socket(fileno=int(lifeline)))
    runner = Runner(plan, folder)
    threading.Thread(target=runner.guard, args=[keeper], daemon=True).start()
    try:
        code = runner.prepare()
        clock.hold(-1)
        execute(code, vars(runner.module))
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            runner.stop(_failure(error))
    _wait_as_python_does()
    runner.task.on_end()
    runner.stop()
