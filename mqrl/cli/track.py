"""`mqrl track`, which brings the trackers of a run that is not live up to date."""

from shlex import quote

from mqrl.cli import options as o
from mqrl.cli.output import counted, print_result
from mqrl.cli.status import snapshot_for_reading
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet.location import RunLocation
from mqrl.run.record import record_of
from mqrl.tracking.loop import Sender


@o.grouped
def track(where: o.Where) -> None:
    """Send a stopped or finished run's trackers whatever they have missed."""
    run = snapshot_for_reading(RunLocation.of(*where))
    record = record_of(run.raw_record)
    if not record.config.track.names:
        raise BadInput(
            f"The run {run.name!r} has no tracker. Give it one first, as in: "
            f"mqrl init --run {quote(run.name)} --set track.wandb.project=NAME"
        )
    if run.view and run.view.has_learner:
        raise BadInput(f"The run {run.name!r} is live, so its learner's command sends to the trackers.")
    failures = []
    for name in record.config.track.names:
        try:
            sender = Sender(name, run.objects, record)
            rows = sender.catch_up()
            sender.close()
        except MqrlError as error:
            failures.append(str(error))
        else:
            print_result(f"Sent {counted(rows, 'row')} to {name} at {sender.place}", None, as_json=False)
    if failures:
        raise MqrlError("\n".join(failures))
