"""The trainer of one policy from a replay of single steps, with a target network and a unit for values."""

from abc import abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mqrl.acting.network_spec import NetworkSpec
from mqrl.acting.reward_statistics import reward_grids
from mqrl.config.algo import ReplaySettings
from mqrl.config.schedule import Schedule
from mqrl.config.settings import Config
from mqrl.errors import BadInput
from mqrl.nets.critics import BoundedPolicy
from mqrl.nets.network import ActingNetwork
from mqrl.training.demo_replay import DemoReplay
from mqrl.training.gpu.device import frozen_copy, tune
from mqrl.training.gpu.transfer import Download, Parts, Weights
from mqrl.training.imitation import reward_pieces, steady_inputs
from mqrl.training.interface import prefixed
from mqrl.training.optimizer import Optimizer
from mqrl.training.process_group import ProcessGroup
from mqrl.training.replay.buffer import Sample
from mqrl.training.replay.shards import Shard
from mqrl.training.replay_trainer import Numbers, ReplayTrainer
from mqrl.training.scales import InputScaler, ValueScale, huber
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import Tensors, under
from mqrl.wire.trajectory import HINDSIGHT

PRIORITY_DELAY = 2  # gradient steps that a GPU is given before the errors of an earlier one are asked for


@dataclass(frozen=True)
class Transitions:
    """A minibatch of N steps from the replay, each with the rewards of up to `algo.n_steps` steps."""

    obs: list[Tensor]  # [N, ...] for each array of the observation
    mask: Tensor | None  # [N, options]
    discrete: Tensor  # [N, discrete parts of the action]
    continuous: Tensor  # [N, floats of the action], in [-1, 1]
    reward: Tensor  # [N], discounted, and in the unit of values
    discount: Tensor  # [N], of the value of `next_obs`; 0 after a termination
    next_obs: list[Tensor]
    next_mask: Tensor | None
    weight: Tensor  # [N], which undoes the priorities
    imitation: Tensor | None = None  # [N], how firmly the policy is held to the demonstrator, while it is

    @classmethod
    def named(cls, tensors: dict[str, Tensor]) -> "Transitions":
        """Takes the arrays of a `Sample`, once they are on the device."""
        return cls(
            obs=[tensor for name, tensor in tensors.items() if name.startswith("obs.")],
            next_obs=[tensor for name, tensor in tensors.items() if name.startswith("next_obs.")],
            mask=tensors.get("mask"),
            next_mask=tensors.get("next_mask"),
            imitation=tensors.get("imitation"),
            discrete=tensors["discrete"].long(),
            **{name: tensors[name] for name in ("continuous", "reward", "discount", "weight")},
        )


