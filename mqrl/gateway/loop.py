"""The gateway: answers outside simulators, and sends their steps on as a collector would.

One thread reads requests and answers them in batches. Training steps are recorded under a credit. When that
is full or its time is up, a background thread pushes the steps and claims the next.
"""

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
from mqrl.gateway.background import BackgroundIO, Exchange, Exchanged, NewVersion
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

READ_S = 0.002  # the longest that requests are read before those that were read are answered
GATHER_S, NAP_S = (
    0.002,
    0.0003,
)  # the longest that requests wait for more to batch with, and one sleep of that
STRAGGLERS_S = 0.005  # clients are kept waiting so long for a full credit's last rewards
OVERTIME_S = 0.5  # an expired credit waits so long for its last rewards, if that keeps nobody waiting
FAREWELL_S = 1.0  # clients are told for so long that the run has finished
SWEEP_S = 0.25
MAX_EPISODES_A_COLUMN = 4  # with more, each gets too few steps in a row
CUT_OFF = "waiting for Redis or the store"


def run(job: Job) -> Outcome:
    return serve(job, Endpoint.of())


def serve(job: Job, endpoint: Endpoint) -> Outcome:
    """Listens on the endpoint, and serves until the run finishes or this process must stop or start again."""
    config = job.config
    if job.record.algorithm.gateway_obstacle() or not isinstance(job.record.schema, TrajectorySchema):
        obstacle = (
            job.record.algorithm.gateway_obstacle() or "it has several agents, and a gateway serves one"
        )
        raise BadInput(f"The run {job.objects.run!r} takes no gateway: {obstacle}.")
    require_fit(config, job.record.spec)
    heartbeat, max_bytes = Heartbeat(job, "gateway", lowest_slot=0), int(config.gateway.max_request_mb * 1e6)
    with listening(endpoint, max_bytes, retry_s=3.0) as router, contextlib.ExitStack() as resources:
        with answering_busy(router, lambda: CUT_OFF if job.retrier.problems else heartbeat.state):
            if outcome := await_graphs(job, resources.enter_context(heartbeat)):
                return outcome
        gateway = Gateway(job, job.record.schema, heartbeat, router)
        log.info("The gateway listens on %s.", endpoint)
        job.on_working()
        return gateway.serve()


