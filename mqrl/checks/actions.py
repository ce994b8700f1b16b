"""The part of `mqrl queue audit` that checks a segment's actions against the version that it names."""

import contextlib

import numpy as np

from mqrl.broker.queue import Entry
from mqrl.errors import Corrupt
from mqrl.run.actors import make_actor
from mqrl.run.record import Record
from mqrl.run.reports.audit import Finding
from mqrl.run.stored.versions import kept_versions
from mqrl.store import Missing
from mqrl.store.layout import RunStore
from mqrl.wire.demonstrations import MARK
from mqrl.wire.segment import Segment
from mqrl.wire.tensors import Tensors, load_tensors

DEVIATIONS = 7.0  # standard deviations, which real exploration noise never reaches


class ActionAudit:
    """Runs each segment's version on its observations, and collects the misfits in `finding`.

    A recorded log-probability is worked out again. Where none is recorded, the noise must be within bounds.
    """

    def __init__(self, objects: RunStore, record: Record, cached: dict[int, bytes]) -> None:
        self._cached = cached  # acting parts that only Redis may have
        self.finding = Finding(note="no segment at hand has a version that is still kept")
        self._objects, self._record = objects, record
        self._stored = kept_versions(objects)
        self._number: int | None = None
        self._loaded = False

    def add(self, entry: Entry, segment: Segment) -> None:
        arrays, finding = segment.arrays, self.finding
        if not {"obs.0", "choice", "real", "logp", "valid"} <= arrays.keys():
            finding.note = "does not apply: this run's segments are not the steps of a single agent"
        elif MARK not in arrays and self._load(segment.version):  # no version chose a demonstration
            if isinstance(found := self._actor.misfits(arrays, self._outputs(arrays), DEVIATIONS), str):
                finding.note = f"does not apply: {found}"
                return
            finding.checked += 1
            finding.note = f"{finding.checked:,} segments, whose versions are still kept"
            # With a process for each copy, a column's first step may have begun under an earlier version.
            first = int(self._record.config.is_paced)
            if (count := int((found.steps & arrays["valid"])[first:].sum())) > found.allowed:
                finding.problems.append(
                    f"{entry.id}, from {entry.sender}, does not fit version {segment.version}: "
                    f"{count:,} of {int(arrays['valid'].sum()):,} actions {found.what}."
                )

    def _load(self, number: int) -> bool:
        """Gives the actor that version. Returns whether it could still be read."""
        if number != self._number:
            if self._number is None:
                self._actor = make_actor(self._record, objects=self._objects)
            self._number, self._loaded = number, False
            with contextlib.suppress(KeyError, Missing, Corrupt):
                data = self._cached.get(number) or self._objects.read(self._stored[number], "acting")
                self._actor.load(load_tensors(data))
                self._loaded = True
        return self._loaded

    def _outputs(self, arrays: Tensors) -> np.ndarray:
        """Returns the head's outputs [T, B, outputs], with memory carried and cleared as a collector does."""
        carries = arrays["valid"] & ~arrays["terminated"] & ~arrays["truncated"]
        state, rows = arrays.get("state", np.zeros((carries.shape[1], 0), np.float32)), []
        for t, carry in enumerate(carries):
            out, state = self._actor.forward(_observation(arrays, t), state)
            rows.append(out.copy())
            state = state * carry[:, None]
        return np.stack(rows)


def _observation(arrays: Tensors, t: int) -> list[np.ndarray]:
    return [arrays[f"obs.{n}"][t] for n in range(sum(name.startswith("obs.") for name in arrays))]
