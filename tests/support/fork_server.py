"""Runs `mqrl` commands in forks of one process that has their imports, which spares each half a second.

A fork has its own folder, variables, output and session, and starts its children as any command does.
"""

import gc
import json
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

_idle = []  # servers, each of which ends with this process, as its standard input does


class Forked:
    """As much of a `Popen` as `Shell` uses."""

    def __init__(self, words, cwd, env, out, err):
        self.args, self.returncode, self._server = words, None, _idle.pop() if _idle else _start_server()
        self._server.stdin.write(json.dumps([words, str(cwd), env, str(out), str(err)]).encode() + b"\n")
        self.pid = int(self._server.stdout.readline())

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._server.stdout], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = int(self._server.stdout.readline())
            _idle.append(self._server)
        return self.returncode

    def terminate(self):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)


def _start_server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    return subprocess.Popen([sys.executable, "-P", __file__], **pipes)


def _serve():
    """Returns only in a fork, which then is the command."""
    gc.disable()
    import typer  # noqa: F401

    import mqrl.api.training  # noqa: F401

    gc.freeze()
    with os.fdopen(os.dup(0), "rb") as requests:
        for line in requests:
            if not (pid := os.fork()):
                return _become(*json.loads(line))
            os.write(1, b"%d\n" % pid)
            os.write(1, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _become(words, cwd, env, out, err):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate((os.devnull, out, err)):
        os.dup2(opened := os.open(path, os.O_RDWR), number)
        os.close(opened)
    sys.argv = words


if __name__ == "__main__":
    _serve()
    from mqrl.cli import main

    main()
