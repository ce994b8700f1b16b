"""Reads checkpoints. Each is a bundle of `tensors` (the trainer, and held segments) and a JSON `state`."""

import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mqrl.broker.queue import Entry
from mqrl.errors import Corrupt
from mqrl.run.stored.epochs import Epoch, owned
from mqrl.store import Missing
from mqrl.store.layout import Bundle, RunStore

if TYPE_CHECKING:
    from mqrl.wire.tensors import Tensors

log = logging.getLogger(__name__)

MAX_BRANCHES = 200
MAX_CHANGES = 1000


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been read and checked."""

    state: dict[str, Any]
    tensors: "Tensors"


def newest_checkpoint(objects: RunStore, epoch: Epoch | None) -> tuple[Checkpoint | None, list[Bundle]]:
    """Returns the newest checkpoint that is not damaged, and the bundles up to and including it."""
    from mqrl.wire.tensors import load_tensors  # NumPy, which `mqrl status` does without

    found = [b for b in objects.bundles("checkpoints", half_written=True) if epoch and epoch.owns(b)]
    damaged: list[Bundle] = []
    causes = []
    while found:
        bundle = found[-1]
        try:
            if not bundle.whole:
                raise Corrupt(f"checkpoints/{bundle.stem} is half written")
            checkpoint = Checkpoint(
                objects.read_json(bundle, "state"), load_tensors(objects.read(bundle, "tensors"))
            )
        except (Corrupt, Missing) as error:
            damaged.append(found.pop())
            causes.append(str(error).rstrip("."))
            continue
        if damaged:
            cost = _cost(objects, damaged[0], checkpoint)
            log.warning("A checkpoint is damaged: %s. %s", "; ".join(causes), cost)
        return checkpoint, [bundle for bundle in found if bundle.whole]
    if any(bundle.whole for bundle in damaged):
        raise Corrupt(
            f"Every checkpoint of {objects.run!r} is damaged: {'; '.join(causes)}. Restore one, or start a "
            f"new run from a version with --set start.run={objects.run}."
        )
    return None, []


def newest_state(objects: RunStore) -> dict[str, Any] | None:
    """Returns the JSON state of the newest checkpoint that has a readable one, without its tensors."""
    for bundle in reversed(owned(objects, "checkpoints")):
        try:
            state: dict[str, Any] = objects.read_json(bundle, "state")
            return state
        except (Corrupt, Missing):
            continue
    return None


def saved_entries(state: dict[str, Any], tensors: "Tensors") -> list[Entry]:
    """Returns the log entries that a checkpoint holds. `state` is its `intake`."""
    return [Entry(**{**e, "data": tensors[f"held.{n}"].tobytes()}) for n, e in enumerate(state["held"])]


def stored_refusals(objects: RunStore) -> list[dict[str, Any]]:
    """Returns the newest checkpoint's notes of quarantined entries, newest first."""
    return state["intake"]["refused"][::-1] if (state := newest_state(objects)) else []


def _cost(objects: RunStore, damaged: Bundle, fallback: Checkpoint) -> str:
    """Returns a sentence that says what is lost by going back from a damaged checkpoint to `fallback`."""
    kept = fallback.state["summary"]
    sentence = f"Going back to the one at update {kept['updates']:,}"
    try:
        gone = objects.read_json(damaged, "state")["summary"] if "state" in damaged.hashes else None
    except (Corrupt, Missing):
        gone = None
    if gone is None:
        return f"{sentence}. The steps between them count as lost, unless the log still has them."
    updates, steps = gone["updates"] - kept["updates"], gone["steps"]["consumed"] - kept["steps"]["consumed"]
    cost = f"{updates:,} updates and {steps:,} steps"
    return f"{sentence} costs {cost}, which count as lost unless the log still has them."


@dataclass
class History:
    """What a checkpoint remembers of the run's past: its lineage, its changes, and the orders done.

    Within a branch, each version comes from the one before.
    """

    branches: list[dict[str, Any]] = field(default_factory=list)
    receipts: dict[str, dict[str, Any]] = field(default_factory=dict)  # by the order's id
    version: int | None = None  # the last one made
    changes: list[dict[str, Any]] = field(default_factory=list)  # of settings and of stages

    def change(self, updates: int, steps: int, **what: Any) -> None:
        self.changes = [*self.changes, {"updates": updates, "steps": steps, **what}][-MAX_CHANGES:]

    def branch(self, how: str, first: int, epoch: int, parent: int | None, updates: int, steps: int) -> None:
        """Begins a branch at the version `first`. `how` is start, resume or rollback."""
        where = {"how": how, "first": first, "epoch": epoch, "parent": parent}
        self.branches = [*self.branches, {**where, "updates": updates, "steps": steps}][-MAX_BRANCHES:]

    def parent(self, number: int, epoch: int) -> int | None:
        """Returns the number of the version that this one came from.

        It is None for the very first, and for those of a learner that died before its first checkpoint.
        """
        firsts = {branch["first"]: branch["parent"] for branch in self.branches if branch["epoch"] == epoch}
        return firsts.get(number, number - 1) if firsts else None
