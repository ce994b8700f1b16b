"""What people have told a run to do: a log in the store, which is only ever added to.

| verb | details | |
|---|---|---|
| `pause`, `resume` | | the last one holds |
| `block`, `unblock` | `name`, an id or a host; `senders`, its ids at the time | likewise, by name |
| `stop` | `revision` | holds until the run is revised, and ends a pause |
| `purge` | `until`, the id of an entry | done once |
| `rollback` | `version`, which is pinned | done once |

The learner notes each order that it has carried out in its checkpoint, together with its effect.
"""

import logging
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from mqrl.broker.connection import Broker
from mqrl.broker.steering import copy_orders
from mqrl.errors import Corrupt, Unavailable
from mqrl.run.stored.checkpoints import newest_state
from mqrl.store import Missing
from mqrl.store.layout import RunStore

log = logging.getLogger(__name__)

RECEIPTED = ("pause", "block", "purge", "rollback")


@dataclass(frozen=True)
class Order:
    id: str
    verb: str
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Orders:
    given: tuple[Order, ...] = ()  # oldest first

    @property
    def paused(self) -> bool:
        verbs = [order.verb for order in self.given if order.verb in ("pause", "resume", "stop")]
        return verbs[-1:] == ["pause"]

    @property
    def blocked(self) -> list[str]:
        last = {o.details["name"]: o.verb for o in self.given if o.verb in ("block", "unblock")}
        return sorted(name for name, verb in last.items() if verb == "block")

    def stop(self, revision: int) -> bool:
        return any(order.verb == "stop" and order.details["revision"] >= revision for order in self.given)

    def pending(self, receipts: dict[str, Any]) -> list[Order]:
        return [order for order in self.given if order.verb in RECEIPTED and order.id not in receipts]

    def copy_to(self, broker: Broker) -> None:
        copy_orders(broker, len(self.given), self.paused, self.blocked)


def read_orders(objects: RunStore, known: Orders | None = None) -> Orders:
    at_hand = {order.id: order for order in known.given} if known else {}
    for bundle in (bundles := objects.bundles("orders")):
        if bundle.stem not in at_hand:
            try:
                at_hand[bundle.stem] = Order(bundle.stem, **objects.read_json(bundle, "order"))
            except (Corrupt, Missing) as error:
                log.warning("An order is damaged, and is left out: %s.", error)
                at_hand[bundle.stem] = Order(bundle.stem, "damaged")
    return Orders(tuple(at_hand[bundle.stem] for bundle in bundles))


def pending_orders(objects: RunStore) -> list[Order]:
    """Those that the newest checkpoint has no receipt for."""
    state = newest_state(objects)
    return read_orders(objects).pending(state["history"]["receipts"] if state else {})


def give_order(objects: RunStore, broker: Broker | None, verb: str, **details: Any) -> Order:
    """It holds once it is stored. Redis's copy only makes it take effect sooner."""
    last = max((bundle.epoch for bundle in objects.bundles("orders")), default=0)
    order = {"verb": verb, "details": details}
    bundle = objects.write_json(
        "orders", secrets.randbelow(10**9), max(last + 1, int(time.time() * 1000)), order
    )
    if broker:
        try:
            read_orders(objects).copy_to(broker)
        except Unavailable as error:
            log.warning("%s The order is stored, and the learner will find it there.", error)
    return Order(bundle.stem, verb, details)
