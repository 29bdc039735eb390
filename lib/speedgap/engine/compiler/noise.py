"""The numbers that PyTorch's GPU kernels would draw, computed element by element so that they can be fused.

Each of PyTorch's threads has a Philox sequence of its own, and takes four words from it in each round.
"""

import math
from typing import Any

import torch

from speedgap.engine.compiler.operators import log, sqrt
from speedgap.engine.compiler.structured import Result
from speedgap.engine.compiler.values import Value
from speedgap.engine.trace import Operation, Trace, View

_BLOCK, _WORDS = 256, 4
_UNIFORM, _NORMAL = ("rand", "rand_like", "uniform_"), ("randn", "randn_like", "normal_")


def _output(operation: Operation) -> View:
    return operation.outputs[0] if isinstance(operation.outputs, tuple | list) else operation.outputs


def _is_known(operation: Operation) -> bool:
    out = _output(operation)
    if out.block.dtype != torch.float32 or not (out.geometry.numel and out.geometry.dense):
        return False
    if operation.name == "native_dropout":
        # Otherwise PyTorch takes a narrower kernel, which deals out the words differently.
        x, rate, training = operation.args
        whole = x.block.aligned and x.geometry == out.geometry and out.geometry.numel % _WORDS == 0
        return whole and x.block.origin == "computed" and 0 < rate < 1 and training is not False
    return operation.name in _UNIFORM + _NORMAL or operation.target is torch.ops.aten.normal.Tensor_Tensor


def covers(trace: Trace) -> bool:
    """All of a step's draws or none, because ours reserve their numbers before PyTorch's would."""
    draws = [x for x in trace.operations if x.generator and x.generator.device.type == "cuda"]
    return bool(draws) and all(map(_is_known, draws))


def _threads(count: int) -> int:
    chip = torch.cuda.get_device_properties()
    most_blocks = chip.multi_processor_count * (chip.max_threads_per_multi_processor // _BLOCK)
    return _BLOCK * min(math.ceil(count / _BLOCK), most_blocks)


def _reserve(generator: torch.Generator, rounds: int) -> tuple[int, int]:
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + _WORDS * rounds)
    return seed - (seed >> 63 << 64), offset // _WORDS


def host_line(trace: Trace, operation: Operation) -> str:
    """Sets `seed` and `counter`, and advances the generator."""
    count = _output(operation).geometry.numel
    rounds = math.ceil(count / (_WORDS * _threads(count)))
    return f"seed, counter = {trace.constant(_reserve)}({trace.constant(operation.generator)}, {rounds})"


def lower(operation: Operation, out: Result, seed: Value, counter: Value, args: list[Any]) -> Any:
    graph, threads = out.graph, _threads(math.prod(out.shape))
    place = graph.iota((1,), 0).window(*graph.native)

    def split(number: Value, size: int) -> tuple[Value, Value]:
        return number.apply("udiv", size), number.apply("urem", size)

    if operation.name == "native_dropout":
        group, word = split(place, _WORDS)
        turn, thread = split(group, threads)
    else:
        group, thread = split(place, threads)
        turn, word = split(group, _WORDS)
    turn = turn + counter

    def draw(which: Value) -> Value:
        """Above 0, and at most 1."""
        return graph.map("draw", seed, turn, thread, which, dtype=torch.float32)

    if operation.name == "native_dropout":
        kept = draw(word) < 1 - args[1]
        return args[0] * kept.to(out.dtype) * (1 / (1 - args[1])), kept
    if operation.name in _UNIFORM:
        low, high = args[1:3] if operation.name == "uniform_" else (0, 1)
        value = draw(word) * (high - low) + low
        return value.apply("eq", high).where(low, value)
    first = word.apply("and", 2)
    angle = draw(first + 1) * (2 * math.pi)
    phase = word.apply("eq", first).where(angle.apply("fast_sin"), angle.apply("fast_cos"))
    value = sqrt(-2 * log(draw(first))) * phase
    if operation.name == "normal":
        # PyTorch raises unless every deviation is at least zero.
        graph.expect((args[1] >= 0), True)
        return value * args[1] + args[0]
    return value * args[2] + args[1] if operation.name == "normal_" else value
