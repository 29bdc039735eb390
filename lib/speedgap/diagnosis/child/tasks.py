"""The three things that a run can be for: watching, a timed trial, and counting work."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from time import perf_counter
from typing import Any, NoReturn

from speedgap.diagnosis.child import frames, loops
from speedgap.diagnosis.child.clock import clock
from speedgap.diagnosis.child.imports import when_imported
from speedgap.diagnosis.child.inspection import Inspector
from speedgap.diagnosis.child.sampler import Sampler
from speedgap.diagnosis.child.state import Witness, set_clock_rate
from speedgap.diagnosis.records import END, Event, Failure, Loop, Observation, Op, Plan, Site, Snapshot
from speedgap.diagnosis.steps import (
    BACKWARD,
    OPTIMIZER,
    find_chain,
    planned_passes,
    side_loops,
    steady_seconds,
)
from speedgap.patching import wrap

FRAMEWORKS = ("torch", "tensorflow", "numpy")
_FIRST_LOOK_SECONDS, _WINDOW_SECONDS, _LONGEST_WINDOW_SECONDS = 0.02, 0.05, 4.0
_MOST_EVENTS, _TAIL_SECONDS = 2000, 3.0


class Task:
    def __init__(self, plan: Plan, script: dict[str, Any], stop: Callable[[], NoReturn]) -> None:
        self.plan, self.script, self.stop = plan, script, stop
        self.run = Observation(loops=loops.loops)
        self.events: dict[tuple[Any, ...], Event] = {}
        self.inspector = Inspector({})
        self.process = os.getpid()

    def counts(self, loop: Site) -> bool:
        return True

    def is_here(self) -> bool:
        """False in a forked worker or another thread, whose loops are not the step."""
        return os.getpid() == self.process and threading.current_thread() is threading.main_thread()

    def on_pass(self, loop: Loop) -> None:
        pass

    def on_exit(self, loop: Loop) -> None:
        pass

    def on_beat(self) -> None:
        """Called now and then from another thread."""
        if loops.left and clock.now() > self.run.seconds + _TAIL_SECONDS:
            self.stop()

    def leave_loops(self) -> None:
        """Unlike ending the process, this lets the rest of the script be tested or counted too."""
        self.run.seconds = clock.now()
        loops.left += [loop for loop in loops.loops if loop.site.place in self.plan.loops]

    def on_end(self) -> None:
        if not loops.left:
            self.run.seconds, self.run.finished = clock.now(), True

    def result(self) -> Observation:
        self.run.seconds = self.run.seconds or clock.now()
        self.run.events = list(self.events.values())
        self.run.inspecting = self.inspector.is_open
        self.run.frameworks = tuple(name for name in FRAMEWORKS if name in sys.modules)
        return self.run

    def hook(self, name: str, module: str, path: str, describe: Callable[..., Any]) -> None:
        """Record calls of a library's function, each with what `describe` makes of its arguments."""

        def record(function: Any, /, *args: Any, **options: Any) -> Any:
            if not loops.is_compiling() and not self.inspects_in_passing():
                with suppress(TypeError):  # a wrong call is for the function itself to refuse
                    if (detail := describe(*args, **options)) is not None:
                        self.note(name, detail)
            return function(*args, **options)

        when_imported(module, lambda loaded: wrap(loaded, path, record))

    def inspects_in_passing(self) -> bool:
        return False

    def note(self, name: str, detail: Any) -> None:
        key = name, frames.user_stack(), detail
        if key[1] and (key in self.events or len(self.events) < _MOST_EVENTS):
            self.events.setdefault(key, Event(*key, clock.now())).calls += 1


