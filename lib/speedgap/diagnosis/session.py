"""Carries a running notebook's variables into another process, for when its cells cannot be run again."""

import io
import pickle
import sys
from collections import Counter
from types import CodeType
from typing import Any

from speedgap.code_objects import essence, nested
from speedgap.diagnosis.records import CannotDiagnose

_LARGEST_BYTES = 2**31
_NAMESPACE = "namespace"


def _functions(cells: CodeType) -> dict[tuple[str, int], CodeType]:
    """By name, and by how often that name was defined before."""
    found, counts = {}, Counter[str]()
    for code in nested(cells):
        counts[code.co_qualname] += 1
        if not code.co_name.startswith("<"):
            found[code.co_qualname, counts[code.co_qualname]] = code
    return found


def _identity(code: CodeType) -> object:
    return code.co_qualname, essence(code, instructions=False)


def capture(namespace: dict[str, Any], cell: str, cells: str) -> bytes:
    """The variables that the cell names, what their functions need, and PyTorch's global settings.

    A function of `cells` travels without its code, and gets the watched or patched code on arrival.
    """
    import cloudpickle

    shared: dict[str, Any] = {}
    keys = {_identity(code): key for key, code in _functions(compile(cells, "cells", "exec")).items()}

    class Limited(io.BytesIO):
        def write(self, data: Any) -> int:
            if self.tell() + memoryview(data).nbytes > _LARGEST_BYTES:
                raise ValueError(f"they take over {_LARGEST_BYTES >> 30} GiB")
            return super().write(data)

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, CodeType):
                return keys.get(_identity(value))
            return _NAMESPACE if value is shared else None

    names = {
        name for code in nested(compile(cell, "cell", "exec")) for name in code.co_names
    } & namespace.keys()
    settings = None
    if torch := sys.modules.get("torch"):
        settings = torch.get_default_dtype(), torch.get_num_threads(), torch.is_anomaly_enabled()
    pickler = Pickler(file := Limited())
    # The notebook's functions must share their globals with the cell, as they do here.
    pickler.globals_ref[id(namespace)] = shared
    try:
        pickler.dump(
            ({name: namespace[name] for name in names if name not in ("display", "get_ipython")}, settings)
        )
    except Exception as error:
        raise CannotDiagnose(
            f"the earlier cells cannot be run again, nor their variables copied ({error}). "
            "Save the notebook and use `speedgap diagnose` on it"
        ) from None
    return file.getvalue()


def restore(state: bytes, namespace: dict[str, Any], cells: CodeType) -> None:
    absent: dict[Any, Any] = {_NAMESPACE: namespace} | _functions(cells)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            return absent[key]

    variables, settings = Unpickler(io.BytesIO(state)).load()
    namespace.update(variables)
    if settings:
        import torch

        torch.set_default_dtype(settings[0])
        torch.set_num_threads(settings[1])
        torch.set_anomaly_enabled(settings[2])
