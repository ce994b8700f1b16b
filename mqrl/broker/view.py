"""Looking at a run in Redis, without disturbing it."""

import json
from dataclasses import dataclass
from typing import Any

from mqrl.broker.connection import Broker, as_dict
from mqrl.broker.versions import Version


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

    @property
    def has_learner(self) -> bool:
        return "holder" in self.state and int(self.state["until"]) > self.now_ms

    @property
    def paused(self) -> bool:
        return self.state.get("paused") == "1"

    def finished(self, revision: int) -> bool:
        return self.state.get("gate") == "finished" and int(self.state["revision"]) >= revision


def look(broker: Broker) -> View:
    now_ms, state, counts, version, workers, read_entries, read_bytes = broker.script("look")
    tally = {name: int(value) for name, value in as_dict(counts).items() if value.lstrip("-").isdigit()}
    return View(
        int(now_ms),
        as_dict(state),
        tally,
        Version.from_fields(as_dict(version)) if version else None,
        {worker: _about(text) for worker, text in as_dict(workers).items()},
        tally.get("entries", 0) - int(read_entries),
        tally.get("bytes", 0) - int(read_bytes),
    )


def leading_revision(broker: Broker) -> int:
    """Of the config that the last learner led the run with."""
    return int(broker.command("HGET", broker.keys["state"], "revision") or 0)


def quarantined(broker: Broker, count: int = 100) -> list[dict[str, Any]]:
    """Newest first."""
    return [json.loads(note) for note in broker.command("LRANGE", broker.keys["dead"], 0, count - 1)]


def _about(text: str) -> dict[str, Any]:
    try:
        about = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return about if isinstance(about, dict) else {}
