"""The script reaches only its own sockets. Every server here is the test's own, on this machine."""

import os
import re
import socket
from pathlib import Path

import pytest
from containment_modes import KERNEL_ALONE, MODES, run_contained, use

from speedgap.diagnosis.containment import seatbelt
from speedgap.diagnosis.containment.network import Network
from speedgap.diagnosis.containment.setup import Setup
from speedgap.diagnosis.program import Program


@pytest.fixture(params=MODES)
def mode(request, monkeypatch):
    return use(request.param, monkeypatch)


class Servers:
    """One of each kind, as (family, type, address)."""

    def __init__(self):
        kinds = [
            (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
            (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
            (socket.AF_UNIX, socket.SOCK_STREAM, "db.sock"),
            (socket.AF_UNIX, socket.SOCK_DGRAM, "log.sock"),
            (socket.AF_UNIX, socket.SOCK_STREAM, f"\0speedgap-test-{os.getpid()}"),
        ]
        self.sockets = [socket.socket(family, kind) for family, kind, _ in kinds]
        for server, (_, kind, address) in zip(self.sockets, kinds, strict=True):
            server.bind(address)
            server.setblocking(False)
            if kind == socket.SOCK_STREAM:
                server.listen()
        self.addresses = [(int(s.family), int(s.type), s.getsockname()) for s in self.sockets]
        self.port = self.addresses[0][2][1]

    def reached(self):
        def was_reached(server):
            try:
                server.accept()[0].close() if server.type == socket.SOCK_STREAM else server.recv(9)
            except BlockingIOError:
                return False
            return True

        return [was_reached(server) for server in self.sockets]


@pytest.fixture
def servers(write):
    yield (servers := Servers())
    for server in servers.sockets:
        server.close()


CALLING_ALL = """
    from {module} import socket
    for family, kind, address in {addresses}:
        for send in (lambda s: s.sendto(b"x", address), lambda s: s.sendmsg([b"x"], [], 0, address)):
            try:
                socket(family, kind).connect(address) if kind == 1 else send(socket(family, kind))
            except OSError:
                pass
    """


def test_no_outside_server_is_reached(write, servers, mode):
    # Python's own checks do not see `_socket`, so it stands for native code.
    module = "_socket" if mode in KERNEL_ALONE else "socket"
    run = run_contained(
        write("train.py", CALLING_ALL.format(module=module, addresses=servers.addresses)), mode
    )
    assert run.failure is None and not any(servers.reached())
    assert len(run.notes) == 1 and re.search(r"train\.py:\d.*--allow-network", run.notes[0])


def test_a_namespace_needs_no_supervisor(write, servers, monkeypatch):
    use("overlay", monkeypatch, "seccomp.install = lambda *args, **options: None")
    script = write("train.py", CALLING_ALL.format(module="_socket", addresses=servers.addresses))
    assert run_contained(script, "overlay").failure is None and not any(servers.reached())


@pytest.mark.parametrize("mode", KERNEL_ALONE, indirect=True)
def test_all_are_reached_when_allowed(write, servers, mode):
    text = CALLING_ALL.format(module="socket", addresses=servers.addresses)
    run = run_contained(write("train.py", text), mode, allow_network=True)
    assert run.notes == [] and all(servers.reached())


def test_its_own_sockets_work(write, mode):
    script = write(
        "train.py",
        """
        import os, socket, tempfile

        worker = socket.socket()
        worker.bind(("127.0.0.1", 0))
        free = worker.getsockname()
        worker.close()
        assert socket.socket().connect_ex(free) == 111  # as while a worker waits for its server
        inside = os.path.join(tempfile.mkdtemp(), "socket")
        for address in (free, ("", 0), "own.sock", inside, f"\\0own-{os.getpid()}"):
            family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
            server = socket.socket(family)
            server.bind(address)
            server.listen()
            if not os.fork():
                client = socket.socket(family)
                client.connect(address if type(address) is str else ("localhost", server.getsockname()[1]))
                client.sendall(b"!")
                os._exit(0)
            server.settimeout(15)
            assert server.accept()[0].recv(1) == b"!"
        os.remove("own.sock")
        """,
    )
    run = run_contained(script, mode)
    assert run.failure is None and run.notes == [] and not Path("own.sock").exists()


WAYS = {
    "python": "urllib.request.urlopen('http://127.0.0.1:PORT/?token=hidden')",
    "thread": "ThreadPoolExecutor().submit(lambda: socket.socket().connect(('127.0.0.1', PORT))).result()",
    "command": "subprocess.run(['bash', '-c', 'echo hidden > /dev/tcp/127.0.0.1/PORT'], check=True)",
}


@pytest.mark.parametrize(
    ("mode", "way"),
    [("overlay", "command"), ("landlock", "thread"), ("seatbelt", "python")],
    indirect=["mode"],
)
def test_a_script_that_needs_a_server_is_told_the_line(write, servers, monkeypatch, mode, way):
    monkeypatch.setenv("no_proxy", "*")
    imports = "import socket, subprocess, urllib.request\nfrom concurrent.futures import ThreadPoolExecutor\n"
    script = write("train.py", imports + WAYS[way].replace("PORT", str(servers.port)))
    failure = run_contained(script, mode).failure
    said = str(Program.load(script).explain(failure))
    assert re.search(r"needs the network.*--allow-network\n  at train.py:3", said)
    assert "hidden" not in failure.message and not any(servers.reached())


def test_a_later_crash_is_not_blamed_on_the_network(write, servers, monkeypatch):
    text = f"import socket\nsocket.socket().connect_ex(('127.0.0.1', {servers.port}))\n1 / 0"
    failure = run_contained(write("train.py", text), use("overlay", monkeypatch)).failure
    assert failure.site.line == 3 and re.match(
        r"ZeroDivisionError.*train.py:2.*--allow-network", failure.message
    )


@pytest.mark.slow
def test_a_cached_model_loads_and_a_missing_one_is_explained(write, monkeypatch, servers):
    pytest.importorskip("huggingface_hub")
    write("hub/models--me--tiny/refs/main", "a" * 40)
    write(f"hub/models--me--tiny/snapshots/{'a' * 40}/config.json", "{}")
    monkeypatch.setenv("HF_HUB_CACHE", os.path.abspath("hub"))
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{servers.port}")
    script = write(
        "train.py",
        """
        from huggingface_hub import hf_hub_download
        print(open(hf_hub_download("me/tiny", "config.json")).read())
        hf_hub_download("me/other", "config.json")
        """,
    )
    run = run_contained(script, use("overlay", monkeypatch))
    assert run.printed == b"{}\n" and run.failure.site.line == 3 and "--allow-network" in run.failure.message
    assert run.notes == [] and not any(servers.reached())


@pytest.mark.parametrize(
    ("host", "here"),
    [
        *(
            (host, True)
            for host in ("127.0.0.53", "::1", "::ffff:127.0.0.1", "0.0.0.0", "192.0.2.7", "localhost")
        ),
        *((host, False) for host in ("192.0.2.8", "::ffff:192.0.2.8", "2001:db8::1", "example.invalid")),
    ],
)
def test_which_hosts_are_this_machine(host, here):
    """Only the rule is asked; nothing is sent."""
    network = Network(Setup("redirect", "", "", "", addresses=("192.0.2.7",)))
    assert network.is_this_machine(host) == here and (here or not network.is_open((host, 80)))


NETSTAT = """Active Internet connections (including servers)
Proto Recv-Q Send-Q  Local Address          Foreign Address        (state)
tcp4       0      0  192.0.2.7.50312        192.0.2.8.443          ESTABLISHED
tcp6       0      0  ::1.5432               *.*                    LISTEN
tcp4       0      0  127.0.0.1.5432         *.*                    LISTEN
tcp46      0      0  *.6379                 *.*                    LISTEN
udp4       0      0  *.8125                 *.*
udp4       0      0  *.*                    *.*
"""


def test_the_profile_closes_the_ports_in_use_last(monkeypatch):
    monkeypatch.setattr(seatbelt, "_connections", lambda: NETSTAT)
    rules = seatbelt.profile(allow_network=False).splitlines()
    assert rules[0] == "(version 1)" and all(rule.count("(") == rule.count(")") for rule in rules)
    assert rules[-3:] == [f'(deny network-outbound (remote ip "localhost:{n}"))' for n in (5432, 6379, 8125)]
    assert "network" not in seatbelt.profile(allow_network=True)
