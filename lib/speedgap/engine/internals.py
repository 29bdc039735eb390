"""Every private part of PyTorch and CPython that the engine uses.

Offsets into their objects are found by looking at known ones, then tested, so a release that moves
something makes `accelerate` run eagerly and say so.
"""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules import module as module_globals
from torch.optim import optimizer as optimizer_globals
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from speedgap.engine.trace import Unsupported

__all__ = [
    "DispatchMode",
    "WeakIdKeyDictionary",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

WORD = 8
INLINE_DIMS = 5
# In words from the start of a TensorImpl, whose reference counts come right after the vtable.
COUNTS, STORAGE, AUTOGRAD, VERSION = 1, 2, 3, 5
# In words from its number of dimensions.
SIZES, STRIDES, STORAGE_OFFSET, DTYPE_AND_DEVICE, DISPATCH_KEYS = 1, 6, 11, 13, 14
DTYPE_AND_DEVICE_BITS = 2**40 - 1
# In words from the start of a StorageImpl, a version counter, a Python object, a list and a dict.
DATA, VERSION_VALUE, PYTHON_TYPE, LENGTH, LIST_ITEMS, DICT_TAG = 2, 2, 1, 2, 3, 3
# Later Pythons do not advance a dict's version tag on every change.
DICTS_HAVE_TAGS = sys.version_info[:2] == (3, 11)

MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MODULE_CALL = "_call_impl"
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
SCHEDULER_MARK, SCHEDULER_FLAG, SCHEDULER_CHILDREN = "_wrapped_by_lr_sched", "_opt_called", "_schedulers"
READS_A_SCALAR = "_local_scalar_dense"

_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_suspend_tracing, _resume_tracing = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((name, ctypes.pythonapi))
    for name in ("PyThreadState_EnterTracing", "PyThreadState_LeaveTracing")
)


@dataclass(frozen=True)
class Layout:
    impl: int  # where a Python tensor holds its TensorImpl, in words
    dims: int  # where a TensorImpl holds its number of dimensions, in words
    weak_references: int  # where a Python tensor holds its weak references, in bytes
    impl_counts: int  # the reference counts of a tensor that only Python holds
    storage_counts: int
    requires_grad: int  # where a leaf's autograd record holds that flag, in bytes
    grad_fn: int  # and its grad_fn, in words


def word(address: int, index: int = 0) -> int:
    return ctypes.c_int64.from_address(address + WORD * index).value


def field_address(holder: object, value: object) -> int:
    """Where `holder`'s C structure points at `value`."""
    words = range(2, type(holder).__basicsize__ // WORD)
    return id(holder) + WORD * next(index for index in words if word(id(holder), index) == id(value))


def dict_pointer_address(instance: object) -> int | None:
    find = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("_PyObject_GetDictPtr", ctypes.pythonapi))
    return find(instance)


def is_ordinary_access(method: Any) -> bool:
    """Whether a built-in `__getattribute__` or `__setattr__` is `object`'s, under any type's name."""
    slot = {"__getattribute__": 58, "__setattr__": 69}.get(getattr(method, "__name__", ""))
    find = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
        ("PyType_GetSlot", ctypes.pythonapi)
    )
    return bool(slot) and find(method.__objclass__, slot) == find(object, slot)


def saved_tensor_hooks_reader() -> Callable[[], Any]:
    """It gives the hooks of an enclosing `saved_tensors_hooks`, or None."""
    return partial(torch._C._autograd._top_saved_tensors_default_hooks, True)


@contextmanager
def untraced() -> Iterator[None]:
    """Suspends this thread's trace function, far more cheaply than `sys.settrace` does."""
    state = _thread_state()
    _suspend_tracing(state)
    try:
        yield
    finally:
        _resume_tracing(state)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that takes on the autograd history of an in-place change to this one."""
    return tensor if tensor._base is None else tensor._base


def class_namespace(cls: type) -> dict[str, Any]:
    """The real dict behind a class's read-only `__dict__`."""
    return gc.get_referents(cls.__dict__)[0]