class Gateway:
    """The loop that connects the socket, the request batcher and the background thread."""

    def __init__(self, job: Job, schema: TrajectorySchema, heartbeat: Heartbeat, router: Router) -> None:
        self.job, self.config, self.heartbeat, self.router = job, job.config, heartbeat, router
        rng = np.random.default_rng([self.config.seed, heartbeat.member.slot, int(job.worker, 16)])
        self.actors = Actors(*(make_actor(job.record, rng, job.objects, long_lived=True) for _ in range(2)))
        self.batcher = RequestBatcher(self.config, schema, self.actors, router.send)
        self.background = BackgroundIO(job, heartbeat)
        self.exchanging = self.warned = False
        self.timer_s = self.last_s = self.config.collector.segment_max_s
        self.last_steps = self.config.segment_size
        self.began_at = self.sweep_at = time.monotonic()
        self.poller = zmq.Poller()
        for source in (router.socket, self.background.ready_fd):
            self.poller.register(source, zmq.POLLIN)
        heartbeat.state = "waiting for clients"

    def serve(self) -> Outcome:
        outcome = None
        try:
            with contextlib.suppress(Stopped):
                while not (outcome or self.job.retrier.stopping):
                    outcome = self._poll()
        finally:
            self.background.close(self._segments())
        if outcome is Outcome.FINISHED or (outcome is None and self._has_finished()):
            self._announce_finish()
        return outcome or Outcome.AGAIN

    def _poll(self) -> Outcome | None:
        """Takes what has come from clients and the background thread, and answers what can be answered."""
        for source, _ in self.poller.poll(5 if self.batcher.has_waiting else 50):
            if source is self.router.socket:
                self._receive()
                self._gather()
            elif isinstance(event := self.background.next_event(), Outcome):
                return event
            elif isinstance(event, NewVersion):
                self._follow(event.number, event.acting)
            else:
                self._finish_exchange(event)
        now = time.monotonic()
        self.batcher.answer(now, self._reason)
        if not self.exchanging and self._exchange_is_due(now):
            self._start_exchange(now)
        if now >= self.sweep_at:
            self.sweep_at = now + SWEEP_S
            self.batcher.sweep(now)
        return None

    def _receive(self) -> int:
        """Hands queued requests to the batcher, and returns how many there were."""
        now = time.monotonic()
        until, count = now + READ_S, 0
        while now < until and (received := self.router.receive()):
            self.batcher.accept(*received, now)
            now, count = time.monotonic(), count + 1
        return count

    def _gather(self) -> None:
        """Waits briefly for more requests while many clients are active.

        A pass of the network costs as much as ten requests, so it pays to share one. This sleeps, since a
        poll would wake for each request.
        """
        until = time.monotonic() + GATHER_S
        while self.batcher.expects_more and time.monotonic() < until:
            time.sleep(NAP_S)
            if not self._receive():
                return

    def _exchange_is_due(self, now: float) -> bool:
        """Whether to push the recorded steps, or to claim a credit.

        A credit is claimed only when a client needs one, so an idle gateway keeps none from the fleet.
        """
        batcher, credit = self.batcher, self.batcher.credit
        if credit is None:
            return batcher.wanted_since < math.inf or (now >= self.sweep_at and batcher.recorder.has_steps)
        if not credit.closed and now < credit.deadline:
            return False
        return not credit.unanswered or now >= min(
            batcher.wanted_since + STRAGGLERS_S, credit.deadline + OVERTIME_S
        )

    def _start_exchange(self, now: float) -> None:
        """Gives up the held credit, and has the background thread push its steps and claim the next.

        The pushes come first, since Redis counts one credit a worker, and any push gives that back.
        """
        batcher, heartbeat = self.batcher, self.heartbeat
        if credit := batcher.credit:
            batcher.credit, self.last_s = None, now - self.began_at
            self.last_steps = credit.actions or self.last_steps
            self._warn_if_crowded()
            rate = credit.actions / max(self.last_s, 1e-6)
            heartbeat.rate += (0.3 if heartbeat.rate else 1.0) * (rate - heartbeat.rate)
        claim = (self.last_steps, 1 + 2 * self.last_s) if batcher.wanted_since < math.inf else None
        self.background.submit(Exchange(self._segments(), claim))
        self.exchanging = True

    def _warn_if_crowded(self) -> None:
        episodes, envs = self.batcher.episodes.open, self.config.collector.envs
        if not self.warned and len(episodes) > MAX_EPISODES_A_COLUMN * envs and not self.config.replay:
            count = sum(each.train and each.heard_at >= self.began_at for each in episodes.values())
            if count > MAX_EPISODES_A_COLUMN * envs:
                self.warned = True
                log.warning(
                    "%d episodes share segments of collector.envs = %d, so each gets few steps in a row, "
                    "and learning suffers. Raise collector.envs and algo.batch_steps.",
                    count,
                    envs,
                )

    def _segments(self) -> list[tuple[Version, Tensors]]:
        """Takes the recorded steps as segments, with whatever the actor adds to them."""
        segments = self.batcher.recorder.take()
        for _, arrays in segments:
            self.actors.recording.annotate(arrays)
        return segments

    def _finish_exchange(self, done: Exchanged) -> None:
        self.exchanging = False
        # As in a collector, clients that are too slow for the fleet's pace get shorter segments.
        if done.too_late:
            self.timer_s = max(self.last_s / 2, STRAGGLERS_S)
        elif done.too_late is not None:
            self.timer_s = min(1.1 * self.timer_s, self.config.collector.segment_max_s)
        if done.credit:
            self._begin(done.credit, done.acting)
        else:
            self.heartbeat.state = "waiting for clients"

    def _begin(self, credit: Credit, acting: Tensors | None) -> None:
        self.actors.begin(acting)
        if acting:
            self._follow(credit.version.number, acting)
        self.began_at = time.monotonic()
        lasts_s = min(self.timer_s, math.inf if credit.fresh_s is None else credit.fresh_s)
        self.batcher.begin(HeldCredit(credit.version, self.config.segment_size, self.began_at + lasts_s))
        self.heartbeat.state = "collecting, past a staleness limit" if credit.stale else "collecting"

    def _follow(self, number: int, acting: Tensors) -> None:
        self.actors.follow(number, acting)
        self.heartbeat.version = number

    def _reason(self) -> str:
        """Says what waiting clients wait for."""
        if self.job.retrier.problems:
            return CUT_OFF
        state = self.heartbeat.state
        if state.startswith("collecting") or state == "waiting for clients":
            return "waiting for a learner" if self.actors.latest_number is None else "waiting for credit"
        return state

    def _has_finished(self) -> bool:
        """Asks Redis whether the run has finished. A supervisor may stop the gateway before it hears."""
        with contextlib.suppress(Unavailable):
            return not self.job.retrier.problems and read_view(self.job.broker).finished(
                self.job.record.revision
            )
        return False

    def _announce_finish(self) -> None:
        self.batcher.finish()
        until = time.monotonic() + (FAREWELL_S if self.batcher.has_clients else 0)
        while (left_s := until - time.monotonic()) > 0:
            if self.router.socket.poll(math.ceil(1000 * left_s)):
                self._receive()
