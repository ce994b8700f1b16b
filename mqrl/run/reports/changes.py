"""A run's history of changed settings and of stages, as its newest checkpoint has it."""

from typing import Any

from mqrl.config.tables import as_arrow
from mqrl.run.stored.checkpoints import newest_state
from mqrl.store.layout import RunStore


def read_changes(objects: RunStore) -> list[dict[str, Any]]:
    """Returns each change with its `updates` and `steps`, and either its `settings` or its `stage`."""
    return list(state["history"].get("changes", ())) if (state := newest_state(objects)) else []


def described(change: dict[str, Any]) -> str:
    """Returns what changed, in a few words."""
    if "stage" in change:
        return f"stage {change['stage']} began, after {change['why']}"
    parts = [f"{key}: {as_arrow(*pair):.120}" for key, pair in change["settings"].items()]
    return "; ".join([*parts, *["a new task"] * change["new_task"]])
