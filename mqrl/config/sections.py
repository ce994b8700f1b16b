"""The tables of a config other than `[algo]`, in the order of `Config`. None is written "auto" or "none"."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from mqrl.config.paths import kind_of_demos
from mqrl.config.section import Settings, means_unset
from mqrl.config.tables import flatten, without_credentials

# No policy may have its own value for these keys of `[algo]`: they shape the batch that all share.
OF_THE_WHOLE_RUN = ("name", "batch_steps", "tolerance_steps", "offline")

SUCCESS_KEYS = ("is_success", "success")  # of `info`: episode metrics that need no setting
OWN_METRICS = ("return", "length")  # which every episode has

SELF_PLAY_DEFAULTS = {"eval": {"episodes": 200, "every_s": 2.0}}
# With less entropy, a sampling policy learns a few tricks that beat its own pool, and forgets the rest.
SAMPLED_SELF_PLAY_DEFAULTS: dict[str, Any] = {"algo": {"entropy": 0.25}, "selfplay": {"champion_share": 0.2}}


class Wrapper(Settings):
    """One entry of `env.wrappers`."""

    name: str = Field(description="A class in `gymnasium.wrappers`, or an import path.")
    kwargs: dict[str, Any] = Field({}, description="Its keyword arguments.")

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class EnvSettings(Settings):
    """`[env]` says what the environment is."""

    target: str = Field(description="A Gymnasium id, `package.module:factory` or `file.py:factory`.")
    kwargs: dict[str, Any] = Field({}, description="Keyword arguments for the environment or factory.")
    wrappers: list[Wrapper] = Field([], description="Wrappers, innermost first: names or {name, kwargs}.")
    info: list[str] = Field(
        [], max_length=64, description="Numeric `info` fields to chart, as means over steps."
    )
    episode_info: dict[str, Literal["last", "sum", "mean", "max"]] = Field(
        {}, max_length=64, description="[Episode metrics](evaluation.md#episode-metrics), by key of `info`."
    )
    mask: str = Field(
        "auto",
        pattern=r"^[^()]+(\(\))?$",
        description="The action mask: a key of `info` or of the observation, a `method()`, or `none`.",
    )
    observation: dict[str, Any] | None = Field(
        None, description="In place of a target: the space of an [outside simulator](gateway.md)."
    )
    action: dict[str, Any] | None = Field(None, description="Likewise, its action space.")
    masked: bool = Field(False, description="Whether that simulator sends action masks.")

    @field_validator("episode_info", mode="before")
    @classmethod
    def _by_dotted_key(cls, table: Any) -> Any:
        """Reads `a.b = "sum"`, which TOML nests, as one key. A key that is set to "none" is dropped."""
        if not isinstance(table, dict):
            raise ValueError('should say what to take of each key, as in {cost = "sum", distance = "last"}')
        kinds = {key: str(kind).strip().lower() for key, kind in flatten(table).items()}
        if taken := [key for key in kinds if key in OWN_METRICS or key.startswith("-")]:
            raise ValueError(f"{taken[0]!r} has another meaning in charts or eval.metric; rename that key")
        return {key: kind for key, kind in kinds.items() if kind != "none"}

    @property
    def episode_metrics(self) -> dict[str, str]:
        """The kind of each episode metric, by its key of `info`."""
        return {**dict.fromkeys(SUCCESS_KEYS, "last"), **self.episode_info}


class NetworkSettings(Settings):
    """`[network]` gives the network's shape."""

    encoder: str = Field(
        "auto", description="`auto`, `mlp`, `nature`, `small`, `resnet`, `board`, `tower`, or an import path."
    )
    options: dict[str, Any] = Field({}, description="The settings of your own encoder.")
    channels: Literal["auto", "first", "last"] = Field("auto", description="An image's channel axis.")
    hidden: list[Annotated[int, Field(ge=1, le=16384)]] = Field(
        [64, 64], max_length=32, description="The widths of the MLP's layers."
    )
    activation: Literal["tanh", "relu"] = Field("tanh", description="The MLP's activation.")
    layer_norm: bool = Field(False, description="Standardise each of its layers before the activation.")
    blocks: int = Field(2, ge=0, le=64, description="The residual blocks of `tower`.")
    filters: int = Field(32, ge=1, le=1024, description="Their channels.")
    memory: Literal["none", "gru", "lstm"] = Field("none", description="A recurrent core after the encoder.")
    memory_size: int = Field(64, ge=1, le=8192, description="The width of the core.")
    normalize_obs: bool = Field(True, description="Standardise Box observations, images aside.")
    image_scale: Literal["seen", "centered", "declared"] = Field(
        "seen",
        description="Bring images into [-1, 1] by the values that occur; by those, after taking off "
        "each pixel's mean; or by their space's bounds.",
    )
    log_std: float = Field(-0.5, ge=-10, le=2, description="First log noise of Box actions, in half-ranges.")


