"""The generated tests again, in a child process where a stray read or write is fatal."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="needs mprotect")]
HERE = Path(__file__).parent


def run_guarded(side, *arguments):
    environment = os.environ | {
        "SPEEDGAP_GUARD": side,
        "SPEEDGAP_SEEDS": "15",
        "PYTHONPATH": str(HERE.parent),
    }
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "guard_pages",
        "-p",
        "no:cacheprovider",
        "-qx",
        *arguments,
    ]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


@pytest.mark.parametrize("side", ["start", "end"])
def test_native_code_stays_inside_its_memory(side):
    run = run_guarded(side, HERE / "test_generated.py", "-m", "not simulated and not gpu")
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_guards_catch_a_sequence_without_its_margin(tmp_path):
    (test := tmp_path / "test_stray.py").write_text(
        "import torch, speedgap\n"
        "from speedgap.engine.scan import storage\n"
        "def test_stray():\n"
        "    storage.ROWS = 0\n"
        "    speedgap.scan(torch.nn.RNNCell(5, 3), torch.ones(4, 1, 5), torch.ones(1, 3))\n"
    )
    (tmp_path / "conftest.py").write_text(f"import os; os.environ['SPEEDGAP_CACHE'] = {str(tmp_path)!r}")
    run = run_guarded("end", test)
    assert run.returncode < 0 and "Fatal Python error" in run.stderr, run.stdout + run.stderr
