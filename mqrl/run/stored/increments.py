"""Data that is too large to save whole in each checkpoint: the replay, and the archive.

Each checkpoint adds one bundle to a chain, and names the newest. A bundle's `link` names the one before it.
What a killed or deposed learner wrote after its last checkpoint is in no chain, so nothing counts twice.

The archive's chain thus has every segment that the run consumed, in order, exactly once.
"""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from mqrl.errors import BadInput, Corrupt, indented
from mqrl.run.catalog import chosen_run, chosen_store
from mqrl.run.record import Record, open_run
from mqrl.run.stored.checkpoints import newest_state
from mqrl.store import Missing, Store, open_store
from mqrl.store.layout import Bundle, RunStore, to_json
from mqrl.wire.segment import decode
from mqrl.wire.tensors import Tensors, dump_tensors, load_tensors


class Chain:
    """The learner's end of a chain. The training thread appends, and the checkpointer's thread writes."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._newest: Bundle | None = None
        self._ends: deque[tuple[int, int]] = deque()  # (number, end) of each that is still needed
        self._unwritten: deque[tuple[Bundle, dict[str, bytes]]] = deque()

    def append(self, tensors: Tensors, epoch: int, end: int = 0) -> None:
        """Adds a bundle, to be written later. `end` is the position that its data reaches, for `retire`."""
        link = {"before": self._newest and asdict(self._newest), "end": end}
        parts = {"tensors": dump_tensors(tensors), "link": to_json(link)}
        self._newest = Bundle.of(self.kind, self._newest.number + 1 if self._newest else 0, epoch, parts)
        self._unwritten.append((self._newest, parts))
        if end:
            self._ends.append((self._newest.number, end))

    def retire(self, position: int) -> None:
        """Drops the bundles that end at or before `position` from those that a checkpoint needs."""
        while self._ends and self._ends[0][1] <= position:
            self._ends.popleft()

    def write(self, objects: RunStore) -> None:
        """Writes the bundles that were appended since the last call. After a failure, call it again."""
        while self._unwritten:
            objects.write(*self._unwritten[0])
            self._unwritten.popleft()

    def save(self) -> dict[str, Any]:
        """Returns what a checkpoint keeps of the chain: its newest bundle, and the oldest that is needed."""
        return {
            "newest": self._newest and asdict(self._newest),
            "oldest": self._ends[0][0] if self._ends else 0,
        }

    def restore(self, state: dict[str, Any], ends: list[tuple[Bundle, int]] | None = None) -> None:
        self._newest = state["newest"] and Bundle(**state["newest"])
        self._ends = deque((bundle.number, end) for bundle, end in ends or [])


def newest_first(objects: RunStore, state: dict[str, Any]) -> Iterator[tuple[Bundle, int]]:
    """Yields the bundles of a saved chain, each with its `end`. A broken link raises Missing or Corrupt."""
    named = state["newest"]
    while named and named["number"] >= state["oldest"]:
        link = objects.read_json(bundle := Bundle(**named), "link")
        yield bundle, link["end"]
        named = link["before"]


def read_archive(run: str | None = None, store: str | os.PathLike[str] | None = None) -> Iterator[Tensors]:
    """Yields each archived segment as a dict of NumPy arrays, oldest first. It needs no Redis or torch.

    `run` and `store` default to MQRL_RUN and MQRL_STORE, and then to the only run in `./runs`.
    """
    return segments(open_run(chosen_store(store), chosen_run(run or None))[0])


def segments(objects: RunStore) -> Iterator[Tensors]:
    """Returns an iterator over a run's archived segments. It raises at once if the run has no archive."""
    state = newest_state(objects)
    if not (state and state["archive"]["newest"]):
        raise BadInput(f"The run {objects.run!r} has no archive. Train it with --set archive.enabled=true.")

    def each() -> Iterator[Tensors]:
        try:
            for bundle, _ in reversed(list(newest_first(objects, state["archive"]))):
                messages = load_tensors(objects.read(bundle, "tensors"))
                for n in range(len(messages)):
                    yield decode(messages[str(n)].tobytes()).arrays
        except (Missing, Corrupt) as error:
            raise Corrupt(f"The archive of {objects.run!r} is damaged: {error}") from None

    return each()


def starting_archive(store: Store, record: Record) -> Iterator[Tensors]:
    """Returns the segments that `start.archive` names. It raises at once if they do not fit this run."""
    start = record.config.start
    objects, source = open_run(open_store(start.store) if start.store else store, start.archive)
    changed = source.spec.differences(record.spec)
    # Actions are stored relative to their bounds, and an on-policy run's have none.
    unbounded = any(leaf.kind == "box" and not leaf.bounded.all() for leaf in record.spec.action.leaves)
    if not changed and unbounded and source.net_spec.bounds != record.net_spec.bounds:
        changed = [f"algo.action_bounds: {source.net_spec.bounds} -> {record.net_spec.bounds}"]
    theirs, ours = (own.algorithm.describe_segments(own.policies) for own in (source, record))
    if not changed and theirs != ours:
        changed = [f"segments: {theirs} -> {ours}"]
    rows, replay = 3 * source.config.segment_size, record.config.replay
    if changed:
        raise BadInput(
            f"The archive of {start.archive!r} does not fit this run (there -> here):{indented(changed)}"
        )
    if not replay or rows > replay.replay_steps:
        raise BadInput(
            f"algo.replay_steps must be {rows:,} or more, to hold three of the archive's segments."
        )
    return segments(objects)
