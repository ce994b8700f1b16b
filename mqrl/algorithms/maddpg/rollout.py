"""The segments of `maddpg`: a row for each step of an environment, with all its agents side by side."""

from collections.abc import Sequence

import numpy as np

from mqrl.multiagent.episode import AgentStep, MultiAgentEpisode, PolicyId
from mqrl.multiagent.trajectories import Lane, pad_observations
from mqrl.wire.multiagent import JOINT, Bounds, TableSchema
from mqrl.wire.schema import BOOL, F32, Layout
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import Tensors


def joint_schema(spec: EnvSpec, rows: int, ensemble: int) -> TableSchema:
    """Returns the schema of the steps of all agents at once.

    Agent A has `A.obs.N`, `A.next.N`, `A.choice`, `A.real` and, with masks, `A.mask` and `A.next_mask`.
    With a column an agent, `acts` says who moved, `goes_on` who has a next observation, and `member` which
    sub-policy each has in this episode.
    """
    each = (len(spec.agents),)
    columns: Layout = {"reward": (each, F32), "acts": (each, BOOL), "goes_on": (each, BOOL)}
    columns["member"] = (each, np.dtype(np.uint8))
    bounds: Bounds = {"member": (0, ensemble - 1)}
    for agent, own in enumerate(spec.agents.values()):
        for n, leaf in enumerate(own.observation.leaves):
            names = (f"{agent}.obs.{n}", f"{agent}.next.{n}")
            columns |= dict.fromkeys(names, (leaf.shape, leaf.wire_dtype))
            bounds |= dict.fromkeys(names if leaf.kind != "box" else (), (leaf.low, leaf.high))
        columns[f"{agent}.choice"] = ((len(own.discrete_sizes),), np.dtype(np.int32))
        columns[f"{agent}.real"] = ((own.continuous_size,), F32)
        bounds |= {f"{agent}.choice": (0, own.discrete_sizes - 1), f"{agent}.real": (-1, 1)}
        if own.mask_in:
            columns |= dict.fromkeys((f"{agent}.mask", f"{agent}.next_mask"), ((own.logits,), BOOL))
    return TableSchema(columns, bounds, rows, rows)


class JointRows:
    """Records steps in that schema."""

    def __init__(self, schema: TableSchema, spec: EnvSpec) -> None:
        self._schema, self._specs = schema, list(spec.agents.values())
        self._begin()

    def note(
        self,
        episode: MultiAgentEpisode,
        closed: dict[int, AgentStep],
        sides: Sequence[PolicyId],
        lanes: Sequence[Lane | None],
    ) -> None:
        arrays, row = self._arrays, self._rows
        self._rows += 1
        arrays["member"][row] = [side.member for side in sides]
        for agent, seat in enumerate(episode.agents):
            if move := closed.get(agent):
                arrays["acts"][row, agent], arrays["reward"][row, agent] = True, move.reward
                arrays[f"{agent}.choice"][row], arrays[f"{agent}.real"][row] = move.discrete, move.continuous
            after = move.next_obs if move else seat.obs  # one who has just joined has not moved yet
            arrays["goes_on"][row, agent] = after is not None
            for when, mask, sight in (("obs", "mask", move and move.obs), ("next", "next_mask", after)):
                for n, leaf in enumerate(sight.leaves if sight else ()):
                    arrays[f"{agent}.{when}.{n}"][row] = leaf
                if sight and sight.mask is not None and sight.mask.any():
                    arrays[f"{agent}.{mask}"][row] = sight.mask

    def take(self) -> dict[str, Tensors]:
        arrays = {name: array[: self._rows] for name, array in self._arrays.items()}
        self._begin()
        return {JOINT: arrays}

    def _begin(self) -> None:
        layout = self._schema.layout(self._schema.max_rows)
        self._rows, self._arrays = 0, {name: np.zeros(*kind) for name, kind in layout.items()}
        for agent, spec in enumerate(self._specs):
            for when, mask in (("obs", "mask"), ("next", "next_mask")):
                pad_observations(self._arrays, spec, f"{agent}.{when}", f"{agent}.{mask}")
