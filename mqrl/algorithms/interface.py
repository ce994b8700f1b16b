"""What the rest of mqrl asks of an algorithm.

`Algorithm` answers as an on-policy actor-critic would, and `OffPolicyAlgorithm` as one with a replay. A
subclass overrides what differs. Methods that need torch import it themselves, as collectors do without.
"""

import contextlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from mqrl.acting import actor as acting
from mqrl.acting.forward import Forward
from mqrl.acting.hindsight import HindsightSampler
from mqrl.acting.network_spec import NetworkSpec
from mqrl.acting.off_policy_actor import OffPolicyActor
from mqrl.acting.paced_rollout import PacedRollout
from mqrl.acting.rollout import Rollout, Sampler
from mqrl.algorithms import DEFAULT, names_where
from mqrl.config.algo import AlgoSettings, CriticSettings, LearningSettings, ReplaySettings
from mqrl.config.sections import OF_THE_WHOLE_RUN
from mqrl.config.settings import Config
from mqrl.envs.batch import EnvBatch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.envs.processes import ProcessCopies
from mqrl.errors import BadInput
from mqrl.multiagent.mapping import PolicyEntry, PolicyMapping
from mqrl.training.replay.buffer import estimated_bytes
from mqrl.wire.multiagent import MultiAgentSchema
from mqrl.wire.schema import Schema
from mqrl.wire.segment import MAX_ARRAYS
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import TrajectorySchema

if TYPE_CHECKING:
    import torch

    from mqrl.multiagent.league import Champions
    from mqrl.multiagent.matches import VersionPlayer
    from mqrl.multiagent.policy_map import ActorCache, PolicyStore
    from mqrl.nets.network import ActingNetwork
    from mqrl.training.interface import Trainable
    from mqrl.training.off_policy import OffPolicyTrainer
    from mqrl.training.on_policy import Trainer

# From observations [1, ...], their mask, memory and action to a value, in units of reward.
ValueFunction = Callable[[list[np.ndarray], Any, np.ndarray, Any], float]


@dataclass(frozen=True)
class Run:
    """A run as its algorithm sees it, with no Redis and no store."""

    spec: EnvSpec
    policies: PolicyMapping
    schema: Schema
    make_forward: Callable[[PolicyEntry], Forward]
    champions: "Champions | None"  # these two need the store
    policy_store: "PolicyStore | None"

    @property
    def policy(self) -> PolicyEntry:
        """The first policy, which in most runs is the only one."""
        return next(iter(self.policies.values()))


class StepCost(NamedTuple):
    """What a step of one copy usually takes."""

    wall_s: float
    cpu_s: float  # the part of that in which the copy's own process computes

    def __str__(self) -> str:
        return f"{1000 * self.wall_s:.3g} ms each" if self.wall_s < 1 else f"{self.wall_s:.3g} s each"


@dataclass(frozen=True)
class Facts:
    """What is known of a new run before it is recorded."""

    spec: EnvSpec  # with several agents, their spaces are in `spec.agents`
    step: StepCost | None  # None for a well-known id and for an outside simulator, which are not timed
    steps: int | None  # the budget, `--steps`
    gpu: bool  # whether the learner is expected to have one


class Fitted(NamedTuple):
    """A default that follows from facts. It is printed as "Chose KEY = VALUE, as WHY."."""

    value: Any
    why: str


def log_range(low: float, high: float) -> dict[str, Any]:
    """Returns a dimension of a search space, in which equal ratios are equally likely."""
    return {"low": low, "high": high, "log": True}


