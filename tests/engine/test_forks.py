"""A process that has compiled something can still fork."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, torch, speedgap
from speedgap.engine.compiler import program

threads, compile_for = [], program.Compiler.program
program.Compiler.program = lambda self, count, **how: threads.append(count) or compile_for(self, count, **how)

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(0 if work() else 1)
    assert os.waitpid(child, 0)[1] == 0

def step(x):
    return (x @ weight).tanh()

def cell(x, h):
    return (h @ weight + x).tanh()

def all_is_right():
    outputs, _ = speedgap.scan(cell, x.expand(2, -1, -1), x)
    close = torch.allclose(fast(x), step(x), atol=1e-5) and torch.allclose(outputs[0], cell(x, x), atol=1e-5)
    return close and torch.ones(10**6).sum() == 10**6

torch.set_num_threads(2)
weight, x, fast = torch.randn(200, 200) / 15, torch.randn(16, 200), speedgap.accelerate(step)
assert all(all_is_right() for _ in range(4)) and 2 in threads
in_child(all_is_right)
in_child(lambda: torch.set_num_threads(1) or all_is_right())
assert all_is_right() and torch.get_num_threads() == 2
in_child(all_is_right)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_use_threads_and_compiled_steps(tmp_path):
    (script := tmp_path / "forking.py").write_text(PROGRAM)
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
