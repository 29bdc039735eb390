"""The loop that `scan` stands for."""

from typing import Any

import torch
from torch import Tensor


def members_of(state: Any) -> list[Any]:
    if isinstance(state, tuple | list):
        return [member for part in state for member in members_of(part)]
    return [state]


def holds_only_tensors(state: Any) -> bool:
    if isinstance(state, Tensor):
        return True
    return isinstance(state, tuple | list) and bool(state) and all(map(holds_only_tensors, state))


def _sizes(state: Any) -> Any:
    return state.shape if isinstance(state, Tensor) else list(map(_sizes, state))


def shapes_of(state: Any) -> str:
    if isinstance(state, tuple | list):
        return f"({', '.join(map(shapes_of, state))})"
    return f"{list(state.shape)}" if isinstance(state, Tensor) else type(state).__name__


def first_step(cell: Any, x: Tensor, state: Any) -> Any:
    try:
        new = cell(x, state)
    except (RuntimeError, ValueError) as error:
        if not any(word in str(error) for word in ("shape", "size", "dimension")):
            raise
        shapes = (
            f"x of shape {shapes_of(x)} (one step of xs, which has time first) and state {shapes_of(state)}"
        )
        raise ValueError(f"the cell does not accept {shapes}: {error}") from error
    if not holds_only_tensors(new) or (state is not None and _sizes(new) != _sizes(state)):
        raise ValueError(
            f"the cell must return its new state, shaped like the old: given x of shape {shapes_of(x)} "
            f"and state {shapes_of(state)}, it returned {shapes_of(new)}"
        )
    return new


def plain_loop(cell: Any, xs: Tensor, state: Any) -> tuple[Tensor, Any]:
    outputs: list[Tensor] = []
    # Unbinding keeps the backward pass linear in the length; indexing each step would not.
    for x in xs.unbind(0):
        state = cell(x, state) if outputs else first_step(cell, x, state)
        outputs.append(_first_member(state))
    return torch.stack(outputs), state


def unrolled(cell: Any, xs: Tensor, state: Any) -> tuple[Tensor, Any]:
    """The plain loop without its error messages, in Python that a capture can follow."""
    outputs = []
    for x in xs.unbind(0):
        state = cell(x, state)
        outputs.append(_first_member(state))
    return torch.stack(outputs), state


def _first_member(state: Any) -> Tensor:
    return state if isinstance(state, Tensor) else _first_member(state[0])
