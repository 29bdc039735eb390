"""What a diagnosis shows, as text, as a page and as JSON."""

import ast
import json
from dataclasses import replace
from pathlib import Path

import pytest

from speedgap.diagnosis.program import Place, Program
from speedgap.diagnosis.results import Diagnosis, Fix, Step
from speedgap.diagnosis.source import find
from speedgap.report.runs import load_run
from speedgap.timing.machine import describe_machine

PRIVATE = ("other cell", "an output", "some metadata")
LOOP = "import gc\nfor i in range(60):\n    gc.collect()\n    i += 1"


@pytest.fixture(scope="module")
def empty():
    step = Step(Place("a.py", 2), 0.01, 100, 100, None, None, (0.01, 0.011, 0.012))
    machine = describe_machine(1, "cpu")
    return Diagnosis("a.py", 1.1, True, step, {}, [], 0, [], [], "", [], "overlay", [], False, machine, {})


def fixed(empty, path):
    program = Program.load(path)
    source = program.source(program.script)
    edits = [source.remove(find(source.tree, ast.For)[0].body[0])]
    shown = program.public_patch(edits), program.changed_lines(edits)
    fix = Fix("gc-in-loop", "drop the call", 2, 1.9, 2.1, True, False, 0, "identical", False, *shown)
    return replace(empty, fixes=[fix], patch=program.patch(edits), public_patch=shown[0])


@pytest.mark.parametrize("as_lines", [True, False])
@pytest.mark.parametrize("layout", [{"separators": (",", ":")}, {"indent": 1}], ids=["one line", "indented"])
def test_only_a_notebooks_changed_code_is_shown(empty, write, git_apply, layout, as_lines):
    def cell(text):
        source = text.splitlines(True) if as_lines else text
        return {"cell_type": "code", "outputs": [PRIVATE[1]], "source": source, "metadata": PRIVATE[2]}

    book = {"cells": [cell(f"x = {PRIVATE[0]!r}"), cell(LOOP)], "nbformat": 4}
    report = fixed(empty, path := write("a.ipynb", json.dumps(book, **layout).encode()))
    for text in (repr(report), report.html(), report.json()):
        assert "gc.collect()" in text and not [secret for secret in PRIVATE if secret in text]
    assert "range(60)" not in repr(report) + report.html()
    assert (json.loads(report.json())["patch"] == report.patch) == (as_lines and "indent" in layout)
    git_apply(report.patch)
    book["cells"][1] = cell(LOOP.replace("    gc.collect()\n", ""))
    assert json.loads(path.read_text()) == book


def test_a_scripts_json_holds_a_patch_that_applies(empty, write, git_apply):
    report = fixed(empty, path := write("a.py", f"KEY = {PRIVATE[0]!r}\n{LOOP}"))
    assert PRIVATE[0] not in report.json() and "range(60)" not in repr(report)
    git_apply(json.loads(report.json())["patch"])
    assert "gc.collect" not in path.read_text()


def test_a_diagnosis_of_format_1_opens_without_the_newer_fields(empty, write):
    content = json.loads(fixed(empty, write("a.py", LOOP)).json())
    del content["fixes"][0]["changed_lines"], content["fixes"][0]["checked_steps"]
    assert content["format"] == 1 and "public_patch" not in content
    assert load_run(Path(write("old.json", json.dumps(content)))).comparisons["script"]


def test_a_steps_time_is_not_given_for_passes_that_were_cheaper(empty):
    assert "later half" not in repr(empty)
    assert "later half" in " ".join(repr(replace(empty, seconds=0.6)).split())


@pytest.mark.parametrize(("floor", "words"), [(0.001, "10× over that floor"), (2e-9, "too little to matter")])
def test_a_floor_is_named_only_where_it_means_something(empty, floor, words):
    assert words in " ".join(repr(replace(empty, step=replace(empty.step, floor_seconds=floor))).split())
