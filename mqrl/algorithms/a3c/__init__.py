"""`a3c`: collectors compute gradients, and the learner applies them. Both halves are in `trainer`."""

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field

from mqrl.acting.input_statistics import InputStatistics
from mqrl.acting.rollout import Sampler
from mqrl.algorithms.interface import Algorithm, Run, log_range
from mqrl.config.algo import ActorCriticSettings, AlgoSettings, redefault
from mqrl.config.packages import require
from mqrl.config.schedule import Schedule
from mqrl.envs.batch import EnvBatch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.errors import BadInput
from mqrl.multiagent.mapping import PolicyMapping
from mqrl.wire.schema import F32, F64, Layout, Schema, SummarySchema
from mqrl.wire.spaces import EnvSpec

if TYPE_CHECKING:
    from mqrl.training.on_policy import Trainer


class A3cSettings(AlgoSettings):
    defaults: ClassVar[dict[str, Any]] = {"staleness": {"max_lag": 4}}

    name: str = redefault(AlgoSettings, "name", "a3c")
    batch_steps: int = redefault(AlgoSettings, "batch_steps", 1)
    gradients: int = Field(1, ge=1, le=4096, description="Full segments whose gradients an update averages.")
    adam_momentum: float = Field(
        0.0, ge=0, lt=1, description="Adam's first beta. Added to lag, it makes the critic overshoot."
    )
    gae_lambda: float = redefault(ActorCriticSettings, "gae_lambda", 0.95)
    entropy: Schedule = redefault(ActorCriticSettings, "entropy", Schedule(start=0.005))
    value_weight: float = redefault(ActorCriticSettings, "value_weight", 0.5)

    def least_batch(self, segment_size: int) -> int:
        return max(self.batch_steps, self.gradients * segment_size)


class A3c(Algorithm):
    Settings = A3cSettings
    search_space = Algorithm.search_space | {
        "algo.entropy": log_range(1e-4, 0.05),
        "algo.gae_lambda": {"choices": [0.8, 0.9, 0.95, 0.98]},
    }
    before_the_setting: ClassVar[dict[str, Any]] = {"adam_momentum": 0.9}
    advice: ClassVar[dict[str, str]] = {
        "learner": "a higher algo.gradients",
        "credits": "staleness.max_lag or algo.gradients",
    }
    sends_trajectories = False
    sends_gradients = runs_own_network = True

    def check_config(self) -> None:
        super().check_config()
        if self.config.collector.backend == "onnx":
            raise BadInput("a3c's collectors compute gradients, which needs torch; remove collector.backend.")

    def check_environment(self, spec: EnvSpec) -> None:
        self.require_one_agent(spec)

    def schema(self, spec: EnvSpec, policies: PolicyMapping, weights: int) -> Schema:
        """A segment has a `gradient`, some `charts`, and what the learner's statistics need of its steps.

        Those are the mean and variance of its `observations`, the means of its `rewards`, of their squares
        and of its terminations, and its `peaks`, `strays` and `pictures`.
        """
        # In this order, so that a fault is named at its source, and not in the gradient that it spoilt.
        summary = InputStatistics(policies[""].net_spec).blank_summary()
        fields: Layout = {name: (array.shape, F64) for name, array in summary.items()}
        fields |= {"rewards": ((3,), F64), "peaks": ((3,), F64)}
        fields |= {"gradient": ((weights,), F32), "charts": ((3,), F32)}
        optional = {"strays", "peaks"} | (set() if summary["pictures"].size else {"pictures"})
        steps, info = self.config.segment_size, len(self.config.env.info)
        return SummarySchema(fields, steps, steps, info, frozenset(optional))

    def make_sampler(
        self, run: Run, envs: EnvBatch | MultiAgentBatch, rng: np.random.Generator, seed: int
    ) -> Sampler:
        require("torch", "A collector of a3c")
        from mqrl.algorithms.a3c.trainer import GradientSampler

        return GradientSampler(super().make_sampler(run, envs, rng, seed), run.policy.net_spec, self.config)

    def apply_to_sampler(self, sampler: Any) -> None:
        """Its collectors work out the loss."""
        sampler.trainer.apply_settings(self.config, {})

    def trainer_class(self) -> "type[Trainer]":
        from mqrl.algorithms.a3c.trainer import A3cTrainer

        return A3cTrainer
