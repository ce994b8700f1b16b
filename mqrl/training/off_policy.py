"""A sample from the replay, as tensors.

What every replay algorithm has: the replay, its rate, target networks, and saving all of it.
"""

import copy
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mqrl.acting.network_spec import NetworkSpec
from mqrl.acting.reward_statistics import as_checkpointed, reward_tables
from mqrl.config.algo import ReplaySettings
from mqrl.config.schedule import Schedule
from mqrl.config.settings import Config
from mqrl.nets.choose import make_network
from mqrl.training.gpu.runner import Runner
from mqrl.training.gpu.transfer import Download, Weights
from mqrl.training.gpu.tuning import make_runner, tune
from mqrl.training.optimizer import Optimizer, Rate
from mqrl.training.process_group import ALONE, ProcessGroup
from mqrl.training.replay.buffer import Sample
from mqrl.training.replay.shards import Shard
from mqrl.training.scales import InputScaler, ValueScale, huber
from mqrl.wire.tensors import Tensors, under


@dataclass(frozen=True)
class Transitions:
    obs: list[Tensor]
    mask: Tensor | None
    discrete: Tensor
    continuous: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: list[Tensor]
    next_mask: Tensor | None
    weight: Tensor

    @classmethod
    def of(cls, sample: Sample, device: torch.device) -> "Transitions":
        return cls.named(Runner(device).tensors(arrays_of(sample)))

    @classmethod
    def named(cls, tensors: dict[str, Tensor]) -> "Transitions":
        """From what `arrays_of` made, once it is on the device."""
        return cls(
            obs=[tensor for name, tensor in tensors.items() if name.startswith("obs.")],
            next_obs=[tensor for name, tensor in tensors.items() if name.startswith("next_obs.")],
            mask=tensors.get("mask"),
            next_mask=tensors.get("next_mask"),
            discrete=tensors["discrete"].long(),
            **{name: tensors[name] for name in ("continuous", "reward", "discount", "weight")},
        )


def arrays_of(sample: Sample) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for name, value in vars(sample).items():
        if isinstance(value, list):
            arrays |= {f"{name}.{n}": leaf for n, leaf in enumerate(value)}
        elif value is not None and name != "row":
            arrays[name] = value
    return arrays


Numbers = dict[str, Tensor]

PRIORITY_DELAY = 2  # gradient steps that a GPU is given before the errors of an earlier one are asked for


