"""The learner: take over the run, then read the log, update, publish and checkpoint until it ends.

A segment counts exactly once, wherever the learner is killed. A checkpoint holds the trainer together with
its place in the log, and the log is trimmed only up to a checkpoint that is stored. The next learner loads
that checkpoint and reads on from there. Batches follow from the log alone, so it repeats the lost updates.
"""

import contextlib
import logging
import os
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from mqrl.broker.connection import Deposed
from mqrl.broker.lease import Lease
from mqrl.errors import MqrlError
from mqrl.learner.checkpointer import Checkpointer
from mqrl.learner.exporter import exporting
from mqrl.learner.orders import AdminOrders
from mqrl.learner.progress import TargetWatcher
from mqrl.learner.publisher import Publisher
from mqrl.learner.recovery import Recovery
from mqrl.learner.state import LearnerState
from mqrl.run.actors import make_trainer
from mqrl.run.record import Record
from mqrl.run.retry import Retrier, Stopped
from mqrl.run.stored.epochs import Epoch
from mqrl.run.worker import Heartbeat, Job, Outcome
from mqrl.training.gpu.device import announce_device, explaining_memory
from mqrl.training.host import usable_cores
from mqrl.training.interface import Trainable

log = logging.getLogger(__name__)

READ_MS = 20
REST_S = 0.05  # between two looks at the orders, while the run is paused
STANDBY_TURN_S = 2.0


def single_trainer(job: Job) -> Trainable:
    """Returns the trainer of a learner that has no other ranks."""
    return make_trainer(job.record, job.objects, job.retrier)


def run(job: Job, make: Callable[[Job], Trainable] = single_trainer) -> Outcome:
    """Leads the run whenever this process can get the lease, and stands by while it cannot."""
    with Heartbeat(job, "learner") as heartbeat, explaining_memory(job.config):
        torch.set_num_threads(threads(job.record))
        # Built before the lease is taken, so that a standby is ready at once.
        state = LearnerState(job, make(job), announce_device(job.config.learner.device))
        while True:
            heartbeat.state, heartbeat.lease = "standby", None
            try:
                return _take_over(job, heartbeat, state)
            except Deposed as error:
                log.warning("No longer leading the run: %s.", error)
            if heartbeat.gave_way:  # it must not take the lease straight back
                heartbeat.state, heartbeat.lease, heartbeat.gave_way = "waiting for the store", None, False
                job.retrier.sleep(STANDBY_TURN_S)
                job.retrier.retry("The store", job.objects.store.check)


def _take_over(job: Job, heartbeat: Heartbeat, state: LearnerState) -> Outcome:
    """Goes on from where the last learner left the run, however that one ended."""
    recovery = Recovery(job, state)
    with state.clock_stopped():
        heartbeat.lease = lease = recovery.wait_for_lease()  # from here on, Redis refuses earlier learners
        if lease is None:
            return Outcome.FINISHED
        if (lease := recovery.check_against_store(lease)) is None:
            return Outcome.AGAIN
    recovery.restore()  # the newest checkpoint: the trainer, and its place in the log
    lease, epoch = recovery.begin_epoch(lease)  # from here on, earlier learners' uploads do not count
    with contextlib.closing(Learner(job, heartbeat, state, lease, epoch)) as learner, exporting(job):
        return learner.lead()