@cache
def layout() -> Layout:
    try:
        with torch.inference_mode(False), torch.device("cpu"):
            ambient_readers(), global_hook_slots(), dict_pointer_address(_probe), saved_tensor_hooks_reader()
            return _probe()
    except (AttributeError, StopIteration, LookupError) as error:
        raise Unsupported(
            f"this PyTorch ({torch.__version__}) or Python lacks a private part that is needed ({error!r})"
        ) from None


def _probe() -> Layout:
    def require(condition: bool, what: str) -> None:
        if not condition:
            raise LookupError(what)

    require(ctypes.sizeof(ctypes.c_void_p) == WORD, "64-bit addresses")
    base = torch.zeros(1000, dtype=torch.float32)
    view, fresh, other = base.as_strided((4, 5, 9), (101, 13, 1), 7), base.clone(), base.double()
    impl = next(index for index in range(2, 5) if word(id(view), index) == view._cdata)
    dims = next(i for i in range(5, 10) if [word(view._cdata, i + k) for k in range(4)] == [3, 4, 5, 9])
    start = view._cdata + WORD * dims
    require([word(start, STRIDES + k) for k in range(3)] == [101, 13, 1], "strides")
    require(word(start, STORAGE_OFFSET) == 7, "storage offset")
    require(word(view._cdata, STORAGE) == base.untyped_storage()._cdata, "storage")
    require(word(word(view._cdata, STORAGE), DATA) == base.data_ptr(), "data pointer")
    kinds = [word(t._cdata, dims + DTYPE_AND_DEVICE) & DTYPE_AND_DEVICE_BITS for t in (base, fresh, other)]
    require(kinds[0] == kinds[1] != kinds[2], "dtype")
    keys = torch._C._dispatch_keys(base).raw_repr()
    require(word(base._cdata, dims + DISPATCH_KEYS) == keys, "dispatch keys")
    require(
        not word(fresh._cdata, AUTOGRAD) and bool(word(other.requires_grad_()._cdata, AUTOGRAD)), "autograd"
    )
    base.add_(1).add_(1).add_(1)
    require(word(word(base._cdata, VERSION), VERSION_VALUE) & 0xFFFFFFFF == base._version, "version counter")
    storage = word(fresh._cdata, STORAGE)
    found = Layout(
        impl,
        dims,
        torch.Tensor.__weakrefoffset__,
        word(fresh._cdata, COUNTS),
        word(storage, COUNTS),
        *_probe_autograd(),
    )
    alias, owner = fresh.detach(), torch.zeros_like(fresh)
    owner.grad = fresh
    require(word(storage, COUNTS) != found.storage_counts and alias is not fresh, "storage references")
    require(word(fresh._cdata, COUNTS) != found.impl_counts, "tensor references")
    return found


def _probe_autograd() -> tuple[int, int]:
    leaf = torch.zeros(1, requires_grad=True)
    record = word(leaf._cdata, AUTOGRAD)

    def first_to_change(change: Callable[[], object], size: int) -> int:
        before = ctypes.string_at(record, 256)
        change()
        after = ctypes.string_at(record, 256)
        return next(index for index in range(256) if before[index] != after[index]) // size

    flag = first_to_change(lambda: leaf.requires_grad_(False), 1)
    with torch.enable_grad():
        return flag, first_to_change(lambda: leaf.mul_(torch.ones(1, requires_grad=True)), WORD)


