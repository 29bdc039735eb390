import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import speedgap


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file into an empty working folder, whose name is as awkward as people's are."""
    folder = tmp_path / "mes données, v2"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PYTHONPATH", str(Path(speedgap.__file__).parent.parent))

    def write(name, text):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(
            text if isinstance(text, bytes) else textwrap.dedent(text).lstrip().encode()
        )
        return folder / name

    return write


@pytest.fixture
def command(write):
    def command(*arguments):
        words = [sys.executable, "-m", "speedgap", *map(str, arguments)]
        return subprocess.run(words, capture_output=True, text=True, timeout=300)

    return command


@pytest.fixture
def git_apply(write):
    def git_apply(patch):
        outside_any_repository = os.environ | {"GIT_CEILING_DIRECTORIES": str(Path.cwd().parent)}
        content = patch.encode(errors="surrogateescape")
        subprocess.run(
            ["git", "apply", "--whitespace=nowarn"], input=content, check=True, env=outside_any_repository
        )

    return git_apply
