"""`mqrl scale N`. The store has the order, so that it outlasts Redis, which only spreads it sooner."""

import contextlib
import logging
import math
import time

from mqrl.broker.connection import Broker
from mqrl.broker.steering import Scale, ScaleOrder, announce_order
from mqrl.config.settings import Config
from mqrl.errors import Corrupt, Unavailable
from mqrl.run.pacing import paced
from mqrl.store import Missing
from mqrl.store.layout import RunStore

log = logging.getLogger(__name__)

REREAD_S = 10.0


def unscalable(config: Config) -> tuple[int, str] | None:
    """The count of a run that neither the autoscaler nor an order can change, and why."""
    if config.offline:
        return 0, "An offline run takes no collectors."
    if config.external:
        return 0, "This run's steps come through a gateway, so it takes no collectors."
    if config.staleness.lockstep:
        return config.collector.count or 1, "A lockstep run has the fixed slots of collector.count."
    return None


def configured(config: Config) -> tuple[int, str] | None:
    """A count in the settings, which only an order changes."""
    count = config.collector.count
    return (count, "The run's collector.count is set, so it is not autoscaled.") if count else None


def stored_order(objects: RunStore) -> ScaleOrder:
    for bundle in reversed(objects.bundles("scale")):
        with contextlib.suppress(Missing, Corrupt):
            return ScaleOrder(bundle.number, objects.read_json(bundle, "order")["override"])
    return ScaleOrder()


def give_scale_order(objects: RunStore, broker: Broker | None, override: int | None) -> ScaleOrder:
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
    """Remembers the newest order that either Redis or the store has shown."""

    def __init__(self, objects: RunStore) -> None:
        self._objects = objects
        self._newest = ScaleOrder()
        self._read_at = -math.inf

    def newest(self, scale: Scale, *, ask_store: bool = True) -> ScaleOrder:
        known = [self._newest, scale.order or ScaleOrder()]
        if ask_store and time.monotonic() >= self._read_at + paced(self._objects.store, REREAD_S):
            with contextlib.suppress(Unavailable):  # the roles report an outage
                known.append(stored_order(self._objects))
            self._read_at = time.monotonic()
        self._newest = max(known, key=lambda order: order.number)
        return self._newest
