"""Carries a running notebook's variables into another process, where no earlier cell runs again."""

import ast
import io
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import CodeType, ModuleType
from typing import Any

from speedgap.code_objects import essence, nested
from speedgap.diagnosis import notebook
from speedgap.diagnosis.child.imports import is_user_file, when_imported
from speedgap.diagnosis.history import History
from speedgap.diagnosis.program import Program
from speedgap.diagnosis.records import CannotDiagnose, Plan

_LARGEST_BYTES = 2**31
_NAMESPACE = "namespace"
_PROVIDED = {"display", "get_ipython"}
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
# A function's cell, its name, and how often that cell has defined the name so far.
Key = tuple[int, str, int]


@dataclass(frozen=True)
class _State:
    variables: bytes
    path: list[str]
    submodules: list[str]
    module_settings: dict[str, dict[str, Any]]
    torch_settings: tuple[Any, ...]
    script: str  # before any patch


def capture(namespace: dict[str, Any], history: History) -> Program:
    """The cell as a program, with a copy of the variables that it names and of what their functions need.

    A function of an earlier cell travels without its code, and gets the watched or patched code on arrival.
    """
    cell = ast.parse(notebook.cell_as_python(history.cells[history.number]))
    names = (_names([cell]) & namespace.keys()) - _PROVIDED
    try:
        variables, cells = _pickled(names, namespace, history)
    except Exception:
        variables, cells = _without_leftovers(names, _names([cell], ast.Store), namespace, history)
    program = history.program(cells)
    text = program.source(program.script).text
    # After `import urllib.request`, a copy of the variable `urllib` alone would lack that part.
    dotted = {ast.unparse(node) for node in ast.walk(cell) if isinstance(node, ast.Attribute)}
    submodules = [
        x for x in sorted(dotted & sys.modules.keys()) if type(namespace.get(x.split(".")[0])) is ModuleType
    ]
    state = _State(variables, sys.path, submodules, _module_settings(), _torch_settings(), text)
    program.state = pickle.dumps(state)
    return program


def restore(
    plan: Plan, namespace: dict[str, Any], tree: ast.Module, compile_tree: Callable[..., CodeType]
) -> None:
    """Put the variables into `namespace`. `tree` is the earlier cells, with counters in their loops."""
    state, text = pickle.loads(plan.state), plan.sources[plan.script]
    sys.path[:] = state.path
    for module, settings in state.module_settings.items():
        when_imported(module, partial(_update, settings))
    if state.torch_settings:
        when_imported("torch", partial(_set_torch, *state.torch_settings))
    for module in state.submodules:
        import_module(module)
    cell_at = partial(notebook.cell_at, text)
    absent: dict[Any, Any] = {_NAMESPACE: namespace} | _functions(compile_tree(tree), cell_at)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            return absent[key]

    namespace.update(Unpickler(io.BytesIO(state.variables)).load())
    additions = _additions(state.script, text, namespace)
    exec(compile_tree(ast.fix_missing_locations(ast.Module(additions, []))), namespace)


def _names(nodes: Iterable[ast.AST], use: Any = ast.expr_context) -> set[str]:
    parts = (part for node in nodes for part in ast.walk(node))
    return {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, use)}


def _functions(cells: CodeType, cell_at: Callable[[int], int]) -> dict[Key, CodeType]:
    found, counts = {}, Counter[tuple[int, str]]()
    for code in nested(cells):
        if not code.co_name.startswith("<"):
            name = cell_at(code.co_firstlineno), code.co_qualname
            counts[name] += 1
            found[*name, counts[name]] = code
    return found


def _key_of(code: CodeType, history: History) -> Key | None:
    """None unless the function stands in an earlier cell, in plain Python."""
    if (number := history.cell_of(code.co_filename)) is None:
        return None
    python = notebook.cell_as_python(history.cells[number])
    cell = compile(python, "cell", "exec", notebook.COMPILER_FLAGS, dont_inherit=True)
    wanted = history.line_in_cell(number, code.co_firstlineno), essence(code, instructions=False)
    for key, ours in _functions(cell, lambda _: number).items():
        if (ours.co_firstlineno, essence(ours, instructions=False)) == wanted:
            return key
    return None


