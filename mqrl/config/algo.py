"""The part of the `[algo]` table that every algorithm has.

The `[algo]` tables of the algorithms that learn from a replay. Variants differ only in their defaults.

The built-in algorithms' `[algo]` tables. They live here so that reading a config needs no torch.
"""

import copy
from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from mqrl.config.schedule import Schedule
from mqrl.config.section import Settings

Sends = Literal["trajectories", "gradients", "returns", "joint steps", "games"]


class LearningSettings(Settings):
    model_config = ConfigDict(defer_build=True)  # a process needs the validator of only one algorithm

    defaults: ClassVar[dict[str, Any]] = {}
    """The algorithm's defaults for other tables, such as `{"staleness": {"max_lag": 1}}`."""

    _sends: ClassVar[Sends] = "trajectories"  # private, since users subclass these; read `Config.sends`

    name: str = Field("ppo", description="A built-in algorithm, or an import path.")
    gamma: float = Field(0.99, ge=0, le=1, description="The discount.")
    optimizer: Literal["adam", "rmsprop", "sgd"] = Field(
        "adam", description="`sgd` has a momentum of 0.9, and none in `ars`."
    )
    lr: Schedule = Field(Schedule(start=1e-3), description="The learning rate: a number or a schedule.")
    batch_steps: int = Field(1024, ge=1, le=2**26, description="Env steps an update; at least one segment.")
    max_grad_norm: float = Field(0.5, gt=0, description="Longer gradients are scaled down to this norm.")
    clip_rewards: float | None = Field(None, gt=0, description="Learn from rewards cut to ± this.")

    def least_batch(self, segment_size: int) -> int:
        return max(self.batch_steps, segment_size)


def redefault(parent: type[Settings], name: str, default: Any) -> Any:
    """The parent's field, with its limits and help, under another default."""
    field = copy.copy(parent.model_fields[name])
    field.default = default
    return field


class RateSettings(LearningSettings):
    """What every algorithm with a replay has: its size, and how much is trained for each step collected."""

    batch_steps: int = redefault(LearningSettings, "batch_steps", 128)
    max_grad_norm: float = redefault(LearningSettings, "max_grad_norm", 10.0)
    replay_steps: int = Field(200_000, ge=16, le=2**33, description="About how many steps the replay holds.")
    warmup_steps: int = Field(1000, ge=0, description="Steps of random play before learning starts.")
    minibatch_size: int = Field(128, ge=1, le=2**20, description="Samples a gradient step.")
    samples_per_step: float = Field(32.0, gt=0, le=1e6, description="Samples trained a step collected.")
    tolerance_steps: int | None = Field(None, ge=1, description="Collectors' lead; auto is four batches.")
    offline: bool = Field(False, description="Train from `start.archive` alone, with no collectors.")

    @model_validator(mode="after")
    def _warm_up_fits(self) -> Self:
        if self.warmup_steps > self.replay_steps:
            raise ValueError(
                f"algo.warmup_steps = {self.warmup_steps:,} is more than the replay holds "
                f"(algo.replay_steps = {self.replay_steps:,}); lower the one or raise the other"
            )
        return self

    @property
    def uses_priorities(self) -> bool:
        return False


class ReplaySettings(RateSettings):
    defaults: ClassVar[dict[str, Any]] = {
        "staleness": {"max_lag": 10**6, "max_age_s": None},
        "collector": {"envs": 8, "segment_steps": 16},
        "network": {"activation": "relu", "hidden": [128, 128]},
        "eval": {"episodes": 20, "every_s": 2.0},
    }

    n_steps: int = Field(3, ge=1, le=100, description="Rewards summed before a target bootstraps.")
    prioritized: bool = Field(True, description="Sample by the size of the error, not uniformly.")
    priority_exponent: float = Field(0.6, ge=0, le=1, description="How much priorities matter.")
    importance_exponent: Schedule = Field(
        Schedule(kind="linear", start=0.4, end=1.0, steps=1_000_000),
        description="How far importance weights undo the priorities: a number or a schedule.",
    )
    target_tau: float = Field(0.005, gt=0, le=1, description="How far target networks move; 1 is a copy.")
    target_every_minibatches: int = Field(
        1, ge=1, description="Gradient steps between moves of the target networks."
    )
    loss: Literal["huber", "mse"] = Field("huber", description="The loss on a value's error.")
    reward_scale: float | None = Field(
        None, gt=0, description="Rewards are learned from multiplied by this; auto follows their size."
    )

    @property
    def uses_priorities(self) -> bool:
        """Offline, no new step ever retires the increments in which changed priorities are saved."""
        return self.prioritized and not self.offline


