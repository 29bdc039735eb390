"""Each program in programs/ marks its culprit line with the cause's id. None of this asserts on a time."""

import contextlib
import importlib.util
import re
import shutil
from pathlib import Path

import pytest

from speedgap.diagnosis.causes import all_causes
from speedgap.diagnosis.diagnose import find_causes, watch
from speedgap.diagnosis.launch import launcher
from speedgap.diagnosis.program import Program
from speedgap.diagnosis.trials import Trials
from speedgap.diagnosis.verification import verify

PROGRAMS = Path(__file__).parent / "programs"
CAUSES = {cause.id: cause for cause in all_causes()}
# Whether these cost anything depends on the processor, so only their suspicion is tested.
BY_MACHINE = {"threads", "denormals", "float64", "half-on-cpu"}


def marked(script):
    files = (
        [script, *(PROGRAMS / "package").glob("*.py")] if "from package" in script.read_text() else [script]
    )
    lines = [(file, n, line) for file in files for n, line in enumerate(file.read_text().split("\n"), 1)]
    marks = [(re.search(r"  # ([\w-]+)", line), file, n) for file, n, line in lines]
    return [(mark[1], str(file.relative_to(PROGRAMS)), n) for mark, file, n in marks if mark]


def test_every_cause_has_a_program_and_a_page():
    assert {mark[0] for script in PROGRAMS.glob("*.py") for mark in marked(script)} == set(CAUSES)
    page = (PROGRAMS.parents[2] / "docs" / "causes.md").read_text()
    assert len(CAUSES) == 20 and all(f"`{name}`" in page for name in CAUSES)


@pytest.mark.parametrize("script", sorted(PROGRAMS.glob("*.py")), ids=lambda path: path.stem)
def test_cause_line_and_fix(script, write, git_apply):
    if re.search("keras|tensorflow", script.read_text()) and not importlib.util.find_spec("tensorflow"):
        pytest.skip("needs TensorFlow")
    shutil.copytree(PROGRAMS, Path.cwd(), dirs_exist_ok=True)
    program = Program.load(Path(script.name))
    with launcher(print) as runs:
        seen = watch(program, runs, seconds=1.5)
        if not marked(script):
            assert find_causes(seen, None) == [] and seen.step
            return
        ((cause, file, line),) = marked(script)
        if cause in BY_MACHINE:
            suspect = CAUSES[cause].detect(seen)
        else:
            found = find_causes(seen, None)
            finding, suspect = found[0]
            assert finding.cause == cause and finding.evidence
            assert script.stem != "pairs" or len(found) == 1, "the loop's slices are not a second cause"
        place = program.place(suspect.site)
        assert place.file == file and (place.line == line or cause == "dispatch-overhead")
        rewrite = first_that_works(Trials(seen, runs, print), cause, suspect.rewrites)
    git_apply(program.patch(rewrite.edits))
    assert all(Path(path).read_text() == text for path, text in program.edited(rewrite.edits).items())


def first_that_works(trials, cause, rewrites):
    """Four passes are enough to show whether a rewrite keeps the results."""
    trials.whole, trials.cut, trials.marker = False, 4, len(trials.seen.pace.chain) - 1
    if cause == "per-sample-loop":
        trials.marker = 0
    trials.run(trials.original)
    verdicts = []
    for entrant in trials.enter(cause, rewrites):
        trials.run(entrant)
        with contextlib.suppress(IndexError):
            verdicts.append(verdict := verify(entrant.runs[0], *trials.original.runs * 2))
            if verdict.same or (entrant.rewrite.changes_results and verdict.difference is not None):
                return entrant.rewrite
    pytest.fail(f"no rewrite worked: {verdicts} {[entrant.lost for entrant in trials.entrants]}")
