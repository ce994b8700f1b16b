"""What people have told a run to do. The store has each order, and Redis only spreads it sooner.

Most orders form a log, which is only ever added to:

| verb | details | |
|---|---|---|
| `pause`, `resume` | | the last one holds |
| `block`, `unblock` | `name`, an id or a host; `senders`, its ids at the time | likewise, by name |
| `stop` | `revision` | holds until the run is revised, and ends a pause |
| `purge` | `until`, the id of an entry | done once |
| `rollback` | `version`, which is pinned | done once |
| `set` | `revision` and `changes`, which name the record that has the new settings | done once |

The learner notes each of these that it has carried out in its checkpoint, together with its effect. That note
is the order's receipt; for `set`, it is the name of the record. The order of `mqrl scale` is kept apart, and
each replaces the one before.
"""

import contextlib
import logging
import math
import secrets
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mqrl.broker.connection import Broker
from mqrl.broker.steering import Scale, ScaleOrder, announce_order, copy_orders
from mqrl.errors import Corrupt, Unavailable
from mqrl.run.pacing import paced
from mqrl.run.stored.checkpoints import newest_state
from mqrl.store import Missing
from mqrl.store.layout import RunStore

if TYPE_CHECKING:  # status imports this module, and starts faster without pydantic
    from mqrl.config.settings import Config

log = logging.getLogger(__name__)


RECEIPTED = ("pause", "block", "purge", "rollback")

REREAD_S = 10.0


@dataclass(frozen=True)
class Order:
    """One entry of the log. Its `id` is the stem of its bundle."""

    id: str
    verb: str
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Orders:
    """A run's log of orders, and what they come to."""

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
        """Returns whether the run was told to stop under this revision of its settings, or a later one."""
        return any(order.verb == "stop" and order.details["revision"] >= revision for order in self.given)

    @property
    def edition(self) -> tuple[int, int]:
        """The newest record that a `set` has announced."""
        named = (order.details for order in self.given if order.verb == "set")
        return max(((details["revision"], details["changes"]) for details in named), default=(0, 0))

    def pending(self, receipts: dict[str, Any]) -> list[Order]:
        """Returns the orders that need a receipt and have none."""
        return [order for order in self.given if order.verb in RECEIPTED and order.id not in receipts]

    def copy_to(self, broker: Broker) -> None:
        copy_orders(broker, len(self.given), self.paused, self.blocked)


def read_orders(objects: RunStore, known: Orders | None = None) -> Orders:
    """Returns the run's orders. It reads only those that are not `known` already."""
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
    """Returns the orders that the newest checkpoint has no receipt for."""
    state = newest_state(objects)
    return read_orders(objects).pending(state["history"]["receipts"] if state else {})


def give_order(objects: RunStore, broker: Broker | None, verb: str, **details: Any) -> Order:
    """Adds an order to the log. It holds once it is stored; Redis's copy only makes it take effect sooner."""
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


def unscalable(config: "Config") -> tuple[int, str] | None:
    """Returns the collector count and its reason, if neither the autoscaler nor an order may change it."""
    if config.offline and config.start.controller:
        return config.collector.count or 1, "An offline run's collectors only play its controller."
    if config.offline:
        return 0, "An offline run takes no collectors."
    if config.external:
        return 0, "This run's steps come through a gateway, so it takes no collectors."
    if config.staleness.lockstep:
        return config.collector.count or 1, "A lockstep run has the fixed slots of collector.count."
    return None


def configured(config: "Config") -> tuple[int, str] | None:
    """Returns the collector count and its reason, if the settings fix one. Only an order changes it."""
    count = config.collector.count
    return (count, "The run's collector.count is set, so it is not autoscaled.") if count else None


def stored_order(objects: RunStore) -> ScaleOrder:
    """Returns the store's newest `mqrl scale`, or auto if it has none."""
    for bundle in reversed(objects.bundles("scale")):
        with contextlib.suppress(Missing, Corrupt):
            return ScaleOrder(bundle.number, objects.read_json(bundle, "order")["override"])
    return ScaleOrder()


def give_scale_order(objects: RunStore, broker: Broker | None, override: int | None) -> ScaleOrder:
    """Orders `override` collectors, or with None leaves the count to the autoscaler again."""
    stored_order(objects)  # refuses to replace one in a newer format
    earlier = objects.bundles("scale")
    # The clock keeps two orders of nearly the same moment apart.
    order = ScaleOrder(max([time.time_ns() // 10**6, *(bundle.number + 1 for bundle in earlier)]), override)
    objects.write_json("scale", order.number, 0, {"override": override})
    objects.remove(earlier)
    if broker:
        try:
            announce_order(broker, order)
        except Unavailable as error:
            log.warning("%s The order is stored, and the fleet will find it there.", error)
    return order


class ScaleOrders:
    """Remembers the newest `mqrl scale` that either Redis or the store has shown."""

    def __init__(self, objects: RunStore) -> None:
        self._objects = objects
        self._newest = ScaleOrder()
        self._read_at = -math.inf

    def newest(self, scale: Scale, *, ask_store: bool = True) -> ScaleOrder:
        """Returns the newest order, given what Redis says. It reads the store only now and then."""
        known = [self._newest, scale.order or ScaleOrder()]
        if ask_store and time.monotonic() >= self._read_at + paced(self._objects.store, REREAD_S):
            with contextlib.suppress(Unavailable):  # the roles report an outage
                known.append(stored_order(self._objects))
            self._read_at = time.monotonic()
        self._newest = max(known, key=lambda order: order.number)
        return self._newest
