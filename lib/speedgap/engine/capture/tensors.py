"""What a step does with tensors besides ATen operations: gradients, indexing, and numbers in and out."""

import operator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from speedgap.engine import internals, places
from speedgap.engine.capture.heap import Heap
from speedgap.engine.capture.hidden_reads import refuse_hidden_reads, refuse_unseen
from speedgap.engine.capture.hooks import NodeHooks
from speedgap.engine.capture.values import NUMBERS, Varying, concrete, holds
from speedgap.engine.places import ABSENT
from speedgap.engine.trace import Unsupported

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "T", "mT", "itemsize", "nbytes")
_PROPERTIES_TOO = ("is_cuda", "is_cpu", "is_sparse", "is_nested", "is_meta", "is_quantized")
# For these, a number and a tensor without dimensions give the same result.
_TAKE_TENSORS = ("add", "sub", "mul", "div", "truediv", "eq", "ne", "lt", "le", "gt", "ge", "lerp", "fill")


class Tensors:
    def __init__(self, heap: Heap) -> None:
        self.heap, self.host, self.recorder = heap, heap.host, heap.host.tensors
        self.gradients: dict[int, tuple[torch.Tensor, Any]] = {}  # an input, and its gradient when first read
        self.spent: set[Any] = set()  # autograd nodes that cannot run again
        self.lifted: dict[tuple[str, torch.dtype | None], torch.Tensor] = {}
        # As plain products, attention can be fused with its neighbours.
        self.expands_attention = True

    def lift(self, number: Any, dtype: torch.dtype | None = None) -> Any:
        """A number that varies, as a tensor that the kernels are given on each call."""
        if not isinstance(number, Varying):
            return number
        if isinstance(number.value, np.number):
            number = self.host.compute(float if isinstance(number.value, np.floating) else int, number)
        if dtype in (torch.int32, torch.uint8) and isinstance(number.value, int):
            # PyTorch treats a number that the type cannot hold differently in each operation.
            low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
            if not low <= number.value <= high:
                return self.host.fix(number)
            self.host.require(f"{low} <= {number.name} <= {high}")
        if (key := (number.name, dtype)) not in self.lifted:
            tensor = (
                self.recorder.scalar(number.value, number.name)
                if dtype is None
                else self.lift(number).to(dtype)
            )
            self.lifted[key] = tensor
        return self.lifted[key]

    def number(self, tensor: torch.Tensor) -> Varying:
        name = self.host.assign("None")
        return Varying(self.recorder.export(tensor, name), name)

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], name: str = "") -> Any:
        """Run a PyTorch function for real. Its operations are recorded on their way to the kernels."""
        refuse_unseen(name)
        if name.removesuffix("_") in _TAKE_TENSORS:
            args, kwargs = self._with_numbers_lifted(args, kwargs)
        if args and isinstance(concrete(args[0]), np.ndarray):
            raise TypeError(f"{name} is given an array where PyTorch needs a tensor")
        args, kwargs = self.host.fix(list(args)), self.host.fix(kwargs)
        events = self.host.trace.events
        start = len(events)
        # The choice of kernel holds for every thread, so it is made as briefly as can be.
        attends = self.expands_attention and any(
            word in name.lower() for word in ("attention", "transformer")
        )
        with sdpa_kernel(SDPBackend.MATH) if attends else nullcontext():
            result = function(*args, **kwargs)
        refuse_hidden_reads(self.recorder, name, (args, kwargs), result, events[start:])
        return result

    def _with_numbers_lifted(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        tensor = next((x for x in args if isinstance(x, torch.Tensor)), None)
        if tensor is None:
            return args, kwargs
        alike = len(args) == 2 and all(isinstance(x, torch.Tensor) and x.dtype == tensor.dtype for x in args)
        if alike and tensor.is_floating_point() and isinstance(kwargs.get("alpha"), Varying):
            kwargs = dict(kwargs)
            args = [args[0], self.call(torch.mul, [args[1], kwargs.pop("alpha")], {}, "mul")]
        return [
            self.lift(x, torch.result_type(tensor, x.value)) if _is_number(x) else x for x in args
        ], kwargs

    def from_host(self, function: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        """A tensor made by host code out of arrays and numbers."""
        with self.recorder.paused():
            return self.host.compute(function, *args, **kwargs)

    def _keys(self, tensor: torch.Tensor, key: Any) -> tuple[torch.Tensor, Any]:
        """Leave a varying slice of an input to host code, and make other varying indices into tensors."""
        if isinstance(concrete(key), tuple):
            key = self.host.fix(key, deep=False)
        parts = key if isinstance(key, tuple) else (key,)
        if any(id(part) in self.host.outside and not self.host.is_constant(part) for part in parts):
            raise Unsupported("it indexes a tensor with an object that cannot be watched for changes")
        block = self.recorder.inputs.get(id(tensor))
        basic = not holds(tuple(map(concrete, parts)), torch.Tensor | np.ndarray) and not any(
            isinstance(concrete(part), list | tuple | bool) for part in parts
        )
        if holds(key, Varying) and basic and block and not tensor.requires_grad and not block.exclusive:
            real, name = self.host.operand(key)
            with self.recorder.paused():
                return self.host.adopt(f"{block.name}[{name}]", tensor[real]), ...
        arrays = (np.ndarray, list)
        parts = tuple(
            self.from_host(torch.as_tensor, [x], {})
            if isinstance(x, Varying) and isinstance(x.value, arrays)
            else x
            for x in parts
        )
        parts = self.host.fix(parts)
        if any(isinstance(part, list | tuple) and holds(part, torch.Tensor) for part in parts):
            raise Unsupported("it indexes with a list of tensors; use torch.stack")
        return tensor, parts if isinstance(key, tuple) else parts[0]

    def index(self, tensor: torch.Tensor, key: Any) -> torch.Tensor:
        return operator.getitem(*self._keys(tensor, key))

    def set_index(self, tensor: torch.Tensor, key: Any, value: Any) -> None:
        tensor, key = self._keys(tensor, key)
        if not isinstance(value, torch.Tensor | Varying) and not self.host.is_constant(value):
            raise Unsupported(f"it writes a {type(value).__name__} into a tensor; make it a tensor first")
        tensor[key] = self.lift(value, tensor.dtype) if _is_number(value) else self.host.fix(value)

    def get(self, tensor: torch.Tensor, name: str) -> Any:
        if name == "grad":
            return self.gradient(tensor)
        if name == "data":
            with self.recorder.paused():
                return self.recorder.share(tensor.data, tensor)
        if name in _PROPERTIES + _PROPERTIES_TOO:
            return getattr(tensor, name)
        if not hasattr(torch.Tensor, name) and id(tensor) not in self.recorder.inputs:
            return getattr(tensor, name, ABSENT)
        raise Unsupported(f"it reads a tensor's {name}")

    def set(self, tensor: torch.Tensor, name: str, value: Any) -> None:
        if name == "grad":
            self.will_set_gradient(tensor)
        elif (
            name == "data"
            and isinstance(value, torch.Tensor)
            and self.recorder.view(value) == self.recorder.view(tensor)
        ):
            return  # the end of `tensor.data += ...`
        elif name != "requires_grad":
            raise Unsupported(f"it assigns to a tensor's {name}; use copy_ under no_grad")
        elif id(tensor) in self.recorder.inputs:
            self.host.will_change((name, id(tensor)), places.attribute(tensor, name))
        setattr(tensor, name, self.host.fix(value))

    def will_set_gradient(self, tensor: torch.Tensor) -> None:
        if block := self.recorder.inputs.get(id(tensor)):
            block.exclusive = True
            self.host.will_change(("grad", id(tensor)), places.attribute(tensor, "grad"))
            self.gradients.setdefault(id(tensor), (tensor, ABSENT))

    def gradient(self, tensor: torch.Tensor) -> Any:
        block = self.recorder.inputs.get(id(tensor))
        if block and id(tensor) not in self.gradients:
            self.gradients[id(tensor)] = tensor, self.host.adopt(f"{block.name}.grad", tensor.grad)
        return tensor.grad

    def differentiate(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`backward` or `autograd.grad`, after checking that no Python will run inside it."""
        roots = [x for x in internals.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        outputs = [
            x for x in internals.tree_leaves(args[0] if args else kwargs) if isinstance(x, torch.Tensor)
        ]
        nodes, self.host.trace.differentiates = graph_of(outputs), True
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        for tensor in (*leaves, *(x for x in roots if x.requires_grad and x.is_leaf)):
            if block := self.recorder.inputs.get(id(tensor)):
                if any(getattr(tensor, hooks) for hooks in internals.TENSOR_HOOKS):
                    raise Unsupported("a hook is registered on a tensor; remove it for the fast path")
                hooked = [
                    f"{block.name}.{hooks}"
                    for hooks in (*internals.TENSOR_HOOKS, *["grad_fn"] * (not block.fixed))
                ]
                self.host.require(f"not ({' or '.join(hooked)})")
                if function is not torch.autograd.grad:
                    self.gradient(tensor)
                    self.will_set_gradient(tensor)
        self._require_no_node_hooks([x for x in leaves if id(x) in self.recorder.inputs])
        if any(block.tensor.grad_fn in nodes for block in self.recorder.inputs.values()):
            raise Unsupported("gradients flow to a graph that was built outside the step; detach the input")
        if not (kwargs.get("retain_graph") or kwargs.get("create_graph") or any(x is True for x in args)):
            wanted = kwargs.get(
                "inputs", args[1] if function is torch.autograd.grad and len(args) > 1 else None
            )
            self.spent |= (
                {node for node in nodes if internals.frees_saved_tensors(node)}
                if wanted is None
                else _on_the_way(nodes, wanted)
            )
        return self.call(function, args, kwargs, "backward")

    def _require_no_node_hooks(self, leaves: list[torch.Tensor]) -> None:
        has_hooks = NodeHooks()
        with self.recorder.paused():
            if has_hooks(*leaves):
                raise Unsupported(
                    "a hook is registered on a tensor's autograd node; remove it for the fast path"
                )
        blocks = [self.recorder.inputs[id(leaf)] for leaf in leaves]
        self.host.require(f"not {self.host.constant(has_hooks)}({', '.join(block.name for block in blocks)})")

    def finish(self) -> None:
        """Hand over the gradients, and confirm that nothing leaves with a graph that could still be used."""
        recorder, trace = self.recorder, self.host.trace
        for tensor, before in self.gradients.values():
            if tensor.grad is not before:
                value = "None" if tensor.grad is None else recorder.name_of(tensor.grad)
                trace.finish.append(f"{recorder.inputs[id(tensor)].name}.grad = {value}")
        for tensor, _ in recorder.results.values():
            if tensor.requires_grad and not graph_of([tensor]) & self.spent:
                raise Unsupported(
                    "a result still needs its gradient; call it under torch.no_grad(), detach the result, "
                    "or accelerate the whole step, backward included"
                )
        for block in recorder.inputs.values():
            if block.tensor.requires_grad != block.requires_grad:
                raise Unsupported("it changes a tensor's requires_grad; do that outside the step")
            block.version_step += internals.version(block.tensor)


def _is_number(value: Any) -> bool:
    return isinstance(value, Varying) and isinstance(value.value, (*NUMBERS, np.floating, np.integer))


def graph_of(tensors: list[torch.Tensor]) -> set[Any]:
    nodes: set[Any] = set()
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return nodes


def _on_the_way(nodes: set[Any], wanted: Any) -> set[Any]:
    """The nodes that feed `wanted` directly, which are sure to have run."""
    tensors = internals.tree_leaves(wanted)

    def is_wanted(node: Any) -> bool:
        return any(getattr(node, "variable", None) is x or (node and node is x.grad_fn) for x in tensors)

    feeding = {node for node in nodes if any(is_wanted(earlier) for earlier, _ in node.next_functions)}
    while more := {n for n in nodes - feeding if any(earlier in feeding for earlier, _ in n.next_functions)}:
        feeding |= more
    return {node for node in feeding if internals.frees_saved_tensors(node)}
