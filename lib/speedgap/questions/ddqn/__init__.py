"""Question 1: a DDQN's training step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from speedgap.questions.weights import Weights, dense

INPUTS, ACTIONS, LEARNING_RATE = 500, 24, 1e-4


class QNetwork(nn.Module):
    """As posted: a `Sequential` for each hidden layer, and NumPy input converted inside `forward`."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Linear(INPUTS, 400), nn.LeakyReLU(0.01))
        self.second = nn.Sequential(nn.Linear(400, 200), nn.LeakyReLU(0.01))
        self.third = nn.Sequential(nn.Linear(200, 200), nn.LeakyReLU(0.01))
        self.head = nn.Linear(200, ACTIONS)

    def forward(self, states: np.ndarray | torch.Tensor) -> torch.Tensor:
        if isinstance(states, np.ndarray):
            states = torch.tensor(states, dtype=torch.float32, device=self.head.weight.device)
        return self.head(self.third(self.second(self.first(states))))


class Batch(NamedTuple):
    states: Any
    actions: Any
    targets: Any


def problem(batch: int = 64, seed: int = 0) -> tuple[QNetwork, Batch]:
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    states = rng.random((batch, INPUTS), dtype=np.float32)
    actions = rng.integers(ACTIONS, size=(batch, 1))
    return QNetwork(), Batch(states, actions, rng.random((batch, 1), dtype=np.float32))


def q_values(weights: Weights, states: Any, leaky_relu: Callable[[Any, float], Any]) -> Any:
    """The network, for the twins."""
    for layer in ("first.0", "second.0", "third.0"):
        states = leaky_relu(dense(weights, layer, states), 0.01)
    return dense(weights, "head", states)
