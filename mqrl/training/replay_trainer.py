"""What `maddpg` and `alphazero` share: a replay of rows, trained on at a set rate, and saving it all."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mqrl.config.settings import Config
from mqrl.training.gpu.tuning import make_runner
from mqrl.training.host import require_room
from mqrl.training.replay.window import Window
from mqrl.wire.schema import Layout, size_of
from mqrl.wire.tensors import Tensors, under

Rows = dict[str, Tensor]


class WindowTrainer(ABC):
    def __init__(self, columns: Layout, config: Config, device: torch.device, *, custom: bool) -> None:
        assert config.replay
        self.settings: Any = config.replay
        rows = config.replay.replay_steps
        require_room(size_of(columns) * rows, rows)
        self.replay = Window(columns, rows)
        self.waiting = False  # then samples are earned, and trained on later
        self.charts: dict[str, Tensor | float] = {}
        self.rng = np.random.default_rng(config.seed)
        self._seed, self._offline_batch = config.seed, config.batch_size
        self._runner = make_runner(config, device, custom=custom)
        self._counts = {name: np.zeros(()) for name in ("steps", "earned", "owed", "gradient_steps")}
        torch.manual_seed(config.seed)

    @abstractmethod
    def learn(self, rows: Rows) -> dict[str, Tensor]:
        """One gradient step. Returns the numbers to chart."""

    @abstractmethod
    def observe(self, segments: Sequence[Tensors]) -> None:
        """Counts new rows into the normalisers."""

    @abstractmethod
    def live(self) -> dict[str, Tensor]:
        """Every tensor that a checkpoint holds, itself and not a copy."""

    @abstractmethod
    def statistics(self) -> Tensors:
        """The arrays that a checkpoint holds beside those."""

    @abstractmethod
    def restore_statistics(self, arrays: Tensors) -> None: ...

    def prepared(self, sample: Tensors) -> Tensors:
        """What `learn` gets of a sample. It is worked out on the host, where no CUDA graph fixes it."""
        return sample

    @property
    def variant(self) -> Hashable:
        """Whatever decides which branches the next `learn` takes."""
        return None

    @property
    def steps(self) -> int:
        """What schedules run on."""
        return int(self._counts["steps"])

    @property
    def gradient_steps(self) -> int:
        return int(self._counts["gradient_steps"])

    @property
    def warming_up(self) -> bool:
        return bool(self.replay.head < self.settings.warmup_steps)

    def remember(self, segments: Sequence[Tensors]) -> int:
        """Adds to the replay without training, and returns the number of rows."""
        self.observe(segments)
        return sum(map(self.replay.add, segments))

    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> dict[str, Tensor | float]:
        """Each step after the warm-up earns `samples_per_step` samples."""
        s, counts = self.settings, self._counts
        self.rng = np.random.default_rng([self._seed, updates])
        torch.manual_seed(int(self.rng.integers(2**63)))
        new = self._offline_batch if s.offline else self.remember(segments)
        earned = new if s.offline else min(max(self.replay.head - s.warmup_steps, 0), new)
        counts["steps"][...] = steps + new
        counts["earned"] += earned
        counts["owed"] += earned * s.samples_per_step
        while counts["owed"] >= s.minibatch_size and self.replay.steps and not self.waiting:
            sample = self.prepared(self.replay.sample(s.minibatch_size, self.rng))
            self.charts |= self._runner.run(self.learn, sample, self.rng, self.steps, self.variant)
            counts["owed"] -= s.minibatch_size
            counts["gradient_steps"] += 1
        return {**self.charts, **self.summary(), "lr": s.lr.at(self.steps)}

    def summary(self) -> dict[str, float]:
        trained = self.gradient_steps * self.settings.minibatch_size
        return {
            "replay_steps": self.replay.steps,
            "gradient_steps": self.gradient_steps,
            "samples_per_step": trained / max(int(self._counts["earned"]), 1),
        }

    def save(self) -> Tensors:
        """Without the replay's contents, which go into increments."""
        arrays = {
            name: tensor.detach().cpu().numpy() for name, tensor in self.live().items()
        } | self.statistics()
        arrays |= {f"counts.{name}": count for name, count in self._counts.items()}
        arrays |= {f"replay.{name}": array for name, array in self.replay.save().items()}
        return {name: array.copy() for name, array in arrays.items()}

    @torch.no_grad()
    def restore(self, arrays: Tensors) -> None:
        for name, tensor in self.live().items():
            tensor.copy_(torch.from_numpy(arrays[name]))
        self.restore_statistics(arrays)
        for name, count in self._counts.items():
            count[...] = arrays[f"counts.{name}"]
        self.replay.restore(under("replay.", arrays))
