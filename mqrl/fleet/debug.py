"""`--debug`: the probe, the collector and the learner in the calling thread, where a debugger can stop them.

The learner runs its usual loop. Whenever that would wait for data, the collector plays one segment, which
goes through Redis as ever. So only one of them runs at a time, and a breakpoint holds both.

The settings that make this work are laid over the record in memory, and are never stored.
"""

import bdb
import contextlib
import logging
import math
import random
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import FrameType
from typing import Any

import numpy as np

from mqrl.broker.connection import Broker
from mqrl.checks import probe, variants
from mqrl.collector.following import starting_config
from mqrl.collector.loop import Collector
from mqrl.config.imports import forget_files
from mqrl.config.tables import merge
from mqrl.envs.make import make_batch
from mqrl.errors import BadInput
from mqrl.fleet.spawn import new_worker
from mqrl.fleet.supervisor import Supervisor
from mqrl.run.queue_client import QueueClient
from mqrl.run.record import Record, open_run
from mqrl.run.retry import Retrier, Stopped
from mqrl.run.stored.code import ready_to_play
from mqrl.run.watchdog import Watchdog
from mqrl.run.worker import Heartbeat, Job, Outcome
from mqrl.store import open_store

log = logging.getLogger(__name__)


class _LearnersTurn(Exception):
    """Redis has told the collector to wait, which only the learner can end."""


class DebugSupervisor(Supervisor):
    """Runs the user's code itself, with no time-outs and no restarts.

    Its only children are a gateway or an evaluator, where the run could not go on without one.
    """

    in_process = True
    _is_entered = False  # whether any is

    def __init__(self) -> None:
        super().__init__()
        if DebugSupervisor._is_entered:
            raise BadInput(
                "mqrl.train was called from inside a run that is being debugged. If a file holds an "
                'environment and that call, put the call under `if __name__ == "__main__":`.'
            )
        self._retrier: Retrier | None = None  # of the roles, once there is something to save
        self._failure: BaseException | None = None
        self._learner = new_worker()
        self._next_second, self._breakpointhook = 0.0, sys.breakpointhook

    def __enter__(self) -> "DebugSupervisor":
        super().__enter__()
        for number in self._handlers:
            signal.signal(number, self._on_signal)
        forget_files()
        # Jupyter's kernel hands `breakpoint()` to debugpy, which ignores it unless its own debugger is on.
        if (debugpy := sys.modules.get("debugpy")) and not debugpy.is_client_connected():
            sys.breakpointhook = sys.__breakpointhook__
        DebugSupervisor._is_entered = True
        return self

    def __exit__(self, *_: object) -> None:
        DebugSupervisor._is_entered, sys.breakpointhook = False, self._breakpointhook
        super().__exit__()

    def living_by_role(self) -> dict[str, list[str]]:
        return {"learner": [self._learner]}

    def spawn_early(self, role: str) -> None:
        """Does nothing, as the learner is this process."""

    def ask(self, role: str, request: dict[str, Any], headline: str = "") -> Any:
        """Probes one copy here. The answer says so, and the first resume without --debug probes again."""
        config = merge(request["config"], {"collector": {"vector": "python"}})
        if role == "variants":
            with _generators_restored():
                return variants.answer(request | {"config": config, "debug": True}, Retrier())
        with _generators_restored(), _noting_debuggers() as debuggers:
            *_, (found, _) = probe.answers(request | {"config": config, "debug": True}, Retrier())
        assert found
        script = getattr(sys.modules["__main__"], "__file__", None)
        imported = [file for file in found["imported"] if file != script]
        if self.shipped:  # it has played the project itself, which is where an editor's breakpoints are
            imported = [self.shipped.unpacked(file) for file in imported]
        found |= {"debug": True, "imported": imported}
        # The time that a person spends at a breakpoint must not choose the algorithm.
        return found | {"steps": 0, "step_s": [0.0, 0.0], "usual_step_s": None} if debuggers else found

    def run(
        self,
        counts: Callable[[], Mapping[str, int]],
        request: dict[str, Any],
        each_second: Callable[[], object],
    ) -> None:
        """Trains until the run finishes or a signal comes. What the collector raises comes after a save."""
        import torch

        from mqrl.learner import loop as learner

        objects, record = open_run(open_store(request["store"]), request["run"])
        config, self._retrier = record.config, (retrier := Retrier())
        is_judged = config.selfplay.enabled or (config.judged and config.stop.target_return is not None)
        for role in ("gateway", "evaluator") if is_judged else ("gateway",):
            if counts().get(role):
                self.spawn(role).send_request({**request, "debug": True})

        with contextlib.ExitStack() as resources, contextlib.suppress(Stopped):
            resources.callback(torch.set_num_threads, torch.get_num_threads())

            def new_job(role: str, record: Record) -> Job:
                broker = Broker(request["redis"], objects.run, record.id, 10.0, role)
                resources.callback(broker.close)
                return Job(new_worker(), objects, record, broker, retrier, lambda: None)

            collector, record = None, _for_debugging(ready_to_play(objects, record))
            if not (config.offline or config.external):
                collector = _open_collector(new_job("collector", record), resources)
                record = collector.job.record
            log.info("Debugging: the learner%s run in this process.", " and one copy" * bool(collector))
            outcome = learner.run(
                replace(
                    new_job("learner", record),
                    worker=self._learner,
                    on_working=lambda: self._take_turn(None, each_second),
                    on_idle=lambda: self._take_turn(collector, each_second),
                )
            )
            if outcome is Outcome.FINISHED:
                self._await_last_evaluation()
            elif not retrier.stopping:
                log.warning("The run has new settings, and --debug restarts nothing. Start it again.")
        if self._failure:
            raise self._failure

    def _take_turn(self, collector: Collector | None, each_second: Callable[[], object]) -> None:
        """Does the supervisor's work, and has the collector play a segment. A failure stops the learner."""
        assert self._retrier
        try:
            self._listen(0)
            for child in self._children:
                if child.status:
                    self._reap(child)
                    raise child.failure(f"The {child.role} failed.")
            if time.monotonic() >= self._next_second:
                self._next_second = time.monotonic() + 1
                each_second()
            if self.stopping:
                self._retrier.stop()
            elif collector:
                collector.collect_segment()
        except (_LearnersTurn, Stopped):
            pass
        except BaseException as error:
            self._failure = error
            self._retrier.stop()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """Has the learner save and stop. No time-out ends a step that hangs, so a second signal does."""
        self.signals.append(number)
        retrier = self._retrier
        if retrier is None or time.monotonic() > retrier.stopped_at + 0.5:  # one Ctrl-C may come twice
            log.warning("Interrupted in:\n%s", "".join(traceback.format_stack(frame, 4)).rstrip())
            raise KeyboardInterrupt
        retrier.stop()


