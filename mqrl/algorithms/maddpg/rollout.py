"""The segments of `maddpg`: a row for each step of an environment, with all its agents side by side."""

import numpy as np

from mqrl.multiagent.episode import AgentStep, Assignment, MultiAgentEpisode
from mqrl.wire.multiagent import JOINT, Bounds, TableSchema
from mqrl.wire.schema import BOOL, F32, Layout
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import Tensors


def joint_schema(spec: EnvSpec, rows: int, ensemble: int) -> TableSchema:
    """Returns the schema of the steps of all agents at once.

    Agent A has `A.obs.N`, `A.next.N`, `A.choice`, `A.real` and, with masks, `A.mask` and `A.next_mask`.
    Three arrays have a column for each agent: `acts` says who moved, `goes_on` who has a next observation,
    and `member` which sub-policy each has in this episode.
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
    """A `StepRecorder` that writes a row of `joint_schema` for each step."""

    def __init__(self, schema: TableSchema, spec: EnvSpec) -> None:
        self._schema, self._specs = schema, list(spec.agents.values())
        self._allocate()

    def add(
        self, episode: MultiAgentEpisode, completed: dict[int, AgentStep], assignment: Assignment
    ) -> None:
        arrays, row = self._arrays, self._rows
        self._rows += 1
        arrays["member"][row] = [player.member for player in assignment.players]
        for agent, state in enumerate(episode.agents):
            if move := completed.get(agent):
                arrays["acts"][row, agent], arrays["reward"][row, agent] = True, move.reward
                arrays[f"{agent}.choice"][row], arrays[f"{agent}.real"][row] = move.discrete, move.continuous
            after = move.next_obs if move else state.obs  # an agent that has just joined has not moved yet
            arrays["goes_on"][row, agent] = after is not None
            for when, mask, obs in (("obs", "mask", move and move.obs), ("next", "next_mask", after)):
                for n, leaf in enumerate(obs.leaves if obs else ()):
                    arrays[f"{agent}.{when}.{n}"][row] = leaf
                if obs and obs.mask is not None and obs.mask.any():
                    arrays[f"{agent}.{mask}"][row] = obs.mask

    def take(self) -> dict[str, Tensors]:
        arrays = {name: array[: self._rows] for name, array in self._arrays.items()}
        self._allocate()
        return {JOINT: arrays}

    def _allocate(self) -> None:
        """Starts new arrays, in which an agent that does not move has a possible observation and mask."""
        layout = self._schema.layout(self._schema.max_rows)
        self._rows, self._arrays = 0, {name: np.zeros(*kind) for name, kind in layout.items()}
        for agent, spec in enumerate(self._specs):
            for when, mask in (("obs", "mask"), ("next", "next_mask")):
                for n, leaf in enumerate(spec.observation.leaves):
                    if leaf.kind != "box":
                        self._arrays[f"{agent}.{when}.{n}"][:] = leaf.low.reshape(leaf.shape)
                if spec.mask_in:
                    self._arrays[f"{agent}.{mask}"][:] = True
