"""The process that copies are forked from, so that they start at once and share their libraries.

It imports the libraries that the environment does, and none of the user's own files. Whatever those make as
they are imported, such as a connection, a folder or a random generator, each copy thus has for itself.
It ends all its copies when the process that made it has gone.
"""

import contextlib
import functools
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import sysconfig
import time
import traceback
import warnings
from collections.abc import Callable

import psutil

from mqrl.errors import Crashed

CLOSE_S = 8.0  # that copies get to close their environments
COPY_VARIABLE = "MQRL_COPY"  # marks the programs that a copy starts, which must end with it


class Template:
    """Forks a process that runs `serve(copy, link)` on each request.

    `import_target` imports the environment, whose own package, if it has one, is called `package`.
    """

    def __init__(
        self, serve: Callable[[int, socket.socket], None], import_target: Callable[[], object], package: str
    ) -> None:
        self._link, theirs = socket.socketpair()

        def run() -> None:
            self._link.close()
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, lambda *_: None)  # not ignored, as programs would inherit that
            _import_libraries(import_target, package, theirs)
            gc.freeze()  # or each collection in a copy would write to the shared pages
            _serve_requests(theirs, serve)

        with theirs:
            self._pid = _fork(run)

    def start(self, copy: int) -> tuple[int, socket.socket]:
        """Returns the id of a new process for this copy, and the link to it."""
        ours, theirs = socket.socketpair()
        with theirs:
            return self._ask(f"start {copy}", theirs.fileno()), ours

    def end(self, pid: int) -> int:
        """Kills a copy's process and all that it started. Returns its exit status."""
        return self._ask(f"end {pid}")

    def close(self) -> None:
        self._link.shutdown(socket.SHUT_RDWR)
        self._link.close()
        os.waitpid(self._pid, 0)

    def _ask(self, request: str, *files: int) -> int:
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self._link, [request.encode()], files)
            if reply := self._link.recv(32):
                return int(reply)
        raise Crashed("The process that starts the environment's copies has ended.")


def _fork(run: Callable[[], object]) -> int:
    """Runs a function in a new process with a group of its own, and returns its id."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of the threads' locks
            pid = os.fork()
        if not pid:
            # The parent's garbage is not the child's to finalise: that would delete the parent's temporary
            # folders, or wait for ever for threads that only the parent has.
            gc.freeze()
    finally:
        if was_collecting:
            gc.enable()
    if pid:
        with contextlib.suppress(OSError):  # it has ended
            os.setpgid(pid, pid)
        return pid
    status = 1
    try:
        os.setpgid(0, 0)
        run()
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(status)


def _import_libraries(import_target: Callable[[], object], package: str, link: socket.socket) -> None:
    """Finds out in a passing process which libraries the target imports, and imports those here.

    The user's import may never end, so this gives up once the other end of `link` is closed.
    """
    ours, theirs = socket.socketpair()
    folders = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))

    def report() -> None:
        before, names = set(sys.modules), []
        with contextlib.suppress(Exception):  # the copies meet the same error, and report it
            import_target()
            for name, module in list(sys.modules.items()):
                if name not in before and name.partition(".")[0] != package:
                    file = getattr(module, "__dict__", {}).get("__file__")
                    names += [name] if str(file).startswith(folders) else []
        forkable = psutil.Process().num_threads() == 1  # a library's threads would be missing in a copy
        theirs.sendall(json.dumps([names * forkable, dict(os.environ)]).encode() + b"\n")

    with ours, ours.makefile("rb") as lines:
        with theirs:
            pid = _fork(functools.partial(_marked, report))
        waiting = select.poll()
        waiting.register(ours, select.POLLIN)
        waiting.register(link, select.POLLHUP)
        has_reported = link.fileno() not in dict(waiting.poll())
        names, variables = json.loads((has_reported and lines.readline()) or "[[], {}]")
    _kill(pid)
    os.waitpid(pid, 0)
    if not names:
        return
    # A library may need some that the user's file sets, and may set some that its copies will need.
    os.environ.update({name: value for name, value in variables.items() if name != COPY_VARIABLE})
    with warnings.catch_warnings(action="ignore"):
        for name in names:
            with contextlib.suppress(Exception):
                importlib.import_module(name)


def _serve_requests(link: socket.socket, serve: Callable[[int, socket.socket], None]) -> None:
    living: set[int] = set()
    statuses: dict[int, int] = {}

    def reap() -> None:
        while living and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            living.discard(ended[0])
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
            _kill_group(ended[0])  # a process that it forked could keep its link open

    def run_copy(copy: int, file: int) -> None:
        link.close()
        os.set_inheritable(file, False)
        serve(copy, socket.socket(fileno=file))

    waiting = select.poll()
    waiting.register(link)
    with contextlib.suppress(ConnectionError):
        while True:
            reap()
            if not waiting.poll(500):
                continue
            request, files, *_ = socket.recv_fds(link, 32, 1)
            if not request:
                break
            number = int(request.split()[1])
            if files:
                living.add(reply := _fork(lambda: _marked(lambda: run_copy(number, files[0]))))  # noqa: B023
                os.close(files[0])
            else:
                _kill(number)
                while number in living:
                    time.sleep(0.002)
                    reap()
                reply = statuses.pop(number)
            link.sendall(b"%d" % reply)
    for pid in living:
        os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + CLOSE_S
    while living and time.monotonic() < deadline:
        time.sleep(0.01)
        reap()
    for pid in living:
        _kill(pid)


def _marked(run: Callable[[], object]) -> None:
    os.environ[COPY_VARIABLE] = str(os.getpid())
    run()


def _kill(pid: int) -> None:
    """Kills a process's group, and the programs that it started which have left that group."""
    _kill_group(pid)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(COPY_VARIABLE) == str(pid):
                process.kill()


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
