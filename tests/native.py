"""Compiles a function of tensors directly, so that many samples can share one program."""

import warnings
from contextlib import nullcontext
from unittest import mock

import torch

from speedgap.engine.capture import trial
from speedgap.engine.compiler.fusion import fuse
from speedgap.engine.compiler.lowering import Lowerer
from speedgap.engine.compiler.program import Compiler
from speedgap.engine.replay import Linker
from speedgap.engine.trace import MISS


class Native:
    """`function(*tensors)` as native code. `lowered` lists the operations that PyTorch does not run."""

    def __init__(self, function, tensors, *, threads=1, chains=False):
        def body(calls):
            given = [calls.host.adopt(f"args[{index}]", x) for index, x in enumerate(tensors)]
            with warnings.catch_warnings(action="ignore"):
                calls.host.trace.returns = calls.host.publish(function(*given))[1]

        # The function runs as it is, without the interpreter that guards a user's step.
        with mock.patch.object(trial, "no_user_code", nullcontext):
            trace = trial.trial(body)
        lowered = Lowerer(trace).run()
        handed_over = {id(step.event) for step in lowered.handovers}
        self.lowered = [operation for operation in trace.operations if id(operation) not in handed_over]
        program = Compiler(lowered, fuse(lowered), "test").program(threads, chains=chains)
        self.replay = Linker(trace, lowered, program).link()

    def __call__(self, *tensors):
        """The function's result, or None if the program leaves this call to eager PyTorch."""
        result = self.replay(tensors, {})
        return None if result is MISS else result


def like(tensor, values):
    """A new tensor with the layout of `tensor`, and as much of `values` as that can hold."""
    made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    distinct = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    made[distinct] = values.detach()[distinct]
    return made.requires_grad_(tensor.requires_grad)
