"""Decides how many collectors one supervisor runs: a number of its own, or its share of the fleet's count."""

import contextlib
import heapq
import logging
import math
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import psutil

from mqrl.autoscaler.loop import TICK_S, Autoscaler
from mqrl.broker.connection import Broker
from mqrl.broker.steering import MAX_COLLECTORS, Host, look_at_scale, remove_host, report_host
from mqrl.broker.view import has_learned_demonstrations, is_blocked
from mqrl.config.settings import Config
from mqrl.errors import MqrlError
from mqrl.fleet.process import logging_thread
from mqrl.run.record import Record
from mqrl.run.stored.orders import ScaleOrders, unscalable
from mqrl.store.layout import RunStore
from mqrl.training.host import Usage, free_memory, usable_cores, usage

log = logging.getLogger(__name__)

FIRST_TICK_S = 1.0
SETTLE_S = 2.5  # every living host reports within this time of starting, or of Redis forgetting it

MEASURE_EVERY_S = 2.0
COST_SHARE = 0.02  # of a core, which measuring hundreds of processes may take
SAMPLED = 4  # the collectors that are measured; the rest are taken to be like them
FULL_PERCENT = 90.0
SPARE_MEMORY = 0.75  # the share of free memory that more collectors may take
WORTH_ONE_MORE = 0.2  # the least gain in steps that justifies a collector with no core of its own


class Pool:
    """Keeps `count` up to date on a thread of its own. While Redis is away, the count stays as it is."""

    def __init__(
        self,
        objects: RunStore,
        record: Callable[[], Record],
        broker: Broker,
        working_pids: Callable[[], list[int]],
        fixed: int | None = None,
    ) -> None:
        self._record, self._broker, self._working_pids, self._fixed = record, broker, working_pids, fixed
        self._objects, self._orders = objects, ScaleOrders(objects)
        self._name, self._cores = secrets.token_hex(4), min(usable_cores(), MAX_COLLECTORS)
        self._meter = CapacityMeter(self._cores)
        self._learner_pid: int | None = None  # if it is on this machine
        self._asked: tuple[int, str] | None = None  # the autoscaler's last count and reason
        self._settled_at = math.inf
        self._autoscaler: Autoscaler | None = None
        self._done, self._ticked = threading.Event(), threading.Event()
        self._thread = logging_thread("pool", self._serve)
        self.count = fixed or self._local_count(record().config)
        self.is_elastic = False  # whether the autoscaler decides the count

    def start(self, *, with_autoscaler: bool = False) -> None:
        """Starts the thread. `mqrl train` runs its autoscaler there, to spare the cost of a process."""
        if with_autoscaler:
            self._autoscaler = Autoscaler(self._objects, self._broker, self._name)
        self._thread.start()
        self._ticked.wait(FIRST_TICK_S)  # so that no collector is started only to be stopped

    def close(self) -> None:
        self._done.set()
        self._thread.join(0.5)

    def tick(self) -> None:
        """Reports this host to Redis, and updates `count`."""
        config, weight = self._record().config, max(self._cores - bool(self._learner_pid), 1)
        if self._fixed:
            report_host(self._broker, self._name, Host(self._fixed))
            return
        if unscalable(config):
            has_played = (
                config.offline and config.start.controller and has_learned_demonstrations(self._broker)
            )
            self.count = 0 if has_played else self._local_count(config)
            return
        if is_blocked(self._broker, socket.gethostname()) and self._fleet_count(config):
            remove_host(self._broker, self._name)
            self._resize(0, "This host is blocked, so the others take its share.")
            return
        capacity = self._meter.capacity(self._working_pids(), self._learner_pid)
        around = report_host(
            self._broker, self._name, Host(self.count, weight, weight if capacity is None else capacity)
        )
        machine, pid = around.learner or (None, None)
        self._learner_pid = pid if machine == socket.gethostname() else None
        if not around.was_listed:
            self._settled_at = time.monotonic() + SETTLE_S
        asked = self._fleet_count(config)
        if asked is None:
            self.count = self._local_count(config)
            if config.autoscale.max_copies and not config.collector.count:  # the cap is for all hosts
                allowed = shares(config.most_collectors[0], around.hosts)
                self.count = min(self.count, allowed.get(self._name, self.count))
            return
        share = shares(asked[0], around.hosts).get(self._name, self.count)
        if share < self.count or time.monotonic() >= self._settled_at:
            self._resize(share, asked[1], "" if share == asked[0] else f" of the fleet's {asked[0]}")

    def _resize(self, count: int, reason: str, of_all: str = "") -> None:
        if count != self.count:
            copies = count * self._record().config.collector.envs
            log.info(
                "Collectors here: %d%s%s. %s",
                count,
                of_all,
                f", with {copies} copies" * (copies > count),
                reason,
            )
            self.count = count

    def _fleet_count(self, config: Config) -> tuple[int, str] | None:
        """Returns the count for all hosts with its reason, or None if each host is to run its own."""
        scale = look_at_scale(self._broker)
        order = self._orders.newest(scale, ask_store=not scale.has_autoscaler)
        if shown := replace(scale, order=None).shown():
            self._asked = shown["collectors"], shown["reason"]
        self.is_elastic = order.override is None and not config.collector.count
        if order.override is not None:
            return order.override, order.reason
        return self._asked if self.is_elastic else None

    @staticmethod
    def _local_count(config: Config) -> int:
        """Returns the count that this host runs while there is none for the fleet."""
        if fixed := unscalable(config):
            return fixed[0]
        return config.collector.count or min(
            max(collector_count(config), config.autoscale.min), config.most_collectors[0]
        )

    def _serve(self) -> None:
        while not self._done.is_set():
            with contextlib.suppress(MqrlError):  # the children report an outage
                self.tick()
                if self._autoscaler:
                    self._autoscaler.tick((record := self._record()).config, record.revision)
            self._ticked.set()
            self._done.wait(TICK_S)
        with contextlib.suppress(MqrlError):
            remove_host(self._broker, self._name)
            if self._autoscaler:
                self._autoscaler.close()


