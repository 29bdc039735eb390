"""What speedgap can do without, and the line that says how to install each."""

import re
from importlib.util import find_spec

_EXTRAS = {
    **dict.fromkeys(("IPython", "ipykernel", "nbconvert", "papermill", "snakeviz"), "notebooks"),
    **dict.fromkeys(("keras", "tensorflow", "tensorflow_probability", "tf_keras"), "tensorflow"),
    **dict.fromkeys(("jax", "onnx", "onnxruntime", "optax"), "peers"),
}


def install_command(module: str) -> str:
    return f"pip install 'speedgap[{_EXTRAS[module]}]'"


def _needs(module: str) -> str:
    command = f": {install_command(module)}" if module in _EXTRAS else ""
    return f"needs {module}, which is not installed{command}"


def require(feature: str, *modules: str) -> None:
    for module in modules:
        if not find_spec(module):
            raise ModuleNotFoundError(f"{feature} {_needs(module)}", name=module)


def what_is_missing(error: str) -> str | None:
    """A phrase that starts with "needs", if the text of an error shows that something is not installed."""
    if "InvalidCxxCompiler" in error:
        return "needs a C++ compiler for torch.compile: `apt install g++`, or `xcode-select --install`"
    missing = re.match(r"ModuleNotFoundError: No module named '(\w+)'", error)
    return _needs(missing[1]) if missing else None
