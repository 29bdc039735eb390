"""Networks with few channels."""

import jax
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks import trainers
from benchmarks.peers import tensorflow_twin_of, tf
from benchmarks.posts import autoencoder_step, beside_peers
from benchmarks.small_steps import Step, squared
from speedgap.questions import autoencoder
from speedgap.questions.autoencoder import jax_twin
from speedgap.questions.autoencoder.images import generated_images
from speedgap.questions.weights import dense


def question_4(device="cpu"):
    twin = autoencoder.network(2), generated_images(), 2

    def in_tensorflow(mode):
        return tensorflow_twin_of("autoencoder").step(*twin, mode)

    return beside_peers(autoencoder_step, in_tensorflow, jax_twin.step(*twin), device)


def convolve(ops, w, layer, x, stride=1, padding=0):
    kernel, edges = w[f"{layer}.weight"], [(padding, padding)] * 2
    if ops is trainers.TENSORFLOW:
        return tf.nn.bias_add(tf.nn.conv2d(x, kernel, stride, [(0, 0), *edges, (0, 0)]), w[f"{layer}.bias"])
    layout = ("NHWC", "HWIO", "NHWC")
    return (
        jax.lax.conv_general_dilated(x, kernel, (stride, stride), edges, dimension_numbers=layout)
        + w[f"{layer}.bias"]
    )


def max_pool(ops, x):
    if ops is trainers.TENSORFLOW:
        return tf.nn.max_pool2d(x, 2, 2, "VALID")
    return jax.lax.reduce_window(x, -float("inf"), jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def flattened(ops, x):
    return ops.reshape(ops.einsum("nhwc->nchw", x), (x.shape[0], -1))


def lenet(ops, w, _, x, y):
    for layer in "03":
        x = max_pool(ops, ops.relu(convolve(ops, w, layer, x)))
    return ops.cross_entropy(dense(w, "9", ops.relu(dense(w, "7", flattened(ops, x)))), y)


def denoiser(ops, w, _, noisy, clean):
    x = noisy
    for layer in "024":
        x = ops.relu(convolve(ops, w, layer, x, padding=1))
    return squared(ops, convolve(ops, w, "6", x, padding=1) - clean)


def encoder(ops, w, _, x, y):
    for layer, stride in (("0", 3), ("2", 2), ("4", 1)):
        x = ops.tanh(convolve(ops, w, layer, x, stride, padding=2 if layer == "0" else 0))
    return squared(ops, dense(w, "7", flattened(ops, x)) - y)


def _lenet_layers():
    convolutions = [
        nn.Conv2d(1, 6, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
    ]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(256, 84), nn.ReLU(), nn.Linear(84, 10))


def _denoiser_layers():
    layers = [
        m for pair in ((3, 8), (8, 8), (8, 8), (8, 3)) for m in (nn.Conv2d(*pair, 3, padding=1), nn.ReLU())
    ]
    return nn.Sequential(*layers[:-1])


def _encoder_layers():
    layers = [
        nn.Conv2d(4, 8, 7, 3, 2),
        nn.Tanh(),
        nn.Conv2d(8, 12, 4, 2),
        nn.Tanh(),
        nn.Conv2d(12, 12, 3),
        nn.Tanh(),
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(588, 6))


def _fit(model, x, y):
    return F.mse_loss(model(x), y)


NETWORKS = {
    "LeNet, batch 256": Step(
        _lenet_layers,
        lambda: (torch.rand(256, 1, 28, 28), torch.randint(10, (256,))),
        lambda model, x, y: F.cross_entropy(model(x), y),
        lenet,
    ),
    "denoiser, 8 channels, batch 64": Step(
        _denoiser_layers, lambda: tuple(torch.rand(2, 64, 3, 40, 40)), _fit, denoiser
    ),
    "strided encoder, batch 100": Step(
        _encoder_layers, lambda: (torch.rand(100, 4, 64, 64), torch.randn(100, 6)), _fit, encoder
    ),
}
