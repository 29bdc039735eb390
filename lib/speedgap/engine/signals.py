"""Tells the exception of a signal's handler, which must reach the user, from those of a replay itself."""

import sys
import traceback

# What the host program's own arithmetic, look-ups and PyTorch kernels raise, and all the code that they run.
_HOST_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    NameError,
    RuntimeError,
    TypeError,
    ValueError,
    Warning,
)
_HOST_PACKAGES = {"speedgap", "numpy", "torch", *sys.stdlib_module_names}
# Its handler reports a worker that has died.
_DATA_LOADING = "torch.utils.data"


def came_from_outside(error: BaseException) -> bool:
    """Whether a signal or another thread raised `error` into a replay, which itself runs no user code."""
    homes = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return not isinstance(error, _HOST_ERRORS) or any(
        home.partition(".")[0] not in _HOST_PACKAGES or home.startswith(_DATA_LOADING) for home in homes
    )
