"""A compiled program's working memory, and the table through which it finds everything else."""

import mmap
from contextlib import suppress

import numpy as np
import torch

from speedgap.engine.compiler.program import ARENA, ENTRY_WORDS, FIRST_ENTRY, Program
from speedgap.engine.compiler.values import Buffer
from speedgap.engine.internals import WORD

_HUGE_PAGE = 2**21


def pages(size: int) -> mmap.mmap:
    """Zeroed, page-aligned memory, which a forked child does not share."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    if size > 2 * _HUGE_PAGE:
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class Arena:
    def __init__(self, program: Program) -> None:
        self.program, self.memory = program, pages(program.arena_bytes)
        self.bytes = np.frombuffer(self.memory, np.uint8)
        table_bytes = WORD * (FIRST_ENTRY + ENTRY_WORDS * len(program.entries))
        self.table = np.frombuffer(pages(table_bytes + -table_bytes % mmap.PAGESIZE), np.int64)
        self.table[ARENA] = self.bytes.ctypes.data
        self.table_address = self.table.ctypes.data

    def entry(self, buffer: Buffer) -> int:
        return self.table_address + WORD * self.program.entries[buffer]

    def tensor(self, buffer: Buffer) -> torch.Tensor:
        with torch.inference_mode(False):
            if not buffer.size:
                return torch.empty(0, dtype=buffer.dtype, device="cpu")
            offset = self.program.offsets[buffer]
            return torch.frombuffer(self.memory, dtype=buffer.dtype, count=buffer.size, offset=offset)

    def cell(self, buffer: Buffer) -> memoryview:
        """Reads and writes a one-element buffer as a Python number, at index 0."""
        return self.tensor(buffer).numpy().data

    def release(self) -> None:
        """Give the memory back until the next call, which needs none of its contents."""
        self.memory.madvise(mmap.MADV_DONTNEED)
