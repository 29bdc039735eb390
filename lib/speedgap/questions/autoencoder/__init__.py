"""Question 4: a convolutional autoencoder."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from speedgap.questions.weights import Weights

LEARNING_RATE = 1e-3
_LAYERS = ((1, 10, 5), (10, 20, 3), (20, 30, 3))  # channels in, channels out, kernel


class Autoencoder(nn.Module):
    """As posted: every layer has stride 1 and keeps the image's size."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(nn.Conv2d(i, o, k, padding=k // 2) for i, o, k in _LAYERS)
        self.decoder = nn.ModuleList(nn.ConvTranspose2d(o, i, k, padding=k // 2) for i, o, k in _LAYERS[::-1])
        # The post calls an `init_weights` that it never defines.
        for name, weight in self.named_parameters():
            nn.init.xavier_uniform_(weight) if name.endswith("weight") else nn.init.constant_(weight, 0.01)

    def forward(self, x: Tensor) -> Tensor:
        for layer in (*self.encoder, *self.decoder):
            x = F.relu(layer(x))
        return x


def same_padding(size: int, kernel: int) -> tuple[int, int]:
    """TensorFlow's SAME padding at stride 2, before and after: an odd pixel goes after."""
    total = kernel - 2 + size % 2
    return total // 2, total - total // 2


class StridedAutoencoder(Autoencoder):
    """The TensorFlow reference: the same weights, with stride 2 and SAME padding in all six layers."""

    def forward(self, x: Tensor) -> Tensor:
        geometry = []
        layer: Any
        for layer in self.encoder:
            height, width = x.shape[2:]
            rows, columns = (same_padding(size, layer.kernel_size[0]) for size in (height, width))
            geometry.append((height, width, rows[0], columns[0]))
            x = F.relu(F.conv2d(F.pad(x, columns + rows), layer.weight, layer.bias, stride=2))
        for layer in self.decoder:
            height, width, top, left = geometry.pop()
            x = F.conv_transpose2d(x, layer.weight, layer.bias, stride=2, padding=(top, left))
            x = F.relu(x[:, :, :height, :width])
        return x


def network(stride: int, seed: int = 0) -> Autoencoder:
    torch.manual_seed(seed)
    return {1: Autoencoder, 2: StridedAutoencoder}[stride]()


def reconstruct(
    weights: Weights,
    x: Any,
    convolve: Callable[[Any, Any, Any], Any],
    convolve_transposed: Callable[[Any, Any, Any, Any], Any],
) -> Any:
    """The network, for the twins, which supply each kind of layer with its bias and ReLU."""
    shapes = []
    for index in range(len(_LAYERS)):
        shapes.append(x.shape)
        x = convolve(x, weights[f"encoder.{index}.weight"], weights[f"encoder.{index}.bias"])
    for index in range(len(_LAYERS)):
        kernel, bias = weights[f"decoder.{index}.weight"], weights[f"decoder.{index}.bias"]
        x = convolve_transposed(x, kernel, bias, shapes.pop())
    return x
