"""`mqrl scale`."""

from dataclasses import replace
from typing import Annotated

from typer import Argument

from mqrl.broker.steering import MAX_COLLECTORS, Scale, look_at_scale
from mqrl.cli import options as o
from mqrl.cli.terminal import answer, say
from mqrl.errors import BadInput
from mqrl.fleet.place import Place
from mqrl.run.home import require_own_store
from mqrl.run.pacing import paced
from mqrl.run.record import open_run
from mqrl.run.stored.orders import REREAD_S, ScaleOrders, configured, give_scale_order, unscalable

Count = Annotated[
    str | None,
    Argument(
        metavar="[N|auto]",
        help=f"Collectors on all hosts together, from 0 to {MAX_COLLECTORS}. Without it, show the count.",
        show_default=False,
    ),
]


def scale(
    count: Count = None,
    run: o.Run = None,
    redis: o.Redis = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Set the number of collectors, or hand it back to the autoscaler.

    `train`, `collector --count auto` and /scale follow it. Collectors that leave send what they have first.
    """
    override = None if count is None else o.count_or_auto(count, "The count")
    if override is not None and override > MAX_COLLECTORS:
        raise BadInput(f"The count is from 0 to {MAX_COLLECTORS}, not {override}.")
    place = Place.of(run, redis, store)
    objects, record = open_run(place.store, place.run)
    config, broker = record.config, place.live_broker(objects, record)
    if (fixed := unscalable(config)) and override is not None:
        raise BadInput(f"The run {objects.run!r} cannot be scaled. {fixed[1]}")

    # Redis first, so that a wrong --redis, or a user who may only look, changes nothing.
    if broker and count is not None:
        broker.check_steering()
        require_own_store(objects, broker)
    found = look_at_scale(broker) if broker else Scale()
    order = (
        ScaleOrders(objects).newest(found) if count is None else give_scale_order(objects, broker, override)
    )
    if count is not None and broker is None:
        within_s = paced(objects.store, REREAD_S)
        say(
            f"Noted in the store. If the run is live on a Redis of yours, it follows within {within_s:.0f} s."
        )

    shown = replace(found, order=order).shown()
    if own := fixed or (order.override is None and configured(config)):
        shown = {"collectors": own[0], "reason": own[1], "override": None}
    elif shown is None:
        shown = {"collectors": None, "reason": "No autoscaler has given a count.", "override": None}
    collectors = "auto" if shown["collectors"] is None else shown["collectors"]
    answer(f"Collectors: {collectors}. {shown['reason']}", shown, as_json=as_json)
