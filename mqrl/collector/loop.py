"""The collector: plays the user's environments, and sends their steps to the learner through Redis.

It claims a credit, which is permission to make one segment and names the version to make it with. It loads
that version, has its algorithm's `Sampler` play the segment, and pushes the segment onto the queue. Then it
claims the next credit.

A collector keeps nothing that the run needs, so it may be killed at any moment: the segment that it was
playing never reaches Redis, and its credit expires.
"""

import contextlib
import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import psutil

from mqrl.acting.rollout import Sampler
from mqrl.broker.queue import Credit
from mqrl.broker.versions import Version
from mqrl.collector.following import Follower, starting_config
from mqrl.envs.batch import EnvBatch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.envs.processes import ProcessAgents, ProcessCopies
from mqrl.envs.vector import VectorBatch
from mqrl.errors import BadInput
from mqrl.run.actors import make_envs, make_sampler
from mqrl.run.changes import Place
from mqrl.run.forward import await_graphs
from mqrl.run.queue_client import QueueClient
from mqrl.run.watchdog import Watchdog
from mqrl.run.worker import Heartbeat, Job, Outcome
from mqrl.training.host import usage
from mqrl.wire.demonstrations import MARK
from mqrl.wire.tensors import Tensors

log = logging.getLogger(__name__)

FIRST_PACE = 10_000  # the steps a second that a learner is taken to manage, until it has made an update
SPARE = 1.25


def run(job: Job) -> Outcome:
    """Joins the run, makes the environments, and collects until the run finishes or this process must end."""
    watchdog = Watchdog(job.config.collector.step_timeout_s, job.retrier)
    with Heartbeat(job, "collector", lowest_slot=0) as heartbeat:
        if outcome := await_graphs(job, heartbeat):
            return outcome
        with watchdog.watching(interruptible=True):
            count, record = job.config.collector.envs, replace(job.record, config=starting_config(job))
            envs = make_envs(record, count, heartbeat.member.slot, watchdog.progress, collecting=True)
        heartbeat.census = census_of(envs, heartbeat)
        try:
            return Collector(job, heartbeat, envs, watchdog).collect()
        finally:
            with watchdog.watching():  # a simulator that has failed may also hang as it closes
                envs.close()


