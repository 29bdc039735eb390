"""What differs between frameworks. Only those that the program has already imported are touched."""

import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import psutil
from threadpoolctl import threadpool_limits


def loaded(name: str) -> Any:
    """The module if the program has imported it, else None."""
    return sys.modules.get(name)


def to_numpy(value: Any) -> np.ndarray:
    """A host copy of any framework's tensor, which later in-place updates do not reach."""
    torch, tf = loaded("torch"), loaded("tensorflow")
    if torch and isinstance(value, torch.Tensor):
        value = value.detach().to_dense().cpu()
        if value.dtype == torch.bfloat16:
            value = value.float()
        value = value.numpy(force=True)
    elif tf and isinstance(value, tf.IndexedSlices):
        value = tf.convert_to_tensor(value)
    elif tf and isinstance(value, tf.SparseTensor):
        value = tf.sparse.to_dense(value)
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array.copy()


def dtype_name(dtype: Any) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def wait_for_devices() -> None:
    """Return once all queued work is done, whether or not the caller kept its results."""
    if torch := loaded("torch"):
        if torch.cuda.is_initialized():
            for index in range(torch.cuda.device_count()):
                # Synchronising an unused GPU would create a context on it.
                if torch.cuda.memory_reserved(index):
                    torch.cuda.synchronize(index)
        elif torch.backends.mps.is_available():
            torch.mps.synchronize()
    if (tf := loaded("tensorflow")) and (
        tf.config.get_visible_devices("GPU") or not tf.config.experimental.get_synchronous_execution()
    ):
        tf.test.experimental.sync_devices()
    if jax := loaded("jax"):
        from jax._src.xla_bridge import backends_are_initialized

        # Keras imports JAX; asking for its arrays would start a back end that nobody uses.
        if backends_are_initialized():
            jax.block_until_ready(jax.live_arrays())


def share_gpu_at_full_precision() -> None:
    """Keep float32 from being rounded to TF32, and peers from reserving the whole GPU when they start."""
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := loaded("torch"):
        torch.manual_seed(seed)


def remember_generators() -> list[Callable[[], object]]:
    """Calls that put the global random generators back as they are now."""
    restorers: list[Callable[[], object]] = [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
    ]
    if torch := loaded("torch"):
        restorers.append(partial(torch.set_rng_state, torch.get_rng_state()))
        if torch.cuda.is_initialized():
            restorers.append(partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state()))
    return restorers


def overwrite(tensor: Any, values: np.ndarray) -> None:
    """Write into a tensor in place, if it is of a kind that can be written."""
    torch, tf = loaded("torch"), loaded("tensorflow")
    if torch and isinstance(tensor, torch.Tensor):
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(torch.from_numpy(values))
    elif tf and isinstance(tensor, tf.Variable):
        tensor.assign(values)
    elif isinstance(tensor, np.ndarray):
        tensor[...] = values


def usable_cores() -> list[int]:
    """The logical CPUs on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def default_threads() -> int:
    if torch := loaded("torch"):
        return torch.get_num_threads()
    return min(len(usable_cores()), psutil.cpu_count(logical=False) or 1)


def size_thread_pools(threads: int) -> None:
    """Set the process's thread count. TensorFlow and JAX read theirs once, when they first compute."""
    os.environ.update(dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "PJRT_NPROC"), str(threads)))
    threadpool_limits(threads)
    if torch := loaded("torch"):
        torch.set_num_threads(threads)


@contextmanager
def torch_threads(threads: int | None) -> Iterator[None]:
    torch = loaded("torch")
    with ExitStack() as restore:
        if torch and threads and threads != torch.get_num_threads():
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield


@contextmanager
def thread_budget(threads: int) -> Iterator[None]:
    """Hold every framework to `threads` cores.

    Running TensorFlow and JAX pools cannot be resized, so the process is also confined to that many cores.
    """
    cores = usable_cores()
    with torch_threads(threads), threadpool_limits(threads), ExitStack() as restore:
        if threads < len(cores) and hasattr(os, "sched_setaffinity"):
            restore.callback(_confine_threads, cores)
            _confine_threads(_siblings_last(cores)[:threads])
        yield


def _siblings_last(cores: list[int]) -> list[int]:
    """Order logical CPUs so that hyperthreads of one core are taken only when whole cores run out."""

    def is_second_sibling(core: int) -> bool:
        with suppress(OSError), open(f"/sys/devices/system/cpu/cpu{core}/topology/core_cpus_list") as file:
            return file.read().replace("-", ",").split(",")[0].strip() != str(core)
        return False

    return sorted(cores, key=is_second_sibling)


def _confine_threads(cores: list[int]) -> None:
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