class PolicyStart(Settings):
    """Says which run a policy takes its first weights from."""

    run: str = Field(description="Start from the weights of this run.")
    version: int | str = Field("latest", description="Its version.")
    policy: str | None = Field(None, description="Its policy, if it has several.")
    store: str | None = Field(None, description="Its store, if that is another.")


class PolicySettings(Settings):
    """`[policies.NAME]` describes one policy of a run with several agents."""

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
    """`[policy_map]` limits how many policies the learner keeps on its device."""

    capacity: int = Field(16, ge=1, le=10**6, description="The most policies on the learner's device.")
    spill: Literal["memory", "store"] = Field("memory", description="Where the others wait.")


class SelfPlaySettings(Settings):
    """`[selfplay]` says how champions are chosen and played against."""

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


class CollectorSettings(Settings):
    """`[collector]` says how many collectors there are, and how each makes segments."""

    count: int | None = Field(None, ge=1, le=4096, description="Collectors; auto follows the autoscaler.")
    envs: int = Field(16, ge=1, le=65536, description="Environments in each collector.")
    segment_steps: int = Field(32, ge=1, le=65536, description="Steps of each environment in a segment.")
    min_segment_steps: int | None = Field(
        4, ge=1, le=65536, description="A large fleet shortens segments as far as this; none never does."
    )
    segment_max_s: float = Field(5.0, gt=0, description="A segment that takes longer is sent short.")
    vector: Literal["auto", "python", "native", "process"] = Field(
        "auto", description="Copies in one process, the id's own vector environment, or a process a copy."
    )
    backend: Literal["auto", "torch", "onnx"] = Field(
        "auto", description="What runs the network; auto takes the fastest, which may be NumPy."
    )
    step_timeout_s: float = Field(300.0, gt=0, le=1e6, description="An environment stuck longer is replaced.")
    recycle_episodes: int | None = Field(None, ge=1, description="Restart after this many episodes.")
    recycle_mb: float | None = Field(None, gt=0, description="Restart above this much resident memory.")


class AutoscaleSettings(Settings):
    """`[autoscale]` bounds the autoscaler's count."""

    min: int = Field(1, ge=1, le=4096, description="The fewest collectors that the autoscaler asks for.")
    max: int | None = Field(
        None, ge=1, le=4096, description="The most; auto is 32, or enough for 512 copies."
    )
    max_copies: int | None = Field(
        None, ge=1, description="A cap on copies, the evaluator's too, as for licences."
    )

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.max and self.min > self.max:
            raise ValueError(f"min = {self.min} is above max = {self.max}")
        return self


class GatewaySettings(Settings):
    """`[gateway]` limits what outside simulators may ask of a gateway."""

    max_idle_s: float = Field(60.0, gt=0, le=1e6, description="An episode that is silent for longer is cut.")
    max_episodes: int = Field(4096, ge=1, le=10**6, description="Open episodes in one gateway.")
    max_client_episodes: int = Field(
        1024, ge=1, le=65536, description="Open episodes of one client or connection; entries in one request."
    )
    max_request_mb: float = Field(1.0, ge=0.001, le=256, description="The size of one request.")
    max_requests_per_s: float = Field(50_000.0, ge=1, description="The rate of one connection.")


