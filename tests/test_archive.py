import json
import shutil
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from speedgap.report import archive
from speedgap.report.records import FILE_NAME, parse_record
from speedgap.report.reproduce import Project

RELEASED = json.loads((Path(__file__).parent / "records" / "0.1.0.json").read_bytes())
NAME = RELEASED["name"]


def record(**changes):
    """Without figures, which take long to draw."""
    small = RELEASED | {"ladders": {}, "profiles": {}, "sweeps": {}, "comparisons": {}}
    return json.dumps(small | changes).encode()


def with_parameters(**changes):
    return record(parameters=RELEASED["parameters"] | changes)


def zipped(path, members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as packed:
        for name, content in members.items():
            packed.writestr(name, content)
    return path


def write_notebook(project, defaults):
    cell = {"cell_type": "code", "metadata": {"tags": ["parameters"]}, "source": defaults}
    (project.root / "notebooks").mkdir()
    (project.root / "notebooks" / f"{NAME}.ipynb").write_text(json.dumps({"cells": [cell]}))


def published(project):
    return [path.read_bytes() for path in project.figures.glob(f"*/*/{FILE_NAME}")]


def unpack(project, members):
    return archive.unpack_records(project, zipped(project.root / "runs.zip", members))


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, lambda _: None)
    project.store(parse_record(record(), "a test"), record())
    return project


def test_a_rerun_replaces_the_record_however_it_was_zipped(project):
    rerun = b"\xef\xbb\xbf" + record(date="2030-01-01")
    members = {"é.json/": "", "é.json/a.json": rerun, "copy.json": rerun, "__MACOSX/._a.json": "\0"}
    assert unpack(project, members) == {} and published(project) == [rerun]


@pytest.mark.parametrize(
    "members",
    [
        {"a.json": with_parameters(batch=1)},
        {"a.json": with_parameters(seconds=0.01)},
        {"a.json": with_parameters(sweep_widths=[20])},
        {"a.custom.json": record(date="2030-01-01")},
    ],
)
def test_a_run_with_other_parameters_is_kept_apart(project, members):
    unpack(project, members)
    assert published(project) == [record()]
    assert published(Project(project.reports / "custom" / "runs")) == list(members.values())


@pytest.mark.parametrize(("batch", "count"), [(7, 1), (4096, 0)])
def test_the_notebooks_defaults_decide_for_new_hardware(project, batch, count):
    shutil.rmtree(project.figures)
    write_notebook(project, "threads = None\nbatch: int = 7\nwidth = 4 * 5\nsweep_batches = (1, 2)")
    unpack(project, {"a.json": with_parameters(batch=batch, sweep_batches=[1, 2])})
    assert len(published(project)) == count


@pytest.mark.parametrize(
    ("parameters", "suffix"), [({"threads": 1}, ".json"), ({"data": "x"}, ".custom.json")]
)
def test_pack_marks_a_run_with_other_parameters(project, monkeypatch, parameters, suffix):
    write_notebook(project, "threads = None\ndata = None")
    monkeypatch.setattr(archive, "execute_as_script", lambda _, __, out, cwd: (out / FILE_NAME).touch())
    archive.pack_records(project, "", parameters, project.root / "runs.zip")
    with zipfile.ZipFile(project.root / "runs.zip") as packed:
        assert packed.namelist() == [NAME + suffix]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (record(name="other", answer=None), "did not finish"),
        (record(name="other", ladders={"a": {"timings": [], "threads": 1}}), "cannot be drawn"),
        (record(name="x" * 300), "cannot be drawn"),
        (record(date="2031-01-01"), "two runs"),
    ],
    ids=["unfinished", "empty figure", "long name", "twice"],
)
def test_one_bad_record_keeps_all_out(project, bad, cause):
    with pytest.raises(ValueError, match=cause):
        unpack(project, {"a.json": record(date="2030-01-01"), "b.json": bad})
    assert published(project) == [record()]


@pytest.mark.parametrize(("offset", "value", "cause"), [(8, 1, "password"), (10, 9, "usual compression")])
def test_a_zip_that_python_cannot_open_says_why(project, offset, value, cause):
    path = zipped(project.root / "runs.zip", {"a.json": record()})
    content = bytearray(path.read_bytes())
    content[content.rindex(b"PK\x01\x02") + offset] = value
    path.write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        archive.unpack_records(project, path)


@given(st.sampled_from([zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]), st.data())
def test_any_damage_to_a_zip_is_an_error_that_names_it(tmp_path, compression, data):
    path = zipped(tmp_path / "runs.zip", {"é.json": "[]"}, compression)
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"runs\.zip"):
        archive.unpack_records(Project(tmp_path), path)
