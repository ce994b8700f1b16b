"""Reading checkpoints. One is a bundle of `tensors` (the trainer, and held segments) and a JSON `state`.

What a checkpoint remembers of the way there: the lineage of versions, and the orders carried out.
"""

import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mqrl.broker.queue import Entry
from mqrl.errors import Corrupt
from mqrl.run.stored.epochs import Epoch, owned
from mqrl.store import Missing
from mqrl.store.layout import Bundle, RunStore

log = logging.getLogger(__name__)

if TYPE_CHECKING:
    from mqrl.wire.tensors import Tensors


@dataclass(frozen=True)
class Checkpoint:
    state: dict[str, Any]
    tensors: "Tensors"


def newest_checkpoint(objects: RunStore, epoch: Epoch | None) -> tuple[Checkpoint | None, list[Bundle]]:
    """The newest one that is sound, and the bundles up to and including it."""
    from mqrl.wire.tensors import load_tensors  # NumPy, which `mqrl status` does without

    found = [b for b in objects.bundles("checkpoints", half_written=True) if epoch and epoch.owns(b)]
    damaged: list[Bundle] = []
    causes = []
    while found:
        bundle = found[-1]
        try:
            if not bundle.whole:
                raise Corrupt(f"checkpoints/{bundle.stem} is half written")
            checkpoint = Checkpoint(_state(objects, bundle), load_tensors(objects.read(bundle, "tensors")))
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
    for bundle in reversed(owned(objects, "checkpoints")):
        try:
            return _state(objects, bundle)
        except (Corrupt, Missing):
            continue
    return None


def saved_entries(state: dict[str, Any], tensors: "Tensors") -> list[Entry]:
    """Those that a checkpoint holds."""
    return [Entry(**{**e, "data": tensors[f"held.{n}"].tobytes()}) for n, e in enumerate(state["held"])]


def stored_refusals(objects: RunStore) -> list[dict[str, Any]]:
    """The notes of the last quarantined entries, newest first."""
    return state["intake"]["refused"][::-1] if (state := newest_state(objects)) else []


def _state(objects: RunStore, bundle: Bundle) -> dict[str, Any]:
    state: dict[str, Any] = objects.read_json(bundle, "state")
    return state


def _cost(objects: RunStore, damaged: Bundle, fallback: Checkpoint) -> str:
    kept = fallback.state["summary"]
    sentence = f"Going back to the one at update {kept['updates']:,}"
    try:
        gone = _state(objects, damaged)["summary"] if "state" in damaged.hashes else None
    except (Corrupt, Missing):
        gone = None
    if gone is None:
        return f"{sentence}. The steps between them count as lost, unless the log still has them."
    updates, steps = gone["updates"] - kept["updates"], gone["steps"]["consumed"] - kept["steps"]["consumed"]
    cost = f"{updates:,} updates and {steps:,} steps"
    return f"{sentence} costs {cost}, which count as lost unless the log still has them."


MAX_BRANCHES = 200


@dataclass
class History:
    """Within a branch, each version comes from the one before."""

    branches: list[dict[str, Any]] = field(default_factory=list)
    receipts: dict[str, dict[str, Any]] = field(default_factory=dict)  # by the order's id
    version: int | None = None  # the last one made

    def branch(self, how: str, first: int, epoch: int, parent: int | None, updates: int, steps: int) -> None:
        """`how` is start, resume or rollback."""
        where = {"how": how, "first": first, "epoch": epoch, "parent": parent}
        self.branches = [*self.branches, {**where, "updates": updates, "steps": steps}][-MAX_BRANCHES:]

    def parent(self, number: int, epoch: int) -> int | None:
        """None for the very first, and for those of a learner that died before its first checkpoint."""
        firsts = {branch["first"]: branch["parent"] for branch in self.branches if branch["epoch"] == epoch}
        return firsts.get(number, number - 1) if firsts else None
