"""Runs each notebook small, in a scratch folder, and asserts on its record."""

import json
import re
import shutil
from pathlib import Path

import pytest

from speedgap.report.markdown import results_table
from speedgap.report.records import FILE_NAME, load_record
from speedgap.report.reproduce import Project

pytest.importorskip("papermill")
ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
QUESTIONS = [path for path in NOTEBOOKS if path.name < "06"]
SMALL = {
    "01": {"batch": 8, "sweep_batches": [2, 8]},
    "02": {"width": 6, "reply_width": 30, "batch": 16, "sweep_widths": [6, 12], "sweep_batches": [1, 4]},
    "03": {"batch": 3, "hidden": 12, "length": 4, "sweep_hidden": [4, 12]},
    "04": {"count": 4, "sweep_counts": [1, 4]},
    "05": {"batch": 10, "large_batch": 50, "sweep_batches": [4, 10]},
    "06": {"steps": 40, "try_fixes": False, "sweep_batches": [2, 8]},
}
WRONG_ON_PURPOSE = {"the posted label", "zero_grad before step", "tf.function, returning nothing"}
UNCHECKABLE = {"parts", "sampling"}


def run(notebook, folder, **parameters):
    (folder / "notebooks").mkdir()
    shutil.copy(notebook, folder / "notebooks")
    parameters |= {"seconds": 0.01, **SMALL.get(notebook.name[:2], {})}
    assert Project(folder).reproduce(parameters=parameters) == {}
    assert not (folder / "figures").exists(), "a run with other sizes must not be published"
    (path,) = folder.glob(f"reports/custom/*/*/{FILE_NAME}")
    return load_record(path), path.parent, path.parent.with_suffix(".html").read_text()


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(notebook, tmp_path):
    record, folder, page = run(notebook, tmp_path)
    for key, comparison in record.all_comparisons().items():
        for timing in comparison.timings:
            allowed = {"unchecked"} if key in UNCHECKABLE else {"verified", "changes_results"}
            assert timing.status in ({"wrong"} if timing.name in WRONG_ON_PURPOSE else allowed), (key, timing)
            assert len(timing.samples) >= 3
    assert all((folder / f"{key}.png").stat().st_size > 5000 for key in ("ladder", "profile", "sweep"))
    assert "speedgap" in {timing.framework for timing in record.ladders["ladder"].timings}
    assert "runs eagerly, because it" not in page and "compiler failed" not in page
    assert all("GPU" in what for what in record.left_out)
    assert record.answer.best.seconds <= record.answer.stock.seconds and record.machine.label in page
    assert "Run all cells" not in page and "could not be compared" not in page
    assert not re.search(r"<(script|link|img|iframe)[^>]*(src|href)=\"(?!data:)", page)
    assert str(tmp_path) not in page and str(tmp_path) not in (folder / FILE_NAME).read_text()
    if notebook.name.startswith("01"):
        assert record.works["PyTorch"].matrix_flops == record.works["TensorFlow"].matrix_flops
        assert record.facts["matched Keras Adam error"] < 1e-4 < record.facts["stock Keras Adam error"]
    if notebook.name.startswith("04"):
        assert round(record.facts["forward work ratio"], 1) == 26.9
        assert record.ladders["ladder"]["stride 2"].status == "changes_results"
        assert record.ladders["strided_ladder"]["tf.function"].status == "verified"
    if notebook.name.startswith("05"):
        assert record.works["needed"].matrix_flops < record.works["as posted"].matrix_flops


@pytest.mark.parametrize("notebook", QUESTIONS, ids=lambda path: path.stem)
def test_notebook_without_peers_or_a_gpu(notebook, tmp_path, monkeypatch):
    (tmp_path / "absent").mkdir()
    for module in ("tensorflow", "tensorflow_probability", "keras", "jax", "onnxruntime"):
        (tmp_path / "absent" / f"{module}.py").write_text(f"raise ModuleNotFoundError(name={module!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "absent"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    record, _, page = run(notebook, tmp_path, device="cuda")
    frameworks = {t.framework for each in record.all_comparisons().values() for t in each.timings}
    assert not frameworks & {"TensorFlow", "JAX", "ONNX Runtime"}
    assert "needs JAX, which is not installed" in page and "there is no GPU" in page


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_committed_clean_with_one_parameters_cell(notebook):
    cells = json.loads(notebook.read_text())["cells"]
    assert not any(cell.get("outputs") for cell in cells)
    assert sum("parameters" in cell["metadata"].get("tags", ()) for cell in cells) == 1


def test_the_readme_agrees_with_the_stored_records():
    records = {path.parent: load_record(path) for path in sorted(ROOT.glob(f"figures/*/*/{FILE_NAME}"))}
    assert records and results_table(records) in (ROOT / "README.md").read_text()
