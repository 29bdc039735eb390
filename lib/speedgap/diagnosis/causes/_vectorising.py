"""Rewrites a loop over samples as one computation on the batch."""

import ast
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from speedgap.diagnosis.codebase import Codebase
from speedgap.diagnosis.flow import assigned, is_read_later, read_first
from speedgap.diagnosis.source import Edit, Rewrite, Source, apply_edits, find, last_name

# Endings that make one sample into a batch, and what the whole batch needs in their place.
_BATCH_OF_ONE = {
    re.compile(r"(\.(un)?squeeze\((dim=)?0\)|\[None(, (:|\.\.\.))?\])$"): "",
    re.compile(r"\.(view|reshape)\(1, ?-1\)$"): ".flatten(1)",
}
_BOOKKEEPING = {"append", "print", "item", "tolist", "float", "int", "len", "sum", "mean", "max", "argmax"}
_DIRECT = "call the model once, on the whole batch"


class Sink(NamedTuple):
    """How a statement collects a sample's result."""

    kind: str
    collector: ast.expr
    value: ast.expr


def _same(a: ast.expr, b: ast.expr) -> bool:
    return ast.unparse(a) == ast.unparse(b)


def sink_of(statement: ast.AST) -> Sink | None:
    match statement:
        case ast.AugAssign(target, ast.Add(), value):
            return Sink("sum", target, value)
        case ast.Assign([target], ast.BinOp(left, ast.Add(), value)) if _same(left, target):
            return Sink("sum", target, value)
        case ast.If(test, [ast.AugAssign(target, ast.Add(), ast.Constant(1))], []):
            return Sink("count", target, test)
        case ast.Expr(ast.Call(ast.Attribute(target, "append"), [value])):
            return Sink("list", target, value)
        case ast.Assign([ast.Subscript(target, ast.Name())], value):
            return Sink("rows", target, value)
    return None


def _batches(source: Source, target: ast.expr, over: ast.expr) -> tuple[str, str, dict[str, str]]:
    """The index's name, what it runs over as a subscript, and each item's whole batch."""
    function, arguments = (last_name(over), over.args) if isinstance(over, ast.Call) else ("", [])
    parts = target.elts if isinstance(target, ast.Tuple) else []
    if function == "range":
        bounds = ":".join(map(source.code, arguments))
        whole = re.fullmatch(r"len\(\w+\)|\w+\.(size\(0\)|shape\[0\])", bounds)
        return ast.unparse(target), "" if whole else f"[{':' * (len(arguments) == 1)}{bounds}]", {}
    if function == "enumerate" and parts:
        return ast.unparse(parts[0]), "", _batches(source, parts[1], arguments[0])[2]
    if function == "zip" and parts:
        return "", "", dict(zip(map(ast.unparse, parts), map(source.code, arguments), strict=False))
    return ast.unparse(target), f"[{source.code(over)}]", {ast.unparse(target): source.code(over)}


def _truncates(call: ast.Call) -> bool:
    """`int` of anything but a comparison, a count of those, or an index."""
    whole = find(call, ast.Compare) or {"argmax", "argmin", "eq"} & set(map(last_name, find(call, ast.Call)))
    return last_name(call) == "int" and not whole


def _tensor_under(node: Any) -> ast.expr:
    """Without any `.item()` or `float(...)` around it."""
    if isinstance(node, ast.Call) and last_name(node) in ("item", "float", "int") and not _truncates(node):
        return _tensor_under(node.args[0] if node.args else getattr(node.func, "value", None))
    return node


def _only_assigns(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.With):
        return all(map(_only_assigns, statement.body))
    return isinstance(statement, ast.Assign)


def _is_tensor_assignment(statement: Any) -> bool:
    leaves_torch = {"item", "float", "int", "numpy", "tolist"} & set(
        map(last_name, find(statement, ast.Call))
    )
    return (
        isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name) and not leaves_torch
    )


