"""Chooses what runs a network's forward pass: NumPy, ONNX Runtime or torch.

ONNX Runtime needs graphs, which a learner exports to the store when a worker asks. A worker that can do
without them starts at once, and switches when they come.
"""

import contextlib
import importlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from mqrl.acting.forward import Forward, Graphs, NumpyForward, OnnxForward
from mqrl.acting.network_spec import NetworkSpec
from mqrl.broker.view import read_view
from mqrl.config.packages import is_installed, require
from mqrl.errors import BadInput, MqrlError
from mqrl.run.pacing import AWAITED_S, paced
from mqrl.run.record import Record
from mqrl.run.stored.graphs import Export, Refusal, ask_for_export, read_export
from mqrl.run.worker import Heartbeat, Job, Outcome
from mqrl.store.layout import RunStore
from mqrl.training.host import keep_freed_memory, return_large_blocks
from mqrl.wire.tensors import Tensors

log = logging.getLogger(__name__)


WIDE_MLP = 200_000  # weights between hidden layers; with fewer, NumPy is about as fast as ONNX Runtime
LOOK_EVERY_S = 0.5


def make_forward(
    record: Record, net_spec: NetworkSpec, objects: RunStore | None = None, *, long_lived: bool = False
) -> Forward:
    """Returns the forward pass of one of `record.net_specs`. A `long_lived` process may tune its allocator.

    Without `objects`, it never uses ONNX Runtime. A role that may depend on that calls `await_graphs` first.
    """

    def without_graphs() -> Forward:
        if net_spec.runs_in_numpy and record.config.collector.backend != "torch":
            return NumpyForward(net_spec)
        require("torch", "Running this network")
        if long_lived and not net_spec.runs_in_numpy:
            return_large_blocks()

        from mqrl.nets.network import TorchForward

        return TorchForward(record.algorithm.make_network(net_spec))

    def with_graphs(graphs: Graphs) -> Forward:
        try:
            forward = OnnxForward(net_spec, graphs, fix=False if record.config.staleness.lockstep else None)
        except Exception as error:
            reason = f"The onnxruntime here cannot run the run's graph, and may be too old: {error!s:.300}"
            if _needs_graphs(record, net_spec):
                raise BadInput(reason) from None
            log.warning("Staying off ONNX Runtime. %s", reason)
            return without_graphs()
        if long_lived:
            keep_freed_memory()
        return forward

    if objects is None or record.algorithm.runs_own_network or not _wants_graphs(record, net_spec):
        return without_graphs()
    return _SwitchingForward(
        _ExportWatcher.of(objects, record, record.net_specs.index(net_spec)), with_graphs, without_graphs
    )


def await_graphs(job: Job, heartbeat: Heartbeat) -> Outcome | None:
    """Asks for the graphs that this worker would use, and waits for those that it cannot start without.

    An outcome means that the run has ended or changed meanwhile.
    """
    record = job.record
    if record.algorithm.sends_gradients:
        require("torch", f"A collector of {job.config.algo.name}")
    if record.algorithm.runs_own_network:
        return None
    if job.config.collector.backend == "torch":
        require("torch", "collector.backend = torch")
    for index, net_spec in enumerate(record.net_specs):
        if not _wants_graphs(record, net_spec):
            continue
        watcher, since = _ExportWatcher.of(job.objects, record, index), time.monotonic()
        watcher.asks, needed = True, _needs_graphs(record, net_spec)
        watcher.try_poll()
        while needed and job.retrier.retry("The store", watcher.poll) is None:
            view = job.retrier.retry("Redis", lambda: read_view(job.broker))
            if view.finished(record.revision):
                return Outcome.FINISHED
            if int(view.state.get("revision", 0)) > record.revision:
                return Outcome.AGAIN
            heartbeat.state = "waiting for a learner to export the network"
            heartbeat.check()
            job.retrier.sleep(
                min(0.1 + (time.monotonic() - since) / 20, paced(job.objects.store, 2.0, AWAITED_S))
            )
        if isinstance(export := watcher.export, Refusal) and needed:
            fix = (
                "Set collector.backend=auto" if _can_do_without(net_spec) else "Install mqrl with torch here"
            )
            raise BadInput(f"{export.reason}\n{fix}, or mend the cause and record the run again.")
        if isinstance(export, Refusal):  # the learner itself reports a refusal that comes later
            log.warning("Staying off ONNX Runtime. %s", export.reason)
        if not isinstance(export, Graphs) and not net_spec.runs_in_numpy:
            importlib.import_module("mqrl.nets.network")  # while the learner starts, not after
    return None


