"""Turns a trace into a graph without views or in-place operations, cut where host code must run.

Inputs are written only by the last nodes, so a call can be abandoned at any point before them.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from speedgap.engine import internals
from speedgap.engine.compiler import (  # noqa: F401 (indexing fills STRUCTURED)
    blocking,
    indexing,
    machine_code,
    noise,
    overlap,
    stock_kernels,
)
from speedgap.engine.compiler.graph import Declined, Graph, Node
from speedgap.engine.compiler.operators import ARITHMETIC, FLOATING, LOGICAL, PREDICATES
from speedgap.engine.compiler.structured import STRUCTURED, Result
from speedgap.engine.compiler.values import Buffer, Value, order_of
from speedgap.engine.compiler.views import lies_within, reindex
from speedgap.engine.trace import (
    ALIGNMENT,
    Block,
    Expectation,
    Export,
    Geometry,
    Operation,
    Trace,
    Unsupported,
    View,
    flat,
)

# On a GPU a block of images aims at twice this many, which is four for each thread of a warp.
_GPU_LANES = 64


@dataclass(frozen=True)
class Handover:
    """A point where host code needs `needs` computed: to read a number, or to run PyTorch's own kernel."""

    event: Export | Operation
    needs: dict[View, Value]  # in the arena, laid out as PyTorch had them
    passes: dict[View, Block] = field(default_factory=dict)  # tensors that host code already has
    gives: dict[View, Block] = field(default_factory=dict)  # its outputs, bound like inputs
    captured: bool = False  # it is part of a CUDA graph, so all its tensors stay where they are


@dataclass
class Lowered:
    graph: Graph
    on_gpu: bool  # whether any of it is
    repeated: bool  # it runs many times a call, moving along some of its inputs
    steps: list[str | Block | Handover] = field(default_factory=list)
    buffers: dict[Block, Buffer] = field(default_factory=dict)  # inputs, scalars, constants
    results: list[Buffer] = field(default_factory=list)
    commits: list[Node] = field(default_factory=list)

    @property
    def handovers(self) -> list[Handover]:
        return [step for step in self.steps if isinstance(step, Handover)]


@dataclass(frozen=True)
class _Content:
    """A block's present value, indexed as the view that last wrote all of it."""

    geometry: Geometry
    value: Value
    holder: Block | None = None  # the host tensor that has exactly this value

    @property
    def private(self) -> bool:
        """Whether nothing else refers to the buffer, which has PyTorch's layout and is written in parts."""
        return self.value.buffer.rewritable


def views_in(tree: Any) -> list[View]:
    return [leaf for leaf in internals.tree_leaves(tree) if isinstance(leaf, View)]


