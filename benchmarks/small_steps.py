"""Ten small training steps, each in ordinary PyTorch and as a formula for TensorFlow and JAX.

A formula takes the framework's operations, the weights, a function that draws noise, and the batch.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional as F

from speedgap.questions.weights import dense


@dataclass(frozen=True)
class Step:
    model: Callable[[], nn.Module]
    batch: Callable[[], tuple[torch.Tensor, ...]]
    loss: Callable[..., torch.Tensor]
    formula: Callable[..., Any]
    clip: float | None = None


def stack(sizes, *between):
    layers = []
    for inputs, outputs in itertools.pairwise(sizes[:-1]):
        layers += [nn.Linear(inputs, outputs), *(make() for make in between)]
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:]))


def through(weights, x, activation, prefix=""):
    *hidden, last = sorted({name.rsplit(".", 1)[0] for name in weights if name.startswith(prefix)})
    for layer in hidden:
        x = activation(dense(weights, layer, x))
    return dense(weights, last, x)


def squared(ops, error):
    return ops.mean(error * error)


def layer_norm(ops, weights, name, x):
    centred = x - ops.mean(x, -1, keepdims=True)
    scale = ops.rsqrt(ops.mean(centred * centred, -1, keepdims=True) + 1e-5)
    return centred * scale * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def regression(sizes, batch, layer, activation):
    return Step(
        lambda: stack(sizes, layer),
        lambda: (torch.randn(batch, sizes[0]), torch.randn(batch, sizes[-1])),
        lambda model, x, y: F.mse_loss(model(x), y),
        lambda ops, w, _, x, y: squared(ops, through(w, x, getattr(ops, activation)) - y),
    )


def classifier(sizes, batch, dropout=0.0):
    def formula(ops, w, draw, x, y):
        def activation(h):
            return ops.relu(h) * draw(h.shape, dropout) if dropout else ops.relu(h)

        return ops.cross_entropy(through(w, x, activation), y)

    return Step(
        lambda: stack(sizes, nn.ReLU, *[lambda: nn.Dropout(dropout)] * bool(dropout)),
        lambda: (torch.randn(batch, sizes[0]), torch.randint(sizes[-1], (batch,))),
        lambda model, x, y: F.cross_entropy(model(x), y),
        formula,
    )


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(64), stack([64, 256, 64], nn.GELU)

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mlp = nn.Embedding(1000, 32), stack([192, 128, 12], nn.ReLU)

    def forward(self, window):
        return self.mlp(self.words(window).flatten(1))


def tagger_formula(ops, w, _, window, tags):
    features = ops.reshape(ops.rows(w["words.weight"], window), (-1, 192))
    return ops.cross_entropy(through(w, features, ops.relu, "mlp"), tags)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96, bias=False), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).view(*x.shape[:2], 3, 2, 16).permute(2, 0, 3, 1, 4)
        return x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def attention_formula(ops, w, _, x, y):
    qkv = ops.reshape(layer_norm(ops, w, "norm", x) @ w["qkv.weight"], (*x.shape[:2], 3, 2, 16))
    q, k, v = (qkv[:, :, part] for part in range(3))
    mixed = ops.einsum("bhqk,bkhd->bqhd", ops.softmax(ops.einsum("bqhd,bkhd->bhqk", q, k) / 4), v)
    return squared(ops, x + dense(w, "out", ops.reshape(mixed, x.shape)) - y)


def ppo_loss(model, s, action, advantage, returns):
    policy = Categorical(logits=model["policy"](s), validate_args=False)
    ratio = (policy.log_prob(action) + math.log(6)).exp()
    gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    return F.mse_loss(model["value"](s).squeeze(1), returns) - gain - 0.01 * policy.entropy().mean()


def ppo_formula(ops, w, _, s, action, advantage, returns):
    log_p = ops.log_softmax(through(w, s, ops.tanh, "policy"))
    ratio = ops.exp(ops.sum(log_p * ops.one_hot(action, 6), -1) + math.log(6))
    gain = ops.mean(ops.minimum(ratio * advantage, ops.clip(ratio, 0.8, 1.2) * advantage))
    entropy = -ops.mean(ops.sum(ops.exp(log_p) * log_p, -1))
    return squared(ops, through(w, s, ops.tanh, "value")[:, 0] - returns) - gain - 0.01 * entropy


def vae_loss(model, x):
    mean, log_variance = model["encoder"](x).chunk(2, dim=1)
    z = mean + torch.exp(0.5 * log_variance) * torch.randn_like(mean)
    divergence = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).mean()
    return F.binary_cross_entropy_with_logits(model["decoder"](z), x) + divergence


def vae_formula(ops, w, draw, x):
    encoded = through(w, x, ops.relu, "encoder")
    mean, log_variance = encoded[:, :8], encoded[:, 8:]
    logits = through(w, mean + ops.exp(0.5 * log_variance) * draw(mean.shape), ops.relu, "decoder")
    divergence = 0.5 * ops.mean(mean * mean + ops.exp(log_variance) - 1 - log_variance)
    return ops.mean(ops.softplus(logits) - logits * x) + divergence


STEPS = {
    "deep and narrow, batch 16": regression([3, 16, 16, 16, 16, 1], 16, nn.ReLU, "relu"),
    "tanh, batch 1024": regression([32, 64, 64, 4], 1024, nn.Tanh, "tanh"),
    "cross-entropy, 784 inputs": classifier([784, 128, 10], 32),
    "dropout": classifier([100, 200, 200, 10], 64, dropout=0.2),
    "LayerNorm and GELU": Step(
        Residual,
        lambda: tuple(torch.randn(2, 128, 64)),
        lambda model, x, y: F.mse_loss(model(x), y),
        lambda ops, w, _, x, y: squared(
            ops, x + through(w, layer_norm(ops, w, "norm", x), ops.gelu, "mlp") - y
        ),
    ),
    "embeddings": Step(
        Tagger,
        lambda: (torch.randint(1000, (64, 6)), torch.randint(12, (64,))),
        lambda model, window, tags: F.cross_entropy(model(window), tags),
        tagger_formula,
    ),
    "matrix factorisation": Step(
        lambda: nn.ModuleDict({"users": nn.Embedding(500, 16), "items_": nn.Embedding(800, 16)}),
        lambda: (torch.randint(500, (256,)), torch.randint(800, (256,)), torch.randn(256)),
        lambda model, user, item, y: F.mse_loss((model["users"](user) * model["items_"](item)).sum(1), y),
        lambda ops, w, _, user, item, y: squared(
            ops, ops.sum(ops.rows(w["users.weight"], user) * ops.rows(w["items_.weight"], item), 1) - y
        ),
    ),
    "attention": Step(
        Attention,
        lambda: tuple(torch.randn(2, 16, 24, 32)),
        lambda model, x, y: F.mse_loss(model(x), y),
        attention_formula,
    ),
    "PPO with gradient clipping": Step(
        lambda: nn.ModuleDict(
            {"policy": stack([17, 64, 64, 6], nn.Tanh), "value": stack([17, 64, 64, 1], nn.Tanh)}
        ),
        lambda: (torch.randn(64, 17), torch.randint(6, (64,)), *torch.randn(2, 64)),
        ppo_loss,
        ppo_formula,
        clip=0.5,
    ),
    "variational autoencoder": Step(
        lambda: nn.ModuleDict(
            {"encoder": stack([64, 128, 16], nn.ReLU), "decoder": stack([8, 128, 64], nn.ReLU)}
        ),
        lambda: (torch.rand(100, 64),),
        vae_loss,
        vae_formula,
    ),
}
