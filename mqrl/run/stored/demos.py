"""A run's own copy of its demonstrations: a chain of increments, each with some encoded segments.

A data set's are written before the run is recorded, and a controller's with the learner's checkpoints. Each
link's `end` is the number of observations so far.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mqrl.errors import BadInput, Corrupt
from mqrl.run.demos.npz import read_npz
from mqrl.run.demos.steps import demonstrations
from mqrl.run.record import Record
from mqrl.run.stored.increments import Chain, newest_first
from mqrl.store import Missing
from mqrl.store.layout import Bundle, RunStore
from mqrl.wire.demonstrations import rows_in
from mqrl.wire.segment import Segment, encode
from mqrl.wire.tensors import Tensors, load_tensors

log = logging.getLogger(__name__)

KIND = "demos"
INCREMENT_BYTES = 16 << 20


@dataclass
class Totals:
    """How much has been demonstrated, and how well."""

    steps: int = 0  # that can be learned from
    rows: int = 0
    episodes: int = 0
    scored: int = 0  # those of the episodes that are of the present task
    returns: float = 0.0  # their sum

    @property
    def return_mean(self) -> float | None:
        return self.returns / self.scored if self.scored else None

    def add(self, segment: Tensors, *, scores: bool = True) -> None:
        episodes = segment["episodes"]
        returns = episodes[(episodes[:, 1] > 0) & scores, 0]  # one of length 0 is only counted
        self.steps, self.rows = self.steps + int(segment["valid"].sum()), self.rows + rows_in(segment)
        self.episodes, self.scored = self.episodes + len(episodes), self.scored + len(returns)
        self.returns += float(returns.sum())

    def __str__(self) -> str:
        score = f", with a mean return of {self.return_mean:.5g}" if self.scored else ""
        return f"{self.steps:,} steps and {self.episodes:,} whole episode{'s' * (self.episodes != 1)}{score}"


def check_data_set(record: Record, on_progress: Callable[[], None]) -> Totals:
    """Reads all of the data set in `start.demos`, and raises BadInput unless it fits the run."""
    totals = Totals()
    for segment in _read(record, on_progress):
        totals.add(segment)
    if not totals.steps:
        raise BadInput(
            f"{record.config.start.demos} has no step to learn from. The last step of an episode that was "
            "cut short does not count."
        )
    return totals


def copy_data_set(objects: RunStore, record: Record, on_progress: Callable[[], None]) -> None:
    """Stores that data set with the run, an increment at a time."""
    chain, messages, size, rows = Chain(KIND), list[bytes](), 0, 0

    def write() -> None:
        append(chain, messages, 0, rows)
        chain.write(objects)

    for segment in _read(record, on_progress):
        if size >= INCREMENT_BYTES:
            write()
            messages, size = [], 0
        messages.append(encode(Segment(0, 0, segment)))
        size, rows = size + len(messages[-1]), rows + rows_in(segment)
    write()


def append(chain: Chain, messages: Sequence[bytes], epoch: int, rows: int) -> None:
    chain.append({str(n): np.frombuffer(data, np.uint8) for n, data in enumerate(messages)}, epoch, rows)


def increments(objects: RunStore, newest: dict[str, Any] | None) -> tuple[list[Bundle], int]:
    """Returns the chain up to that bundle, oldest first, and the observations that it holds at most."""
    found: list[tuple[Bundle, int]] = []
    try:
        found.extend(newest_first(objects, {"newest": newest, "oldest": 0}))  # as far as its links are sound
    except (Missing, Corrupt) as error:
        _report_damage(error)
    return [bundle for bundle, _ in reversed(found)], found[0][1] if found else 0


def messages_in(objects: RunStore, bundle: Bundle) -> list[bytes]:
    """Returns an increment's encoded segments, or none if it is damaged."""
    try:
        messages = load_tensors(objects.read(bundle, "tensors"))
    except (Missing, Corrupt) as error:
        _report_damage(error)
        return []
    return [messages[str(n)].tobytes() for n in range(len(messages))]


def _report_damage(error: Exception) -> None:
    log.warning("Part of the stored demonstrations is damaged: %s. Going on with the rest.", error)


def _read(record: Record, on_progress: Callable[[], None]) -> Iterator[Tensors]:
    start = record.config.start
    if start.minari_id is None:
        blocks, source = read_npz(str(start.demos), record.spec), Path(str(start.demos)).name
    else:
        from mqrl.run.demos.minari import read_minari

        blocks, source = read_minari(start.minari_id, record.spec), str(start.demos)
    for segment in demonstrations(blocks, record, source):
        on_progress()
        yield segment