class DqnSettings(ReplaySettings):
    name: str = redefault(ReplaySettings, "name", "dqn")
    samples_per_step: float = redefault(ReplaySettings, "samples_per_step", 16.0)
    target_tau: float = redefault(ReplaySettings, "target_tau", 1.0)
    target_every_minibatches: int = redefault(ReplaySettings, "target_every_minibatches", 100)
    double: bool = Field(True, description="The online network picks the action that a target values.")
    dueling: bool = Field(True, description="Learn a state's value apart from its actions' advantages.")
    epsilon: Schedule = Field(
        Schedule(start=0.4), description="The chance of a random action, or a schedule."
    )
    epsilon_ladder: float = Field(
        7.0, ge=0, description="The fleet's environments get epsilon to the powers 1 to 1 + this."
    )
    noisy: bool = Field(False, description="Explore with learned noise on the last two layers.")
    atoms: int = Field(1, ge=1, le=1001, description="Above 1, learn each value's distribution.")
    value_range: tuple[float, float] | None = Field(
        None, description="The returns that the atoms span; auto follows the rewards."
    )

    @model_validator(mode="after")
    def _atoms_fit(self) -> Self:
        if self.value_range and self.value_range[0] >= self.value_range[1]:
            raise ValueError("algo.value_range is [lowest, highest]")
        if self.atoms > 1 and self.loss != "huber":
            raise ValueError("algo.loss needs algo.atoms = 1; a distribution is learned by cross-entropy")
        return self


class RainbowSettings(DqnSettings):
    name: str = redefault(DqnSettings, "name", "rainbow")
    noisy: bool = redefault(DqnSettings, "noisy", True)
    atoms: int = redefault(DqnSettings, "atoms", 51)
    epsilon: Schedule = redefault(DqnSettings, "epsilon", Schedule(start=0.1))


class CriticSettings(ReplaySettings):
    """An actor that climbs its critics. `lr` is the actor's."""

    loss: Literal["huber", "mse"] = redefault(ReplaySettings, "loss", "mse")
    critic_lr: Schedule = Field(
        Schedule(start=1e-3), description="The critics' learning rate, or a schedule."
    )
    critics: int = Field(2, ge=1, le=16, description="A target takes the lowest of so many critics.")
    action_bounds: tuple[float, float] | None = Field(None, description="[low, high] for unbounded actions.")

    @model_validator(mode="after")
    def _bounds_rise(self) -> Self:
        if self.action_bounds and self.action_bounds[0] >= self.action_bounds[1]:
            raise ValueError("algo.action_bounds is [low, high]")
        return self


class DdpgSettings(CriticSettings):
    name: str = redefault(CriticSettings, "name", "ddpg")
    critics: int = redefault(CriticSettings, "critics", 1)
    noise: Literal["normal", "clipped", "uniform", "ou"] = Field(
        "normal",
        description="Exploration: normal, normal cut at two deviations, uniform, Ornstein-Uhlenbeck.",
    )
    noise_scale: Schedule = Field(Schedule(start=0.2), description="Its size in half-ranges, or a schedule.")
    target_noise: float = Field(0.0, ge=0, description="Noise on a target's action, cut at 2.5 times this.")
    actor_every_minibatches: int = Field(
        1, ge=1, description="Gradient steps of the critics for each of the actor's."
    )
    bc_alpha: float | None = Field(None, gt=0, description="Imitate the data too; TD3+BC has 2.5.")