def _for_debugging(record: Record, copies: int = 1) -> Record:
    """Returns the record with so many copies in one collector, and with all of the networks run by Python."""
    config = record.config
    learner = config.learner.model_copy(update={"compile": False, "threads": config.learner.threads or 1})
    own: dict[str, Any] = {"count": 1, "envs": copies, "vector": "python"}
    own["backend"] = "auto" if all(net_spec.runs_in_numpy for net_spec in record.net_specs) else "torch"
    collector = config.collector.model_copy(update={} if config.external else own)
    alone = config.model_copy(update={"learner": learner, "collector": collector})
    if alone.batch_size < config.batch_size and not config.shares:  # its batches are so many segments
        longer = collector.model_copy(update={"segment_steps": config.segment_size // copies})
        alone = alone.model_copy(update={"collector": longer})
    return replace(record, config=alone)


def _open_collector(job: Job, resources: contextlib.ExitStack) -> Collector:
    """Returns a collector with one copy, or with those of a vector environment that has a size of its own."""
    heartbeat = resources.enter_context(Heartbeat(job, "collector", lowest_slot=0))
    envs = resources.enter_context(
        contextlib.closing(make_batch(starting_config(job), 1, heartbeat.member.slot))
    )
    job = replace(job, record=_for_debugging(job.record, envs.count))

    def give_way() -> None:
        raise _LearnersTurn

    collector = Collector(job, heartbeat, envs, Watchdog(math.inf))
    collector.queue_client = QueueClient(job, heartbeat, give_way)
    return collector


@contextlib.contextmanager
def _generators_restored() -> Iterator[None]:
    """Undoes the probe's seeding of the global generators, which are the caller's."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


@contextlib.contextmanager
def _noting_debuggers() -> Iterator[list[object]]:
    """Yields a list that gets each debugger that traces the block. pdb and its kin all reset as they stop."""
    debuggers: list[object] = [sys.gettrace()] if sys.gettrace() else []
    owner: Any = bdb.Bdb
    reset = owner.reset

    def note_and_reset(debugger: bdb.Bdb) -> None:
        debuggers.append(debugger)
        reset(debugger)

    owner.reset = note_and_reset
    try:
        yield debuggers
    finally:
        owner.reset = reset
