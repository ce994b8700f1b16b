"""Adapts PettingZoo's parallel and turn-based environments to `MultiAgentEnv`."""

import sys
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from gymnasium import spaces

from mqrl.envs.batch import (
    InfoTotals,
    Misbehaved,
    as_number,
    last_leaves,
    leaf_value,
    read_mask,
    require_legal_actions,
)
from mqrl.envs.describe import MaskFinder, called, describe, is_mask_source, takes
from mqrl.envs.metrics import Numbers
from mqrl.envs.multiagent import AgentObs, MultiAgentEnv, MultiAgentStep
from mqrl.errors import BadInput
from mqrl.wire.spaces import EnvSpec

MAX_AGENTS = 1000


def is_pettingzoo(env: object) -> bool:
    zoo = sys.modules.get("pettingzoo")  # whoever made one has imported it
    return zoo is not None and isinstance(env, zoo.AECEnv | zoo.ParallelEnv)


def pettingzoo_env(env: Any, info: InfoTotals, finder: MaskFinder, *, at_once: bool) -> MultiAgentEnv:
    """Returns the adapter for one of PettingZoo's environments.

    With `at_once`, a turn-based environment is played as a parallel one if it says that it can be.
    """
    from pettingzoo import AECEnv
    from pettingzoo.utils.conversions import aec_to_parallel

    if not isinstance(env, AECEnv):
        return _Parallel(env, info, finder)
    if at_once and getattr(env, "metadata", {}).get("is_parallelizable"):
        return _Parallel(aec_to_parallel(env), info, finder)
    return _TurnBased(env, info, finder)


class _Adapter:
    """What the two adapters share: the agents' numbers, spaces, observations and masks."""

    spec: EnvSpec

    def __init__(self, env: Any, info: InfoTotals, finder: MaskFinder) -> None:
        self.metadata: Mapping[str, Any] = getattr(env, "metadata", {})
        self._env, self._info, self._finder = env, info, finder
        self._specs: list[EnvSpec] = []

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()

    def _describe(self, infos: Mapping[Any, Any], *, turn_based: bool) -> None:
        """Finds each agent's spaces and mask, from the infos of the first reset."""
        env = self._env
        self._names = list(getattr(env, "possible_agents", ()))
        if not 0 < len(self._names) <= MAX_AGENTS or len(set(map(str, self._names))) < len(self._names):
            raise BadInput(
                f"A PettingZoo environment must list 1 to {MAX_AGENTS:,} agents in possible_agents, each "
                "under a name of its own, those who join later too."
            )
        self._numbers = {name: n for n, name in enumerate(self._names)}
        # An agent that joins later, or is not the first to move, may not have been given its mask yet.
        given = {key: None for info in infos.values() if isinstance(info, Mapping) for key in info}
        starters = {env.agent_selection} if turn_based else set(env.agents)
        for name in self._names:
            both = env.observation_space(name), env.action_space(name)
            info = {} if isinstance(both[1], spaces.Box) else infos.get(name) if name in starters else given
            try:
                self._specs.append(describe(*both, self._finder.find(*both, info, self._has_method)))
            except BadInput as error:
                raise BadInput(f"Agent {name!r:.80}: {error}") from None
        agents = dict(zip(map(str, self._names), self._specs, strict=True))
        self.spec = replace(self._specs[0], agents=agents, turn_based=turn_based)

    def _number(self, name: Any) -> int:
        if name not in self._numbers:
            raise Misbehaved(f"The agent {name!r:.80} is not in possible_agents. List every agent there.")
        return self._numbers[name]

    def _observe(self, name: Any, obs: Any, info: Any, *, to_move: bool) -> AgentObs:
        """Returns an agent's checked observation and mask. If it is not `to_move`, these are its last."""
        spec = self._specs[self._number(name)]
        try:
            leaves = (
                [leaf_value(leaf, obs) for leaf in spec.observation.leaves]
                if to_move
                else last_leaves(spec, obs)
            )
            if not spec.mask_in:
                if spec.logits:
                    self._finder.refuse_late(info)
                return AgentObs(leaves, None)
            if spec.mask_in == "method":  # it may know nothing of an agent that has left
                info = {spec.mask_name: self._mask_from_method(spec.mask_name, name)} if to_move else {}
            mask = read_mask(spec, obs, info or {})
            if to_move:
                require_legal_actions(spec, mask[None])
        except Misbehaved as error:
            raise Misbehaved(f"Agent {name!r:.80}: {error}") from None
        return AgentObs(leaves, mask)

    def _method(self, method: str) -> Any:
        """Returns the attribute of this name from the outermost wrapper that has it, or None."""
        layer = self._env
        while not hasattr(layer, method) and (inner := vars(layer).get("env") or vars(layer).get("aec_env")):
            layer = inner
        return getattr(layer, method, None)

    def _has_method(self, method: str) -> bool:
        found = self._method(method)
        return is_mask_source(found) or (callable(found) and takes(found, self._names[0]))

    def _mask_from_method(self, method: str, agent: Any) -> Any:
        """Returns the agent's mask from a method of the environment.

        The method takes the agent, or gives all agents' masks, or gives that of the agent whose turn it is.
        """
        found = self._method(method)
        masks = found(agent) if callable(found) and takes(found, agent) else called(found)
        return masks[agent] if isinstance(masks, Mapping) and agent in masks else masks


