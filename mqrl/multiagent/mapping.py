"""Maps the environment's agents to the policies that the config names."""

import fnmatch
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import quote

from mqrl.acting.network_spec import NetworkSpec
from mqrl.config.algo import ReplaySettings
from mqrl.config.sections import PolicySettings, PolicyStart
from mqrl.config.settings import Config
from mqrl.errors import BadInput, nearest
from mqrl.wire.spaces import EnvSpec


@dataclass(frozen=True)
class PolicyEntry:
    """One policy and its agents, with the config and spaces that it would have in a run of its own."""

    number: int
    name: str  # empty if the config has no map
    agents: tuple[int, ...]
    frozen: bool
    start: PolicyStart | None
    config: Config
    spec: EnvSpec
    net_spec: NetworkSpec

    @property
    def prefix(self) -> str:
        """The prefix of its tensors in versions and checkpoints.

        Dots are escaped, so that a policy's name is never taken for `replay.`.
        """
        return self.name and f"{quote(self.name, safe='').replace('.', '%2E')}/"

    @cached_property
    def shape(self) -> str:
        """A key that is equal for policies whose weights fit the same modules."""
        return json.dumps(
            [self.spec.to_json(), self.config.network.model_dump(mode="json"), self.net_spec.variant]
        )


PolicyMapping = dict[str, PolicyEntry]


def map_policies(
    config: Config, spec: EnvSpec, network_spec: Callable[[Config, EnvSpec], NetworkSpec]
) -> PolicyMapping:
    """Returns the run's policies by name. Refuses a config that does not fit the environment."""
    if not spec.agents:
        if wish := "[policies]" if config.policies else config.selfplay.enabled and "selfplay.enabled":
            raise BadInput(
                f"{wish} needs an environment with several agents, and {config.env.target} has one."
            )
        return {"": PolicyEntry(0, "", (), False, None, config, spec, network_spec(config, spec))}
    names, specs = list(spec.agents), list(spec.agents.values())
    mapping: PolicyMapping = {}
    for name, agents, settings in _groups(config, names):
        if name in mapping:
            raise BadInput(f"Two policies would be named {name!r}. Rename [policies.{name}].")
        for agent in agents:
            if changed := specs[agents[0]].differences(specs[agent]):
                fix = "Map them to different policies, as in: --set policies.all.agents='*' "
                raise BadInput(
                    f"{names[agents[0]]!r} and {names[agent]!r} cannot share a policy, as their spaces "
                    f"differ ({changed[0]:.300}). {fix}--set policies.all.separate=true"
                )
        own, spaces = config.of_policy(settings, len(mapping)), specs[agents[0]]
        mapping[name] = PolicyEntry(
            len(mapping),
            name,
            agents,
            settings.frozen,
            settings.start,
            own,
            spaces,
            network_spec(own, spaces),
        )
        if isinstance(own.algo, ReplaySettings) and not (config.selfplay.enabled or config.joint_steps):
            _require_replay_room(own.algo, 3 * config.segment_size * len(agents), name)
    if all(entry.frozen for entry in mapping.values()):
        raise BadInput("Every policy is frozen, so there is nothing to train.")
    if config.selfplay.enabled and (len(names) != 2 or len(mapping) != 1):
        raise BadInput(
            "Self-play needs two agents that share one policy. This run has "
            f"{len(names)} agents and {len(mapping)} {'policy' if len(mapping) == 1 else 'policies'}."
        )
    return mapping


def find_policy(mapping: PolicyMapping, name: str | None) -> PolicyEntry:
    """Returns the policy of this name, or the run's only one. Otherwise it says what to name."""
    if name is None and len(mapping) == 1:
        return next(iter(mapping.values()))
    if name is None:
        raise BadInput(f"This run has several policies, so name one: {listed(list(mapping))}.")
    if not any(mapping):
        raise BadInput(f"This run has one policy, which has no name. Leave {name!r:.80} out.")
    if (entry := mapping.get(name) or mapping.get(name.strip())) is None:
        hint = nearest(name, mapping) or f"It has {listed(list(mapping))}."
        raise BadInput(f"This run has no policy {name!r:.80}. {hint}")
    return entry


def listed(names: list[str]) -> str:
    """Returns the first few names, quoted, for a message."""
    return ", ".join(f"{name!r:.60}" for name in names[:12]) + (
        f" and {len(names) - 12:,} more" if len(names) > 12 else ""
    )


def matching(patterns: list[str], names: list[str], key: str) -> tuple[int, ...]:
    """Returns the numbers of the agents that fit any pattern.

    A pattern that fits none is refused, with `key` as the name of its setting.
    """
    found: set[int] = set()
    for pattern in patterns:
        literal = pattern.replace("[", "[[]")  # brackets are common in names
        if not (fits := {n for n, name in enumerate(names) if fnmatch.fnmatchcase(name, literal)}):
            hint = nearest(pattern, names) or f"The agents are {listed(names)}."
            raise BadInput(f"{key} names {pattern!r:.80}, which is no agent of this environment. {hint}")
        found |= fits
    return tuple(sorted(found))


def _groups(config: Config, names: list[str]) -> list[tuple[str, tuple[int, ...], PolicySettings]]:
    """Returns each policy's name, agents and settings. Every agent must be in exactly one."""
    if not config.policies:
        return [("", tuple(range(len(names))), PolicySettings())]
    groups: list[tuple[str, tuple[int, ...], PolicySettings]] = []
    owners: dict[int, str] = {}
    for name, settings in config.policies.items():
        agents = matching(settings.agents or [name], names, f"policies.{name}.agents")
        for agent in agents:
            if owners.setdefault(agent, name) != name:
                raise BadInput(f"The agent {names[agent]!r} is in two policies: {owners[agent]} and {name}.")
        groups += (
            [(names[n], (n,), settings) for n in agents] if settings.separate else [(name, agents, settings)]
        )
    if left_out := [name for n, name in enumerate(names) if n not in owners]:
        raise BadInput(f"No policy plays {listed(left_out)}. Add to the `agents` of one of [policies].")
    # Sorted by agent, so that the order of a config file's tables does not matter.
    return sorted(groups, key=lambda group: group[1])


def _require_replay_room(algo: ReplaySettings, moves: int, policy: str) -> None:
    if algo.replay_steps < moves:
        whose = f"the agents of {policy!r}" if policy else "all agents"
        raise BadInput(
            f"algo.replay_steps must hold three segments of the moves of {whose}: {moves:,} or more."
        )
