"""Lays steps out as the arrays of a `TrajectorySchema`: T steps in each of B columns.

`TrajectoryBuilder` holds the arrays. Copies that step together fill it a row at a time. Steps that come at
any pace are kept as `Transition`s until a segment is due: `build_trajectory` takes them already sorted into
columns, and `pack_fragments` finds the columns itself.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import TrajectorySchema

Obs = TypeVar("Obs")  # an observation and its mask, in whatever form its owner keeps them
Stack = Callable[[list[Obs]], tuple[list[np.ndarray], np.ndarray | None]]  # to [N, ...] a leaf, and the masks


class TrajectoryBuilder:
    """The arrays of one trajectory of up to `length` steps.

    `cells` indexes the [T, B] grid as in NumPy: a row's number, or arrays of rows and columns. With `padded`,
    cells that are never set become padding that passes the schema's checks. Without it, every cell must be
    set.
    """

    def __init__(self, schema: TrajectorySchema, length: int, *, padded: bool) -> None:
        spec, allocate = schema.spec, np.zeros if padded else np.empty
        self._schema, self._padded = schema, padded
        self._arrays = {name: allocate(*kind) for name, kind in schema.layout(length).items()}
        self._obs = [self._arrays[f"obs.{n}"] for n in range(len(spec.observation.leaves))]
        self._masks = np.ones((length + 1, schema.envs, spec.logits), bool) if spec.mask_in else None
        self.reward = allocate((length, schema.envs))  # float64, so that returns can be summed in full
        for rows, leaf in zip(self._obs, spec.observation.leaves, strict=True) if padded else ():
            if (nearest_zero := np.clip(0, leaf.low, leaf.high)).any():
                rows[:] = nearest_zero.reshape(leaf.shape)

    def set_state(self, columns: Any, state: Any) -> None:
        """Sets the recurrent state from before the first step of these columns."""
        if self._schema.state_size:
            self._arrays["state"][columns] = state

    def set_observations(self, cells: Any, obs: Sequence[np.ndarray], mask: np.ndarray | None) -> None:
        """Sets what was seen before the steps in these cells. Row T has what followed the last step."""
        for rows, leaf in zip(self._obs, obs, strict=True):
            rows[cells] = leaf
        if self._masks is not None:
            self._masks[cells] = mask

    def set_actions(self, cells: Any, discrete: Any, continuous: Any, logp: Any) -> None:
        """Sets the actions' discrete and continuous parts, and their log-probabilities."""
        arrays = self._arrays
        arrays["logp"][cells] = logp
        # Most action spaces lack one of the two kinds, and converting a list of empty lists is slow.
        if arrays["choice"].size:
            arrays["choice"][cells] = discrete
        if arrays["real"].size:
            arrays["real"][cells] = continuous

    def set_outcomes(self, cells: Any, reward: Any, terminated: Any, truncated: Any, valid: Any) -> None:
        """Sets what came of the actions. Each truncated step also needs a row in `set_finals`."""
        arrays = self._arrays
        self.reward[cells], arrays["valid"][cells] = reward, valid
        arrays["terminated"][cells], arrays["truncated"][cells] = terminated, truncated

    def set_finals(self, obs: Sequence[Any], mask: Any) -> None:
        """Sets the observations and masks that followed the truncated steps, row by row of the grid."""
        self._arrays |= {f"final.{n}": np.array(leaf) for n, leaf in enumerate(obs)}
        if self._masks is not None:
            self._arrays["final_mask"] = np.array(mask)

    def finish(self, length: int) -> Tensors:
        """Returns the first `length` steps. The caller fills in `episodes`, `info` and `stream`."""
        arrays, masks = self._arrays, self._masks
        with np.errstate(over="ignore", invalid="ignore"):  # the learner names a reward that is not finite
            arrays["reward"][:length] = self.reward[:length]
        if masks is not None:
            arrays["mask"], arrays["last_mask"] = masks[:-1], masks[length]
            if self._padded:  # the action in a cell of padding must be legal too
                cells = ~arrays["valid"] & ~arrays["mask"].all(axis=-1)
                legal = arrays["mask"][cells].take(self._schema.spec.discrete_columns, axis=-1, mode="clip")
                arrays["choice"][cells] = legal.argmax(axis=-1)
        layout = self._schema.layout(length, len(arrays["final.0"]))
        return {name: arrays[name][: shape[0]] for name, (shape, _) in layout.items()}


@dataclass(slots=True)
class Transition(Generic[Obs]):
    """One step of one copy or agent. The last four fields are filled in once its outcome is known."""

    obs: Obs
    state: bytes | np.ndarray  # the recurrent state before the step, as float32
    discrete: Any
    continuous: Any
    logp: float
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    next_obs: Obs | None = None  # not needed after a termination

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


