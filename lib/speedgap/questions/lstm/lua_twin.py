"""The LSTM cell in a Lua Torch that the user already has. `twin.lua` is its other half."""

import os
import shutil
import signal
import subprocess
import tempfile
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from speedgap.frameworks import to_numpy
from speedgap.questions.lstm import Cell, Inputs
from speedgap.timing.load import count_as_ours
from speedgap.timing.sampling import BLOCK_SECONDS, time_calls
from speedgap.timing.variant import Variant

NAME = "Lua Torch"
INTERPRETER_VARIABLE = "SPEEDGAP_LUA_TORCH"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_DONE = "done "


class LuaTorchError(RuntimeError):
    """The message continues a sentence that starts with "Lua Torch"."""


class Installation(NamedTuple):
    version: str
    blas: str  # with the kernel that it chose for this processor


class _Lua:
    """A running `twin.lua`, suspended between requests so that its idle threads cannot spin."""

    def __init__(self, threads: int) -> None:
        named = os.environ.get(INTERPRETER_VARIABLE)
        interpreter = shutil.which(os.path.expanduser(named or "th"))
        if not interpreter or os.name != "posix":
            raise LuaTorchError(
                f"was not found: {INTERPRETER_VARIABLE} names no program that can be run"
                if named
                else f"is not installed (put `th` on PATH, or name its interpreter in {INTERPRETER_VARIABLE})"
            )
        self.folder = Path(tempfile.mkdtemp(prefix="speedgap-"))
        settings = dict.fromkeys(_THREAD_VARIABLES, str(threads)) | {"SPEEDGAP_TENSORS": str(self.folder)}
        # In a group of its own, a wrapper script's children are suspended too, and end if we are killed.
        self.process = subprocess.Popen(
            [interpreter, Path(__file__).with_name("twin.lua")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | settings,
            process_group=0,
            text=True,
            errors="replace",
        )
        self.close = weakref.finalize(self, _end, self.process, self.folder)
        count_as_ours(self.process)
        self.ask("threads", threads)

    def ask(self, *request: object) -> str:
        process, said = self.process, []
        assert process.stdin and process.stdout
        if not self.close.alive:
            raise LuaTorchError("was stopped earlier: build this variant again")
        try:
            with suppress(BrokenPipeError):  # it has ended, and its output says why
                os.write(process.stdin.fileno(), f"{' '.join(map(str, request))}\n".encode())
            os.killpg(process.pid, signal.SIGCONT)
            for line in process.stdout:
                if line.startswith(_DONE):
                    os.killpg(process.pid, signal.SIGSTOP)
                    return line.removeprefix(_DONE).strip()
                said.append(line.strip())
            raise LuaTorchError(f"cannot run the nngraph cell: {_first_error(said)}")
        except BaseException:
            self.close()  # or a late reply would be taken for the next request's
            raise


def _first_error(lines: list[str]) -> str:
    """Without the folders that Lua puts before it, since a record may be shared."""
    return next(filter(None, lines), "it ended without a message").rpartition(os.sep)[2].rstrip(":")


def _end(process: subprocess.Popen[str], folder: Path) -> None:
    with process, suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    shutil.rmtree(folder)


def installation() -> Installation:
    """Raises `LuaTorchError` if there is none that can load nngraph."""
    lua = _Lua(threads=1)
    return Installation(lua.ask("version"), lua.ask("blas"))


def forward_backward(cell: Cell, inputs: Inputs, threads: int | None = None) -> Variant:
    """On the CPU, by default with PyTorch's thread count. Gradients accumulate, as PyTorch's do."""
    lua = _Lua(threads or torch.get_num_threads())
    given = {"weight": cell.gates.weight, "bias": cell.gates.bias, **inputs._asdict()}
    arrays = {name: to_numpy(tensor) for name, tensor in given.items()}
    if any(array.dtype != np.float32 for array in arrays.values()):
        raise ValueError(f"the {NAME} twin computes in float32, so its weights and inputs must be float32")
    totals = {f"total_{name}": np.zeros_like(arrays[name]) for name in ("weight", "bias", "x", "h", "c")}
    outputs = {f"new_{name}": np.zeros_like(arrays[name]) for name in ("h", "c")}
    arrays |= totals | outputs
    for name, array in arrays.items():
        array.tofile(lua.folder / name)
        is_one_step = name in ("x", "total_x") and array.ndim == 2
        lua.ask("load", name, *((1, *array.shape) if is_one_step else array.shape))
    lua.ask("build")

    def read(name: str) -> np.ndarray:
        lua.ask("save", name)
        return np.fromfile(lua.folder / name, np.float32).reshape(arrays[name].shape)

    def one_iteration() -> tuple[np.ndarray, ...]:
        lua.ask("run", 1)
        return tuple(map(read, outputs))

    # A request takes some tens of microseconds, so each one asks for a whole block of iterations.
    lua.ask("run", 1)  # the first also allocates every buffer
    iterations = 1
    while min(time_calls(partial(lua.ask, "run", iterations), 1) for _ in range(2)) < BLOCK_SECONDS:
        iterations *= 2
    for name in totals:
        lua.ask("zero", name)
    return Variant(
        lambda: lua.ask("run", iterations),
        checked_call=one_iteration,
        state=lambda: list(map(read, totals)),
        items=iterations,
        framework=NAME,
    )
