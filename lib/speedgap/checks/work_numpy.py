"""Counts NumPy's products by standing in for them, since NumPy has no hook for its operations."""

import ctypes
import gc
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import numpy as np

from speedgap.checks.work import Operation, einsum_flops
from speedgap.patching import rebind


def _contraction(result: Any, a: Any, *_: Any, **__: Any) -> int:
    return 2 * np.size(result) * math.prod(np.shape(a)[-1:])


def _dot(result: Any, a: Any, b: Any, *_: Any, **__: Any) -> int:
    return _contraction(result, a) if np.ndim(a) and np.ndim(b) else np.size(result)


def _shared_axes(result: Any, a: Any, b: Any, *_: Any, **__: Any) -> int:
    """Each operand has the summed axes, and the result all the others."""
    return 2 * math.isqrt(np.size(a) * np.size(b) * np.size(result))


def _sliding(result: Any, a: Any, v: Any, *_: Any, **__: Any) -> int:
    lengths = np.size(a), np.size(v)
    return 2 * min(lengths) * min(np.size(result), max(lengths))


def _einsum(result: Any, *operands: Any, optimize: Any = False, **_: Any) -> int | None:
    if not isinstance(operands[0], str) or (optimize and len(operands) > 3):
        return None
    return einsum_flops(operands[0].replace(" ", ""), [np.shape(x) for x in operands[1:]])


def _unknown(*_: Any, **__: Any) -> None:
    return None


_FORMULAS: dict[str, Callable[..., int | None]] = {
    **dict.fromkeys(("matmul", "matvec", "vecmat", "vecdot"), _contraction),
    **dict.fromkeys(("dot", "inner"), _dot),
    **dict.fromkeys(("tensordot", "outer", "vdot"), _shared_axes),
    **dict.fromkeys(("convolve", "correlate"), _sliding),
    "einsum": _einsum,
}
_SOLVERS = "cholesky det eig eigh inv lstsq matrix_power multi_dot pinv qr solve svd"
# CPython's numbers for the slots behind `@` and `@=`, which are the last of the arithmetic slots.
_MATMUL_SLOTS, _ARITHMETIC_SLOTS = (75, 76), 36
# The words after a type's header that hold its instances' size and the address of those slots.
_SIZE_WORD, _ARITHMETIC_WORD, _TYPE_WORDS = 2, 10, 11


class _Multiplies:
    """Lends its slots, which look the method up by name as for any class written in Python."""

    __matmul__ = __rmatmul__ = __imatmul__ = _unknown


def _slots(cls: type) -> list[int]:
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    return [get(("PyType_GetSlot", ctypes.pythonapi))(cls, number) for number in _MATMUL_SLOTS]


def _arithmetic_table() -> Any:
    """The array type's arithmetic slots, or None on a Python that does not keep them where expected."""
    if sys.implementation.name != "cpython":
        return None
    # An object's header is longer in free-threaded builds.
    words: Any = (ctypes.c_ssize_t * _TYPE_WORDS).from_address(id(np.ndarray) + object.__basicsize__)
    if words[_SIZE_WORD] != np.ndarray.__basicsize__ or not words[_ARITHMETIC_WORD]:
        return None
    table: Any = (ctypes.c_void_p * _ARITHMETIC_SLOTS).from_address(words[_ARITHMETIC_WORD])
    return table if table[-2:] == _slots(np.ndarray) else None


def _set_array_methods(table: Any, methods: dict[str, Any], slots: list[int]) -> None:
    gc.get_referents(vars(np.ndarray))[0].update(methods)
    table[-2:] = slots
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(np.ndarray))


@contextmanager
def watch(report: Callable[[Operation], None]) -> Iterator[None]:
    state = threading.local()

    def counted(name: str, formula: Any, function: Any, reflected: bool = False) -> Any:
        @wraps(function)
        def stand_in(*args: Any, **options: Any) -> Any:
            if getattr(state, "inside", False):
                return function(*args, **options)
            state.inside = True
            try:
                result = function(*args, **options)
            finally:
                state.inside = False
            if isinstance(result, np.ndarray | np.generic | tuple):
                operands = args[::-1] if reflected else args
                flops = formula(result, *operands, **options) if len(operands) > 1 else None
                shapes = tuple(x.shape for x in operands if isinstance(x, np.ndarray))
                first: Any = result[0] if isinstance(result, tuple) else result
                kind: Any = "uncounted" if flops is None else "product"
                report(Operation(f"numpy.{name}", kind, shapes, first.shape, first.dtype.name, flops))
            return result

        return stand_in

    homes: list[tuple[Any, dict[str, Any]]] = [
        (np, _FORMULAS),
        (np.linalg, dict.fromkeys(_SOLVERS.split(), _unknown)),
    ]
    swaps = [
        (getattr(home, name), counted(name, formula, getattr(home, name)))
        for home, formulas in homes
        for name, formula in formulas.items()
        if hasattr(home, name)
    ]
    originals = {name: vars(np.ndarray)[name] for name in ("__matmul__", "__rmatmul__", "__imatmul__", "dot")}
    methods = {
        name: counted("dot", _dot, method)
        if name == "dot"
        else counted("matmul", _contraction, method, "r" in name)
        for name, method in originals.items()
    }
    with ExitStack() as restore:
        if table := _arithmetic_table():
            restore.callback(_set_array_methods, table, originals, _slots(np.ndarray))
            _set_array_methods(table, methods, _slots(_Multiplies))
        else:
            report(Operation("NumPy's @ and .dot(), on this Python", "uncounted", (), (), "", None))
        restore.callback(rebind, [(new, old) for old, new in swaps], _may_hold_products)
        rebind(swaps, _may_hold_products)
        yield


def _may_hold_products(module: str) -> bool:
    """NumPy's public names, and the user's modules, which may have imported them one by one."""
    file = vars(sys.modules[module]).get("__file__") or ""
    return module in ("numpy", "numpy.linalg") or "-packages" not in file
