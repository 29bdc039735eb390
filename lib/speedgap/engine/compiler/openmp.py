"""PyTorch's OpenMP threads, on which compiled steps run."""

import ctypes
import os

import torch

from speedgap.engine.internals import native_symbol

_SOFT_PAUSE = 1  # OpenMP's omp_pause_soft, which keeps the thread count and the other settings


def most_threads() -> int:
    return torch.get_num_threads() if native_symbol("GOMP_parallel") else 1


def _stop_pool() -> None:
    """A forked child would wait for ever on pool threads that only its parent has.

    The parent's next parallel kernel starts them again.
    """
    if pause := native_symbol("omp_pause_resource_all"):
        ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int)(pause)(_SOFT_PAUSE)


# Trials start the pool even in programs that would never have, whichever candidate wins.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_pool)
