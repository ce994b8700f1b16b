"""Exports the collectors' ONNX graphs in a child process of the learner, once a collector asks for them.

Torch's exporters change its global state and hold the interpreter for seconds, so a thread would not do.
"""

import contextlib
import gc
import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from mqrl.config.objects import pickles_for, receive
from mqrl.errors import MqrlError, Unavailable
from mqrl.run.pacing import is_billed, paced
from mqrl.run.record import open_run
from mqrl.run.stored import graphs
from mqrl.run.stored.code import with_shipped_code
from mqrl.run.worker import Job
from mqrl.store import open_store

log = logging.getLogger(__name__)

ATTEMPTS = 3
LIMIT_S = 600.0  # for one attempt
POLL_S = (0.1, 2.0)  # at first, and at most

_STORE_FAILED = 75  # an exit status


@contextlib.contextmanager
def exporting(job: Job) -> Iterator[None]:
    """Answers the collectors' requests for graphs in the background, for as long as the block lasts."""
    exporter = _Exporter(job)
    threading.Thread(target=exporter.serve, name="exporter", daemon=True).start()
    try:
        yield
    finally:
        exporter.stop()


class _Exporter:
    """Polls the store for a request, and runs one child process at a time to answer it."""

    def __init__(self, job: Job) -> None:
        self._objects, self._record = job.objects, job.record
        self._stopped, self._starting = threading.Event(), threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._failures = 0

    def serve(self) -> None:
        pause_s, longest_s = POLL_S[0], paced(self._objects.store, POLL_S[1])
        growth = 2 if is_billed(self._objects.store) else 1.1  # most requests come as the run starts
        while not self._stopped.wait(pause_s):
            pause_s = min(growth * pause_s, longest_s)
            with contextlib.suppress(MqrlError):  # the learner's loop tells of a store that fails
                if graphs.export_is_wanted(self._objects):
                    self._answer()

    def stop(self) -> None:
        with self._starting:
            self._stopped.set()
        if self._process:
            self._process.kill()
            self._process.wait()

    def _answer(self) -> None:
        """Stores graphs or a refusal for each network that has neither, and then removes the request.

        The request stays until all is stored, so that the next learner takes over from a killed one.
        """
        objects, record, started = self._objects, self._record, time.monotonic()
        numbers = graphs.unexported(objects, record)
        if numbers and (failure := self._export(numbers)) is not None:
            self._failures += bool(failure)
            if self._failures < ATTEMPTS:
                return
            for number in graphs.unexported(objects, record):
                graphs.write_export(objects, record, number, graphs.Refusal(failure))
        self._failures = 0
        exports = [graphs.read_export(objects, record, number) for number in numbers]
        if refusal := next((export for export in exports if isinstance(export, graphs.Refusal)), None):
            if (
                record.config.collector.backend != "onnx"
            ):  # with that setting, collectors report it as an error
                log.warning("Collectors stay off ONNX Runtime. %s", refusal.reason)
        elif numbers:
            log.info("Exported the network for ONNX Runtime in %.1f s.", time.monotonic() - started)
        graphs.clear_export_request(objects)

    def _export(self, numbers: list[int]) -> str | None:
        """Exports the networks of these numbers in a child process. Returns None, or what went wrong.

        That text is empty if the export is not to blame, and so the attempt does not count.
        """
        request = {"store": self._objects.store.url, "run": self._objects.run, "numbers": numbers}
        path = os.pathsep.join(folder for folder in sys.path if isinstance(folder, str))
        pickles = json.dumps(pickles_for({**self._record.config.table(), "env": None}))  # such as an encoder
        try:
            with self._starting:
                if self._stopped.is_set():
                    return ""
                self._process = process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, json.dumps(request)],
                    stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE,
                    env={**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}, errors="replace",
                )  # fmt: skip
            last_line = process.communicate(pickles, LIMIT_S)[1].strip().rpartition("\n")[2]
        except OSError as error:
            return f"The export could not be started: {error}."
        except subprocess.TimeoutExpired:
            process.kill()
            process.communicate()
            return f"The export did not end within {LIMIT_S:.0f} s."
        if self._stopped.is_set() or process.returncode == _STORE_FAILED:
            return ""
        return (
            f"The export ended with status {process.returncode}. {last_line[:400]}"
            if process.returncode
            else None
        )


def _main(request: dict[str, Any]) -> None:
    """Runs in the child: exports each network that is asked for, and stores its graphs or a refusal."""
    receive(json.load(sys.stdin))
    objects, record = open_run(open_store(request["store"]), request["run"])
    record = with_shipped_code(objects, record)
    if record.config.collector.backend != "onnx":  # the collectors are at work without it
        os.nice(5)

    from mqrl.nets.export import export_graphs, gist

    for number in request["numbers"]:
        net_spec = record.net_specs[number]
        export: graphs.Export
        try:
            export = export_graphs(net_spec, record.algorithm.make_network(net_spec))
        except Exception as error:
            what = f"The encoder {net_spec.settings.encoder}" if net_spec.custom else "The network"
            export = graphs.Refusal(f"{what} cannot be exported: {gist(error)}")
        graphs.write_export(objects, record, number, export)


if __name__ == "__main__":
    gc.disable()  # collections during a large import find nothing, and take a fifth of its time
    try:
        _main(json.loads(sys.argv.pop()))
    except Unavailable:
        os._exit(_STORE_FAILED)
    os._exit(0)  # tearing torch down takes half a second
