"""How one supervisor's workers stand in a run, at a cost that does not grow with the fleet."""

from collections.abc import Sequence

from mqrl.broker.connection import Broker


def lease_holder(broker: Broker) -> str | None:
    holder = broker.command("HGET", broker.keys["state"], "holder")
    return holder.decode(errors="replace") if holder else None


def any_registered(broker: Broker, workers: Sequence[str]) -> bool:
    return bool(workers) and any(broker.command("HMGET", broker.keys["workers"], *workers))


def has_finished(broker: Broker, revision: int) -> bool:
    gate, led = broker.command("HMGET", broker.keys["state"], "gate", "revision")
    return gate == b"finished" and int(led) >= revision


def has_whole_log(broker: Broker) -> bool:
    """Whether the run began on this Redis, and nothing has been trimmed since."""
    return bool(broker.command("HEXISTS", broker.keys["state"], "whole_log"))


def is_blocked(broker: Broker, host: str) -> bool:
    return bool(broker.command("HEXISTS", broker.keys["state"], f"blocked:{host}"))
