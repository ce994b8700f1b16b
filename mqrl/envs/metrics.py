"""Episode metrics: one number an episode for a key of `info`, such as whether it ended in success."""

import zlib
from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np

from mqrl.config.sections import SUCCESS_KEYS
from mqrl.wire.schema import METRICS, Arrays
from mqrl.wire.tensors import Tensors

Numbers = dict[str, float]  # by key of `info`: what one step gave, or one episode's metrics
Tally = dict[str, tuple[float, float, int, float]]  # an episode so far: each key's last, sum, count and max


def add_step(tally: Tally, numbers: Numbers) -> None:
    for key, value in numbers.items():
        _, total, count, most = tally.get(key) or (0.0, 0.0, 0, value)
        tally[key] = value, total + value, count + 1, max(most, value)


class EpisodeMetrics:
    """Works out, sends and averages a run's metrics. `kinds` has each key's: last, sum, mean or max."""

    def __init__(self, kinds: Mapping[str, str]) -> None:
        self.kinds = kinds
        # A segment names a metric by this, so it stays readable when a resume changes the list.
        self._ids = {key: zlib.crc32(f"{kind} {key}".encode()) for key, kind in kinds.items()}
        self._keys = {number: key for key, number in self._ids.items()}

    def of(self, *tallies: Tally) -> Numbers:
        """Returns an episode's metrics. With several agents' tallies, each is a mean of those who gave it."""
        found: dict[str, list[float]] = {}
        for tally in tallies:
            for key, (last, total, count, most) in tally.items():
                value = {"last": last, "sum": total, "mean": total / count, "max": most}[self.kinds[key]]
                found.setdefault(key, []).append(value)
        return {key: sum(values) / len(values) for key, values in found.items()}

    def values(self, episodes: Iterable[Numbers], key: str) -> list[float]:
        """Returns a metric of each episode that has it.

        Many environments tell of a success or a cost only when there is one, so there silence counts as 0.
        """
        if key in SUCCESS_KEYS or self.kinds[key] == "sum":
            return [episode.get(key, 0.0) for episode in episodes]
        return [episode[key] for episode in episodes if key in episode]

    def means(self, episodes: Sequence[Numbers], known: Container[str] = ()) -> Numbers:
        """Returns the mean of each metric that these episodes gave, or that others are `known` to give."""
        given = set().union(*episodes)
        values = {key: self.values(episodes, key) for key in self.kinds if key in given or key in known}
        return {key: sum(own) / len(own) for key, own in values.items() if own}

    def encode(self, episodes: Iterable[Numbers]) -> Tensors:
        """Returns what a segment holds of the metrics of each row of its `episodes`: one array, or none."""
        rows = [(n, self._ids[key], value) for n, own in enumerate(episodes) for key, value in own.items()]
        return {METRICS: np.array(rows, np.float64)} if rows else {}

    def decode(self, arrays: Arrays, rows: Sequence[int]) -> list[Numbers]:
        """Returns the metrics of these rows, in rising order, of a segment's `episodes`."""
        episodes: dict[float, Numbers] = {row: {} for row in rows}
        if rows and (table := arrays.get(METRICS)) is not None:
            for row, number, value in table[table[:, 0] >= rows[0]].tolist():
                if row in episodes and number in self._keys:
                    episodes[row][self._keys[number]] = value
        return list(episodes.values())
