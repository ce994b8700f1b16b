"""The collector: take a credit, fetch its version, play a segment, push it."""

import logging
import math
import time

import numpy as np
import psutil

from mqrl.acting.player import Player
from mqrl.broker.producer import Credit
from mqrl.broker.versions import Version
from mqrl.envs.batch import EnvBatch
from mqrl.envs.make import make_batch
from mqrl.envs.table import Tables
from mqrl.errors import BadInput
from mqrl.roles.courier import Courier
from mqrl.roles.forwards import await_graphs
from mqrl.roles.players import make_player
from mqrl.roles.watchdog import Watchdog
from mqrl.roles.worker import Job, Outcome, Presence
from mqrl.wire.tensors import Tensors

log = logging.getLogger(__name__)


def run(job: Job) -> Outcome:
    watchdog = Watchdog(job.config.collector.step_timeout_s, job.patience)
    with Presence(job, "collector", lowest_slot=0) as presence:
        if outcome := await_graphs(job, presence):
            return outcome
        with watchdog.watching(interruptible=True):
            envs = make_batch(
                job.config, job.config.collector.envs, presence.member.slot, on_progress=watchdog.progress
            )
        try:
            return Collector(job, presence, envs, watchdog).collect()
        finally:
            with watchdog.watching():  # a simulator that has failed may also hang as it closes
                envs.close()


class Collector:
    def __init__(self, job: Job, presence: Presence, envs: EnvBatch | Tables, watchdog: Watchdog) -> None:
        self.job, self.config, self.patience = job, job.config, job.patience
        self.presence, self.envs, self.watchdog = presence, envs, watchdog
        self.courier = Courier(job, presence)
        self.player = self._begin(int(job.worker, 16))
        self.version: Version | None = None
        self.uses = 0  # segments made with that version
        self.timer_s = self.config.collector.segment_max_s
        self.last_steps, self.last_s = self.config.segment_size, self.timer_s

    def collect(self) -> Outcome:
        while not self.patience.stopping and not self._worn_out():
            credit = self.courier.claim(self.last_steps, 1 + 2 * self.last_s, self.version, self.uses)
            if isinstance(credit, Outcome):
                return credit
            expires = time.monotonic() + (math.inf if credit.fresh_s is None else credit.fresh_s)
            if self._fetch(credit.version):
                self.presence.state = "collecting, past a staleness limit" if credit.stale else "collecting"
                self.player.begin(credit.rank, credit.fleet)
                if arrays := self._play(expires):
                    self._push(arrays, credit)
                if self.player.failure:
                    raise self.player.failure
        return Outcome.AGAIN

    def _begin(self, nonce: int) -> Player:
        job, rng = self.job, np.random.default_rng([self.config.seed, self.presence.member.slot, nonce])
        with self.watchdog.watching(interruptible=True):
            player = make_player(job.record, self.envs, rng, job.objects, job.patience)
        if self.envs.count != self.config.collector.envs:
            raise BadInput(
                f"The vector environment here has {self.envs.count} copies, "
                f"and the run's has {self.config.collector.envs}."
            )
        return player

    def _fetch(self, version: Version) -> bool:
        if version == self.version:
            return True
        if (acting := self.courier.fetch(version)) is None:
            return False
        if self.version is None and self.config.staleness.lockstep:
            self.player = self._begin(version.update)  # seeds that are the same in every such run
        self.player.load(acting)
        self.version, self.uses, self.presence.version = version, 0, version.number
        return True

    def _play(self, expires: float) -> Tensors | None:
        started, whole = time.monotonic(), self.config.turns  # a turn's segment is never cut short
        deadline = math.inf if whole else min(started + self.timer_s, expires)
        with self.watchdog.watching(interruptible=True):
            arrays = self.player.record(lambda: self.patience.stopping or time.monotonic() >= deadline)
        self.last_s, self.uses = time.monotonic() - started, self.uses + 1
        return None if whole and self.patience.stopping else arrays

    def _push(self, arrays: Tensors, credit: Credit) -> None:
        self.last_steps = self.job.record.form.steps(arrays)
        turn = credit.rank if self.config.turns else self.presence.member.slot
        self.courier.push(arrays, self.last_steps, credit.version, turn)
        rate = self.last_steps / max(self.last_s, 1e-6)
        self.presence.rate += (0.3 if self.presence.rate else 1.0) * (rate - self.presence.rate)
        # A collector that is too slow for the fleet's pace sends shorter segments, until they arrive in time.
        longer_s = min(1.1 * self.timer_s, self.config.collector.segment_max_s)
        self.timer_s = self.last_s / 2 if self.courier.too_late else longer_s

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
