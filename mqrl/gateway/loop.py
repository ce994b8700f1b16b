"""The gateway: answer outside simulators, and send their steps on as a collector would."""

import contextlib
import logging
import math
import time

import numpy as np
import zmq

from mqrl.broker.queue import Credit
from mqrl.broker.versions import Version
from mqrl.broker.view import read_view
from mqrl.errors import BadInput, Unavailable
from mqrl.gateway.background import BackgroundIO, Done, Exchange, Newer
from mqrl.gateway.batcher import Actors, RequestBatcher
from mqrl.gateway.endpoint import Endpoint
from mqrl.gateway.episodes import HeldCredit
from mqrl.gateway.listener import Router, answering_busy, listening
from mqrl.gateway.protocol import require_fit
from mqrl.run.actors import make_actor
from mqrl.run.forward import await_graphs
from mqrl.run.retry import Stopped
from mqrl.run.worker import Heartbeat, Job, Outcome
from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import TrajectorySchema

log = logging.getLogger(__name__)

TURN_S = 0.002  # of reading requests, before those that were read are answered
GATHER_S, NAP_S = 0.002, 0.0003
STRAGGLERS_S = 0.005  # for which clients are kept waiting, so that a full draft gets its last rewards
OVERTIME_S = 0.5  # the same, for a draft whose time is up and that keeps nobody waiting
FAREWELL_S = 1.0
SWEEP_S = 0.25
CROWD = 4  # episodes to a column
CUT_OFF = "waiting for Redis or the store"


def run(job: Job) -> Outcome:
    return serve(job, Endpoint.of())


def serve(job: Job, door: Endpoint) -> Outcome:
    config = job.config
    if job.record.algorithm.gateway_obstacle() or not isinstance(job.record.schema, TrajectorySchema):
        obstacle = (
            job.record.algorithm.gateway_obstacle() or "it has several agents, and a gateway serves one"
        )
        raise BadInput(f"The run {job.objects.run!r} takes no gateway: {obstacle}.")
    require_fit(config, job.record.spec)
    heartbeat, max_bytes = Heartbeat(job, "gateway", lowest_slot=0), int(config.gateway.max_request_mb * 1e6)
    with listening(door, max_bytes, patience_s=3.0) as router, contextlib.ExitStack() as resources:
        with answering_busy(router, lambda: CUT_OFF if job.retrier.problems else heartbeat.state):
            if outcome := await_graphs(job, resources.enter_context(heartbeat)):
                return outcome
        gateway = Gateway(job, job.record.schema, heartbeat, router)
        log.info("The gateway listens on %s.", door)
        job.on_working()
        return gateway.serve()