class _Limited(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST_BYTES:
            raise ValueError(f"the variables take over {_LARGEST_BYTES >> 30} GiB")
        return super().write(data)


def _pickled(names: set[str], namespace: dict[str, Any], history: History) -> tuple[bytes, set[int]]:
    """The variables, and the cells that define their functions."""
    import cloudpickle

    shared: dict[str, Any] = {}
    cells: set[int] = set()

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if type(value) is CodeType and (key := _key_of(value, history)):
                cells.add(key[0])
                return key
            return _NAMESPACE if value is shared else None

    pickler = Pickler(file := _Limited())
    # The notebook's functions must share their globals with the cell, as they do here.
    pickler.globals_ref[id(namespace)] = shared
    pickler.dump({name: namespace[name] for name in names})
    return file.getvalue(), cells


def _without_leftovers(
    names: set[str], assigned: set[str], namespace: dict[str, Any], history: History
) -> tuple[bytes, set[int]]:
    """What the cell assigns, such as an open file, may only be left over from its last run."""
    copyable = set()
    for name in sorted(names):
        try:
            _pickled({name}, namespace, history)
            copyable.add(name)
        except Exception as error:
            if name not in assigned:
                raise CannotDiagnose(f"`{name}` cannot be copied ({error})") from None
    return _pickled(copyable, namespace, history)


def _module_settings() -> dict[str, dict[str, Any]]:
    """The user's own modules are imported afresh, which would undo `config.SIZE = 8`."""
    settings = {}
    for name, module in list(sys.modules.items()):
        names = vars(module) if type(module) is ModuleType else {}
        if name != "__main__" and is_user_file(names.get("__file__") or ""):
            settings[name] = {key: x for key, x in names.items() if not key.startswith("__") and _is_plain(x)}
    return settings


def _is_plain(value: Any, depth: int = 3) -> bool:
    if type(value) in (list, tuple, set, dict):
        items = value.items() if type(value) is dict else value
        return depth > 0 and all(_is_plain(item, depth - 1) for item in items)
    return type(value) in (bool, int, float, str, type(None))


def _update(settings: dict[str, Any], module: Any) -> None:
    vars(module).update(settings)


def _torch_settings() -> tuple[Any, ...]:
    if not (torch := sys.modules.get("torch")):
        return ()
    dtype = str(torch.get_default_dtype()).removeprefix("torch.")
    return dtype, torch.get_num_threads(), torch.is_anomaly_enabled(), torch.is_grad_enabled()


def _set_torch(dtype: str, threads: int, anomalies: bool, gradients: bool, torch: Any) -> None:
    torch.set_default_dtype(getattr(torch, dtype))
    torch.set_num_threads(threads)
    torch.set_anomaly_enabled(anomalies)
    torch.set_grad_enabled(gradients)


def _additions(original: str, patched: str, namespace: dict[str, Any]) -> list[ast.stmt]:
    """What a patch adds to the earlier cells, and those of their imports that it relies on."""
    (done, _), (earlier, cell) = _split(original), _split(patched)
    before, after = ({ast.dump(node): node for node in nodes} for nodes in (done, earlier))
    new = [node for dump, node in after.items() if dump not in before]
    replaced = [node for dump, node in before.items() if dump not in after]
    if not all(isinstance(node, _DEFINITIONS) for node in replaced):
        raise RuntimeError("it changes what an earlier cell did, and those are never run again")
    defined = {node.name: node for node in replaced if isinstance(node, _DEFINITIONS)}
    missing = _names([*new, *cell]) - namespace.keys()
    additions: list[ast.stmt] = []
    for node in earlier:
        if node in new and isinstance(node, _DEFINITIONS) and node.name in defined:
            additions += _new_decorators(defined[node.name], node) * (node.name in namespace)
        elif node in new:
            additions.append(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            node.names = [x for x in node.names if (x.asname or x.name.partition(".")[0]) in missing]
            additions += [node] * bool(node.names)
    return additions


def _split(text: str) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """The statements of the earlier cells, and those of the last."""
    statements, start = ast.parse(text).body, notebook.cell_starts(text)[-1]
    return [x for x in statements if x.lineno < start], [x for x in statements if x.lineno > start]


def _new_decorators(old: Any, new: Any) -> list[ast.stmt]:
    """A patched function already has its new code, and lacks only these."""
    added = new.decorator_list[: len(new.decorator_list) - len(old.decorator_list)]
    return [ast.parse(f"{new.name} = ({ast.unparse(x)})({new.name})").body[0] for x in reversed(added)]
