"""`maddpg`: DDPG for agents that move at once, whose critics see them all. Its update is in `trainer`."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from mqrl.acting.network_spec import NetworkSpec
from mqrl.acting.rollout import Sampler
from mqrl.algorithms.ddpg import Ddpg, DdpgSettings
from mqrl.algorithms.interface import Run, ValueFunction
from mqrl.algorithms.maddpg.rollout import JointRows, joint_schema
from mqrl.config.algo import redefault
from mqrl.envs.batch import EnvBatch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.errors import BadInput
from mqrl.multiagent.mapping import PolicyMapping, matching
from mqrl.wire.multiagent import JOINT, MultiAgentSchema, TableSchema
from mqrl.wire.schema import Schema, size_of
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import Tensors

if TYPE_CHECKING:
    import torch

    from mqrl.nets.network import ActingNetwork
    from mqrl.training.interface import Trainable


# There is one replay, and all policies are trained on the same minibatches.
_OF_ALL_POLICIES = ("ensemble", "replay_steps", "warmup_steps", "minibatch_size", "samples_per_step")


class MaddpgSettings(DdpgSettings):
    _joint_steps: ClassVar[bool] = True

    name: str = redefault(DdpgSettings, "name", "maddpg")
    n_steps: int = redefault(DdpgSettings, "n_steps", 1)
    prioritized: bool = redefault(DdpgSettings, "prioritized", False)
    samples_per_step: float = redefault(DdpgSettings, "samples_per_step", 8.0)
    target_tau: float = redefault(DdpgSettings, "target_tau", 0.01)
    critic_sees: list[str] = Field(
        ["*"], description="The other agents that a critic sees: names or patterns. With none, it is DDPG."
    )
    mse_weight: float = Field(0.5, gt=0, description="The `mse` loss is the squared error times this.")
    ensemble: int = Field(1, ge=1, le=16, description="Sub-policies; each agent draws one for an episode.")

    @field_validator("critic_sees", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _takes_single_steps(self) -> Self:
        if self.n_steps != 1 or self.prioritized or self.bc_alpha:
            raise ValueError(
                "maddpg learns from single steps, drawn uniformly; "
                "remove algo.n_steps, algo.prioritized and algo.bc_alpha"
            )
        return self


class Maddpg(Ddpg):
    Settings = MaddpgSettings
    search_space: ClassVar[dict[str, dict[str, Any]]] = {
        key: values for key, values in Ddpg.search_space.items() if key != "algo.n_steps"
    }
    live_settings = (*Ddpg.live_settings, "mse_weight")
    takes_demonstrations = False
    family = "maddpg"
    fixed_settings = (*Ddpg.fixed_settings, "critic_sees", "ensemble")
    before_the_setting: ClassVar[dict[str, Any]] = {"mse_weight": 1.0}
    sends_trajectories = False
    mlp_only = True

    def check_config(self) -> None:
        super().check_config()
        self.config.require_same_for_all_policies(_OF_ALL_POLICIES)
        if self.config.selfplay.enabled:
            raise BadInput("selfplay.enabled does not fit maddpg, which trains all agents; use --algo ppo.")

    def check_environment(self, spec: EnvSpec) -> None:
        config, target = self.config, self.config.env.target
        if not spec.agents:
            raise BadInput(f"maddpg needs an environment with several agents, and {target} has one.")
        if spec.turn_based:
            raise BadInput(
                f"maddpg needs agents that move at once, and those of {target} take turns. Use ppo."
            )
        for own in [policy.algo for policy in config.policies.values()] or [{}]:
            matching(own.get("critic_sees", self.settings.critic_sees), list(spec.agents), "algo.critic_sees")

    def make_network(self, net_spec: NetworkSpec) -> "ActingNetwork":
        from mqrl.nets.critics import BoundedPolicy

        return BoundedPolicy(net_spec)

    def value_function(self, spec: EnvSpec, actor: Any, weights: Tensors) -> ValueFunction:
        raise BadInput("maddpg values only all agents together, so this policy has none to give.")

    def schema(self, spec: EnvSpec, policies: PolicyMapping, weights: int) -> Schema:
        joint = joint_schema(spec, self.config.segment_size, self.settings.ensemble)
        return self.multi_agent_schema(spec, policies, {JOINT: joint}, len(joint.columns))

    def describe_segments(self, policies: PolicyMapping) -> str:
        members = self.settings.ensemble
        return f"those of maddpg{f', with ensembles of {members}' if members > 1 else ''}"

    def make_sampler(
        self, run: Run, envs: EnvBatch | MultiAgentBatch, rng: np.random.Generator, seed: int
    ) -> Sampler:
        from mqrl.multiagent.rollout import MappedPolicies, MultiAgentRollout

        assert isinstance(envs, MultiAgentBatch)
        matchmaker, rows = (
            MappedPolicies(run.policies, self.settings.ensemble, rng),
            JointRows(_joint(run.schema), run.spec),
        )
        return MultiAgentRollout(envs, run.policies, self.actors(run, rng), matchmaker, rows, self.config)

    def make_trainer(self, run: Run, device: "torch.device") -> "Trainable":
        from mqrl.algorithms.maddpg.trainer import MaddpgTrainer
        from mqrl.multiagent.trainer import MultiAgentTrainer

        columns = _joint(run.schema).columns
        trainer = MaddpgTrainer(run.policies, list(run.spec.agents), columns, self.config, device)
        return MultiAgentTrainer(trainer, run.policies, None)

    def replay_bytes(self, policies: PolicyMapping, schema: Schema) -> int:
        return int(size_of(_joint(schema).columns) * self.settings.replay_steps)


def _joint(schema: Schema) -> TableSchema:
    assert isinstance(schema, MultiAgentSchema)
    joint = schema.parts[JOINT]
    assert isinstance(joint, TableSchema)
    return joint
