"""A run's versions: where each came from, what it scored, and what keeps it."""

import contextlib
from typing import Any

from mqrl.broker.versions import Version
from mqrl.errors import Corrupt
from mqrl.run.stored.best import best, scores
from mqrl.run.stored.champions import champions
from mqrl.run.stored.checkpoints import History, newest_state
from mqrl.run.stored.epochs import owned
from mqrl.run.stored.versions import kept_versions
from mqrl.store import Missing
from mqrl.store.layout import RunStore


def lineage(objects: RunStore, published: Version | None, *, everything: bool) -> dict[str, Any]:
    """Returns the kept versions, the branches that they lie on, and the changes of settings and stages.

    With `everything`, it also lists the versions of which only a score is left.
    """
    state, leader = newest_state(objects), best(objects)
    history = History(**state["history"]) if state else History()
    kept, saved = kept_versions(objects), _checkpointed(objects)
    if published:
        kept.setdefault(published.number, published.bundle)
    listed = {bundle.number: bundle for bundle in objects.bundles("scores") if everything} | kept
    marks = {
        "latest": [bundle.number for bundle in owned(objects, "versions")[-1:]],
        "published": [published.number] if published else [],
        "best": [leader[0].number] if leader else [],
        "champion": (line := [bundle.number for bundle in champions(objects)])[-1:],
        "past champion": line[:-1],
        "pinned": [bundle.number for bundle in objects.bundles("pins")],
        "checkpoint": [*saved, *(bundle.number for bundle in objects.bundles("trainers"))],
    }
    scored = scores(objects, listed)
    versions = [
        {
            "version": number,
            "parent": history.parent(number, bundle.epoch),
            "steps": scored.get(number, {}).get("steps", saved.get(number)),
            "score": scored.get(number, {}).get("mean"),
            "sample": "greedy_mean" in scored.get(number, {}),
            "episodes": len(scored.get(number, {}).get("returns", ())),
            "kept": number in kept,
            "marks": [mark for mark, numbers in marks.items() if number in numbers],
        }
        for number, bundle in sorted(listed.items())
    ]
    branches = [{key: value for key, value in b.items() if key != "epoch"} for b in history.branches]
    return {"run": objects.run, "versions": versions, "branches": branches, "changes": history.changes}


def _checkpointed(objects: RunStore) -> dict[int, int]:
    """Returns the steps trained on at each kept checkpoint, by its version."""
    found = {}
    for bundle in owned(objects, "checkpoints"):
        with contextlib.suppress(Missing, Corrupt):
            summary = objects.read_json(bundle, "state")["summary"]
            found[summary["version"]] = summary["trained_steps"]
    return found
