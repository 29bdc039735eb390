"""Decides how each call is followed: interpreted, run inside PyTorch, or left to the host program."""

import contextlib
import dataclasses
import functools
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from speedgap.engine import internals, places
from speedgap.engine.capture import builtin_methods, optimizers, printing, pure_calls, schedulers
from speedgap.engine.capture.attributes import Method
from speedgap.engine.capture.builtin_calls import BuiltinCalls, among
from speedgap.engine.capture.confinement import is_library_code
from speedgap.engine.capture.interpreter import Interpreter
from speedgap.engine.capture.objects import Objects
from speedgap.engine.capture.scopes import Closure
from speedgap.engine.capture.values import ATOMS, Varying, holds, peek, rebuild
from speedgap.engine.places import ABSENT
from speedgap.engine.trace import Unsupported

# Functions in these modules depend on their arguments alone, and change nothing but tensors.
_TRUSTED = (
    "torch._jit_internal",
    "torch._tensor",
    "torch.autograd.grad_mode",
    "torch.distributions",
    "torch.functional",
    "torch.nn.functional",
    "torch.nn.modules.activation",
    "torch.nn.modules.loss",
    "torch.nn.modules.utils",
    "torch.nn.utils.clip_grad",
)
_TRUSTED_C = ("torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft")
_QUERIES = (torch.is_tensor, torch.is_grad_enabled, torch.get_default_dtype, torch.cuda.is_available)
_QUERIES_TOO = (torch.jit.is_scripting, torch.jit.is_tracing, torch.compiler.is_compiling)
_PLAIN_CLASSES = (torch.Size, torch.device, torch.finfo, torch.iinfo, contextlib.nullcontext)
_MAKERS = (torch.tensor, torch.as_tensor, torch.asarray, torch.from_numpy, torch.Tensor)
_TYPED_MAKERS = (torch.FloatTensor, torch.DoubleTensor, torch.LongTensor, torch.BoolTensor, torch.IntTensor)
_LISTINGS = ("parameters", "buffers", "modules", "children")
_MODULE_LISTINGS = [getattr(nn.Module, prefix + name) for name in _LISTINGS for prefix in ("", "named_")]


