"""`mqrl set`."""

from typing import Annotated

from typer import Argument

from mqrl.api.changing import change_settings
from mqrl.api.steering import snapshot_for_steering
from mqrl.cli import options as o
from mqrl.cli.output import counted
from mqrl.cli.steer import report_order
from mqrl.config.tables import as_arrow, parse_assignments
from mqrl.errors import BadInput, MqrlError, indented
from mqrl.fleet.location import RunLocation
from mqrl.fleet.supervisor import Interrupted

Assignments = Annotated[
    list[str], Argument(metavar="KEY=VALUE", help="Such as algo.lr=1e-4.", show_default=False)
]


@o.grouped
def set_(assignments: Assignments, where: o.Where, as_json: o.Json = False) -> None:
    """Change settings of a live or a stopped run. Rates, limits and env.kwargs restart nothing."""
    if bare := next((text for text in assignments if not all(map(str.strip, text.partition("=")))), None):
        raise BadInput(
            f"Write KEY=VALUE with no space between them, such as algo.lr=1e-4, not {bare[:80]!r}."
        )
    run = snapshot_for_steering(location := RunLocation.of(*where))
    try:
        change, taken = change_settings(location, run, parse_assignments(assignments))
    except Interrupted:
        raise MqrlError("Stopped. Nothing was changed.") from None
    is_new_task = change.after.task != change.before.task
    text = f"The run {run.name!r} already has these settings."
    if settings := change.settings:
        when = f" at update {taken['updates']:,}, after {counted(taken['steps'], 'step')}" if taken else ""
        text = f"Changed the run {run.name!r}{when}:"
        text += indented([f"{key}: {as_arrow(*pair)}" for key, pair in settings.items()])
    if is_new_task:
        text += "\nThat makes a new task, so recent returns and `best` start afresh."
    if change.restarting and run.status["workers"]:
        text += f"\nThe roles restart for {', '.join(change.restarting)}."
    details = {"settings": settings, "new_task": is_new_task, "restarts": bool(change.restarting)}
    report_order(run, "set", taken, text, as_json, **details)
