"""Lays the moves at many tables out as the parts of a segment."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from mqrl.multiagent.episode import AgentStep, MultiAgentEpisode, PolicyId
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import TrajectorySchema

Lane = tuple[str, int]  # a part, and a column of it


class Scribe(Protocol):
    def note(
        self,
        episode: MultiAgentEpisode,
        closed: dict[int, AgentStep],
        sides: Sequence[PolicyId],
        lanes: Sequence[Lane | None],
    ) -> None:
        """After each step of a table. `closed` has the moves whose outcome that step showed."""

    def take(self) -> dict[str, Tensors]:
        """The parts of a segment, from what has been noted since the last."""


class Lanes:
    """A trajectory for each policy. A column has one agent's moves with no gaps, and padding after them.

    A move joins its column once its outcome is known, which in a turn-based game may be a segment later.
    """

    def __init__(self, schemas: dict[str, TrajectorySchema]) -> None:
        self._schemas = schemas
        self._moves: dict[str, dict[int, list[AgentStep]]] = defaultdict(lambda: defaultdict(list))

    def note(
        self,
        episode: MultiAgentEpisode,
        closed: dict[int, AgentStep],
        sides: Sequence[PolicyId],
        lanes: Sequence[Lane | None],
    ) -> None:
        for agent, move in closed.items():
            if lane := lanes[agent]:
                self._moves[lane[0]][lane[1]].append(move)

    def take(self) -> dict[str, Tensors]:
        parts = {part: _trajectory(self._schemas[part], columns) for part, columns in self._moves.items()}
        self._moves.clear()
        return parts


def pad_observations(arrays: Tensors, spec: EnvSpec, obs: str, *masks: str) -> None:
    """Where nobody moved, observations and masks must still be possible ones."""
    for n, leaf in enumerate(spec.observation.leaves):
        if leaf.kind != "box":
            arrays[f"{obs}.{n}"][:] = leaf.low.reshape(leaf.shape)
    for name in masks if spec.mask_in else ():
        arrays[name][:] = True


def _trajectory(schema: TrajectorySchema, columns: dict[int, list[AgentStep]]) -> Tensors:
    spec, length = schema.spec, max(map(len, columns.values()))
    finals = sorted(
        ((t, column), move.next_obs)
        for column, moves in columns.items()
        for t, move in enumerate(moves)
        if move.done and move.next_obs
    )
    arrays = {name: np.zeros(*kind) for name, kind in schema.layout(length, len(finals)).items()}
    masks = arrays["mask"] = np.ones((length + 1, schema.envs, spec.logits), bool)
    pad_observations(arrays, spec, "obs")
    for column, moves in columns.items():
        count, closing = len(moves), None if moves[-1].done else moves[-1].next_obs
        sights = [move.obs for move in moves] + ([closing] if closing else [])
        for n, leaves in enumerate(zip(*(sight.leaves for sight in sights), strict=True)):
            arrays[f"obs.{n}"][: len(sights), column] = leaves
        if spec.mask_in:
            masks[: len(sights), column] = [sight.mask for sight in sights]
            if count < length:  # the padding's choice must be legal too
                legal = np.append(masks[count, column], False)[spec.discrete_columns]
                arrays["choice"][count, column] = legal.argmax(axis=1)
        for name, field in {
            "choice": "discrete",
            "real": "continuous",
            "logp": "logp",
            "reward": "reward",
        }.items():
            arrays[name][:count, column] = [getattr(move, field) for move in moves]
        arrays["terminated"][:count, column] = [move.done and not move.next_obs for move in moves]
        arrays["valid"][:count, column] = True
        if schema.state_size:
            arrays["state"][column] = moves[0].memory
    for row, (cell, sight) in enumerate(finals):
        arrays["truncated"][cell] = True
        for n, leaf in enumerate(sight.leaves):
            arrays[f"final.{n}"][row] = leaf
        if spec.mask_in:
            arrays["final_mask"][row] = sight.mask
    del arrays["mask"]
    return arrays | ({"mask": masks[:-1], "last_mask": masks[-1]} if spec.mask_in else {})
