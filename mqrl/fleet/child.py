"""The entry point of a supervised process: `python -m mqrl.fleet.child ROLE`.

Standard input is a socket to the supervisor. The request comes over it as one line of JSON, which keeps
secrets off the command line. Reports go back the same way, and EOF means that the supervisor has gone.
"""

import contextlib
import gc
import importlib
import json
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from mqrl.config.objects import receive
from mqrl.config.packages import as_left_out
from mqrl.config.shipped import Shipped
from mqrl.errors import BadInput, MqrlError, user_traceback
from mqrl.run.retry import Retrier, Stopped

ORPHAN_GRACE_S = 7.0
# Children that answer one request and end. Any other is a role, whose loop is `mqrl.ROLE.loop`.
_ONE_SHOT = {
    "probe": "mqrl.checks.probe",
    "variants": "mqrl.checks.variants",
    "controller": "mqrl.checks.controller",
    "learner_trial": "mqrl.checks.learner",
    "scorer": "mqrl.evaluator.on_request",
    "tracker": "mqrl.tracking.loop",
}


class _WithLevel(logging.Formatter):
    """Marks each log line with its level, because logs share a pipe with what an environment prints.

    One pipe keeps the two in order.
    """

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(f"\x1e{record.levelno} {line}" for line in super().format(record).split("\n"))


def main(role: str) -> NoReturn:
    """Runs the role, reports to the supervisor how it ended, and exits."""
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def send(**report: Any) -> None:
        with contextlib.suppress(OSError):
            channel.sendall(json.dumps(report).encode() + b"\n")

    handler = logging.StreamHandler()
    handler.setFormatter(_WithLevel())
    logging.getLogger("mqrl").addHandler(handler)
    logging.getLogger("mqrl").setLevel(logging.INFO)
    logging.getLogger("mqrl").propagate = False
    status = 1
    try:
        send(**_run(role, channel, send))  # not an exit status, which an environment could imitate
        status = 0
    except Stopped:
        send(outcome="AGAIN")
        status = 0
    except MqrlError as error:
        send(error=str(error), kind=type(error).__name__)
    except BaseException as error:
        if lack := as_left_out(error):
            send(error=str(lack), kind=type(lack).__name__)
        else:
            send(error=user_traceback(error), kind="crash")
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)  # tearing torch down takes half a second, and an environment's threads may never end


def _run(role: str, channel: socket.socket, send: Callable[..., None]) -> dict[str, Any]:
    """Imports the role's module, waits for the request, carries it out and returns the last report."""
    if role == "evaluator":
        os.nice(5)  # much lower, and a busy machine would hold up the last evaluation
    gc.disable()  # collections during a large import find nothing, and take a fifth of its time
    module = importlib.import_module(_ONE_SHOT.get(role, f"mqrl.{role}.loop"))
    gc.freeze()
    gc.enable()

    request = json.loads(channel.makefile("rb").readline() or b"null")
    if request is None:
        raise Stopped
    sys.path.extend(folder for folder in request["sys_path"] if folder not in sys.path)
    if request.get("shipped"):
        (shipped := Shipped(**request["shipped"])).enter()
        request["config"] = shipped.unpacked_config(request["config"])
    receive(request["pickles"])
    if not os.environ.get("PYTHONBREAKPOINT"):  # which may name a debugger that needs no terminal
        sys.breakpointhook = (lambda *_, **__: None) if request.get("debug") else _refuse_breakpoint
    retrier = Retrier()
    stops = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)  # Slurm may signal every process of a job
    for number in () if role in ("probe", "variants", "controller") else stops:  # these have nothing to save
        signal.signal(number, lambda *_: retrier.stop())
    # A process that an environment forks should die of SIGTERM as usual.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    threading.Thread(target=_follow_supervisor, args=(channel, retrier), daemon=True).start()
    if hasattr(module, "answers"):  # each improves on the one before, and the last one in time counts
        for result, within_s in module.answers(request, retrier):
            send(so_far=result, within_s=within_s)
        return {"result": result}
    if hasattr(module, "answer"):
        return {"result": module.answer(request, retrier)}

    from mqrl.run.worker import open_job

    return {"outcome": module.run(open_job(role, request, retrier, lambda: send(working=True))).name}


def _refuse_breakpoint(*_: Any, **__: Any) -> NoReturn:
    caller = sys._getframe(1)
    raise BadInput(
        f"There is a breakpoint() in {caller.f_code.co_filename}, line {caller.f_lineno}, and a worker has "
        "no terminal. To stop there, train with --debug, or with debug=True."
    )


def _follow_supervisor(channel: socket.socket, retrier: Retrier) -> None:
    """Stops the role once the supervisor has gone, and kills it if it takes too long."""
    with contextlib.suppress(OSError):
        channel.recv(1)
    for descriptor in (1, 2):  # nobody reads these now, and a print must not cost the last segment
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    retrier.stop()
    time.sleep(ORPHAN_GRACE_S)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv.pop())  # a user's file may parse the arguments
