"""Real runs of small scripts, judged by their results alone, and contests on made-up times."""

import ast
from types import SimpleNamespace

import pytest
from diagnosis.recording import replay

from speedgap.diagnosis.diagnose import after_trials, find_causes
from speedgap.diagnosis.evidence import Evidence
from speedgap.diagnosis.launch import launcher
from speedgap.diagnosis.program import Program
from speedgap.diagnosis.records import END, Failure, Loop, Observation, Snapshot
from speedgap.diagnosis.source import Edit, Rewrite, find
from speedgap.diagnosis.trials import Entrant, Trials

SCRIPT = """
    import atexit, json, logging, sys, time, warnings

    def main():
        start, log, total = time.time(), open("log.csv", "w"), 0.0
        begun = start
        for step in range(1000):
            total += 0.5
            time.sleep(0.01)
            times = round(time.time() - start, 2), int(time.time() - begun)
            print(step, total, *times, "file", sep=",", file=log)
            logging.warning("step %d %s", step, "logged")
        warnings.warn("slow")
        kept = "local"
        atexit.register(lambda: json.dump(["at exit"], open("last.json", "w")))
        return log

    log = main()
    """


def replacing(source, old, new, **more):
    start = source.text.index(old)
    return Rewrite(f"write {new}", [Edit(source.file, start, start + len(old), new)], **more)


def test_everything_that_a_script_produces_is_checked(write):
    program = Program.load(write("train.py", SCRIPT))
    source = program.source(program.script)
    loop = Loop(source.site(find(source.tree, ast.For)[0]), 9, 1, 1000, [(n, n / 10) for n in range(9)])
    changes = {
        ("time.sleep(0.01)", "pass"): "",
        ('warnings.warn("slow")', "print('speedgap: main runs eagerly', file=sys.stderr)"): "",
        ("begun = start", "begun = start - 3"): "",  # as if it had spent that long compiling
        ('"file"', '"other"'): "a written .csv file",
        ('"logged"', '"other"'): "the logged output",
        ('"local"', "None"): "`kept`",
        ('"at exit"', "1"): "a written .json file",
        ("total += 0.5", "raise KeyError('patient' + ' 17')"): "it failed with KeyError",
    }
    with launcher(print) as runs:
        trials = Trials(Evidence(program, Observation(loops=[loop])), runs, print)
        trials.cut = 8
        entrants = trials.enter("cause", [replacing(source, *change) for change in changes])
        for entrant, expected in zip(entrants, changes.values(), strict=True):
            trials.check(entrant)
            assert expected in entrant.lost and bool(entrant.lost) == bool(expected)
            assert "patient" not in entrant.lost
    assert entrants[0].verdict.steps == 8 and "first 8 steps of 1,000" in entrants[0].verdict.detail


def contest(seconds, printed=b"1", failure=None, whole=True, assumes="", busy=False):
    """The original takes a second, and the patched script `seconds`."""
    seen = replay("tidy")

    def run(plan, limit=None):
        patched = "sweep()" not in plan.sources[plan.script]
        return Observation(
            seconds if patched else 1.0,
            finished=True,
            failure=failure if patched else None,
            printed=printed if patched else b"1",
            snapshots={END: Snapshot(printed=1, steps=12)},
        )

    ((finding, suspect),) = find_causes(seen, None)
    trials = Trials(seen, SimpleNamespace(run=run), print)
    trials.whole = whole
    rewrites = [Rewrite(each.title, each.edits, assumes=assumes) for each in suspect.rewrites]
    winners = trials.contest({finding.cause: rewrites}, float("inf"))
    return (
        [trials.fix(winner) for winner in winners],
        after_trials(finding, suspect, trials, busy),
        trials.entrants,
    )


def test_a_fix_that_wins_says_how_many_steps_were_checked():
    (fix,), finding, _ = contest(0.5)
    assert fix.verified and fix.speedup == 2 and fix.checked_steps == 12 and "12 steps" in fix.check
    assert "Delete the call" in finding.change


def test_a_finding_goes_when_its_fix_gains_nothing():
    assert contest(1.0)[:2] == ([], None)
    assert contest(1.0, busy=True)[1], "a busy machine refutes nothing"


@pytest.mark.parametrize("fault", [{"printed": b"2"}, {"failure": Failure("crash", "OSError: no")}])
def test_a_fix_that_was_wrong_is_not_the_advice(fault):
    fixes, finding, _ = contest(0.5, **fault)
    assert not fixes and "Delete the call" not in finding.change


def test_an_assumption_is_checked_only_by_a_whole_run():
    assert contest(0.5, assumes="the data stay")[0]
    fixes, finding, (entrant,) = contest(0.5, whole=False, assumes="the data stay")
    assert not fixes and finding and "only if the data stay" in entrant.lost


def test_a_rewrite_is_not_both_offered_and_rejected():
    trials = Trials(replay("tidy"), None, print)
    trials.entrants = [Entrant("a", Rewrite(title, ()), lost=why) for title, why in ("x1", "x2", "y3", "y4")]
    assert trials.rejections(["a"], []) == ["a: x: 1.", "a: y: 3."]
    assert trials.rejections(["a"], [Entrant("a", Rewrite("x", ()))]) == ["a: y: 3."]
