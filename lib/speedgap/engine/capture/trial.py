"""Captures one call, and then undoes it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any

import torch

from speedgap.engine import internals, platforms, threads
from speedgap.engine.capture.calls import Calls
from speedgap.engine.capture.confinement import no_user_code, no_warnings
from speedgap.engine.notices import users_line
from speedgap.engine.trace import Trace, Unsupported
from speedgap.interrupts import uninterrupted


def unobserved() -> AbstractContextManager[Any]:
    """Keeps a trial's saved tensors from an enclosing `checkpoint`, which counts them."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def trial(body: Callable[[Calls], object], stock_attention: bool = False) -> Trace:
    """Record what `body` does through the interpreter that it is given."""
    platforms.require_working()
    internals.layout()
    calls = Calls()
    calls.tensors.expands_attention = not stock_attention
    with threads.TRIALS, uninterrupted():
        try:
            with no_warnings(), unobserved(), no_user_code():
                _follow(calls, body)
            return calls.host.trace
        except Exception as error:
            problem = (
                error if isinstance(error, Unsupported) else Unsupported(f"its trial run raised {error!r}")
            )
            problem.where = users_line(map(tuple, reversed(calls.interpreter.stack)))
            problem.progress = calls.interpreter.statements + calls.host.tensors.operations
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
    with torch.set_grad_enabled(grad_mode := torch.is_grad_enabled()):  # leaving restores it
        # A GPU's backward pass would otherwise run in another thread.
        with torch.autograd.set_multithreading_enabled(False), host.tensors:
            body(calls)
        if torch.is_grad_enabled() != grad_mode:
            raise Unsupported("it leaves the grad mode changed; use a with block")
    calls.finish()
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

    trace = trial(body)
    # A GPU's attention kernel draws its dropout in a way of its own, so it has to run itself.
    steps = pairwise(operation.name for operation in trace.operations)
    if trace.on_gpu and ("_safe_softmax", "native_dropout") in steps:
        trace = trial(body, stock_attention=True)
    if trace.differentiates:
        if (reader := internals.saved_tensor_hooks_reader())():
            raise Unsupported("hooks for saved tensors are on; remove them for the fast path")
        trace.assumptions.ambient.append((reader, None))
    return trace
