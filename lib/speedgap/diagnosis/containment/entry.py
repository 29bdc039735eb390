"""Puts the script's process under the kernel's guard, and proves that it holds."""

import os
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from speedgap.diagnosis.containment import kernel, seatbelt
from speedgap.diagnosis.containment.adapters import adapt, adapt_python_children
from speedgap.diagnosis.containment.keeper import fork_keeper
from speedgap.diagnosis.containment.setup import OVERLAY, READY, REDIRECT, Setup

_CHANNEL = "SPEEDGAP_CHANNEL"


def contain(setup: Setup, lifeline: socket.socket) -> socket.socket:
    """Returns the channel to the keeper. Without a guard, tells the launcher why and ends the process."""
    try:
        if inherited := os.environ.pop(_CHANNEL, None):
            setup, channel = setup._replace(keeper=os.getppid()), socket.socket(fileno=int(inherited))
        else:
            setup, channel = fork_keeper(_guard(setup), lifeline)
            if seatbelt.is_here():
                _start_afresh(channel)
        if setup.mode == REDIRECT:
            if not (setup.supervised or seatbelt.is_here()):
                raise OSError(
                    "Landlock alone leaves permissions and the network open, and seccomp cannot be used"
                )
            _prove(partial(os.truncate, setup.canary, 0), partial(os.chmod, setup.canary, 0o400))
    except (OSError, AttributeError) as error:  # the second is for a function that the system lacks
        lifeline.sendall(str(error).encode(errors="replace"))
        os._exit(0)
    lifeline.sendall(READY)
    lifeline.close()
    adapt_python_children(setup)
    adapt(setup)
    return channel


def _start_afresh(channel: socket.socket) -> NoReturn:
    """The system libraries of macOS, Metal among them, do not work in a process that was only forked."""
    channel.set_inheritable(True)
    os.environ[_CHANNEL] = str(channel.fileno())
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _guard(setup: Setup) -> Setup:
    prove = partial(
        _prove,
        partial(os.open, setup.canary, os.O_WRONLY),
        partial(os.mkdir, f"{setup.canary}.folder"),
        partial(os.unlink, setup.canary),
    )
    if setup.mode == OVERLAY:
        from speedgap.diagnosis.containment.overlay import mount_overlays

        if not mount_overlays(setup, prove):
            setup = setup._replace(redirects=True)
        kernel.forbid_new_privileges()
        kernel.forbid_signals()
    elif setup.mode == REDIRECT:
        if seatbelt.is_here():
            seatbelt.enter(setup)
        else:
            kernel.forbid_writes([setup.scratch, "/dev", "/proc"])
        prove()
    return setup


def _prove(*writes: Callable[[], object]) -> None:
    for write in writes:
        try:
            write()
        except FileNotFoundError:
            raise
        except OSError:
            continue
        raise OSError("a trial write that should have been refused went through")