class Learner:
    """Leads the run for one epoch: for as long as this process holds the lease."""

    def __init__(self, job: Job, heartbeat: Heartbeat, state: LearnerState, lease: Lease, epoch: Epoch):
        self._job = job = replace(job, retrier=Retrier(job.retrier))  # its own, for `close` to abandon
        self._heartbeat, self._state, self._intake = heartbeat, state, state.intake
        self._intake.attach(lease)
        self._publisher = Publisher(job, state, lease, epoch)
        self._checkpointer = Checkpointer(job, state, lease, epoch, self._publisher)
        self._orders = AdminOrders(job, state, self._publisher, self._checkpointer)
        self._target = TargetWatcher(job, state.note_best_mean)
        state.begin_branch(self._publisher.first_version)

    def lead(self) -> Outcome:
        """Trains until the run ends or this process must, and then saves. Raises Deposed."""
        with contextlib.suppress(Stopped):
            self._open()
            self._train()
        self._heartbeat.state = "saving"
        run_state = "finished" if self._state.is_finished else "stopped"
        self._conclude(run_state)
        if self._intake.fatal_error:
            raise MqrlError(self._intake.fatal_error)
        return Outcome.FINISHED if run_state == "finished" else Outcome.AGAIN

    def close(self) -> None:
        """Waits for the threads, which must not use the lease's token once the next epoch has it."""
        self._orders.close()
        self._job.retrier.abandon()
        self._publisher.close()
        self._checkpointer.close()

    def _open(self) -> None:
        """Finds out how far the last learner had come since its checkpoint, and lets the collectors in."""
        self._orders.load()  # first, so that an emptied Redis lets nobody through who is paused or blocked
        published_update = self._publisher.inherit()
        self._state.begin_task_if_new(self._publisher.first_version, published_update)
        self._intake.mark_backlog()
        self._publisher.begin_catching_up()  # the backlog repeats updates that are published already
        self._target.poll(self._state.record)
        self._publisher.open_gate()

    def _train(self) -> None:
        state, intake, publisher, orders = self._state, self._intake, self._publisher, self._orders
        heartbeat, retrier, lap = self._heartbeat, self._job.retrier, state.charts.stopwatch.lap
        idle_since = time.monotonic()
        while not (
            orders.run_is_over or retrier.stopping or self._checkpointer.revised or intake.fatal_error
        ):
            if orders.hold_back():
                if orders.paused:
                    self._rest()
                heartbeat.state, heartbeat.version = "paused", publisher.version
                continue
            batch = state.next_batch()  # from the segments that the intake has read
            lap("decode")
            if batch is not None:
                heartbeat.state = "replaying" if publisher.catching_up else "learning"
                state.update(batch)  # the trainer learns from it
                lap("update")
                if publisher.publish_if_due():
                    self._job.on_working()
                lap("publish")
                heartbeat.version, idle_since = publisher.version, time.monotonic()
            elif publisher.is_copying:
                if not intake.read():  # with more in the log, the GPU gets its next update first
                    publisher.publish_copied()
                lap("publish")
            else:
                publisher.before_waiting()
                self._job.on_idle()
                if not intake.read(READ_MS):
                    idle_s = time.monotonic() - idle_since
                    reason = self._unblock(idle_s)
                    heartbeat.state = reason if idle_s > 1 or heartbeat.state == "paused" else heartbeat.state
                lap("wait")
            self._tend()
            lap("checkpoint")

    def _tend(self) -> None:
        """Gives each part its turn at what it does now and then. Their threads' failures surface here."""
        self._publisher.tend()
        self._target.poll(self._state.record)
        self._checkpointer.collect()
        self._intake.reconcile_if_due()
        self._checkpointer.save_if_due()

    def _unblock(self, idle_s: float) -> str:
        """On an empty log, lifts any wait of the collectors that could last for ever. Returns the status."""
        intake, publisher = self._intake, self._publisher
        announcing = publisher.announcing  # read first, as a version may arrive just after Redis answers
        if (idle := intake.idle_state()) is None:
            return "learning"
        if publisher.catching_up:
            publisher.end_catching_up()
            return "learning"
        # A failover can take Redis back to any earlier state of this epoch, with the lease intact.
        if idle.produced != intake.ledger.seen or not idle.open:
            intake.reconcile()
            publisher.open_gate()
        self._checkpointer.note_idle(idle)
        if not announcing:
            publisher.republish_if_blocked(idle, idle_s)
        return intake.waiting_for(idle)

    def _rest(self) -> None:
        """Takes the place of an update while the run is paused."""
        with self._state.clock_stopped():
            self._job.retrier.sleep(REST_S)
            self._publisher.while_paused()
            self._checkpointer.while_paused()
            self._tend()

    def _conclude(self, run_state: str) -> None:
        """Closes the log, and takes what is left in it into a last checkpoint."""
        with contextlib.suppress(Stopped):  # without Redis there is still the store
            self._intake.await_last_segments()
            self._publisher.report({"gate": "closed"})
            self._intake.read_to_end()
            self._publisher.version_to_save()
        self._state.charts.add_row(self._intake.ledger, self._state.steps, force=True)
        last = self._checkpointer.save_last(run_state)
        with contextlib.suppress(Stopped, Deposed):
            self._publisher.report_end(run_state, last)
        log.info("Saved at update %s, %s steps.", f"{self._state.updates:,}", f"{self._state.steps:,}")


def threads(record: Record) -> int:
    """Returns how many threads torch gets.

    A small network gains nothing from threads. In lockstep their number must not vary with the host.
    """
    config, cores = record.config, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    large = any(
        image.encoder not in ("board", "tower") for net_spec in record.net_specs for image in net_spec.images
    )
    half = min(max(cores // 2, 1), 8)  # its threads spin, and would starve collectors beside it
    return config.learner.threads or (half if large and not config.staleness.lockstep else 1)