class OffPolicyTrainer(ABC):
    def __init__(self, net_spec: NetworkSpec, config: Config, device: torch.device) -> None:
        assert isinstance(config.replay, ReplaySettings)
        self.settings: Any = config.replay
        self.rng = np.random.default_rng(config.seed)
        torch.manual_seed(config.seed)
        self.network: Any = make_network(net_spec, config.import_dirs).to(device)
        self.target: Any = copy.deepcopy(self.network).requires_grad_(False)
        self.target.inputs = self.network.inputs
        for network in (self.network, self.target):
            tune(network, config, device)
        self.ranks = ALONE
        self.replay = Shard(net_spec, self.settings)
        self.optimizers: dict[str, Optimizer] = {}
        self.charts: Numbers = {}
        self._net_spec, self._seed = net_spec, config.seed
        self._offline_batch = config.batch_size
        self._scaler, self.scale = InputScaler(self.network.inputs), ValueScale()
        self._huber_threshold = torch.ones((), device=device)
        self.counts = {
            name: np.zeros(())
            for name in ("steps", "remembered", "earned", "owed", "trained", "gradient_steps")
        }
        self._pairs: Any = list(self.target.parameters()), list(self.network.parameters())
        self._runner = make_runner(config, device, custom=net_spec.custom)
        self._weights = Weights(self.network)
        self._errors: deque[tuple[np.ndarray, Download]] = deque()  # of rows that await their priorities
        self._priority_delay = PRIORITY_DELAY if device.type == "cuda" else 0

    def adopt(self, config: Config) -> None:
        """Takes the settings of another policy of the same shape, whose state `restore` then brings."""
        self.settings, self._seed, self.charts = config.replay, config.seed, {}
        for optimizer in self.optimizers.values():
            optimizer.configure(self.settings.max_grad_norm)
        self._runner.stop_capturing()  # a graph holds the settings that it was captured with

    def join(self, ranks: ProcessGroup) -> None:
        """From now on, the replay is one shard of several, and gives its share of each minibatch."""
        self.ranks = ranks
        self.replay.join(ranks)
        for optimizer in self.optimizers.values():
            optimizer.join(ranks)
        self._runner.stop_capturing()  # ranks talk during a step

    @abstractmethod
    def learn(self, batch: Transitions) -> Numbers:
        """One gradient step. Returns the size of each sample's `error`, and the numbers to chart."""

    @abstractmethod
    def orders(self) -> dict[str, float]:
        """How collectors are to explore with the present weights."""

    @abstractmethod
    def keep_values(self, ratio: float, span: np.ndarray) -> None:
        """The unit of values has just become `ratio` times smaller, and the atoms spanned `span` in the old.

        It changes the heads, so that values stay what they were (van Hasselt et al. 2016, "PopArt").
        """

    @property
    def variant(self) -> Hashable:
        """Whatever decides which branches the next `learn` takes."""
        return None

    @property
    def steps(self) -> int:
        """What schedules run on."""
        return int(self.counts["steps"])

    @property
    def gradient_steps(self) -> int:
        return int(self.counts["gradient_steps"])

    @property
    def warming_up(self) -> bool:
        return bool(self.counts["remembered"] < self.settings.warmup_steps)

    def remember(self, segments: Sequence[Tensors]) -> int:
        """Adds to the replay without training. Returns how many of the steps came after the warm-up."""
        before = max(float(self.counts["remembered"]), self.settings.warmup_steps)
        self._scaler.add_segments(segments, self.ranks)
        s, span = self.settings, self.scale.span(self.settings)
        ratio = self.scale.add(*reward_tables(segments, s.clip_rewards), s, self.ranks)
        if ratio and self.gradient_steps:
            with torch.no_grad():
                self.keep_values(ratio, span)
        self.use_scale()
        self.counts["remembered"] += self.replay.extend(segments)
        return max(int(self.counts["remembered"] - before), 0)

    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> dict[str, Tensor | float]:
        """Each new step earns `samples_per_step` samples. So the log sets the ratio, not the speeds."""
        s, counts = self.settings, self.counts
        self.rng = np.random.default_rng([self._seed, updates])
        if self._net_spec.custom:
            torch.manual_seed(int(self.rng.integers(2**63)))
        before = int(counts["remembered"])
        new = self._offline_batch if s.offline else self.remember(segments)
        counts["steps"][...] = steps + (new if s.offline else counts["remembered"] - before)
        counts["earned"] += new
        counts["owed"] += new * s.samples_per_step
        share = s.minibatch_size // self.ranks.size
        own_rng = self.rng.spawn(self.ranks.size)[self.ranks.rank] if self.ranks.size > 1 else self.rng
        while counts["owed"] >= s.minibatch_size and self.replay.ready:
            sample = self.replay.sample(share, own_rng, s.importance_exponent.at(self.steps))
            self.charts |= self._runner.run(self._step, arrays_of(sample), self.rng, self.steps, self.variant)
            error = self.charts.pop("error")
            if s.uses_priorities:
                self._errors.append((sample.row, Download({"error": error})))
                self._reprioritize(leave=self._priority_delay)
            counts["owed"] -= s.minibatch_size
            counts["trained"] += s.minibatch_size
            counts["gradient_steps"] += 1
            if self.gradient_steps % s.target_every_minibatches == 0:
                self._move_target()
        self._reprioritize(leave=0)
        skipped = sum(optimizer.skipped for optimizer in self.optimizers.values())
        return {
            **self.charts,
            **self.orders(),
            **self.summary(),
            **({"q": self.charts["q"] * self.scale.unit} if self.charts else {}),
            "lr": s.lr.at(self.steps),
            "skipped": skipped,
        }

    def summary(self) -> dict[str, float]:
        trained, earned = float(self.counts["trained"]), float(self.counts["earned"])
        ratio = trained / earned if earned else 0.0
        return {
            "replay_steps": int(self.replay.places[:, 1].sum()),
            "gradient_steps": self.gradient_steps,
            "samples_per_step": ratio,
        }

    def value_loss(self, error: Tensor, weight: Tensor) -> Tensor:
        if self.settings.loss == "mse":
            return 0.5 * (weight * error.square()).mean()
        return (weight * huber(error, self._huber_threshold)).mean()

    def use_scale(self) -> None:
        """Tells all that depends on `scale` of its present state."""
        self.replay.reward_limit, self.replay.reward_unit = self.scale.rewards.limit, self.scale.unit
        self._huber_threshold.fill_(self.scale.huber_threshold(self.settings))

    def at(self, schedule: Schedule) -> Rate:
        return self._runner.at(schedule, self.steps)

    def normal(self, like: Tensor) -> Tensor:
        """This rank's part of a draw for the whole minibatch."""
        size, rank = (self.ranks.size, *like.shape), self.ranks.rank
        return self._runner.noise(lambda rng: rng.standard_normal(size, np.float32)[rank], self.rng)

    def gumbel(self, like: Tensor) -> Tensor:
        size, rank = (self.ranks.size, *like.shape), self.ranks.rank
        return self._runner.noise(lambda rng: rng.gumbel(size=size)[rank], self.rng)

    def weights(self) -> dict[str, Tensors]:
        return self._weights.now(self._arrange)

    def weights_later(self) -> Callable[[], dict[str, Tensors]] | None:
        return self._weights.later(self._arrange) if self._weights.overlaps else None

    def load_weights(self, arrays: Tensors) -> None:
        self.network.load_arrays(arrays)
        self.target.load_arrays(arrays)
        self._scaler.load(arrays)
        self.scale.load(arrays)
        self.use_scale()

    def save(self) -> Tensors:
        """Without the replay's contents, which go into increments."""
        arrays = {**self.network.arrays(), **self._scaler.arrays(), **self.scale.arrays()}
        arrays |= {name: tensor.detach().cpu().numpy() for name, tensor in self._live_tensors().items()}
        arrays |= {f"counts.{name}": count for name, count in self.counts.items()}
        arrays |= {f"replay.{name}": array for name, array in self.replay.save().items()}
        return {name: array.copy() for name, array in arrays.items()}

    def restore(self, arrays: Tensors) -> None:
        self.load_weights(as_checkpointed(arrays))
        with torch.no_grad():
            for name, tensor in self._live_tensors().items():
                tensor.copy_(torch.from_numpy(arrays[name]))
        for name, count in self.counts.items():
            count[...] = arrays[f"counts.{name}"]
        if replay := under("replay.", arrays):  # among several policies, the replays are saved apart
            self.replay.restore(replay)

    def _step(self, tensors: Numbers) -> Numbers:
        return self.learn(Transitions.named(tensors))

    def _reprioritize(self, leave: int) -> None:
        while len(self._errors) > leave:
            rows, copy = self._errors.popleft()
            self.replay.reprioritize(rows, copy.wait()["error"])

    def _arrange(self, arrays: Tensors) -> dict[str, Tensors]:
        """Collectors get the critics only to work out first priorities."""
        orders = {f"orders.{name}": np.array(value, np.float32) for name, value in self.orders().items()}
        statistics = self._scaler.arrays() | self.scale.rewards.arrays()
        parts = {"acting": orders | self.scale.for_actors(), "rest": statistics}
        for name, array in arrays.items():
            acts = self.settings.uses_priorities or not name.startswith("critic.")
            parts["acting" if acts else "rest"][name] = array
        return parts

    @torch.no_grad()
    def _move_target(self) -> None:
        torch._foreach_lerp_(self._pairs[0], self._pairs[1], self.settings.target_tau)
        if self._net_spec.custom:  # a user's encoder may keep running statistics
            for behind, ahead in zip(self.target.buffers(), self.network.buffers(), strict=True):
                behind.copy_(ahead)

    def _live_tensors(self) -> dict[str, Tensor]:
        tensors = {f"target.{name}": tensor for name, tensor in self.target.state_dict().items()}
        for role, optimizer in self.optimizers.items():
            tensors |= {f"optimizer.{role}.{name}": tensor for name, tensor in optimizer.state().items()}
        return tensors
