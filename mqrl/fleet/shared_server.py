"""The Redis of `--redis shared`: a learner starts it for the hosts that share the run's folder.

It listens on TCP behind a random password, which is in one file that only this user can read. The server
gets it on standard input. It keeps nothing on disk, and lives no longer than the process that started it.
"""

import contextlib
import json
import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

from mqrl.broker.shared import FORMAT, read_shared_address
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet.embedded import START_S, installed_servers
from mqrl.fleet.location import SHARED_ADDRESS, running_shared_url, shared_url
from mqrl.store.backend import PARTIAL_PREFIX

log = logging.getLogger(__name__)

ATTEMPTS = 3  # for each program, since another may take the free port first

# Runs the server with PR_SET_PDEATHSIG, and deaf to the signals that stop a run: Slurm sends those to every
# process of a job at once, and the learner needs Redis to save the queue.
_LAUNCHER = """
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, signal.SIGKILL)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


class SharedServer:
    """The server of the run in `folder`. `listen` is `[HOST][:PORT]`; by default all addresses, any port."""

    def __init__(self, folder: Path, listen: str) -> None:
        self._folder, self._file = folder, folder / SHARED_ADDRESS
        self._host, self._bind, self._port = _addresses(listen)
        self._process: subprocess.Popen[bytes] | None = None
        self._password, self._serving_port = "", 0
        if running_shared_url(folder) and (address := read_shared_address(self._file)):
            raise BadInput(
                f"The run's shared Redis is served by a learner on {address['host']}. Stop that one first, "
                f"or stand by for it with --redis {shared_url(folder)}"
            )

    def ensure(self) -> str:
        """Returns the URL by which the server is found, after starting it if it is not running."""
        address = read_shared_address(self._file)
        if self._process and address and address["password"] != self._password:
            raise MqrlError(f"A learner on {address['host']} has taken over the run's shared Redis.")
        if self._process and self._process.poll() is not None:
            log.warning("The shared Redis has died. It starts again, and the run goes on from the store.")
            self._process = None
        if not self._process:
            self._start()
        elif not address and not os.path.lexists(self._file):
            self._publish()
        return shared_url(self._folder)

    def release(self) -> None:
        """Withdraws the address, so that nobody connects to whatever takes the port next, and then stops."""
        if (address := read_shared_address(self._file)) and address["password"] == self._password:
            self._file.unlink(missing_ok=True)
        if self._process:
            self._process.kill()
            self._process.wait()

    def _start(self) -> None:
        if not (programs := installed_servers()):
            raise MqrlError(
                "--redis shared needs valkey-server or redis-server 7 on the learner's host, beside its "
                "Python or on PATH. conda-forge has both, and needs no root."
            )
        for program in programs * ATTEMPTS:
            with tempfile.TemporaryFile() as output:
                if self._launch(program, output.fileno()):
                    return
                output.seek(0)
                said = output.read().decode(errors="replace").replace(self._password, "...")
        raise MqrlError(f"The shared Redis did not start, or does not answer at {self._host}: {said[-500:]}")

    def _launch(self, program: str, output: int) -> bool:
        """Starts one server with a new password, publishes its address, and returns whether it answers."""
        self._password, self._serving_port = secrets.token_hex(32), self._port or _free_port()
        settings = [f"bind {self._bind}", f"port {self._serving_port}", f"requirepass {self._password}"]
        settings += ['save ""', "enable-debug-command no"]  # a server that is too old refuses the last
        self._process = process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _LAUNCHER, str(os.getpid()), program, "-"],
            cwd="/", stdin=subprocess.PIPE, stdout=output, stderr=output, process_group=0,
        )  # fmt: skip
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write("\n".join([*settings, ""]).encode())
        self._publish()
        deadline = time.monotonic() + START_S / ATTEMPTS
        while process.poll() is None and time.monotonic() < deadline:
            if running_shared_url(self._folder):
                return True
            time.sleep(0.01)
        self.release()
        self._process = None
        return False

    def _publish(self) -> None:
        address = {"host": self._host, "port": self._serving_port, "password": self._password}
        try:
            where = {"folder": str(self._folder), "inode": self._folder.stat().st_ino}
            descriptor, draft = tempfile.mkstemp(prefix=PARTIAL_PREFIX, dir=self._folder)
            with os.fdopen(descriptor, "w") as file:
                if os.fstat(descriptor).st_mode & 0o077:
                    Path(draft).unlink()
                    raise MqrlError(
                        f"The disk of {self._folder} lets other users read every file, so it cannot keep "
                        "the shared Redis's password. Use another store, or a Redis of your own."
                    )
                json.dump({"format": FORMAT, **address, **where}, file)
            Path(draft).replace(self._file)
        except OSError as error:
            raise MqrlError(f"Cannot write {self._file}: {error.strerror}.") from None


def _addresses(listen: str) -> tuple[str, str, int | None]:
    """Returns the host that clients are told, the addresses that Redis binds, and any fixed port."""
    try:
        parts = urlsplit(f"//{listen}")
        if parts.netloc != listen or "@" in listen:
            raise ValueError
        host, port = parts.hostname or socket.gethostname(), parts.port
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except ValueError:
        raise BadInput("Write --redis shared, shared:HOST, shared:HOST:PORT or shared::PORT.") from None
    except OSError as error:
        raise BadInput(
            f"The name {host!r:.100} has no address: {error.strerror}. Give the one by which the other hosts "
            "reach this one, as in --redis shared:10.0.0.5"
        ) from None
    # A host's own name often means loopback to itself, so by default the server takes every address.
    return host, str(found[0][4][0]) if parts.hostname else "* -::*", port


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
