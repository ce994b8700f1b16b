"""The learner's two chains of increments: its replay, and the archive of what it consumed."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from mqrl.errors import Corrupt
from mqrl.learner.intake import Accepted
from mqrl.run.record import Record
from mqrl.run.stored.increments import Chain, newest_first
from mqrl.store import Missing
from mqrl.store.layout import Bundle, RunStore
from mqrl.training.interface import StoredReplay
from mqrl.wire.segment import encode
from mqrl.wire.tensors import load_tensors

log = logging.getLogger(__name__)

SWEEP_EVERY = 16  # retired increments
KEEP_READ_BYTES = 128 << 20  # of a chain that is being restored; the rest is read twice


class Bulk:
    def __init__(self, record: Record, objects: RunStore, replay: StoredReplay | None) -> None:
        self._objects, self._replay, self._archiving = objects, replay, record.config.archive.enabled
        self._chains = {kind: Chain(kind) for kind in ("replay", "archive")}
        self._consumed: list[bytes] = []
        # The oldest increment that each of the last checkpoints needs. A fallback may use any that is kept.
        self._needed: deque[int] = deque(maxlen=record.config.checkpoint.keep + 1)
        self._swept_to = 0

    def archive(self, batch: Sequence[Accepted]) -> None:
        if self._archiving:
            self._consumed += [accepted.entry.data or encode(accepted.segment) for accepted in batch]

    def continue_archive(self, newest: Bundle) -> None:
        """With no checkpoint to name it, the archive goes on from its newest increment."""
        self._chains["archive"].restore({"newest": asdict(newest)})

    def save(self, epoch: int) -> dict[str, Any]:
        if self._consumed:
            messages = {str(n): np.frombuffer(data, np.uint8) for n, data in enumerate(self._consumed)}
            self._chains["archive"].append(messages, epoch)
            self._consumed = []
        if self._replay and (increment := self._replay.take_increment()):
            self._chains["replay"].append(increment, epoch, self._replay.head)
            self._chains["replay"].retire(self._replay.tail)
        # Without `needed`, learners that each live for only a few checkpoints would never sweep.
        return {"needed": list(self._needed), **{kind: chain.save() for kind, chain in self._chains.items()}}

    def write(self) -> None:
        """Before the checkpoint that names them."""
        for chain in self._chains.values():
            chain.write(self._objects)

    def sweep(self, state: dict[str, Any]) -> None:
        """After that checkpoint. Listing costs more as the replay grows, so it is done only now and then."""
        oldest = min(self._needed) if len(self._needed) == self._needed.maxlen else 0
        if oldest >= self._swept_to + SWEEP_EVERY:
            found = self._objects.bundles("replay", half_written=True)
            self._objects.remove(bundle for bundle in found if bundle.number < oldest)
            self._swept_to = oldest
        self._needed.append(state["replay"]["oldest"])

    def restore(self, state: dict[str, Any]) -> None:
        """Every kept checkpoint shares the older increments, so damage costs them, not the run."""
        self._chains["archive"].restore(state["archive"])
        sound: list[tuple[Bundle, int]] = []
        at_hand: dict[int, bytes] = {}
        room = KEEP_READ_BYTES
        try:
            # All are checked before any is applied, since those before a damaged one must be left out.
            for bundle, end in newest_first(self._objects, state["replay"]):
                data = self._objects.read(bundle, "tensors")
                sound.append((bundle, end))
                if (room := room - len(data)) >= 0:
                    at_hand[bundle.number] = data
        except (Missing, Corrupt) as error:
            log.warning("Part of the stored replay is damaged: %s. Going on with the steps after it.", error)
        for bundle, _ in reversed(sound):
            assert self._replay
            data = at_hand.pop(bundle.number, b"") or self._objects.read(bundle, "tensors")
            self._replay.apply_increment(load_tensors(data))
        self._chains["replay"].restore(state["replay"], sound[::-1])
        self._needed.extend([*state["needed"], state["replay"]["oldest"]])
