"""`mqrl.load`, which reads a trained policy for use in the user's own program."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from mqrl.acting.actions import from_env, leaf_actions
from mqrl.algorithms.interface import ValueFunction
from mqrl.api.objects import recall
from mqrl.envs.batch import Misbehaved, flat_mask, leaf_value, require_legal_actions
from mqrl.envs.observer import observe_state
from mqrl.errors import BadInput
from mqrl.multiagent.policy_map import weights_of
from mqrl.run.actors import make_actor
from mqrl.run.catalog import chosen_run, chosen_store
from mqrl.run.record import Record, open_run
from mqrl.run.stored.code import ready_to_act
from mqrl.run.stored.versions import load_version
from mqrl.wire.spaces import MASK_KEY, Space
from mqrl.wire.tensors import Tensors


def load(
    run: str | None = None,
    store: str | os.PathLike[str] | None = None,
    version: int | str = "latest",
    policy: str | None = None,
    *,
    trust_code: bool = False,
) -> "Policy":
    """Reads a version: a number, "latest", "best" or "champion". It needs no Redis, environment or GPU.

    `run` and `store` default to MQRL_RUN and MQRL_STORE, and then to the only run in `./runs`. `policy` names
    one of a run that has several. Code that was shipped with the run is run only with `trust_code`.
    """
    objects, record = open_run(chosen_store(store), chosen_run(run or None))
    recall({**record.config.table(), "env": None, "eval": None})
    record = ready_to_act(objects, record, trusted=trust_code, option="trust_code=True")
    record.policy(policy)  # a wrong name is refused before any weights are read
    return Policy(record, *load_version(objects, version), policy)


class Policy:
    """A trained policy. It takes raw observations, as the environment gives them."""

    def __init__(self, record: Record, version: int, tensors: Tensors, name: str | None = None) -> None:
        self.version = version
        self._record, self._entry = record, record.policy(name)
        self._tensors, self._game = weights_of(tensors, self._entry), record.spec.game
        self._actor = make_actor(record, entry=self._entry)
        self._actor.load(self._tensors)

    def act(
        self, obs: Any, state: np.ndarray | None = None, mask: Any = None, deterministic: bool = True
    ) -> tuple[Any, np.ndarray | None]:
        """Returns an action that the environment accepts, and the state to pass next.

        An episode starts with a state of None. `mask` is the environment's, such as `info["action_mask"]` or
        what `action_masks()` gives. One that is inside a Dict observation is found there. For a game of
        OpenSpiel's, `obs` may be its state.
        """
        actions, states = self._decide(
            self._leaves(obs), self._masks([obs], [mask]), self._state(state), deterministic
        )
        return self._entry.spec.action.each(actions)[0], None if states is None else states[0]

    def act_batch(
        self, observations: Any, states: Any = None, masks: Any = None, deterministic: bool = True
    ) -> tuple[Any, np.ndarray | None]:
        """Acts on B observations in one pass. Returns a vector environment's actions, and states [B, size].

        `observations` is a list of what `act` takes, or is stacked as a vector environment gives it. `states`
        and `masks` have an entry for each. An episode starts with a state of None, or of zeros.
        """
        spec = self._entry.spec
        if _is_stacked(observations, spec.observation):
            leaves = self._stacked_leaves(observations)
            each: list[Any] = [{}] * len(leaves[0])
            if masks is None and spec.mask_in == "observation" and spec.mask_name in observations:
                masks = _unstacked(observations[spec.mask_name])
        else:
            each = _entries("observations", observations)
            leaves = [np.concatenate(column) for column in zip(*map(self._leaves, each), strict=True)]
        if not each:
            raise BadInput("`observations` is empty. act_batch needs one or more.")
        if states is None:
            memory = self._actor.blank_state(len(each))
        else:
            memory = np.concatenate([self._state(state) for state in _entries("states", states, len(each))])
        masks = [None] * len(each) if masks is None else _entries("masks", masks, len(each))
        actions, states = self._decide(leaves, self._masks(each, masks), memory, deterministic)
        return spec.action.join(actions), states

    def value(self, obs: Any, state: np.ndarray | None = None, mask: Any = None, action: Any = None) -> float:
        """Returns the expected discounted return, in units of reward. `state` and `mask` are as for `act`.

        An algorithm that learns Q gives that of its own best legal action, or of `action`.
        """
        value, algorithm = self._value_function, self._record.algorithm
        if not algorithm.values_actions:
            if action is not None:
                raise BadInput(f"{algorithm.name} values observations, not actions. Leave `action` out.")
            return value(self._leaves(obs), None, self._state(state), None)
        leaves, chosen = self._leaves(obs), None if action is None else self._action(action)
        return value(leaves, self._masks([obs], [mask]), self._state(None), chosen)

    @cached_property
    def _value_function(self) -> ValueFunction:
        return self._record.algorithm.value_function(self._record.spec, self._actor, self._tensors)

    def _decide(
        self, leaves: list[np.ndarray], masks: np.ndarray | None, states: np.ndarray, deterministic: bool
    ) -> tuple[list[np.ndarray], np.ndarray | None]:
        """Returns each leaf [B, ...] of the actions, and the next states if there is anything to keep."""
        decision = self._actor.act(leaves, masks, states, deterministic=deterministic)
        # An actor may keep a state only to explore with, which stays blank in deterministic play.
        remembers = self._entry.net_spec.state_size or decision.state.any()
        return decision.action, decision.state if remembers else None

    def _masks(self, observations: list[Any], given: list[Any]) -> np.ndarray | None:
        """Checks each observation's mask, and returns them as [B, options], or None if none has one."""
        spec, found = self._entry.spec, list(map(self._find_mask, observations, given))
        if all(mask is None for mask in found):
            return None
        try:
            masks = np.array([np.ones(spec.logits, bool) if m is None else flat_mask(spec, m) for m in found])
            require_legal_actions(spec, masks)
        except Misbehaved as error:
            raise BadInput(str(error)) from None
        return masks

    def _find_mask(self, obs: Any, mask: Any) -> Any:
        """Returns `mask`, or else the one in the observation, if any."""
        spec = self._entry.spec
        if mask is None and self._game and hasattr(obs, "current_player"):
            mask = observe_state(obs).mask
        elif mask is None and spec.mask_in == "observation":
            mask = obs.get(spec.mask_name)
        elif mask is None and spec.mask_in and (spec.mask_in, spec.mask_name) != ("info", MASK_KEY):
            source = f"env.unwrapped.{spec.mask_source}" if spec.mask_in == "method" else spec.mask_source
            raise BadInput(f"This policy has only ever chosen among legal actions. Pass mask={source}.")
        return mask

    def _action(self, action: Any) -> tuple[np.ndarray, np.ndarray]:
        """Checks an action of the environment's, and converts it to the network's form."""
        space = self._entry.spec.action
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
        return from_env(leaf_actions(self._entry.spec, self._entry.net_spec.bounds), values)

    def _leaves(self, obs: Any) -> list[np.ndarray]:
        """Checks an observation, and returns its arrays as a batch of one."""
        if self._game and hasattr(obs, "current_player"):
            obs = observe_state(obs).leaves[0]
        try:
            leaves = [leaf_value(leaf, obs)[None] for leaf in self._entry.spec.observation.leaves]
        except Misbehaved as error:
            raise BadInput(f"{error} The policy takes one {self._entry.spec.observation}.") from None
        return self._in_range(leaves)

    def _stacked_leaves(self, observations: Any) -> list[np.ndarray]:
        """Checks a vector environment's observations, and returns their arrays [B, ...]."""
        space = self._entry.spec.observation
        try:
            count = len(space.leaves[0].pick(observations))
        except (LookupError, TypeError):
            count = 1  # so that `leaf_value` names what is missing
        try:
            return self._in_range([leaf_value(leaf, observations, (count,)) for leaf in space.leaves])
        except Misbehaved as error:
            raise BadInput(f"{error} act_batch takes a list or a stack of {space}.") from None

    def _in_range(self, leaves: list[np.ndarray]) -> list[np.ndarray]:
        for leaf, value in zip(self._entry.spec.observation.leaves, leaves, strict=True):
            if misfit := leaf.misfit(value):
                raise BadInput(f"The observation is not finite, or out of range: {misfit}.")
        return leaves

    def _state(self, state: np.ndarray | None) -> np.ndarray:
        """Checks a recurrent state, and returns it as a batch of one. None gives an episode's first."""
        blank = self._actor.blank_state(1)
        if state is not None and np.size(state) != blank.size:
            raise BadInput(
                f"This policy's state has {blank.size} numbers, not {np.size(state)}. Pass what act returned."
            )
        return blank if state is None else np.array(state, np.float32).reshape(blank.shape)


def _is_stacked(observations: Any, space: Space) -> bool:
    """Returns whether the observations are nested as one of them is, with the batch inside each array."""
    if isinstance(observations, tuple):
        return bool(space.tree["kind"] == "tuple")
    is_array = hasattr(observations, "dtype") and observations.dtype != object
    return is_array or isinstance(observations, Mapping)


def _unstacked(value: Any) -> list[Any]:
    """Splits nested arrays [B, ...] into B values that are nested alike."""
    if isinstance(value, Mapping):
        return [dict(zip(value, row, strict=True)) for row in _unstacked(tuple(value.values()))]
    return list(zip(*map(_unstacked, value), strict=True) if isinstance(value, tuple) else value)


def _entries(name: str, values: Any, count: int | None = None) -> list[Any]:
    """Returns an argument of `act_batch` as a list, which must have `count` entries if that is given."""
    try:
        entries = _unstacked(values) if isinstance(values, Mapping) else list(values)
    except (TypeError, ValueError):
        raise BadInput(f"`{name}` should be a list or an array, not {values!r:.80}.") from None
    if count is not None and len(entries) != count:
        raise BadInput(f"`{name}` has {len(entries)} entries, and there are {count} observations.")
    return entries
