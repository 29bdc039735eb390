"""The public `scan`."""

import functools
import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from speedgap.engine.explanation import Explanation
from speedgap.engine.scan.account import Account, Kind
from speedgap.engine.scan.plain import first_step, holds_only_tensors, members_of, shapes_of, unrolled

# A module of a class that was seen before may be made anew for each call, so it must show that it lasts.
_CALLS_OF_A_LASTING_MODULE = 3


def _unwrapped(cell: Any) -> Any:
    return _unwrapped(cell.func) if isinstance(cell, functools.partial) else cell


def _owner_of(cell: Any) -> Any:
    """What counts as one cell from call to call: a module, or else the code, since closures are made anew."""
    cell = _unwrapped(cell)
    if isinstance(cell, nn.Module):
        return cell
    if isinstance(module := getattr(cell, "__self__", None), nn.Module):
        return module
    return getattr(cell, "__code__", type(cell))


def _name_of(cell: Any) -> str:
    cell = _unwrapped(cell)
    return getattr(cell, "__name__", type(cell).__name__)


class Scan:
    # What an accelerated step captures in place of a call of `scan`.
    speedgap_original = staticmethod(unrolled)

    def __init__(self) -> None:
        self._accounts: dict[int, Account] = {}  # by the owner's id, for as long as it lives
        self._module_classes: weakref.WeakSet[type] = weakref.WeakSet()
        self._kinds: OrderedDict[Kind, None] = OrderedDict()  # those with plans, latest last

    def __call__(self, cell: Any, xs: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Run `state = cell(x, state)` for each `x` along the first dimension of `xs`.

        Returns the state's first tensor at every step, stacked, and the last state.
        """
        _validate(cell, xs, state)
        if not xs.shape[0]:
            first = members_of(state)[0]
            return first.new_empty(0, *first.shape), state
        if state is None:  # PyTorch's own cells make their first state
            state = first_step(cell, xs[0], None)
            outputs, last = self(cell, xs[1:], state)
            return torch.cat([members_of(state)[0][None], outputs]), last
        owner = _owner_of(cell)
        account = self._accounts.get(id(owner)) or self._open_account(owner, _name_of(cell))
        return account.run(cell, xs, state)

    def _open_account(self, owner: Any, name: str) -> Account:
        first_attempt = _CALLS_OF_A_LASTING_MODULE if type(owner) in self._module_classes else 1
        if isinstance(owner, nn.Module):
            self._module_classes.add(type(owner))
        account = self._accounts[id(owner)] = Account(name, self._kinds, first_attempt)
        weakref.finalize(owner, self._accounts.pop, id(owner), None)
        return account

    def explain(self, cell: Any) -> Explanation:
        """How `scan` has run this cell, and why."""
        if (account := self._accounts.get(id(_owner_of(cell)))) is None:
            raise ValueError(f"scan has not run {_name_of(cell)}, so there is nothing to explain")
        return account.explain()


def _validate(cell: Any, xs: Any, state: Any) -> None:
    if not callable(cell):
        raise TypeError(f"cell must be callable as cell(x, state), got a {type(cell).__name__}")
    if not isinstance(xs, Tensor):
        raise TypeError(f"xs must be one tensor with time first, got a {type(xs).__name__}: use torch.stack")
    if not xs.ndim:
        raise ValueError("xs must have time as its first dimension, but its shape is []")
    if not (holds_only_tensors(state) or (state is None and len(xs))):
        raise TypeError(f"state must be a tensor or a tuple of tensors, got {shapes_of(state)}")


scan = Scan()