def _wants_graphs(record: Record, net_spec: NetworkSpec) -> bool:
    """Returns whether ONNX Runtime is the best choice for this network, or the one that the run has set."""
    if (backend := record.config.collector.backend) != "auto":
        return backend == "onnx"
    if record.config.staleness.lockstep:  # changing over at a moment of chance would change the results
        return not _can_do_without(net_spec)
    return not net_spec.runs_in_numpy or sum(a * b for a, b in pairwise(net_spec.settings.hidden)) >= WIDE_MLP


def _needs_graphs(record: Record, net_spec: NetworkSpec) -> bool:
    return record.config.collector.backend == "onnx" or not _can_do_without(net_spec)


def _can_do_without(net_spec: NetworkSpec) -> bool:
    return net_spec.runs_in_numpy or is_installed("torch")


class _ExportWatcher:
    """Watches the store for one network's export, on behalf of all its forward passes in this process."""

    def __init__(self, objects: RunStore, record: Record, index: int) -> None:
        self.export: Export | None = None
        self.asks = False  # an evaluator takes what there is: it would save less than an export costs
        self._objects, self._record, self._index = objects, record, index
        self._due = 0.0

    @staticmethod
    def of(objects: RunStore, record: Record, index: int) -> "_ExportWatcher":
        """Returns this process's one watcher of that network."""
        return _watchers.setdefault(
            (id(objects), record.revision, index), _ExportWatcher(objects, record, index)
        )

    def poll(self) -> Export | None:
        """Returns the export if the store has it. If not, and if it `asks`, it requests one."""
        self.export = self.export or read_export(self._objects, self._record, self._index)
        if self.export is None and self.asks:
            ask_for_export(self._objects)
        return self.export

    def try_poll(self) -> None:
        """Polls, ignores any failure, and sets the time of the next poll."""
        try:
            with contextlib.suppress(MqrlError):
                self.poll()
        finally:
            self._due = time.monotonic() + paced(self._objects.store, LOOK_EVERY_S, AWAITED_S)

    def poll_in_background(self) -> None:
        """Polls in a thread if that is due, so that a store that hangs does not hold up a collector."""
        if self.export is None and time.monotonic() >= self._due:
            self._due = float("inf")
            threading.Thread(target=self.try_poll, name="export-watcher", daemon=True).start()


_watchers: dict[tuple[int, int, int], _ExportWatcher] = {}


class _SwitchingForward:
    """A forward pass that changes to ONNX Runtime at the first `load` after the graphs have come.

    It builds nothing until it has weights.
    """

    _forward: Forward

    def __init__(
        self,
        watcher: _ExportWatcher,
        with_graphs: Callable[[Graphs], Forward],
        without: Callable[[], Forward],
    ) -> None:
        self._watcher, self._with_graphs, self._without = watcher, with_graphs, without
        self._started = self._switched = False

    def load(self, acting: Tensors) -> None:
        watcher = self._watcher
        if not self._started and not watcher.asks:
            watcher.try_poll()
        if not self._switched and isinstance(watcher.export, Graphs):
            self._forward, self._switched = self._with_graphs(watcher.export), True
        elif not self._started:
            self._forward = self._without()
        self._started = True
        watcher.poll_in_background()
        self._forward.load(acting)

    def __call__(self, obs: Sequence[np.ndarray], state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._forward(obs, state)

    def q(self, obs: Sequence[np.ndarray], action: np.ndarray) -> np.ndarray:
        return self._forward.q(obs, action)
