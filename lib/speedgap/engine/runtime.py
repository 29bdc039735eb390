"""The native part of a replay: checks assumptions, finds tensors' memory and calls the kernels.

A plan is an array of instructions that `_follow` reads. Python calls it as a builtin function, since
doing this in Python would cost several times what a tiny network's arithmetic does.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import int64
from numba.extending import intrinsic
from numba.types import ExternalFunction

from speedgap.engine.internals import (
    AUTOGRAD,
    COUNTS,
    DATA,
    DICT_TAG,
    LENGTH,
    LIST_ITEMS,
    PYTHON_TYPE,
    STORAGE,
    STORAGE_OFFSET,
    VERSION,
    VERSION_VALUE,
    WORD,
    layout,
)
from speedgap.engine.trace import ALIGNMENT

END, SAME_WORD, SAME_SLOTS, SAME_ANSWER, BIND, ACQUIRE, APART, KERNEL, ADVANCE, ALIGNED, SET_WORD = range(11)
# A plan starts with these words, then its instructions.
_TRUE, _FALSE, _REQUIRES_GRAD, _IMPL, _DIMS, _WEAK, _IMPL_COUNTS, _STORAGE_COUNTS = range(8)
_PARAMETER, _FLAG, _GRAD_FN, _START = range(8, 12)
_FASTCALL = 0x80

_dict_item = ExternalFunction("PyDict_GetItem", int64(int64, int64))
_attribute = ExternalFunction("PyObject_GetAttr", int64(int64, int64))
_call = ExternalFunction("PyObject_CallNoArgs", int64(int64))
_dict_pointer = ExternalFunction("_PyObject_GetDictPtr", int64(int64))
_release = ExternalFunction("Py_DecRef", numba.void(int64))
_retain = ExternalFunction("Py_IncRef", numba.void(int64))
_pending_error = ExternalFunction("PyErr_Occurred", int64())
_WORD_POINTER = ir.IntType(64).as_pointer()


@intrinsic
def _load(_: Any, address: Any) -> Any:
    return int64(int64), lambda _, builder, __, args: builder.load(builder.inttoptr(args[0], _WORD_POINTER))


@intrinsic
def _store(_: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        builder.store(args[1], builder.inttoptr(args[0], _WORD_POINTER))
        return context.get_dummy_value()

    return numba.void(int64, int64), generate


@intrinsic
def _invoke(_: Any, function: Any, argument: Any) -> Any:
    pointer = ir.FunctionType(ir.IntType(64), [ir.IntType(64)]).as_pointer()
    return int64(int64, int64), lambda _, builder, __, a: builder.call(builder.inttoptr(a[0], pointer), a[1:])


@numba.njit
def _at(address: int, index: int) -> int:
    return _load(address + WORD * index)


@numba.njit
def _answer_is(answer: int, expected: int) -> bool:
    """Compare and release a new reference, which is 0 after an exception."""
    _release(answer)
    return answer == expected


@numba.njit
def _data(plan: int, tensor: int, description: int) -> int:
    """A tensor's memory, or 0 unless it fits: type, item size, count, then (word, mask, value) triples."""
    if _at(tensor, PYTHON_TYPE) != _at(description, 0):
        return 0
    impl = _at(tensor, _at(plan, _IMPL))
    for k in range(3, 3 + 3 * _at(description, 2), 3):
        if _at(impl, _at(description, k)) & _at(description, k + 1) != _at(description, k + 2):
            return 0
    start = _at(_at(impl, STORAGE), DATA)
    return start + _at(description, 1) * _at(impl, _at(plan, _DIMS) + STORAGE_OFFSET) if start else 0


@numba.njit
def _reusable(plan: int, tensor: int, description: int, allocated_at: int) -> bool:
    """Whether only our list holds this result, and it is still as it was made."""
    if _at(tensor, 0) != 1 or _data(plan, tensor, description) != allocated_at or allocated_at == 0:
        return False
    impl = _at(tensor, _at(plan, _IMPL))
    return (
        _at(impl, COUNTS) == _at(plan, _IMPL_COUNTS)
        and _at(_at(impl, STORAGE), COUNTS) == _at(plan, _STORAGE_COUNTS)
        and _at(impl, AUTOGRAD) == 0
        and _load(tensor + _at(plan, _WEAK)) == 0
        and _load(_dict_pointer(tensor)) == 0
    )


@numba.njit
def _same_slots(at: int) -> bool:
    """dict, its tag when last checked or -1, count, then (key, value or 0) pairs."""
    namespace, tag = _at(at, 0), _at(at, 1)
    if tag == _at(namespace, DICT_TAG) and tag != -1:
        return True
    for k in range(3, 3 + 2 * _at(at, 2), 2):
        if _dict_item(namespace, _at(at, k)) != _at(at, k + 1):
            return False
    if tag != -1:
        _store(at + WORD, _at(namespace, DICT_TAG))
    return True


