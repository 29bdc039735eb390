import json
import signal
import subprocess
import sys
import time
import zipfile
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from speedgap.cli import app
from speedgap.report.execution import parse_parameters
from speedgap.report.records import FILE_NAME, load_record, save_record

nbformat = pytest.importorskip("nbformat")
pytest.importorskip("papermill")

WORKING = """
from speedgap.report.study import Study
study = Study({name!r}, "<b>Title</b> | x", device="cpu", threads=1, seed=0, seconds=0.01, size=size)
study.conclude(study.ladder("ladder", {{"a $": lambda: size}}), cause="<script>", explanation="")
"""


def write_notebook(root, name, body=WORKING):
    cells = [nbformat.v4.new_code_cell("size = 1  # a = b", metadata={"tags": ["parameters"]})]
    cells.append(nbformat.v4.new_code_cell(body.format(name=name)))
    (root / "notebooks").mkdir(exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=cells), root / "notebooks" / f"{name}.ipynb")


def speedgap(root, *arguments):
    return CliRunner().invoke(app, [*arguments, "--root", str(root)])


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("é project")
    (root / "README.md").write_text("before\n<!-- results -->old<!-- /results -->\nafter\n")
    write_notebook(root, "01_broken", "1 / 0")
    write_notebook(root, "02_good")
    good = root / "notebooks" / "02_good.ipynb"
    good.write_bytes(b"\xef\xbb\xbf" + good.read_bytes().replace(b"\n", b"\r\n"))
    return root, speedgap(root, "reproduce")


@pytest.fixture
def root(first_run, tmp_path):
    import shutil

    return shutil.copytree(first_run[0], tmp_path / "copy")


def test_a_failure_is_named_and_the_others_still_run(first_run):
    root, result = first_run
    assert result.exit_code == 1
    assert "FAILED 01_broken: cell 2 (1 / 0): ZeroDivisionError: division by zero" in result.output
    index, readme = (root / "reports/index.html").read_text(), (root / "README.md").read_text()
    assert 'href="02_good.html"' in index and "01_broken failed" in index
    assert "<script>" not in index and r"\<script\>" in readme
    (answer,) = root.glob("figures/02_good/*/README.md")
    assert f"]({answer.relative_to(root).as_posix()})" in readme and "](ladder.png)" in answer.read_text()
    assert readme.startswith("before\n") and readme.endswith("after\n") and "old" not in readme


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "cause"), [("raise KeyError('x')", "KeyError"), ("import os; os._exit(1)", "kernel died")]
)
def test_earlier_figures_survive_a_failure(root, body, cause):
    before = files(root / "figures")
    write_notebook(root, "02_good", body)
    result = speedgap(root, "reproduce", "2")
    assert result.exit_code == 1 and cause in result.output and "cell 2" in result.output
    assert files(root / "figures") == before and (root / "reports/02_good.html").exists()


@pytest.mark.slow
def test_ctrl_c_keeps_the_figures_and_leaves_no_kernel(root):
    before, marker = files(root / "figures"), root / "pid"
    write_notebook(
        root,
        "02_good",
        "import os, time; open('p', 'w').write(str(os.getpid())); os.rename('p', 'pid'); time.sleep(99)",
    )
    with subprocess.Popen([sys.executable, "-m", "speedgap", "reproduce", "02"], cwd=root) as run:
        while not marker.exists() and run.poll() is None:
            time.sleep(0.05)
        kernel = psutil.Process(int(marker.read_text()))
        run.send_signal(signal.SIGINT)
    assert run.returncode == 130 and files(root / "figures") == before
    psutil.wait_procs([kernel], timeout=3)
    assert not kernel.is_running() or kernel.status() == psutil.STATUS_ZOMBIE