class Td3Settings(DdpgSettings):
    name: str = redefault(DdpgSettings, "name", "td3")
    prioritized: bool = redefault(DdpgSettings, "prioritized", False)
    critics: int = redefault(DdpgSettings, "critics", 2)
    target_noise: float = redefault(DdpgSettings, "target_noise", 0.2)
    actor_every_minibatches: int = redefault(DdpgSettings, "actor_every_minibatches", 2)
    target_every_minibatches: int = redefault(DdpgSettings, "target_every_minibatches", 2)


class SacSettings(CriticSettings):
    name: str = redefault(CriticSettings, "name", "sac")
    prioritized: bool = redefault(CriticSettings, "prioritized", False)
    n_steps: int = redefault(CriticSettings, "n_steps", 1)
    temperature: float = Field(0.2, gt=0, description="Entropy's first weight, against scaled rewards.")
    target_entropy: float | None = Field(None, description="auto is -1 for each dimension of the action.")


class MaddpgSettings(DdpgSettings):
    _sends: ClassVar[Sends] = "joint steps"

    name: str = redefault(DdpgSettings, "name", "maddpg")
    n_steps: int = redefault(DdpgSettings, "n_steps", 1)
    prioritized: bool = redefault(DdpgSettings, "prioritized", False)
    samples_per_step: float = redefault(DdpgSettings, "samples_per_step", 8.0)
    target_tau: float = redefault(DdpgSettings, "target_tau", 0.01)
    critic_sees: list[str] = Field(
        ["*"], description="The other agents that a critic sees: names or patterns. With none, it is DDPG."
    )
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


class AlphaZeroSettings(RateSettings):
    """A step is a move. A game is judged by its result alone, so `gamma` and `clip_rewards` do not apply."""

    _sends: ClassVar[Sends] = "games"
    defaults: ClassVar[dict[str, Any]] = {
        "staleness": ReplaySettings.defaults["staleness"],
        "collector": {"envs": 128, "segment_steps": 2},
        "network": {"activation": "relu", "hidden": [128, 128]},
        "eval": {"episodes": 20, "every_s": 2.0},
        "selfplay": {"enabled": True, "max_games": 128},
    }

    name: str = redefault(RateSettings, "name", "alphazero")
    gamma: float = redefault(RateSettings, "gamma", 1.0)
    lr: Schedule = redefault(RateSettings, "lr", Schedule(start=2e-3))
    batch_steps: int = redefault(RateSettings, "batch_steps", 256)
    replay_steps: int = redefault(RateSettings, "replay_steps", 100_000)
    warmup_steps: int = redefault(RateSettings, "warmup_steps", 0)
    samples_per_step: float = redefault(RateSettings, "samples_per_step", 4.0)
    simulations: int = Field(64, ge=1, le=100_000, description="Simulations a move.")
    exploration: float = Field(1.5, gt=0, description="The weight of the prior and of doubt in PUCT.")
    noise_share: float = Field(0.25, ge=0, le=1, description="The share of Dirichlet noise at the root.")
    noise_alpha: float = Field(1.0, ge=0.01, description="Its concentration: about 10 over the legal moves.")
    move_temperature: float = Field(1.0, ge=0, description="Opening moves are drawn by visits at this heat.")
    opening_moves: int = Field(10, ge=0, description="After so many moves, the most visited is played.")
    value_weight: float = Field(1.0, ge=0, description="The weight of the value loss.")
    searched_share: float = Field(
        0.5, ge=0, le=1, description="The search's value has this share of the target; the outcome the rest."
    )
    weight_decay: float = Field(0.01, ge=0, description="Weights shrink by this times `lr` a step.")
    mirror: bool = Field(False, description="Learn mirror images too, in a game whose moves are its columns.")
    played_by: Literal["champion", "latest"] = Field("champion", description="Whose games are learned from.")
    min_games: int = Field(100, ge=0, description="Games of a new champion that the learner waits for.")
    earlier_games: Literal["keep", "drop"] = Field("keep", description="The games of earlier champions.")
    restart_from_champion: bool = Field(False, description="The learner takes each new champion's weights.")

    @model_validator(mode="after")
    def _plays_for_the_result(self) -> Self:
        if self.gamma != 1 or self.clip_rewards:
            raise ValueError("algo.gamma and algo.clip_rewards do not apply to alphazero; remove them")
        return self


