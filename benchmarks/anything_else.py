"""Work that `accelerate` was not made for, where it must not lose to eager."""

import time
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.small_steps import Step, classifier
from benchmarks.trainers import in_torch
from speedgap import accelerate


def _fitting(model, *shape):
    return Step(model, lambda: (torch.randn(shape),), lambda network, x: F.mse_loss(network(x), x), None)


STEPS = {
    "large MLP, batch 512": classifier([512, 1024, 1024, 1024, 20], 512),
    "TransformerEncoder, width 256": _fitting(
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 2),
        8,
        64,
        256,
    ),
    "convolutions, 64 channels": _fitting(
        lambda: nn.Sequential(
            nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1)
        ),
        *(16, 64, 32, 32),
    ),
}


def large(step, device="cpu"):
    return {"eager": in_torch(step, device=device), "speedgap": in_torch(step, accelerate, device=device)}


def uncapturable():
    def stamped(x):
        time.monotonic()
        return x.neg()

    x = torch.ones(3)
    return {"eager": partial(stamped, x), "speedgap": partial(accelerate(stamped), x)}
