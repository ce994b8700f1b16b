"""Joins the steps of an archive's trajectories into episodes again."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import Rows


@dataclass(frozen=True)
class Episode:
    """N steps of one copy. Unless it `terminated`, it was truncated, or the archive lacks the rest."""

    obs: list[np.ndarray]  # [N + 1, ...] for each leaf
    mask: np.ndarray | None  # [N + 1, logits]
    discrete: np.ndarray
    continuous: np.ndarray
    reward: np.ndarray
    terminated: bool
    is_whole: bool = False  # whether it is known to have every step from its reset to its end


def episodes_of(segments: Iterable[Tensors]) -> Iterator[Episode]:
    """Yields each episode as it ends, and last those that never did. Every step is in one of them.

    A segment does not have the observation after a termination, so there the one before is repeated.
    """
    # By stream and column: the clock of the segment that would continue it, its pieces so far, and
    # whether those begin with a reset.
    unfinished: dict[tuple[int, int], tuple[int, list[Episode], bool]] = {}
    for segment in segments:
        rows, (length, columns) = Rows.of(segment), segment["valid"].shape
        (stream, clock), done = segment["stream"].tolist(), segment["terminated"] | segment["truncated"]
        for column in range(columns):
            # Copies at their own pace start a new stream, with a negative id, whenever one of them is lost.
            expected, pieces, has_start = unfinished.get((stream, column), (0, [], stream >= 0))
            if expected != clock:  # a segment between the two was dropped
                yield from [_joined(pieces)] if pieces else ()
                pieces, has_start = [], False
            steps = np.flatnonzero(segment["valid"][:, column])
            for own in np.split(steps, np.flatnonzero(done[steps, column]) + 1):
                if len(own):
                    pieces.append(_piece(segment, rows, own, column))
                    if done[own[-1], column]:
                        yield replace(_joined(pieces), is_whole=has_start)
                        pieces, has_start = [], True
            # A stream with a negative id counts segments, and any other counts steps.
            unfinished[stream, column] = clock + (1 if stream < 0 else length), pieces, has_start
    yield from (_joined(pieces) for _, pieces, _ in unfinished.values() if pieces)


def _piece(segment: Tensors, rows: Rows, steps: np.ndarray, column: int) -> Episode:
    cells, terminated = (
        steps * segment["valid"].shape[1] + column,
        bool(segment["terminated"][steps[-1], column]),
    )
    seen = np.append(cells, cells[-1] if terminated else rows.next[cells[-1]])
    discrete, continuous, reward = (segment[name][steps, column] for name in ("choice", "real", "reward"))
    mask = None if rows.mask is None else rows.mask[seen]
    return Episode([leaf[seen] for leaf in rows.obs], mask, discrete, continuous, reward, terminated)


def _joined(pieces: list[Episode]) -> Episode:
    def observed(parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([*(part[:-1] for part in parts), parts[-1][-1:]])

    obs = [observed(list(parts)) for parts in zip(*(piece.obs for piece in pieces), strict=True)]
    masks = [piece.mask for piece in pieces if piece.mask is not None]
    discrete, continuous, reward = (
        np.concatenate([getattr(piece, name) for piece in pieces])
        for name in ("discrete", "continuous", "reward")
    )
    return Episode(
        obs, observed(masks) if masks else None, discrete, continuous, reward, pieces[-1].terminated
    )
