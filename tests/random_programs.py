"""Seeded random cells and tensor programs, whose sizes suit no vector."""

import random

import torch
from native import like
from torch.nn import functional as F

WIDTHS = [1, 2, 3, 5, 8, 17, 33, 50]
ACTIVATIONS = [torch.tanh, torch.sigmoid, torch.sin, F.softsign, F.silu, F.gelu]


def product(a, b, weight, bias):
    return F.linear(a, weight, bias)


def joined_product(a, b, weight, bias):
    return F.linear(torch.cat([a, b], -1), weight, bias)


def turned_product(a, b, weight, bias):
    return a @ weight.T


def sliced_product(a, b, weight, bias):
    return F.linear(a[..., 1:], weight[:, 1:]) + bias


def halved_product(a, b, weight, bias):
    halves = a.unflatten(-1, (2, -1)) @ weight[:, : a.shape[-1] // 2].T
    return halves.sum(-2)


def detached_product(a, b, weight, bias):
    return F.linear(a.detach(), weight) + F.linear(a, weight.data, bias)


def weighed_product(a, b, weight, bias):
    return (a.unsqueeze(-2) * weight).sum(-1)


def gate(a, b):
    return torch.lerp(a, b, a.sigmoid())


def normalise(a, b):
    return F.layer_norm(a, a.shape[-1:], eps=0.1) * b


def attend(a, b):
    return a.softmax(-1) + b.mean(-1, keepdim=True)


def rotate(a, b):
    return torch.cat([a[..., 1:], b[..., :1]], -1) if a.shape[-1] > 1 else a - b


def overwrite(a, b):
    mixed = a * 0.5
    mixed[..., ::2] = b[..., ::2]
    return mixed


def choose(a, b):
    return torch.where(a > 0.01, a, b * 0.5)


def hold(a, b):
    with torch.no_grad():
        scale = 1 / (1 + b.abs().amax())
    return a * scale


MIXES = [torch.add, torch.mul, gate, normalise, attend, rotate, overwrite, choose, hold]


class RandomCell:
    """Values are x, the state's members, the contexts, then the result of each line of the recipe."""

    def __init__(self, seed, dtype):
        self.chooser, self.dtype = random.Random(seed), dtype
        torch.manual_seed(seed)
        pick = self.chooser.choice
        self.batch = pick([(), (1,), (2,), (7,), (19,), (2, 3)])
        self.x_shape = pick([(pick(WIDTHS),), (pick(WIDTHS),), (3, pick(WIDTHS)), (2, 5, 7)])
        self.state_widths = [pick(WIDTHS) for _ in range(pick([1, 1, 2, 3]))]
        self.contexts = [self.make(*self.batch, pick(WIDTHS)) for _ in range(pick([0, 1, 2]))]
        self.weights, self.recipe, self.x_dims = [], [], len(self.x_shape)
        self.widths = [torch.Size(self.x_shape).numel(), *self.state_widths]
        self.widths += [context.shape[-1] for context in self.contexts]
        for _ in range(pick([1, 2, 4])):
            self.add_product(pick(WIDTHS))
            self.add_mix()
        self.returned = [self.value_of_width(width) for width in self.state_widths]

    def make(self, *shape, scale=1.0):
        """In either of two layouts, and usually trained."""
        values = scale * torch.randn(shape, dtype=self.dtype)
        if len(shape) > 1 and self.chooser.random() < 0.3:
            values = values.mT.contiguous().mT
        return like(values, values).requires_grad_(self.chooser.random() < 0.8)

    def add_product(self, width):
        a, b = (self.chooser.randrange(len(self.widths)) for _ in "ab")
        forms = [product, joined_product, joined_product, turned_product, detached_product, weighed_product]
        forms += [sliced_product] * (self.widths[a] > 1) + [halved_product] * (self.widths[a] % 2 == 0)
        form = self.chooser.choice(forms)
        inputs = self.widths[a] + self.widths[b] * (form is joined_product)
        tied = [n for n in range(0, len(self.weights), 2) if self.weights[n].shape == (width, inputs)]
        if not tied:
            tied = [len(self.weights)]
            self.weights += [self.make(width, inputs, scale=inputs**-0.5), self.make(width)]
        self.recipe.append((form, a, b, tied[0], self.chooser.choice(ACTIVATIONS)))
        self.widths.append(width)

    def add_mix(self):
        last = len(self.widths) - 1
        other = self.chooser.choice([n for n, width in enumerate(self.widths) if width == self.widths[last]])
        self.recipe.append((self.chooser.choice(MIXES), last, other, None, torch.tanh))
        self.widths.append(self.widths[last])

    def value_of_width(self, width):
        """Now and then an earlier value as it is, which may be x, a context or an old member."""
        if self.chooser.random() < 0.75:
            self.add_product(width)
            self.add_mix()
            return len(self.widths) - 1
        return self.chooser.choice([n for n, other in enumerate(self.widths) if other == width])

    def inputs(self, length):
        state = tuple(self.make(*self.batch, width) for width in self.state_widths)
        return self.make(length, *self.batch, *self.x_shape), state

    def __call__(self, x, state):
        values = [x.flatten(-self.x_dims), *state, *self.contexts]
        for form, a, b, weight, activation in self.recipe:
            weights = () if weight is None else (self.weights[weight], self.weights[weight + 1])
            values.append(activation(form(values[a], values[b], *weights)))
        return tuple([values[n] for n in self.returned])


def _view(x, chooser):
    dim = chooser.randrange(x.ndim)
    size = x.shape[dim]
    start = chooser.randrange(size)
    views = [
        lambda: x.movedim(dim, -1),
        lambda: x.narrow(dim, start, size - start),
        lambda: x[(slice(None),) * dim + (slice(start % 2, None, 2),)],
        lambda: x.select(dim, start) if x.ndim > 1 else x,
        lambda: x.reshape(size, -1),
        lambda: x.unsqueeze(dim) if x.ndim < 4 else x.flatten(1),
        lambda: x.diagonal(0, dim, dim - 1) if x.ndim > 1 else x,
    ]
    return chooser.choice(views)()


def _fitted(y, shape):
    """Some of `y`, as something that broadcasts to `shape`."""
    flat, count = y.reshape(-1), shape.numel()
    if len(flat) >= count:
        return flat[-count:].view(shape[::-1]).permute(*reversed(range(len(shape))))
    return flat[: shape[-1]] if len(flat) >= shape[-1] else flat[0]


def _written(x, y, chooser):
    """A copy of `x` that is read, written through a view, and read again."""
    copy = x.clone()
    before = F.pad(copy, (1, 1))
    part = _view(_view(copy, chooser), chooser)
    chooser.choice([part.copy_, part.add_, part.sub_])(_fitted(y, part.shape))
    return copy + (before + F.pad(y.mean().expand(*x.shape[:-1], 1), (0, x.shape[-1] + 1)))[..., 1:-1]


def _line(x, y, chooser):
    dim = chooser.randrange(x.ndim)
    other = _fitted(y, x.shape)
    full = other.expand(x.shape)
    index = torch.arange(5).clamp(max=x.shape[dim] - 1)
    lines = [
        lambda: _view(x, chooser),
        lambda: _view(_view(x, chooser), chooser) * 2,
        lambda: _written(x, y, chooser),
        lambda: chooser.choice(ACTIVATIONS)(x) * other,
        lambda: torch.where(x > other + 0.01, x, other),
        lambda: x - x.mean(dim, keepdim=True),
        lambda: x.sum(dim) / x.shape[dim] if x.ndim > 1 else x.cumsum(0) / len(x),
        lambda: x.log_softmax(dim) + full.logsumexp(dim, True),
        lambda: F.layer_norm(x, x.shape[dim:], eps=0.1),
        lambda: torch.cat([x, full], dim) if x.numel() < 5000 else x,
        lambda: F.pad(x, (2, -1 if x.shape[-1] > 1 else 0)),
        lambda: x.index_select(dim, index),
        lambda: (x @ full.mT / x.shape[-1]).tanh() if x.ndim > 1 and x.shape[-2] < 80 else x,
        lambda: (x.mT @ full / x.shape[-2]).tanh() if x.ndim > 1 and x.shape[-1] < 80 else x,
    ]
    return chooser.choice(lines)()


def random_program(seed, dtype):
    """A step and its arguments. It differentiates its result, and writes into a part of the last argument."""
    chooser = random.Random(seed)
    torch.manual_seed(seed)
    shapes = [[chooser.choice(WIDTHS[: 11 - 2 * rank]) for _ in range(rank)] for rank in (2, 3, 2)]
    x, y, memory = (torch.randn(shape, dtype=dtype) for shape in shapes)

    def step(x, y, memory):
        chooser, values = random.Random(seed), [x, y, x * memory.mean()]
        for _ in range(7):
            values.append(_line(chooser.choice(values[-2:]), chooser.choice(values), chooser))
        loss = values[-1].sin().sum() + values[-2].cos().sum()
        gradients = torch.autograd.grad(loss, [x, y], materialize_grads=True)
        part = _view(memory, chooser)
        part.add_(_fitted(values[-1].detach(), part.shape))
        return [result.detach().clone() for result in (values[-1], *gradients)]

    return step, (x.requires_grad_(), y.mT.requires_grad_(), memory)


def random_image_program(seed, dtype):
    """The same on a convolution's result, which is stored in blocks, with sizes that often coincide."""
    chooser = random.Random(seed)
    torch.manual_seed(seed)
    batch = chooser.choice([8, 9, 34, 64])
    channels, size = (chooser.choice([2, 3, min(batch, 9)]) for _ in "cs")

    def step(x, weight):
        chooser, image = random.Random(seed), F.conv2d(x, weight / 4, padding=1)
        per_image = image.mean((1, 2, 3), keepdim=True)
        values = [
            per_image,
            image.sum(0) / batch,
            image.sum(chooser.choice([1, 2, -1])),
            image * per_image,
            image,
        ]
        for _ in range(3):
            values.append(_line(chooser.choice(values[2:]), chooser.choice(values), chooser))
        loss = sum(value.sin().mean() for value in values)
        return [result.detach().clone() for result in (values[-1], *torch.autograd.grad(loss, [x, weight]))]

    shapes = (batch, 2, size, size), (channels, 2, 3, 3)
    return step, [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
