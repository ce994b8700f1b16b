"""Hosts in network namespaces, on a switch in a namespace of its own. No route leads out of them."""

import contextlib
import ctypes
import os
import secrets
import socket
import struct
import subprocess
import sys
import threading
from dataclasses import dataclass

import pytest

from tests.support.servers import find_program

SUBNET = "10.77.0"
SWITCH = f"{SUBNET}.1"
_CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    link: str  # its port on the switch


class Network:
    """The switch also serves the hosts' names, as a container engine does."""

    def __init__(self):
        self.switch = f"mqrl-test-{secrets.token_hex(4)}"
        self.hosts = []
        self._names = {}
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        if sys.platform != "linux":
            pytest.skip("Network namespaces need Linux.")
        with contextlib.ExitStack() as self._stack:
            try:
                self._namespace(self.switch)
                _ip(
                    self.switch,
                    "link add name lan type bridge",
                    "link add name trial type veth",
                    f"addr add {SWITCH}/24 dev lan",
                    "link set lan up",
                )
            except subprocess.CalledProcessError as error:  # no install step can mend this, even in CI
                pytest.skip(f"Network namespaces need root, and a kernel with veth: {error.stderr.strip()}")
            with self.inside():
                server = self._stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            server.bind((SWITCH, 53))
            server.settimeout(0.2)
            threading.Thread(target=self._serve_names, args=(server,), daemon=True).start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add(self, *names):
        number = len(self.hosts) + 2
        host = Host(f"{self.switch}-{number}", f"{SUBNET}.{number}", f"port{number}")
        self._namespace(host.namespace)
        _ip(
            self.switch,
            f"link add name {host.link} type veth peer name eth0 netns {host.namespace}",
            f"link set {host.link} master lan up",
        )
        _ip(host.namespace, f"addr add {host.address}/24 dev eth0", "link set eth0 up")
        self.hosts.append(host)
        for name in names:
            self._names.setdefault(name, []).append(host.address)
        return host

    def addresses(self, name):
        return self._names.get(name, [])

    @contextlib.contextmanager
    def partition(self):
        """Each host is alone. Its link stays up, so packets vanish without a word."""
        _ip(self.switch, *(f"link set {host.link} nomaster" for host in self.hosts))
        yield
        _ip(self.switch, *(f"link set {host.link} master lan" for host in self.hosts))

    @contextlib.contextmanager
    def inside(self, host=None):
        """The sockets and processes that this thread makes meanwhile are that host's, or the switch's."""
        home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        there = os.open(f"/var/run/netns/{host.namespace if host else self.switch}", os.O_RDONLY)
        try:
            _enter(there)
            yield
        finally:
            _enter(home)
            os.close(home)
            os.close(there)

    def _namespace(self, name):
        _run_ip("netns", "add", name)
        self._stack.callback(_run_ip, "netns", "delete", name)
        _ip(name, "link set lo up")

    def _serve_names(self, server):
        while server.fileno() >= 0:
            with contextlib.suppress(OSError):
                query, asker = server.recvfrom(512)
                server.sendto(self._dns_reply(query), asker)

    def _dns_reply(self, query):
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        known, wants_ipv4 = self.addresses(".".join(labels)), query[at + 1 : at + 3] == b"\0\1"
        records = [
            struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address)
            for address in (known if wants_ipv4 else [])
        ]
        header = struct.pack("!HHHHH", 0x8580 if known else 0x8583, 1, len(records), 0, 0)
        return query[:2] + header + query[12 : at + 5] + b"".join(records)


def _ip(namespace, *commands):
    _run_ip("-n", namespace, "-batch", "-", script="\n".join(commands) + "\n")


def _run_ip(*words, script=""):
    subprocess.run([find_program("ip"), *words], input=script, check=True, capture_output=True, text=True)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")
