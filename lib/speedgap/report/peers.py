"""Loads the other frameworks quietly, onto a study's device and at its precision."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from speedgap.frameworks import loaded
from speedgap.optional import install_command
from speedgap.timing.machine import Machine

_MODULES = {
    "TensorFlow": ("tensorflow",),
    "TensorFlow Probability": ("tensorflow", "tensorflow_probability"),
    "JAX": ("jax", "optax"),
    "ONNX Runtime": ("onnx", "onnxruntime"),
}
_SEES_GPU = {
    "tensorflow": lambda: bool(loaded("tensorflow").config.get_visible_devices("GPU")),
    "jax": lambda: loaded("jax").default_backend() == "gpu",
}


@contextmanager
def _native_banners_hidden() -> Iterator[None]:
    """TensorFlow greets on the process's standard error before it reads any logging setting."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


def _find_lua_torch(device: str, machine: Machine) -> str | None:
    from speedgap.questions.lstm import lua_twin

    if device != "cpu":
        return "is measured on the CPU only"
    try:
        machine.versions["Lua Torch"], machine.blas["Lua Torch"] = lua_twin.installation()
    except lua_twin.LuaTorchError as error:
        return str(error)
    return None


def load_peer(peer: str, device: str, machine: Machine) -> str | None:
    """Returns why it cannot take part, if so. Lua Torch adds its version to `machine`."""
    if peer == "Lua Torch":
        return _find_lua_torch(device, machine)
    modules = _MODULES[peer]
    try:
        with _native_banners_hidden():
            for module in modules:
                importlib.import_module(module)
            if tf := loaded("tensorflow"):
                # Building each variant anew looks like accidental retracing to TensorFlow.
                tf.get_logger().addFilter(lambda record: "retracing" not in record.getMessage())
                if device == "cpu":
                    tf.config.set_visible_devices([], "GPU")
                tf.config.experimental.enable_tensor_float_32_execution(False)
            if device == "cpu" and (jax := loaded("jax")):
                jax.config.update("jax_platforms", "cpu")
    except ImportError:
        return f"is not installed ({install_command(modules[0])})"
    if device == "cuda" and not _SEES_GPU.get(modules[0], lambda: True)():
        return "is installed without its GPU support"
    return None
