"""Drops dead nodes, gives each of the rest a stage, and fuses them into kernels."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from speedgap.engine.compiler.graph import Node
from speedgap.engine.compiler.lowering import Lowered
from speedgap.engine.compiler.values import Buffer, Shape, Value

# Longer kernels run out of registers, and slow the compiler.
_MOST_NODES = 96
# The stage that a repeated program runs before its first pass.
ONCE = -1


@dataclass(eq=False)
class Kernel:
    """Nodes that share one loop nest. The one without nodes tests the failure flags."""

    nodes: list[Node]
    stage: int
    position: int
    on_gpu: bool = False
    after: set["Kernel"] = field(default_factory=set)
    before: set["Kernel"] = field(default_factory=set)
    ancestors: int = 0  # a bit for each kernel's position
    stored: set[Buffer] = field(default_factory=set)  # results that are needed outside it

    @property
    def shape(self) -> Shape:
        return self.nodes[0].out.shape

    @property
    def kind(self) -> str:
        return next((node.kind for node in self.nodes if node.kind != "map"), "map")

    def accesses(self) -> Iterator[Value]:
        for node in self.nodes:
            yield from (*node.args, node.out)

    @property
    def buffers(self) -> list[Buffer]:
        """The memory that it touches, in a fixed order."""
        fleeting = {node.out.buffer for node in self.nodes} - self.stored
        touched = dict.fromkeys(x.buffer for x in self.accesses() if x.buffer.kind in ("temporary", "bound"))
        return [buffer for buffer in touched if buffer not in fleeting]

    def cycles(self, lanes: int) -> float:
        """A rough cost, for sharing work among threads."""
        if not self.nodes:
            return 0
        vectors = math.prod(self.shape[:-1]) * math.ceil((self.shape or (1,))[-1] / lanes)
        weights = {"div": 5, "sqrt": 8, "exp": 12, "tanh": 20, "take": 10, "log": 30, "log1p": 30, "pow": 100}
        each = sum(
            math.prod(depth.size for depth in node.depth) / 2 if node.depth else weights.get(node.op, 1)
            for node in self.nodes
        )
        return 20 + vectors * (each + len(self.buffers) + 3 * (self.kind == "transpose"))


def _dependencies(
    nodes: list[Node],
) -> tuple[dict[Node, list[Node]], dict[Node, list[Node]], dict[Buffer, list[Node]]]:
    """Each node's producers, the nodes that must read before it writes, and each buffer's writers."""
    writers: dict[Buffer, list[Node]] = defaultdict(list)
    readers: dict[Buffer, list[Node]] = defaultdict(list)
    uses, waits = {}, {}
    for node in nodes:
        earlier = [w for w in writers[node.out.buffer] if not (node.disjoint and w.disjoint)]
        uses[node] = [*dict.fromkeys(w for x in node.args for w in writers[x.buffer]), *earlier[-1:]]
        waits[node] = readers.pop(node.out.buffer, [])
        writers[node.out.buffer].append(node)
        for x in node.args:
            readers[x.buffer].append(node)
    return uses, waits, writers


def fuse(lowered: Lowered) -> list[Kernel]:
    graph = lowered.graph
    uses, waits, writers = _dependencies(graph.nodes)
    handovers = lowered.handovers
    # Each node runs as late as it can, so that most of the step lands in the last stage and fuses there.
    needed: dict[Buffer, int] = {}
    for index, handover in enumerate(handovers):
        for value in handover.needs.values():
            needed.setdefault(value.buffer, index)
    needed |= dict.fromkeys([*lowered.results, *(flag.buffer for flag in graph.failures)], len(handovers))
    stages = {node: stage for buffer, stage in needed.items() for node in writers[buffer]}
    # The host's share of a GPU step commits in a stage of its own, once the GPU has passed its checks.
    stages |= {n: len(handovers) + (lowered.on_gpu and not n.out.buffer.on_gpu) for n in lowered.commits}
    live = set(stages)
    for node in reversed(graph.nodes):
        if node in live:
            live.update(uses[node])
    stages |= dict.fromkeys(_steady(lowered) & live, ONCE)
    for node in reversed(graph.nodes):
        for earlier in (*uses[node], *waits[node]) if node in live else ():
            stages[earlier] = min(stages[node], stages.get(earlier, stages[node]))

    owners: dict[Node, Kernel] = {}
    commits, flags = set(lowered.commits), {flag.buffer for flag in graph.failures}
    sides = sorted({flag.on_gpu for flag in flags})
    checks = {side: Kernel([], len(handovers), len(graph.nodes) + side, side) for side in sides}
    for position, node in enumerate(graph.nodes):
        if node not in live:
            continue
        kernel = owners[node] = Kernel([node], stages[node], position, node.out.buffer.on_gpu)
        for earlier in (*uses[node], *waits[node]):
            # The host's kernels run before the GPU's of their stage, so neither side needs the other's order.
            if earlier in live and earlier.out.buffer.on_gpu == kernel.on_gpu:
                _order(owners[earlier], kernel)
        if node in commits and kernel.on_gpu in checks:
            _order(checks[kernel.on_gpu], kernel)
        if node.out.buffer in flags:
            _order(kernel, checks[kernel.on_gpu])
        for producer in reversed(uses[node]):
            if _fusible(owners[producer], owners[node]):
                _merge(owners[producer], owners[node], owners)
    kernels = list(dict.fromkeys(owners.values()))
    _mark_stored(kernels, set(needed), {node: n for n, node in enumerate(graph.nodes)})
    return [*kernels, *checks.values()]


def _steady(lowered: Lowered) -> set[Node]:
    """In a repeated program, the nodes that give the same result on every pass."""
    if not lowered.repeated:
        return set()
    changing = {buffer for buffer in lowered.buffers.values() if not buffer.steady}
    changing |= {flag.buffer for flag in lowered.graph.failures}
    nodes = lowered.graph.nodes
    while more := {n.out.buffer for n in nodes if any(x.buffer in changing for x in n.args)} - changing:
        changing |= more
    return {node for node in nodes if node.out.buffer not in changing}


def _order(first: Kernel, second: Kernel) -> None:
    second.after.add(first)
    first.before.add(second)
    _inherit(second, first.ancestors | 1 << first.position)


def _inherit(kernel: Kernel, ancestors: int) -> None:
    pending = [kernel]
    while pending:
        kernel = pending.pop()
        if ancestors & ~kernel.ancestors:
            kernel.ancestors |= ancestors
            pending += kernel.before


def _fusible(a: Kernel, b: Kernel) -> bool:
    nodes = a.nodes + b.nodes
    if a is b or (a.stage, a.shape, a.on_gpu) != (b.stage, b.shape, b.on_gpu) or len(nodes) > _MOST_NODES:
        return False
    special = [node for node in nodes if node.kind != "map"]
    patterns = {(node.kind, tuple(map(bool, node.out.strides))) for node in special}
    if any(n.kind in ("transpose", "scatter", "dots") for n in special) or len(patterns) > 1:
        return False
    if len(special) > 1 and special[0].kind == "product":
        return False
    # Whatever the kernel writes, it may touch only at the element that it is working on.
    written = {node.out.buffer: node for node in nodes}
    for node in nodes:
        for index, x in enumerate((*node.args, node.out)):
            if (writer := written.get(x.buffer)) and x is not writer.out:
                if writer.disjoint:  # parts of one buffer can be written together, but not read back
                    if x is not node.out or not node.disjoint:
                        return False
                    continue
                roams = (node.kind == "product" or (node.op == "take" and index == 0)) and x is not node.out
                if roams or writer.kind == "reduce" or x.key != writer.out.key:
                    return False
    # A path through a third kernel would become a cycle.
    return not any(
        other is not first and other.ancestors >> first.position & 1
        for first, second in ((a, b), (b, a))
        for other in second.after
    )


def _merge(kept: Kernel, gone: Kernel, owners: dict[Node, Kernel]) -> None:
    kept.nodes += gone.nodes
    owners.update(dict.fromkeys(gone.nodes, kept))
    for earlier in gone.after:
        earlier.before.discard(gone)
    for later in gone.before:
        later.after.discard(gone)
    for earlier in gone.after - {kept}:
        _order(earlier, kept)
    for later in gone.before - {kept}:
        _order(kept, later)


def _mark_stored(kernels: list[Kernel], needed: set[Buffer], positions: dict[Node, int]) -> None:
    users: dict[Buffer, set[Kernel]] = defaultdict(set)
    for kernel in kernels:
        kernel.nodes.sort(key=positions.__getitem__)
        for x in kernel.accesses():
            users[x.buffer].add(kernel)
    for kernel in kernels:
        for node in kernel.nodes:
            buffer = node.out.buffer
            if len(users[buffer]) > 1 or buffer in needed or buffer.kind == "bound":
                kernel.stored.add(buffer)
