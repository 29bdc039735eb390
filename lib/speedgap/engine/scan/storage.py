"""Where a cell's tensors are kept for every step of a sequence."""

import ctypes
import itertools
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from speedgap.engine.arena import pages
from speedgap.engine.scan.repeated import Track
from speedgap.engine.trace import ALIGNMENT

# Whole-sequence products take this many rows a pass, so that no length is compiled in.
ROWS = 48
_SPACING = 256


def as_matrix(memory: Tensor, start: int, rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """The part of a lease that begins at the address `start`."""
    first = (start - memory.data_ptr()) // dtype.itemsize
    return memory.view(dtype).as_strided((rows, width), (width, 1), first)


class Sequences:
    """Places for one tensor a step, of each kind, in one block of memory that is reused once it is let go."""

    def __init__(self, examples: Sequence[Tensor], row_widths: Sequence[int]) -> None:
        """Whole-sequence products see each sequence as rows, of at most its `row_widths` elements."""
        self.examples, self.spare = [x.detach() for x in examples], list[np.ndarray]()
        self.steps = [x.nbytes for x in examples]
        self.latest_offsets: tuple[int, list[int]] = (0, [])
        # Room for a last state, or for the rows that fill up a product's last pass.
        self.margins = [
            max(x.nbytes, ROWS * width * x.itemsize) for x, width in zip(examples, row_widths, strict=True)
        ]

    def sizes(self, length: int) -> list[int]:
        return [length * step + margin for step, margin in zip(self.steps, self.margins, strict=True)]

    def offsets(self, length: int) -> list[int]:
        """Where each sequence starts in a lease, and then where the lease ends."""
        known_for, offsets = self.latest_offsets
        if length != known_for:
            offsets = [0, *itertools.accumulate(size + -size % _SPACING for size in self.sizes(length))]
            self.latest_offsets = length, offsets
        return offsets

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

    @staticmethod
    def plain(tensor: Tensor) -> Tensor:
        """Its elements in order, at an address that any kernel can read."""
        tensor = tensor.resolve_neg().contiguous()
        return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor

    def read(self, track: Track, index: int, count: int | None = None) -> Tensor:
        """A copy of one step, or of `count` steps."""
        example = self.examples[index]
        copy = example.new_empty(example.shape if count is None else (count, *example.shape))
        self.move(copy.data_ptr(), track[0], copy.nbytes)
        return copy

    def write(self, track: Track, tensor: Tensor) -> None:
        tensor = self.plain(tensor)
        self.move(track[0], tensor.data_ptr(), tensor.nbytes)

    def clear_margins(self, tracks: list[Track], length: int) -> None:
        for (start, step), margin in zip(tracks, self.margins, strict=True):
            self.clear(start + length * step, margin)

    def clear(self, start: int, size: int) -> None:
        ctypes.memset(start, 0, size)

    def move(self, target: int, source: int, size: int) -> None:
        """Large copies go through PyTorch, which shares them among its threads."""
        if size < 2**20 or size % 4:
            ctypes.memmove(target, source, size)
            return
        into, data = (
            torch.frombuffer((ctypes.c_char * size).from_address(at), dtype=torch.int32)
            for at in (target, source)
        )
        into.copy_(data)
