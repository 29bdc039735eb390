"""Products over a whole sequence: those that are hoisted out of the loop, and the gradients after it."""

import enum
import math

import torch
from torch import Tensor

from speedgap.engine.scan.cell import Step
from speedgap.engine.scan.repeated import Track, repeated
from speedgap.engine.scan.storage import ROWS
from speedgap.engine.scan.taps import Piece

# A weight gradient takes this many rows a pass while it can, since each pass rewrites the whole gradient.
_MANY_ROWS = 192

Rows = tuple[Tensor, Track]  # a sequence, and the memory in which it lies


class Role(enum.Enum):
    SET, ADD, TO_WEIGHT, TO_INPUT = range(4)

    def apply(self, narrow: Tensor, wide: Tensor, matrix: Tensor) -> None:
        """`narrow` stands for the product's input, and `wide` for its result."""
        if self is Role.SET:
            wide.copy_(narrow @ matrix)
        elif self is Role.ADD:
            wide.add_(narrow @ matrix)
        elif self is Role.TO_INPUT:
            narrow.add_(wide @ matrix.T)
        elif matrix.stride(1) == 1:  # a product that is laid out like the total is added to it tile by tile
            matrix.add_(narrow.T @ wide)
        else:
            matrix.T.add_(wide.T @ narrow)


class WholeProduct:
    def __init__(self, piece: Piece, step: Step, result: int, role: Role, name: str) -> None:
        self.piece, self.result, self.role = piece, result, role
        self.weight, self.dtype, self.widths = (
            step.given.index(piece.weight),
            piece.weight.dtype,
            piece.matrix.shape,
        )
        self.rows_a_step = step.slots[result].numel() // self.widths[1]
        self.compile(name)

    def compile(self, name: str) -> None:
        to_weight = self.role is Role.TO_WEIGHT
        self.programs = {}
        for rows in (_MANY_ROWS, ROWS) if to_weight else (ROWS,):
            narrow, wide = (torch.zeros(rows, width, dtype=self.dtype, device="cpu") for width in self.widths)
            matrix = narrow.new_empty_strided(self.widths, self.piece.matrix.strides).zero_()
            self.programs[rows] = repeated(
                self.role.apply, narrow, wide, matrix, steady=not to_weight, name=name
            )

    def run(self, length: int, narrow: Rows, wide: Rows, weight: Tensor) -> None:
        size, done, total = self.dtype.itemsize, 0, length * self.rows_a_step
        for rows, program in self.programs.items():
            passes = math.ceil((total - done) / rows) if rows == ROWS else total // rows
            tracks = [
                (track[0] + done * width * size, rows * width * size)
                for (_, track), width in zip((narrow, wide), self.widths, strict=True)
            ]
            program.run(passes, [*tracks, (weight.data_ptr() + self.piece.matrix.offset * size, 0)])
            done += passes * rows