class LearnerSettings(Settings):
    """`[learner]` says where and how the learner computes."""

    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto takes a GPU if there is one.")
    threads: int | None = Field(None, ge=1, le=1024, description="CPU threads; auto is 1 for an MLP.")
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="Of encoders; auto is bfloat16 for CNNs where it is faster, except in lockstep."
    )
    compile: bool | None = Field(None, description="Use torch.compile and CUDA graphs; auto is on a GPU.")


class PublishSettings(Settings):
    """`[publish]` says how often versions are published, and how many are kept."""

    every_updates: int = Field(1, ge=1, description="Publish a version every so many updates.")
    cache_mb: float = Field(64.0, ge=0, le=400, description="Redis memory for versions; 0 uses the store.")
    keep: int = Field(10, ge=2, description="Versions kept in the store, besides `best`.")


class StalenessSettings(Settings):
    """`[staleness]` limits how old the version behind a segment may be."""

    max_reuse: int | None = Field(None, ge=1, description="Segments that a collector makes with one version.")
    max_age_s: float | None = Field(600.0, gt=0, le=1e9, description="The age limit of a version.")
    on_stale: Literal["wait", "continue"] = Field("wait", description="What to do at either limit.")
    max_lag: int = Field(3, ge=0, le=10**6, description="Data made more updates ago is dropped.")
    lockstep: bool = Field(False, description="One segment a collector an update: repeatable, and slower.")


class QueueSettings(Settings):
    """`[queue]` bounds the queue in bytes."""

    max_mb: float | None = Field(
        None, gt=0, le=1e7, description="The budget; auto is 16 batches, or 64; 512 on S3."
    )
    inline_mb: float = Field(16.0, ge=0, le=256, description="Larger segments travel through the store.")


class CheckpointSettings(Settings):
    """`[checkpoint]` says how often the learner saves, and how many checkpoints are kept."""

    every_s: float | None = Field(
        None, gt=0, description="auto is 2 s, plus 2 s for each MB, up to 60 s; 60 s on S3."
    )
    keep: int = Field(3, ge=2, description="Checkpoints kept in the store.")


class EvalSettings(Settings):
    """`[eval]` says how the evaluator scores versions."""

    enabled: bool = Field(True, description="Whether `mqrl train` runs an evaluator.")
    every_s: float = Field(
        15.0,
        gt=0,
        description="The pause between evaluations. [On S3](s3.md#requests), its default is stretched.",
    )
    episodes: int = Field(10, ge=1, le=100_000, description="Episodes an evaluation, on fixed seeds.")
    max_episode_steps: int = Field(
        30_000, ge=1, description="An episode is cut here, so that evaluations end."
    )
    kwargs: dict[str, Any] = Field({}, description="Laid over `env.kwargs`, for the variant that is scored.")
    metric: str = Field(
        "return",
        description="What picks `best`: `return`, `length` or an episode metric; `-KEY` for its least.",
    )

    @property
    def metric_key(self) -> str:
        return self.metric.removeprefix("-")


class ArchiveSettings(Settings):
    """`[archive]` says whether consumed segments are kept."""

    enabled: bool = Field(False, description="Keep every consumed segment in the store.")


