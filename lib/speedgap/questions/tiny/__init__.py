"""Question 2: a tiny forward pass."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from speedgap.frameworks import to_numpy


class TinyNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(width, width)
        self.second = nn.Linear(width, width)
        self.head = nn.Linear(width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.relu(self.first(x))
        x = nn.functional.relu(self.second(x))
        return torch.exp(self.head(x))


def problem(
    width: int = 20, seed: int = 0, dtype: torch.dtype = torch.float64
) -> tuple[TinyNet, torch.Tensor]:
    torch.manual_seed(seed)
    return TinyNet(width).to(dtype).requires_grad_(False), torch.ones(width, dtype=dtype)


def numpy_as_posted(model: TinyNet) -> Callable[[np.ndarray], np.ndarray]:
    w1, b1, w2, b2, w3, b3 = map(to_numpy, model.parameters())

    def forward(x: np.ndarray) -> np.ndarray:
        x = np.matmul(w1, x) + b1
        x = x * (x > 0)
        x = np.matmul(w2, x) + b2
        x = x * (x > 0)
        return np.exp(np.matmul(w3, x) + b3)

    return forward


def numpy_tuned(model: TinyNet) -> Callable[[np.ndarray], np.ndarray]:
    """Fewer and cheaper calls, in place. It also takes a batch."""
    w1, b1, w2, b2, w3, b3 = (to_numpy(weight).T for weight in model.parameters())
    zero, maximum, exp = np.zeros((), b1.dtype), np.maximum, np.exp

    def forward(x: np.ndarray) -> np.ndarray:
        x = x.dot(w1)
        x += b1
        x = maximum(x, zero, out=x).dot(w2)
        x += b2
        return exp(maximum(x, zero, out=x).dot(w3) + b3)

    return forward
