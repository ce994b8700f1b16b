"""A run's whole config, and the rules that hold between its tables."""

import re
from typing import Any, Self

from pydantic import Field, SerializeAsAny, ValidationError, model_validator

from mqrl.config.algo import (
    BUILT_IN,
    OF_TRAJECTORIES,
    AlphaZeroSettings,
    ArsSettings,
    LearningSettings,
    RateSettings,
    Sends,
    UnopenedSettings,
)
from mqrl.config.section import Settings
from mqrl.config.sections import (
    OF_THE_JOINT_REPLAY,
    OF_THE_WHOLE_RUN,
    ArchiveSettings,
    AutoscaleSettings,
    CheckpointSettings,
    CollectorSettings,
    EnvSettings,
    EvalSettings,
    GatewaySettings,
    LearnerSettings,
    NetworkSettings,
    PolicyMapSettings,
    PolicySettings,
    PublishSettings,
    QueueSettings,
    SelfPlaySettings,
    StalenessSettings,
    StartSettings,
    StopSettings,
)
from mqrl.config.tables import merge
from mqrl.errors import NewerFormat

ENCODERS = ("auto", "mlp", "nature", "resnet", "board", "tower")
EXTERNAL = "external"  # the target of a run whose spaces are in its config
# What a record means by leaving out a setting that came after the first release.
BEFORE_THE_SETTING = {"env": {"mask": "action_mask"}, "network": {"image_scale": "declared"}}