class AlgoSettings(LearningSettings):
    """What every on-policy algorithm has. Subclass it to give your own algorithm its settings."""

    value_lr_ratio: float = Field(4.0, gt=0, description="The critic's own weights learn this much faster.")
    scale_rewards: bool = Field(True, description="Learn values in units of their running magnitude.")


class ActorCriticSettings(AlgoSettings):
    epochs: int = Field(1, ge=1, le=1000, description="Passes over each batch.")
    minibatches: int = Field(1, ge=1, le=4096, description="Gradient steps a pass.")
    gae_lambda: float = Field(0.95, ge=0, le=1, description="The decay of GAE and of V-trace.")
    entropy: Schedule = Field(Schedule(start=0.005), description="The entropy bonus: a number or a schedule.")
    value_weight: float = Field(0.5, ge=0, description="The weight of the value loss.")


class PpoSettings(ActorCriticSettings):
    epochs: int = redefault(ActorCriticSettings, "epochs", 4)
    minibatches: int = redefault(ActorCriticSettings, "minibatches", 2)
    clip: float = Field(0.2, gt=0, description="How far an update may move an action's probability.")


class ImpalaSettings(ActorCriticSettings):
    defaults: ClassVar[dict[str, Any]] = {"staleness": {"max_lag": 4}}

    name: str = redefault(ActorCriticSettings, "name", "impala")
    batch_steps: int = redefault(ActorCriticSettings, "batch_steps", 512)
    value_lr_ratio: float = redefault(ActorCriticSettings, "value_lr_ratio", 8.0)
    max_rho: float = Field(1.0, gt=0, description="V-trace's cap on the weight of a step.")
    max_c: float = Field(1.0, gt=0, description="V-trace's cap on the weight of a trace.")


class A3cSettings(AlgoSettings):
    _sends: ClassVar[Sends] = "gradients"
    defaults: ClassVar[dict[str, Any]] = {"staleness": {"max_lag": 8}}

    name: str = redefault(AlgoSettings, "name", "a3c")
    batch_steps: int = redefault(AlgoSettings, "batch_steps", 1)
    gradients: int = Field(1, ge=1, le=4096, description="Full segments whose gradients an update averages.")
    gae_lambda: float = redefault(ActorCriticSettings, "gae_lambda", 0.95)
    entropy: Schedule = redefault(ActorCriticSettings, "entropy", Schedule(start=0.005))
    value_weight: float = redefault(ActorCriticSettings, "value_weight", 0.5)

    def least_batch(self, segment_size: int) -> int:
        return max(self.batch_steps, self.gradients * segment_size)


class ArsSettings(LearningSettings):
    """An update is a generation, whatever `batch_steps` says."""

    _sends: ClassVar[Sends] = "returns"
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
        """The directions in one share: a collector plays both signs of each, side by side."""
        return max(envs // 2, 1)

    def shares(self, envs: int) -> int:
        return -(-self.directions // self.at_once(envs))


class UnopenedSettings(AlgoSettings):
    """A user's algorithm, as seen by a process that need not import it."""

    model_config = ConfigDict(extra="allow")


BUILT_IN: dict[str, type[LearningSettings]] = {
    "ppo": PpoSettings,
    "impala": ImpalaSettings,
    "a3c": A3cSettings,
    "ars": ArsSettings,
    "dqn": DqnSettings,
    "rainbow": RainbowSettings,
    "ddpg": DdpgSettings,
    "td3": Td3Settings,
    "sac": SacSettings,
    "maddpg": MaddpgSettings,
    "alphazero": AlphaZeroSettings,
}
OF_TRAJECTORIES = [name for name, settings in BUILT_IN.items() if settings._sends == "trajectories"]
