"""One step of a cell as plain PyTorch operations, which autograd can differentiate any number of times.

Calling the cell again would not do: by the time of the backward pass it may hold other tensors or numbers.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speedgap.engine import internals
from speedgap.engine.capture.recorder import Recorder
from speedgap.engine.trace import Block, Unsupported


@dataclass(frozen=True)
class _Name:
    """Stands for one tensor among a call's arguments."""

    number: int


class _Call(NamedTuple):
    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[_Name | None]
    grad_enabled: bool


def _listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, list | tuple) else [result]


@dataclass(frozen=True)
class Transcript:
    calls: list[_Call]
    inputs: list[_Name | None]  # x, the state's members, then what the cell was given; None if unused
    outputs: list[_Name]

    def step(self, x: Tensor, state: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
        # The calls may view their arguments in ways that only the captured layout allows.
        moving = [tensor.clone(memory_format=torch.contiguous_format) for tensor in (x, *state)]
        known: dict[Any, Any] = dict(zip(self.inputs, (*moving, *given), strict=True))

        def filled(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(filled, value))
            return known[value] if isinstance(value, _Name) else value

        for function, args, kwargs, outputs, grad_enabled in self.calls:
            with torch.set_grad_enabled(grad_enabled):
                result = function(*filled(args), **{key: filled(value) for key, value in kwargs.items()})
            known.update(zip(outputs, _listed(result), strict=True))
        return [known[name] for name in self.outputs]

    def loop(self, xs: Tensor, state: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, then the members of the last state."""
        outputs = []
        for x in xs.unbind(0):
            state = self.step(x, state, given)
            outputs.append(state[0])
        return [torch.stack(outputs), *state]


class Transcriber(internals.DispatchMode):
    """Unlike the recorder beneath it, it keeps views, `detach` and grad modes, which steer gradients."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.listening = recorder, True
        self.calls: list[_Call] = []
        self.names: dict[int, tuple[_Name, Tensor]] = {}  # holding a tensor keeps its id from being reused
        self.inputs: dict[Block, _Name] = {}

    @contextmanager
    def muted(self) -> Iterator[None]:
        before, self.listening = self.listening, False
        try:
            yield
        finally:
            self.listening = before

    def __torch_dispatch__(self, target: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = target(*args, **kwargs)
        if not self.listening or self.recorder.state != "recording":
            return result
        if target is torch.ops.aten.lift_fresh.default:
            constant = self.recorder.view(result).block.tensor
            self.calls.append(_Call(constant.clone, [], {}, [self._define(result)], False))
        elif any(isinstance(output, Tensor) for output in _listed(result)):
            self.note(target, args, kwargs, result)
        return result

    def note(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        arguments, keywords = self._spell(args), {key: self._spell(value) for key, value in kwargs.items()}
        outputs = [None if output is None else self._define(output) for output in _listed(result)]
        self.calls.append(_Call(function, arguments, keywords, outputs, torch.is_grad_enabled()))

    def _define(self, tensor: Tensor) -> _Name:
        return self.names.setdefault(id(tensor), (_Name(len(self.names)), tensor))[0]

    def _spell(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._spell, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self.names:
            with self.recorder.paused():
                block = self.recorder.view(value).block
            if block.origin != "scalar" and block.tensor is not value:
                raise Unsupported("it makes a tensor in a way that autograd could not repeat")
            self.inputs[block] = self._define(value)
        return self._define(value)

    def transcript(self, inputs: Sequence[Block], outputs: Sequence[Tensor]) -> Transcript:
        names = self._spell(outputs)
        return Transcript(self.calls, [self.inputs.get(block) for block in inputs], names)
