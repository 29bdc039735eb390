"""Question 3: a hand-written LSTM cell."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Cell(nn.Module):
    """As posted: one product from the concatenated input and state, then four slices."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.hidden = hidden
        self.gates = nn.Linear(inputs + hidden, 4 * hidden)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        h, c = state
        n = self.hidden
        gates = self.gates(torch.cat([x, h], dim=1))
        i = torch.sigmoid(gates[:, :n])
        f = torch.sigmoid(gates[:, n : 2 * n])
        g = torch.tanh(gates[:, 2 * n : 3 * n])
        o = torch.sigmoid(gates[:, 3 * n :])
        c = f * c + i * g
        return o * torch.tanh(c), c


class Inputs(NamedTuple):
    """`x`, `h` and `c` need gradients; those of the new `h` and `c` are given."""

    x: Tensor
    h: Tensor
    c: Tensor
    grad_h: Tensor
    grad_c: Tensor


def problem(
    batch: int = 20, hidden: int = 500, seed: int = 0, device: str = "cpu", length: int | None = None
) -> tuple[Cell, Inputs]:
    """With a `length`, `x` is a sequence, time first."""
    torch.manual_seed(seed)
    cell = Cell(hidden, hidden).to(device)
    x = torch.randn((batch, hidden) if length is None else (length, batch, hidden)).to(device)
    h, c, grad_h, grad_c = (torch.randn(batch, hidden).to(device) for _ in range(4))
    return cell, Inputs(x.requires_grad_(), h.requires_grad_(), c.requires_grad_(), grad_h, grad_c)


def gradients(cell: Cell, inputs: Inputs) -> list[Tensor | None]:
    return [tensor.grad for tensor in (*cell.parameters(), *inputs[:3])]


def as_builtin(cell: Cell) -> nn.LSTM:
    """An `nn.LSTM` with the cell's weights."""
    weight, n = cell.gates.weight, cell.hidden
    builtin = nn.LSTM(weight.shape[1] - n, n, device=weight.device)
    values = (weight[:, :-n], weight[:, -n:], cell.gates.bias, torch.zeros_like(cell.gates.bias))
    builtin.load_state_dict(dict(zip(builtin.state_dict(), values, strict=True)))
    return builtin


def builtin_gradients(builtin: nn.LSTM, inputs: Inputs) -> list[Tensor | None]:
    """`gradients`, for the result of `as_builtin`."""
    from_input, from_state, bias, _ = (weight.grad for weight in builtin.parameters())
    assert from_input is not None and from_state is not None
    return [torch.cat([from_input, from_state], dim=1), bias, *(tensor.grad for tensor in inputs[:3])]
