"""A convolutional autoencoder trained on all its images at once, with the fixes marked.

python 04_conv_autoencoder.py                 needs only PyTorch
python 04_conv_autoencoder.py --accelerate    also needs speedgap
"""

import sys
import time

import torch
from torch import nn
from torch.nn import functional as F

LAYERS = [(1, 10, 5), (10, 20, 3), (20, 30, 3)]  # channels in, channels out, kernel


class Autoencoder(nn.Module):
    """The post's network, in which every layer keeps the image's size."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleList(nn.Conv2d(i, o, k, padding=k // 2) for i, o, k in LAYERS)
        self.decoder = nn.ModuleList(nn.ConvTranspose2d(o, i, k, padding=k // 2) for i, o, k in LAYERS[::-1])
        for layer in (*self.encoder, *self.decoder):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.constant_(layer.bias, 0.01)

    def forward(self, x):
        for layer in (*self.encoder, *self.decoder):
            x = F.relu(layer(x))
        return x


def same_padding(size, kernel):
    """TensorFlow's SAME padding at stride 2. An odd pixel goes after, which `padding=` cannot say."""
    total = kernel - 2 + size % 2
    return total // 2, total - total // 2


class StridedAutoencoder(Autoencoder):
    """FIX: the TensorFlow program's network. It has the same weights, and stride 2 in all six layers."""

    def forward(self, x):
        geometry = []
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


def make_network(stride=2):
    model = StridedAutoencoder() if stride == 2 else Autoencoder()
    return model.to(memory_format=torch.channels_last)  # FIX: the layout that the convolutions work in


def add_gradients(model, images):
    loss = 0.5 * (model(images) - images).square().sum()
    loss.backward()
    return loss.detach()


def train_step(model, optimizer, images, add_gradients):
    # FIX: on a CPU, a few images at a time stay in the cache. The loss is a sum, so their gradients add
    # up to those of the whole batch. That would not hold with batch normalisation.
    at_a_time = 128 if isinstance(model, StridedAutoencoder) else 32
    optimizer.zero_grad()
    loss = sum(
        add_gradients(model, part) for part in images.split(at_a_time if images.is_cpu else len(images))
    )
    optimizer.step()
    return loss


if __name__ == "__main__":
    if "--accelerate" in sys.argv:
        import speedgap

        add_gradients = speedgap.accelerate(add_gradients)

    torch.manual_seed(0)
    model = make_network(stride=2)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    images = torch.rand(2432, 1, 42, 48)  # put your faces here

    started = time.perf_counter()
    for _ in range(10):
        loss = train_step(model, optimizer, images, add_gradients)
    print(f"loss {loss.item():.0f} after 10 epochs, in {time.perf_counter() - started:.2f} s")
