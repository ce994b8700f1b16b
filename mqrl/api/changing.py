"""Changes a run's settings and waits for its learner to take them, for `mqrl set` and `Run.set` alike."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mqrl.api.steering import RunSnapshot, await_learner
from mqrl.errors import BadInput
from mqrl.fleet.changing import Change, record_change
from mqrl.fleet.location import RunLocation
from mqrl.fleet.prepare import Overtaken
from mqrl.fleet.supervisor import Supervisor
from mqrl.run.stored.orders import give_order

TRIES = 5  # beside other commands that change the same run


def change_settings(
    location: RunLocation, run: RunSnapshot, overrides: Mapping[str, Any], *, waits: bool = True
) -> tuple[Change, dict[str, int] | None]:
    """Returns the change, and the `updates` and `steps` at which a learner took it, if one has."""
    if not overrides:
        raise BadInput("Name a setting to change, as in algo.lr=1e-4.")
    with Supervisor() as supervisor:
        arguments = replace(location, run=run.name), overrides, supervisor, run.summary, run.broker
        for _ in range(TRIES - 1):
            with contextlib.suppress(Overtaken):
                change = record_change(*arguments)
                break
        else:
            change = record_change(*arguments)
    if not change.settings:
        return change, {}
    edition, taken = change.after.edition, dict[str, int]()
    give_order(run.objects, run.broker, "set", revision=edition[0], changes=edition[1])

    def is_taken(_: object, summary: dict[str, Any]) -> bool:
        if (summary["revision"], summary.get("changes", 0)) >= edition:
            taken.update(summary.get("changed_at") or {"updates": 0, "steps": 0})
        return bool(taken)

    is_done = waits and await_learner(run, is_taken, restarts=bool(change.restarting))
    return change, taken if is_done else None