def describe(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its type, item size, a count, then (index, mask, value) for each word of its kind and shape."""
    if tensor.ndim > INLINE_DIMS:
        return ()
    spread = [STRIDES + dim for dim, size in enumerate(tensor.shape) if size > 1]
    masks = dict.fromkeys([*range(SIZES + tensor.ndim), *spread, DISPATCH_KEYS], -1)
    masks[DTYPE_AND_DEVICE] = DTYPE_AND_DEVICE_BITS
    dims = layout().dims
    words = [(dims + index, mask, word(tensor._cdata, dims + index) & mask) for index, mask in masks.items()]
    return id(type(tensor)), tensor.itemsize, len(words), *(part for triple in words for part in triple)


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, value: int) -> None:
    if not tensor.is_inference():
        ctypes.c_uint32.from_address(word(tensor._cdata, VERSION) + WORD * VERSION_VALUE).value = value


def ambient_readers() -> dict[Callable[[], Any], str]:
    """Thread-wide settings that change what a step does. A name marks one that must be off."""
    return {
        torch.is_grad_enabled: "",
        torch.is_inference_mode_enabled: "",
        torch.get_default_dtype: "",
        torch.is_anomaly_enabled: "anomaly detection",
        torch._C._is_any_autocast_enabled: "autocast",
        torch._C._is_tracing: "torch.jit.trace",
        torch._C._are_functorch_transforms_active: "a torch.func transform",
        torch._C._len_torch_dispatch_stack: "a dispatch mode",
        torch._C._is_torch_function_mode_enabled: "",
        torch._C._len_torch_function_stack: "",
    }


def gpu_readers() -> dict[Callable[[], Any], str]:
    """The same for a step on a GPU. Asking starts CUDA, so it is done only where that is running."""
    if not torch.cuda.is_initialized():
        return {}
    return {torch._C._cuda_isCurrentStreamCapturing: "a CUDA graph's capture", torch._C._cuda_getDevice: ""}


def default_device() -> torch.device | None:
    """What `torch.set_default_device` set, provided that no other function mode is on."""
    if not (modes := torch._C._len_torch_function_stack()):
        return None
    if modes > 1 or type(mode := torch._C._get_function_stack_at(0)) is not DeviceContext:
        raise Unsupported("a function mode is on; switch it off for the fast path")
    return mode.device


def gpu_precisions() -> tuple[str, str]:
    """How PyTorch may compute float32 products, and convolutions: "tf32" means with fewer bits."""
    setting = torch._C._get_fp32_precision_getter
    return setting("cuda", "matmul"), setting("cuda", "conv")


def raw_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def global_hook_slots() -> dict[str, list[tuple[dict[str, Any], str]]]:
    slots = {
        "module": [(vars(module_globals), f"_global{name}") for name in MODULE_HOOKS],
        "optimizer": [(vars(optimizer_globals), f"_global_optimizer_{n}_hooks") for n in ("pre", "post")],
    }
    for namespace, name in (*slots["module"], *slots["optimizer"]):
        namespace[name]
    return slots


def switch_slots() -> list[tuple[tuple[dict[str, Any], str], Any]]:
    """Process-wide settings that PyTorch keeps in Python, each with the value that it must have, if any."""
    return [
        ((class_namespace(torch.distributions.Distribution), "_validate_args"), None),
        ((vars(torch.autograd.forward_ad), "_current_level"), -1),
    ]


def is_wrapped(tensor: torch.Tensor | None) -> bool:
    """Whether it is anything but a plain dense tensor: batched by `vmap`, say."""
    return tensor is not None and (type(tensor) is not torch.Tensor or not torch._C._has_storage(tensor))


def schema(target: Any) -> Any:
    return target._schema


def composite_kernel(target: Any) -> Callable[..., Any] | None:
    """The C++ code that builds an operation from others. Python's rewrites of it may draw other numbers."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    builds = target.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), key)
    return partial(target._op_dk, key) if builds else None


def frees_saved_tensors(node: Any) -> bool:
    """Whether a second backward pass through this autograd node would fail."""
    return any(name.startswith("_raw_saved_") for name in dir(node))


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(next(Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"))))


def native_symbol(name: str) -> int | None:
    """The address of a function in PyTorch's library or one that it loaded: OpenMP, SLEEF, libm."""
    function = getattr(_library(), name, None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def is_tensor_function(function: Any, name: str) -> bool:
    return getattr(torch._C._VariableFunctions, name, None) is function


def _closed_over(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def optimizer_behind(scheduler_wrapper: Any) -> torch.optim.Optimizer:
    return _closed_over(scheduler_wrapper, "opt_ref")()


def step_behind(scheduler_wrapper: Any) -> Any:
    return _closed_over(scheduler_wrapper, "func")
