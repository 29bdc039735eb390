"""On a platform that is not known to work, a child process runs the native code first."""

import sysconfig

import pytest
import torch

from speedgap import accelerate, scan
from speedgap.engine import platforms


@pytest.fixture(autouse=True)
def unknown_platform(monkeypatch):
    monkeypatch.setattr(platforms, "KNOWN_TO_WORK", set())
    monkeypatch.setattr(platforms, "_fingerprint", lambda: str(hash(platforms.PROOF)))
    platforms._obstacle.cache_clear()
    yield
    platforms._obstacle.cache_clear()


def first_attempt():
    fast = accelerate(lambda x: x * 2)
    assert [fast(torch.ones(1)).item() for _ in range(5)] == [2] * 5
    return fast.explain().attempts[0]


@pytest.mark.slow
def test_the_proof_passes_here_and_is_made_once(capsys):
    for tests in (1, 0):
        platforms._obstacle.cache_clear()
        assert not first_attempt().is_eager
        assert capsys.readouterr().err.count("testing compiled code") == tests


@pytest.mark.parametrize(
    ("proof", "reason"),
    [
        ("import os; os.kill(os.getpid(), 9)", "it died of signal 9"),
        ("raise RuntimeError('the losses differ')", "the losses differ"),
        ("pass", "it gave no verdict"),
    ],
)
def test_a_failed_proof_means_eager_and_says_so(proof, reason, monkeypatch):
    monkeypatch.setattr(platforms, "PROOF", proof)
    assert reason in first_attempt().obstacle


def test_scan_is_held_to_the_proof_too(monkeypatch):
    def cell(x, h):
        return x + h

    monkeypatch.setattr(platforms, "PROOF", "pass")
    assert scan(cell, torch.ones(3, 2), torch.zeros(2))[1].tolist() == [3, 3]
    assert "it gave no verdict" in repr(scan.explain(cell))


def test_a_free_threaded_python_is_refused_without_a_try(monkeypatch):
    real = sysconfig.get_config_var
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: name == "Py_GIL_DISABLED" or real(name))
    assert "global interpreter lock" in first_attempt().obstacle
