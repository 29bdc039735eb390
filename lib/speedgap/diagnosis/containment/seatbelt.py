"""The guard of macOS. In a profile, the last rule that matches decides."""

import ctypes
import re
import subprocess
import sys

from speedgap.diagnosis.containment.setup import Setup

_FILES = """(version 1)
(allow default)
(deny file-write*)
(allow file-write* (subpath (param "SCRATCH")) (subpath "/dev"))
(deny signal)
(allow signal (target self) (target same-sandbox))
"""
_NETWORK = """(deny network-outbound)
(allow network-outbound (remote unix-socket (subpath (param "SCRATCH"))))
(allow network-outbound (remote ip "localhost:*"))
"""
# As in "tcp4  0  0  127.0.0.1.5432  *.*  LISTEN".
_SERVER = re.compile(r"^(?:tcp|udp)\d*\s+\d+\s+\d+\s+\S+\.(\d+)\s+\*\.\*", re.MULTILINE)


def is_here() -> bool:
    return sys.platform == "darwin"


def profile(allow_network: bool) -> str:
    """Seatbelt cannot tell whose a port is, so those that are in use before the script starts are closed."""
    if allow_network:
        return _FILES
    ports = sorted(set(_SERVER.findall(_connections())))
    return (
        _FILES + _NETWORK + "".join(f'(deny network-outbound (remote ip "localhost:{n}"))\n' for n in ports)
    )


def enter(setup: Setup) -> None:
    _apply(profile(setup.allow_network), {"SCRATCH": setup.scratch})


def _connections() -> str:
    """Unlike psutil, netstat needs no root to see other users' servers."""
    done = subprocess.run(["/usr/sbin/netstat", "-an"], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OSError("netstat cannot list this machine's servers")
    return done.stdout


def _apply(text: str, parameters: dict[str, str]) -> None:
    """Through the call that `sandbox-exec` and the browsers use."""
    words = [word.encode() for pair in parameters.items() for word in pair]
    array, error = (ctypes.c_char_p * (len(words) + 1))(*words), ctypes.c_char_p()
    start = ctypes.CDLL(None).sandbox_init_with_parameters
    if start(text.encode(), ctypes.c_uint64(0), array, ctypes.byref(error)):
        raise OSError(f"Seatbelt refused the profile: {(error.value or b'').decode(errors='replace')}")
