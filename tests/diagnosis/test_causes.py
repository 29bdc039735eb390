"""Each program in programs/ marks its culprit line with the cause's id. Detection reads recorded runs."""

import importlib.util
import re
import shutil
from pathlib import Path

import pytest
from diagnosis.recording import NAMES, PROGRAMS, files_of, replay, stored
from hypothesis import given
from hypothesis import strategies as st

from speedgap import frameworks
from speedgap.diagnosis.causes import all_causes
from speedgap.diagnosis.diagnose import find_causes
from speedgap.diagnosis.evidence import costliest
from speedgap.diagnosis.launch import launcher
from speedgap.diagnosis.records import Site
from speedgap.diagnosis.trials import Trials

CAUSES = {cause.id: cause for cause in all_causes()}
# Whether these cost anything depends on the processor, so only their suspicion is tested.
BY_MACHINE = {"threads", "denormals", "float64", "half-on-cpu"}


def marked(name):
    lines = [(f, n, line) for f in files_of(name) for n, line in enumerate(f.read_text().split("\n"), 1)]
    marks = [(re.search(r"  # ([\w-]+)", line), file, n) for file, n, line in lines]
    return [(mark[1], str(file.relative_to(PROGRAMS)), n) for mark, file, n in marks if mark]


FAULTY = [name for name in NAMES if marked(name)]


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(frameworks, "usable_cores", lambda: [0, 1])
    monkeypatch.setattr(frameworks, "default_threads", lambda: 2)


def suspect_of(seen, cause):
    if cause in BY_MACHINE:
        return CAUSES[cause].detect(seen)
    finding, suspect = find_causes(seen, None)[0]
    assert finding.cause == cause and finding.evidence
    return suspect


def test_every_cause_has_a_program_and_a_page():
    assert {mark[0] for name in NAMES for mark in marked(name)} == set(CAUSES)
    page = (PROGRAMS.parents[2] / "docs" / "causes.md").read_text()
    assert len(CAUSES) == 20 and all(f"`{name}`" in page for name in CAUSES)


def test_recordings_name_no_machines_folders():
    assert not [name for name in NAMES if re.search(r'"(/|[A-Z]:\\\\)', stored(name))]


@pytest.mark.parametrize("name", sorted({*NAMES} - {*FAULTY}))
def test_a_healthy_program_has_no_finding(name):
    seen = replay(name)
    assert find_causes(seen, None) == [] and seen.step


@pytest.mark.parametrize("name", FAULTY)
def test_cause_and_line(name, monkeypatch):
    monkeypatch.chdir(PROGRAMS)
    seen, ((cause, file, line),) = replay(name), marked(name)
    suspect = suspect_of(seen, cause)
    place = seen.program.place(suspect.site)
    assert place.file == file and (place.line == line or cause == "dispatch-overhead")
    assert Trials(seen, None, print).enter(cause, suspect.rewrites), "it has a rewrite"


def test_a_loops_slices_are_not_a_second_cause():
    assert len(find_causes(replay("pairs"), None)) == 1


@pytest.mark.parametrize("line", [9, 10])
def test_the_line_of_a_loop_over_samples_does_not_depend_on_where_samples_fell(line):
    seen = replay("targets")
    site = Site(seen.program.script, line, 0, line, 0)
    seen.samples = [x._replace(stack=(site,)) if x.stack[-1].line in (9, 10) else x for x in seen.samples]
    assert CAUSES["per-sample-loop"].detect(seen).site.line == 9


@given(st.floats(0.7, 1.4))
def test_of_two_lines_that_cost_about_the_same_the_first_is_named(ratio):
    cheap, first, second = (Site("a.py", line) for line in (1, 2, 3))
    assert costliest([(second, ratio), (first, 1.0), (cheap, 0.1)]) == [first, second, cheap]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTY)
def test_a_rewrite_keeps_the_results(name, write, git_apply):
    """Real runs of a few passes, with no stopwatch."""
    if re.search("keras|tensorflow", files_of(name)[0].read_text()):
        importlib.util.find_spec("tensorflow") or pytest.skip("needs TensorFlow")
    shutil.copytree(PROGRAMS, Path.cwd(), dirs_exist_ok=True)
    seen, ((cause, _, _),) = replay(name, Path.cwd()), marked(name)
    with launcher(print) as runs:
        trials = Trials(seen, runs, print)
        trials.whole, trials.cut = True, 4
        trials.marker = 0 if cause == "per-sample-loop" else len(seen.pace.chain) - 1
        trials.run(trials.original)
        trials.original.runs *= 2
        entrants = trials.enter(cause, suspect_of(seen, cause).rewrites)
        passed = next((entrant for entrant in entrants if not (trials.check(entrant) or entrant.lost)), None)
    assert passed, [entrant.lost for entrant in entrants]
    assert bool(passed.rewrite.assumes) == (name in ("single_items", "vanishing")), "long runs get it too"
    edits = passed.rewrite.edits
    git_apply(seen.program.patch(edits))
    assert all(Path(path).read_text() == text for path, text in seen.program.edited(edits).items())


def test_a_copy_is_counted_once():
    assert "5,120,000 elements" in CAUSES["host-copy"].detect(replay("recopied")).evidence