class Lowerer:
    def __init__(self, trace: Trace, moving: set[Block] | None = None, stock: Collection[int] = ()) -> None:
        """For a repeated program, `moving` are the inputs that differ from pass to pass.

        `stock` holds the ids of operations to leave to PyTorch's kernels.
        """
        target = machine_code.target()
        self.trace, self.moving, self.graph = trace, moving, Graph(target.lanes, target.registers)
        self.lowered = Lowered(self.graph, trace.on_gpu, moving is not None)
        self.contents: dict[Block, _Content] = {}
        self.written: dict[Block, list[Geometry]] = defaultdict(list)
        self.attending = False  # the next product applies attention's weights
        self.stock, self.draws_natively = stock, noise.covers(trace)
        self.confirmed: set[Buffer] = set()  # flags that the host has already tested
        self.wants_native = self._blocks_that_leave()

    def _blocks_that_leave(self) -> set[Block]:
        """Blocks that flow, element by element, into a tensor whose layout is fixed."""
        leaving = {result.view.block for result in self.trace.results}
        for event in reversed(self.trace.operations):
            if event.name not in stock_kernels.PRODUCTS:
                outputs = views_in((event.outputs, event.written))
                sizes = {v.geometry.numel for v in outputs if v.block in leaving or v.block.origin == "input"}
                leaving.update(v.block for v in views_in(event.args) if v.block.geometry.numel in sizes)
        return leaving

    def run(self) -> Lowered:
        for event in self.trace.events:
            if isinstance(event, Operation):
                with self.graph.side(any(v.block.on_gpu for v in views_in((event.outputs, event.written)))):
                    self.operation(event)
            elif isinstance(event, Expectation):
                with self.graph.side(event.view.block.on_gpu):
                    self.graph.expect(self.read(event.view), bool(event.value))
            elif isinstance(event, Export):
                export = Handover(event, {event.view: self.for_host(event.view)})
                if not self.trace.on_gpu:
                    self.confirm_branches(export)
                self.lowered.steps.append(export)
            elif isinstance(event, Block):
                self.introduce(event, event)
            else:
                self.lowered.steps.append(event)
        self.graph.native, self.graph.wants_native = ((), ()), False
        self.finish()
        return self.lowered

    def over(self, buffer: Buffer, geometry: Geometry) -> Value:
        return Value(self.graph, buffer, (), ()).window(geometry.shape, geometry.strides, geometry.offset)

    def introduce(self, block: Block, holder: Block) -> None:
        geometry = holder.geometry
        if block.origin == "constant" and geometry.numel == 1:
            value = self.graph.constant(block.tensor.item(), block.dtype).expand(geometry.shape)
            self.contents[block] = _Content(geometry, value)
            return
        scalar = block.origin == "scalar"
        buffer = Buffer(geometry.end, block.dtype, "temporary" if scalar else "bound")
        buffer.on_gpu, buffer.aligned = block.on_gpu, holder.aligned
        buffer.steady = self.moving is not None and block not in self.moving
        if buffer.on_gpu and self.moving is not None and not buffer.steady:
            buffer.aligned = geometry.end * block.dtype.itemsize % ALIGNMENT == 0
        self.lowered.buffers[holder] = buffer
        self.lowered.steps.append(holder)
        self.contents[block] = _Content(geometry, self.over(buffer, geometry), None if scalar else holder)

    def in_native_layout(self, block: Block) -> _Content:
        content = self.contents[block]
        if not content.private:
            buffer = Buffer(max(block.geometry.end, content.geometry.end), block.dtype, on_gpu=block.on_gpu)
            with self.graph.side(block.on_gpu):
                copy = self.graph.copy(content.value, self.over(buffer, content.geometry))
            buffer.rewritable = True
            content = _Content(content.geometry, copy)
        return content

    def read(self, view: View) -> Value:
        if self.graph.on_gpu and not view.block.on_gpu:
            with self.graph.side(False):
                return self.graph.send(self.read(view))
        content = self.contents[view.block]
        if content.private:
            _require_inside(view)
        if content.holder or content.private:
            return self.over(content.value.buffer, view.geometry)
        if value := reindex(content.value, content.geometry, view.geometry):
            return value.cropped()
        self.contents[view.block] = self.in_native_layout(view.block)
        return self.read(view)

    def write(self, view: View, value: Value) -> None:
        block, geometry = view.block, view.geometry
        _require_inside(view)
        value = value.to(block.dtype).expand(geometry.shape)
        if value.buffer.rewritable:  # its later writes must not show through
            value = value.apply("copy")
        self.written[block].append(geometry)
        if geometry.numel == block.geometry.numel:
            self.contents[block] = _Content(geometry, value)
            return
        content = self.contents[block] = self.in_native_layout(block)
        self.graph.copy(value, self.over(content.value.buffer, geometry))

    def operation(self, operation: Operation) -> None:
        outputs = flat(operation.outputs) or list(operation.written)
        targets = outputs + [view for view in operation.written if view not in outputs]
        if not any(view.geometry.numel for view in views_in(targets)) and not views_in(operation.args):
            return
        self.check_writes(operation)
        marks = len(self.graph.failures)
        try:
            args, kwargs = _by_schema(operation)
            args, targets, blocked = self.in_blocks(operation, args, targets)
            first = next((view for view in targets if view), None)
            crosses = any(
                view.block.on_gpu != self.graph.on_gpu and (view.block.on_gpu or view.geometry.numel > 1)
                for view in views_in((args, kwargs))
            )
            if first is None or not first.geometry.numel or crosses or id(operation) in self.stock:
                raise Declined
            self.graph.native = first.geometry.shape, first.geometry.strides
            self.graph.wants_native = first.block in self.wants_native or first.block.origin == "input"
            result = Result(self.graph, first.geometry.shape, first.block.dtype, blocked)
            values = flat(self.translate(operation, result, args, kwargs))
        except Declined:
            del self.graph.failures[marks:]
            self.hand_over(operation)
            return
        self.watch_attention(operation, values[0])
        for view, value in zip(targets, values, strict=False):
            if view and view.geometry.numel:
                self.write(view, value)

    def check_writes(self, operation: Operation) -> None:
        overlap.check_writes(operation, views_in((operation.args, operation.kwargs)))
        if self.lowered.repeated or not overlap.writes_selectively(operation):
            return
        # The capture refuses shared memory, but a tensor may be shared later.
        for block in (view.block for view in operation.written):
            if block.origin == "input" and not block.on_gpu:
                self.lowered.steps.append(f"if {block.name}.is_shared(): raise Miss")

    def watch_attention(self, operation: Operation, result: Value) -> None:
        """Attention as plain products spreads NaNs from masked places, which PyTorch's kernel never reads."""
        if operation.name == "_safe_softmax":
            self.attending = not self.graph.on_gpu  # where a check would make every call wait
        elif self.attending and operation.name in ("bmm", "mm"):
            self.attending = False
            self.graph.forbid(result.apply("ne", result))

    def in_blocks(self, operation: Operation, args: list[Any], targets: list[Any]) -> tuple[Any, Any, bool]:
        """Split the batch of a convolution's images, and of images that are already stored so."""
        name, found = operation.name.removesuffix("_"), None
        if name in blocking.CONVOLUTIONS:
            found = blocking.for_convolution(
                name, args, _GPU_LANES if self.graph.on_gpu else self.graph.lanes
            )
        elif batch := next(filter(None, map(self.blocks_of, views_in(args))), None):
            found = (changed, batch) if (changed := blocking.for_other(name, args, batch)) else None
        if not found:
            return args, targets, False
        args, batch = found
        # Only the first result is an image, but for pooling's indices, and a sum may have kept no batch.
        images = 2 if name == "max_pool2d_with_indices" else 1
        if name in ("sum", "mean") and (len(args) < 2 or not args[1] or 0 in args[1]):
            images = 0
        return args, [v and blocking.split(v, batch) for v in targets[:images]] + targets[images:], True

    def blocks_of(self, view: View) -> Geometry | None:
        content, shape = self.contents.get(view.block), view.geometry.shape
        if content is None or len(shape) < 3 or len(content.geometry.shape) != len(shape) + 1:
            return None
        same_batch = (
            blocking.split(view, content.geometry).geometry.strides[:2] == content.geometry.strides[:2]
        )
        return content.geometry if same_batch and math.prod(content.geometry.shape[:2]) == shape[0] else None

    def scalar(self, name: str) -> Value:
        """The host program's whole number `name`."""
        block = Block(Geometry((), ()), torch.int64, "scalar", name)
        self.introduce(block, block)
        return self.read(View(block, block.geometry))

    def translate(self, operation: Operation, result: Result, args: Any, kwargs: dict[str, Any]) -> Any:
        target = operation.target
        name, overload = operation.name.removesuffix("_"), target.__name__.partition(".")[2]
        if target.namespace != "aten" or (name in blocking.CONVOLUTIONS and not result.blocked):
            raise Declined
        empty = [view for view in views_in(args) if not view.geometry.numel]
        if empty and not name.endswith("batch_norm_backward"):
            raise Declined
        args, kwargs = internals.tree_map_only(
            View, lambda v: None if v in empty else self.read(v), (args, kwargs)
        )
        if operation.generator and self.draws_natively and self.graph.on_gpu:
            self.lowered.steps.append(noise.host_line(self.trace, operation))
            return noise.lower(operation, result, self.scalar("seed"), self.scalar("counter"), args)
        dtype, keys = result.dtype, (f"{name}.{overload}", name)
        if lower := next((STRUCTURED[key] for key in keys if key in STRUCTURED), None):
            return lower(result, *args, **kwargs)
        if name in PREDICATES:
            return PREDICATES[name](*args)
        allowed = [FLOATING, ARITHMETIC] if dtype.is_floating_point else []
        allowed += {torch.int64: [ARITHMETIC], torch.bool: [LOGICAL]}.get(dtype, [])
        lower = next((table[key] for table in allowed for key in keys if key in table), None)
        if lower is None or any(isinstance(x, complex) for x in args):
            raise Declined
        if dtype == torch.bool and len({x.dtype for x in args if isinstance(x, Value)} - {torch.bool}) > 1:
            raise Declined  # PyTorch first converts both to one type, in which a number may become zero
        # An in-place operation computes in its widest operand's type, and rounds once.
        widest = max([dtype, *(x.dtype for x in args if isinstance(x, Value) and x.ndim)], key=_precision)
        dtype = widest if dtype.is_floating_point else dtype
        if not any(isinstance(x, Value) for x in args[:1]) and name != "pow":
            args = [self.graph.constant(args[0], dtype), *args[1:]]
        return lower(*(x.to(dtype) if isinstance(x, Value) else x for x in args), **kwargs)

    def for_host(self, view: View, *, filled: bool = True) -> Value:
        """A place for `view` in the arena, with PyTorch's order of dimensions."""
        geometry = view.geometry
        order = order_of(geometry.shape, geometry.strides) if geometry.dense else None
        with self.graph.side(view.block.on_gpu):
            place = self.graph.empty(geometry.shape, view.block.dtype, order)
            return self.graph.copy(self.read(view), place) if filled and geometry.numel else place

    def confirm_branches(self, following: Handover) -> None:
        """Test the branches so far, since code that they should have kept from running may hang or crash."""
        pending = [f for f in self.graph.failures if f.buffer in self.graph.branches - self.confirmed]
        self.confirmed |= self.graph.branches
        for on_gpu in {flag.buffer.on_gpu for flag in pending}:
            view = View(Block(Geometry((), ()), torch.bool, "computed", on_gpu=on_gpu), Geometry((), ()))
            with self.graph.side(on_gpu):
                raised = [self.graph.raised(flag) for flag in pending if flag.buffer.on_gpu == on_gpu]
                self.write(view, functools.reduce(operator.or_, raised))
            # Computing what follows in the same stage saves a stage.
            export = Handover(Export(view, "departed"), {view: self.for_host(view), **following.needs})
            self.lowered.steps += [export, "if departed: raise Miss"]

    def hand_over(self, operation: Operation) -> None:
        given = views_in((operation.args, operation.kwargs))
        sides = {view.block.on_gpu for view in (*given, *views_in(operation.outputs))}
        captured = sides == {True} and stock_kernels.can_be_captured(operation)
        handover = Handover(operation, {}, captured=captured)
        random_fill = len(given) == 1 and operation.written and operation.generator
        for view in given:
            holder = (content := self.contents.get(view.block)) and content.holder
            stays = holder and (not captured or holder.fixed or holder.origin == "constant")
            if holder and stays and view not in operation.written:
                handover.passes[view] = holder
            else:
                handover.needs[view] = self.for_host(view, filled=not random_fill)
        if True in sides:
            safe = captured and stock_kernels.takes_any_values(operation, given)
        else:
            safe = stock_kernels.always_returns(operation)
        if not safe:
            self.confirm_branches(handover)
        self.lowered.steps.append(handover)
        for view in operation.written:
            self.write(view, handover.needs[view])
        for view in views_in(operation.outputs):
            if view not in operation.written and view.geometry.numel:
                holder = Block(view.geometry, view.block.dtype, "computed", f"t{len(self.lowered.buffers)}")
                holder.description, holder.fixed = view.block.description, captured
                handover.gives[view] = holder
                self.introduce(view.block, holder)

    def finish(self) -> None:
        for result in self.trace.results:
            geometry = replace(result.view.geometry, offset=0)
            block = result.view.block
            buffer = Buffer(geometry.end, block.dtype, "bound", on_gpu=block.on_gpu)
            self.lowered.results.append(buffer)
            with self.graph.side(block.on_gpu):
                self.graph.copy(self.read(result.view), self.over(buffer, geometry))
        self.commit()

    def commit(self) -> None:
        """Store the elements that the step wrote, and no others, which may be another process's."""
        finals = []
        # Take every final value before any input is overwritten, since one may be another's old value.
        for block in [block for block in self.contents if block.origin == "input"]:
            regions = self.written[block]
            if any(region.numel == block.geometry.numel for region in regions):
                regions = [self.contents[block].geometry]
            with self.graph.side(block.on_gpu):
                views = [View(block, region) for region in dict.fromkeys(regions)]
                finals += [(view, self.read(view).apply("copy")) for view in views]
        start = len(self.graph.nodes)
        for view, value in finals:
            with self.graph.side(view.block.on_gpu):
                self.graph.copy(value, self.over(self.lowered.buffers[view.block], view.geometry))
        self.lowered.commits = self.graph.nodes[start:]


def _require_inside(view: View) -> None:
    """`as_strided` can reach the gaps between a tensor's elements, which no copy of it holds."""
    whole = view.block.geometry
    if not whole.dense and view.geometry.numel and not lies_within(view.geometry, whole):
        raise Unsupported("it changes a tensor, and views memory between its elements")


def _precision(dtype: torch.dtype) -> float:
    return dtype.itemsize if dtype.is_floating_point else -math.inf


def _by_schema(operation: Operation) -> tuple[list[Any], dict[str, Any]]:
    """Positional arguments with their defaults filled in, and keywords without the outputs."""
    declared = internals.schema(operation.target).arguments
    positional = [argument for argument in declared if not argument.kwarg_only]
    rest = [operation.kwargs.get(a.name, a.default_value) for a in positional[len(operation.args) :]]
    keywords = {a.name for a in declared if a.kwarg_only and not a.is_out}
    return [*operation.args, *rest], {k: v for k, v in operation.kwargs.items() if k in keywords}
