"""The tour's example scripts, and a scratch folder in which it runs speedgap's commands on them."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from speedgap.report.prose import fenced
from speedgap.report.showing import say

_TRAINING = """\
import torch
from torch import nn

model = nn.Sequential(nn.Linear(32, 128, bias=False), nn.ReLU(), nn.Linear(128, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range({steps}):
    xs, ys = torch.randn(64, 32), torch.randn(64, 1)
{loss}
    optimizer.zero_grad()
    (loss / len(xs)).backward()
    optimizer.step()
torch.save(model.state_dict(), "model.pt")
"""
_PER_SAMPLE = """\
    loss = 0
    for x, y in zip(xs, ys):
        loss += (model(x) - y).square().sum()"""
_WHOLE_BATCH = "    loss = (model(xs) - ys).square().sum()"
_PORT = """\
import numpy as np

w1, w2 = (np.random.randn(*shape).astype("float32") / 10 for shape in [(32, 128), (128, 1)])
for step in range({steps}):
    xs, ys = np.random.randn(64, 32), np.random.randn(64, 1)
    hidden = np.maximum(xs @ w1, 0)
    error = 2 * (hidden @ w2 - ys) / len(xs)
    w1 -= 0.01 * xs.T @ (error @ w2.T * (hidden > 0))
    w2 -= 0.01 * hidden.T @ error
"""


class Terminal:
    def __init__(self, steps: int) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)
        self.write("train.py", _TRAINING.format(steps=steps, loss=_PER_SAMPLE))
        self.write("batched.py", _TRAINING.format(steps=steps, loss=_WHOLE_BATCH))
        self.write("port.py", _PORT.format(steps=steps))

    def write(self, name: str, text: str) -> None:
        (self.folder / name).write_bytes(text.encode())

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def show(self, name: str) -> None:
        say(f"`{name}`:\n\n{fenced(self.read(name).decode())}")

    def run(self, *words: str) -> dict[str, Any]:
        """Print `speedgap WORDS` and its answer as a terminal would, and return that answer's JSON."""
        command = [sys.executable, "-X", "utf8", "-m", "speedgap", *words, "--json", "answer.json"]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, encoding="utf-8")
        if done.returncode:
            raise RuntimeError(f"speedgap {words[0]} failed: {done.stderr}")
        print(f"$ speedgap {' '.join(words)}\n{done.stdout}")
        return json.loads(self.read("answer.json"))
