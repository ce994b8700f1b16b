"""The loop of every algorithm with a replay: each new step earns samples, and those are then trained on."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mqrl.config.schedule import Schedule
from mqrl.config.settings import Config
from mqrl.training.gpu.device import make_runner
from mqrl.training.interface import Trainable, prefixed
from mqrl.training.optimizer import Rate
from mqrl.training.process_group import ALONE
from mqrl.training.replay.shards import Shard
from mqrl.training.replay.window import Window
from mqrl.wire.tensors import Tensors, under

Numbers = dict[str, Tensor]


class ReplayTrainer(Trainable):
    """The ratio of training to collecting follows from the segments alone, and not from anybody's speed."""

    replay: Shard | Window

    def __init__(self, config: Config, device: torch.device, *, custom: bool) -> None:
        """`custom` says that some of the code is the user's, which may do anything within a step."""
        self.settings: Any = config.algo
        self.rng = np.random.default_rng(config.seed)
        self.ranks = ALONE
        self.charts: Numbers = {}
        # `remembered` counts all steps, `earned` those after the warm-up; `owed` and `trained` are samples.
        names = ("steps", "remembered", "earned", "owed", "trained", "gradient_steps")
        self.counts = {name: np.zeros(()) for name in names}
        self._seed, self._custom, self._offline_batch = config.seed, custom, config.batch_size
        self._runner = make_runner(config, device, custom=custom)
        torch.manual_seed(config.seed)

    @abstractmethod
    def add_to_replay(self, segments: Sequence[Tensors]) -> int:
        """Also counts the segments into the statistics. Returns the number of their steps."""

    @abstractmethod
    def gradient_step(self, rng: np.random.Generator) -> Mapping[str, Tensor]:
        """Trains on one minibatch, sampled with `rng`. Returns the numbers to chart."""

    def settle(self) -> Numbers:
        """Waits for whatever the gradient steps left running on a second core. Returns its numbers."""
        return {}

    @property
    def variant(self) -> Hashable:
        """Whatever decides which branches the next gradient step takes, since a CUDA graph fixes them."""
        return None

    @property
    def steps(self) -> int:
        """The env steps consumed so far, which schedules run on."""
        return int(self.counts["steps"])

    @property
    def gradient_steps(self) -> int:
        return int(self.counts["gradient_steps"])

    @property
    def warming_up(self) -> bool:
        return bool(self.counts["remembered"] < self.settings.warmup_steps)

    @property
    def may_train(self) -> bool:
        """While this is false, samples are still earned, and are trained on later."""
        return self.replay.ready

    def apply_settings(self, config: Config, of_policy: Mapping[str, Config]) -> None:
        self.settings = config.algo
        self._runner.capture_again()

    def remember(self, segments: Sequence[Tensors]) -> None:
        self.counts["remembered"] += self.add_to_replay(segments)

    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> Mapping[str, Any]:
        s, counts, ranks = self.settings, self.counts, self.ranks
        # Randomness follows from the update's number, so a restarted learner repeats it with nothing saved.
        self.rng = np.random.default_rng([self._seed, updates])
        if self._custom:  # only the user's code draws from torch's generator
            torch.manual_seed(int(self.rng.integers(2**63)))
        if s.offline:
            new = earned = self._offline_batch
        else:
            before = int(counts["remembered"])
            self.remember(segments)
            new = int(counts["remembered"]) - before
            earned = min(max(before + new - s.warmup_steps, 0), new)
        counts["steps"][...] = steps + new
        counts["earned"] += earned
        counts["owed"] += earned * s.samples_per_step
        own_rng = self.rng.spawn(ranks.size)[ranks.rank] if ranks.size > 1 else self.rng
        while counts["owed"] >= s.minibatch_size and self.may_train:
            self.charts |= self.gradient_step(own_rng)
            counts["owed"] -= s.minibatch_size
            counts["trained"] += s.minibatch_size
            counts["gradient_steps"] += 1
        self.charts |= self.settle()
        return {**self.charts, **replay_status(self.replay.total_steps, [counts]), "lr": s.lr.at(self.steps)}

    def at(self, schedule: Schedule) -> Rate:
        """Returns a schedule's present value, in a form that a CUDA graph can follow."""
        return self._runner.at(schedule, self.steps)

    def status_fields(self) -> dict[str, Any]:
        return {"replay": replay_status(self.replay.total_steps, [self.counts])}

    def saved_state(self) -> dict[str, Any]:
        return prefixed("counts.", self.counts)

    def save(self) -> Tensors:
        return super().save() | prefixed("replay.", self.replay.save())

    def restore(self, arrays: Tensors) -> None:
        if "counts.trained" not in arrays:  # the first release kept neither count beside a `Window`
            trained = arrays["counts.gradient_steps"] * self.settings.minibatch_size
            arrays = {**arrays, "counts.trained": trained, "counts.remembered": arrays["replay.head"]}
        super().restore(arrays)
        if replay := under("replay.", arrays):  # among several policies, the replays are saved apart
            self.replay.restore(replay)


def replay_status(steps: int, counts: Sequence[Tensors]) -> dict[str, float]:
    """Sums up one or more trainers' `counts`, for status and for charts."""
    gradient_steps, trained, earned = (
        sum(int(own.get(key, 0)) for own in counts) for key in ("gradient_steps", "trained", "earned")
    )
    return {
        "replay_steps": steps,
        "gradient_steps": gradient_steps,
        "samples_per_step": trained / max(earned, 1),
    }
