"""A hand-written LSTM cell, forward and backward, with the fixes marked.

python 03_custom_lstm.py                 needs only PyTorch
python 03_custom_lstm.py --accelerate    also needs speedgap
"""

import sys
import time

import torch
from torch import nn
from torch.nn import functional as F


class AccumulatingLinear(torch.autograd.Function):
    """A linear layer that adds to its weight's gradient in place, as Lua Torch's does.

    It writes `.grad` itself, so `torch.autograd.grad`, gradient hooks and DistributedDataParallel
    do not see that gradient.
    """

    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        weight.grad.addmm_(grad.t(), x)  # FIX: no new weight-sized tensor on each call
        return grad @ weight, None, grad.sum(0)


class Cell(nn.Module):
    def __init__(self, inputs=500, hidden=500, linear=AccumulatingLinear.apply):
        super().__init__()
        self.gates, self.linear = nn.Linear(inputs + hidden, 4 * hidden), linear

    def forward(self, x, state):
        h, c = state
        gates = self.linear(torch.cat([x, h], dim=1), self.gates.weight, self.gates.bias)
        i, f, g, o = gates.chunk(4, dim=1)  # FIX: one split. Each slice's backward pass fills a whole tensor.
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c


def iteration(cell, x, h, c, grad_h, grad_c):
    state = cell(x, (h, c))
    torch.autograd.backward(state, (grad_h, grad_c))
    return state


def over_sequence(cell, xs, state):
    outputs = []
    for x in xs:
        state = cell(x, state)
        outputs.append(state[0])
    return torch.stack(outputs), state


if __name__ == "__main__":
    torch.manual_seed(0)
    cell = Cell()
    if "--accelerate" in sys.argv:
        import speedgap

        cell.linear = F.linear  # speedgap adds the gradient in place by itself
        iteration = speedgap.accelerate(iteration)
        over_sequence = speedgap.scan

    x, h, c = (torch.randn(20, 500, requires_grad=True) for _ in range(3))
    grad_h, grad_c = torch.randn(20, 500), torch.randn(20, 500)
    started = time.perf_counter()
    for _ in range(1000):
        iteration(cell, x, h, c, grad_h, grad_c)
    print(f"gradient {x.grad.norm():.1f} after 1,000 iterations, in {time.perf_counter() - started:.2f} s")

    outputs, state = over_sequence(cell, torch.randn(100, 20, 500), (h, c))
    outputs.sum().backward()
    print(f"output {outputs.norm():.2f} over a sequence of 100 steps")
