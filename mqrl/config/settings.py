"""A run's whole config, and the rules that hold between its tables."""

import re
from collections.abc import Sequence
from typing import Any, Self

from pydantic import Field, SerializeAsAny, model_validator

from mqrl.config.algo import LearningSettings, RateSettings, ReplaySettings
from mqrl.config.curriculum import CurriculumSettings
from mqrl.config.imports import load_object
from mqrl.config.section import Settings
from mqrl.config.sections import (
    OWN_METRICS,
    ArchiveSettings,
    AutoscaleSettings,
    CheckpointSettings,
    CollectorSettings,
    EnvSettings,
    EvalSettings,
    GatewaySettings,
    LearnerSettings,
    NetworkSettings,
    PluginSettings,
    PolicyMapSettings,
    PolicySettings,
    PublishSettings,
    QueueSettings,
    SelfPlaySettings,
    StalenessSettings,
    StartSettings,
    StopSettings,
    TrackSettings,
)
from mqrl.config.tables import Table, merge, without_credentials
from mqrl.config.validation import validate
from mqrl.errors import BadInput, nearest

ENCODERS = ("auto", "mlp", "nature", "small", "resnet", "board", "tower")
FULL_FLEET = 512  # the copies that the defaults keep busy
EXTERNAL = "external"  # the target of a run whose spaces are in its config
# What a record means by leaving out a setting that came after the first release.
BEFORE_THE_SETTING = {
    "env": {"mask": "action_mask"},
    "collector": {"min_segment_steps": None},
    "network": {"image_scale": "declared"},
}


