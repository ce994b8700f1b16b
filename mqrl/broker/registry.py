"""The registry of workers: which are alive, and which slot each has."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from mqrl.broker.connection import Broker
from mqrl.errors import MqrlError

WORKER_TTL_S = 5.0  # or four heartbeats, in a fleet so large that they are further apart

_WHY = {b"replaced": "its slot went to another worker", b"forgotten": "the run has closed its account"}


class Replaced(MqrlError):
    """This worker was out of touch for so long that it must start afresh, under a new id."""


class Member:
    """One worker's entry in the registry."""

    def __init__(self, broker: Broker, worker: str, lowest_slot: int | None = None) -> None:
        self.broker = broker
        self.worker = worker
        self.slot = -1
        self.accepted = (0, 0)  # the last sequence number that Redis accepted, and the steps up to it
        self.heard_ms = 0
        self.host = ""
        self.pace_s = 0.0  # how soon the next heartbeat is wanted
        self._lowest_slot = -1 if lowest_slot is None else lowest_slot

    def beat(self, about: Mapping[str, Any]) -> None:
        """Registers the worker or keeps it alive, and raises Replaced if it is too late for that.

        It also repeats what Redis has accepted from this worker, which is how a loss of Redis's data gets
        counted.
        """
        ttl_ms, slots = int(WORKER_TTL_S * 1000), (self.slot, self._lowest_slot)
        self.host = str(about.get("host", ""))
        verdict, slot, now_ms, pace_ms = self.broker.script(
            "heartbeat", self.worker, json.dumps(about), ttl_ms, *slots, *self.accepted, self.heard_ms
        )
        if verdict != b"ok":
            raise Replaced("it was out of touch, and " + _WHY[verdict])
        self.slot, self.heard_ms, self.pace_s = slot, int(now_ms), pace_ms / 1000


def parse_about(text: str | bytes) -> dict[str, Any]:
    """Parses what a worker says of itself. Any collector can write that, so it may be anything."""
    try:
        about = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return about if isinstance(about, dict) else {}


def keep_alive(broker: Broker, workers: Iterable[str]) -> float:
    """Keeps a supervisor's running children registered, even while their own heartbeats are held up.

    Returns the seconds between a collector's heartbeats, which grow with the fleet.
    """
    return int(broker.script("keep_alive", int(WORKER_TTL_S * 1000), *workers)) / 1000


def remove_worker(broker: Broker, worker: str) -> None:
    """Frees a worker's slot and credit, and the lease if it holds that."""
    broker.script("leave", worker)
