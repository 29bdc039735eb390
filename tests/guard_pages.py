"""A pytest plugin that puts each piece of memory that native code touches between two unreadable pages.

Each piece touches the page after it, or with SPEEDGAP_GUARD=start the one before. One stray byte on that
side ends the process, so test_guard_pages.py runs this in a child.
"""

import ctypes
import mmap
import os
import types

import torch

from speedgap.engine import arena
from speedgap.engine.compiler import program
from speedgap.engine.scan import sequence, storage
from speedgap.engine.trace import Geometry

PAGE = mmap.PAGESIZE
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _spread(sizes):
    """Each piece's offset, and each guard's. The memory ends with the last guard."""
    offsets, guards = [], [0]
    for size in sizes:
        start = guards[-1] + PAGE
        guards.append(start + size + -size % PAGE)
        offsets.append(start if os.environ.get("SPEEDGAP_GUARD") == "start" else guards[-1] - size)
    return offsets, guards


def _protect(address, guards):
    for guard in guards:
        assert _mprotect(address + guard, PAGE, 0) == 0


def _guarded_bytes(sizes):
    offsets, guards = _spread(sizes)
    memory = torch.frombuffer(arena.pages(guards[-1] + PAGE), dtype=torch.uint8)
    _protect(memory.data_ptr(), guards)
    return memory, offsets


def empty_strided(shape, strides, *, dtype=torch.float32, device=None):
    size = Geometry(tuple(shape), tuple(strides)).end * dtype.itemsize
    memory, (offset,) = _guarded_bytes([size])
    piece = memory.untyped_storage()[offset : offset + size]
    return torch.empty(0, dtype=dtype).set_(piece, 0, shape, strides)


def _zeros_like(x):
    return empty_strided(x.shape, torch.empty_like(x).stride(), dtype=x.dtype).zero_()


class _Offsets(dict):
    guards = ()


def _lay_out(stages, lasting, lay_out=program.lay_out):
    buffers = list(lay_out(stages, lasting)[0])
    starts, guards = _spread(buffer.size * buffer.dtype.itemsize for buffer in buffers)
    offsets = _Offsets(zip(buffers, starts, strict=True))
    offsets.guards = guards
    return offsets, guards[-1] + PAGE


def _make_arena(self, compiled, make=arena.Arena.__init__):
    make(self, compiled)
    _protect(self.bytes.ctypes.data, compiled.offsets.guards)


def pytest_configure():
    torch.empty_strided = empty_strided  # makes the tests' inputs and weights, and a step's results
    program.lay_out, arena.Arena.__init__ = _lay_out, _make_arena
    sequence.torch = types.SimpleNamespace(**vars(torch) | {"zeros_like": _zeros_like})
    storage.Sequences.offsets = lambda self, length: _spread(self.sizes(length))[0]
    storage.Sequences.lease = lambda self, length: _guarded_bytes(self.sizes(length))[0]
