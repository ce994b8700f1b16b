"""The champions of self-play. Each is a copy of its version, and none is ever changed or removed."""

import contextlib
import logging
import threading
import time
from typing import TYPE_CHECKING, Any

from mqrl.errors import Corrupt, Unavailable
from mqrl.run.pacing import AWAITED_S, paced
from mqrl.run.retry import Retrier
from mqrl.store import Missing
from mqrl.store.layout import PARTS, Bundle, RunStore, to_json, write_copy

if TYPE_CHECKING:
    from mqrl.wire.tensors import Tensors

log = logging.getLogger(__name__)

LISTED = 20  # the ratings that a champion's record repeats, so that status needs only the newest

LOOK_EVERY_S = 0.5
LOOKING_SHARE = 0.02  # the most of its time that a cache spends listing, however many champions there are


def champions(objects: RunStore) -> list[Bundle]:
    """Lists the champions, oldest first. A version that has been champion twice stands in its later place."""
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
    """Returns `league` in the status. `about` is what the learner says, with its `scores` by version."""
    line, scores = champions(objects), about["scores"]
    pool = [
        {"version": e["version"], "rating": e["rating"], "learner_score": scores.get(str(e["version"]))}
        for e in newest_pool(objects, line)
    ]
    counts = {key: value for key, value in about.items() if key != "scores"}
    return {"champion": line[-1].number if line else None, "champions": len(line), "pool": pool, **counts}


def newest_pool(objects: RunStore, line: list[Bundle]) -> list[dict[str, Any]]:
    """Returns the recent champions' ratings, from the newest champion whose record can be read."""
    for bundle in reversed(line):
        with contextlib.suppress(Missing, Corrupt):
            pool: list[dict[str, Any]] = objects.read_json(bundle, "record")["pool"]
            return pool
    return []


class ChampionCache:
    """Gives a learner or a collector the list of champions, and the given `parts` of their weights."""

    def __init__(self, objects: RunStore, retrier: Retrier, parts: tuple[str, ...]) -> None:
        self._objects, self._retrier, self._parts = objects, retrier, parts
        self._line: dict[int, Bundle] | None = None
        self._due = 0.0
        self._damaged: set[int] = set()

    def champions(self) -> list[int]:
        """Returns the champions' version numbers, oldest first.

        After the first call, it lists them on a thread of its own, so that an outage does not hold up
        training.
        """
        if self._line is None:
            self._retrier.retry("The store", self._refresh)
        elif time.monotonic() >= self._due:
            self._due = float("inf")
            threading.Thread(target=self._try_to_refresh, name="champions", daemon=True).start()
        return list(self._line or ())

    def weights(self, number: int) -> "Tensors | None":
        """Returns a champion's weights, or None if they are damaged or gone."""
        if number in self._damaged:
            return None
        try:
            return self._retrier.retry("The store", lambda: self._read(number))
        except (Missing, Corrupt) as error:
            self._damaged.add(number)
            log.warning("Champion %d is damaged: %s. The present version stands in for it.", number, error)
            return None

    def _read(self, number: int) -> "Tensors":
        from mqrl.wire.tensors import load_tensors  # NumPy, which `mqrl status` does without

        if number not in (self._line or ()):
            self._refresh()
        if not (bundle := (self._line or {}).get(number)):
            raise Missing("it is not in the store")
        return {
            n: a for part in self._parts for n, a in load_tensors(self._objects.read(bundle, part)).items()
        }

    def _refresh(self) -> None:
        self._line = {bundle.number: bundle for bundle in champions(self._objects)}

    def _try_to_refresh(self) -> None:
        started = time.monotonic()
        try:
            with contextlib.suppress(Unavailable):
                self._refresh()
        finally:
            every_s = paced(self._objects.store, LOOK_EVERY_S, AWAITED_S)
            self._due = started + min(max(every_s, (time.monotonic() - started) / LOOKING_SHARE), 30)