class Collector:
    """The collector's loop. The watchdog ends the process if an environment hangs."""

    def __init__(
        self, job: Job, heartbeat: Heartbeat, envs: EnvBatch | MultiAgentBatch, watchdog: Watchdog
    ) -> None:
        self.job, self.config, self.retrier = job, job.config, job.retrier
        self.heartbeat, self.envs, self.watchdog = heartbeat, envs, watchdog
        self.queue_client, self.follower = QueueClient(job, heartbeat), Follower(job, envs.arguments)
        self.sampler = self._make_sampler(int(job.worker, 16))
        self.version: Version | None = None
        self.uses = 0  # how many segments have been made with that version
        self.time_limit_s = self.config.collector.segment_max_s
        self.needed = 0  # the collectors that should be at work at once
        self.playing_s = 0.0  # since the last push, as a step may outlast many credits
        self.last_steps, self.last_s = self.config.segment_size, self.time_limit_s

    def collect(self) -> Outcome:
        """Makes one segment for each credit. Returns FINISHED, or AGAIN if a fresh process is to go on."""
        while not self.retrier.stopping and not self._should_restart():
            if outcome := self.collect_segment():
                return outcome
        return Outcome.AGAIN

    def collect_segment(self) -> Outcome | None:
        """Waits for a credit, and makes its segment. An outcome means that this collector is to end."""
        ttl_s = 1 + 2 * self.last_s  # if this collector dies, its credit is freed after so long
        credit = self.queue_client.claim(self.last_steps, ttl_s, self.version, self.uses, self.needed)
        if isinstance(credit, Outcome):  # the run has finished, or its record has changed
            return credit
        expires = time.monotonic() + (math.inf if credit.fresh_s is None else credit.fresh_s)
        if self._load(credit.version):
            self.heartbeat.state = "collecting, past a staleness limit" if credit.stale else "collecting"
            self.needed = self._collectors_needed(credit)
            self.sampler.begin(credit.rank, credit.fleet, self.config.segment_steps_in(self.needed))
            if arrays := self._play(expires):
                self._push(arrays, credit)
            if self.sampler.failure:
                raise self.sampler.failure  # only now, so that the steps before it are not lost
        return None

    def _collectors_needed(self, credit: Credit) -> int:
        """Returns how many of the fleet the learner can use, if they are like this one.

        Only so many need credit at once. Shortening segments for the rest would only cost learning.
        """
        rate = self.heartbeat.rate
        return min(credit.fleet, math.ceil(SPARE * (credit.pace or FIRST_PACE) / rate)) if rate else 0

    def _make_sampler(self, nonce: int) -> Sampler:
        """Returns a sampler whose seeds follow from the run's seed, this collector's slot and `nonce`."""
        job, slot = self.job, self.heartbeat.member.slot
        rng = np.random.default_rng([self.config.seed, slot, nonce])
        with self.watchdog.watching(interruptible=True):
            sampler = make_sampler(
                job.record, self.envs, rng, job.objects, job.retrier, slot, self.watchdog.progress
            )
        if self.envs.count != self.config.collector.envs:
            raise BadInput(
                f"The vector environment here has {self.envs.count} copies, "
                f"and the run's has {self.config.collector.envs}."
            )
        return sampler

    def _load(self, version: Version) -> bool:
        """Loads the version into the sampler, unless it is there. Returns False if it cannot be fetched."""
        if version == self.version:
            return True
        if (acting := self.queue_client.fetch(version)) is None:
            return False
        if self.version is None and self.config.staleness.lockstep:
            self.sampler = self._make_sampler(version.update)  # seeded the same in every such run
        self.follower.follow(Place.of(acting), self.sampler)
        self.sampler.load(acting)
        self.version, self.uses, self.heartbeat.version = version, 0, version.number
        return True

    def _play(self, expires: float) -> Tensors | None:
        """Plays one segment. It is cut short by the time limit, a stop signal, or its version going stale."""
        started, whole = time.monotonic(), self.config.turns  # in turns, only whole segments count
        deadline = math.inf if whole else min(started + self.time_limit_s, expires)
        with self.watchdog.watching(interruptible=True):
            arrays = self.sampler.record(lambda: self.retrier.stopping or time.monotonic() >= deadline)
        self.last_s, self.uses = time.monotonic() - started, self.uses + 1
        self.playing_s += self.last_s
        return None if whole and self.retrier.stopping else arrays

    def _push(self, arrays: Tensors, credit: Credit) -> None:
        """Sends the segment, and then updates this collector's reported rate and its time limit."""
        self.last_steps = self.job.record.schema.steps(arrays)
        turn = credit.rank if self.config.turns else self.heartbeat.member.slot
        self.queue_client.push(arrays, self.last_steps, credit.version, turn)
        rate, self.playing_s = self.last_steps / max(self.playing_s, 1e-6), 0.0
        if MARK in arrays:  # a demonstration is never late, and says nothing of how fast a policy plays
            return
        self.heartbeat.rate += (0.3 if self.heartbeat.rate else 1.0) * (rate - self.heartbeat.rate)
        # A collector that is too slow for the fleet's pace sends shorter segments, until they arrive in time.
        longer_s = min(1.1 * self.time_limit_s, self.config.collector.segment_max_s)
        self.time_limit_s = self.last_s / 2 if self.queue_client.too_late else longer_s

    def _should_restart(self) -> bool:
        """Whether a `collector.recycle_*` limit is reached. Those are for simulators that leak or degrade."""
        settings = self.config.collector
        if settings.recycle_episodes and self.sampler.episodes >= settings.recycle_episodes:
            log.info("Restarting after %d episodes.", self.sampler.episodes)
        elif (
            settings.recycle_mb
            and self.uses
            and (used_mb := _memory_mb(settings.vector)) > settings.recycle_mb
        ):
            log.info("Restarting at %.0f MB.", used_mb)
        else:
            return False
        return True


def census_of(envs: EnvBatch | MultiAgentBatch, heartbeat: Heartbeat) -> Callable[[], tuple[int, float]]:
    """Returns a function that gives the number of copies alive, and of those that are stepping."""
    if isinstance(envs, ProcessCopies | ProcessAgents):
        return (envs if isinstance(envs, ProcessCopies) else envs.processes).census
    at_once = envs.count if isinstance(envs, VectorBatch) else 1
    return lambda: (envs.count, at_once * heartbeat.state.startswith("collecting"))


def _memory_mb(vector: str) -> float:
    """Returns the resident memory of this process and its children, which environments may have started."""
    if vector == "process":  # most of a copy's memory is its template's, and counts once
        return usage(os.getpid(), memory=True).memory / 1e6
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):  # it has just ended
            total += process.memory_info().rss
    return total / 1e6