def test_a_teammates_record_is_redrawn_beside_ours(root):
    (ours,) = root.glob(f"figures/*/*/{FILE_NAME}")
    record = load_record(ours)
    theirs = replace(record, machine=replace(record.machine, processor="Other CPU"))
    folder = ours.parent.with_name(theirs.machine.name)
    save_record(theirs, folder / FILE_NAME)
    assert load_record(folder / FILE_NAME) == theirs
    assert speedgap(root, "redraw").exit_code == 0 and (folder / "ladder.png").exists()
    for page in ("README.md", "reports/index.html"):
        assert all(r.machine.label in (root / page).read_text() for r in (record, theirs))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:50], "not whole JSON"),
        (lambda text: "[1]", "not a speedgap record"),
        (lambda text: json.dumps(json.loads(text) | {"format": 99}), "format 99"),
        (lambda text: text.replace('"ladder"', '"../ladder"'), "ladders"),
    ],
)
def test_a_bad_record_is_named_and_kept(root, damage, message):
    (path,) = root.glob(f"figures/*/*/{FILE_NAME}")
    path.write_text(damaged := damage(path.read_text()))
    result = speedgap(root, "redraw")
    assert result.exit_code == 1 and message in result.output and path.read_text() == damaged


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["09"], "no notebook starts with '09'"),
        (["02", "--params", "a=1"], "no parameter 'a'"),
        (["--params", "size"], "name=value"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(root, arguments, message):
    result = speedgap(root, "reproduce", *arguments)
    assert result.exit_code == 2 and message in result.output


def test_parameters_are_literals_or_text():
    assert parse_parameters(["a=1", "b=[1,2]", "c=my file=1.mat"]) == {
        "a": 1,
        "b": [1, 2],
        "c": "my file=1.mat",
    }


@pytest.mark.slow
def test_records_travel_in_an_archive_and_show_beside_a_later_run(root, tmp_path):
    archive = tmp_path / "records.zip"
    result = speedgap(root, "pack", "--archive", str(archive))
    assert result.exit_code == 1 and "ZeroDivisionError" in result.output
    assert "exists already" in speedgap(root, "pack", "--archive", str(archive)).output
    with zipfile.ZipFile(archive) as packed:
        record = json.loads(packed.read("02_good.json"))
    record["machine"]["gpu"], record["findings"] = "<i>Some GPU</i>", ["<script>idle</script>"]
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr("../../anywhere.json", json.dumps(record))
    assert speedgap(root, "unpack", str(archive)).exit_code == 0
    speedgap(root, "reproduce", "02")
    assert len(list(root.glob(f"figures/02_good/*/{FILE_NAME}"))) == 2
    for page in ("02_good.html", "index.html"):
        text = (root / "reports" / page).read_text()
        assert "&lt;i&gt;Some GPU" in text and "&lt;script&gt;idle" in text and "<script>idle" not in text


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "cannot be read as an archive"),
        (lambda path: path.unlink(), "cannot be read as an archive"),
        (lambda path: zipfile.ZipFile(path, "w").close(), "holds no record"),
        (lambda path: zipfile.ZipFile(path, "a").writestr("b.json", "[]"), "not a speedgap record"),
    ],
)
def test_a_bad_archive_stores_nothing(first_run, tmp_path, spoil, cause):
    with zipfile.ZipFile(archive := tmp_path / "records.zip", "w") as packed:
        packed.write(next(first_run[0].glob(f"figures/*/*/{FILE_NAME}")), "a.json")
    spoil(archive)
    result = speedgap(tmp_path, "unpack", str(archive))
    assert result.exit_code == 2 and cause in result.output and not (tmp_path / "figures").exists()


@pytest.mark.slow
def test_a_notebook_from_the_released_template_runs_without_a_product_or_a_marked_fix(tmp_path):
    source = (Path(__file__).parent / "released/mine.ipynb").read_text(encoding="utf-8")
    for old, new in (
        ("torch.nn.Linear(width, width), ", ""),
        (r"Variant(batched).on(\"original\")", "batched"),
    ):
        assert old in source
        source = source.replace(old, new)
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "notebooks/mine.ipynb").write_text(source, encoding="utf-8")
    assert speedgap(tmp_path, "reproduce", "--params", "seconds=0.01").exit_code == 0
    (path,) = tmp_path.glob(f"reports/custom/*/mine/{FILE_NAME}")
    assert load_record(path).ladders["ladder"]["batched"].status == "verified"
