"""Which of the user's names may stand for the same memory, and which lines write to it in place."""

import ast
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from speedgap.diagnosis.flow import unpacked, variable
from speedgap.diagnosis.source import Source, find, keyword, last_name

# Functions and methods whose result may share memory with an argument, or hold it.
_SHARING = re.compile(
    r"(\w+_)|view\w*|reshape\w*|(un)?squeeze|(un)?flatten|ravel|permute|transpose|t|swap\w+|move\w+|expand\w*"
    r"|narrow|select|unbind|\w*split\w*|chunk|unfold|diagonal|broadcast_to|atleast_\w+|\w*strided|flip\w*|detach"
    r"|to|type\w*|cpu|cuda|float|double|half|long|int|contiguous|numpy|from_numpy|as\w*array|as_tensor|Tensor"
    r"|\w+Tensor|Parameter|Variable|\w*Dataset|list|tuple|dict|zip|enumerate|reversed|iter|next|get|pop|values"
    r"|items|parameters|state_dict|getattr"
)
_VIEW_ATTRIBUTES = ("T", "mT", "data", "real", "imag", "flat", "values")
_KEEPING = ("append", "appendleft", "extend", "insert", "add", "put", "setdefault", "register_buffer")
# Methods that change their object, and functions that change their first argument.
_CHANGING_METHODS = re.compile(
    r"[a-z]\w*_|fill|sort|partition|resize|put|setfield|itemset|clear|reverse|update|set_weights|load_\w+"
)
_CHANGING_FUNCTIONS = re.compile(
    r"[a-z]\w*_|fill_diagonal|put\w*|place|copyto|shuffle|at|setattr|read\w*into|recv_into|read_direct"
)
_WITH_A_THIRD_FOR_THE_RESULT = (
    "add",
    "subtract",
    "multiply",
    "divide",
    "maximum",
    "minimum",
    "matmul",
    "dot",
)
MODEL_METHODS = ("forward", "call", "__call__")

Use = tuple[Source, Any]