@numba.njit
def _bind(plan: int, at: int, arguments: int) -> bool:
    """The tensor or -1 minus its argument's position, its table entry, requires_grad, a description."""
    tensor = _at(at, 0) if _at(at, 0) > 0 else _at(arguments, -1 - _at(at, 0))
    data = _data(plan, tensor, at + 3 * WORD)
    if data == 0:
        return False
    _store(_at(at, 1), data)
    _store(_at(at, 1) + WORD, _at(tensor, _at(plan, _IMPL)))
    record = _at(_at(tensor, _at(plan, _IMPL)), AUTOGRAD)
    if record == 0:
        return _at(at, 2) == _at(plan, _FALSE)
    if _at(tensor, PYTHON_TYPE) == _at(plan, _PARAMETER) and _at(record, _at(plan, _GRAD_FN)) == 0:
        return _at(at, 2) == _at(plan, _TRUE if _load(record + _at(plan, _FLAG)) & 0xFF else _FALSE)
    return _answer_is(_attribute(tensor, _at(plan, _REQUIRES_GRAD)), _at(at, 2))


@numba.njit
def _acquire(plan: int, at: int) -> bool:
    """The result's list item, its spare's, its table entry, the spare's memory, an allocator, whether it
    may be reused, a description.

    Two tensors take turns, because the caller usually still holds the previous call's.
    """
    current, spare, entry, description = _at(at, 0), _at(at, 1), _at(at, 2), at + 6 * WORD
    if _at(at, 5) != 0 and _reusable(plan, _load(current), description, _load(entry)):
        return True
    held, held_at = _load(current), _load(entry)
    tensor, data = _load(spare), _at(at, 3)
    dropped = 0
    if not (_at(at, 5) != 0 and _reusable(plan, tensor, description, data)):
        dropped, tensor = tensor, _call(_at(at, 4))
        data = _data(plan, tensor, description) if tensor else 0
        if data == 0:
            return _answer_is(tensor, -1)
    _store(current, tensor)
    _store(entry, data)
    _store(spare, held)
    _store(at + 3 * WORD, held_at)
    _release(dropped)
    return True


@numba.njit
def _apart(at: int) -> bool:
    """Count, then for each input: table entry, bytes, whether it is changed, memory when last checked."""
    last = 1 + 4 * _at(at, 0)
    for k in range(1, last, 4):
        start = _load(_at(at, k))
        if start != _at(at, k + 3):
            for j in range(1, last, 4):
                other = _load(_at(at, j))
                overlap = start < other + _at(at, j + 1) and other < start + _at(at, k + 1)
                if overlap and j != k and (_at(at, k + 2) or _at(at, j + 2)):
                    return False
    for k in range(1, last, 4):
        _store(at + WORD * (k + 3), _load(_at(at, k)))
    return True


@numba.cfunc(int64(int64, int64, int64), cache=True)
def _follow(holder: int, arguments: int, _count: int) -> int:
    plan = _load(_at(holder, 2))  # a ctypes object's first field points at its value
    at, passed = plan + WORD * _START, True
    while passed and _at(at, 0) != END:
        code, body = _at(at, 0), at + 2 * WORD
        if code == SAME_WORD:
            for k in range(0, _at(at, 1), 2):
                if _load(_at(body, k)) != _at(body, k + 1):
                    passed = False
                    break
        elif code == SAME_SLOTS:
            passed = _same_slots(body)
        elif code == SAME_ANSWER:
            passed = _answer_is(_call(_at(body, 0)), _at(body, 1))
        elif code == BIND:
            passed = _bind(plan, body, arguments)
        elif code == ACQUIRE:
            passed = _acquire(plan, body)
        elif code == APART:
            passed = _apart(body)
        elif code == KERNEL:
            passed = _invoke(_at(body, 0), _at(body, 1)) != 0
        elif code == ALIGNED:
            for k in range(_at(at, 1)):
                passed &= _load(_at(body, k)) % ALIGNMENT == 0
        elif code == ADVANCE:
            counter = _at(_at(_at(body, 0), 1), VERSION) + WORD * VERSION_VALUE
            _store(counter, _load(counter) + _at(body, 1))
        elif code == SET_WORD:
            _store(_at(body, 0), _at(body, 1))
        at = body + WORD * _at(at, 1)
    if not passed and _pending_error():  # it may be a signal handler's, so it must go on to the caller
        return 0
    answer = _at(plan, _TRUE if passed else _FALSE)
    _retain(answer)
    return answer


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@cache
def _definition() -> _MethodDefinition:
    definition = _MethodDefinition(b"compiled_step", _follow.address, _FASTCALL, None)
    # Builtins read their definition as they die, which may be after this module has.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    return definition


class _PlanPointer(ctypes.c_void_p):
    """A builtin's `self`. It also keeps alive every object whose address is in the plan."""

    referents: Any


def list_item_address(items: list[Any], index: int) -> int:
    return ctypes.c_int64.from_address(id(items) + WORD * LIST_ITEMS).value + WORD * index


def empty_dict_word(namespace: dict[Any, Any]) -> tuple[int, int]:
    return id(namespace) + WORD * LENGTH, 0


def builtin(instructions: list[tuple[int, list[int]]], referents: object) -> Callable[..., bool]:
    """A function that follows `instructions`, and returns whether every one of them passed."""
    found, name = layout(), "requires_grad"
    words = [id(True), id(False), id(name), found.impl, found.dims, found.weak_references]
    words += [
        found.impl_counts,
        found.storage_counts,
        id(torch.nn.Parameter),
        found.requires_grad,
        found.grad_fn,
    ]
    for code, operands in instructions:
        words += [code, len(operands), *operands]
    plan = np.array([*words, END], np.int64)
    holder = _PlanPointer(plan.ctypes.data)
    holder.referents = (plan, name, referents)
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return make(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(_definition()), holder, None)
