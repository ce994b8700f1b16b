"""Reads a run's state from Redis, without changing it.

`read_view` reads all of it at one instant. The small queries at the end are for supervisors and learners, and
their cost does not grow with the fleet.
"""

import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from mqrl.broker.connection import Broker, as_dict
from mqrl.broker.registry import parse_about
from mqrl.broker.versions import Version

LARGE_FLEET = 100
BEATS_PER_S = 200  # of a large fleet, all together

_POSITION = re.compile(r"(\d{1,18}):(\d{1,18})")

_Workers = tuple[dict[str, dict[str, Any]], dict[str, int]]  # by id: the living workers, and dropped steps

_known_workers: WeakKeyDictionary[Broker, tuple[float, _Workers]] = WeakKeyDictionary()  # with its expiry


@dataclass(frozen=True)
class View:
    """The run at one instant. `state` and `tally` are the hashes of those names."""

    now_ms: int
    state: dict[str, str]
    tally: dict[str, int]
    version: Version | None
    workers: dict[str, dict[str, Any]]
    unread_entries: int
    unread_bytes: int
    oldest_unread: str | None = None
    drops: dict[str, int] = field(default_factory=dict)

    @property
    def has_learner(self) -> bool:
        return "holder" in self.state and int(self.state["until"]) > self.now_ms

    @property
    def paused(self) -> bool:
        return self.state.get("paused") == "1"

    @property
    def blocked(self) -> list[str]:
        """The worker ids and host names that are blocked."""
        return sorted(name.removeprefix("blocked:") for name in self.state if name.startswith("blocked:"))

    @property
    def awaits_clone(self) -> bool:
        """Whether the run has demonstrations that its policy has yet to learn from."""
        return _demos_state(self.state.get("summary")) in ("playing", "cloning")

    def finished(self, revision: int) -> bool:
        """Returns whether the run has finished under this revision of its settings, or a later one."""
        return self.state.get("gate") == "finished" and int(self.state["revision"]) >= revision


@dataclass(frozen=True)
class Totals:
    """What Redis had accepted at one instant."""

    produced: int
    senders: dict[str, tuple[int, int]]  # the last sequence number, and the steps up to it
    last_id: str


def read_view(broker: Broker) -> View:
    """Returns the run's present state.

    A large fleet's workers are read no more often than they beat, however often this is called.
    """
    expiry, workers = _known_workers.get(broker, (0.0, ({}, {})))
    reply = broker.script("view", "workers" if time.monotonic() >= expiry else "summary")
    now_ms, state, counts, version, listed, read_entries, read_bytes, oldest = reply
    if listed:
        workers = _parse_workers(*listed)
        if len(workers[0]) > LARGE_FLEET:
            _known_workers[broker] = (time.monotonic() + len(workers[0]) / BEATS_PER_S, workers)
    tally = {name: int(value) for name, value in as_dict(counts).items() if value.lstrip("-").isdigit()}
    return View(
        int(now_ms),
        as_dict(state),
        tally,
        Version.from_fields(as_dict(version)) if version else None,
        workers[0],
        tally.get("entries", 0) - int(read_entries),
        tally.get("bytes", 0) - int(read_bytes),
        oldest.decode() or None,
        workers[1],
    )


def read_totals(broker: Broker) -> Totals:
    produced, senders, last_id = broker.script("view", "totals")
    positions = {name: _POSITION.fullmatch(text) for name, text in as_dict(senders).items()}
    return Totals(
        int(produced),
        {name: (int(at[1]), int(at[2])) for name, at in positions.items() if at},
        last_id.decode(),
    )


def leading_edition(broker: Broker) -> tuple[int, int]:
    """Returns the revision of the settings under which the last learner led the run, and its live changes."""
    revision, changes = broker.command("HMGET", broker.keys["state"], "revision", "changes")
    return int(revision or 0), int(changes or 0)


def has_learned_demonstrations(broker: Broker) -> bool:
    return _demos_state(broker.command("HGET", broker.keys["state"], "summary")) == "learned"


def _demos_state(summary: str | bytes | None) -> str | None:
    return (json.loads(summary or "{}").get("demos") or {}).get("state")


def quarantined(broker: Broker, count: int = 100) -> list[dict[str, Any]]:
    """Returns the notes of the last quarantined entries, newest first."""
    return [json.loads(note) for note in broker.command("LRANGE", broker.keys["dead"], 0, count - 1)]


def _parse_workers(workers: list[bytes], dead: list[bytes], drops: list[bytes]) -> _Workers:
    gone = {worker.decode(errors="replace") for worker in dead}
    living = {worker: parse_about(text) for worker, text in as_dict(workers).items() if worker not in gone}
    return living, {worker: int(steps) for worker, steps in as_dict(drops).items()}


def lease_holder(broker: Broker) -> str | None:
    holder = broker.command("HGET", broker.keys["state"], "holder")
    return holder.decode(errors="replace") if holder else None


def any_registered(broker: Broker, workers: Sequence[str]) -> bool:
    return bool(workers) and any(broker.command("HMGET", broker.keys["workers"], *workers))


def has_finished(broker: Broker, revision: int) -> bool:
    gate, led = broker.command("HMGET", broker.keys["state"], "gate", "revision")
    return gate == b"finished" and int(led) >= revision


def has_whole_log(broker: Broker) -> bool:
    """Returns whether the run began on this Redis, and nothing has been trimmed since."""
    return bool(broker.command("HEXISTS", broker.keys["state"], "whole_log"))


def is_blocked(broker: Broker, host: str) -> bool:
    return bool(broker.command("HEXISTS", broker.keys["state"], f"blocked:{host}"))
