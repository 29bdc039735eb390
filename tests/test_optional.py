import subprocess
import sys

import pytest
from typer.testing import CliRunner

import speedgap
from speedgap.cli import app


def test_a_missing_extra_gets_one_line(monkeypatch, tmp_path):
    for module in ("papermill", "tensorflow", "keras", "snakeviz"):
        monkeypatch.setitem(sys.modules, module, None)
    result = CliRunner().invoke(app, ["reproduce", "--root", str(tmp_path)])
    assert result.exit_code == 2 and result.stderr.endswith("installed: pip install 'speedgap[notebooks]'\n")
    for call in (speedgap.keras_adam, lambda: speedgap.profile(int, "tensorflow")):
        with pytest.raises(ModuleNotFoundError, match=r"pip install 'speedgap\[tensorflow\]'"):
            call()
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'speedgap\[notebooks\]'"):
        speedgap.profile(int, calls=1, path=tmp_path / "profile").snakeviz()


@pytest.mark.slow
def test_a_missing_compiler_gets_one_line(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    code = (
        "import torch, speedgap; f = torch.compile(lambda x: x.sin() + 1)\n"
        "print(speedgap.compare({'compiled': lambda: f(torch.ones(3))})['compiled'].detail)"
    )
    shown = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert shown.startswith("needs a C++ compiler") and shown.count("\n") == 1


def test_importing_and_help_load_no_heavy_library():
    code = "import sys, speedgap.cli; print({'torch', 'numpy', 'scipy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
