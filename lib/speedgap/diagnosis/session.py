"""Carries a running notebook's variables into another process, for when its cells cannot be run again."""

import ast
import io
import pickle
import sys
from collections.abc import Iterable
from typing import Any

from speedgap.diagnosis.records import CannotDiagnose

_LARGEST_BYTES = 2**31
_NAMESPACE = "namespace"


def _read_by(code: Any) -> set[str]:
    return set(code.co_names).union(
        *(_read_by(inner) for inner in code.co_consts if hasattr(inner, "co_names"))
    )


def capture(namespace: dict[str, Any], cell: str) -> bytes:
    """The variables that the cell names, what their functions need, and PyTorch's global settings."""
    import cloudpickle

    shared: dict[str, Any] = {}

    class Limited(io.BytesIO):
        def write(self, data: Any) -> int:
            if self.tell() + memoryview(data).nbytes > _LARGEST_BYTES:
                raise ValueError(f"they take over {_LARGEST_BYTES >> 30} GiB")
            return super().write(data)

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return _NAMESPACE if value is shared else None

    names: Iterable[str] = _read_by(compile(ast.parse(cell), "cell", "exec")) & namespace.keys()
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


def restore(state: bytes, namespace: dict[str, Any]) -> None:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, _: str) -> dict[str, Any]:
            return namespace

    variables, settings = Unpickler(io.BytesIO(state)).load()
    namespace.update(variables)
    if settings:
        import torch

        torch.set_default_dtype(settings[0])
        torch.set_num_threads(settings[1])
        torch.set_anomaly_enabled(settings[2])
