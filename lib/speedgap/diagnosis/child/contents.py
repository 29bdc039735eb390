"""Reduces any value to a few short leaves, by which two runs can be compared."""

import hashlib
import math
import re
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from speedgap.diagnosis.child.imports import is_user_file
from speedgap.diagnosis.records import WEIGHTS, Form, Leaf, Leaves, Numbers

_FOLDED, _MOST_COLUMNS, _DEEPEST, _LONGEST_TEXT = 2048, 16, 6, 2**22
# Of a longer sequence, the items are alike, and their leaves are joined.
_LONGEST_RECORD = 8
_ARRAYS = {("torch", "Tensor"), ("tensorflow", "EagerTensor"), ("numpy", "ndarray"), ("numpy", "generic")}
# An optimizer's saved choice of kernels, which a fix may change.
_KERNEL_SWITCHES = ("fused", "foreach")
_DECIMAL = re.compile(r"-?\d+\.\d*(?:e[-+]?\d+)?|-?\d+e[-+]?\d+")


class Reader:
    """`items` and `elements` bound how much is read of a long sequence and of a large array.

    Of a running script, only its own objects are opened. Of what it has `saved`, all are.
    """

    def __init__(self, items: int, elements: float = math.inf, saved: bool = False) -> None:
        self.items, self.elements, self.saved = items, elements, saved
        self.open: set[int] = set()

    def read(self, value: Any) -> Leaves:
        parts: defaultdict[str, list[Leaf]] = defaultdict(list)
        for path, leaf in self._leaves("", value, self.items):
            # Whole numbers, such as a count of batches, are not joined with those that rounding moves.
            kind = "Whole" if isinstance(leaf, Numbers) and leaf.exact else type(leaf).__name__
            parts[kind + path].append(leaf)
        return {path: _joined(leaves) for path, leaves in parts.items()}

    def _leaves(self, path: str, value: Any, items: int) -> Iterator[tuple[str, Leaf]]:
        kind = type(value)
        if kind in (int, float, bool):
            yield path, Form(kind.__name__)
            yield path, self._numbers(value) if kind is float or abs(value) < 2**53 else Form(hex(value))
        elif id(value) not in self.open and len(self.open) < _DEEPEST * (1 + self.saved):
            self.open.add(id(value))
            try:
                yield from self._of_object(path, value, items)
            finally:
                self.open.remove(id(value))

    def _of_object(self, path: str, value: Any, items: int) -> Iterator[tuple[str, Leaf]]:
        bases = {(str(cls.__module__).partition(".")[0], cls.__name__) for cls in type(value).__mro__}
        # A compiled function or model stands for the plain one.
        yield path, Form("callable" if callable(value) else type(value).__name__)
        if weights := _weights_of(bases, value):
            # As one vector, because a bias whose true gradient is zero follows rounding noise alone.
            for tensor in weights:
                yield path + WEIGHTS, self._numbers(tensor, columns=False)._replace(exact=False)
        if ("torch", "Module") in bases:
            for number, layer in enumerate(filter(_is_the_users, value.modules())):
                own = {name: x for name, x in vars(layer).items() if not name.startswith("_")}
                yield from self._of_mapping(f"{path}.{number}", own, items)
        elif weights:
            return
        elif bases & _ARRAYS:
            yield path, Form(f"{tuple(value.shape)} {value.dtype}")
            if getattr(value.dtype, "kind", "f") in "biufc":
                yield path, self._numbers(value)
            else:
                yield from self._leaves(
                    f"{path}.items", value.ravel()[:: _stride(value.size, items)].tolist(), items
                )
        elif ("pandas", "NDFrame") in bases:
            columns = value.items() if value.ndim == 2 else [(value.name, value)]
            arrays = {str(name): column.to_numpy() for name, column in [("index", value.index), *columns]}
            yield from self._of_mapping(path, arrays, items)
        elif isinstance(value, str):
            yield from _of_text(path, value)
        elif isinstance(value, bytes | bytearray):
            yield path, Form(hashlib.sha256(value).hexdigest())
        elif isinstance(value, dict):
            yield from self._of_mapping(path, value, items)
        elif isinstance(value, list | tuple | deque):
            yield from self._of_sequence(path, list(value), items)
        elif isinstance(value, set | frozenset):
            plain = sorted(repr(item) for item in value if isinstance(item, int | str))
            yield path, Form(_digest([len(value), plain]))
        elif ("keras", "History") in bases:
            yield from self._of_mapping(path, value.history, items)
        elif (
            isinstance(value, SimpleNamespace) or _is_the_users(value) or (self.saved and not callable(value))
        ):
            owners = [cls for cls in type(value).__mro__ if _is_the_users(cls)]
            slots = [name for cls in owners for name in getattr(cls, "__slots__", ())]
            fields = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
            for name, item in list(fields.items()):
                if not name.startswith("__") and (("keras", "Callback") not in bases or name[0] != "_"):
                    yield from self._leaves(f"{path}.{name}", item, items)

    def _of_mapping(self, path: str, mapping: Any, items: int) -> Iterator[tuple[str, Leaf]]:
        names = [key if isinstance(key, str | int) else type(key).__name__ for key in mapping]
        values = list(mapping.values())
        tensors = isinstance(mapping, OrderedDict) and all(hasattr(value, "shape") for value in values)
        if tensors or len(names) > 256 or not all(isinstance(key, str) for key in mapping):
            yield f"{path}.keys", Form(_digest(names))
            yield from self._of_sequence(path, values, items, alike=True)
            return
        for name, value in zip(names, values, strict=True):
            if name not in _KERNEL_SWITCHES or "params" not in names:
                yield from self._leaves(f"{path}[{name!r}]", value, items)

    def _of_sequence(
        self, path: str, values: Sequence[Any], items: int, alike: bool = False
    ) -> Iterator[tuple[str, Leaf]]:
        yield f"{path}.length", Form(len(values))
        if len(values) <= _LONGEST_RECORD and not alike:
            for index, value in enumerate(values):
                yield from self._leaves(f"{path}[{index}]", value, items)
        elif len(values) < self.elements and set(map(type, values)) == {float}:
            yield f"{path}[]", self._numbers(values, columns=False)
        else:
            chosen = values[:: -_stride(len(values), items)]
            for value in chosen:
                yield from self._leaves(f"{path}[]", value, max(items // len(chosen), _LONGEST_RECORD))

    def _numbers(self, value: Any, columns: bool = True) -> Numbers:
        import numpy as np

        from speedgap.frameworks import to_numpy

        if (size := math.prod(getattr(value, "shape", ()))) > self.elements:
            value = value[:: _stride(size, int(self.elements))]
        array = to_numpy(value)
        exact = array.dtype.kind in "biu"
        if array.dtype.kind == "c":
            array = np.stack([array.real, array.imag], -1)
        # The columns of a narrow table are kept apart, since one of them may be a clock's.
        width = array.shape[-1] if columns and array.ndim == 2 and 0 < array.shape[-1] <= _MOST_COLUMNS else 1
        return Numbers(_fold(array.reshape(-1, width)), exact)


def _stride(length: int, most: int) -> int:
    return max(1, math.ceil(length / most))


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _is_the_users(value: Any) -> bool:
    """Whether it is one of the user's classes, or an instance of one."""
    module = (value if isinstance(value, type) else type(value)).__module__
    return module == "__main__" or is_user_file(getattr(sys.modules.get(module), "__file__", None) or "")


def _weights_of(bases: set[tuple[str, str]], value: Any) -> list[Any]:
    if ("torch", "Module") in bases:
        return [*value.parameters(), *value.buffers()]
    if bases & {("keras", "Layer"), ("tf_keras", "Layer")}:
        return value.weights
    if ("torch", "Optimizer") in bases:
        return [parameter for group in value.param_groups for parameter in group["params"]]
    trained = ("torch", "Tensor") in bases and value.requires_grad and value.is_leaf
    return [value] if trained or bases & {("torch", "Parameter"), ("tensorflow", "Variable")} else []


def _of_text(path: str, text: str) -> Iterator[tuple[str, Leaf]]:
    if len(text) <= _LONGEST_TEXT:
        yield path, str(text)
        return
    import numpy as np

    yield path, text[: _LONGEST_TEXT // 16]
    yield f"{path}.words", Form(_digest(_DECIMAL.sub("", text)))
    yield f"{path}.numbers", Numbers(_fold(np.array(_DECIMAL.findall(text), float)[:, None]), False)


def _fold(table: Any) -> Any:
    """Sums of strided rows, each with its own factor: short, and moved by any change or exchange."""
    import numpy as np

    rows = _FOLDED // table.shape[1]
    if len(table) <= rows:
        return table.astype(np.float64)
    whole = len(table) - len(table) % rows
    blocks = table[:whole].reshape(-1, rows, table.shape[1])
    with np.errstate(all="ignore"):
        # Factors of both signs keep a common mean from outgrowing the differences.
        factors = (1 + np.arange(len(blocks)) * 0.618034 % 1) * (-1.0) ** np.arange(len(blocks))
        return np.concatenate([np.einsum("i,ijk->jk", factors, blocks), table[whole:]])


def _joined(leaves: list[Any]) -> Leaf:
    import numpy as np

    if len(leaves) == 1:
        return leaves[0]
    if isinstance(leaves[0], Form):
        return Form(_digest(leaves))
    if isinstance(leaves[0], str):
        return "\n".join(leaves)
    tables = [leaf.table for leaf in leaves]
    if len({table.shape[1] for table in tables}) > 1:
        tables = [table.reshape(-1, 1) for table in tables]
    return Numbers(_fold(np.concatenate(tables)), all(leaf.exact for leaf in leaves))
