"""What steers the collectors through Redis: a copy of the run's orders, and the collector count.

`ctl:scale` has the autoscaler's `collectors` and `reason`, its lease (`holder`, `until`), and a copy of the
store's newest `mqrl scale`: its `order` number, and its `override` unless that was auto. `in:hosts` maps each
supervisor of collectors to `UNTIL:COUNT:WEIGHT:ROOM`.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mqrl.broker.connection import Broker, as_dict
from mqrl.broker.registry import parse_about

MAX_COLLECTORS = 4096
TTL_S = 5.0  # of the autoscaler's lease, and of a host's entry

_HOST = re.compile(r"\d+:(\d{1,4}):(\d{1,4}):(\d{1,4})", re.ASCII)


def copy_orders(broker: Broker, count: int, paused: bool, blocked: Iterable[str]) -> None:
    """Gives Redis the effect of the store's first `count` orders, by which it holds collectors back."""
    broker.script("copy_orders", count, int(paused), *blocked)


def copied_orders(broker: Broker) -> int:
    """Returns how many orders Redis's copy stands for, or -1 if there is no copy."""
    return int(broker.command("HGET", broker.keys["state"], "orders") or -1)


def mark_finished(broker: Broker, revision: int) -> None:
    """Tells the roles that the run is over, unless a learner is there to do that."""
    broker.script("mark_finished", revision)


@dataclass(frozen=True)
class ScaleOrder:
    """One `mqrl scale`. Of two, the one with the higher number counts."""

    number: int = 0
    override: int | None = None  # None is auto

    @property
    def reason(self) -> str:
        return f"`mqrl scale {self.override}` holds until `mqrl scale auto`."


@dataclass(frozen=True)
class Scale:
    """What Redis knows of the collector count: the autoscaler's choice, and the last order."""

    collectors: int | None = None  # the count that the autoscaler last announced
    reason: str = ""
    has_autoscaler: bool = False
    order: ScaleOrder | None = None  # None if Redis has not heard what the store says

    def shown(self) -> dict[str, Any] | None:
        """Returns the count that holds and its reason, as `scale` in the status."""
        if self.order and self.order.override is not None:
            count = self.order.override
            return {"collectors": count, "reason": self.order.reason, "override": count}
        if self.collectors is None:
            return None
        reason = self.reason if self.has_autoscaler else "No autoscaler is running, so the count stays."
        return {"collectors": self.collectors, "reason": reason, "override": None}


@dataclass(frozen=True)
class Host:
    """What a supervisor of collectors reports of itself."""

    count: int  # the collectors that it keeps running
    weight: int = 0  # sets its share of the fleet's count; 0 if its own count is fixed
    room: int = 0  # how many its cores and memory would hold


@dataclass(frozen=True)
class HostReply:
    """What a host learns when it reports."""

    was_listed: bool
    hosts: dict[str, Host]
    learner: tuple[str, int] | None  # its host name and pid


def look_at_scale(broker: Broker) -> Scale:
    """Returns all that Redis knows of the collector count."""
    now_ms, flat = broker.script("scale", "read")
    fields = as_dict(flat)
    override = int(fields["override"]) if fields.get("override") else None
    return Scale(
        int(fields["collectors"]) if "collectors" in fields else None,
        fields.get("reason", ""),
        int(fields.get("until", 0)) > int(now_ms),
        ScaleOrder(int(fields["order"]), override) if "order" in fields else None,
    )


def read_scale(broker: Broker) -> dict[str, Any] | None:
    """Returns the collector count as `scale` in the status, or None if nothing has set one."""
    return look_at_scale(broker).shown()


def announce_count(broker: Broker, token: str, count: int, reason: str) -> bool:
    """Sets the collector count, and takes or renews the autoscaler's lease.

    Returns False, with nothing changed, if another autoscaler holds the lease.
    """
    return bool(broker.script("scale", "count", token, int(TTL_S * 1000), count, reason))


def resign(broker: Broker, token: str, *, keep_count: bool = True) -> None:
    """Gives up the autoscaler's lease."""
    broker.script("scale", "resign", token, int(keep_count))


def announce_order(broker: Broker, order: ScaleOrder) -> None:
    """Copies an `mqrl scale` to Redis, unless Redis has a newer one."""
    broker.script("scale", "order", order.number, "" if order.override is None else order.override)


def report_host(broker: Broker, name: str, host: Host) -> HostReply:
    """Lists a supervisor of collectors as alive.

    Only a host that shares the count is told of the others, so a large fixed fleet costs little.
    """
    entry = f"{host.count}:{host.weight}:{host.room}"
    was_listed, hosts, learner = broker.script("hosts", name, entry, int(TTL_S * 1000), int(host.weight > 0))
    return HostReply(bool(was_listed), _hosts(hosts), _process(learner))


def read_hosts(broker: Broker) -> dict[str, Host]:
    """Returns the living supervisors of collectors, by name."""
    return _hosts(broker.script("hosts", "", "", 0, 1)[1])


def remove_host(broker: Broker, name: str) -> None:
    broker.command("HDEL", broker.keys["hosts"], name)


def _hosts(flat: list[bytes]) -> dict[str, Host]:
    """Parses the hosts' entries. Any collector can write them, so malformed ones are left out."""
    found = {name: _HOST.fullmatch(text) for name, text in as_dict(flat).items()}
    return {name: Host(*map(int, entry.groups())) for name, entry in found.items() if entry}


def _process(about: bytes) -> tuple[str, int] | None:
    """Returns the host name and pid in a worker's entry, if it has valid ones."""
    host, pid = map(parse_about(about).get, ("host", "pid"))
    return (host, pid) if isinstance(host, str) and type(pid) is int and 0 < pid < 2**31 else None
