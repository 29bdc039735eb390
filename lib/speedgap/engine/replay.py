"""Links a trace's host program to its compiled stages, as one Python function."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from speedgap.engine import internals, places, runtime, signals
from speedgap.engine.arena import Arena
from speedgap.engine.compiler.lowering import Handover, Lowered
from speedgap.engine.compiler.program import Program
from speedgap.engine.compiler.values import Buffer, Value
from speedgap.engine.trace import MISS, Block, Export, Result, Trace, Unsupported, View

Replay = Callable[[tuple[Any, ...], dict[str, Any]], Any]
Instruction = tuple[int, list[int]]

# Python lets in another thread or a signal's handler only at calls and loops. So nothing comes between
# testing and setting `busy`, or between the lines of `finish`; and native code itself notes the commit.
_TEMPLATE = """
def replay(args, kwargs):
    global busy
    if busy:
        return MISS
    busy = True
    undo = []
    begun = interruption = None
    try:
        if not assumptions_hold():
            return MISS
        begun = True
        {body}
    except Miss:
        roll_back(undo)
        return MISS
    except BaseException as error:
        {recovery}
        if not (begun and committed.value):
            roll_back(undo)
            if came_from_outside(error):
                raise
            return MISS
        interruption = error
    finally:
        busy = False
    {finish}
    if audible:
        {effects}
    if interruption is not None:
        raise interruption
    return {returns}
