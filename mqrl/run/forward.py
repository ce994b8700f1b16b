"""Builds a run's actors, samplers and trainer, and chooses what runs each network's forward pass."""

import contextlib
import importlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    pass

log = logging.getLogger(__name__)


WIDE_MLP = 200_000  # weights between hidden layers; with fewer, NumPy is about as fast as ONNX Runtime
LOOK_EVERY_S = 0.5


def make_forward(
    record: Record, net_spec: NetworkSpec, objects: RunStore | None = None, *, long_lived: bool = False
) -> Forward:
    """Returns the forward pass of one of `record.net_specs`. A `long_lived` process may tune its allocator.

    It takes `objects` to use ONNX Runtime. A role that must not do without calls `await_graphs` first.
    """

    def without_graphs() -> Forward:
        if net_spec.is_mlp and record.config.collector.backend != "torch":
            return NumpyForward(net_spec)
        require("torch", "Running this network")
        if long_lived and not net_spec.is_mlp:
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
    return _Switching(
        _Lookout.of(objects, record, record.net_specs.index(net_spec)), with_graphs, without_graphs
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
    for place, net_spec in enumerate(record.net_specs):
        if not _wants_graphs(record, net_spec):
            continue
        lookout, since = _Lookout.of(job.objects, record, place), time.monotonic()
        lookout.asks, needed = True, _needs_graphs(record, net_spec)
        lookout.try_look()
        while needed and job.retrier.retry("The store", lookout.look) is None:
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
        if isinstance(export := lookout.export, Refusal) and needed:
            fix = (
                "Set collector.backend=auto" if _can_do_without(net_spec) else "Install mqrl with torch here"
            )
            raise BadInput(f"{export.reason}\n{fix}, or mend the cause and record the run again.")
        if isinstance(export, Refusal):  # a later one is told by the learner
            log.warning("Staying off ONNX Runtime. %s", export.reason)
        if not isinstance(export, Graphs) and not net_spec.is_mlp:
            importlib.import_module("mqrl.nets.network")  # while the learner starts, not after
    return None


def _wants_graphs(record: Record, net_spec: NetworkSpec) -> bool:
    if (backend := record.config.collector.backend) != "auto":
        return backend == "onnx"
    if record.config.staleness.lockstep:  # changing over at a moment of chance would change the results
        return not _can_do_without(net_spec)
    return not net_spec.is_mlp or sum(a * b for a, b in pairwise(net_spec.settings.hidden)) >= WIDE_MLP


def _needs_graphs(record: Record, net_spec: NetworkSpec) -> bool:
    return record.config.collector.backend == "onnx" or not _can_do_without(net_spec)


def _can_do_without(net_spec: NetworkSpec) -> bool:
    return net_spec.is_mlp or is_installed("torch")


class _Lookout:
    """Watches the store for one network's export, for all of a process's copies of it."""

    def __init__(self, objects: RunStore, record: Record, place: int) -> None:
        self.export: Export | None = None
        self.asks = False  # an evaluator takes what there is: it would save less than an export costs
        self._objects, self._record, self._place = objects, record, place
        self._due = 0.0

    @staticmethod
    def of(objects: RunStore, record: Record, place: int) -> "_Lookout":
        return _lookouts.setdefault((id(objects), record.revision, place), _Lookout(objects, record, place))

    def look(self) -> Export | None:
        self.export = self.export or read_export(self._objects, self._record, self._place)
        if self.export is None and self.asks:
            ask_for_export(self._objects)
        return self.export

    def try_look(self) -> None:
        try:
            with contextlib.suppress(MqrlError):
                self.look()
        finally:
            self._due = time.monotonic() + paced(self._objects.store, LOOK_EVERY_S, AWAITED_S)

    def look_aside(self) -> None:
        """In a thread, since a store that hangs must not hold up a collector that Redis can serve."""
        if self.export is None and time.monotonic() >= self._due:
            self._due = float("inf")
            threading.Thread(target=self.try_look, name="lookout", daemon=True).start()


_lookouts: dict[tuple[int, int, int], _Lookout] = {}


class _Switching:
    """Builds nothing until it has weights, and changes to the graphs at the first `load` after they come."""

    _forward: Forward

    def __init__(
        self, lookout: _Lookout, with_graphs: Callable[[Graphs], Forward], without: Callable[[], Forward]
    ) -> None:
        self._lookout, self._with_graphs, self._without = lookout, with_graphs, without
        self._started = self._switched = False

    def load(self, acting: Tensors) -> None:
        lookout = self._lookout
        if not self._started and not lookout.asks:
            lookout.try_look()
        if not self._switched and isinstance(lookout.export, Graphs):
            self._forward, self._switched = self._with_graphs(lookout.export), True
        elif not self._started:
            self._forward = self._without()
        self._started = True
        lookout.look_aside()
        self._forward.load(acting)

    def __call__(self, obs: Sequence[np.ndarray], state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._forward(obs, state)

    def q(self, obs: Sequence[np.ndarray], action: np.ndarray) -> np.ndarray:
        return self._forward.q(obs, action)
