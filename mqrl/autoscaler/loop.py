"""The autoscaler's loop: reads how long the learner waits for data, and announces a count of collectors."""

import contextlib
import json
import logging
import math
import time
from collections.abc import Mapping
from typing import Any

from mqrl.autoscaler.sizing import Limits, Reading, Sizer
from mqrl.broker.connection import Broker
from mqrl.broker.steering import Host, announce_count, announce_order, look_at_scale, read_hosts, resign
from mqrl.broker.view import View, read_view
from mqrl.config.settings import Config
from mqrl.errors import MqrlError
from mqrl.run.stored.orders import ScaleOrders, configured, unscalable
from mqrl.run.worker import Heartbeat, Job, Outcome
from mqrl.store.layout import RunStore

log = logging.getLogger(__name__)

TICK_S = 1.0


def run(job: Job) -> Outcome:
    """Runs the autoscaler as a role of its own, until the run finishes or its settings change."""
    autoscaler = Autoscaler(job.objects, job.broker, job.worker)
    logged: int | None = -1
    with Heartbeat(job, "autoscaler") as heartbeat, contextlib.closing(autoscaler):
        while True:
            heartbeat.check()
            view = job.retrier.retry("Redis", lambda: autoscaler.tick(job.config, job.record.revision))
            if view.finished(job.record.revision):
                return Outcome.FINISHED
            if job.is_outdated(view):
                return Outcome.AGAIN
            job.on_working()
            count, reason = autoscaler.decision or (None, "")
            heartbeat.state = "standby" if count is None else "scaling"
            if count is None and logged is not None:
                log.info("Another autoscaler is at work. Standing by.")
            elif count != logged:
                log.info("Asking for %d collector%s. %s", count, "" if count == 1 else "s", reason)
            logged = count
            job.retrier.sleep(TICK_S)


class Autoscaler:
    """Decides and announces the count. Any number may run: one holds the lease, and the others stand by."""

    def __init__(self, objects: RunStore, broker: Broker, token: str) -> None:
        self.decision: tuple[int, str] | None = None  # the count and its reason; None as a standby
        self._broker, self._token = broker, token
        self._orders = ScaleOrders(objects)
        self._sizer: Sizer | None = None
        self._last_count: int | None = None  # the last count in Redis, which may forget it
        self._finished = False

    def tick(self, config: Config, revision: int) -> View:
        """Takes one reading and announces the count that follows. Returns the view that it read."""
        broker = self._broker
        scale = look_at_scale(broker)
        if (order := self._orders.newest(scale)) != scale.order:
            announce_order(broker, order)
        view = read_view(broker)
        self._last_count = self._last_count if scale.collectors is None else scale.collectors
        self._finished = view.finished(revision)
        if self._finished:
            return view
        if order.override is not None and not unscalable(config):
            # Within the limits, as this is where it goes on from once the count is handed back.
            self._sizer = Sizer(_limits(config), order.override)
            decision = self._sizer.count, self._sizer.reason
        else:
            decision = unscalable(config) or self._size(config, view)
        self.decision = decision if announce_count(broker, self._token, *decision) else None
        if self.decision is None:
            self._sizer = None
        return view

    def close(self) -> None:
        """Gives up the lease, so that a standby takes over at once.

        A finished run's count is dropped, so that it starts from its hosts' own counts if it is resumed.
        """
        with contextlib.suppress(MqrlError):
            resign(self._broker, self._token, keep_count=not self._finished)

    def _size(self, config: Config, view: View) -> tuple[int, str]:
        """Returns the configured count, or else the sizer's, with its reason."""
        if decision := configured(config):
            self._sizer = None
            return decision
        hosts = read_hosts(self._broker)
        now, limits = reading(view, hosts, time.monotonic(), config.collector.envs), _limits(config)
        if self._sizer is None or self._sizer.limits != limits:
            present = max(sum(host.count for host in hosts.values()), math.ceil(now.collectors))
            self._sizer = Sizer(limits, self._last_count or present)
        self._sizer.observe(now)
        return self._sizer.count, self._sizer.reason


def _limits(config: Config) -> Limits:
    most, why = config.most_collectors
    return Limits(min(config.autoscale.min, most), most, why, config.collector.envs)


def reading(view: View, hosts: Mapping[str, Host], at_s: float, copies: int) -> Reading:
    """Condenses what Redis holds about the run into the numbers that the sizer needs.

    `copies` is the number that each collector should have.
    """
    collectors = [
        about
        for about in view.workers.values()
        if about.get("role") == "collector" and about.get("state") != "starting"
    ]
    started = sum(
        _number(about, "copies", copies) / copies if "copies" in about else 1 for about in collectors
    )
    if halted := _halted(view):
        return Reading(at_s, halted, started)
    summary = json.loads(view.state["summary"])
    at_work = [about for about in collectors if about.get("state") != "blocked"]
    paces = [(rate, _number(c, "waiting", 1.0)) for c in at_work if (rate := _number(c, "rate", 1e12))]
    total = sum(rate for rate, _ in paces)
    produced, batch = view.tally.get("produced", 0), int(view.state["batch"])
    shares, queued = int(view.state["shares"]), produced - int(view.state["settled"])
    whole_generation = summary["held"]["segments"] + view.unread_entries >= shares
    shared = any(host.weight for host in hosts.values())
    return Reading(
        at_s,
        collectors=started,
        rate=total / len(paces) if paces else 0.0,
        waiting=sum(rate * waiting for rate, waiting in paces) / total if paces else 0.0,
        starving=summary["waiting"],
        fed=whole_generation if shares else queued + int(view.state["surplus"]) >= batch,
        updates=summary["updates"],
        segments=view.tally.get("entries", 0),
        produced=produced,
        wasted=sum(summary["steps"][fate] for fate in ("dropped", "quarantined", "lost")),
        credit_steps=(int(view.state["run_ahead"]) + 1) * batch,
        useful=int(view.state["useful"]),
        shares=shares,
        capacity=sum(max(host.room, host.count) for host in hosts.values()) if shared else None,
    )


def _halted(view: View) -> str | None:
    """Returns why the learner takes no steps at all, or None if it does."""
    if not (view.has_learner and view.state.get("gate") == "open" and "summary" in view.state):
        return "No learner leads the run"
    return "The run is paused" if view.paused else None


def _number(about: Mapping[str, Any], field: str, most: float) -> float:
    """Returns a collector's figure, or 0 if it is out of range, as any collector can write the registry."""
    value = about.get(field)
    return float(value) if isinstance(value, int | float) and 0 <= value <= most else 0.0
