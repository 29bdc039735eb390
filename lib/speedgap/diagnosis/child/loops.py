"""Counts the passes of the script's loops, through calls that are compiled into them."""

import ast
import gc
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from operator import length_hint
from typing import Any

from speedgap.diagnosis.child.clock import clock
from speedgap.diagnosis.child.frames import place, user_stack
from speedgap.diagnosis.child.imports import when_imported
from speedgap.diagnosis.records import Loop, Site
from speedgap.patching import wrap

NAME = "__speedgap__"
# Compilers that read bytecode would meet our calls.
_COMPILERS = re.compile(r"jit\b|vectorize|cfunc|stencil")
# Counting would slow a loop of plain Python whose passes are as short as this.
_HOT_PASSES, _HOT_SECONDS = 2000, 2e-6

loops: list[Loop] = []
left: list[Loop] = []  # loops that are to end at their next pass
on_pass: Callable[[Loop], None] = lambda loop: None  # noqa: E731
on_exit: Callable[[Loop], None] = lambda loop: None  # noqa: E731
is_compiling: Callable[[], bool] = lambda: False  # noqa: E731
_counted: dict[int, Loop] = {}
_in_libraries: dict[Site, Loop] = {}


def each(index: int, iterable: Iterable[Any]) -> Iterable[Any]:
    if is_compiling() or index not in _counted:
        return iterable
    return _passes(_counted[index], index, iterable)


def again(index: int, condition: Any) -> Any:
    """A `while` loop's test."""
    if is_compiling() or index not in _counted:
        return condition
    loop = _counted[index]
    if condition and not loop.open:
        _enter(loop, 0)
    if condition and _begin_pass(loop, index):
        return True
    _leave(loop)
    return False


def _passes(loop: Loop, index: int, iterable: Iterable[Any]) -> Iterator[Any]:
    iterator = iter(iterable)
    _enter(loop, _length(iterable))
    try:
        for item in iterator:
            if index in _counted and not _begin_pass(loop, index):
                return
            yield item
    finally:
        _leave(loop)


def _length(iterable: Any) -> int:
    if isinstance(iterable, enumerate | zip):
        parts = [p for r in gc.get_referents(iterable) for p in (r if type(r) is tuple else [r])]
        return min(filter(None, (_length(p) for p in parts if isinstance(p, Iterator))), default=0)
    with suppress(TypeError, OverflowError, NotImplementedError):
        return length_hint(iterable)
    return 0


def _enter(loop: Loop, length: int) -> None:
    loop.entries, loop.length, loop.open = loop.entries + 1, length, True


def _leave(loop: Loop) -> None:
    loop.open = False
    on_exit(loop)


def _begin_pass(loop: Loop, index: int = -1) -> bool:
    timed = loop.timed
    on_pass(loop)
    timed.append((loop.passes - loop.inspected, clock.now()))
    if left and any(loop is other for other in left):
        return False
    loop.passes += 1
    checked = len(timed) % _HOT_PASSES == 0 and not clock.holds
    if checked and sum(b - a < _HOT_SECONDS for (_, a), (_, b) in pairwise(timed[-101:])) > 80:
        loop.hot = bool(_counted.pop(index, None))
    return True


class _Counter(ast.NodeTransformer):
    def __init__(self, file: str, tree: ast.AST, wanted: Callable[[Site], bool]) -> None:
        self.file, self.wanted = file, wanted
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        compiled = (call for call in calls if call.args and _COMPILERS.search(ast.unparse(call.func)))
        self.compiled = {ast.unparse(call.args[0]) for call in compiled}

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if node.name in self.compiled or any(_COMPILERS.search(ast.unparse(d)) for d in node.decorator_list):
            return node
        return self.generic_visit(node)

    def counted(self, function: str, node: Any, value: ast.expr) -> ast.expr:
        site = Site(self.file, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)
        if not self.wanted(site):
            return value
        loops.append(Loop(site))
        _counted[len(loops)] = loops[-1]
        callee = ast.Attribute(ast.Name(NAME, ast.Load()), function, ast.Load())
        return ast.copy_location(ast.Call(callee, [ast.Constant(len(loops)), value], []), value)

    def visit_For(self, node: ast.For) -> ast.AST:
        node.iter = self.counted("each", node, node.iter)
        return self.generic_visit(node)

    def visit_While(self, node: ast.While) -> ast.AST:
        node.test = self.counted("again", node, node.test)
        return self.generic_visit(node)

    def visit_ListComp(self, node: Any) -> ast.AST:
        if not (first := node.generators[0]).is_async:
            first.iter = self.counted("each", node, first.iter)
        return self.generic_visit(node)

    visit_GeneratorExp = visit_DictComp = visit_ListComp


def with_counters(file: str, text: str, wanted: Callable[[Site], bool]) -> ast.Module:
    tree = ast.parse(text, file)
    return ast.fix_missing_locations(_Counter(file, tree, wanted).visit(tree))


def count_library_loops() -> None:
    """Keras's `fit`, and trainers that drain a DataLoader, keep the loop to themselves."""

    def loop_here() -> Loop:
        site = (user_stack() or (Site("", 0),))[-1]
        if site not in _in_libraries:
            loops.append(_in_libraries.setdefault(site, Loop(site, in_library=True)))
        return _in_libraries[site]

    fits: list[tuple[Loop, list[int]]] = []

    def fit_begins(begin: Any, callbacks: Any, *args: Any, **options: Any) -> Any:
        sizes = getattr(callbacks, "params", None) or {}
        fits[:] = [(loop_here(), [-1])]
        _enter(fits[0][0], (sizes.get("epochs") or 1) * (sizes.get("steps") or 0))
        return begin(callbacks, *args, **options)

    def batch_begins(begin: Any, callbacks: Any, batch: int, *args: Any, **options: Any) -> Any:
        for loop, latest in fits:
            # With `steps_per_execution`, one call stands for several steps.
            steps = (getattr(callbacks, "params", None) or {}).get("steps") or 0
            loop.passes += max(0, (batch if batch > latest[0] else steps) - latest[0] - 1) * (latest[0] >= 0)
            latest[0] = batch
            if not _begin_pass(loop):
                callbacks.model.stop_training = True
        return begin(callbacks, batch, *args, **options)

    def fit_ends(end: Any, *args: Any, **options: Any) -> Any:
        for loop, _ in fits:
            _leave(loop)
        return end(*args, **options)

    def in_keras(module: Any) -> None:
        wrap(module, "CallbackList.on_train_begin", fit_begins)
        wrap(module, "CallbackList.on_train_batch_begin", batch_begins)
        wrap(module, "CallbackList.on_train_end", fit_ends)

    def fetch(next_batch: Any, iterator: Any) -> Any:
        if isinstance(caller := place(sys._getframe(2)), str) and not caller.startswith("tqdm"):
            loop = loop_here()
            loop.entries, loop.open = 1, True
            if not _begin_pass(loop):
                raise StopIteration
        return next_batch(iterator)

    def in_torch(torch: Any) -> None:
        global is_compiling
        is_compiling = torch.compiler.is_compiling
        wrap(torch.utils.data.dataloader, "_BaseDataLoaderIter.__next__", fetch)

    when_imported("keras.src.callbacks.callback_list", in_keras)
    when_imported("tf_keras.src.callbacks", in_keras)
    when_imported("torch", in_torch)