def _as_choice(source: Source, branch: ast.If) -> list[Edit]:
    """Two branches that differ only in a value become one statement, with `torch.where`."""
    if not len(branch.body) == len(branch.orelse) == 1:
        return []
    sides: list[Any] = [*branch.body, *branch.orelse]
    values: list[Any] = [getattr(sink_of(side) or side, "value", None) for side in sides]
    shapes = {x and source.code(side, [source.replace(x, "")]) for side, x in zip(sides, values, strict=True)}
    if len(shapes) > 1 or None in shapes:
        return []
    test, first, second = map(source.code, (branch.test, *values))
    choice = f"{source.module('torch')[0]}.where(({test}) != 0, {first}, {second})"
    return [source.replace(branch, source.code(sides[0], [source.replace(values[0], choice)]))]


def vectorised(code: Codebase, source: Source, node: Any) -> Iterator[Rewrite]:
    as_written = SampleLoop(source, node)
    collectors = [source.code(sink.collector) for x in find(node, ast.stmt) if (sink := sink_of(x))]
    drops = [name for name in assigned([node]) if name not in collectors]
    if not getattr(node, "orelse", None) and not any(is_read_later(source, name, [node]) for name in drops):
        for rewrite in (*_with_choices(source, node), *as_written.whole_rewrites()):
            doubt = _doubt(code, source, node) if rewrite.title == _DIRECT else ""
            yield replace(rewrite, drops=drops, assumes=rewrite.assumes or doubt)
    yield from as_written.mapped_ahead(code)


def _doubt(code: Codebase, source: Source, node: Any) -> str:
    """Why a batch could one day be treated otherwise than its samples, which `vmap` rules out."""
    called = code.reachable((source, call.func) for call in find(node, ast.Call))
    functions = [function for _, function in called if isinstance(function, ast.FunctionDef)]
    branching: list[Any] = [x for kind in (ast.If, ast.IfExp, ast.While) for x in find(functions, kind)]
    if any(not _is_about_form(branch.test) for branch in branching) or find(node, ast.IfExp):
        return "each branch goes the same way for a whole batch"
    if code.says("ignore_index") or (code.says(r"\w*BatchNorm\w*") and code.says("train")):
        return "no loss or layer ever mixes the samples of a batch"
    return ""


def _is_about_form(test: ast.expr) -> bool:
    """Such as `mask is None` or `x.dim() == 1`, which no sample's values decide."""
    return bool(re.fullmatch(r"[\w.]+ is (not )?None|[\w.]+\.(dim\(\)|ndim) \S+ \d", ast.unparse(test)))


def _with_choices(source: Source, node: Any) -> Iterator[Rewrite]:
    branches = [s for s in getattr(node, "body", ()) if isinstance(s, ast.If)]
    if not (choices := [edit for branch in branches for edit in _as_choice(source, branch)]):
        return
    # Both sides are now computed, and a NaN on the side that is not chosen would reach the gradient.
    sides = [statement for branch in branches for statement in (*branch.body, *branch.orelse)]
    divides = any(isinstance(x.op, ast.Div | ast.Pow) for x in find(sides, ast.BinOp))
    assumes = "the branch that is not taken stays finite" * bool(divides or find(sides, ast.Call))
    straight = Source(source.file, apply_edits(source.text, choices))
    loop = next(other for other in find(straight.tree, ast.For) if other.lineno == node.lineno)
    # The whole loop is replaced, so only that edit's end differs between the two texts.
    start, growth = source.span(node)[0], len(straight.text) - len(source.text)
    for rewrite in SampleLoop(straight, loop).whole_rewrites():
        edits = [e._replace(end=e.end - growth) if e.end > start else e for e in rewrite.edits]
        yield Rewrite(rewrite.title, edits, assumes=assumes)