"""


class Miss(Exception):
    """This call departs from the captured one."""


class Linker:
    def __init__(self, trace: Trace, lowered: Lowered, program: Program) -> None:
        self.trace, self.lowered, self.program = trace, lowered, program
        self.arena = Arena(program)
        self.names = {**trace.constants, "MISS": MISS, "Miss": Miss, "roll_back": places.roll_back}
        self.committed = ctypes.c_int64()
        self.names |= {"busy": False, "audible": False, "committed": self.committed}
        self.names |= {"came_from_outside": signals.came_from_outside, "__name__": __name__}
        self.recovery: list[str] = []  # lines that complete a commit which was interrupted
        self.referents: list[Any] = [self.arena, trace.assumptions]
        self.lines: list[str] = []
        self.unbound: list[Block] = []
        self.stage = 0

    def name(self, value: Any) -> str:
        self.names[name := f"k{len(self.names)}"] = value
        return name

    def cell(self, buffer: Buffer) -> str:
        """An expression that reads or writes a one-element buffer as a Python number."""
        return f"{self.name(self.arena.cell(buffer))}[0]"

    def device_of(self, block: Block) -> torch.device:
        return torch.device("cpu")

    def tensor(self, buffer: Buffer) -> torch.Tensor:
        return self.arena.tensor(buffer)

    def reuses(self, result: Result) -> bool:
        return True

    def allocator(self, result: Result) -> Callable[[], torch.Tensor]:
        geometry, block = result.view.geometry, result.view.block
        make = functools.partial(
            torch.empty_strided,
            geometry.shape,
            geometry.strides,
            dtype=block.dtype,
            device=self.device_of(block),
        )
        if result.inference != torch.is_inference_mode_enabled():
            return torch.inference_mode(result.inference)(make)
        return make

    def link(self) -> Replay:
        results = [self.allocator(result)() for result in self.trace.results]
        self.names["assumptions_hold"] = runtime.builtin(
            [self.commit_mark(False), *self.assumptions(), *self.acquisitions(results)], self.referents
        )
        if results:
            self.lines.append(
                f"{''.join(f'{result.name}, ' for result in self.trace.results)}= {self.name(results)}"
            )
        for step in self.lowered.steps:
            if isinstance(step, str):
                self.lines.append(step)
            elif isinstance(step, Handover):
                self.reach(step)
            elif step.origin == "scalar":
                self.lines.append(f"{self.cell(self.lowered.buffers[step])} = {step.name}")
            else:
                self.unbound.append(step)
        self.run_stage(last=True)
        blocks = {"body": self.lines, "recovery": self.recovery, "effects": self.trace.effects}
        source = _TEMPLATE.format(
            returns=self.trace.returns,
            finish="\n    ".join(self.trace.finish),
            **{key: "\n        ".join(lines or ["pass"]) for key, lines in blocks.items()},
        )
        # The user's values appear in this source only as generated names.
        exec(compile(source, "<speedgap replay>", "exec"), self.names)
        return self.names["replay"]

    def commit_mark(self, committed: bool) -> Instruction:
        return runtime.SET_WORD, [ctypes.addressof(self.committed), committed]

    def assumptions(self) -> list[Instruction]:
        assumed = self.trace.assumptions
        words = [*assumed.words.items(), *map(runtime.empty_dict_word, assumed.empty.values())]
        plan = [(runtime.SAME_WORD, [part for pair in words for part in pair])]
        for namespace, slots in assumed.slots.values():
            pairs = [
                part
                for key, value in slots.items()
                for part in (id(key), value is not places.ABSENT and id(value))
            ]
            plan.append(
                (
                    runtime.SAME_SLOTS,
                    [id(namespace), 0 if internals.DICTS_HAVE_TAGS else -1, len(slots), *pairs],
                )
            )
        return plan + [(runtime.SAME_ANSWER, [id(reader), id(answer)]) for reader, answer in assumed.ambient]

    def acquisitions(self, results: list[torch.Tensor]) -> list[Instruction]:
        spares, plan = [None] * len(results), []
        for index, (result, buffer) in enumerate(zip(self.trace.results, self.lowered.results, strict=True)):
            make = self.allocator(result)
            self.referents += [make, spares, results]
            ctypes.c_int64.from_address(self.arena.entry(buffer)).value = results[index].data_ptr()
            items = [runtime.list_item_address(tensors, index) for tensors in (results, spares)]
            operands = [*items, self.arena.entry(buffer), 0, id(make), self.reuses(result)]
            plan.append((runtime.ACQUIRE, [*operands, *internals.describe(results[index])]))
        return plan

    def reach(self, handover: Handover) -> None:
        self.run_stage()
        self.lines += self.hand_over(handover)

    def run_stage(self, last: bool = False) -> None:
        kernels = self.next_kernels()
        if kernels or last:
            plan, arguments = self.bindings()
            self.follow([*plan, *self.separation() * last, *kernels, *self.advances() * last], arguments)

    def next_kernels(self) -> list[Instruction]:
        address, self.stage = self.program.stages.get(self.stage), self.stage + 1
        return [(runtime.KERNEL, [address, self.arena.table_address])] if address else []

    def follow(self, plan: list[Instruction], arguments: list[str]) -> None:
        native = self.name(runtime.builtin(plan, self.referents))
        self.lines.append(f"if not {native}({', '.join(arguments)}): raise Miss")

    def bindings(self) -> tuple[list[Instruction], list[str]]:
        """Finds the memory of the tensors that have become known. Those that may differ are arguments."""
        plan, arguments = [], []
        for block in self.unbound:
            if block.fixed or block.origin == "constant":
                self.referents.append(block.tensor)
                source = id(block.tensor)
            else:
                arguments.append(block.name)
                source = -len(arguments)
            if not block.description:
                raise Unsupported(f"a tensor of over {internals.INLINE_DIMS} dimensions enters or leaves it")
            entry = self.arena.entry(self.lowered.buffers[block])
            plan.append((runtime.BIND, [source, entry, id(block.requires_grad), *block.description]))
        self.unbound = []
        return plan, arguments

    def inputs_in_use(self) -> dict[Block, Buffer]:
        inputs = {block: buffer for block, buffer in self.lowered.buffers.items() if block.origin == "input"}
        return {b: buffer for b, buffer in inputs.items() if b.exclusive or buffer in self.program.touched}

    def separation(self) -> list[Instruction]:
        spans = [
            (self.arena.entry(buffer), buffer.size * block.dtype.itemsize, block.exclusive, 0)
            for block, buffer in self.inputs_in_use().items()
        ]
        changes = any(exclusive for _, _, exclusive, _ in spans)
        return [(runtime.APART, [len(spans), *(part for span in spans for part in span)])] * changes

    def advances(self) -> list[Instruction]:
        """What ends a commit."""
        versions = [
            (runtime.ADVANCE, [self.arena.entry(buffer), block.version_step])
            for block, buffer in self.inputs_in_use().items()
            if block.exclusive and block.version_step
        ]
        return [*versions, self.commit_mark(True)]

    def hand_over(self, handover: Handover) -> list[str]:
        event = handover.event
        if isinstance(event, Export):
            buffer = handover.needs[event.view].buffer
            number = f"{self.name(self.tensor(buffer))}.item()" if buffer.on_gpu else self.cell(buffer)
            return [f"{event.name} = {number}"]

        spell = functools.partial(self.argument, handover)
        target = event.target
        if event.grad_enabled != torch.is_grad_enabled() and "rnn" in target.__name__:
            target = (torch.enable_grad if event.grad_enabled else torch.no_grad)()(target.__call__)
        arguments = [
            *map(spell, event.args),
            *(f"{key}={spell(value)}" for key, value in event.kwargs.items()),
        ]
        lines = [f"outputs = {self.name(target)}({', '.join(arguments)})"]
        several = isinstance(event.outputs, list | tuple)
        for index, view in enumerate(event.outputs if several else [event.outputs]):
            if view in handover.gives:
                lines.append(f"{handover.gives[view].name} = outputs{f'[{index}]' if several else ''}")
        return lines

    def argument(self, handover: Handover, value: Any) -> str:
        """An expression for an argument of one of PyTorch's kernels."""
        if isinstance(value, list | tuple):
            return f"[{', '.join(self.argument(handover, item) for item in value)}]"
        if not isinstance(value, View):
            return self.name(value)
        if value in handover.needs:
            copy: Value = handover.needs[value]
            strides = value.geometry.strides if value.geometry.dense else copy.strides
            return self.name(self.tensor(copy.buffer).as_strided(copy.shape, strides))
        holder, geometry = handover.passes[value], value.geometry
        name = holder.name or self.name(holder.tensor)
        tensor = f"{name}.detach()" if holder.requires_grad else name
        if geometry == holder.geometry:
            return tensor
        return geometry.view_of(tensor, name)
