"""Runs each notebook small, in a scratch folder, and reads its record, its page and its Markdown."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest
from reports import (
    assert_prose_holds_however_times_fall,
    assert_sentences_agree,
    assert_tables_agree,
    assert_timed_once,
)

from speedgap.report.records import FILE_NAME, load_record
from speedgap.report.reproduce import Project

pytest.importorskip("papermill")
BeautifulSoup = pytest.importorskip("bs4").BeautifulSoup
FOLDER = Path(__file__).parent.parent / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
QUESTIONS = [path for path in NOTEBOOKS if path.name < "06"]
SMALL = {
    "01": {"batch": 8, "sweep_batches": [2]},
    "02": {"width": 6, "reply_width": 30, "batch": 16, "sweep_widths": [12], "sweep_batches": [4]},
    "03": {"batch": 3, "hidden": 12, "length": 4, "sweep_hidden": [4]},
    "04": {"count": 4, "sweep_counts": [1]},
    "05": {"batch": 10, "large_batch": 50, "sweep_batches": [4]},
    "06": {"steps": 40, "try_fixes": False, "sweep_batches": [2, 8]},
}
WRONG_ON_PURPOSE = {"the posted label", "zero_grad before step"}
UNCHECKABLE = {"parts", "sampling", "pruning"}
each_question = pytest.mark.parametrize("notebook", QUESTIONS, ids=lambda path: path.stem)


def script_of(notebook):
    return FOLDER / "fixes" / f"{notebook.stem}.py"


def without(modules, folder):
    """A folder for PYTHONPATH, with which `modules` are not installed."""
    (absent := folder / "absent").mkdir()
    for module in modules:
        (absent / f"{module}.py").write_text(f"raise ModuleNotFoundError(name={module!r})")
    return str(absent)


def run(notebook, root, **parameters):
    shutil.copytree(FOLDER, root / "notebooks")
    parameters |= {"seconds": 0.01, **SMALL[notebook.name[:2]]}
    assert Project(root).reproduce(notebook.stem, parameters) == {}
    assert not (root / "figures").exists(), "a run with other sizes must not be published"
    (path,) = root.glob(f"reports/custom/*/*/{FILE_NAME}")
    record, folder = load_record(path), path.parent
    html, answer = (
        x.read_text(encoding="utf-8") for x in (folder.with_suffix(".html"), folder / "README.md")
    )
    assert str(root) not in html + answer + path.read_text(encoding="utf-8")
    assert_usable(page := BeautifulSoup(html, "html.parser"), answer, folder)
    assert assert_tables_agree(answer) and record.machine.label in answer
    if not record.example:
        assert_sentences_agree(answer)
        assert_timed_once(record)
        assert_prose_holds_however_times_fall(FOLDER, record)
        assert_readable(page)
        assert script_of(notebook).read_text(encoding="utf-8") in answer
        assert "](#The-fix-to-paste)" in record.passages["answer"]
    return record, answer


def assert_usable(page, answer, folder):
    anchors = {unquote(element["id"]) for element in page.select("[id]")}
    links = [unquote(link["href"]) for link in page.select("main a") if not link["href"].startswith("http")]
    assert all(link[1:] in anchors if link[0] == "#" else (folder.parent / link).exists() for link in links)
    assert len(page.select("nav a")) == len(page.select("h2")) > 3
    assert all(x["src"].startswith("data:") and len(x["alt"]) > 60 for x in page.select("[src]"))
    headings = {
        re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in re.findall("(?m)^#+ (.*)", answer.lower())
    }
    assert set(re.findall(r"\]\(#(.*?)\)", answer)) <= headings
    assert all((folder / file).stat().st_size > 5000 for file in re.findall(r"\]\((\w+\.png)\)", answer))


def assert_readable(page):
    assert all(table.find_parent("figure").figcaption for table in page.select("table"))
    assert not page.select("pre code.language-text, .hl-text"), "something was printed"
    for code in page.select("pre"):
        code.decompose()
    text = page.main.get_text(" ")
    assert text.count("is this project's compiler") == 1
    unfinished = "Run all cells|appears once|unknown time|not comparable|could not be|did not compile"
    assert not re.search(rf"`|\*\*|\brung|\bladder|\bstock\b|{unfinished}", text)
    assert all(re.search(r"[.?:]\W*$", p.text) for p in page.select("main p") if not p.find_parent("figure"))


@pytest.mark.slow
@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(notebook, tmp_path, monkeypatch):
    if not notebook.name.startswith("05"):  # torch.compile is slow, and only there can it change the noise
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    record, _ = run(notebook, tmp_path)
    for key, comparison in record.all_comparisons().items():
        for timing in comparison.timings:
            expected = "unchecked" if key in UNCHECKABLE else "verified"
            assert timing.status == ("wrong" if timing.name in WRONG_ON_PURPOSE else expected), (key, timing)
    assert "speedgap" in {timing.framework for timing in record.ladders["ladder"].timings}
    assert all("GPU" in what or "Lua Torch" in what for what in record.left_out)
    if not record.example:  # the sweep's point at the post's size is the report's own measurement
        first = next(iter(record.ladders.values()))["fixed script"]
        assert first in [point["fixed script"] for point in record.sweeps["sweep"].points.values()]
    if notebook.name.startswith("01"):
        assert record.works["PyTorch"].matrix_flops == record.works["TensorFlow"].matrix_flops
        assert record.facts["matched Keras Adam error"] < 1e-4 < record.facts["stock Keras Adam error"]
    if notebook.name.startswith("03") and "Lua Torch" in record.machine.versions:
        assert "we ran the same cell in Lua Torch" in record.passages["answer"]
    if notebook.name.startswith("04"):
        assert round(record.facts["forward work ratio"], 1) == 26.9
        assert "tf.function at stride 1, 32 at a time" in record.ladders["ladder"]
    if notebook.name.startswith("05"):
        assert record.works["needed"].matrix_flops < record.works["as posted"].matrix_flops


@pytest.mark.slow
@each_question
def test_notebook_without_peers_or_a_gpu(notebook, tmp_path, monkeypatch):
    peers = ("tensorflow", "tensorflow_probability", "keras", "jax", "onnxruntime")
    monkeypatch.setenv("PYTHONPATH", without(peers, tmp_path))
    monkeypatch.setenv("SPEEDGAP_LUA_TORCH", str(tmp_path / "no-lua"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    record, answer = run(notebook, tmp_path, device="cuda")
    frameworks = {t.framework for each in record.all_comparisons().values() for t in each.timings}
    assert not frameworks & {"TensorFlow", "JAX", "ONNX Runtime", "Lua Torch"}
    assert "which is not installed" in answer and "there is no GPU" in answer


@pytest.mark.slow
@each_question
def test_the_fix_runs_with_pytorch_alone_and_prints_the_same_with_speedgap(notebook, tmp_path):
    def numbers_printed(*options, **environment):
        command = [sys.executable, shutil.copy(script_of(notebook), tmp_path), *options]
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
        printed = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
        )
        return [float(number) for number in re.findall(r"(\S+) (?:after|from|over) ", printed.stdout)]

    alone = numbers_printed(PYTHONPATH=without(["speedgap"], tmp_path))
    assert alone and numbers_printed("--accelerate") == pytest.approx(alone, rel=0.02, abs=1e-3)


@pytest.mark.slow
def test_a_cell_stopped_during_an_import_leaves_a_usable_kernel(tmp_path):
    from jupyter_client.manager import start_new_kernel

    (tmp_path / "large.py").write_text(
        "import builtins, signal, time\n"
        "assert not hasattr(builtins, 'registered'), 'imported twice'\n"
        "builtins.registered = True\n"
        "signal.raise_signal(signal.SIGINT)\n"
        "time.sleep(0.2)\n"
    )
    cells = [
        "from speedgap.report.study import Study\n"
        "study = Study('s', 's', device='cpu', threads=1, seed=0, seconds=0.01)",
        "import large\nwhile True: pass",
        "import large\nassert study.measure('again', {'a': lambda: 1})['a'].samples",
    ]
    manager, client = start_new_kernel(cwd=tmp_path)
    try:
        replies = [client.execute_interactive(cell, stop_on_error=False, timeout=120) for cell in cells]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert [reply["content"].get("ename") for reply in replies] == [None, "KeyboardInterrupt", None]


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_committed_clean_with_one_parameters_cell(notebook):
    cells = json.loads(notebook.read_bytes())["cells"]
    assert not any(cell.get("outputs") for cell in cells)
    assert sum("parameters" in cell["metadata"].get("tags", ()) for cell in cells) == 1


@each_question
def test_the_prose_names_only_variants_that_the_notebook_has(notebook):
    """A misspelt name would quietly pick the wrong sentence."""
    source = "".join(line for cell in json.loads(notebook.read_bytes())["cells"] for line in cell["source"])
    words = (FOLDER / "prose" / f"{notebook.stem}.md.j2").read_text(encoding="utf-8")
    calls = re.findall(r"\b(?:has|faster|fastest|change|time|part)\(([^()]*)\)", words)
    names = {name for call in calls for name in re.findall('"(.*?)"', call)}
    assert names and [name for name in names if f'"{name}"' not in source] == []
