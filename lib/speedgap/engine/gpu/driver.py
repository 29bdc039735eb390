"""The CUDA driver, as far as compiled steps need it. All work goes to PyTorch's current stream."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from speedgap.engine import internals
from speedgap.engine.gpu import ptx

THREADS = 256  # in every block
# Kernels that agree on how much of the cache is shared memory can follow each other without a pause.
_SHARED_PERCENT = 50

Work = Callable[[], object]


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Destroying an old graph would spoil a capture, and so would cuDNN's timing of its algorithms."""
    collecting, benchmark = gc.isenabled(), torch.backends.cudnn.benchmark
    gc.disable()
    torch.backends.cudnn.benchmark = False
    try:
        with torch.inference_mode(False):
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
        if collecting:
            gc.enable()


class Driver:
    def __init__(self, index: int) -> None:
        from cuda.bindings import driver

        self.api, self.index, self.device = driver, index, torch.device("cuda", index)
        chip = torch.cuda.get_device_properties(index)
        self.generation = ptx.generation_of((chip.major, chip.minor))
        self.processors = chip.multi_processor_count
        self.context = self.check(driver.cuDevicePrimaryCtxRetain(self.check(driver.cuDeviceGet(index))))
        self.threads_with_context = threading.local()
        self.capture_stream, self.capturing = torch.cuda.Stream(index), threading.Lock()
        # A kernel may still be queued when its step is dropped, so code is never unloaded.
        self.modules: dict[bytes, Any] = {}

    @staticmethod
    def check(answer: tuple[Any, ...]) -> Any:
        if answer[0]:
            raise RuntimeError(f"CUDA error: {answer[0].name}")
        return answer[-1]

    def stream(self) -> int:
        # PyTorch gives a thread a context only once that thread has launched something.
        if not vars(self.threads_with_context):
            self.check(self.api.cuCtxSetCurrent(self.context))
            self.threads_with_context.ready = True
        return internals.raw_stream(self.index)

    def load(self, source: str, names: Sequence[str]) -> dict[str, Any]:
        api, code = self.api, ptx.assemble(source, self.generation)
        self.stream()
        if code not in self.modules:
            self.modules[code] = self.check(api.cuModuleLoadData(code + b"\0"))
        functions = {n: self.check(api.cuModuleGetFunction(self.modules[code], n.encode())) for n in names}
        share = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        for function in functions.values():
            self.check(api.cuFuncSetAttribute(function, share, _SHARED_PERCENT))
        return functions

    def launcher(self, function: Any, blocks: int, arguments: Sequence[np.ndarray], early: bool) -> Work:
        """Each launch reads `arguments` afresh. An `early` one starts before the previous kernel ends."""
        api, config = self.api, self.api.CUlaunchConfig()
        config.gridDimX, config.blockDimX = blocks, THREADS
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        if early and self.generation >= 90:
            attribute = api.CUlaunchAttribute()
            attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        pointers = np.array([argument.ctypes.data for argument in arguments])

        def launch(address: int = pointers.ctypes.data, _alive: object = (pointers, arguments)) -> None:
            config.hStream = self.stream()
            self.check(api.cuLaunchKernelEx(config, function, address, 0))

        return launch

    def record(self, work: Sequence[Work], draws: bool) -> Work:
        """`work` as one CUDA graph. One that `draws` random numbers needs PyTorch to replay it."""
        graph = torch.cuda.CUDAGraph()
        self.wait()  # a capture resets the generator's state that every graph shares
        with self.capturing, torch.cuda.stream(self.capture_stream), _undisturbed():
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for item in work:
                    item()
            finally:
                graph.capture_end()
            self.wait()
        if draws:
            return graph.replay
        handle = self.api.CUgraphExec(graph.raw_cuda_graph_exec())
        return lambda _alive=graph: self.check(self.api.cuGraphLaunch(handle, self.stream()))  # type: ignore[misc]

    def hand_on(self, memory: Sequence[torch.Tensor]) -> None:
        """Give `memory` to the current stream. The one that last used it may no longer exist to be asked."""
        torch.cuda.synchronize(self.index)
        for tensor in memory:
            tensor.record_stream(torch.cuda.current_stream(self.index))

    def is_idle(self) -> bool:
        """Raises if a kernel has failed."""
        return torch.cuda.current_stream(self.index).query()

    def wait(self) -> None:
        torch.cuda.current_stream(self.index).synchronize()

    def mirror(self, table: np.ndarray) -> torch.Tensor:
        return torch.zeros(len(table), dtype=torch.int64, device=self.device)

    def mailbox(self) -> torch.Tensor:
        """A word of the host's memory that kernels can write."""
        return torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)

    def move(self, target: int, source: int, size: int) -> None:
        self.check(self.api.cuMemcpyDtoDAsync(target, source, size, self.stream()))

    def clear(self, start: int, size: int) -> None:
        self.check(self.api.cuMemsetD8Async(start, 0, size, self.stream()))


_driver_of = cache(Driver)


def current() -> Driver:
    return _driver_of(torch.cuda.current_device())