class SampleLoop:
    """A `for` loop of assignments and sinks, or a comprehension."""

    def __init__(self, source: Source, node: Any) -> None:
        self.source, self.node = source, node
        self.head = node if isinstance(node, ast.For) else node.generators[0]
        body = node.body if self.head is node else []
        # A block such as `with torch.no_grad():` that holds a sink is taken to cover the whole body.
        self.blocks = [s for s in body if isinstance(s, ast.With) and any(map(sink_of, s.body))]
        body = [inner for s in body for inner in (s.body if s in self.blocks else [s])]
        self.steps = [statement for statement in body if not sink_of(statement)]
        sinks = list(filter(None, map(sink_of, body))) if body else [Sink("value", node, node.elt)]
        self.tallies = [sink for sink in sinks if sink.kind == "sum" and isinstance(sink.value, ast.Constant)]
        self.sinks = [sink for sink in sinks if sink not in self.tallies]
        self.values = [_tensor_under(sink.value) for sink in self.sinks]
        self.code: list[Any] = [*self.steps, *self.values]
        index, self.rows, items = _batches(source, self.head.target, self.head.iter)
        one_row = re.compile(
            rf"{re.escape(index)}(:{re.escape(index)} \+ 1)?|\({re.escape(index)}(, (:|\.\.\.))+\)"
        )
        picks = [
            pick for pick in find(self.code, ast.Subscript) if one_row.fullmatch(ast.unparse(pick.slice))
        ]
        indices = find([pick.slice for pick in picks], ast.Name)
        # Each expression that stands for one sample, with the code for all of them.
        self.wholes: dict[Any, str] = {pick: source.code(pick.value) + self.rows for pick in picks}
        self.wholes |= {
            n: items[n.id] for n in find(self.code, ast.Name) if n.id in items and n not in indices
        }

    def whole_rewrites(self) -> Iterator[Rewrite]:
        plain = all(map(_only_assigns, self.steps)) and not getattr(self.head, "ifs", None)
        if plain and self.sinks and self.wholes:
            yield from self._direct()
            yield self._mapped()
            yield from self._direct(stacked=True)

    def _without_reads(self) -> list[Edit]:
        """A batch has no single number to read, so each `.item()` on the way goes."""
        reads = (call for call in find(self.code, ast.Call) if last_name(call) == "item")
        ends = (self.source.span(call)[1] for call in reads)
        return [Edit(self.source.file, end - len(".item()"), end, "") for end in ends]

    def _lines(self, steps: Sequence[Any], edits: Sequence[Edit]) -> list[str]:
        texts = ((self.source.indent(step), self.source.code(step, edits)) for step in steps)
        return [line.removeprefix(indent) for indent, text in texts for line in text.split("\n")]

    def _direct(self, stacked: bool = False) -> Iterator[Rewrite]:
        """As one would write it by hand, which suits a model that takes batches."""
        source, (torch, _) = self.source, self.source.module("torch")
        edits = [
            source.replace(part, f"{torch}.stack(list({x}))" if stacked else x)
            for part, x in self.wholes.items()
        ]
        edits += self._without_reads()
        for node in (*find(self.code, ast.Call), *find(self.code, ast.Subscript)):
            for pattern, replacement in _BATCH_OF_ONE.items():
                if ending := pattern.search(source.code(node)):
                    end = source.span(node)[1]
                    edits.append(Edit(source.file, end - len(ending[0]), end, replacement))
        lines = self._lines(self.steps, edits)
        results = [source.code(value, edits) for value in self.values]
        # A loss may be a mean over the batch, or one value for each sample.
        for total in (f"{{}} * len({next(iter(self.wholes.values()))})", "{}.sum()"):
            yield self._rewrite(_DIRECT, lines, results, total)

    def _vmapped(self, steps: list[Any], values: list[Any], reads: Sequence[Edit]) -> tuple[list[str], str]:
        """The lines of a function of one sample, and the call that maps it over the batch."""
        source, parts = self.source, find([*steps, *values], ast.expr)
        wholes = {part: whole for part, whole in self.wholes.items() if part in parts}
        items = {batch: source.unused(f"item{n}") for n, batch in enumerate(dict.fromkeys(wholes.values()))}
        edits = [
            source.replace(part, items[whole] + "[None]" * isinstance(getattr(part, "slice", 0), ast.Slice))
            for part, whole in wholes.items()
        ]
        body = self._lines(steps, [*edits, *reads])
        returned = ", ".join(source.code(value, [*edits, *reads]) for value in values)
        name = source.unused("one_sample")
        lines = [f"def {name}({', '.join(items.values())}):"]
        lines += [source.tab + line for line in (*body, f"return {returned}")]
        return [*lines, ""], f"{source.module('torch')[0]}.vmap({name})({', '.join(items)})"

    def _mapped(self) -> Rewrite:
        lines, call = self._vmapped(self.steps, self.values, self._without_reads())
        results = [self.source.unused(f"each{number}") for number in range(len(self.values))]
        lines.append(f"{', '.join(results)} = {call}")
        title = "map the loop's body over the batch with torch.vmap"
        return self._rewrite(title, lines, results, "{}.sum(0)")

    def mapped_ahead(self, code: Codebase) -> Iterator[Rewrite]:
        """Only the tensor work that opens the body leaves the loop, which keeps its branches and prints."""
        if self.head is not self.node or not self.wholes:
            return
        source, body = self.source, self.node.body
        opening: list[Any] = list(takewhile(_is_tensor_assignment, body))
        needed = read_first(body[len(opening) :])
        kept = {step.targets[0].id: step.targets[0] for step in opening if step.targets[0].id in needed}
        drops = [name for name in assigned(opening) if name not in kept]
        if kept and not any(is_read_later(source, name, [self.node]) for name in drops):
            lines, call = self._vmapped(opening, list(kept.values()), ())
            results = source.unused("ahead")
            lines.append(f"{results} = zip(*{call})" if len(kept) > 1 else f"{results} = iter({call})")
            edits = [
                *source.module("torch")[1],
                source.before(self.node, "\n".join(lines)),
                source.replace_lines(opening, f"{', '.join(kept)} = next({results})"),
            ]
            rest, own = body[len(opening) :], assigned([self.node])
            inputs = [name for name in find(opening, ast.Name) if name.id not in own]
            calm = set(map(last_name, find(rest, ast.Call))) <= _BOOKKEEPING and not find(rest, ast.Break)
            steady = calm and all(code.is_steady(source, name, self.node) for name in inputs)
            assumes = (
                "" if steady else "the rest of the loop never changes what later samples are computed from"
            )
            yield Rewrite(
                "compute all samples before the loop, with torch.vmap", edits, assumes=assumes, drops=drops
            )

    def _collected(self, sink: Sink, result: str, total: str) -> str:
        name, as_numbers = self.source.code(sink.collector), sink.value not in self.values
        if not isinstance(ast.parse(f"({result})", mode="eval").body, ast.Name | ast.Call | ast.Subscript):
            result = f"({result})"
        items = f"{result}.flatten().tolist()" if as_numbers else f"list({result})"
        total = total.format(result)
        return {
            "sum": f"{name} = {name} + " + (f"({total}).item()" if as_numbers else total),
            "count": f"{name} += {result}.sum().item()",
            "rows": f"{name}{self.rows or '[:]'} = {result}",
            "list": f"{name}.extend({items})",
            "value": items,
        }[sink.kind]

    def _rewrite(self, title: str, lines: list[str], results: list[str], total: str) -> Rewrite:
        source, node = self.source, self.node
        collected = [self._collected(sink, x, total) for sink, x in zip(self.sinks, results, strict=True)]
        size = f"len({next(iter(self.wholes.values()))})"
        collected += [f"{source.code(t.collector)} += {source.code(t.value)} * {size}" for t in self.tallies]
        torch, edits = source.module("torch")
        if f"{torch}." not in "".join(lines + results):
            edits = []
        if self.head is node:
            text = "\n".join(lines + collected)
            for block in self.blocks:
                text = (
                    f"with {', '.join(map(ast.unparse, block.items))}:\n{textwrap.indent(text, source.tab)}"
                )
            return Rewrite(title, [*edits, source.replace_lines([node], text)])
        if lines:
            edits.append(source.before(source.enclosing(node, ast.stmt), "\n".join(lines)))
        parent = source.parent(node)
        if last_name(parent) == "stack" and len(parent.args + parent.keywords) == 1:
            return Rewrite(title, [*edits, source.replace(parent, f"({results[0]})")])
        if last_name(parent) == "sum" and isinstance(parent, ast.Call):
            return Rewrite(title, [*edits, source.replace(parent, f"({total.format(f'({results[0]})')})")])
        # A generator that is a call's only argument shares the call's brackets.
        text = f"({collected[0]})" if isinstance(node, ast.GeneratorExp) else collected[0]
        return Rewrite(title, [*edits, source.replace(node, text)])