Fragment = list[Transition[Obs]]  # consecutive steps of one episode


def build_trajectory(
    columns: Sequence[Sequence[Transition[Obs]]], schema: TrajectorySchema, stack: Stack[Obs]
) -> Tensors:
    """Returns the trajectory whose columns hold these steps with no gaps, and padding after them.

    A column that stops in the middle of an episode has the next observation in the row after its last step,
    for the learner to bootstrap from. `episodes`, `info` and `stream` are left blank.
    """
    lengths = np.array([len(column) for column in columns])
    length, steps = int(lengths.max()), list(itertools.chain.from_iterable(columns))
    column_of, row_of = np.nonzero(np.arange(length) < lengths[:, None])
    cells, builder = (row_of, column_of), TrajectoryBuilder(schema, length, padded=True)
    truncated = np.array([step.truncated for step in steps])
    builder.set_observations(cells, *stack([step.obs for step in steps]))
    builder.set_actions(
        cells, [s.discrete for s in steps], [s.continuous for s in steps], [s.logp for s in steps]
    )
    builder.set_outcomes(cells, [s.reward for s in steps], [s.terminated for s in steps], truncated, True)
    used = np.flatnonzero(lengths).tolist()
    if schema.state_size:
        builder.set_state(used, [np.frombuffer(columns[n][0].state, np.float32) for n in used])
    if unfinished := [n for n in used if not columns[n][-1].done]:
        following = _next_observations([columns[n][-1] for n in unfinished])
        builder.set_observations((lengths[unfinished], unfinished), *stack(following))
    if by_row := sorted(np.flatnonzero(truncated).tolist(), key=row_of.__getitem__):
        builder.set_finals(*stack(_next_observations([steps[n] for n in by_row])))
    return builder.finish(length)


def pack_fragments(
    fragments: list[Fragment[Obs]], schema: TrajectorySchema, stack: Stack[Obs]
) -> Iterator[Tensors]:
    """Lays fragments end to end in the columns of as few trajectories as will hold them.

    A fragment that stops before both its episode and its trajectory do is marked as truncated. The learner
    then bootstraps there, and nothing flows from one fragment into the next.
    """
    steps = [len(fragment) for fragment in fragments]
    room = min(max(*steps, -(-sum(steps) // schema.envs)), schema.max_steps)
    packed = _pack_recurrent(fragments, room) if schema.state_size else _pack_end_to_end(fragments, room)
    for first in range(0, len(packed), schema.envs):
        group = packed[first : first + schema.envs]
        columns = [list(itertools.chain.from_iterable(pieces)) for pieces in group]
        length = max(map(len, columns))
        for pieces, column in zip(group, columns, strict=True):
            for piece in pieces[:-1] if len(column) == length else pieces:
                piece[-1].truncated = not piece[-1].terminated
        yield build_trajectory(columns, schema, stack)


def _next_observations(steps: list[Transition[Obs]]) -> list[Obs]:
    return [step.next_obs for step in steps if step.next_obs is not None]


def _pack_end_to_end(fragments: list[Fragment[Obs]], length: int) -> list[list[Fragment[Obs]]]:
    """Fills one column after another, and splits a fragment where its column is full."""
    columns: list[list[Fragment[Obs]]] = []
    room = 0
    for fragment in fragments:
        while fragment:
            if not room:
                columns.append([])
                room = length
            piece, fragment = fragment[:room], fragment[room:]
            columns[-1].append(piece)
            room -= len(piece)
    return columns


def _pack_recurrent(fragments: list[Fragment[Obs]], length: int) -> list[list[Fragment[Obs]]]:
    """Gives a column to each piece that starts with a state, and puts the others in the tightest gaps.

    A trajectory stores the state only before a column's first step, so all that may follow in the column is
    the start of an episode, whose state is blank.
    """
    pieces = [each[at : at + length] for each in fragments for at in range(0, len(each), length)]
    columns = [[piece] for piece in pieces if any(piece[0].state)]
    gaps = sorted((length - len(column[0]), n) for n, column in enumerate(columns))
    for piece in sorted((piece for piece in pieces if not any(piece[0].state)), key=len, reverse=True):
        if (tightest := bisect.bisect_left(gaps, (len(piece), 0))) == len(gaps):
            gaps.append((length, len(columns)))
            columns.append([])
        room, n = gaps.pop(tightest)
        columns[n].append(piece)
        bisect.insort(gaps, (room - len(piece), n))
    return columns