class Watch(Task):
    """Samples the script as it runs, and now and then inspects a few steps."""

    def __init__(self, *args: Any) -> None:
        from speedgap.diagnosis.causes import all_causes

        super().__init__(*args)
        causes = all_causes()
        self.inspector = Inspector({cause.id: cause.probe for cause in causes if cause.probe})
        for cause in causes:
            for hook in cause.hooks:
                self.hook(cause.id, *hook)
        self.chain: list[Loop] = []
        self.ops_by_loop: dict[Site, dict[Any, Op]] = {}
        self.due: dict[Site, float] = {}  # the loops to inspect, and from when
        self.inspected: Loop | None = None
        self.next_look, self.window_start = 0.0, 0.0
        self.sampler = Sampler(self.run.samples, {callee for cause in causes for callee in cause.callees})
        self.sampler.start()

    def result(self) -> Observation:
        if not self.sampler.is_alive():  # the shares would be of a part of the run only
            self.run.failure = Failure("crash", "speedgap's sampler stopped, so nothing can be said")
        return super().result()

    def inspects_in_passing(self) -> bool:
        return self.inspector.is_open

    def on_pass(self, loop: Loop) -> None:
        if self.inspected:
            spent = perf_counter() - self.window_start
            if loop is self.inspected and self.is_here():
                is_step = any(loop is other for other in self.chain[-1:])
                self.end_pass(
                    loop, not is_step or spent > _WINDOW_SECONDS or loop.inspected >= loop.passes // 8
                )
            elif spent > _LONGEST_WINDOW_SECONDS and self.is_here():
                self.run.whole_steps = False
                self.end_pass(self.inspected, close=True)
        elif not clock.holds:
            if (now := clock.now()) >= self.next_look and self.is_here():
                self.look()
            if loop.passes and now >= self.due.get(loop.site, inf) and self.plan.inspect and self.is_here():
                self.open_window(loop)

    def on_exit(self, loop: Loop) -> None:
        if loop is self.inspected and self.is_here():
            self.end_pass(loop, close=True)

    def look(self) -> None:
        """Find the step anew, and stop a long run once it has been seen for long enough."""
        now, samples = clock.now(), list(self.run.samples)
        with clock.held():
            self.chain = find_chain(loops.loops, samples)
            wanted = self.chain[-1:] + side_loops(loops.loops, samples, self.chain)
        if not self.chain:
            return
        step, spent = self.chain[-1], now - self.chain[0].timed[0][1]
        self.next_look = now + min(max(spent / 4, _FIRST_LOOK_SECONDS), 0.25)
        self.due = {loop.site: self.due.get(loop.site, 0.0) for loop in wanted}
        planned = planned_passes(self.chain)
        remaining = inf if planned is None else (planned - step.passes) * steady_seconds(step)
        # A loop that trains nothing may only be preparing the data for one that does.
        trains = any(sample.within(*OPTIMIZER, *BACKWARD) for sample in samples[-300:])
        limit = self.plan.seconds * max(self.plan.finish, 0 if trains else 2.5)
        seen = step.passes >= 4 or spent > 4 * self.plan.seconds
        if seen and spent > self.plan.seconds and spent + remaining > limit:
            self.stop()

    def open_window(self, loop: Loop) -> None:
        clock.hold(1)
        self.inspector.ops = self.ops_by_loop.setdefault(loop.site, {})
        for framework in FRAMEWORKS:
            # One that is still being imported has only called on some module of the user's.
            if framework in sys.modules and not getattr(
                sys.modules[framework].__spec__, "_initializing", False
            ):
                self.inspector.watch(framework)
        self.inspected, self.window_start = loop, perf_counter()
        self.due[loop.site] = clock.now() + max(0.2, 2 * (clock.now() - loop.timed[0][1]))

    def end_pass(self, loop: Loop, close: bool) -> None:
        loop.inspected += 1
        if close:
            if perf_counter() - self.window_start > _LONGEST_WINDOW_SECONDS / 4:
                self.due[loop.site] = inf
            self.inspector.close()
            self.inspected, loop.ops = None, list(self.inspector.ops.values())
            clock.hold(-1)


class Trial(Task):
    """Runs at full speed, and takes a snapshot after 1, 2, 4, … passes and at the end."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.next_snapshot = 1
        self.witness = Witness(self.script)
        if self.plan.clock_rate != 1:
            set_clock_rate(self.plan.clock_rate)

    def counts(self, loop: Site) -> bool:
        return loop.place in self.plan.loops

    def on_pass(self, loop: Loop) -> None:
        if loop.passes < self.next_snapshot or loop.site.place != self.plan.loops[self.plan.marker]:
            return
        if loops.left or not self.is_here():
            return
        self.snapshot(loop.passes)
        cut = self.plan.cut or inf
        self.next_snapshot = int(min(2 ** loop.passes.bit_length(), cut))
        if loop.passes >= cut:
            self.leave_loops()

    def on_end(self) -> None:
        super().on_end()
        self.witness.run_exit_handlers()
        self.snapshot(END)

    def snapshot(self, passes: int) -> None:
        steps = max((x.passes for x in loops.loops if x.site.place in self.plan.loops[-1:]), default=0)
        with clock.held():
            last = passes == END or passes >= (self.plan.cut or inf)
            self.run.snapshots[passes] = (
                self.witness.snapshot(steps, last) if self.plan.checked else Snapshot()
            )


class Count(Task):
    """Inspects everything, until the script ends or the time is up."""

    def __init__(self, *args: Any) -> None:
        from speedgap.diagnosis.differences import HOOKS

        super().__init__(*args)
        for hook in HOOKS:
            self.hook(*hook)
        for framework in FRAMEWORKS:
            when_imported(framework, partial(self.begin, framework))

    def begin(self, framework: str, _: Any) -> None:
        self.inspector.watch(framework)

    def on_pass(self, loop: Loop) -> None:
        is_step = loop.site.place in self.plan.loops[-1:] and self.is_here() and not loops.left
        if is_step and loop.passes >= 2 and clock.now() - loop.timed[0][1] > self.plan.seconds:
            self.leave_loops()

    def result(self) -> Observation:
        self.run.ops = list(self.inspector.ops.values())
        return super().result()


TASKS = {"watch": Watch, "trial": Trial, "count": Count}
