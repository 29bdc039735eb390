"""Runs Python functions from their syntax trees, so that every read, write and call can be seen.

It follows one path. Any exception ends the trial, so `except` clauses never run here.
"""

import ast
import builtins
import inspect
import types
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from speedgap.engine.capture.scopes import Closure, Scope, mangled, new_scope, outermost
from speedgap.engine.capture.source import Definition, definition
from speedgap.engine.capture.values import Varying
from speedgap.engine.places import ABSENT
from speedgap.engine.trace import Unsupported

if TYPE_CHECKING:
    from speedgap.engine.capture.objects import Objects

_MOST_STATEMENTS = 200_000


class _Exit:
    def __init__(self, kind: type[ast.stmt], value: Any = None) -> None:
        self.kind, self.value = kind, value


class Interpreter:
    def __init__(self, objects: "Objects") -> None:
        self.objects, self.heap, self.host = objects, objects.heap, objects.host
        self.stack: list[list[Any]] = []  # file and line, left as they are by an exception
        self.statements = 0

    def call_function(self, function: types.FunctionType, args: Any, kwargs: dict[str, Any]) -> Any:
        code, heap = function.__code__, self.heap
        if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            raise Unsupported(f"{code.co_name} is a generator or a coroutine; return a list instead")
        node = definition(function)
        heap.watch_field(function, code)
        defaults = heap.watch_field(function, function.__defaults__) if function.__defaults__ else ()
        keywords = function.__kwdefaults__ and heap.watch_field(function, function.__kwdefaults__)
        keywords = dict(heap.dict_pairs(keywords)) if keywords else {}
        return self.call_closure(Closure(node, outermost(function), defaults, keywords), args, kwargs)

    def call_closure(self, closure: Closure, args: Any, kwargs: dict[str, Any]) -> Any:
        node, scope = closure.node, new_scope(closure, args, kwargs)
        self.stack.append([scope.function.__code__.co_filename, node.lineno])
        if isinstance(node, ast.Lambda):
            result = self.evaluate(node.body, scope)
        else:
            result = getattr(self.run(node.body, scope), "value", None)
        self.stack.pop()
        return result

    def run(self, statements: list[ast.stmt], scope: Scope) -> _Exit | None:
        for statement in statements:
            self.stack[-1][1] = statement.lineno
            self.statements += 1
            if self.statements > _MOST_STATEMENTS:
                raise Unsupported("it runs too much plain Python; move that outside the step")
            if leaving := self.execute(statement, scope):
                return leaving
        return None

    def execute(self, node: ast.stmt, scope: Scope) -> _Exit | None:
        objects, evaluate = self.objects, self.evaluate
        match node:
            case ast.Expr(value):
                evaluate(value, scope)
            case ast.Assign(targets, value):
                result = evaluate(value, scope)
                for target in targets:
                    self.assign(target, result, scope)
            case ast.AnnAssign(target, _, optional):
                if optional:
                    self.assign(target, evaluate(optional, scope), scope)
            case ast.AugAssign(target, op, value):
                get, put = self.accessors(target, scope)
                put(objects.binary(type(op), get(), evaluate(value, scope), in_place=True))
            case ast.Return(optional):
                return _Exit(ast.Return, optional and evaluate(optional, scope))
            case ast.Break() | ast.Continue():
                return _Exit(type(node))
            case ast.If(test, body, otherwise):
                return self.run(body if self.holds(test, scope) else otherwise, scope)
            case ast.For() | ast.While():
                return self.loop(node, scope)
            case ast.With(items, body):
                with ExitStack() as exits:
                    for item in items:
                        entered = objects.enter(evaluate(item.context_expr, scope), exits)
                        if item.optional_vars:
                            self.assign(item.optional_vars, entered, scope)
                    return self.run(body, scope)
            case ast.Try():
                leaving = self.attempt(node, scope) or self.run(node.orelse, scope)
                return self.run(node.finalbody, scope) or leaving
            case ast.Assert(test):
                if __debug__ and not self.holds(test, scope):
                    raise Unsupported("it raises an exception")
            case ast.Raise():
                raise Unsupported("it raises an exception")
            case ast.FunctionDef(name, decorator_list=decorators):
                wrappers, function = [evaluate(d, scope) for d in decorators], self.closure(node, scope)
                for wrapper in reversed(wrappers):
                    function = objects.call(wrapper, [function], {})
                self.store_name(name, function, scope)
            case ast.Delete(targets) if all(getattr(t, "id", "") in scope.variables for t in targets):
                for target in targets:
                    scope.variables[target.id] = ABSENT  # type: ignore[attr-defined]
            case ast.Pass() | ast.Global() | ast.Nonlocal():
                pass
            case _:
                raise Unsupported(
                    f"this {type(node).__name__.lower()} statement cannot be followed; move it out"
                )
        return None

    def attempt(self, node: ast.Try, scope: Scope) -> _Exit | None:
        try:
            return self.run(node.body, scope)
        except (TypeError, AttributeError) as error:
            # These two would be taken to mean that the step cannot use its arguments.
            if node.handlers:
                raise Unsupported(f"it raises {error!r} in a try block") from None
            raise

    def loop(self, node: ast.For | ast.While, scope: Scope) -> _Exit | None:
        if isinstance(node, ast.For):
            items = self.objects.iterate(self.evaluate(node.iter, scope))
            passes: Iterator[object] = (self.assign(node.target, item, scope) for item in items)
        else:
            passes = iter(lambda: self.holds(node.test, scope), False)
        for _ in passes:
            leaving = self.run(node.body, scope)
            if leaving and leaving.kind is not ast.Continue:
                return leaving if leaving.kind is ast.Return else None
        return self.run(node.orelse, scope)

    def holds(self, test: ast.expr, scope: Scope) -> bool:
        return self.objects.truth(self.evaluate(test, scope))

    def closure(self, node: Definition, scope: Scope) -> Any:
        arguments = node.args
        keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        defaults = tuple(self.evaluate(default, scope) for default in arguments.defaults)
        return Closure(node, scope, defaults, {a.arg: self.evaluate(d, scope) for a, d in keywords if d})

    def accessors(self, target: ast.expr, scope: Scope) -> tuple[Any, Any]:
        """Functions that read and write an assignable expression, whose parts are evaluated once."""
        objects = self.objects
        match target:
            case ast.Attribute(value, name):
                holder, name = self.evaluate(value, scope), mangled(name, scope)
                return lambda: objects.attribute(holder, name), lambda v: objects.set_attribute(
                    holder, name, v
                )
            case ast.Subscript(value, index):
                holder, key = self.evaluate(value, scope), self.evaluate(index, scope)
                return lambda: objects.item(holder, key), lambda v: objects.set_item(holder, key, v)
        assert isinstance(target, ast.Name)
        return lambda: self.load_name(target.id, scope), lambda v: self.store_name(target.id, v, scope)

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> Any:
        if not isinstance(target, ast.Tuple | ast.List):
            self.accessors(target.value if isinstance(target, ast.Starred) else target, scope)[1](value)
            return
        items = list(self.objects.iterate(value))
        for index, part in enumerate(target.elts):
            if isinstance(part, ast.Starred) and (end := index + 1 + len(items) - len(target.elts)) >= index:
                items[index:end] = [items[index:end]]
        for part, item in zip(target.elts, items, strict=True):
            self.assign(part, item, scope)

    def _home(self, name: str, scope: Scope | None) -> Any:
        """The dict of variables, or the cell, that holds `name`; None for a global."""
        assert scope
        function = scope.function
        while scope and scope.outer.get(name) is not ast.Global:
            if name in scope.variables:
                return scope.variables
            scope = scope.parent
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        return cells.get(name) if scope is None else None

    def load_name(self, name: str, scope: Scope) -> Any:
        home, function = self._home(name, scope), scope.function
        if isinstance(home, types.CellType):
            return self.heap.cell(home)
        if home is not None:
            value = home[name]
        elif (value := self.heap.read(function.__globals__, mangled(name, scope))) is ABSENT:
            value = self.heap.read(vars(builtins), name)
        if value is ABSENT:
            raise Unsupported(f"{name} is not defined")
        return value

    def store_name(self, name: str, value: Any, scope: Scope) -> None:
        home = self._home(name, scope) if name in scope.outer else scope.variables
        if isinstance(home, types.CellType):
            self.heap.write_cell(home, value)
        elif home is None:
            self.heap.write(scope.function.__globals__, mangled(name, scope), value)
        else:
            home[name] = value

    def spread(self, nodes: list[ast.expr], scope: Scope) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self.objects.iterate(self.evaluate(node.value, scope))
            else:
                items.append(self.evaluate(node, scope))
        return items

    def pairs(self, entries: Any, scope: Scope) -> dict[Any, Any]:
        """Each entry is a key's node, a keyword, or None for `**`; then the value's node."""
        found: dict[Any, Any] = {}
        for key, value in entries:
            if key is None:
                found.update(self.objects.pairs(self.evaluate(value, scope)))
            else:
                key = key if isinstance(key, str) else self.host.key(self.evaluate(key, scope))
                found[key] = self.evaluate(value, scope)
        return found

    def comprehend(self, element: ast.expr, clauses: list[ast.comprehension], scope: Scope) -> Iterator[Any]:
        inner = Scope(scope.function, scope, owner=scope.owner)

        def passes(depth: int, items: Iterator[Any]) -> Iterator[Any]:
            for item in items:
                self.assign(clauses[depth].target, item, inner)
                if not all(self.holds(test, inner) for test in clauses[depth].ifs):
                    continue
                if depth + 1 == len(clauses):
                    yield self.evaluate(element, inner)
                else:
                    yield from passes(
                        depth + 1, self.objects.iterate(self.evaluate(clauses[depth + 1].iter, inner))
                    )

        if any(isinstance(part, ast.NamedExpr) for node in (element, *clauses) for part in ast.walk(node)):
            raise Unsupported("a comprehension assigns with :=; use a loop")
        return passes(0, self.objects.iterate(self.evaluate(clauses[0].iter, scope)))

    def evaluate(self, node: ast.expr, scope: Scope) -> Any:
        objects, evaluate = self.objects, self.evaluate
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name() | ast.Attribute() | ast.Subscript():
                return self.accessors(node, scope)[0]()
            case ast.Call(ast.Name("super"), [], []):
                arguments = scope.function.__code__.co_varnames
                return super(
                    self.load_name("__class__", scope), self.heap.settle(self.load_name(arguments[0], scope))
                )
            case ast.Call(callee, args, keywords):
                function, positional = evaluate(callee, scope), self.spread(args, scope)
                return objects.call(
                    function, positional, self.pairs(((k.arg, k.value) for k in keywords), scope)
                )
            case ast.BinOp(left, op, right):
                return objects.binary(type(op), evaluate(left, scope), evaluate(right, scope))
            case ast.UnaryOp(unary, operand):
                return objects.unary(type(unary), evaluate(operand, scope))
            case ast.BoolOp(joint, values):
                for value in values[:-1]:
                    if objects.truth(result := evaluate(value, scope)) == isinstance(joint, ast.Or):
                        return result
                return evaluate(values[-1], scope)
            case ast.Compare(left, tests, rights):
                previous = evaluate(left, scope)
                for test, right in zip(tests, rights, strict=True):
                    result = objects.binary(type(test), previous, previous := evaluate(right, scope))
                    if right is not rights[-1] and not objects.truth(result):
                        break
                return result
            case ast.IfExp(condition, body, otherwise):
                return evaluate(body if self.holds(condition, scope) else otherwise, scope)
            case ast.NamedExpr(target, value):
                self.assign(target, result := evaluate(value, scope), scope)
                return result
            case ast.Tuple(items) | ast.List(items):
                return (tuple if isinstance(node, ast.Tuple) else list)(self.spread(items, scope))
            case ast.Set(items):
                return set(map(self.host.key, self.spread(items, scope)))
            case ast.Dict(keys, values):
                return self.pairs(zip(keys, values, strict=True), scope)
            case ast.Slice(lower, upper, step):
                return slice(*(part and evaluate(part, scope) for part in (lower, upper, step)))
            case ast.GeneratorExp(element, clauses):
                return self.comprehend(element, clauses, scope)
            case ast.ListComp(element, clauses):
                return list(self.comprehend(element, clauses, scope))
            case ast.DictComp(key, value, clauses):
                return {
                    self.host.key(k): v for k, v in self.comprehend(ast.Tuple([key, value]), clauses, scope)
                }
            case ast.Lambda():
                return self.closure(node, scope)
            case ast.JoinedStr(values):
                parts = [evaluate(value, scope) for value in values]
                varies = any(isinstance(part, Varying) for part in parts)
                return self.host.compute("".join, parts) if varies else "".join(parts)
            case ast.FormattedValue(value, conversion, specification):
                result = evaluate(value, scope)
                if conversion != -1:
                    result = objects.call({"s": str, "r": repr, "a": ascii}[chr(conversion)], [result], {})
                return objects.call(
                    format, [result, evaluate(specification, scope) if specification else ""], {}
                )
        raise Unsupported(f"this {type(node).__name__} expression cannot be followed")
