"""Lets an import finish before a stopped cell stops.

PyTorch imports its compiler on the first use of an optimizer, and the other frameworks load late too.
A library that is stopped halfway cannot be imported again, so the kernel would have to be restarted.
"""

import signal
import threading
import traceback
from types import FrameType

from speedgap.frameworks import loaded

_RETRY_SECONDS = 0.05


def _interrupt(number: int, frame: FrameType | None) -> None:
    if not any("importlib._bootstrap" in f.f_code.co_filename for f, _ in traceback.walk_stack(frame)):
        raise KeyboardInterrupt
    threading.Timer(_RETRY_SECONDS, signal.raise_signal, [number]).start()


def _install(_cell: object = None) -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)


def let_imports_finish() -> None:
    """In this cell and all later ones: the kernel puts Python's own handler back before each."""
    if loaded("ipykernel") and (shell := loaded("IPython").get_ipython()):
        _install()
        if _install not in shell.events.callbacks["pre_run_cell"]:
            shell.events.register("pre_run_cell", _install)
