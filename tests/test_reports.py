"""Prose, tables, figures and pages, on made-up samples and stored records so that no test needs a clock."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.collections import PathCollection
from reports import (
    assert_prose_holds_however_times_fall,
    assert_sentences_agree,
    assert_tables_agree,
    assert_timed_once,
)

from speedgap.display import Table
from speedgap.report import markdown, pages, prose, summary, tables
from speedgap.report.changes import changes_between
from speedgap.report.document import Part, parts_of
from speedgap.report.figures import figures_of
from speedgap.report.passages import Passages, Vocabulary
from speedgap.report.records import FILE_NAME, Record, Sweep, load_record, save_record
from speedgap.report.reproduce import Project
from speedgap.report.runs import load_run
from speedgap.timing.ceilings import Ceilings
from speedgap.timing.machine import Machine
from speedgap.timing.results import Comparison, Timing

ROOT = Path(__file__).parent.parent
RELEASED = sorted(ROOT.glob("tests/records/*.json"))
PUBLISHED = sorted(ROOT.glob(f"figures/*/*/{FILE_NAME}"))
MACHINE = Machine("Some CPU", 2, 2, 8, "Linux x86_64", None, {"torch": "mkl"}, {"torch": "2.13"})


def timing(name, seconds, builds_on=None, framework="PyTorch", noise=0.01):
    samples = seconds * np.random.default_rng(len(name)).lognormal(0, noise, 12)
    return Timing(name, "verified", samples=tuple(samples), builds_on=builds_on, framework=framework)


def record_of(*timings, **fields):
    ladder = Comparison(timings, 2)
    fields = {"ladders": {"ladder": ladder}, "answer": summary.answer_from(ladder, "A cause")} | fields
    return Record("study", "A title", "2027-01-01", MACHINE, {}, Ceilings({}, {}), **fields)


@given(st.lists(st.floats(1e-8, 100), min_size=3, max_size=3), st.floats(0, 0.5))
def test_every_ratio_is_the_quotient_of_the_times_beside_it(seconds, noise):
    names = ("a", "bb", "ccc")
    record = record_of(*map(timing, names, seconds, (None, None, "bb"), ["PyTorch"] * 3, [noise] * 3))
    ladder, words = record.ladders["ladder"], Vocabulary(record)
    sentences = [prose.versus(ladder, "bb"), words.against("ccc", "a", "it"), words.change("bb", "ccc")]
    assert_sentences_agree(" ".join([*sentences, *summary.summary(record), figures_of(record)["ladder"].alt]))
    assert assert_tables_agree(tables.timings_table(ladder, "")._repr_markdown_()) >= 2
    sweep = Sweep("size", {1: ladder}, ("ccc", "a"))
    assert assert_tables_agree(tables.sweep_table(sweep, "")._repr_markdown_()) == 1


def test_the_calculator_itself_objects():
    for text in ("falls from 13.2 s to 1.27 s, 12.7 times faster", "It is 2.0 times faster."):
        with pytest.raises(AssertionError):
            assert_sentences_agree(text)


def test_a_tie_is_never_the_fix():
    tied = record_of(timing("posted", 1), timing("noisy", 0.7, noise=1.5))
    assert summary.summary(tied)[1:] == ["No change to the code itself was clearly faster.", ""]
    ladder = record_of(timing("posted", 1), timing("fix", 0.5), timing("extra", 0.497, "fix")).ladders[
        "ladder"
    ]
    assert prose.best_fix(ladder).name == "fix"


def test_a_plain_function_is_a_fix_and_another_framework_is_not():
    record = record_of(timing("posted", 1), timing("plain", 0.5), timing("jax", 0.1, framework="JAX"))
    assert "“plain”" in summary.summary(record)[1] and "slower than jax" in record.answer.rival


def test_figures_show_every_sample():
    record = record_of(timing("posted", 1), timing("slow", 30), Timing("broken", "failed"))
    drawing = figures_of(record)["ladder"]
    dots = [x for x in drawing.draw("").collections if isinstance(x, PathCollection)]
    assert [len(x.get_offsets()) for x in dots] == [12, 12] and "broken, failed" in drawing.alt


def test_wording_is_mended_without_measuring_again(tmp_path):
    (source := tmp_path / "notebooks/prose/study.md.j2").parent.mkdir(parents=True)
    (readme := tmp_path / "README.md").write_text("<!-- results --><!-- /results -->")
    record = record_of(
        timing("a", 2, noise=0), timing("b", 1, noise=0), passages={"answer": "Old.", "fix": "Old."}
    )
    save_record(record, tmp_path / FILE_NAME)
    project = Project(tmp_path)
    project.store(record, (tmp_path / FILE_NAME).read_bytes(), [Part("# Kept"), Part(passage="answer")])
    words = '\nA step\n{% if true %}\n{{ change("a", "b") }}.\n{% endif %}\n'
    source.write_text("".join(f"{{% block {name} %}}{words}{{% endblock %}}" for name in record.passages))
    assert project.redraw() == {}
    (answer,) = tmp_path.glob("figures/*/*/README.md")
    for page in (answer, readme, tmp_path / "reports/index.html"):
        text = page.read_text(encoding="utf-8")
        assert "A step falls from 2.00 s to 1.00 s, 2.0 times faster." in text and "Old." not in text
    assert answer.read_text(encoding="utf-8").startswith("# Kept")
    source.write_text("{% block answer %}{{ profiles.newer.calls }}{% endblock %}")
    assert Passages(tmp_path / "notebooks", "study").reworded(record) == record


def test_a_strangers_words_stay_text(tmp_path):
    hostile = "<script>x</script> [a](http://example.com) ![b](c) | *d*"
    record = record_of(timing("a", 2), timing(hostile, 1), passages={"cause": hostile})
    save_record(record, tmp_path / "figures/study/m" / FILE_NAME)
    Project(tmp_path).redraw()
    index = (tmp_path / "reports/index.html").read_text(encoding="utf-8")
    assert "<script>" not in index and 'href="http' not in index and "&lt;script&gt;" in index
    assert hostile not in markdown.results_table({Path("figures/study/m"): record})
    assert Table(["h"], [["a|b"]])._repr_markdown_().endswith(r"| a\|b |")


def test_a_page_has_contents_and_leaves_out_machinery(tmp_path):
    bs4 = pytest.importorskip("bs4")

    def cell(source, *tags, kind="code", outputs=()):
        return {"cell_type": kind, "source": source, "metadata": {"tags": tags}, "outputs": outputs}

    streams = [("stdout", "one\n"), ("stderr", "a library's log\n"), ("stdout", "``` <b>two</b>\n")]
    cells = [
        cell("# Title\n\n## First\n\n[on](#What's-next?)\n\n## What's next?", kind="markdown"),
        cell("size = 1", "parameters"),
        cell("secret = 1", "injected-parameters"),
        cell("hidden()", "prose", outputs=[{"name": name, "text": text} for name, text in streams]),
        cell("cuda()", "gpu"),
        cell("# The rivals\nrivals()", "folded"),
    ]
    (executed := tmp_path / "a.ipynb").write_text(json.dumps({"cells": cells}))
    parts, record = parts_of(executed, on_gpu=False), record_of(timing("a", 1))
    page = bs4.BeautifulSoup(pages.notebook_page(parts, record, tmp_path, "index.html"), "html.parser")
    assert [link.text for link in page.select("nav a")] == ["First", "What's next?"]
    assert [x.text.split()[-1] for x in page.select("details pre")] == ["rivals()", "1"]
    assert page.select("pre")[0].text.strip() == "one\n``` <b>two</b>"
    assert not any(word in page.main.text for word in ("secret", "hidden", "cuda", "log"))
    markdown.write_answer(tmp_path, record, parts)
    assert "[on](#whats-next)" in (tmp_path / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_a_released_record_opens_whole_draws_and_compares(path, tmp_path):
    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old

    record, folder = load_record(path), tmp_path / "figures/a/b"
    save_record(record, folder / FILE_NAME)
    assert holds(json.loads((folder / FILE_NAME).read_bytes()), json.loads(path.read_bytes()))
    assert not changes_between(load_run(path), load_run(folder / FILE_NAME), 0.1).regressions
    shutil.copytree(ROOT / "notebooks/prose", tmp_path / "notebooks/prose")
    assert Project(tmp_path).redraw() == {}
    assert {file.stem for file in folder.glob("*.png")} == {*record.ladders, *record.sweeps, *record.profiles}
    answer = (folder / "README.md").read_text(encoding="utf-8")
    assert assert_sentences_agree(answer) and assert_tables_agree(answer)


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: f"{path.parts[-3]}-{path.parts[-2][:6]}")
def test_a_published_answer_agrees_with_itself(path):
    record, answer = load_record(path), path.with_name("README.md").read_text(encoding="utf-8")
    assert assert_tables_agree(answer)
    if not record.example:  # the tour quotes other programs' output
        assert assert_sentences_agree(answer)
    if "reproduction" in record.passages:
        assert_timed_once(record)
        assert_prose_holds_however_times_fall(ROOT / "notebooks", record)


def test_the_readme_agrees_with_the_stored_records():
    records = {path.parent: load_record(path) for path in PUBLISHED}
    reworded = {folder: Passages(ROOT / "notebooks", x.name).reworded(x) for folder, x in records.items()}
    table = markdown.results_table(reworded)
    assert table in (ROOT / "README.md").read_text(encoding="utf-8") and assert_sentences_agree(table)
