"""Finds a cell's products with its weights, and takes out of the loop what need not be in it.

A product's input is split where it was concatenated. The part that comes straight from `x` is computed for
the whole sequence beforehand; no weight gradient is computed in the loop at all.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from speedgap.engine.capture.heap import Heap
from speedgap.engine.capture.tensors import Tensors
from speedgap.engine.scan.transcript import Transcriber
from speedgap.engine.trace import Block, Geometry, Unsupported


@dataclass(frozen=True)
class Piece:
    """Part of a product: the rows in slot `source`, times a matrix that lies in input `weight`."""

    source: int
    hoisted: bool
    weight: Block
    matrix: Geometry  # (in, out)
    to_weight: bool  # whether gradients flow there
    to_source: bool


@dataclass
class Tap:
    """One product. Slot `result` keeps its value for every step, with its bias if that is a whole input."""

    result: int
    pieces: list[Piece]
    bias: Block | None  # if gradients flow there


def _product(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return rows @ matrix if bias is None else rows @ matrix + bias


class _Recalled(torch.autograd.Function):
    """A product whose value was kept. Gradients go to it, and on to its recurrent inputs."""

    @staticmethod
    def forward(ctx: Any, kept: Tensor, matrices: list[Tensor], *_: Tensor) -> Tensor:
        ctx.matrices = matrices
        return kept.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        wanted = zip(ctx.matrices, ctx.needs_input_grad[2:], strict=True)
        return grad, None, *(grad @ matrix.T if needed else None for matrix, needed in wanted)


class CellTensors(Tensors):
    """`slots` holds one step of each sequence: x, the state, then what the taps add."""

    def __init__(self, heap: Heap, slots: list[Tensor], backward: bool) -> None:
        super().__init__(heap)
        self.slots, self.backward = slots, backward
        self.blocks = [self.recorder.add_input(slot, "") for slot in slots]
        self.taps: list[Tap] = []
        self.joined: dict[int, tuple[list[Tensor], list[int]]] = {}
        self.transcriber = Transcriber(self.recorder)

    def get(self, tensor: Tensor, name: str) -> Any:
        return tensor.detach() if name == "data" else super().get(tensor, name)

    def set(self, tensor: Tensor, name: str, value: Any) -> None:
        raise Unsupported(f"it sets a tensor's {name}")

    def differentiate(self, *_: Any) -> Any:
        raise Unsupported("it computes gradients itself")

    def add_slot(self, value: Tensor) -> int:
        self.slots.append(value)
        self.blocks.append(self.recorder.add_input(value, ""))
        return len(self.slots) - 1

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], name: str = "") -> Any:
        if name in _STOCK_CELLS:
            return _STOCK_CELLS[name](self, *self.host.fix(list(args)))
        if name == "detach_":
            raise Unsupported("it detaches a tensor in place; use detach")
        product: Any = None
        if name == "linear":
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            product = given["input"], given["weight"].t(), given.get("bias")
        elif name in ("mm", "matmul", "addmm") and not kwargs:
            product = (*args[1:], args[0]) if name == "addmm" else (*args, None)
        if product and self.is_weight(product[1], product[0]):
            rows, matrix, bias = product
            if bias is None or self.is_bias(bias, matrix):
                return self.tapped(rows, matrix, bias)
            return self.tapped(rows, matrix, None) + bias
        result = super().call(function, args, kwargs, name)
        if name in ("cat", "concat", "concatenate", "hstack"):
            parts = [result, *self.host.fix(args[0] if args else kwargs["tensors"])]
            alike = all(part.shape[:-1] == result.shape[:-1] and part.dtype == result.dtype for part in parts)
            if alike and result.requires_grad == any(part.requires_grad for part in parts[1:]):
                self.joined[id(result)] = parts, self.versions(parts)
        return result

    def versions(self, tensors: list[Tensor]) -> list[int]:
        return [self.recorder.writes[self.recorder.view(tensor).block] for tensor in tensors]

    def is_weight(self, matrix: Any, rows: Any) -> bool:
        if not (isinstance(matrix, Tensor) and isinstance(rows, Tensor) and matrix.ndim == 2 and rows.ndim):
            return False
        view = self.recorder.view(matrix)
        fits = rows.shape[-1] == len(matrix) and rows.dtype == matrix.dtype and matrix.is_floating_point()
        own = view.block.origin == "input" and view.block not in self.blocks and view.block.geometry.dense
        return fits and own and all(view.geometry.strides) and rows.numel() > 0

    def is_bias(self, bias: Any, matrix: Tensor) -> bool:
        block = self.recorder.inputs.get(id(bias))
        fits = block and bias.shape == matrix.shape[1:] and bias.dtype == matrix.dtype
        return bool(fits) and block not in self.blocks

    def tapped(self, rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        with self.transcriber.muted():
            result = self._tap(rows, matrix, bias)
        self.transcriber.note(_product, (rows, matrix, bias), {}, result)
        return result

    def _parts_of(self, rows: Tensor) -> list[Tensor]:
        """What `rows` was concatenated from, if nothing has changed since."""
        (_, *parts), versions = self.joined.get(id(rows), ([rows, rows], []))
        whole = sum(part.shape[-1] for part in parts) == rows.shape[-1]
        return parts if whole and versions == self.versions([rows, *parts]) else [rows]

    def _tap(self, rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        parts, flows = self._parts_of(rows), torch.is_grad_enabled()
        with self.recorder.paused(), torch.no_grad():
            value = _product(rows, matrix, bias).contiguous()
        pieces, recurrent = [], []
        for part, share in zip(parts, matrix.split([part.shape[-1] for part in parts]), strict=True):
            source, weight = self.slot_of(part), self.recorder.view(share)
            to_weight, to_source = flows and matrix.requires_grad, flows and part.requires_grad
            pieces.append(Piece(source, source == 0, weight.block, weight.geometry, to_weight, to_source))
            if source != 0:
                recurrent.append((part, share.detach()))
        trains_bias = flows and bias is not None and bias.requires_grad
        slot = self.add_slot(value.requires_grad_(self.backward))
        self.taps.append(Tap(slot, pieces, self.recorder.inputs[id(bias)] if trains_bias else None))
        needs_gradient = flows and (rows.requires_grad or matrix.requires_grad or trains_bias)
        if self.backward:
            shares, sources = [share for _, share in recurrent], [part for part, _ in recurrent]
            return _Recalled.apply(value if needs_gradient else value.detach(), shares, *sources)
        with torch.no_grad():
            terms = [part @ share for part, share in recurrent]
            if len(recurrent) < len(pieces):  # the hoisted products are in the slot already
                terms.append(value)
            if bias is not None:
                terms.append(bias)
            total = sum(terms[1:], terms[0])
            if total is not value:
                value.copy_(total)
        return total.clone().requires_grad_(needs_gradient).clone()

    def slot_of(self, part: Tensor) -> int:
        """The slot that holds these rows for every step, made now if there is none."""
        block = self.recorder.view(part).block
        if block in self.blocks and part.is_contiguous() and part.numel() == block.geometry.numel:
            return self.blocks.index(block)
        with self.recorder.paused():
            slot = self.add_slot(part.new_zeros(part.shape))
        if not self.backward:
            self.slots[slot].copy_(part.detach())
        return slot

    def linear(self, *args: Any) -> Tensor:
        return self.call(F.linear, args, {}, "linear")


def _lstm(tensors: CellTensors, x: Tensor, state: Any, w_x: Tensor, w_h: Tensor, b_x: Any, b_h: Any) -> Any:
    i, f, g, o = (tensors.linear(x, w_x, b_x) + tensors.linear(state[0], w_h, b_h)).chunk(4, -1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru(tensors: CellTensors, x: Tensor, h: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any, b_h: Any) -> Tensor:
    ours, theirs = tensors.linear(x, w_x, b_x).chunk(3, -1), tensors.linear(h, w_h, b_h).chunk(3, -1)
    reset, keep = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
    new = (ours[2] + reset * theirs[2]).tanh()
    return new + keep * (h - new)


def _plain(activation: Any) -> Any:
    return lambda t, x, h, w_x, w_h, b_x, b_h: activation(t.linear(x, w_x, b_x) + t.linear(h, w_h, b_h))


# PyTorch's own cells are single calls into C++, where their products cannot be seen.
_STOCK_CELLS = {
    "lstm_cell": _lstm,
    "gru_cell": _gru,
    "rnn_tanh_cell": _plain(torch.tanh),
    "rnn_relu_cell": _plain(torch.relu),
}
