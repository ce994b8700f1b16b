"""The champions, for a learner or a collector."""

import contextlib
import logging
import threading
import time

from mqrl.errors import Corrupt, Unavailable
from mqrl.run.pacing import AWAITED_S, paced
from mqrl.run.patience import Patience
from mqrl.run.stored.champions import champions
from mqrl.store import Missing
from mqrl.store.layout import Bundle, RunStore
from mqrl.wire.tensors import Tensors, load_tensors

log = logging.getLogger(__name__)

LOOK_EVERY_S = 0.5
LOOKING_SHARE = 0.02  # of the time, at most, as the line grows long


class ChampionCache:
    def __init__(self, objects: RunStore, patience: Patience, parts: tuple[str, ...]) -> None:
        self._objects, self._patience, self._parts = objects, patience, parts
        self._line: dict[int, Bundle] | None = None
        self._due = 0.0
        self._damaged: set[int] = set()

    def champions(self) -> list[int]:
        """After the first, it looks on a thread of its own, so that an outage does not hold up training."""
        if self._line is None:
            self._patience.retry("The store", self._look)
        elif time.monotonic() >= self._due:
            self._due = float("inf")
            threading.Thread(target=self._try_to_look, name="champions", daemon=True).start()
        return list(self._line or ())

    def weights(self, number: int) -> Tensors | None:
        try:
            return (
                None
                if number in self._damaged
                else self._patience.retry("The store", lambda: self._read(number))
            )
        except (Missing, Corrupt) as error:
            self._damaged.add(number)
            log.warning("Champion %d is damaged: %s. The present version stands in for it.", number, error)
            return None

    def _read(self, number: int) -> Tensors:
        if number not in (self._line or ()):
            self._look()
        if not (bundle := (self._line or {}).get(number)):
            raise Missing("it is not in the store")
        return {
            n: a for part in self._parts for n, a in load_tensors(self._objects.read(bundle, part)).items()
        }

    def _look(self) -> None:
        self._line = {bundle.number: bundle for bundle in champions(self._objects)}

    def _try_to_look(self) -> None:
        started = time.monotonic()
        try:
            with contextlib.suppress(Unavailable):
                self._look()
        finally:
            every_s = paced(self._objects.store, LOOK_EVERY_S, AWAITED_S)
            self._due = started + min(max(every_s, (time.monotonic() - started) / LOOKING_SHARE), 30)