def shares(total: int, hosts: Mapping[str, Host]) -> dict[str, int]:
    """Divides `total` collectors between hosts.

    Fixed counts come off the total. The rest is dealt out by weight, first to hosts with spare capacity. It
    is dealt one by one, so that a larger total never takes a collector from any host.
    """
    dealt = {name: 0 if host.weight else host.count for name, host in hosts.items()}

    def claim(name: str) -> tuple[bool, float, str]:
        host = hosts[name]
        return dealt[name] >= max(host.room, host.count), (dealt[name] + 0.5) / host.weight, name

    claims = sorted(claim(name) for name, host in hosts.items() if host.weight)
    for _ in range(total - sum(dealt.values()) if claims else 0):
        name = claims[0][2]
        dealt[name] += 1
        heapq.heapreplace(claims, claim(name))
    return dealt


def collector_count(config: Config) -> int:
    """Returns the configured count, or else as many collectors as this host has cores and use for."""
    if config.offline or config.external:
        return 0
    with_whole_segments = max((config.run_ahead + 1) * config.batch_size // config.segment_size, 1)
    return config.collector.count or min(max(usable_cores() - 1, 1), with_whole_segments)


class CapacityMeter:
    """Measures how many collectors this machine would hold, from what its present ones use."""

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._capacity: int | None = None
        self._at, self._cost_s = -math.inf, 0.0
        self._used: dict[int, Usage] = {}  # by pid
        self._loads: tuple[float, float] | None = None  # of a collector, and of the learner

    def capacity(self, collectors: Sequence[int], learner: int | None) -> int | None:
        """Returns that number, given the pids at work here. It is None until one has been measured."""
        if (seconds := (now := time.monotonic()) - self._at) < max(
            MEASURE_EVERY_S, self._cost_s / COST_SHARE
        ):
            return self._capacity
        started_s = time.thread_time()
        used = {pid: usage(pid, memory=pid != learner) for pid in (*collectors[:SAMPLED], learner) if pid}
        # On a full machine they would look the lighter, the more crowded it is. So there, waiting counts too.
        queueing = psutil.cpu_percent() > FULL_PERCENT
        loads = {
            pid: max(used[pid].cpu_s - was.cpu_s + queueing * (used[pid].queued_s - was.queued_s), 0)
            / seconds
            for pid, was in self._used.items()
            if pid in used
        }
        self._at, self._used, self._cost_s = now, used, time.thread_time() - started_s
        learner_load = loads.pop(learner, 1.0) if learner else 0.0
        if loads:
            load = sum(loads.values()) / len(loads)
            before = self._loads or (load, learner_load)
            self._loads = ((before[0] + load) / 2, (before[1] + learner_load) / 2)
            largest = max(used[pid].memory for pid in loads)
            self._capacity = collector_capacity(
                len(collectors), *self._loads, self._cores, largest, free_memory()
            )
        return self._capacity


def collector_capacity(
    collectors: int, load: float, learner_load: float, cores: int, bytes_each: float, free_bytes: float
) -> int:
    """Returns how many collectors the cores and the memory would hold. Loads are in cores.

    A learner's work grows with the steps that it gets, so its share of the cores is kept for it.
    """
    whole, part = divmod(collectors * cores / max(collectors * load + learner_load, 1e-3), 1)
    by_cores = whole + (part >= 0.75 or 0 < WORTH_ONE_MORE * whole <= part)
    by_memory = collectors + SPARE_MEMORY * max(free_bytes, 0) / max(bytes_each, 1)
    return min(math.floor(min(by_cores, by_memory)), MAX_COLLECTORS)