class Config(Settings):
    """All the settings of a run, and the figures that follow from them."""

    seed: int = Field(0, ge=0, lt=2**63, description="Seeds the weights, the learner and lockstep runs.")
    import_dirs: list[str] = Field([], description="Folders in which import paths are looked up.")
    env: EnvSettings
    curriculum: CurriculumSettings = CurriculumSettings()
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
    track: TrackSettings = TrackSettings()
    archive: ArchiveSettings = ArchiveSettings()
    start: StartSettings = StartSettings()
    stop: StopSettings = StopSettings()
    plugin: PluginSettings | None = None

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
        if not replay:
            return self
        if self.network.memory != "none":
            raise ValueError(f"the algorithm {replay.name} cannot train network.memory; use --algo ppo")
        if replay.offline and not (self.start.archive or self.start.demos):
            raise ValueError(
                "algo.offline needs start.archive, the name of a run that kept one, or start.demos"
            )
        if replay.offline and self.curriculum.stages:
            raise ValueError("an offline run plays no training episodes, so it can have no curriculum")
        if replay.offline and self.archive.enabled:
            raise ValueError("an offline run collects nothing, so archive.enabled would keep nothing")
        if replay.replay_steps < 3 * self.segment_size:
            raise ValueError(f"algo.replay_steps must hold three segments: {3 * self.segment_size:,} or more")
        return self

    @model_validator(mode="after")
    def _require_an_evaluator(self) -> Self:
        scored = self.eval.enabled and self.eval.episodes >= 20
        if self.stop.target_return is not None and self.judged and not scored:
            raise ValueError(
                f"with {'self-play' if self.selfplay.enabled else self.algo.name}, a target return needs "
                "an evaluator and eval.episodes of 20 or more"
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
        if self.eval.kwargs:
            raise ValueError("eval.kwargs needs a Python environment; remove it")
        if self.curriculum.stages:
            raise ValueError("a curriculum needs a Python environment; remove it")
        return self

    @model_validator(mode="after")
    def _know_the_metrics(self) -> Self:
        named = [("eval.metric", self.eval.metric)]
        named += [("until_metric", key) for stage in self.curriculum.stages for key in stage.until_metric]
        for setting, signed in named:
            if (key := signed.removeprefix("-")) not in (known := [*OWN_METRICS, *self.env.episode_metrics]):
                raise ValueError(
                    f"{setting} names {key[:80]!r}, which is no episode metric. {nearest(key, known)} "
                    "A key of `info` becomes one with "
                    f"--set env.episode_info.{key[:80]}=last, sum, mean or max"
                )
        return self

    @model_validator(mode="after")
    def _leave_a_copy_to_collect(self) -> Self:
        if self.copies_for_collectors == 0:
            raise ValueError("autoscale.max_copies = 1 leaves the evaluator none; set eval.enabled = false")
        return self

    @model_validator(mode="after")
    def _fit_several_agents(self) -> Self:
        for name in self.policies:
            if not re.fullmatch(r"[\w-]{1,64}", name):
                raise ValueError(f"{name[:80]!r} cannot name a policy; use up to 64 letters, digits, _ and -")
        if self.selfplay.enabled and self.staleness.lockstep:
            raise ValueError("selfplay.enabled cannot keep staleness.lockstep, as champions come at any time")
        return self

    def require_same_for_all_policies(self, keys: Sequence[str]) -> None:
        """Refuses a policy that has its own value for one of these settings of `[algo]`."""
        for name, policy in self.policies.items():
            if shared := [key for key in keys if key in policy.algo]:
                raise BadInput(f"policies.{name}.algo.{shared[0]} is the same for all; set algo.{shared[0]}.")

    def table(self) -> dict[str, Any]:
        """Returns the config as a record stores it."""
        return self.model_dump(mode="json", exclude=None if self.plugin else {"plugin"})

    def shared_table(self) -> dict[str, Any]:
        """Returns the config as trackers and TensorBoard get it: what decides the training, and no keys."""
        table = {name: part for name, part in self.table().items() if name not in ("track", "import_dirs")}
        return dict(without_credentials(table))

    def env_table(self) -> list[Any]:
        """Returns the tables that copies are built from."""
        return [self.env.model_dump(), self.curriculum.model_dump()]

    def at_stage(self, index: int | None = None) -> "Config":
        """Returns the config with no curriculum, and one stage's `env.kwargs`: by default the last one's."""
        if not (stages := self.curriculum.stages):
            return self
        stage = stages[-1 if index is None else min(index, self.curriculum.last)]
        env = self.env.model_copy(update={"kwargs": merge(self.env.kwargs, stage.kwargs)})
        return self.model_copy(update={"env": env, "curriculum": CurriculumSettings()})

    def evaluated(self, given: Table | None = None) -> "Config":
        """Returns the config that is scored: `eval.kwargs` over the last stage, under `given` settings."""
        given = given or {}
        table = merge(self.at_stage().table(), {"eval": given.get("eval", {})})
        variant = validate(EvalSettings, table["eval"], "eval.").kwargs
        table = merge(merge(table, {"env": {"kwargs": variant}}), given)
        table["eval"] = {**table["eval"], "kwargs": {}}
        table["import_dirs"] = list(dict.fromkeys([*self.import_dirs, *given.get("import_dirs", ())]))
        return validate(Config, {**table, "algo": self.algo, "stop": {}})

    def of_policy(self, policy: PolicySettings, number: int) -> "Config":
        """Returns the config as one policy sees it. Each has its own seed, or all would start out alike."""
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
    def joint_steps(self) -> bool:
        """Whether a step is learned from with all its agents together, who must then move at once."""
        return self.algo._joint_steps

    @property
    def replay(self) -> RateSettings | None:
        """The algorithm's settings, if it learns from a replay."""
        return self.algo if isinstance(self.algo, RateSettings) else None

    @property
    def hindsight(self) -> bool:
        """Whether steps are relabelled with other goals. A new run on goals records what `auto` chose."""
        return isinstance(self.algo, ReplaySettings) and bool(self.algo.hindsight)

    @property
    def judged(self) -> bool:
        """Whether the evaluator says when a target is met, since the training episodes explore."""
        explores = self.replay is not None or self.shares > 0 or self.selfplay.enabled
        return explores and not self.external  # which has no evaluator

    @property
    def shares(self) -> int:
        """The number of tasks in a batch that is a fixed set of them for any collector to play, or 0."""
        return self.algo._shares(self.collector.envs)

    @property
    def turns(self) -> int:
        """The number of segments in a batch that takes one from each slot or each share. Otherwise 0."""
        return (self.collector.count or 1) if self.staleness.lockstep else self.shares

    @property
    def offline(self) -> bool:
        """Whether the run learns from an archive or from demonstrations alone, and never plays its policy."""
        return bool(self.replay and self.replay.offline)

    @property
    def external(self) -> bool:
        """Whether the spaces come from the config. Then gateways take the place of collectors."""
        return self.env.target == EXTERNAL

    @property
    def segment_size(self) -> int:
        """The number of env steps in a full segment."""
        return self.collector.envs * self.collector.segment_steps

    @property
    def batch_size(self) -> int:
        """The number of env steps in a batch. A segment is never split between updates."""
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

    @property
    def is_paced(self) -> bool:
        """Whether a collector's copies step at their own pace. In turns, all wait for the slowest."""
        return self.collector.vector == "process" and self.collector.envs > 1 and not self.turns

    @property
    def shortest_segment_steps(self) -> int | None:
        """The steps of each copy in the segments of the largest fleet, or None if they never shorten."""
        least = self.collector.min_segment_steps
        return least if least and least <= self.collector.segment_steps and not self.turns else None

    @property
    def furthest_ahead(self) -> int:
        """The run-ahead of the largest fleet. A replay's grows until each collector has a segment in play."""
        grows = self.replay and self.replay.tolerance_steps is None and self.shortest_segment_steps
        return max(self.run_ahead, self.staleness.max_lag - 1) if grows else self.run_ahead

    def segment_steps_in(self, fleet: int) -> int:
        """Returns the steps of each copy in a segment, such that so many collectors all get credit."""
        full, least = self.collector.segment_steps, self.shortest_segment_steps
        if not least or fleet * self.segment_size <= (self.run_ahead + 1) * self.batch_size:
            return full
        # One batch is left for the steps that the learner holds.
        others = max(self.run_ahead, 1) * self.batch_size
        return min(max(others // ((fleet - 1) * self.collector.envs), least), full)

    @property
    def useful_collectors(self) -> int:
        """The most collectors that can work at once. Any more would only wait for credit."""
        shortest = self.collector.envs * (self.shortest_segment_steps or self.collector.segment_steps)
        return max((self.furthest_ahead + 1) * self.batch_size // shortest, 1)

    @property
    def copies_for_collectors(self) -> int | None:
        """What `autoscale.max_copies` leaves once the evaluator has its share, or None with no cap."""
        if (cap := self.autoscale.max_copies) is None:
            return None
        return cap - max(min(cap // 4, self.eval.episodes), 1) * self.eval.enabled

    @property
    def most_collectors(self) -> tuple[int, str]:
        """The most that the autoscaler may ask for, and a clause that says why."""
        limits, envs = self.autoscale, self.collector.envs
        most = limits.max or max(32, -(-FULL_FLEET // envs), limits.min)
        if (room := self.copies_for_collectors) and room // envs < most:
            return max(room // envs, 1), f"autoscale.max_copies is {limits.max_copies}"
        return most, f"autoscale.max is {most}"


def encoder_settings(name: str, import_dirs: Sequence[str]) -> type[Settings]:
    """Returns the class that validates `network.options` for an encoder."""
    settings = Settings if name in ENCODERS else getattr(load_object(name, import_dirs), "Settings", Settings)
    if not (isinstance(settings, type) and issubclass(settings, Settings)):
        raise BadInput(f"{name}.Settings should be a subclass of mqrl.Settings.")
    return settings


def require_python_environment(config: Config) -> None:
    """Raises if the run's environment is an outside simulator, which mqrl cannot start."""
    if config.external:
        raise BadInput(
            "This run has no Python environment: its simulator plays through `mqrl gateway`. To score the "
            "policy, have the simulator open episodes with train = false."
        )
