"""The exit status of a command that did not fail. A failure's is its error's `exit_status`."""

from mqrl.fleet.launch import Ending
from mqrl.run.record import Record
from mqrl.run.reports.status import read_status_and_summary
from mqrl.store.layout import RunStore

TARGET_MISSED = 3


def after_train(ending: Ending) -> int:
    """However it ended: `train` was asked for the target."""
    return TARGET_MISSED if ending.result["reached"] is False else 0


def after_role(role: str, objects: RunStore, record: Record) -> int:
    """A learner that is only stopped has missed nothing, since another may go on."""
    if role != "learner":
        return 0
    status, summary = read_status_and_summary(objects, record, None)
    return TARGET_MISSED if status["state"] == "finished" and summary["reached"] is False else 0
