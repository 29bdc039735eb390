"""Carries weights between a PyTorch model and its twins, under PyTorch's names."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from speedgap.frameworks import to_numpy

Weights = dict[str, Any]

# Twins keep matrices as (in, out) and kernels as (height, width, ...), as their frameworks do.
_TWIN_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}


def twin_weights(model: nn.Module) -> dict[str, np.ndarray]:
    return {
        name: to_numpy(weight).transpose(_TWIN_AXES.get(weight.ndim)).copy()
        for name, weight in model.named_parameters()
    }


def in_torch_layout(tensors: Mapping[str, Any], order: Mapping[str, Any]) -> list[np.ndarray]:
    arrays = [to_numpy(tensors[name]) for name in order]
    return [a.transpose(np.argsort(_TWIN_AXES[a.ndim]) if a.ndim in _TWIN_AXES else None) for a in arrays]


def dense(weights: Mapping[str, Any], layer: str, x: Any) -> Any:
    """A linear layer in whichever framework holds `weights`."""
    return x @ weights[f"{layer}.weight"] + weights[f"{layer}.bias"]


def training_state(model: nn.Module, *optimizers: torch.optim.Optimizer) -> dict[str, list[torch.Tensor]]:
    """Weights, and Adam's average of each gradient, which after one step is a tenth of the gradient.

    A compiled twin has the averages at hand, but would be slowed by having to return its gradients.
    """
    state = {weight: slots for optimizer in optimizers for weight, slots in optimizer.state.items()}
    weights = list(model.parameters())
    return {"weights": [*weights], "gradients": [state[w]["exp_avg"] for w in weights if w in state]}
