"""The collector: take a credit, fetch its version, play a segment, push it."""

import logging
import math
import time

import numpy as np
import psutil

from mqrl.acting.rollout import Sampler
from mqrl.broker.queue import Credit
from mqrl.broker.versions import Version
from mqrl.envs.batch import EnvBatch
from mqrl.envs.make import make_batch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.errors import BadInput
from mqrl.run.actors import make_sampler
from mqrl.run.forward import await_graphs
from mqrl.run.queue_client import QueueClient
from mqrl.run.watchdog import Watchdog
from mqrl.run.worker import Heartbeat, Job, Outcome
from mqrl.wire.tensors import Tensors

log = logging.getLogger(__name__)


def run(job: Job) -> Outcome:
    watchdog = Watchdog(job.config.collector.step_timeout_s, job.retrier)
    with Heartbeat(job, "collector", lowest_slot=0) as heartbeat:
        if outcome := await_graphs(job, heartbeat):
            return outcome
        with watchdog.watching(interruptible=True):
            envs = make_batch(
                job.config, job.config.collector.envs, heartbeat.member.slot, on_progress=watchdog.progress
            )
        try:
            return Collector(job, heartbeat, envs, watchdog).collect()
        finally:
            with watchdog.watching():  # a simulator that has failed may also hang as it closes
                envs.close()


class Collector:
    def __init__(
        self, job: Job, heartbeat: Heartbeat, envs: EnvBatch | MultiAgentBatch, watchdog: Watchdog
    ) -> None:
        self.job, self.config, self.retrier = job, job.config, job.retrier
        self.heartbeat, self.envs, self.watchdog = heartbeat, envs, watchdog
        self.queue_client = QueueClient(job, heartbeat)
        self.player = self._begin(int(job.worker, 16))
        self.version: Version | None = None
        self.uses = 0  # segments made with that version
        self.timer_s = self.config.collector.segment_max_s
        self.last_steps, self.last_s = self.config.segment_size, self.timer_s

    def collect(self) -> Outcome:
        while not self.retrier.stopping and not self._worn_out():
            credit = self.queue_client.claim(self.last_steps, 1 + 2 * self.last_s, self.version, self.uses)
            if isinstance(credit, Outcome):
                return credit
            expires = time.monotonic() + (math.inf if credit.fresh_s is None else credit.fresh_s)
            if self._fetch(credit.version):
                self.heartbeat.state = "collecting, past a staleness limit" if credit.stale else "collecting"
                self.player.begin(credit.rank, credit.fleet)
                if arrays := self._play(expires):
                    self._push(arrays, credit)
                if self.player.failure:
                    raise self.player.failure
        return Outcome.AGAIN

    def _begin(self, nonce: int) -> Sampler:
        job, rng = self.job, np.random.default_rng([self.config.seed, self.heartbeat.member.slot, nonce])
        with self.watchdog.watching(interruptible=True):
            player = make_sampler(job.record, self.envs, rng, job.objects, job.retrier)
        if self.envs.count != self.config.collector.envs:
            raise BadInput(
                f"The vector environment here has {self.envs.count} copies, "
                f"and the run's has {self.config.collector.envs}."
            )
        return player

    def _fetch(self, version: Version) -> bool:
        if version == self.version:
            return True
        if (acting := self.queue_client.fetch(version)) is None:
            return False
        if self.version is None and self.config.staleness.lockstep:
            self.player = self._begin(version.update)  # seeds that are the same in every such run
        self.player.load(acting)
        self.version, self.uses, self.heartbeat.version = version, 0, version.number
        return True

    def _play(self, expires: float) -> Tensors | None:
        started, whole = time.monotonic(), self.config.turns  # a turn's segment is never cut short
        deadline = math.inf if whole else min(started + self.timer_s, expires)
        with self.watchdog.watching(interruptible=True):
            arrays = self.player.record(lambda: self.retrier.stopping or time.monotonic() >= deadline)
        self.last_s, self.uses = time.monotonic() - started, self.uses + 1
        return None if whole and self.retrier.stopping else arrays

    def _push(self, arrays: Tensors, credit: Credit) -> None:
        self.last_steps = self.job.record.schema.steps(arrays)
        turn = credit.rank if self.config.turns else self.heartbeat.member.slot
        self.queue_client.push(arrays, self.last_steps, credit.version, turn)
        rate = self.last_steps / max(self.last_s, 1e-6)
        self.heartbeat.rate += (0.3 if self.heartbeat.rate else 1.0) * (rate - self.heartbeat.rate)
        # A collector that is too slow for the fleet's pace sends shorter segments, until they arrive in time.
        longer_s = min(1.1 * self.timer_s, self.config.collector.segment_max_s)
        self.timer_s = self.last_s / 2 if self.queue_client.too_late else longer_s

    def _worn_out(self) -> bool:
        settings = self.config.collector
        if settings.recycle_episodes and self.player.episodes >= settings.recycle_episodes:
            log.info("Restarting after %d episodes.", self.player.episodes)
        elif settings.recycle_mb and self.uses and (used_mb := _family_memory_mb()) > settings.recycle_mb:
            log.info("Restarting at %.0f MB.", used_mb)
        else:
            return False
        return True


def _family_memory_mb() -> float:
    """With the environments' own processes."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        try:
            total += process.memory_info().rss
        except psutil.Error:
            continue
    return total / 1e6
