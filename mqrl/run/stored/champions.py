"""The line of champions in the store. Each is a copy of its version, and none is ever changed or removed."""

import contextlib
from typing import Any

from mqrl.errors import Corrupt
from mqrl.run.stored.leftovers import write_copy
from mqrl.store import Missing
from mqrl.store.layout import PARTS, Bundle, RunStore, to_json

LISTED = 20  # the ratings that a champion's record repeats, so that status needs only the newest


def champions(objects: RunStore) -> list[Bundle]:
    """Oldest first. A version that has been champion twice stands in its later place."""
    latest = {bundle.number: bundle for bundle in objects.bundles("champions")}
    return sorted(latest.values(), key=lambda bundle: (bundle.epoch, bundle.number))


def promote(
    objects: RunStore, number: int, parts: dict[str, bytes], gap: float = 0.0, **facts: float
) -> dict[str, Any]:
    """Makes a version the champion, rated `gap` above the last one. Returns its entry in the pool."""
    line = champions(objects)
    pool = newest_pool(objects, line)
    entry = {"version": number, "rating": round((pool[-1]["rating"] if pool else 0.0) + gap, 1), **facts}
    pool = [*(other for other in pool if other["version"] != number), entry][-LISTED:]
    parts = {**{part: parts[part] for part in PARTS["versions"]}, "record": to_json({"pool": pool})}
    write_copy(objects, Bundle.of("champions", number, line[-1].epoch + 1 if line else 0, parts), parts)
    return entry


def read_league(objects: RunStore, about: dict[str, Any]) -> dict[str, Any]:
    """For status. `about` is what the learner says, with its `scores` by version."""
    line, scores = champions(objects), about["scores"]
    pool = [
        {"version": e["version"], "rating": e["rating"], "learner_score": scores.get(str(e["version"]))}
        for e in newest_pool(objects, line)
    ]
    counts = {key: value for key, value in about.items() if key != "scores"}
    return {"champion": line[-1].number if line else None, "champions": len(line), "pool": pool, **counts}


def newest_pool(objects: RunStore, line: list[Bundle]) -> list[dict[str, Any]]:
    for bundle in reversed(line):
        with contextlib.suppress(Missing, Corrupt):
            pool: list[dict[str, Any]] = objects.read_json(bundle, "record")["pool"]
            return pool
    return []