class Calls(Objects):
    def __init__(self) -> None:
        super().__init__()
        self.interpreter = Interpreter(self)
        self.builtins = BuiltinCalls(self)
        self.lent: list[tuple[Any, set[str]]] = []  # objects that PyTorch's code was given, and their fields

    def finish(self) -> None:
        for value, names in self.lent:
            if vars(value).keys() - names:
                raise Unsupported(
                    f"it changes a {type(value).__name__} that outlives it; make that in the step"
                )
        self.tensors.finish()

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(function, Closure):
            return self.interpreter.call_closure(function, args, kwargs)
        if isinstance(function, Method):
            if isinstance(function.receiver, torch.Tensor):
                return self.tensor_method(function.name, [function.receiver, *args], kwargs)
            return builtin_methods.call(self, function, args, kwargs)
        if pure_calls.is_draw(function):
            return pure_calls.draw(self.host, function, args, kwargs)
        if isinstance(function, types.MethodType):
            parts: Any = function.__func__, function.__self__
            inner, receiver = self.host.pin(parts) if self.is_outside(function) else parts
            return self.call(inner, [receiver, *args], kwargs)
        if type(function) is functools.partial:
            parts = function.func, function.args, function.keywords
            inner, first, keywords = self.host.pin(parts) if self.is_outside(function) else parts
            return self.call(inner, [*first, *args], dict(self.pairs(keywords)) | kwargs)
        if hasattr(type(function), "speedgap_original"):  # accelerated itself, and now part of a larger step
            return self.call(self.host.pin(function.speedgap_original), args, kwargs)
        if among(function, _MAKERS, _TYPED_MAKERS):
            return self.make_tensor(function, args, kwargs)
        if (result := self.builtins.call(function, args, kwargs)) is not ABSENT:
            return result
        if isinstance(function, types.FunctionType):
            return self.python_function(function, args, kwargs)
        if isinstance(function, type):
            return self.construct(function, args, kwargs)
        name = peek(function, "__name__", type(function).__name__)
        if getattr(torch.Tensor, name, None) is function:
            return self.tensor_method(name, args, kwargs)
        if function is nn.functional.one_hot:
            return self.in_torch(_one_hot, args, kwargs, name)
        if among(function, _QUERIES) or _is_torch_operation(function, name):
            return self.in_torch(function, args, kwargs, name)
        method = self.heap.on_class(self.heap.class_of(function), "__call__")
        if isinstance(method, types.FunctionType):
            return self.call(method, [function, *args], kwargs)
        raise Unsupported(f"{name} may have side effects that cannot be repeated; call it outside the step")

    def python_function(self, function: types.FunctionType, args: Any, kwargs: dict[str, Any]) -> Any:
        first: Any = args[0] if args else None
        if not is_library_code(function):
            return self.interpreter.call_function(function, args, kwargs)
        if function is nn.Module.__call__:
            return self.module(first, args[1:], kwargs)
        if function is nn.Module.__setattr__ and isinstance(args[2], ATOMS):
            return self.store_field(*args)
        if among(function, _MODULE_LISTINGS):
            list(self.heap.modules_under(first))
            return iter(list(function(*self.host.fix(args), **self.host.fix(kwargs))))
        if function is nn.Module.zero_grad:
            weights = self.call(nn.Module.parameters, [first], {})
            return optimizers.zero_gradients(self, list(weights), *args[1:], **kwargs)
        if among(function, (torch.autograd.backward, torch.autograd.grad)):
            return self.tensors.differentiate(function, *self.inert_or_refuse(args, kwargs, "autograd"))
        if among(function, printing.LOGGING):
            return printing.defer(self, function, args, kwargs)
        if among(function, _QUERIES, _QUERIES_TOO):
            return function(*args)
        if (result := self.training_call(function, args, kwargs)) is not ABSENT:
            return result
        if function.__globals__.get("__name__", "").startswith(_TRUSTED) and not isinstance(first, nn.Module):
            args, kwargs = self.listed(args, kwargs)
            if "clip_grad" in function.__globals__["__name__"]:
                for weight in internals.tree_leaves((args, kwargs)):
                    if isinstance(weight, torch.Tensor):
                        self.tensors.gradient(weight)
            if self.is_inert((args, kwargs)):
                return self.tensors.call(function, args, kwargs, function.__name__)
        return self.interpreter.call_function(function, args, kwargs)

    def training_call(self, function: types.FunctionType, args: Any, kwargs: dict[str, Any]) -> Any:
        first, host = args[0] if args else None, self.host
        if getattr(function, internals.SCHEDULER_MARK, False):
            # A scheduler wraps its optimizer's step, to note that it was called.
            optimizer = host.pin(internals.optimizer_behind(function))
            self.heap.write(self.heap.fields(optimizer), internals.SCHEDULER_FLAG, True)
            return self.call(host.pin(internals.step_behind(function)), [optimizer, *args], kwargs)
        # A decorator from elsewhere copies `__module__`.
        home = function.__globals__["__name__"]
        if not (f"{function.__module__}".startswith("torch.optim") and home.startswith("torch.")):
            return ABSENT
        if isinstance(first, torch.optim.Optimizer) and function.__name__ == "step":
            return optimizers.step(self, *args, **kwargs)
        if isinstance(first, torch.optim.Optimizer) and function.__name__ == "zero_grad":
            weights = [weight for _, group in optimizers.groups_of(self, first) for weight in group]
            return optimizers.zero_gradients(self, weights, *args[1:], **kwargs)
        if isinstance(first, torch.optim.lr_scheduler.LRScheduler) and function.__name__ == "step":
            if not schedulers.is_stock(first):
                return ABSENT
            return schedulers.step(self, function, first, map(self.builtins.as_number, args[1:]), kwargs)
        return ABSENT

    def module(self, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        heap = self.heap
        heap.require_no_hooks(module)
        if not self.is_outside(module):  # a loss or an activation, made in the step
            return self.in_torch(module, args, kwargs, type(module).__name__)
        if not is_library_code(heap.on_class(heap.class_of(module), internals.MODULE_CALL)):
            raise Unsupported(f"{type(module).__name__} replaces the way in which PyTorch calls a module")
        # PyTorch's larger layers ask many questions about their surroundings, so they run whole.
        whole = (nn.MultiheadAttention, nn.RNNBase, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
        whole += (nn.TransformerEncoder, nn.TransformerDecoder)  # type: ignore[assignment]
        if isinstance(module, whole) and all(map(self.is_stock, heap.modules_under(module))):
            with _without_cudnn():
                return self.in_torch(module, args, kwargs, type(module).__name__)
        return self.call(self.attribute(module, "forward"), args, kwargs)

    def is_stock(self, module: nn.Module) -> bool:
        heap = self.heap
        heap.require_no_hooks(module)
        fields = heap.fields(module)
        functions = [heap.on_class(type(module), "forward"), heap.read(fields, "forward")]
        functions += [heap.read(fields, key, fixed=True) for key in list(fields)]
        return type(module).__module__.startswith("torch.nn.modules") and all(
            is_library_code(f) or isinstance(f, types.BuiltinFunctionType | nn.Module | weakref.ref)
            for f in functions
            if callable(f)
        )

    def listed(self, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Arguments with their iterators, and their lists and tuples from outside, as plain ones."""

        def plain(value: Any) -> Any:
            if hasattr(type(value), "__next__") or (type(value) is list and self.is_outside(value)):
                value = list(self.iterate(value))
            elif _is_sequence(value):
                value = self.host.fix(value, deep=False)
            return type(value)(map(plain, value)) if type(value) in (list, tuple) else value

        return [*map(plain, args)], {key: plain(value) for key, value in kwargs.items()}

    def is_inert(self, value: Any) -> bool:
        """Whether PyTorch can take `value` without running the user's code or reading unwatched state."""
        if isinstance(value, (*ATOMS, torch.Tensor, torch.Generator, Varying, slice, type)):
            return True
        if isinstance(value, dict | list) and self.is_outside(value):
            return False
        if isinstance(value, tuple | list | dict):
            return all(map(self.is_inert, value.values() if isinstance(value, dict) else value))
        if not type(value).__module__.startswith(_TRUSTED):
            return False
        if not self.is_outside(value):
            return True
        fields = self.heap.fields(value)
        if fields.get("_cache_size"):
            raise Unsupported("a transform that outlives the step has a cache; make it inside the step")
        # Entering a grad mode notes the previous one on the object, to no lasting effect.
        keys = [key for key in self.heap.keys(fields) if key != "prev"]
        values = [
            self.heap.read(fields, key, fixed=not isinstance(fields[key], torch.Tensor)) for key in keys
        ]
        values = self.listed(values, {})[0]
        # A distribution keeps what it computes on demand, which the real call then has to do again.
        self.host.save(places.fields(value))
        self.lent.append((value, set(keys) | {"prev"}))
        return not holds(values, Varying) and all(map(self.is_inert, values))

    def inert_or_refuse(
        self, args: Any, kwargs: dict[str, Any], name: str
    ) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = self.listed(args, kwargs)
        if not self.is_inert((args, kwargs)):
            raise Unsupported(f"{name} is given an object that cannot be watched for changes")
        return args, kwargs

    def in_torch(self, function: Any, args: Any, kwargs: dict[str, Any], name: str) -> Any:
        return self.tensors.call(function, *self.inert_or_refuse(args, kwargs, name), name)

    def tensor_method(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        tensor, tensors = args[0], self.tensors
        if name == "item" or (name == "tolist" and not tensor.ndim):
            return tensors.number(tensor)
        if name == "tolist":
            if tensor.numel() > 32:
                raise Unsupported("it turns a large tensor into a list; return the tensor instead")
            return [self.tensor_method(name, [row], {}) for row in tensor.unbind(0)]
        if name == "backward":
            return tensors.differentiate(torch.Tensor.backward, *self.inert_or_refuse(args, kwargs, name))
        if name == "requires_grad_":
            tensors.set(
                tensor, "requires_grad", args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
            )
            return tensor
        if name == "new_tensor":
            return self.make_tensor(
                torch.tensor, args[1:], {"dtype": tensor.dtype, "device": tensor.device} | kwargs
            )
        if name == "detach_" and id(tensor) in self.host.tensors.inputs:
            raise Unsupported("it detaches an input in place")
        return self.in_torch(getattr(torch.Tensor, name), args, kwargs, name)

    def make_tensor(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if args and isinstance(args[0], torch.Tensor):
            return self.in_torch(function, args, kwargs, "tensor")
        if holds((args, kwargs), torch.Tensor):
            raise Unsupported("it builds a tensor from a list of tensors; use torch.stack")
        if not self.host.is_constant((args, kwargs)):
            return self.tensors.from_host(function, args, kwargs)
        return function(*args, **kwargs)

    def construct(self, cls: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        maker = self.heap.on_class(type(cls), "__call__")
        if isinstance(maker, types.FunctionType):
            return self.call(maker, [cls, *args], kwargs)
        if cls in _PLAIN_CLASSES or cls.__module__.startswith(_TRUSTED):
            return self.in_torch(cls, args, kwargs, cls.__name__)
        if cls is types.SimpleNamespace:
            return cls(**self.builtins.call(dict, args, kwargs))
        if issubclass(cls, tuple) and hasattr(cls, "_fields"):
            self._require_constant_defaults(cls, [*cls._field_defaults.values()])
            return cls(*args, **kwargs)
        initialiser = self.heap.on_class(cls, "__init__")
        if issubclass(cls, nn.Module) or cls.__new__ is not object.__new__ or hasattr(cls, "__del__"):
            raise Unsupported(f"it makes a {cls.__name__}; make it outside the step")
        if hasattr(cls, "__dataclass_fields__") and initialiser.__code__.co_filename == "<string>":
            fields = dataclasses.fields(cls)
            factories = {field.default_factory for field in fields} - {dataclasses.MISSING, list, dict}
            if hasattr(cls, "__post_init__") or factories:
                raise Unsupported(f"{cls.__name__} runs code when it is made; use a plain dataclass")
            self._require_constant_defaults(
                cls, [x.default for x in fields if x.default is not dataclasses.MISSING]
            )
            return cls(*args, **kwargs)
        instance = rebuild(cls, {})
        if initialiser is not object.__init__ or args or kwargs:
            self.call(initialiser, [instance, *args], kwargs)
        return instance

    def _require_constant_defaults(self, cls: type, defaults: list[Any]) -> None:
        if not self.host.is_constant([self.host.pin(default) for default in defaults]):
            raise Unsupported(f"{cls.__name__} has a default that may change; make it outside the step")


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """Its recurrent layers reach their weights through a buffer that cannot be watched."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def _one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """PyTorch's own reads the largest class into Python to check it."""
    if input.dtype != torch.int64 or ((input < 0) | (input >= num_classes)).any():
        raise Unsupported("one_hot needs num_classes, and int64 classes below it")
    return (input.unsqueeze(-1) == torch.arange(num_classes, device=input.device)).long()


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Varying) and isinstance(value.value, tuple | list)


def _is_torch_operation(function: Any, name: str) -> bool:
    if not isinstance(function, types.BuiltinFunctionType):
        return False
    return internals.is_tensor_function(function, name) or function.__module__ in _TRUSTED_C
