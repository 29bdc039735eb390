"""Seeds a script's generators, and takes snapshots of its weights and variables for comparing two runs."""

import hashlib
import itertools
import os
import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from speedgap.diagnosis.child.frames import place
from speedgap.diagnosis.child.imports import is_user_file, when_imported
from speedgap.diagnosis.records import Site, Snapshot

WEIGHTS = "the weights of "
_FOLDED, _MOST_READ, _MOST_ITEMS, _DEEPEST = 2048, 2**20, 64, 3


def seed_generators() -> None:
    """A script's own seeds come later, and so win."""

    def seed_numpy(module: Any) -> None:
        module.seed(0)
        module.bit_generator.randbits = random.Random(0).getrandbits  # the source for `default_rng()`

    random.seed(0)
    when_imported("numpy.random", seed_numpy)
    when_imported("torch", lambda torch: torch.manual_seed(0))
    when_imported("tensorflow", lambda tf: tf.random.set_seed(0))


def take_snapshot(frame: FrameType | None, script: dict[str, Any]) -> Snapshot:
    scopes = {"": script}
    while frame:
        if isinstance(place(frame), Site) and frame.f_locals is not script:
            scopes[f"{frame.f_code.co_name}: "] = frame.f_locals
        frame = frame.f_back
    values: dict[str, Any] = {}
    for scope, names in scopes.items():
        for name, value in list(names.items()):
            if not name.startswith("_"):
                with suppress(Exception):  # such as a tensor on the meta device
                    values.update(_leaves(scope + name, value, _DEEPEST))
    states: list[Any] = [random.getstate()]
    if numpy := sys.modules.get("numpy.random"):
        states.append(numpy.get_state())
    if torch := sys.modules.get("torch"):
        states.append(torch.get_rng_state().numpy().tobytes())
    sys.__stdout__.flush()  # type: ignore[union-attr]
    return Snapshot(values, hashlib.sha256(pickle.dumps(states)).hexdigest(), os.fstat(1).st_size)


def _leaves(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    bases = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(value).__mro__}
    if ("torch", "Module") in bases:
        yield from _weights(name, [*value.parameters(), *value.buffers()])
    elif bases & {("keras", "Layer"), ("tf_keras", "Layer")}:
        yield from _weights(name, value.weights)
    elif ("torch", "Optimizer") in bases:
        yield from _weights(name, [p for group in value.param_groups for p in group["params"]])
    elif bases & {("torch", "Parameter"), ("tensorflow", "Variable")} or _is_trained_leaf(bases, value):
        yield from _weights(name, [value])
    elif bases & {
        ("torch", "Tensor"),
        ("tensorflow", "EagerTensor"),
        ("numpy", "ndarray"),
        ("numpy", "number"),
    }:
        yield f"{name} {tuple(value.shape)}", _fold(value)
    elif isinstance(value, float | int):
        yield f"{name} ()", _fold(value)
    elif depth and isinstance(value, list | tuple):
        for index in range(max(0, len(value) - _MOST_ITEMS), len(value)):
            yield from _leaves(f"{name}[{index}]", value[index], depth - 1)
    elif depth and isinstance(value, dict):
        for key, item in itertools.islice(value.items(), _MOST_ITEMS):
            yield from _leaves(f"{name}[{key!r}]", item, depth - 1)
    elif depth and is_user_file(getattr(sys.modules.get(type(value).__module__), "__file__", None) or ""):
        for key, item in vars(value).items():
            yield from _leaves(f"{name}.{key}", item, depth - 1)


def _is_trained_leaf(bases: set[tuple[str, str]], value: Any) -> bool:
    return ("torch", "Tensor") in bases and value.requires_grad and value.is_leaf


def _weights(name: str, tensors: list[Any]) -> Iterator[tuple[str, Any]]:
    """As one vector, because a bias whose true gradient is zero follows rounding noise alone."""
    import numpy as np

    if tensors:
        yield WEIGHTS + name, np.concatenate([_fold(tensor) for tensor in tensors])


def _fold(value: Any) -> Any:
    """Sums of strided elements: short, and still moved by a change to any of them."""
    import numpy as np

    from speedgap.frameworks import to_numpy

    if len(shape := getattr(value, "shape", ())) and np.prod(shape) > _MOST_READ:
        value = value[:: int(np.prod(shape)) // _MOST_READ + 1]
    flat = to_numpy(value).ravel()
    flat = (np.abs(flat) if flat.dtype.kind == "c" else flat).astype(np.float64)
    return (
        flat if len(flat) <= _FOLDED else np.pad(flat, (0, -len(flat) % _FOLDED)).reshape(-1, _FOLDED).sum(0)
    )
