"""Finds the numbers, text and arrays inside a user's objects, so that they can be compared."""

import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from speedgap.frameworks import to_numpy

# Deep enough for an agent's list of models, and a bound on objects that refer to each other.
_DEEPEST = 5


def contents(objects: Mapping[str, object]) -> dict[str, object]:
    """Each value by a path such as `model.fc.weight`. Tensors are not copied."""
    found = dict(entry for name, value in objects.items() for entry in _walk(value, name, 0))
    values = {path: x for path, x in found.items() if not isinstance(x, torch.optim.Optimizer)}
    if len(values) < len(found):
        return values  # once an optimizer has used the gradients, a fix may leave them or clear them
    tensors = {path: x for path, x in values.items() if isinstance(x, torch.Tensor) and x.is_leaf}
    return values | {f"{path}.grad": x.grad for path, x in tensors.items() if x.grad is not None}


def copied(values: Mapping[str, object]) -> dict[str, np.ndarray]:
    return {path: to_numpy(value) for path, value in values.items() if value is not None}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | complex) or getattr(value, "shape", None) == ()


def _walk(value: Any, path: str, depth: int) -> Iterator[tuple[str, object]]:
    parts: Mapping[Any, object] = {}
    if inspect.ismodule(value) or inspect.isclass(value) or depth > _DEEPEST:
        return
    if isinstance(value, str | torch.optim.Optimizer) or _is_number(value) or hasattr(value, "__array__"):
        yield path, value
    elif isinstance(value, torch.nn.Module):
        # `torch.compile` renames a module's weights.
        parts = {name.replace("_orig_mod.", ""): x for name, x in value.state_dict(keep_vars=True).items()}
    elif hasattr(value, "trainable_variables"):  # a Keras or TensorFlow model
        parts = dict(enumerate(value.variables))
    elif isinstance(value, list | tuple | deque | set | frozenset):
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        if items and all(map(_is_number, items)):
            # Such as losses, which a fix may keep as tensors. A float from `.item()` is no more precise.
            numbers = np.array([to_numpy(item) for item in items])
            yield path, numbers.astype(np.float32) if numbers.dtype.kind == "f" else numbers
        else:
            parts = dict(enumerate(items))
    elif isinstance(value, Mapping):
        parts = value
    else:
        parts = {name: x for name, x in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    for name, part in parts.items():
        yield from _walk(part, f"{path}.{name}", depth + 1)
