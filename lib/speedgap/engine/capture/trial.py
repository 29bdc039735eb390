"""Captures one call, and then undoes it."""

import linecache
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from speedgap.engine import internals
from speedgap.engine.capture.calls import Calls
from speedgap.engine.trace import Trace, Unsupported

_TORCH_FOLDER = str(Path(torch.__file__).parent)


def unobserved() -> AbstractContextManager[Any]:
    """Keeps a trial's saved tensors from an enclosing `checkpoint`, which counts them."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def trial(body: Callable[[Calls], object]) -> Trace:
    """Record what `body` does through the interpreter that it is given."""
    internals.layout()
    calls = Calls()
    try:
        with warnings.catch_warnings(record=True, action="always") as warned, unobserved():
            _follow(calls, body)
        if warned:
            raise Unsupported(f"a replay would drop its warning, {warned[0].message!r}; fix what it warns of")
        return calls.host.trace
    except Exception as error:
        problem = error if isinstance(error, Unsupported) else Unsupported(f"its trial run raised {error!r}")
        problem.where, problem.midway = _location(calls.interpreter.stack), bool(calls.interpreter.stack)
        raise problem from (None if problem is error else error)
    finally:
        calls.host.saved.restore()


def _follow(calls: Calls, body: Callable[[Calls], object]) -> None:
    host, readers, gpu_readers = calls.host, internals.ambient_readers(), internals.gpu_readers()
    host.trace.assumptions.ambient = [(reader, reader()) for reader in readers]
    if device := internals.default_device():
        host.require(f"{host.constant(internals.default_device)}() == {host.constant(device)}")
    if active := [name for reader, name in (readers | gpu_readers).items() if name and reader()]:
        raise Unsupported(f"{active[0]} is on; switch it off for the fast path")
    for slot, needed in internals.switch_slots():
        if calls.heap.read(*slot, fixed=True) != needed and needed is not None:
            raise Unsupported("forward-mode differentiation is on")
    # Attention as plain products can be fused with its neighbours. Leaving restores the grad mode too.
    with sdpa_kernel(SDPBackend.MATH), torch.set_grad_enabled(grad_mode := torch.is_grad_enabled()):
        # A GPU's backward pass would otherwise run in another thread.
        with torch.autograd.set_multithreading_enabled(False), host.tensors:
            body(calls)
        if torch.is_grad_enabled() != grad_mode:
            raise Unsupported("it leaves the grad mode changed; use a with block")
    calls.tensors.finish()
    if host.trace.on_gpu:
        host.trace.assumptions.ambient += [(reader, reader()) for reader in gpu_readers]


def capture(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
    def body(calls: Calls) -> None:
        host = calls.host
        keywords = f"tuple(kwargs) == {host.constant(tuple(kwargs))}" if kwargs else "not kwargs"
        host.require(f"len(args) == {len(args)} and {keywords}")
        positional = [host.adopt(f"args[{index}]", value) for index, value in enumerate(args)]
        named = {key: host.adopt(f"kwargs[{host.constant(key)}]", value) for key, value in kwargs.items()}
        host.trace.returns = host.publish(calls.call(host.pin(function), positional, named))[1]

    return trial(body)


def _location(stack: list[list[Any]]) -> str:
    """The innermost line that is the user's."""
    for file, line in reversed(stack):
        if not file.startswith(_TORCH_FOLDER):
            name = "cell" if "ipykernel_" in file else Path(file).name
            return f"{name}:{line}: {linecache.getline(file, line).strip()}"
    return ""