class Config(Settings):
    seed: int = Field(0, ge=0, lt=2**63, description="Seeds the weights, the learner and lockstep runs.")
    import_dirs: list[str] = Field([], description="Folders in which import paths are looked up.")
    env: EnvSettings
    algo: SerializeAsAny[LearningSettings]
    network: NetworkSettings = NetworkSettings()
    policies: dict[str, PolicySettings] = Field({}, description="Which agents each policy plays.")
    policy_map: PolicyMapSettings = PolicyMapSettings()
    selfplay: SelfPlaySettings = SelfPlaySettings()
    collector: CollectorSettings = CollectorSettings()
    autoscale: AutoscaleSettings = AutoscaleSettings()
    gateway: GatewaySettings = GatewaySettings()
    learner: LearnerSettings = LearnerSettings()
    publish: PublishSettings = PublishSettings()
    staleness: StalenessSettings = StalenessSettings()
    queue: QueueSettings = QueueSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: EvalSettings = EvalSettings()
    archive: ArchiveSettings = ArchiveSettings()
    start: StartSettings = StartSettings()
    stop: StopSettings = StopSettings()

    @model_validator(mode="after")
    def _refuse_deadlocks(self) -> Self:
        every, staleness = self.publish.every_updates, self.staleness
        if staleness.lockstep and every != 1:
            raise ValueError("staleness.lockstep needs publish.every_updates = 1")
        if every > staleness.max_lag + 1:
            raise ValueError(
                f"with publish.every_updates = {every}, data gets older than staleness.max_lag = "
                f"{staleness.max_lag} before the next version; raise max_lag to {every - 1} or more"
            )
        return self

    @model_validator(mode="after")
    def _fit_the_replay(self) -> Self:
        replay = self.replay
        if self.start.archive and not replay:
            raise ValueError(
                f"start.archive needs a replay, and {self.algo.name} has none; use --algo td3 or dqn"
            )
        if not replay:
            return self
        if self.network.memory != "none":
            raise ValueError(f"the algorithm {replay.name} cannot train network.memory; use --algo ppo")
        if replay.offline and not self.start.archive:
            raise ValueError("algo.offline needs start.archive, the name of a run that kept one")
        if replay.offline and self.archive.enabled:
            raise ValueError("an offline run collects nothing, so archive.enabled would keep nothing")
        if replay.replay_steps < 3 * self.segment_size:
            raise ValueError(f"algo.replay_steps must hold three segments: {3 * self.segment_size:,} or more")
        return self

    @model_validator(mode="after")
    def _have_a_judge(self) -> Self:
        scored = self.eval.enabled and self.eval.episodes >= 20
        if self.stop.target_return is not None and self.judged and not scored:
            raise ValueError(
                f"with {'self-play' if self.selfplay.enabled else self.algo.name}, a target return needs "
                "an evaluator and eval.episodes of 20 or more"
            )
        return self

    @model_validator(mode="after")
    def _fit_what_collectors_send(self) -> Self:
        if self.sends in ("gradients", "returns") and self.archive.enabled:
            raise ValueError(f"archive.enabled keeps trajectories, and {self.algo.name} sends none")
        if isinstance(self.algo, ArsSettings):
            if self.network.memory != "none":
                raise ValueError("the algorithm ars cannot train network.memory; use --algo ppo")
            if self.staleness.lockstep or self.publish.every_updates != 1:
                raise ValueError(
                    "ars is repeatable as it is, and publishes each generation; "
                    "remove staleness.lockstep and publish.every_updates"
                )
        return self

    @model_validator(mode="after")
    def _fit_an_outside_simulator(self) -> Self:
        env = self.env
        if not (self.external or env.observation is not None or env.action is not None or env.masked):
            return self
        if not self.external:
            raise ValueError(
                "env.observation, env.action and env.masked describe an outside simulator; "
                "remove them, or remove env.target"
            )
        if env.observation is None or env.action is None:
            raise ValueError("an outside simulator needs both env.observation and env.action")
        if env.kwargs or env.wrappers:
            raise ValueError("env.kwargs and env.wrappers need a Python environment; remove them")
        if obstacle := self.gateway_obstacle:
            raise ValueError(f"an outside simulator trains through a gateway, and {obstacle}")
        return self

    @model_validator(mode="after")
    def _fit_the_back_end(self) -> Self:
        if self.sends == "gradients" and self.collector.backend == "onnx":
            raise ValueError(
                "a3c's collectors compute gradients, which needs torch; remove collector.backend"
            )
        return self

    @model_validator(mode="after")
    def _fit_several_agents(self) -> Self:
        common = OF_THE_WHOLE_RUN + (OF_THE_JOINT_REPLAY if self.sends == "joint steps" else ())
        for name, policy in self.policies.items():
            if not re.fullmatch(r"[\w-]{1,64}", name):
                raise ValueError(f"{name[:80]!r} cannot name a policy; use up to 64 letters, digits, _ and -")
            if shared := [key for key in common if key in policy.algo]:
                raise ValueError(
                    f"policies.{name}.algo.{shared[0]} is the same for all; set algo.{shared[0]}"
                )
        if isinstance(self.algo, AlphaZeroSettings):
            if not self.selfplay.enabled or self.policies or self.env.info:
                raise ValueError(
                    "with alphazero, one policy plays itself; remove selfplay.enabled, policies and env.info"
                )
        elif self.selfplay.enabled and self.sends == "joint steps":
            raise ValueError("selfplay.enabled does not fit maddpg, which trains all agents; use --algo ppo")
        if self.selfplay.enabled and self.staleness.lockstep:
            raise ValueError("selfplay.enabled cannot keep staleness.lockstep, as champions come at any time")
        return self

    @classmethod
    def from_stored(cls, table: dict[str, Any]) -> "Config":
        """Reads a config that was validated before, without importing a user's algorithm.

        A stored table has every setting of its day, so later defaults and presets never reach it.
        """
        table, name = merge(BEFORE_THE_SETTING, table), table["algo"]["name"]
        if name not in BUILT_IN and ":" not in name:
            raise _from_a_later_release(f"the algorithm {name!r}")
        try:
            algo = BUILT_IN.get(name, UnopenedSettings).model_validate(table["algo"])
            return cls.model_validate({**table, "algo": algo})
        except ValidationError as error:
            problem, prefix = error.errors()[0], "" if error.title == cls.__name__ else "algo."
            setting = f"{prefix}{'.'.join(map(str, problem['loc']))} = {problem['input']!r:.80}"
            raise _from_a_later_release(setting if problem["loc"] else "a mix of settings") from None

    def table(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def of_policy(self, policy: PolicySettings, number: int) -> "Config":
        """The config as one policy sees it. Each has a seed of its own, or all would start out alike."""
        algo = merge({"algo": self.algo.model_dump()}, {"algo": policy.algo})["algo"]
        own = {
            "seed": (self.seed + number * 1_000_003) % 2**63,
            "algo": type(self.algo).model_validate(algo),
            "network": NetworkSettings.model_validate(merge(self.network.model_dump(), policy.network)),
            "policies": {},
        }
        return self.model_copy(update=own)

    @property
    def starts_from_weights(self) -> bool:
        return bool(self.start.run) or any(policy.start for policy in self.policies.values())

    @property
    def sends(self) -> Sends:
        """What collectors put in a segment. Outside the algorithms, ask this and not their names."""
        return self.algo._sends

    @property
    def replay(self) -> RateSettings | None:
        """The algorithm's settings, if it learns from a replay."""
        return self.algo if isinstance(self.algo, RateSettings) else None

    @property
    def judged(self) -> bool:
        """Whether the evaluator says when a target is met, since the training episodes explore."""
        explores = self.replay is not None or isinstance(self.algo, ArsSettings) or self.selfplay.enabled
        return explores and not self.external  # which has no evaluator

    @property
    def shares(self) -> int:
        """The parts of a generation, any of which any collector may play. Only `ars` has them."""
        return self.algo.shares(self.collector.envs) if isinstance(self.algo, ArsSettings) else 0

    @property
    def turns(self) -> int:
        """Where a batch is one fresh segment from each of a fixed set of slots or shares: how many."""
        return (self.collector.count or 1) if self.staleness.lockstep else self.shares

    @property
    def offline(self) -> bool:
        return bool(self.replay and self.replay.offline)

    @property
    def external(self) -> bool:
        """Whether the spaces come from the config. Then gateways take the place of collectors."""
        return self.env.target == EXTERNAL

    @property
    def gateway_obstacle(self) -> str | None:
        """Why no gateway can serve this run."""
        name = self.algo.name
        if self.sends != "trajectories":
            return f"a gateway cannot serve {name}; use {', '.join(OF_TRAJECTORIES)} or your own algorithm"
        if self.policies or self.selfplay.enabled:
            return "a gateway serves one agent, with no [policies] and no self-play"
        if self.staleness.lockstep:
            return "a gateway cannot keep staleness.lockstep, since its clients set their own pace"
        return "a run with algo.offline collects nothing" if self.offline else None

    @property
    def segment_size(self) -> int:
        """Env steps in a full segment."""
        return self.collector.envs * self.collector.segment_steps

    @property
    def batch_size(self) -> int:
        """Env steps in a batch. A segment is never split between updates."""
        return self.segment_size * self.turns or self.algo.least_batch(self.segment_size)

    @property
    def run_ahead(self) -> int:
        """The lag that credits aim for. One update is left spare, for a segment that others overtake."""
        lag = 0 if self.shares else self.staleness.max_lag
        ahead = lag - 1 if lag > 1 else lag
        if self.replay:
            tolerance = self.replay.tolerance_steps or 4 * self.batch_size
            ahead = min(ahead, -(-tolerance // self.batch_size) - 1)
        return max(ahead, self.publish.every_updates - 1)


def _from_a_later_release(what: str) -> NewerFormat:
    return NewerFormat(f"The run has {what}, which this mqrl does not know. Upgrade mqrl.")
