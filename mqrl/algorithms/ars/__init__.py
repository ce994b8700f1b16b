"""`ars`: random search. Collectors try perturbed weights (`rollout`), and `trainer` follows the best."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator

from mqrl.acting.network_spec import NetworkSpec
from mqrl.acting.rollout import Sampler
from mqrl.algorithms.ars.rollout import GreedyActor, PerturbationRollout
from mqrl.algorithms.interface import Algorithm, Run, ValueFunction, log_range
from mqrl.config.algo import LearningSettings, redefault
from mqrl.config.schedule import Schedule
from mqrl.envs.batch import EnvBatch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.errors import BadInput
from mqrl.multiagent.mapping import PolicyMapping
from mqrl.wire.schema import F64, Layout, Schema, SummarySchema
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import Tensors

if TYPE_CHECKING:
    import torch

    from mqrl.nets.network import ActingNetwork
    from mqrl.training.interface import Trainable


class ArsSettings(LearningSettings):
    """An update is a generation, whatever `batch_steps` says."""

    defaults: ClassVar[dict[str, Any]] = {
        "network": {"hidden": []},
        "eval": {"episodes": 20, "every_s": 2.0},
    }

    name: str = redefault(LearningSettings, "name", "ars")
    gamma: float = redefault(LearningSettings, "gamma", 1.0)
    optimizer: Literal["adam", "rmsprop", "sgd"] = redefault(LearningSettings, "optimizer", "sgd")
    lr: Schedule = redefault(LearningSettings, "lr", Schedule(start=0.02))
    max_grad_norm: float = redefault(LearningSettings, "max_grad_norm", 1e6)
    directions: int = Field(
        32, ge=1, le=8192, description="Directions a generation, rounded up to fill `collector.envs`."
    )
    top_share: float = Field(0.5, gt=0, le=1, description="The share of them, the best, that is followed.")
    deviation: Schedule = Field(
        Schedule(start=0.05), description="How far each weight is moved to try one, or a schedule."
    )
    max_episode_steps: int = Field(
        10_000, ge=1, le=10**7, description="A trial is cut here, so that it ends."
    )

    @field_validator("deviation")
    @classmethod
    def _moves(cls, deviation: Schedule) -> Schedule:
        if not (deviation.at(0) and deviation.at(2**63)):
            raise ValueError("should start and end above 0, or both signs of a direction would play alike")
        return deviation

    def at_once(self, envs: int) -> int:
        """Returns the directions in one share. A collector plays both signs of each, side by side."""
        return max(envs // 2, 1)

    def _shares(self, envs: int) -> int:
        return -(-self.directions // self.at_once(envs))


class Ars(Algorithm):
    Settings = ArsSettings
    live_settings = ("max_grad_norm", "top_share")
    takes_demonstrations = False
    Actor = GreedyActor
    family = "ars"
    search_space: ClassVar[dict[str, dict[str, Any]]] = {
        "algo.lr": log_range(0.005, 0.1),
        "algo.deviation": log_range(0.01, 0.2),
        "algo.top_share": {"choices": [0.25, 0.5, 1.0]},
    }
    advice: ClassVar[dict[str, str]] = {"learner": "a lower algo.top_share", "credits": "algo.directions"}
    sends_trajectories = False
    samples = False
    runs_own_network = mlp_only = True

    def check_config(self) -> None:
        super().check_config()
        config = self.config
        if config.network.memory != "none":
            raise BadInput("The algorithm ars cannot train network.memory; use --algo ppo.")
        if config.staleness.lockstep or config.publish.every_updates != 1:
            raise BadInput(
                "ars is repeatable as it is, and publishes each generation; "
                "remove staleness.lockstep and publish.every_updates."
            )

    def check_environment(self, spec: EnvSpec) -> None:
        self.require_one_agent(spec)

    def make_network(self, net_spec: NetworkSpec) -> "ActingNetwork":
        from mqrl.nets.network import ActingNetwork

        return ActingNetwork(net_spec)

    def value_function(self, spec: EnvSpec, actor: Any, weights: Tensors) -> ValueFunction:
        raise BadInput("ars learns no value, so this policy has none to give.")

    def schema(self, spec: EnvSpec, policies: PolicyMapping, weights: int) -> Schema:
        """A segment has the `scores` along and against each direction, and the moments of `observations`."""
        directions, features = (
            self.settings.at_once(self.config.collector.envs),
            policies[""].net_spec.vector_size,
        )
        fields: Layout = {"observations": ((2, features), F64), "scores": ((directions, 2), F64)}
        steps = 2 * directions * self.settings.max_episode_steps
        return SummarySchema(fields, steps, 2 * directions, len(self.config.env.info))

    def make_sampler(
        self, run: Run, envs: EnvBatch | MultiAgentBatch, rng: np.random.Generator, seed: int
    ) -> Sampler:
        assert not isinstance(envs, MultiAgentBatch)
        return PerturbationRollout(envs, run.policy.net_spec, self.settings, rng)

    def make_trainer(self, run: Run, device: "torch.device") -> "Trainable":
        from mqrl.algorithms.ars.trainer import ArsTrainer

        return ArsTrainer(run.policy.net_spec, self.config, device)