class _Parallel(_Adapter):
    """An environment in which all agents move at once."""

    def reset(self, seed: int | None = None) -> MultiAgentStep:
        result = self._env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise Misbehaved("reset() must return (observations, infos), as PettingZoo's does.")
        if not self._specs:
            self._describe(result[1], turn_based=False)
        return MultiAgentStep(_require_a_mover(self._to_move(*result, gone=())), {}, {})

    def step(self, actions: Mapping[int, Any]) -> MultiAgentStep:
        result = self._env.step({self._names[agent]: action for agent, action in actions.items()})
        if not (isinstance(result, tuple) and [isinstance(x, Mapping) for x in result] == [True] * 5):
            raise Misbehaved("step() must return five dicts by agent, as PettingZoo's does.")
        obs, rewards, ended, cut, infos = result
        present, left, numbers = set(self._env.agents), dict[int, AgentObs | None](), {}
        for agent in actions:
            name = self._names[agent]
            if (info := infos.get(name)) and (given := self._info.add(info)):
                numbers[agent] = given
            if cut.get(name) and not ended.get(name):
                left[agent] = self._observe(name, obs.get(name), infos.get(name), to_move=False)
            elif ended.get(name) or name not in present:
                left[agent] = None
        earned = {self._number(name): as_number(reward) for name, reward in rewards.items()}
        # Many environments keep agents that have ended in `agents`, and go on flagging them.
        gone = {name for name in present if ended.get(name) or cut.get(name)}
        return MultiAgentStep(self._to_move(obs, infos, gone), earned, left, numbers)

    def _to_move(
        self, obs: Mapping[Any, Any], infos: Mapping[Any, Any], gone: Container[Any]
    ) -> dict[int, AgentObs]:
        return {
            self._number(name): self._observe(name, obs.get(name), infos.get(name), to_move=True)
            for name in self._env.agents
            if name not in gone
        }


class _TurnBased(_Adapter):
    """An environment in which one agent moves at a time."""

    def reset(self, seed: int | None = None) -> MultiAgentStep:
        self._env.reset(seed=seed)
        if not self._specs:
            self._describe(self._env.infos, turn_based=True)
        result = self._next_turn()
        _require_a_mover(result.to_move)
        return result

    def step(self, actions: Mapping[int, Any]) -> MultiAgentStep:
        self._env.step(*actions.values())
        return self._next_turn()

    def _next_turn(self) -> MultiAgentStep:
        """Steps past the agents that have ended, up to the next that is to move.

        `last()` gives all that an agent has earned since its own last move, on whoever's turn that was.
        """
        env, numbers = self._env, dict[int, Numbers]()
        result = MultiAgentStep({}, {}, {}, numbers)
        while env.agents and not result.to_move:
            name = env.agent_selection
            agent, (obs, reward, ended, cut, info) = self._number(name), env.last()
            result.rewards[agent] = result.rewards.get(agent, 0.0) + as_number(reward)
            if info and (given := self._info.add(info)):
                numbers[agent] = given
            if not (ended or cut):
                result.to_move[agent] = self._observe(name, obs, info, to_move=True)
            elif agent in result.left:
                raise Misbehaved(f"The agent {name!r:.80} has ended, but step(None) did not remove it.")
            else:
                result.left[agent] = None if ended else self._observe(name, obs, info, to_move=False)
                env.step(None)
        return result


def _require_a_mover(to_move: dict[int, AgentObs]) -> dict[int, AgentObs]:
    if not to_move:
        raise Misbehaved("After reset(), no agent is to move. Put those who start in `agents`.")
    return to_move