class Aliases:
    """It takes no notice of the order of lines, and tells attributes and functions apart only by name."""

    def __init__(self, nodes: Sequence[Use], functions: Mapping[str, list[Use]]) -> None:
        self.functions = functions
        # What a call through a variable may reach: a model, or a function that is passed around.
        passed = (
            last_name(x)
            for source, x in nodes
            if isinstance(x, ast.Name | ast.Attribute) and not _is_called(source, x)
        )
        self._indirect = [use for name in {*MODEL_METHODS, *passed} for use in functions.get(name, ())]
        self._indirect += [(source, node) for source, node in nodes if isinstance(node, ast.Lambda)]
        self._groups: dict[Hashable, Hashable] = {}
        self.writes = [(source, target) for source, node in nodes for target in self._written(source, node)]
        for source, node in nodes:
            for first, second in self._bindings(source, node):
                self._join({*first, *second} if first and second else ())

    def share(self, first: Use, second: Use) -> bool:
        ours, theirs = (set(map(self._group, self._holders(*use))) for use in (first, second))
        return not ours.isdisjoint(theirs)

    def _group(self, holder: Hashable) -> Hashable:
        while holder in self._groups:
            holder = self._groups[holder]
        return holder

    def _join(self, holders: Iterable[Hashable]) -> None:
        groups = list(set(map(self._group, holders)))
        self._groups.update(dict.fromkeys(groups[1:], groups[0]) if groups else {})

    def _holders(self, source: Source, node: Any) -> set[Hashable]:
        """The variables, attributes and calls with whose memory the expression's value may be shared."""
        own: set[Hashable] = set()
        match node:
            case ast.Name():
                return {variable(source, node)}
            case ast.Attribute(value, name):
                own = {(None, name) if is_in_module(source, node) else (".", name)}
                parts = [value] * (name in _VIEW_ATTRIBUTES and last_name(value) != "self")
            case ast.Call(function, arguments):
                own = {node, *(("result", f) for _, f in self.functions.get(last_name(node), ()))}
                method = isinstance(function, ast.Attribute) and not is_in_module(source, function)
                parts = [function.value] if method else arguments  # type: ignore[attr-defined]
                parts = parts if _SHARING.fullmatch(last_name(node)) else []
            case ast.Subscript(value) | ast.Starred(value) | ast.NamedExpr(_, value):
                parts = [value]
            case ast.Tuple(parts) | ast.List(parts) | ast.Dict(_, parts) | ast.BoolOp(_, parts):
                pass
            case ast.IfExp(_, first, second):
                parts = [first, second]
            case ast.ListComp(item) | ast.GeneratorExp(item) | ast.DictComp(_, item):
                parts = [item]
            case _:
                parts = []
        return own.union(*(self._holders(source, part) for part in parts))

    def _bindings(self, source: Source, node: Any) -> Iterator[tuple[set[Hashable], set[Hashable]]]:
        """Pairs that the node may make into one object."""
        pairs: list[tuple[Any, Any]] = []
        match node:
            case ast.Assign(targets, value):
                pairs = [pair for target in targets for pair in unpacked(target, value)]
            case ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value) | ast.For(target, value):
                pairs = unpacked(target, value)
            case ast.ListComp() | ast.GeneratorExp() | ast.DictComp() | ast.SetComp():
                pairs = [pair for part in node.generators for pair in unpacked(part.target, part.iter)]
            case ast.Return(value) | ast.Yield(value):
                yield {("result", source.scope(node))}, self._holders(source, value)
            case ast.Call(function, arguments):
                if isinstance(function, ast.Attribute) and self._keeps(source, node):
                    pairs = [(function.value, argument) for argument in arguments]
                yield from self._passed(source, node)
        for target, value in pairs:
            yield self._holders(source, target), self._holders(source, value)

    def _passed(self, source: Source, call: ast.Call) -> Iterator[tuple[set[Hashable], set[Hashable]]]:
        callees = self.functions.get(last_name(call), [])
        is_object = (
            not callees and not is_in_module(source, call.func) and self._is_assigned(source, call.func)
        )
        if is_object:
            callees = self._indirect
        for _, function in callees:
            parameters = [x.arg for x in find(function.args, ast.arg) if x.arg not in ("self", "cls")]
            for position, name in enumerate(parameters):
                spread = [x for x in call.args if isinstance(x, ast.Starred)]
                given = ast.Tuple([*filter(None, [keyword(call, name, position)]), *spread])
                yield {(function, name)}, self._holders(source, given)
        # A function that is handed on with its arguments, as to a thread, may be called with any of them.
        values = [*call.args, *(pair.value for pair in call.keywords)]
        for value in (value for value in values if not isinstance(value, ast.Call)):
            for _, function in self.functions.get(last_name(value), ()):
                held = self._holders(source, ast.Tuple(values))
                yield {(function, x.arg) for x in find(function.args, ast.arg)}, held

    def _keeps(self, source: Source, call: ast.Call) -> bool:
        """Whether it puts its arguments into a container."""
        name = last_name(call)
        users = name in self.functions and name not in ("append", "extend")
        return name in _KEEPING and not users and not is_in_module(source, call.func)

    def _written(self, source: Source, node: Any) -> list[ast.expr]:
        """What the node changes in place."""
        match node:
            case ast.AugAssign(target):
                return [target]
            case ast.Subscript(value, _, ast.Store() | ast.Del()):
                return [value]
            case ast.Attribute(value, "data" | "shape" | "requires_grad" | "flat" | "real", ast.Store()):
                return [value] * (last_name(value) != "self")
            case ast.Call(function, arguments, keywords):
                options, name = {pair.arg: pair.value for pair in keywords}, last_name(node)
                written = [options[option] for option in ("out", "dst") if option in options]
                is_method = isinstance(function, ast.Attribute) and not is_in_module(source, function)
                in_place = bool({"inplace", "copy"} & options.keys())
                if _CHANGING_FUNCTIONS.fullmatch(name) or in_place:
                    own = is_method and name.endswith("_") and last_name(function.value) != "init"  # type: ignore[attr-defined]
                    written += arguments[: not own]
                if is_method and (_CHANGING_METHODS.fullmatch(name) or in_place or self._keeps(source, node)):
                    written.append(function.value)  # type: ignore[attr-defined]
                return written + arguments[2:3] * (name in _WITH_A_THIRD_FOR_THE_RESULT)
        return []

    @staticmethod
    def _is_assigned(source: Source, function: ast.expr) -> bool:
        if isinstance(function, ast.Attribute):
            return last_name(function.value) == "self"
        return not isinstance(function, ast.Name) or function.id in source.stored


def is_in_module(source: Source, node: ast.AST) -> bool:
    """Whether a dotted name starts with something imported."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and node.id in source.modules


def _is_called(source: Source, node: ast.AST) -> bool:
    return getattr(source.parent(node), "func", None) is node
