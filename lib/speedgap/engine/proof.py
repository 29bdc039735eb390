"""What a child process runs on an untested platform: each part of the native path, beside eager PyTorch."""

import copy
import gc
from typing import Any

import torch
from torch import nn

from speedgap.engine import platforms
from speedgap.engine.choice import Contest
from speedgap.engine.trace import MISS


class _Training:
    def __init__(self) -> None:
        layers = nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(144, 256), nn.Tanh(), nn.Dropout(0.1)
        self.model = nn.Sequential(*layers, nn.Linear(256, 3))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.losses: list[float] = []

    def step(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(images), labels)
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())
        return loss.detach()


def prove() -> None:
    platforms.KNOWN_TO_WORK.add(platforms.this_platform())
    torch.manual_seed(0)
    training = _Training()
    batch = torch.randn(64, 1, 8, 8), torch.randint(3, (64,))
    training.step(*batch)
    contest = Contest(training.step, "a test step", batch, {}, 0)
    contest.prepare()
    for contender in contest.contenders:
        _follows_eager(contender.replay, training, batch)
        _notices_changes(contender.replay, training, batch)
    print("proven")


def _follows_eager(replay: Any, training: _Training, batch: tuple[torch.Tensor, ...]) -> None:
    twin, losses = copy.deepcopy(training), []
    for step in (lambda *args: replay(args, {}), twin.step):
        torch.manual_seed(1)
        losses.append(torch.stack([step(*batch) for _ in range(10)]))
        gc.collect()
    _require(torch.allclose(losses[0], losses[1], rtol=1e-2), "the losses differ")


def _notices_changes(replay: Any, training: _Training, batch: tuple[torch.Tensor, ...]) -> None:
    def refuses(*args: Any) -> None:
        _require(replay(args, {}) is MISS, "a change went unnoticed")

    (images, labels), model = batch, training.model
    for other in (images[:8], images.double(), images.mT, images.clone().requires_grad_(), None):
        refuses(other, labels)
    refuses(images, labels + 3)
    for change, undo in (
        (model.eval, model.train),
        (lambda: model.requires_grad_(False), model.requires_grad_),
        (lambda: setattr(model, "forward", abs), lambda: delattr(model, "forward")),
    ):
        change()
        refuses(*batch)
        undo()
    with model.register_forward_hook(print):
        refuses(*batch)
    _require(replay(batch, {}) is not MISS, "an unchanged call was refused")


def _require(condition: bool, problem: object) -> None:
    if not condition:
        raise RuntimeError(problem)
