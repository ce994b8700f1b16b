"""The tables for environments with several agents: `[policies.NAME]`, `[policy_map]` and `[selfplay]`."""

from typing import Any, Literal

from pydantic import Field, field_validator

from mqrl.config.section import Settings, means_unset

# They shape the run's batches, of which all its policies share one.
OF_THE_WHOLE_RUN = ("name", "batch_steps", "tolerance_steps", "offline", "ensemble")
# maddpg has one replay, and trains all its policies on the same minibatches.
OF_THE_JOINT_REPLAY = ("replay_steps", "warmup_steps", "minibatch_size", "samples_per_step")

SELF_PLAY_DEFAULTS = {"eval": {"episodes": 200, "every_s": 2.0}}
# Of ppo and impala. With less entropy, they learn a few tricks that beat their own pool, and forget the rest.
SAMPLED_SELF_PLAY_DEFAULTS: dict[str, Any] = {"algo": {"entropy": 0.25}, "selfplay": {"champion_share": 0.2}}


class PolicyStart(Settings):
    run: str = Field(description="Start from the weights of this run.")
    version: int | str = Field("latest", description="Its version.")
    policy: str | None = Field(None, description="Its policy, if it has several.")
    store: str | None = Field(None, description="Its store, if that is another.")


class PolicySettings(Settings):
    agents: list[str] | None = Field(
        None, description="Its agents: names, or patterns with `*` and `?`. By default, its own name."
    )
    separate: bool = Field(False, description="Give each of them a policy of its own, named after it.")
    frozen: bool = Field(False, description="It plays, and does not learn.")
    algo: dict[str, Any] = Field({}, description="Settings in which it differs from `[algo]`.")
    network: dict[str, Any] = Field({}, description="Settings in which it differs from `[network]`.")
    start: PolicyStart | None = Field(None, description="{run, version, policy, store} of its first weights.")

    @field_validator("agents", mode="before")
    @classmethod
    def _as_names(cls, value: Any) -> Any:
        if value is None or means_unset(value):
            return None
        names = value if isinstance(value, list) else [value]
        return [str(name).strip() if type(name) in (int, str) else name for name in names]


class PolicyMapSettings(Settings):
    capacity: int = Field(16, ge=1, le=10**6, description="The most policies on the learner's device.")
    spill: Literal["memory", "store"] = Field("memory", description="Where the others wait.")


class SelfPlaySettings(Settings):
    enabled: bool = Field(False, description="Play against past champions, whom the evaluator chooses.")
    max_games: int = Field(
        200, ge=2, le=100_000, description="The most games of a candidate with the champion."
    )
    threshold: float = Field(0.55, ge=0, le=1, description="Its share of the points that makes it champion.")
    pool_size: int = Field(20, ge=1, le=1000, description="The latest champions that are played against.")
    champion_share: float = Field(0.5, ge=0, le=1, description="The share of games against the present one.")
    sampling: Literal["uniform", "hard"] = Field(
        "uniform", description="How the others are drawn; `hard` favours those that the learner loses to."
    )
