"""Whole programs whose calls keep changing, so that little of what is compiled can be used again."""

import random

import torch
from torch import nn
from torch.nn import functional as F


def _trainer(model, loss_of):
    random.seed(0)
    optimizer = torch.optim.Adam(model.parameters())

    def step(*batch):
        optimizer.zero_grad()
        loss_of(*batch).backward()
        optimizer.step()

    return step


def varying_lengths(wrap):
    model = nn.Sequential(nn.Embedding(100, 64), nn.TransformerEncoderLayer(64, 4, 128, batch_first=True))
    step = wrap(_trainer(model, lambda tokens: model(tokens).mean(1)[:, 0].square().mean()))
    for _ in range(300):
        step(torch.randint(100, (16, random.randrange(5, 60))))


def hidden_shapes(wrap):
    """The arguments look alike, and the step itself draws how many rows to keep."""
    model = nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 8))

    def loss_of(x):
        kept = (x * 2)[: random.randrange(64, 128)]
        return F.smooth_l1_loss(model(kept), kept)

    step = wrap(_trainer(model, loss_of))
    for _ in range(2000):
        step(torch.randn(128, 8))
