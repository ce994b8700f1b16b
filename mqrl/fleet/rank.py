"""The learner as one rank under torchrun, which takes the supervisor's place."""

import contextlib
import functools
import logging
import os
import select
import signal
import threading
import time
from typing import Any

import torch.distributed as dist

from mqrl.broker.registry import Replaced
from mqrl.errors import BadInput, MqrlError, Unavailable
from mqrl.fleet.endpoint import Endpoint, Source
from mqrl.fleet.launch import Watcher
from mqrl.fleet.location import RunLocation
from mqrl.fleet.membership import Home, RegistryUpdater, enter_home
from mqrl.fleet.spawn import new_supervisor_tag, new_worker
from mqrl.fleet.supervisor import stop_signals
from mqrl.fleet.torchrun import RankInfo, stop_launcher
from mqrl.fleet.trackers import Trackers
from mqrl.learner import loop as learner
from mqrl.learner.ranks.calls import Leader, dismiss, follow
from mqrl.learner.ranks.group import TIMEOUT, RankLost, TorchGroup
from mqrl.run.record import Record, describe, open_run
from mqrl.run.reports.status import Status, read_status_and_summary
from mqrl.run.retry import Retrier, Stopped
from mqrl.run.stored.code import with_shipped_code
from mqrl.run.worker import Outcome, open_job
from mqrl.store.layout import RunStore

log = logging.getLogger(__name__)

STOPPED = 128 + signal.SIGTERM  # not 0, so that torchrun restarts a group that it did not stop itself
POLL_S = 0.25

_STOP = "stop"  # a key in the group's store
_MENDED_BY_A_RESTART = (RankLost, Replaced, Unavailable)


def serve(rank_info: RankInfo, location: RunLocation, watch: Watcher | None, http: str | None) -> int:
    """Runs this rank, and returns its exit status, which is 0 once the run has finished."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python could not break into the wait for the others
    group = None
    if rank_info.size > 1:
        store, _, _ = next(dist.rendezvous("env://", timeout=TIMEOUT))
        group = TorchGroup(store, rank_info.rank, rank_info.size, one_host=rank_info.one_host)
    stop = _StopWatcher(group)
    if group and rank_info.rank:
        status, refusal = follow(group)
        if refusal and rank_info.first_on_host:
            raise BadInput(refusal)
        return status
    try:
        status = _lead(group, stop, location, watch, http)
    except Stopped:
        status = STOPPED
    except BadInput as error:
        _dismiss(group, error.exit_status, str(error))
        raise
    except MqrlError as error:
        # As under a supervisor. Followers are not dismissed, since they may be in the middle of an update.
        if not isinstance(error, _MENDED_BY_A_RESTART):
            stop_launcher()
        raise
    _dismiss(group, status)
    return status


class _StopWatcher:
    """Asks rank 0 to save and stop when any rank gets a signal, or loses its torchrun.

    The other ranks go on until it has saved. The HTTP endpoint and the trackers take this object for a
    supervisor.
    """

    def __init__(self, group: TorchGroup | None) -> None:
        self.retrier = Retrier()
        self.last_tick_at = time.monotonic()
        self.restarts = {"learner": int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))}
        self.workers: list[str] = []
        self.tag, self.hurried = new_supervisor_tag(), False
        self._group, self._parent = group, os.getppid()
        # A follower waits inside gloo, where no Python handler runs. The pipe hears of the signal at once.
        self._signalled, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in stop_signals():
            signal.signal(number, lambda *_: self.retrier.stop())
        threading.Thread(target=self._watch, name="stop-watcher", daemon=True).start()

    @property
    def stopping(self) -> bool:
        return self.retrier.stopping

    def living_by_role(self) -> dict[str, list[str]]:
        return {"learner": self.workers}

    def _watch(self) -> None:
        group = self._group
        with contextlib.suppress(dist.DistError):  # the store has gone, along with the first host's torchrun
            while not (select.select([self._signalled], [], [], POLL_S)[0] or os.getppid() != self._parent):
                self.last_tick_at = time.monotonic()
                if group and not group.rank and group.store.check([_STOP]):
                    break
            if group and group.rank:
                group.store.set(_STOP, "")
        self.retrier.stop()


def _lead(
    group: TorchGroup | None,
    stop: _StopWatcher,
    location: RunLocation,
    watch: Watcher | None,
    http: str | None,
) -> int:
    """Runs rank 0, which alone talks to Redis and the store, and returns its exit status."""
    make = (lambda job: Leader(group, job.record)) if group else learner.single_trainer
    with contextlib.ExitStack() as resources:
        http = http or os.environ.get("MQRL_HTTP")
        endpoint = resources.enter_context(Endpoint(http, stop)) if http else None
        # To exit would only use up torchrun's restarts, and so end the run in a long outage.
        stop.retrier.retry("Reaching the run", lambda: location.check("learner"))
        objects, record = stop.retrier.retry("The store", lambda: open_run(location.store, location.run))
        record = stop.retrier.retry("The store", functools.partial(with_shipped_code, objects, record))
        log.info("%s", describe(objects, record))
        home = stop.retrier.retry(
            "Reaching the run", lambda: _enter(resources, location, objects, record, stop)
        )
        ensure_server, broker = home.ensure_server, home.broker
        request = {"store": location.store.url, "run": objects.run, "redis": ensure_server(), "overrides": {}}

        def status() -> tuple[Status, dict[str, Any]]:
            return read_status_and_summary(objects, record, broker)

        trackers = resources.enter_context(Trackers(stop, objects, broker, record.config.track, learns=True))

        def tick() -> None:
            ensure_server()
            if home.membership.is_refused:
                stop.retrier.stop()
            trackers.follow(record.config.track)
            if watch:
                watch(record, *status())

        if endpoint:
            endpoint.source = Source.of(objects, broker, status)
        resources.callback(RegistryUpdater(broker, list, tick).close)
        while not stop.stopping:  # new settings need new trainers, but no new processes
            stop.workers = [new_worker()]
            job = open_job("learner", {**request, "worker": stop.workers[0]}, stop.retrier, lambda: None)
            record = job.record
            with contextlib.closing(job.broker):
                if learner.run(job, make) is Outcome.FINISHED:
                    log.info("The run %r has finished.", objects.run)
                    return 0
        home.membership.check()
    return STOPPED


def _enter(
    resources: contextlib.ExitStack,
    location: RunLocation,
    objects: RunStore,
    record: Record,
    stop: _StopWatcher,
) -> Home:
    """Joins the run's Redis. An attempt that fails leaves nothing open."""
    with contextlib.ExitStack() as attempt:
        home = enter_home(attempt, location, objects, record, stop.retrier.sleep, learns=True)
        resources.enter_context(attempt.pop_all())
    return home


def _dismiss(group: TorchGroup | None, status: int, refusal: str | None = None) -> None:
    """Tells the other ranks to exit with `status`, if they can still be reached."""
    if group:
        with contextlib.suppress(RankLost):
            dismiss(group, status, refusal)