class StartSettings(Settings):
    """`[start]` names the weights, the data or the controller that a new run starts from."""

    run: str | None = Field(None, description="Start from the weights of this run.")
    version: int | str = Field("latest", description="Its version: a number, `latest`, `best` or `champion`.")
    archive: str | None = Field(None, description="Fill the replay from the archive of this run.")
    store: str | None = Field(None, description="The store of those runs, if that is another.")
    demos: str | None = Field(
        None,
        description="[Demonstrations](demonstrations.md): `file.py:function`, `minari:ID` or `FILE.npz`.",
    )
    demo_episodes: int = Field(20, ge=1, le=10**6, description="The episodes that such a function plays.")

    @field_validator("demos")
    @classmethod
    def _names_a_source(cls, source: str | None) -> str | None:
        if not (source := (source or "").strip()) or means_unset(source):
            return None
        if not kind_of_demos(source):
            raise ValueError("should be a function, as in pid.py:controller; or minari:ID; or FILE.npz")
        return source

    @property
    def controller(self) -> str | None:
        """The import path in `demos`, if it has one. Collectors then play the demonstrations."""
        return self.demos if kind_of_demos(self.demos) == "controller" else None

    @property
    def minari_id(self) -> str | None:
        return str(self.demos).partition(":")[2].strip() if kind_of_demos(self.demos) == "minari" else None


class StopSettings(Settings):
    """`[stop]` holds the limits, of which the first one met ends training."""

    steps: int | None = Field(None, ge=1, description="The run's consumed env steps.")
    minutes: float | None = Field(None, gt=0, description="Training time since the last `train` or `init`.")
    target_return: float | None = Field(
        None,
        description="The last 100 training episodes' mean, or where they explore, the evaluator's.",
    )


class TrackerSettings(Settings):
    """What the tables of `[track]` share: the record is plain text in the store, so they take no keys."""

    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)
    key_variables: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _refuse_keys(cls, table: Any) -> Any:
        for name, value in table.items() if isinstance(table, dict) else ():
            if re.search("key|token|password|secret", name.lower()) or without_credentials(str(value)) != str(
                value
            ):
                raise ValueError(
                    f"{name} holds credentials, which the run's record must not. Set {cls.key_variables}"
                )
        return table


class WandbSettings(TrackerSettings):
    """`track.wandb` says where in Weights & Biases the run goes."""

    key_variables = "WANDB_API_KEY, or run `wandb login`"

    project: str = Field(min_length=1, max_length=128, description="Send the run to this W&B project.")
    entity: str | None = Field(None, description="The project's team, if not your default one.")
    group: str | None = Field(None, description="The run's group.")
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] = Field([], description="Its tags.")
    mode: Literal["online", "offline"] | None = Field(None, description="By default, `WANDB_MODE` says.")

    @field_validator("project")
    @classmethod
    def _as_wandb_allows(cls, project: str) -> str:
        if set(project) & set("/\\#?%:"):
            raise ValueError("W&B allows none of / \\ # ? % : here, and a team goes in track.wandb.entity")
        return project


class MlflowSettings(TrackerSettings):
    """`track.mlflow` says where in MLflow the run goes."""

    key_variables = "MLFLOW_TRACKING_URI, MLFLOW_TRACKING_TOKEN or MLFLOW_TRACKING_USERNAME and _PASSWORD"

    experiment: str = Field(min_length=1, max_length=500, description="Send the run to this experiment.")
    uri: str | None = Field(None, description="MLflow's server. By default, `MLFLOW_TRACKING_URI` says.")


class TrackSettings(Settings):
    """`[track]` names the experiment trackers that get the run's config and charts."""

    wandb: WandbSettings | None = Field(None, description="A [tracker](monitoring.md#trackers), or none.")
    mlflow: MlflowSettings | None = Field(None, description="Likewise.")

    @field_validator("wandb", "mlflow", mode="before")
    @classmethod
    def _from_flag(cls, value: Any) -> Any:
        """Takes false for none, and true for an empty table, whose error names the setting to give."""
        return ({} if value else None) if isinstance(value, bool) else value

    @property
    def names(self) -> list[str]:
        """The trackers that are on."""
        return [name for name, settings in self if settings]


class PluginSettings(Settings):
    """What other roles must know of a user's algorithm without its file. mqrl works these out itself."""

    replay: bool
    acts: bool