class Gateway:
    def __init__(self, job: Job, schema: TrajectorySchema, heartbeat: Heartbeat, router: Router) -> None:
        self.job, self.config, self.heartbeat, self.router = job, job.config, heartbeat, router
        rng = np.random.default_rng([self.config.seed, heartbeat.member.slot, int(job.worker, 16)])
        self.players = Actors(*(make_actor(job.record, rng, job.objects, long_lived=True) for _ in range(2)))
        self.desk = RequestBatcher(self.config, schema, self.players, router.send)
        self.errands = BackgroundIO(job, heartbeat)
        self.on_errand = self.warned = False
        self.timer_s = self.last_s = self.config.collector.segment_max_s
        self.last_steps = self.config.segment_size
        self.began_at = self.sweep_at = time.monotonic()
        self.poller = zmq.Poller()
        for source in (router.socket, self.errands.bell):
            self.poller.register(source, zmq.POLLIN)
        heartbeat.state = "waiting for clients"

    def serve(self) -> Outcome:
        outcome = None
        try:
            with contextlib.suppress(Stopped):
                while not (outcome or self.job.retrier.stopping):
                    outcome = self._turn()
        finally:
            self.errands.close(self._segments())
        if outcome is Outcome.FINISHED or (outcome is None and self._has_finished()):
            self._say_farewell()
        return outcome or Outcome.AGAIN

    def _turn(self) -> Outcome | None:
        for source, _ in self.poller.poll(5 if self.desk.has_waiting else 50):
            if source is self.router.socket:
                self._receive()
                self._gather()
            elif isinstance(news := self.errands.news(), Outcome):
                return news
            elif isinstance(news, Newer):
                self._follow(news.number, news.acting)
            else:
                self._conclude(news)
        now = time.monotonic()
        self.desk.answer(now, self._reason)
        if not self.on_errand and self._is_due(now):
            self._hand_over(now)
        if now >= self.sweep_at:
            self.sweep_at = now + SWEEP_S
            self.desk.sweep(now)
        return None

    def _receive(self) -> int:
        now = time.monotonic()
        until, count = now + TURN_S, 0
        while now < until and (received := self.router.receive()):
            self.desk.accept(*received, now)
            now, count = time.monotonic(), count + 1
        return count

    def _gather(self) -> None:
        """A pass of the network costs as much as ten requests, so in a crowd the first wait for others.

        It sleeps, since a poll would wake for each of them.
        """
        until = time.monotonic() + GATHER_S
        while self.desk.expects_more and time.monotonic() < until:
            time.sleep(NAP_S)
            if not self._receive():
                return

    def _is_due(self, now: float) -> bool:
        """A credit is taken only when a client needs one, so an idle gateway keeps none from the fleet."""
        desk, draft = self.desk, self.desk.credit
        if draft is None:
            return desk.wanted_since < math.inf or (now >= self.sweep_at and desk.recorder.has_steps)
        if not draft.closed and now < draft.deadline:
            return False
        return not draft.unanswered or now >= min(
            desk.wanted_since + STRAGGLERS_S, draft.deadline + OVERTIME_S
        )

    def _hand_over(self, now: float) -> None:
        """Pushes come before the claim, as Redis counts one credit a worker, and any push gives it back."""
        desk, heartbeat = self.desk, self.heartbeat
        if draft := desk.credit:
            desk.credit, self.last_s = None, now - self.began_at
            self.last_steps = draft.actions or self.last_steps
            self._warn_of_a_crowd()
            rate = draft.actions / max(self.last_s, 1e-6)
            heartbeat.rate += (0.3 if heartbeat.rate else 1.0) * (rate - heartbeat.rate)
        claim = (self.last_steps, 1 + 2 * self.last_s) if desk.wanted_since < math.inf else None
        self.errands.give(Exchange(self._segments(), claim))
        self.on_errand = True

    def _warn_of_a_crowd(self) -> None:
        episodes, envs = self.desk.episodes.open, self.config.collector.envs
        if not self.warned and len(episodes) > CROWD * envs and not self.config.replay:
            count = sum(each.train and each.heard_at >= self.began_at for each in episodes.values())
            if count > CROWD * envs:
                self.warned = True
                log.warning(
                    "%d episodes share segments of collector.envs = %d, so each gets few steps in a row, "
                    "and learning suffers. Raise collector.envs and algo.batch_steps.",
                    count,
                    envs,
                )

    def _segments(self) -> list[tuple[Version, Tensors]]:
        segments = self.desk.recorder.take()
        for _, arrays in segments:
            self.players.recording.annotate(arrays)
        return segments

    def _conclude(self, done: Done) -> None:
        self.on_errand = False
        # As in a collector, clients too slow for the fleet's pace get shorter drafts.
        if done.too_late:
            self.timer_s = max(self.last_s / 2, STRAGGLERS_S)
        elif done.too_late is not None:
            self.timer_s = min(1.1 * self.timer_s, self.config.collector.segment_max_s)
        if done.credit:
            self._begin(done.credit, done.acting)
        else:
            self.heartbeat.state = "waiting for clients"

    def _begin(self, credit: Credit, acting: Tensors | None) -> None:
        self.players.begin(acting)
        if acting:
            self._follow(credit.version.number, acting)
        self.began_at = time.monotonic()
        lasts_s = min(self.timer_s, math.inf if credit.fresh_s is None else credit.fresh_s)
        self.desk.begin(HeldCredit(credit.version, self.config.segment_size, self.began_at + lasts_s))
        self.heartbeat.state = "collecting, past a staleness limit" if credit.stale else "collecting"

    def _follow(self, number: int, acting: Tensors) -> None:
        self.players.follow(number, acting)
        self.heartbeat.version = number

    def _reason(self) -> str:
        if self.job.retrier.problems:
            return CUT_OFF
        state = self.heartbeat.state
        if state.startswith("collecting") or state == "waiting for clients":
            return "waiting for a learner" if self.players.newest is None else "waiting for credit"
        return state

    def _has_finished(self) -> bool:
        """A supervisor that has seen the learner finish stops the gateway before that can see it."""
        with contextlib.suppress(Unavailable):
            return not self.job.retrier.problems and read_view(self.job.broker).finished(
                self.job.record.revision
            )
        return False

    def _say_farewell(self) -> None:
        self.desk.finish()
        until = time.monotonic() + (FAREWELL_S if self.desk.has_clients else 0)
        while (left_s := until - time.monotonic()) > 0:
            if self.router.socket.poll(math.ceil(1000 * left_s)):
                self._receive()
