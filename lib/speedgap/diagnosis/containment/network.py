"""Tells a run's own sockets from everything else, and keeps libraries from looking for the network."""

import errno
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from speedgap.diagnosis.containment import refusals
from speedgap.diagnosis.containment.setup import Setup, is_within
from speedgap.patching import wrap

Address = str | tuple[str, int]
# These only look up users, or belong to a GPU's driver.
SYSTEM_SOCKETS = (
    "/run/nscd",
    "/run/systemd/userdb",
    "/var/lib/sss",
    "/run/nvidia-persistenced",
    "/tmp/nvidia-mps",
)
_NAME_SERVICE = 53


def offline_variables(temporary: str) -> dict[str, str]:
    """With these, libraries load from their caches and keep their logs, instead of waiting for a server."""
    switches = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE", "CLEARML_OFFLINE_MODE")
    variables = dict.fromkeys((*switches, "NO_ALBUMENTATIONS_UPDATE"), "1") | {"COMET_START_ONLINE": "0"}
    trackers = {"WANDB_MODE": "offline", "NEPTUNE_MODE": "offline", "WANDB_DIR": temporary}
    return variables | {name: x for name, x in trackers.items() if os.environ.get(name) != "disabled"}


def own_addresses() -> tuple[str, ...]:
    import psutil

    found = (each for interface in psutil.net_if_addrs().values() for each in interface)
    internet = (x.address.partition("%")[0] for x in found if x.family in (socket.AF_INET, socket.AF_INET6))
    return tuple(address for address in internet if not ipaddress.ip_address(address).is_loopback)


class Network:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.own: set[str | int] = set()  # ports, and the names of Unix sockets

    def is_this_machine(self, host: str) -> bool:
        try:
            address = ipaddress.ip_address(host.partition("%")[0])
        except ValueError:
            return host.lower() in ("", "localhost", socket.gethostname().lower())
        address = getattr(address, "ipv4_mapped", None) or address
        return address.is_loopback or address.is_unspecified or str(address) in self.setup.addresses

    def is_open(self, address: Address) -> bool:
        """Whether it is the run's own, or else harmless."""
        if not isinstance(address, str):
            return self.is_this_machine(address[0]) and self._is_own(address[1])
        if address.startswith("\0"):
            return self._is_own(address.replace("\0", "@"))
        if address in self.own:  # a DataLoader connects once for each tensor
            return True
        path = os.path.realpath(address)
        if is_within(path, self.setup.scratch):
            self.own.add(address)
            return True
        return is_within(path, *SYSTEM_SOCKETS) or not os.path.exists(path) or self._is_own(path)

    def may_have_server(self, address: Address) -> bool:
        """A free port is not worth reporting, since workers try theirs until their server opens it."""
        if isinstance(address, str) or not self.is_this_machine(address[0]):
            return True
        can_tell = os.path.exists("/proc/net/tcp")
        return not can_tell or address[1] == _NAME_SERVICE or address[1] in self._ports_in_use()

    def _is_own(self, name: str | int) -> bool:
        if name not in self.own:
            self.own |= set(self._own_sockets())
        return name in self.own

    def _own_sockets(self) -> Iterator[str | int]:
        import psutil

        for process in psutil.Process(self.setup.keeper).children(recursive=True):
            with suppress(psutil.Error):
                for found in process.net_connections("all"):
                    local: Any = found.laddr
                    if found.family == socket.AF_UNIX and local:
                        abstract = local.startswith("@")
                        yield local if abstract else os.path.realpath(os.path.join(process.cwd(), local))
                    elif local and not found.raddr:
                        yield local.port

    def _ports_in_use(self) -> Iterator[int]:
        """As the launcher sees them, since the run may have a network of its own."""
        for table in ("tcp", "tcp6", "udp", "udp6"):
            with suppress(OSError):
                for line in Path(f"/proc/{self.setup.launcher}/net", table).read_text().splitlines()[1:]:
                    local, remote = line.split()[1:3]
                    if remote.endswith(":0000"):
                        yield int(local.rpartition(":")[2], 16)


def guard_python_sockets(setup: Setup) -> None:
    """For where no supervisor can tell which line wanted the network, or nothing else forbids it."""
    network = Network(setup)

    def check(address: Any) -> None:
        address = os.fsdecode(address) if isinstance(address, bytes) else address
        if not isinstance(address, str) and not isinstance(address[0], str):
            return  # not of the internet
        if network.is_open(address):
            return
        if network.may_have_server(address):
            refuse()
        raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))

    def refuse() -> None:
        refusals.record_here(setup.folder, refusals.NETWORK)
        raise OSError(errno.ENETUNREACH, os.strerror(errno.ENETUNREACH))

    def to_last_argument(send: Any, *args: Any) -> Any:
        if send.__name__ != "sendmsg" or (len(args) == 5 and args[-1]):
            check(args[-1])
        return send(*args)

    def connect_ex(connect: Any, *args: Any) -> Any:
        try:
            return to_last_argument(connect, *args)
        except OSError as error:
            return error.errno

    def look_up(function: Any, host: Any, *args: Any, **options: Any) -> Any:
        if not network.is_this_machine(os.fsdecode(host or "")):
            refuse()
        return function(host, *args, **options)

    for name in ("connect", "sendto", "sendmsg"):
        wrap(socket.socket, name, to_last_argument)
    wrap(socket.socket, "connect_ex", connect_ex)
    for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr"):
        wrap(socket, name, look_up)
