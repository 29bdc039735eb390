"""Cells that `nn.LSTM` cannot stand in for, written as anyone would."""

import torch
from torch import Tensor, nn

State = tuple[Tensor, Tensor]


class GruCell(nn.Module):
    """With the reset gate applied before the product, unlike `nn.GRU`."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.gates = nn.Linear(inputs + hidden, 2 * hidden)
        self.candidate = nn.Linear(inputs + hidden, hidden)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        reset, update = self.gates(torch.cat([x, h], -1)).sigmoid().chunk(2, -1)
        candidate = self.candidate(torch.cat([x, reset * h], -1)).tanh()
        return (1 - update) * h + update * candidate


class PeepholeCell(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.gates = nn.Linear(inputs + hidden, 4 * hidden)
        self.peep_i, self.peep_f, self.peep_o = (nn.Parameter(0.1 * torch.randn(hidden)) for _ in range(3))

    def forward(self, x: Tensor, state: State) -> State:
        h, c = state
        i, f, g, o = self.gates(torch.cat([x, h], -1)).chunk(4, -1)
        c = torch.sigmoid(f + self.peep_f * c) * c + torch.sigmoid(i + self.peep_i * c) * g.tanh()
        return torch.sigmoid(o + self.peep_o * c) * c.tanh(), c


class LayerNormCell(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.from_x, self.from_h = (nn.Linear(size, 4 * hidden, bias=False) for size in (inputs, hidden))
        self.norm_x, self.norm_h, self.norm_c = (nn.LayerNorm(n * hidden) for n in (4, 4, 1))
        # At full gain the recurrence is chaotic, and rounding errors grow a hundredfold over a sequence.
        nn.init.constant_(self.norm_h.weight, 0.1)

    def forward(self, x: Tensor, state: State) -> State:
        h, c = state
        i, f, g, o = (self.norm_x(self.from_x(x)) + self.norm_h(self.from_h(h))).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * self.norm_c(c).tanh(), c


class MultiplicativeCell(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.from_x, self.from_h = (nn.Linear(size, hidden, bias=False) for size in (inputs, hidden))
        self.gates = nn.Linear(inputs + hidden, 4 * hidden)

    def forward(self, x: Tensor, state: State) -> State:
        h, c = state
        i, f, g, o = self.gates(torch.cat([x, self.from_x(x) * self.from_h(h)], -1)).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c
