"""Writes down every ATen operation of the trial run, backward passes included."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from speedgap.engine import internals, places
from speedgap.engine.capture.sharing import is_shared_between_processes
from speedgap.engine.compiler.overlap import may_repeat_elements
from speedgap.engine.trace import (
    ALIGNMENT,
    Block,
    Expectation,
    Export,
    Geometry,
    Operation,
    Result,
    Trace,
    Unsupported,
    View,
    flat,
)

_DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)
# Their schemas do not admit that they update the running statistics.
_UPDATE_STATISTICS = ("native_batch_norm", "cudnn_batch_norm", "batch_norm_update_stats")
_MOST_OPERATIONS = 8000
# Trials need a copy of every tensor that the step changes.
_MOST_CHANGED_BYTES = 2**29


class Recorder(internals.DispatchMode):
    def __init__(
        self, trace: Trace, will_change: Callable[..., None], will_draw: Callable[..., None]
    ) -> None:
        super().__init__()
        self.trace, self.will_change, self.will_draw = trace, will_change, will_draw
        self.blocks = internals.WeakIdKeyDictionary()  # tensor -> its block, and the block's address
        self.inputs: dict[int, Block] = {}
        self.results: dict[int, tuple[torch.Tensor, str]] = {}
        self.operations, self.changed_bytes = 0, 0
        self.writes: Counter[Block] = Counter()
        self.state = "recording"

    @contextmanager
    def _in_state(self, state: str) -> Iterator[None]:
        before, self.state = self.state, state
        try:
            yield
        finally:
            self.state = before

    def paused(self) -> Any:
        return self._in_state("paused")

    def forbidden(self) -> Any:
        """For host code, which a replay runs before the tensors that it might read are computed."""
        return self._in_state(self.state if self.state == "paused" else "forbidden")

    def _new_block(self, tensor: torch.Tensor, origin: Any, /, **facts: Any) -> Block:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise Unsupported(f"it uses a {type(tensor).__name__}, a subclass of Tensor")
        if not (tensor.is_cpu or (tensor.is_cuda and torch.version.cuda)):
            raise Unsupported(f"it uses a tensor on {tensor.device}; only CPUs and CUDA have a fast path")
        if tensor.is_cuda and tensor.device.index != torch.cuda.current_device():
            raise Unsupported(f"{tensor.device} is not the current GPU; call torch.cuda.set_device first")
        if (
            tensor.layout != torch.strided
            or tensor.is_nested
            or tensor.dtype not in _DTYPES
            or tensor.is_neg()
        ):
            raise Unsupported(
                f"it uses a {tensor.layout} {tensor.dtype} tensor; use dense float32 or float64"
            )
        block = Block(Geometry(tuple(tensor.shape), tensor.stride()), tensor.dtype, origin, **facts)
        block.description, block.on_gpu = internals.describe(tensor), tensor.is_cuda
        # A slice that differs from call to call may start anywhere.
        moves = origin == "input" and not block.fixed and tensor.untyped_storage().nbytes() > tensor.nbytes
        block.aligned = not moves and tensor.data_ptr() % ALIGNMENT == 0
        self.trace.on_gpu |= block.on_gpu
        self.blocks[tensor] = block, tensor.data_ptr()
        if origin != "computed":
            self.trace.events.append(block)
        return block

    def add_input(self, tensor: torch.Tensor, name: str, *, fixed: bool = False) -> Block:
        if id(tensor) in self.inputs:
            return self.inputs[id(tensor)]
        if tensor in self.blocks:
            raise Unsupported("a tensor that was computed in the step is read back from where it was stored")
        if not tensor.numel():
            raise Unsupported("it takes an empty tensor")
        facts = {"name": name, "tensor": tensor, "fixed": fixed, "requires_grad": tensor.requires_grad}
        block = self.inputs[id(tensor)] = self._new_block(tensor, "input", **facts)
        block.version_step = -internals.version(tensor)
        return block

    def scalar(self, number: bool | int | float, name: str) -> torch.Tensor:
        """A tensor that will hold the host program's number `name`."""
        with self.paused():
            dtype = {bool: torch.bool, int: torch.int64}.get(type(number), torch.float64)
            tensor = torch.tensor(number, dtype=dtype, device="cpu")
        self._new_block(tensor, "scalar", name=name)
        return tensor

    def share(self, alias: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
        self.blocks[alias] = self.blocks[original]
        return alias

    def view(self, tensor: torch.Tensor) -> View:
        if tensor not in self.blocks:
            raise Unsupported("a tensor comes from a place that cannot be watched for changes")
        block, start = self.blocks[tensor]
        offset = (tensor.data_ptr() - start) // block.dtype.itemsize if tensor.numel() else 0
        geometry = Geometry(tuple(tensor.shape), tensor.stride(), offset)
        if tensor.dtype != block.dtype or offset < 0 or geometry.end > block.geometry.end:
            raise Unsupported("it resizes a tensor, or views it as another dtype or beyond its bounds")
        return View(block, geometry)

    def name_if_known(self, tensor: torch.Tensor) -> str | None:
        if id(tensor) in self.inputs:
            return self.inputs[id(tensor)].name
        return self.results[id(tensor)][1] if id(tensor) in self.results else None

    def name_of(self, tensor: torch.Tensor) -> str:
        """The host expression for a tensor that outlives the call."""
        if name := self.name_if_known(tensor):
            return name
        view = self.view(tensor)
        block, geometry = view.block, view.geometry
        name = block.name or next((r.name for r in self.trace.results if r.view.block is block), "")
        whole = not name and geometry.dense and geometry.numel == block.geometry.numel
        if block.origin == "scalar" or not (
            block.geometry.numel and block.description and internals.describe(tensor)
        ):
            raise Unsupported("it returns or stores a tensor that is empty or has more than five dimensions")
        if not name:
            name = f"r{len(self.trace.results)}"
            self.trace.results.append(
                Result(view if whole else View(block, block.geometry), name, tensor.is_inference())
            )
        if not whole:
            alias = geometry.view_of(f"{name}.detach()", name)
            self.trace.events.append(f"alias{len(self.results)} = {alias}")
            name = f"alias{len(self.results)}"
        self.results[id(tensor)] = tensor, name
        return name

    def export(self, tensor: torch.Tensor, name: str) -> Any:
        with self.paused():
            number = tensor.item()
        self.trace.events.append(Export(self.view(tensor), name))
        return number

    def __torch_dispatch__(self, target: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Most of a trial's time goes here, where no code of the user's can be reached.
        with internals.untraced():
            return self._dispatch(target, args, kwargs or {})

    def _dispatch(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.state == "paused":
            return target(*args, **kwargs)
        if self.state == "forbidden":
            raise Unsupported("stored tensors are used by plain Python or NumPy; store .item() instead")
        if not hasattr(target, "overloadpacket") or target.namespace not in ("aten", "prim"):
            raise Unsupported(f"it calls the custom operation {target}, which may have side effects")
        name = target.overloadpacket.__name__
        if composite := internals.composite_kernel(target):
            with self:
                return composite(*args, **kwargs)
        if name.startswith("_foreach_"):
            with self:
                return _one_by_one(name, args, kwargs)
        if name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
            kwargs = kwargs | {"non_blocking": False}  # a replay reads the copy at once
        if name == "lift_fresh":
            self._new_block(args[0], "constant", tensor=args[0].clone())
            return args[0]
        return self._record(target, name, args, kwargs)

    def _record(self, target: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        self.operations += 1
        if self.operations > _MOST_OPERATIONS:
            raise Unsupported(f"it takes more than {_MOST_OPERATIONS:,} operations; accelerate a part of it")
        given = [leaf for leaf in flat([*args, *kwargs.values()]) if isinstance(leaf, torch.Tensor)]
        viewed_args, viewed_kwargs = self._viewed(args), {key: self._viewed(x) for key, x in kwargs.items()}
        if name == internals.READS_A_SCALAR:
            if args[0].dtype != torch.bool:
                raise Unsupported("PyTorch reads a number out of a tensor here; pass a Python number instead")
            self.trace.events.append(Expectation(viewed_args[0], value := target(*args)))
            return value
        _check_static_shape(target, name, args, given)
        reshapes = torch.Tag.inplace_view in target.tags
        if reshapes and (id(args[0]) in self.inputs or name.startswith(("set_", "resize"))):
            raise Unsupported(f"it changes a tensor's shape or storage with {name}")
        changed = [] if reshapes else _changed_arguments(target, name, args, kwargs)
        written = tuple(map(self.view, changed))
        self._refuse_new_history(name, changed, given)
        for view in written:
            self._before_writing(view.block)
        if generator := _generator_of(target, args, kwargs, given):
            self.will_draw(generator)
        result = target(*args, **kwargs)
        if written != tuple(map(self.view, changed)):
            raise Unsupported(f"{name} resizes its output")
        outputs = [leaf for leaf in flat(result) if leaf is not None]
        if not all(isinstance(leaf, torch.Tensor) for leaf in outputs):
            raise Unsupported(f"{name} turns a tensor's contents into a Python value")
        only_views = (
            target.is_view or reshapes or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
        )
        for output in outputs:
            if only_views:
                self.share(output, given[0])
            elif output not in self.blocks:
                if any(output.numel() and output.data_ptr() == tensor.data_ptr() for tensor in given):
                    raise Unsupported(f"{name} returns its input's memory without declaring it")
                self._new_block(output, "computed")
        if not only_views:
            viewed = self._viewed(result)
            self.trace.events.append(
                Operation(
                    target, viewed_args, viewed_kwargs, viewed, written, torch.is_grad_enabled(), generator
                )
            )
        return result

    def _viewed(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self._viewed, value))
        return self.view(value) if isinstance(value, torch.Tensor) else value

    def _refuse_new_history(self, name: str, changed: list[torch.Tensor], given: list[torch.Tensor]) -> None:
        """A trial could not take an input's new `grad_fn` back, nor a replay give it one."""
        if "batch_norm" in name or not (
            changed and torch.is_grad_enabled() and any(x.requires_grad for x in given)
        ):
            return
        bases = {id(internals.base_of(block.tensor)) for block in self.inputs.values() if block.name}
        if any(id(internals.base_of(tensor)) in bases and tensor.is_floating_point() for tensor in changed):
            raise Unsupported(
                f"{name} changes a tensor from outside in place, which gives it a gradient's history; "
                "use the form that returns a new tensor"
            )

    def changed_inputs(self) -> list[Block]:
        return [block for block in self.writes if block.origin == "input" and block.name]

    def _before_writing(self, block: Block) -> None:
        self.writes[block] += 1
        if block.origin == "input" and ("contents", block) not in self.trace.places:
            if is_shared_between_processes(block.tensor):
                raise Unsupported("it changes a tensor that other processes can see; change a clone of it")
            if may_repeat_elements(block.geometry):
                raise Unsupported("it changes an expanded tensor; change a clone of it")
            block.exclusive = True
            self.changed_bytes += block.tensor.nbytes
            if self.changed_bytes > _MOST_CHANGED_BYTES:
                raise Unsupported("it changes more than 512 MiB of tensors, so overhead is not its problem")
            self.will_change(("contents", block), places.contents(block.tensor))


def _generator_of(target: Any, args: Any, kwargs: dict[str, Any], given: list[torch.Tensor]) -> Any:
    if torch.Tag.nondeterministic_seeded not in target.tags:
        return None
    if chosen := kwargs.get("generator") or next((x for x in args if isinstance(x, torch.Generator)), None):
        return chosen
    devices = [kwargs["device"]] if kwargs.get("device") else [tensor.device for tensor in given]
    if any(device.type == "cuda" for device in devices):
        return torch.cuda.default_generators[torch.cuda.current_device()]
    return torch.default_generator


def _changed_arguments(target: Any, name: str, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    declared = internals.schema(target).arguments
    values = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    names = [argument.name for argument in declared if argument.alias_info and argument.alias_info.is_write]
    if name in _UPDATE_STATISTICS and values.get("training", True):
        names += ["running_mean", "running_var"]
    return [leaf for leaf in flat([values.get(key) for key in names]) if leaf is not None]


def _check_static_shape(target: Any, name: str, args: Any, given: list[torch.Tensor]) -> None:
    by_position = name == "index" and all(x.dtype not in (torch.bool, torch.uint8) for x in given[1:])
    if (torch.Tag.dynamic_output_shape in target.tags and not by_position) or "pack_padded" in name:
        raise Unsupported(f"the shape that {name} returns depends on the data; use torch.where with a mask")


def _one_by_one(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """A `_foreach_` operation as its ordinary one, tensor by tensor."""
    plain = name.removeprefix("_foreach_")
    if plain == "norm":
        return [torch.linalg.vector_norm(x, *args[1:], **kwargs) for x in args[0]]
    lists = [x if isinstance(x, list | tuple) else [x] * len(args[0]) for x in args]
    if not hasattr(torch.Tensor, plain) or not isinstance(args[0], list | tuple):
        raise Unsupported(f"it calls {name}")
    results = [
        getattr(x, plain)(*rest[:2], value=rest[2])
        if plain.startswith("addc") and len(rest) == 3
        else getattr(x, plain)(*rest, **kwargs)
        for x, *rest in zip(*lists, strict=True)
    ]
    return None if plain.endswith("_") else results
