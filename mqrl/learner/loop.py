"""The learner: read the log, update, publish, checkpoint."""

import contextlib
import logging
import os
import time
from collections.abc import Callable

import torch

from mqrl.broker.connection import Deposed
from mqrl.errors import MqrlError
from mqrl.learner.exporter import exporting
from mqrl.learner.orders import Steering
from mqrl.learner.recovery import take_over
from mqrl.learner.state import Learning
from mqrl.learner.tenure import Tenure
from mqrl.run.actors import make_trainer
from mqrl.run.record import Record
from mqrl.run.retry import Stopped
from mqrl.run.worker import Heartbeat, Job, Outcome
from mqrl.training.gpu.device import announce_device, explaining_memory
from mqrl.training.host import usable_cores
from mqrl.training.interface import Trainable

log = logging.getLogger(__name__)

READ_MS = 20
STANDBY_TURN_S = 2.0


def alone(job: Job) -> Trainable:
    return make_trainer(job.record, job.objects, job.retrier)


def run(job: Job, make: Callable[[Job], Trainable] = alone) -> Outcome:
    with Heartbeat(job, "learner") as heartbeat, explaining_memory(job.config):
        torch.set_num_threads(threads(job.record))
        # Built before the lease is taken, so that a standby is ready at once.
        learning = Learning(job.record, job.objects, make(job), job.retrier)
        learning.device = announce_device(job.config.learner.device)
        while True:
            heartbeat.state, heartbeat.lease = "standby", None
            try:
                tenure = take_over(
                    learning, job.broker, job.worker, lambda lease: setattr(heartbeat, "lease", lease)
                )
                if isinstance(tenure, str):
                    return Outcome.FINISHED if tenure == "finished" else Outcome.AGAIN
                with contextlib.closing(tenure), exporting(job):
                    return _lead(job, heartbeat, learning, tenure)
            except Deposed as error:
                log.warning("No longer leading the run: %s.", error)
            if heartbeat.gave_way:  # it must not take the lease straight back
                heartbeat.state, heartbeat.lease, heartbeat.gave_way = "waiting for the store", None, False
                job.retrier.sleep(STANDBY_TURN_S)
                job.retrier.retry("The store", job.objects.store.check)


def _lead(job: Job, heartbeat: Heartbeat, learning: Learning, tenure: Tenure) -> Outcome:
    intake, lap = learning.intake, learning.charts.stopwatch.lap
    with contextlib.suppress(Stopped), Steering(learning, tenure) as steering:
        tenure.open()
        idle_since = time.monotonic()
        while not (steering.run_is_over or job.retrier.stopping or tenure.revised or intake.hopeless):
            if steering.holds_back():
                heartbeat.state, heartbeat.version = "paused", tenure.version
                continue
            batch = learning.next_batch()
            lap("decode")
            if batch is not None:
                heartbeat.state = "replaying" if tenure.replaying else "learning"
                learning.update(batch)
                lap("update")
                if tenure.publish_if_due():
                    job.on_working()
                lap("publish")
                heartbeat.version, idle_since = tenure.version, time.monotonic()
            elif tenure.owes_a_version:
                if not intake.read():  # with more in the log, the GPU gets its next update first
                    tenure.publish_copied()
                lap("publish")
            else:
                tenure.caught_up()
                if not intake.read(READ_MS):
                    idle_s = time.monotonic() - idle_since
                    reason = tenure.starving(idle_s)
                    heartbeat.state = reason if idle_s > 1 or heartbeat.state == "paused" else heartbeat.state
                lap("wait")
            tenure.checkpoint_if_due()
            lap("checkpoint")
    heartbeat.state = "saving"
    finished = tenure.conclude()
    if intake.hopeless:
        raise MqrlError(intake.hopeless)
    return Outcome.FINISHED if finished else Outcome.AGAIN


def threads(record: Record) -> int:
    """A small network gains nothing from threads. In lockstep their number must not vary with the host."""
    config, cores = record.config, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    large = any(
        image.encoder not in ("board", "tower") for net_spec in record.net_specs for image in net_spec.images
    )
    half = min(max(cores // 2, 1), 8)  # its threads spin, and would starve collectors beside it
    return config.learner.threads or (half if large and not config.staleness.lockstep else 1)