class OffPolicyTrainer(ReplayTrainer):
    """Subclass it, and write `learn`, which `ReplayTrainer.update` calls for each minibatch.

    All else is saved and restored here, so keep no state of your own.
    """

    Settings: ClassVar[type[ReplaySettings]] = ReplaySettings
    Network: ClassVar[type[ActingNetwork]] = BoundedPolicy
    network_settings: ClassVar[
        tuple[str, ...]
    ] = ()  # of a user's trainer: those that a resume may not change
    _policy_optimizer: ClassVar[str] = "actor"  # its name in checkpoints

    replay: Shard

    def __init__(self, net_spec: NetworkSpec, config: Config, device: torch.device) -> None:
        users = not type(self).__module__.startswith("mqrl.")
        super().__init__(config, device, custom=net_spec.custom or users)
        s = self.settings = self._typed_settings(config)
        self.network: Any = self.Network(replace(net_spec, algo=s)).to(device)
        tune(self.network, config, device, custom=self._custom)
        self.target: Any = frozen_copy(self.network, config, device, custom=self._custom)
        self.target.inputs = self.network.inputs
        self.replay = Shard(net_spec, s)
        self.demos: DemoReplay | None = None
        groups: dict[str, list[tuple[str, Tensor]]] = {}
        for name, tensor in self.network.named_parameters():
            group = "critic" if name.startswith("critic.") else self._policy_optimizer
            groups.setdefault(group, []).append((name, tensor))
        self.optimizers = {
            name: Optimizer(own, s.max_grad_norm, self._lr_ratio, s.optimizer) for name, own in groups.items()
        }
        self._net_spec = net_spec
        self._scaler, self.scale = InputScaler(self.network.inputs), ValueScale()
        self.huber_threshold = torch.ones((), device=device)
        self._pairs: Any = list(self.target.parameters()), list(self.network.parameters())
        self._weights = Weights(self.network.state_dict, changing=self._custom)
        self._errors: deque[tuple[np.ndarray, Download]] = deque()  # of rows that await their priorities
        self._priority_delay = PRIORITY_DELAY if device.type == "cuda" else 0
        self.use_scale()

    @staticmethod
    def check_spaces(spec: EnvSpec) -> None:
        """Lets a user's trainer refuse actions that it cannot take, before a run is recorded."""

    @abstractmethod
    def learn(self, batch: Transitions) -> Numbers:
        """Makes one gradient step. Returns the numbers to chart, and each sample's `error` for priorities."""

    def exploration(self) -> dict[str, float]:
        """Returns the numbers that go to the actor with each version, and say how it is to explore."""
        return {"warming_up": float(self.warming_up), "epsilon": 0.1, "noise_scale": 0.1}

    @property
    def newest_of(self) -> int:
        """Each sample is the newest of so many draws from the replay."""
        return 1

    @property
    def may_train(self) -> bool:
        return bool(self.demos and self.demos.steps) or self.replay.ready

    def imitation_loss(self, batch: Transitions) -> Tensor | None:
        """Returns the loss by which the policy clones demonstrated actions, or None if it does not."""
        return None

    def expect_demonstrations(self, rows: int) -> None:
        self.demos = DemoReplay(self, self._net_spec, rows)

    def add_demonstrations(self, segments: Sequence[Tensors], are_new: bool) -> None:
        assert self.demos
        for segment in segments:
            self.demos.add(segment)
        self.counts["remembered"][...] = max(self.counts["remembered"], self.settings.warmup_steps)
        if are_new:
            self._scaler.add_demonstrations(segments)
            self.scale.add(*reward_pieces(segments, self.settings.clip_rewards), self.settings)
            self.use_scale()

    def imitate(self, round_: int) -> Mapping[str, Any]:
        assert self.demos
        self.rng = np.random.default_rng([self._seed, round_, 1])
        steady_inputs(self._scaler, self.network)
        return self.demos.imitate(round_)

    def keep_values(self, ratio: float) -> None:
        """Called when values in the old unit must be multiplied by `ratio` to be in the new one.

        Scaling the value heads here spares learning that again (van Hasselt et al. 2016, "PopArt").
        """

    def value_loss(self, error: Tensor, weight: Tensor) -> Tensor:
        """Returns the weighted mean of half the squared errors, or their Huber loss, by `algo.loss`."""
        if self.settings.loss == "mse":
            return 0.5 * (weight * error.square()).mean()
        return (weight * huber(error, self.huber_threshold)).mean()

    def descend(self, loss: Tensor, *, critic: bool = False, lr: Schedule | float | None = None) -> None:
        """Makes one clipped step: on the network's `critic` module, or else on all the rest of it."""
        if critic and "critic" not in self.optimizers:
            raise BadInput(f"The network of {self.settings.name} has no module named `critic` to train.")
        rate = self.settings.lr if lr is None else lr
        optimizer = self.optimizers["critic" if critic else self._policy_optimizer]
        optimizer.step(loss, self.at(rate) if isinstance(rate, Schedule) else rate)

    def normal(self, like: Tensor) -> Tensor:
        """Returns standard normal noise: this rank's part of a draw for the whole minibatch."""
        size, rank = (self.ranks.size, *like.shape), self.ranks.rank
        return self._runner.noise(lambda rng: rng.standard_normal(size, np.float32)[rank], self.rng)

    def gumbel(self, like: Tensor) -> Tensor:
        size, rank = (self.ranks.size, *like.shape), self.ranks.rank
        return self._runner.noise(lambda rng: rng.gumbel(size=size)[rank], self.rng)

    def add_to_replay(self, segments: Sequence[Tensors]) -> int:
        s, steps = self.settings, self.replay.extend(segments)
        # The scales must fit all that is learned from: a goal may never vary, or never pay, in real steps.
        learned = [*segments, *self._relabelled(segments)]
        self._scaler.add_segments(learned, self.ranks)
        ratio = self.scale.add(*reward_grids(learned, s.clip_rewards), s, self.ranks)
        if s.hindsight:  # real episodes are far longer than relabelled ones, and so may cost far more
            self.scale.cover_costs(*reward_grids(segments, s.clip_rewards), s, self.ranks)
        if ratio and self.gradient_steps:
            with torch.no_grad():
                self.keep_values(ratio)
        self.use_scale()
        return steps

    def gradient_step(self, rng: np.random.Generator) -> Mapping[str, Tensor]:
        s = self.settings

        def draw(count: int) -> Sample:
            return self.replay.sample(count, rng, s.importance_exponent.at(self.steps), self.newest_of)

        size = s.minibatch_size // self.ranks.size
        sample = self.demos.minibatch(size, draw, rng) if self.demos and self.demos.steps else draw(size)
        numbers = dict(self._runner.run(self._learn, sample.arrays(), self.rng, self.steps, self.variant))
        error = numbers.pop("error", None)
        if s.uses_priorities and len(sample.row):  # demonstrated steps come last, and have no priorities
            if error is None or error.shape != sample.weight.shape:
                raise BadInput(
                    "`learn` must return an `error` for each sample, or set algo.prioritized=false."
                )
            self._errors.append((sample.row, Download({"error": error[: len(sample.row)].abs()})))
            self._reprioritize(leave=self._priority_delay)
        if (self.gradient_steps + 1) % s.target_every_minibatches == 0:
            self._move_target()
        return numbers

    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> Mapping[str, Any]:
        charts = {**super().update(segments, updates, steps), **self.exploration()}
        self._reprioritize(leave=0)
        if "q" in charts:
            charts["q"] = charts["q"] * self.scale.unit
        return charts | {"skipped": sum(optimizer.skipped for optimizer in self.optimizers.values())}

    def use_scale(self) -> None:
        """Tells all that depends on `scale` of its present state."""
        self.replay.reward_limit, self.replay.reward_unit = self.scale.rewards.limit, self.scale.unit
        self.huber_threshold.fill_(self.scale.huber_threshold(self.settings))

    def adopt(self, config: Config) -> None:
        """Takes the settings of another policy of the same shape, whose state `restore` then brings."""
        self._seed, self.charts = config.seed, {}
        self._runner.stop_capturing()  # policies take turns too often for a graph to pay
        self.apply_settings(config, {})

    def apply_settings(self, config: Config, of_policy: Mapping[str, Config]) -> None:
        super().apply_settings(config, of_policy)
        self.settings = self._typed_settings(config)
        for optimizer in self.optimizers.values():
            optimizer.configure(self.settings.max_grad_norm, self._lr_ratio)

    def join(self, ranks: ProcessGroup) -> None:
        """Makes the replay one shard of several, which gives its share of each minibatch."""
        self.ranks = ranks
        self.replay.join(ranks)
        for optimizer in self.optimizers.values():
            optimizer.join(ranks)
        self._runner.stop_capturing()  # ranks talk during a step

    def load_weights(self, arrays: Tensors) -> None:
        self.network.load_arrays(arrays)
        self.target.load_arrays(arrays)
        self._scaler.load(arrays)
        self.scale.load(arrays)
        self.use_scale()

    def saved_state(self) -> dict[str, Any]:
        state = self.network.state_dict() | prefixed("target.", self.target.state_dict())
        for name, optimizer in self.optimizers.items():
            state |= optimizer.state(f"optimizer.{name}.")
        return {**state, **self._scaler.arrays(), **self.scale.arrays(), **super().saved_state()}

    def restore(self, arrays: Tensors) -> None:
        super().restore(arrays)
        self.use_scale()

    def _lr_ratio(self, name: str) -> float:
        """Returns the multiple of its optimiser's rate at which the named weights learn."""
        return 1.0

    def _relabelled(self, segments: Sequence[Tensors]) -> list[Tensors]:
        """Returns the segments' relabelled trajectories, with the ends that the replay gives them."""
        parts = [part for own in segments if self.settings.hindsight and (part := under(HINDSIGHT, own))]
        guesses = not self.replay.goes_on
        return [part | {"terminated": part["terminated"] | (part["reached"] & guesses)} for part in parts]

    def _typed_settings(self, config: Config) -> Any:
        """The record of a user's trainer is read without its file, and so without its settings' types."""
        alone = config.plugin and not config.plugin.acts
        return self.Settings.model_validate(config.algo.model_dump()) if alone else config.algo

    def _learn(self, tensors: Numbers) -> Numbers:
        numbers = self.learn(Transitions.named(tensors))
        return {name: x.detach() if isinstance(x, Tensor) else x for name, x in numbers.items()}

    def _reprioritize(self, leave: int) -> None:
        while len(self._errors) > leave:
            rows, copy = self._errors.popleft()
            self.replay.reprioritize(rows, copy.wait()["error"])

    def _version_parts(self, arrays: Tensors) -> Parts:
        """Collectors get the critics only where they work out first priorities with them."""
        exploration = {f"orders.{name}": np.array(x, np.float32) for name, x in self.exploration().items()}
        statistics = self._scaler.arrays() | self.scale.rewards.arrays()
        parts = {"acting": exploration | self.scale.for_actors(), "rest": statistics}
        for name, array in arrays.items():
            acts = self._net_spec.runs_critics or not name.startswith("critic.")
            parts["acting" if acts else "rest"][name] = array
        return parts

    @torch.no_grad()
    def _move_target(self) -> None:
        torch._foreach_lerp_(self._pairs[0], self._pairs[1], self.settings.target_tau)
        if self._custom:  # a user's module may keep running statistics
            for behind, ahead in zip(self.target.buffers(), self.network.buffers(), strict=True):
                behind.copy_(ahead)
