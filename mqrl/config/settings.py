"""Every setting of a run. `None` is written as "auto" or "none"."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializeAsAny, model_validator

from mqrl.config.agents import OF_THE_WHOLE_RUN, PolicyMapSettings, PolicySettings, SelfPlaySettings
from mqrl.config.algorithms import BUILT_IN, A3cSettings, ArsSettings, UnopenedSettings
from mqrl.config.autoscale import AutoscaleSettings
from mqrl.config.gateway import GatewaySettings
from mqrl.config.learning import LearningSettings
from mqrl.config.replay import AlphaZeroSettings, RateSettings
from mqrl.config.section import Settings
from mqrl.config.tables import merge

ENCODERS = ("auto", "mlp", "nature", "resnet", "board", "tower")
THROUGH_A_GATEWAY = ("ppo", "impala", "dqn", "rainbow", "ddpg", "td3", "sac")
EXTERNAL = "external"  # the target of a run whose spaces are in its config


class Wrapper(Settings):
    name: str = Field(description="A class in `gymnasium.wrappers`, or an import path.")
    kwargs: dict[str, Any] = Field({}, description="Its keyword arguments.")

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class EnvSettings(Settings):
    target: str = Field(description="A Gymnasium id, `package.module:factory` or `file.py:factory`.")
    kwargs: dict[str, Any] = Field({}, description="Keyword arguments for the environment or factory.")
    wrappers: list[Wrapper] = Field([], description="Wrappers, innermost first: names or {name, kwargs}.")
    info: list[str] = Field([], max_length=64, description="Numeric `info` fields to chart.")
    observation: dict[str, Any] | None = Field(
        None, description="In place of a target: the space of an [outside simulator](gateway.md)."
    )
    action: dict[str, Any] | None = Field(None, description="Likewise, its action space.")
    masked: bool = Field(False, description="Whether that simulator sends action masks.")


class CollectorSettings(Settings):
    count: int | None = Field(None, ge=1, le=4096, description="Collectors; auto follows the autoscaler.")
    envs: int = Field(16, ge=1, le=65536, description="Environments in each collector.")
    segment_steps: int = Field(32, ge=1, le=65536, description="Steps of each environment in a segment.")
    segment_max_s: float = Field(5.0, gt=0, description="A segment that takes longer is sent short.")
    vector: Literal["auto", "python", "native"] = Field(
        "auto", description="Step Python environments, or the id's own vector environment."
    )
    backend: Literal["auto", "torch", "onnx"] = Field(
        "auto", description="What runs the network; auto takes the fastest."
    )
    step_timeout_s: float = Field(300.0, gt=0, le=1e6, description="An environment stuck longer is replaced.")
    recycle_episodes: int | None = Field(None, ge=1, description="Restart after this many episodes.")
    recycle_mb: float | None = Field(None, gt=0, description="Restart above this much resident memory.")


class NetworkSettings(Settings):
    encoder: str = Field(
        "auto", description="`auto`, `mlp`, `nature`, `resnet`, `board`, `tower`, or an import path."
    )
    options: dict[str, Any] = Field({}, description="The settings of your own encoder.")
    channels: Literal["auto", "first", "last"] = Field("auto", description="An image's channel axis.")
    hidden: list[Annotated[int, Field(ge=1, le=16384)]] = Field(
        [64, 64], max_length=32, description="The widths of the MLP's layers."
    )
    activation: Literal["tanh", "relu"] = Field("tanh", description="The MLP's activation.")
    blocks: int = Field(2, ge=0, le=64, description="The residual blocks of `tower`.")
    filters: int = Field(32, ge=1, le=1024, description="Their channels.")
    memory: Literal["none", "gru", "lstm"] = Field("none", description="A recurrent core after the encoder.")
    memory_size: int = Field(64, ge=1, le=8192, description="The width of the core.")
    normalize_obs: bool = Field(True, description="Standardise Box observations, images aside.")
    log_std: float = Field(-0.5, ge=-10, le=2, description="First log noise of Box actions, in half-ranges.")


class LearnerSettings(Settings):
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto takes a GPU if there is one.")
    threads: int | None = Field(None, ge=1, le=1024, description="CPU threads; auto is 1 for an MLP.")


class PublishSettings(Settings):
    every_updates: int = Field(1, ge=1, description="Publish a version every so many updates.")
    cache_mb: float = Field(64.0, ge=0, le=400, description="Redis memory for versions; 0 uses the store.")
    keep: int = Field(10, ge=2, description="Versions kept in the store, besides `best`.")


class StalenessSettings(Settings):
    max_reuse: int | None = Field(None, ge=1, description="Segments that a collector makes with one version.")
    max_age_s: float | None = Field(600.0, gt=0, le=1e9, description="The age limit of a version.")
    on_stale: Literal["wait", "continue"] = Field("wait", description="What to do at either limit.")
    max_lag: int = Field(3, ge=0, le=10**6, description="Data made more updates ago is dropped.")
    lockstep: bool = Field(False, description="One segment a collector an update: repeatable, and slower.")


class QueueSettings(Settings):
    max_mb: float | None = Field(None, gt=0, le=1e7, description="The budget; auto is 16 batches, or 64.")
    inline_mb: float = Field(16.0, ge=0, le=256, description="Larger segments travel through the store.")


class CheckpointSettings(Settings):
    every_s: float | None = Field(None, gt=0, description="auto is 2 s, plus 2 s for each MB, up to 60 s.")
    keep: int = Field(3, ge=2, description="Checkpoints kept in the store.")


class EvalSettings(Settings):
    enabled: bool = Field(True, description="Whether `mqrl train` runs an evaluator.")
    every_s: float = Field(15.0, gt=0, description="The pause between evaluations.")
    episodes: int = Field(10, ge=1, le=100_000, description="Episodes an evaluation, on fixed seeds.")
    max_steps: int = Field(30_000, ge=1, description="An episode is cut here, so that evaluations end.")


class StartSettings(Settings):
    run: str | None = Field(None, description="Start from the weights of this run.")
    version: int | str = Field("latest", description="Its version: a number, `latest`, `best` or `champion`.")
    archive: str | None = Field(None, description="Fill the replay from the archive of this run.")
    store: str | None = Field(None, description="The store of those runs, if that is another.")


class ArchiveSettings(Settings):
    enabled: bool = Field(False, description="Keep every consumed segment in the store.")


class StopSettings(Settings):
    steps: int | None = Field(None, ge=1, description="The run's consumed env steps.")
    minutes: float | None = Field(None, gt=0, description="Training time since the last `train` or `init`.")
    target_return: float | None = Field(
        None,
        description="The last 100 training episodes' mean, or where they explore, the evaluator's.",
    )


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
        if isinstance(self.algo, A3cSettings | ArsSettings) and self.archive.enabled:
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
    def _fit_several_agents(self) -> Self:
        for name, policy in self.policies.items():
            if not re.fullmatch(r"[\w-]{1,64}", name):
                raise ValueError(f"{name[:80]!r} cannot name a policy; use up to 64 letters, digits, _ and -")
            if shared := [key for key in OF_THE_WHOLE_RUN if key in policy.algo]:
                raise ValueError(
                    f"policies.{name}.algo.{shared[0]} is the same for all; set algo.{shared[0]}"
                )
        if isinstance(self.algo, AlphaZeroSettings):
            if not self.selfplay.enabled or self.policies or self.env.info:
                raise ValueError(
                    "with alphazero, one policy plays itself; remove selfplay.enabled, policies and env.info"
                )
        elif self.selfplay.enabled and self.algo.name == "maddpg":
            raise ValueError("selfplay.enabled does not fit maddpg, which trains all agents; use --algo ppo")
        if self.selfplay.enabled and self.staleness.lockstep:
            raise ValueError("selfplay.enabled cannot keep staleness.lockstep, as champions come at any time")
        return self

    @classmethod
    def from_stored(cls, table: dict[str, Any]) -> "Config":
        """Reads a config that was validated before, without importing a user's algorithm."""
        algo = BUILT_IN.get(table["algo"]["name"], UnopenedSettings).model_validate(table["algo"])
        return cls.model_validate({**table, "algo": algo})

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
        if name not in THROUGH_A_GATEWAY and ":" not in name:
            return f"a gateway cannot serve {name}; use {', '.join(THROUGH_A_GATEWAY)} or your own algorithm"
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
