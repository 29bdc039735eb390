"""A captured cell, compiled: the loops over time, and the whole-sequence products before and after them."""

import ctypes
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from speedgap.engine.arena import pages
from speedgap.engine.compiler.schedule import CACHE_LINE
from speedgap.engine.scan.cell import Step
from speedgap.engine.scan.repeated import Repeated, Track, repeated
from speedgap.engine.scan.taps import Piece

# Whole-sequence products take this many rows a pass, so that no length is compiled in. A weight
# gradient takes the larger number while it can, since each of its passes rewrites the whole gradient.
_ROWS, _MANY_ROWS = 48, 192


class Sequences:
    """Places for one tensor a step, of each kind, in one block of memory that is reused once it is let go."""

    def __init__(self, examples: Sequence[Tensor]) -> None:
        self.examples, self.spare = [x.detach() for x in examples], list[np.ndarray]()
        self.steps = [x.nbytes for x in examples]
        # Room for a last state, or for rows that fill up a pass, however wide a product takes them to be.
        self.margins = [x.nbytes + _ROWS * x.itemsize * (x.shape or (1,))[-1] for x in examples]

    def offsets(self, length: int) -> list[int]:
        ends = [0]
        for step, margin in zip(self.steps, self.margins, strict=True):
            ends.append(ends[-1] + -(-(length * step + margin) // CACHE_LINE) * CACHE_LINE)
        return ends

    def lease(self, length: int) -> Tensor:
        """Fresh memory would cost a page fault for every 4 KiB, on every call."""
        size = self.offsets(length)[-1]
        memory = self.spare.pop() if self.spare else None
        if memory is None or not size <= len(memory) <= 4 * size:
            memory = np.frombuffer(pages(size), np.uint8)
        weakref.finalize(lent := memory[:size], self.spare.__setitem__, slice(None), [memory])
        return torch.from_numpy(lent)

    def tracks(self, lease: Tensor, length: int) -> list[Track]:
        start = lease.data_ptr()
        return [
            (start + offset, step) for offset, step in zip(self.offsets(length), self.steps, strict=False)
        ]

    def read(self, track: Track, index: int, count: int | None = None) -> Tensor:
        """A copy of one step, or of `count` steps."""
        example = self.examples[index]
        copy = torch.empty(example.shape if count is None else (count, *example.shape), dtype=example.dtype)
        _move(copy.data_ptr(), track[0], copy.nbytes)
        return copy

    def clear_margins(self, tracks: list[Track], length: int) -> None:
        for (start, step), margin in zip(tracks, self.margins, strict=True):
            ctypes.memset(start + length * step, 0, margin)


def _move(target: int, source: int, size: int) -> None:
    """Large copies go through PyTorch, which shares them among its threads."""
    if size < 2**20 or size % 4:
        ctypes.memmove(target, source, size)
        return
    into, data = (
        torch.frombuffer((ctypes.c_char * size).from_address(at), dtype=torch.int32)
        for at in (target, source)
    )
    into.copy_(data)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous()


def _write(track: Track, tensor: Tensor) -> None:
    tensor = _plain(tensor)
    _move(track[0], tensor.data_ptr(), tensor.nbytes)


def _at(track: Track, step: int) -> Track:
    return track[0] + step * track[1], track[1]


def _backwards(track: Track, length: int) -> Track:
    return _at(track, length - 1)[0], -track[1]


def _add_weight_gradient(rows: Tensor, grad: Tensor, total: Tensor) -> Tensor:
    """A product that is laid out like the total is added to it tile by tile."""
    return total.add_(rows.T @ grad) if total.stride(1) == 1 else total.T.add_(grad.T @ rows)


class WholeProduct:
    """One piece's products over all steps: its value if it is hoisted, and its gradients."""

    def __init__(self, piece: Piece, step: Step, result: int, name: str) -> None:
        self.piece, self.result, self.name = piece, result, name
        self.weight = step.given.index(piece.weight)
        self.dtype, (self.inputs, self.outputs) = piece.weight.dtype, piece.matrix.shape
        self.rows_a_step = step.slots[result].numel() // self.outputs

    def compile(self, function: Any, rows: int, steady: int) -> Repeated:
        narrow, wide = (torch.zeros(rows, n, dtype=self.dtype) for n in (self.inputs, self.outputs))
        matrix = torch.empty_strided(self.piece.matrix.shape, self.piece.matrix.strides, dtype=self.dtype)
        return repeated(function, narrow, wide, matrix.zero_(), steady=steady, name=self.name)

    def run(
        self, program: Repeated, rows: int, span: tuple[int, int], narrow: Track, wide: Track, matrix: Tensor
    ) -> None:
        size = self.dtype.itemsize
        tracks = [
            (track[0] + span[0] * n * size, rows * n * size)
            for track, n in ((narrow, self.inputs), (wide, self.outputs))
        ]
        program.run(
            math.ceil((span[1] - span[0]) / rows),
            [*tracks, (matrix.data_ptr() + self.piece.matrix.offset * size, 0)],
        )


class CompiledCell:
    def __init__(self, forward: Step, backward: Step | None, members: int, name: str) -> None:
        self.members, self.lock = members, threading.Lock()
        self.kept = Sequences(forward.slots)
        self.forward_loop = Repeated(forward.trace, forward.tracked, forward.given, name)
        self.projections = []
        for tap in forward.taps:
            for count, piece in enumerate(piece for piece in tap.pieces if piece.hoisted):
                product = WholeProduct(piece, forward, tap.result, name)
                function = (lambda x, y, w: y.add_(x @ w)) if count else (lambda x, y, w: y.copy_(x @ w))
                self.projections.append((product, product.compile(function, _ROWS, 1)))
        if backward:
            self._compile_backward(backward, name)

    def _compile_backward(self, step: Step, name: str) -> None:
        self.carried, self.gradient_of, self.summed = step.carried, step.gradient_of, step.summed
        self.backward_loop = Repeated(step.trace, step.tracked, step.given, name)
        examples = {sequence: step.slots[slot] for slot, sequence in step.gradient_of.items()}
        # The last sequence gathers the gradient of xs.
        self.gradients = Sequences([*examples.values(), step.slots[0]])
        self.to_weights: list[tuple[Any, ...]] = []
        self.to_inputs: list[tuple[WholeProduct, Repeated]] = []
        for tap in step.taps:
            for piece in tap.pieces if tap.result in step.gradient_of else ():
                product = WholeProduct(piece, step, tap.result, name)
                if piece.to_weight:
                    programs = [product.compile(_add_weight_gradient, n, 0) for n in (_MANY_ROWS, _ROWS)]
                    self.to_weights.append((product, *programs))
                if piece.hoisted and piece.to_source:
                    self.to_inputs.append(
                        (product, product.compile(lambda x, g, w: x.add_(g @ w.T), _ROWS, 1))
                    )

    def forward(
        self, xs: Tensor, state: Sequence[Tensor], given: Sequence[Any]
    ) -> tuple[Tensor, list[Tensor]] | None:
        """What the backward pass needs, then the outputs and the last state; None if an assumption fails."""
        length, kept, members = len(xs), self.kept, range(1, 1 + self.members)
        tracks = kept.tracks(lease := kept.lease(length), length)
        kept.clear_margins(tracks, length)
        for track, tensor in zip(tracks, (xs, *state), strict=False):
            _write(track, tensor)
        with self.lock:
            for product, program in self.projections:
                span = (0, length * product.rows_a_step)
                product.run(program, _ROWS, span, tracks[0], tracks[product.result], given[product.weight])
            if not self.forward_loop.run(
                length, [*tracks, *(_at(tracks[n], 1) for n in members), *_steady(given)]
            ):
                return None
        results = [
            kept.read(_at(tracks[1], 1), 1, length),
            *(kept.read(_at(tracks[n], length), n) for n in members),
        ]
        kept.clear_margins(tracks, length)
        return lease, results

    def backward(
        self, lease: Tensor, length: int, given: Sequence[Any], seeds: Sequence[Any], wants_xs: bool
    ) -> list[Any]:
        """Gradients of xs, the state and `given`, from those of the outputs and the last state."""
        kept, examples = self.kept.tracks(lease, length), self.kept.examples
        tracks = self.gradients.tracks(scratch := self.gradients.lease(length), length)
        self.gradients.clear_margins(tracks, length)
        carries = {n: torch.zeros_like(examples[1 + n]) for n in self.carried}
        for n, carry in carries.items():
            if seeds[1 + n] is not None:
                carry.copy_(seeds[1 + n])
        from_outputs = torch.zeros_like(examples[1]) if seeds[0] is None else _plain(seeds[0])
        weights = {*self.summed, *(product.weight for product, *_ in self.to_weights)}
        sums = {n: torch.zeros_like(given[n]) for n in weights}
        moving = [_backwards(track, length) for track in kept]
        moving += [(carry.data_ptr(), 0) for carry in carries.values()]
        moving.append(
            _backwards((from_outputs.data_ptr(), 0 if seeds[0] is None else examples[1].nbytes), length)
        )
        moving += [_backwards(track, length) for track in tracks[:-1]]
        with self.lock:
            self.backward_loop.run(
                length, [*moving, *((sums[n].data_ptr(), 0) for n in self.summed), *_steady(given)]
            )
            for product, many, few in self.to_weights:
                rows = length * product.rows_a_step
                operands = (
                    kept[product.piece.source],
                    tracks[self.gradient_of[product.result]],
                    sums[product.weight],
                )
                product.run(many, _MANY_ROWS, (0, rows - rows % _MANY_ROWS), *operands)
                product.run(few, _ROWS, (rows - rows % _MANY_ROWS, rows), *operands)
            to_xs = self._to_xs(tracks, length, given) if wants_xs else None
        del scratch
        return [to_xs, *map(carries.get, range(self.members)), *map(sums.get, range(len(given)))]

    def _to_xs(self, tracks: list[Track], length: int, given: Sequence[Any]) -> Tensor | None:
        total, size = tracks[-1], length * tracks[-1][1]
        if 0 in self.gradient_of:
            ctypes.memmove(total[0], tracks[self.gradient_of[0]][0], size)
        elif self.to_inputs:
            ctypes.memset(total[0], 0, size)
        else:
            return None
        for product, program in self.to_inputs:
            gradient = tracks[self.gradient_of[product.result]]
            product.run(
                program, _ROWS, (0, length * product.rows_a_step), total, gradient, given[product.weight]
            )
        return self.gradients.read(total, -1, length)


def _steady(given: Sequence[Any]) -> list[Any]:
    return [(x.data_ptr(), 0) if isinstance(x, Tensor) else x for x in given]
