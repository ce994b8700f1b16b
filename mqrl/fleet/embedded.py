"""The private Redis of a run that was given none. The first process to need it starts it; the last stops it.

File locks in the run's folder count its users, since the kernel releases them however their holder ends. Run
as a program, this module serves fakeredis, for a machine that has no real server.
"""

import contextlib
import errno
import fcntl
import itertools
import json
import logging
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from mqrl.config.packages import is_installed
from mqrl.errors import BadInput, MqrlError, Unavailable
from mqrl.fleet.location import (
    ADDRESS,
    FORMAT,
    answers,
    inode_of,
    is_private,
    read_address,
    running_url,
    socket_url,
)

log = logging.getLogger(__name__)

START_S = 30.0

_MAX_SOCKET_PATH = 100

USERS = "redis.users.lock"  # every process that needs the server holds a shared lock on it
STARTING = "redis.start.lock"


class EmbeddedServer:
    """One process's hold on a run's embedded server.

    The server listens on a Unix socket in a folder that only this user can enter, and writes nothing to disk.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with self._explaining():
            self._hold = lock(folder / USERS, fcntl.LOCK_SH)
        self._address: dict[str, Any] | None = None  # as last seen, for when the folder is removed

    def ensure(self) -> str:
        """Returns the server's URL. A server that has died is started again, empty, at the same address."""
        if self._is_removed():
            raise MqrlError(
                f"The run's folder {self.folder} was removed or moved while the run was going on."
            )
        if not (url := running_url(self.folder)):
            with self._explaining():
                starting = lock(self.folder / STARTING, fcntl.LOCK_EX)
                try:
                    url = running_url(self.folder) or self._start()
                finally:
                    os.close(starting)
        self._address = read_address(self.folder) or self._address
        return url

    def release(self) -> None:
        """Gives up this hold, and stops the server if it was the last."""
        if self._is_removed():
            _stop(self._address)
        os.close(self._hold)
        stop_if_unused(self.folder)

    def _is_removed(self) -> bool:
        return os.fstat(self._hold).st_nlink == 0 or not os.path.lexists(self.folder / USERS)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turns a failure to write into an error that says what to do."""
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            fix = "Free some space on that disk" if full else "Give this user access to it, or use --redis"
            raise Unavailable(
                f"Cannot write to {error.filename or self.folder} for the embedded server: "
                f"{error.strerror}. {fix}."
            ) from None

    def _start(self) -> str:
        """Starts the first installed server that works, or else fakeredis, and returns its URL."""
        if self._address:
            log.warning("The embedded server has died. It starts again, and the run goes on from the store.")
        address = read_address(self.folder)
        _kill(address)
        path = _socket_path(address)
        servers = installed_servers()
        # A server that is too old refuses this option, which came with Redis 7.
        options = ["--enable-debug-command", "no"]
        options += ["--port", "0", "--unixsocket", str(path), "--unixsocketperm", "700", "--save", ""]
        for command in [
            *([server, *options] for server in servers),
            [sys.executable, "-P", "-m", "mqrl.fleet.embedded", str(path)],
        ]:
            if self._launch(command, path):
                if command[0] not in servers:
                    log.warning(
                        "No working Redis 7 or Valkey server was found, so this run uses fakeredis. "
                        "A real one is at least twice as fast: run `make setup`, "
                        "or install redis-server or valkey-server."
                    )
                return socket_url(path)
        if not servers and not is_installed("fakeredis"):
            raise MqrlError(
                "This host has no Redis or Valkey server, and the light install has none built in. "
                "Give the run's server with --redis or MQRL_REDIS."
            )
        output = (path.parent / "output").read_text(errors="replace")[-500:]
        raise MqrlError(
            f"The embedded server did not start: {output}\nGive a server of your own with --redis."
        )

    def _launch(self, command: list[str], path: Path) -> bool:
        """Starts one server, writes its address to the run's folder, and returns whether it answers."""
        path.unlink(missing_ok=True)
        with (path.parent / "output").open("wb") as output, _blocking(signal.SIGUSR1):
            # In a session of its own, since it must outlast the signal that stops the roles.
            process = subprocess.Popen(
                command,
                cwd=path.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        address = {"format": FORMAT, "socket": str(path), "host": socket.gethostname(), "pid": process.pid}
        address["started"] = psutil.Process(process.pid).create_time()
        draft = self.folder / f"{ADDRESS}.new"
        try:
            draft.write_text(
                json.dumps({**address, "folder": str(self.folder), "inode": inode_of(self.folder)})
            )
            draft.replace(self.folder / ADDRESS)
        except OSError:
            _stop(address)  # nobody could find it, and so nobody would ever stop it
            process.wait()
            draft.unlink(missing_ok=True)
            raise
        deadline = time.monotonic() + START_S
        while process.poll() is None and time.monotonic() < deadline:
            if answers(path):
                threading.Thread(target=process.wait, name="server", daemon=True).start()  # leaves no zombie
                return True
            time.sleep(0.003)
        process.kill()
        process.wait()
        return False


def refuse_other_hosts(folder: Path) -> None:
    """Raises if the run's server is in use on another host. Call it before holding the server.

    A shared disk does not make a Unix socket reachable.
    """
    address = read_address(folder)
    if address and address["host"] != socket.gethostname():
        try:
            os.close(lock(folder / USERS, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            raise BadInput(
                f"This run uses a private Redis on {address['host']}. Give all hosts the same --redis, "
                "such as `shared`."
            ) from None


def stop_if_unused(folder: Path) -> None:
    """Stops the run's server if no process holds it."""
    try:
        alone = lock(folder / USERS, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return
    try:
        _stop(read_address(folder))
        (folder / ADDRESS).unlink(missing_ok=True)
    finally:
        os.close(alone)


def lock(file: Path, mode: int) -> int:
    """Takes a file lock, and returns the descriptor whose closing releases it."""
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, mode)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


@contextlib.contextmanager
def _blocking(number: int) -> Iterator[None]:
    """Blocks a signal in the processes that start meanwhile. Slurm may send it to all those of a job."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _stop(address: dict[str, Any] | None) -> None:
    """Kills the server at an address, and removes its socket's folder."""
    _kill(address)
    if address and is_private(socket_folder := Path(address["socket"]).parent):
        shutil.rmtree(socket_folder, ignore_errors=True)


def installed_servers() -> list[str]:
    paths = (str(Path(sys.executable).parent), os.environ.get("PATH", ""))
    found = (shutil.which(name, path=path) for path in paths for name in ("valkey-server", "redis-server"))
    return list(dict.fromkeys(str(Path(server).absolute()) for server in found if server))


def _socket_path(address: dict[str, Any] | None) -> Path:
    """Returns the socket's earlier path if it is still usable, since living roles know no other."""
    if address and (path := Path(address["socket"])).parent.name.startswith("mqrl-"):
        with contextlib.suppress(OSError):
            path.parent.mkdir(0o700)  # a cleaner of temporary files may have taken it
        if is_private(path.parent):
            return path
    too_deep = len(os.fsencode(tempfile.gettempdir())) > _MAX_SOCKET_PATH - 30
    return Path(tempfile.mkdtemp(prefix="mqrl-", dir="/tmp" if too_deep else None)) / "redis.sock"


def _kill(address: dict[str, Any] | None) -> None:
    with contextlib.suppress(psutil.Error):
        if address and address["host"] == socket.gethostname():
            server = psutil.Process(address["pid"])
            if abs(server.create_time() - address["started"]) < 2:  # or the pid is another's by now
                server.kill()
                deadline = time.monotonic() + 2
                while server.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.002)


def _serve_fakeredis(path: Any) -> None:
    """Serves fakeredis on a Unix socket until the process is killed."""
    from fakeredis import TcpFakeServer

    numbers = itertools.count()

    class Server(TcpFakeServer):
        address_family = socket.AF_UNIX
        request_queue_size = 128

        def get_request(self) -> tuple[Any, Any]:
            # fakeredis tells clients apart by their address, and those of a Unix socket have none.
            connection, _ = self.socket.accept()
            return _Connection(fileno=connection.detach()), ("local", next(numbers))

    Server(path).serve_forever()


class _Connection(socket.socket):
    """A socket that sends replies whole. fakeredis makes its own non-blocking, and fails on large ones."""

    def sendall(self, data: Any, flags: int = 0) -> None:
        rest = memoryview(data)
        while rest:
            select.select([], [self], [])
            rest = rest[self.send(rest, flags) :]


if __name__ == "__main__":
    _serve_fakeredis(sys.argv[1])