class Algorithm:
    """One algorithm under one config. Its attributes say what it can do, and its methods make its parts."""

    Settings: ClassVar[type[LearningSettings]] = AlgoSettings
    Actor: ClassVar[type[acting.Actor]] = acting.Actor

    family: ClassVar[str] = "actor-critic"  # a run can start from the weights of another of its family
    network_settings: ClassVar[tuple[str, ...]] = ()  # those that decide the shape or meaning of its weights
    fixed_settings: ClassVar[tuple[str, ...]] = ("optimizer",)  # others that a resume may not change
    # Those that `mqrl set` changes with no restart, beside the schedules. Its trainer reads them as it goes.
    live_settings: ClassVar[tuple[str, ...]] = (
        "gamma", "max_grad_norm", "value_lr_ratio", "epochs", "minibatches", "gae_lambda", "value_weight",
    )  # fmt: skip
    before_the_setting: ClassVar[dict[str, Any]] = {}  # what an older record means by leaving a setting out
    self_play_defaults: ClassVar[dict[str, Any]] = {}
    clone_defaults: ClassVar[dict[str, Any]] = {"network.log_std": -1.0}  # by dotted key, with demonstrations
    advice: ClassVar[dict[str, str]] = {}  # what status suggests for a busy `learner` or for few `credits`
    # What `mqrl sweep` searches if it is given no space. Bounds have the type of their setting.
    search_space: ClassVar[dict[str, dict[str, Any]]] = {
        "algo.lr": log_range(1e-4, 5e-3),
        "algo.gamma": {"choices": [0.95, 0.98, 0.99, 0.995, 0.999]},
    }

    sends_trajectories: ClassVar[bool] = True  # which gateways and several ranks need
    sends_gradients: ClassVar[bool] = False  # then a segment's size depends on the network's
    runs_own_network: ClassVar[bool] = False  # whether collectors have no use for an exported one
    samples: ClassVar[bool] = (
        True  # whether its policy is a distribution, which may play better than its mode
    )
    takes_demonstrations: ClassVar[bool] = True
    mlp_only: ClassVar[bool] = False
    first_priorities: ClassVar[bool] = False  # whether collectors send a priority with each step
    values_actions: ClassVar[bool] = False  # whether `value_function` gives Q, as opposed to V

    def __init__(self, config: Config) -> None:
        self.config, self.name = config, config.algo.name
        self.settings: Any = config.algo

    def fitted_defaults(self, facts: Facts) -> dict[str, Fitted]:
        """Returns, by dotted key, the defaults of a new run that follow from the facts.

        They are asked for once, and recorded. A preset, the shape of any starting weights and the user's
        settings lie over them.
        """
        return {}

    def defaults_for_a_clone(self, facts: Facts) -> dict[str, Fitted]:
        """Returns the defaults that differ where a run has demonstrations. They lie over any preset."""
        own = self.clone_defaults if self.config.start.demos else {}
        keys = [key for key in own if key != "network.log_std" or facts.spec.continuous_size]
        return {key: Fitted(own[key], "the policy starts as a clone of the demonstrator") for key in keys}

    # What it accepts. Each check raises `BadInput`.

    def check_config(self) -> None:
        """Refuses settings of other tables that do not fit the algorithm."""
        config = self.config
        config.require_same_for_all_policies(OF_THE_WHOLE_RUN)
        if config.start.archive and not config.replay:
            others = names_where(lambda other: issubclass(other, OffPolicyAlgorithm))
            raise BadInput(f"start.archive needs a replay, and {self.name} has none; these have: {others}.")
        if config.start.demos and not self.takes_demonstrations:
            others = names_where(lambda other: other.takes_demonstrations)
            raise BadInput(f"{self.name} cannot learn from start.demos; these can: {others}.")
        if config.start.controller and config.staleness.lockstep:
            raise BadInput(
                "A controller is not played in lockstep. Give start.demos a data set of its steps."
            )
        if config.archive.enabled and not (self.sends_trajectories or config.replay):
            raise BadInput(f"archive.enabled keeps trajectories, and {self.name} sends none.")
        if config.external and (obstacle := self.gateway_obstacle()):
            raise BadInput(f"An outside simulator trains through a gateway, and {obstacle}.")

    def check_environment(self, spec: EnvSpec) -> None:
        """Refuses an environment for its agents, or for the way that they take turns."""

    def check_spaces(self, spec: EnvSpec) -> None:
        """Refuses the spaces of one policy."""

    def gateway_obstacle(self) -> str | None:
        """Returns why no gateway can serve this run, if none can."""
        config = self.config
        if not self.sends_trajectories:
            others = names_where(lambda other: other.sends_trajectories)
            return f"a gateway cannot serve {self.name}; use {others} or your own algorithm"
        if config.policies or config.selfplay.enabled:
            return "a gateway serves one agent, with no [policies] and no self-play"
        if config.staleness.lockstep:
            return "a gateway cannot keep staleness.lockstep, since its clients set their own pace"
        if config.start.controller:
            return "a gateway cannot play the controller in start.demos; give it a data set of logged steps"
        return "a run with algo.offline collects nothing" if config.offline else None

    def fixed_keys(self) -> tuple[str, ...]:
        """Returns the names of all its settings that a resume may not change."""
        return (*self.network_settings, *self.fixed_settings)

    def require_one_agent(self, spec: EnvSpec) -> None:
        if spec.agents:
            target = self.config.env.target
            raise BadInput(
                f"{self.name} trains one agent, and {target} has several. Use --algo ppo or maddpg."
            )

    # Its network.

    def outputs(self, spec: EnvSpec) -> int:
        """Returns the width of the head that acts: by default, a number for each option and each float."""
        return spec.logits + spec.continuous_size

    def network_spec(self, spec: EnvSpec) -> NetworkSpec:
        self.check_spaces(spec)
        config = self.config
        # Any setting of a user's may decide which tensors the trainer has.
        shaping = None if config.plugin else {"optimizer", "prioritized", *self.network_settings}
        variant = json.dumps(self.settings.model_dump(mode="json", include=shaping))
        return NetworkSpec.of(spec, config, self.outputs(spec), variant, mlp_only=self.mlp_only)

    def has_images(self, spec: EnvSpec) -> bool:
        """Whether the network of any agent would have a CNN."""
        for own in spec.agents.values() or [spec]:
            # A misfit is reported later, unless a policy's own settings mend it.
            with contextlib.suppress(BadInput):
                if self.network_spec(own).images:
                    return True
        return False

    def make_network(self, net_spec: NetworkSpec) -> "ActingNetwork":
        from mqrl.nets.network import ActorCritic

        return ActorCritic(net_spec)

    def value_function(self, spec: EnvSpec, actor: acting.Actor, weights: Tensors) -> ValueFunction:
        """Returns what `Policy.value` calls. `actor` has these weights already."""
        from mqrl.nets.network import ActorCritic

        network = ActorCritic(actor.net_spec).eval()
        network.load_arrays(weights)
        return lambda obs, mask, state, action: network.estimate(obs, state)

    # Its collecting half.

    def schema(self, spec: EnvSpec, policies: PolicyMapping, weights: int) -> Schema:
        """Returns what a segment must look like. `weights` is their count, if it sends gradients."""
        if not spec.agents:
            return self.trajectory_schema(next(iter(policies.values())))
        parts = {str(e.number): self.trajectory_schema(e) for e in policies.values() if not e.frozen}
        return self.multi_agent_schema(
            spec, policies, parts, sum(len(own.layout(0)) for own in parts.values())
        )

    def trajectory_schema(self, entry: PolicyEntry) -> TrajectorySchema:
        """With several agents, a policy's trajectory has a column for each that it plays, and no `info`."""
        config = entry.config
        columns = config.collector.envs * (1 if config.selfplay.enabled else len(entry.agents) or 1)
        info = 0 if entry.agents else len(config.env.info)
        priorities = bool(self.first_priorities and config.replay and config.replay.uses_priorities)
        steps, state_size = config.collector.segment_steps, entry.net_spec.state_size
        return TrajectorySchema(entry.spec, steps, columns, state_size, info, priorities, config.hindsight)

    def multi_agent_schema(
        self, spec: EnvSpec, policies: PolicyMapping, parts: Mapping[str, Schema], arrays: int
    ) -> Schema:
        if arrays + 10 > MAX_ARRAYS:
            raise BadInput(
                f"A segment would have {arrays:,} arrays, over the limit of {MAX_ARRAYS:,}. Share policies."
            )
        size, info = self.config.segment_size, len(self.config.env.info)
        return MultiAgentSchema(dict(parts), list(policies), len(spec.agents), size, info)

    def describe_segments(self, policies: PolicyMapping) -> str:
        """Returns words that differ between two runs that could not share an archive."""
        if not self.sends_trajectories:
            return f"those of {self.name}"
        agents = [entry.agents for entry in policies.values() if entry.agents]
        return f"trajectories of the agents {agents}" if agents else "trajectories"

    def make_actor(self, run: Run, entry: PolicyEntry, rng: np.random.Generator) -> acting.Actor:
        return self.Actor(entry.net_spec, run.make_forward(entry), rng)

    def make_sampler(
        self, run: Run, envs: EnvBatch | MultiAgentBatch, rng: np.random.Generator, seed: int
    ) -> Sampler:
        """Returns what plays a collector's environments. It resets them, with `seed` or with its own."""
        if not isinstance(envs, MultiAgentBatch):
            actor, schema = self.make_actor(run, run.policy, rng), self.trajectory_schema(run.policy)

            def rollout() -> Sampler:
                if isinstance(envs, ProcessCopies) and self.config.is_paced:
                    return PacedRollout(envs, actor, schema, seed)
                return Rollout(envs, actor, schema, seed)

            return HindsightSampler(rollout, envs, actor, schema) if schema.hindsight else rollout()
        from mqrl.multiagent.rollout import make_rollout  # a collector of one agent is lighter without

        assert isinstance(run.schema, MultiAgentSchema)
        return make_rollout(self.config, run.policies, run.schema.parts, envs, self.actors(run, rng), rng)

    def apply_to_sampler(self, sampler: Any) -> None:
        """Gives a sampler of its own the live settings that it reads. Most read none."""

    def actors(self, run: Run, rng: np.random.Generator) -> "ActorCache":
        """Returns the actors of all the policies of a run with several agents, and of its champions."""
        from mqrl.multiagent.policy_map import ActorCache

        def make(entry: PolicyEntry) -> acting.Actor:
            return self.make_actor(run, entry, rng)

        return ActorCache(
            run.policies, make, self.config.policy_map.capacity, run.policy_store, run.champions
        )

    def make_contestant(
        self, run: Run, envs: MultiAgentBatch, rng: np.random.Generator, *, varied: bool
    ) -> "VersionPlayer":
        """Returns what plays a version to score it. Unless `varied`, that makes only its best moves."""
        from mqrl.multiagent.matches import PolicyPlayer

        return PolicyPlayer(run.policies, self.actors(run, rng), varied=varied)

    # Its learning half.

    def trainer_class(self) -> "type[Trainer] | type[OffPolicyTrainer]":
        """Returns the class that trains one policy on trajectories."""
        raise BadInput(f"{self.name} needs a `trainer_class` method, which returns its trainer's class.")

    def make_policy_trainer(self, entry: PolicyEntry, device: "torch.device") -> "Trainer | OffPolicyTrainer":
        return self.trainer_class()(entry.net_spec, entry.config, device)

    def make_trainer(self, run: Run, device: "torch.device") -> "Trainable":
        """Returns the trainer of the whole run, with all its policies."""
        if not run.spec.agents:
            return self.make_policy_trainer(run.policy, device)
        from mqrl.multiagent.league import OpponentPool
        from mqrl.multiagent.trainer import MultiAgentTrainer, Population

        assert run.policy_store
        assert run.champions
        config = self.config
        population = Population(
            run.policies, config, run.policy_store, lambda entry: self.make_policy_trainer(entry, device)
        )
        pool = OpponentPool(config.selfplay, run.champions) if config.selfplay.enabled else None
        return MultiAgentTrainer(population, run.policies, pool)

    def replay_bytes(self, policies: PolicyMapping, schema: Schema) -> int:
        """Returns the memory that all its replays take when they are full."""
        return 0

    def demonstration_bytes(self, policies: PolicyMapping, rows: int) -> int:
        """Returns the memory in which it keeps demonstrations with so many observations."""
        return 0


