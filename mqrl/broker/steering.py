"""Redis's copy of the run's orders, by which the scripts hold collectors back."""

from collections.abc import Iterable

from mqrl.broker.connection import Broker


def copy_orders(broker: Broker, count: int, paused: bool, blocked: Iterable[str]) -> None:
    broker.script("steer", count, int(paused), *blocked)


def copied_orders(broker: Broker) -> int:
    """How many the copy stands for, or -1 if there is none."""
    return int(broker.command("HGET", broker.keys["state"], "orders") or -1)


def dismiss_roles(broker: Broker, revision: int) -> None:
    broker.script("dismiss", revision)
