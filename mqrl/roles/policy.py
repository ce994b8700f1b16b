"""A trained policy, taken home: `mqrl.load`."""

import os
from functools import cached_property
from typing import Any

import numpy as np

from mqrl.acting.actions import from_env, leaf_actions
from mqrl.acting.critic_actor import CriticActor
from mqrl.acting.q_actor import QActor
from mqrl.envs.batch import Misbehaved, leaf_value
from mqrl.envs.masks import flat_mask, require_legal_actions
from mqrl.errors import BadInput
from mqrl.roles.equipment import make_actor
from mqrl.run.record import Record, open_run
from mqrl.run.versions import load_version
from mqrl.store import open_store
from mqrl.wire.spaces import MASK_KEY
from mqrl.wire.tensors import Tensors


def load(
    run: str | None = None, store: str | os.PathLike[str] | None = None, version: int | str = "latest"
) -> "Policy":
    """Reads a version from the store: a number, "latest" or "best". It needs no Redis, environment or GPU.

    `run` and `store` default to MQRL_RUN and MQRL_STORE, and then to the only run in `./runs`.
    """
    store = os.environ.get("MQRL_STORE") or "runs" if store is None else store
    objects, record = open_run(open_store(store), run or os.environ.get("MQRL_RUN") or None)
    return Policy(record, *load_version(objects, version))


class Policy:
    """Takes one raw observation at a time, as the environment gives it."""

    def __init__(self, record: Record, version: int, tensors: Tensors) -> None:
        self.version = version
        self._record, self._tensors = record, tensors
        self._actor = make_actor(record)
        self._actor.load(tensors)

    def act(
        self, obs: Any, state: np.ndarray | None = None, mask: Any = None, deterministic: bool = True
    ) -> tuple[Any, np.ndarray | None]:
        """An action that the environment accepts, and the state to pass next. An episode starts with None.

        `mask` is `info["action_mask"]`. One that is inside a Dict observation is found there.
        """
        spec = self._record.spec
        leaves = self._leaves(obs)
        decision = self._actor.act(
            leaves, self._masks(obs, mask), self._state(state), deterministic=deterministic
        )
        parts = [
            a[0] if leaf.kind == "discrete" else a[0, ...]
            for leaf, a in zip(spec.action.leaves, decision.action, strict=True)
        ]
        return spec.action.join(parts), decision.state[0] if decision.state.size else None

    def value(self, obs: Any, state: np.ndarray | None = None, mask: Any = None, action: Any = None) -> float:
        """The expected discounted return, in units of reward. `state` and `mask` are as for `act`.

        An algorithm that learns Q gives that of its own best legal action, or of `action`.
        """
        if replay := self._record.config.replay:
            assert isinstance(self._actor, QActor | CriticActor)
            leaves, chosen = self._leaves(obs), None if action is None else self._action(action)
            return float(self._actor.value(leaves, self._masks(obs, mask), chosen)[0]) / replay.reward_scale
        if action is not None:
            raise BadInput(
                f"{self._record.config.algo.name} values observations, not actions. Leave `action` out."
            )
        import torch

        from mqrl.nets.network import as_tensor

        with torch.inference_mode():
            tensors = [as_tensor(leaf) for leaf in self._leaves(obs)]
            return float(self._network.estimate(tensors, as_tensor(self._state(state))))

    @cached_property
    def _network(self) -> Any:
        from mqrl.nets.network import Network

        network = Network(self._record.plan, self._record.config.import_dirs).eval()
        network.load_arrays(self._tensors)
        return network

    def _masks(self, obs: Any, mask: Any) -> np.ndarray | None:
        spec = self._record.spec
        if mask is None and spec.mask_in == "observation":
            mask = obs.get(MASK_KEY)
        try:
            masks = None if mask is None else flat_mask(spec, mask)[None]
            if masks is not None:
                require_legal_actions(spec, masks)
        except Misbehaved as error:
            raise BadInput(str(error)) from None
        return masks

    def _action(self, action: Any) -> tuple[np.ndarray, np.ndarray]:
        space = self._record.spec.action
        try:
            values = [leaf_value(leaf, action).reshape(1, -1) for leaf in space.leaves]
        except Misbehaved:
            values = []
        fits = [
            (value >= leaf.low.astype(value.dtype)).all() and (value <= leaf.high.astype(value.dtype)).all()
            for leaf, value in zip(space.leaves, values, strict=False)
        ]
        if not (fits and all(fits)):
            raise BadInput(f"The action {action!r:.80} is not in {space}.")
        return from_env(leaf_actions(self._record.spec, self._record.plan.bounds), values)

    def _leaves(self, obs: Any) -> list[np.ndarray]:
        try:
            leaves = [leaf_value(leaf, obs)[None] for leaf in self._record.spec.observation.leaves]
        except Misbehaved as error:
            raise BadInput(f"{error} The policy takes one {self._record.spec.observation}.") from None
        for leaf, value in zip(self._record.spec.observation.leaves, leaves, strict=True):
            flat = value.reshape(-1)
            if not np.isfinite(flat).all() or (
                leaf.kind != "box" and ((flat < leaf.low) | (flat > leaf.high)).any()
            ):
                raise BadInput(
                    f"The observation {leaf.name and repr(leaf.name) + ' '}is not finite, or out of range."
                )
        return leaves

    def _state(self, state: np.ndarray | None) -> np.ndarray:
        blank = self._actor.blank_state(1)
        if state is not None and np.size(state) != blank.size:
            raise BadInput(
                f"This policy's state has {blank.size} numbers, not {np.size(state)}. Pass what act returned."
            )
        return blank if state is None else np.array(state, np.float32).reshape(blank.shape)