class OffPolicyAlgorithm(Algorithm):
    """Learns from a replay of single steps. Subclass it for an algorithm that acts in a way of its own."""

    Settings: ClassVar[type[LearningSettings]] = ReplaySettings
    Actor: ClassVar[type[OffPolicyActor]] = OffPolicyActor

    family = "off-policy"
    live_settings: ClassVar[tuple[str, ...]] = (
        "max_grad_norm", "samples_per_step", "target_tau", "target_every_minibatches",
    )  # fmt: skip
    fixed_settings: ClassVar[tuple[str, ...]] = (
        "optimizer",
        "prioritized",
        "priority_exponent",
        "offline",
        "reward_scale",
    )
    search_space = Algorithm.search_space | {
        "algo.lr": log_range(1e-4, 3e-3),
        "algo.n_steps": {"choices": [1, 3, 5]},
        "algo.target_tau": log_range(0.002, 0.05),
    }
    values_actions = True
    samples = False
    clone_defaults: ClassVar[dict[str, Any]] = {}

    def check_environment(self, spec: EnvSpec) -> None:
        policies = self.config.policies.values()
        if spec.agents and (self.config.hindsight or any(own.algo.get("hindsight") for own in policies)):
            raise BadInput(f"algo.hindsight is for one agent, and {self.config.env.target} has several.")

    def check_spaces(self, spec: EnvSpec) -> None:
        settable = isinstance(self.settings, CriticSettings)
        for leaf in (leaf for leaf in spec.action.leaves if leaf.kind == "box" and not leaf.bounded.all()):
            if not (settable and self.settings.action_bounds):
                how = "with --set algo.action_bounds=[-1,1]" if settable else "in action_space"
                raise BadInput(
                    f"{self.name} needs bounded actions. Give bounds {how}, or use --algo {DEFAULT}."
                )
            low, high = self.settings.action_bounds
            if (outside := ~leaf.bounded & ((high <= leaf.low) | (low >= leaf.high))).any():
                n = outside.argmax()
                raise BadInput(
                    f"algo.action_bounds = [{low:g}, {high:g}] leaves no room for an action that lies in "
                    f"[{leaf.low[n]:g}, {leaf.high[n]:g}]. Give bounds that overlap it."
                )

    def make_network(self, net_spec: NetworkSpec) -> "ActingNetwork":
        trainer: Any = self.trainer_class()
        network: ActingNetwork = trainer.Network(net_spec)
        return network

    def value_function(self, spec: EnvSpec, actor: Any, weights: Tensors) -> ValueFunction:
        unit = (actor.units.unit or 1) / (actor.settings.reward_scale or 1)
        return lambda obs, mask, state, action: float(actor.value(obs, mask, action)[0]) * unit

    def replay_bytes(self, policies: PolicyMapping, schema: Schema) -> int:
        return sum(estimated_bytes(entry.net_spec, entry.net_spec.algo) for entry in policies.values())

    def demonstration_bytes(self, policies: PolicyMapping, rows: int) -> int:
        return estimated_bytes(policies[""].net_spec, self.settings.for_demonstrations(rows))
