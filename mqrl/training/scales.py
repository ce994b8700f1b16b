"""Keeps what a network takes in, and the values that it learns from a replay, near unit size."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from mqrl.acting.input_statistics import InputStatistics
from mqrl.acting.reward_statistics import MAX_HORIZON, RewardStatistics
from mqrl.config.algo import ReplaySettings
from mqrl.nets.inputs import Inputs
from mqrl.training.gpu.transfer import upload
from mqrl.training.process_group import ALONE, ProcessGroup
from mqrl.wire.tensors import Tensors


class InputScaler(InputStatistics):
    """The statistics of a network's inputs, which it hands to the network whenever they change."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs.net_spec)
        self._inputs = inputs

    def add_segments(self, segments: Sequence[Tensors], ranks: ProcessGroup = ALONE) -> None:
        """Counts the observations of trajectories, and those of the other ranks."""
        self.add(self.steps_of(segments), ranks)

    def add_demonstrations(self, segments: Sequence[Tensors]) -> None:
        leaves = self.steps_of(segments)
        if leaves and (count := len(leaves[self.needed[0]])):
            self.add_summaries([self.summarize(leaves, demonstrated=True) | {"steps": np.array(count)}])

    def add(self, leaves: Mapping[int, np.ndarray], ranks: ProcessGroup = ALONE) -> None:
        """Counts observations [N, ...] of each leaf that is `needed`, and those of the other ranks."""
        if not self.needed:
            return
        count = len(leaves[self.needed[0]]) if leaves else 0
        summary = self.summarize(leaves) if count else self.blank_summary()
        gathered = {name: ranks.gather(array) for name, array in summary.items() if array.size}
        counts = ranks.gather(np.array([count]))[:, 0]
        gathered["steps"] = counts
        self.add_summaries([{n: own[rank] for n, own in gathered.items()} for rank in counts.nonzero()[0]])

    def add_summaries(self, summaries: Sequence[Tensors]) -> None:
        """Counts summaries, each of which is what `summarize` gives and its number of `steps`."""
        for summary in summaries:
            self.merge(int(summary["steps"]), summary)
        if summaries and (buffers := self.buffers()):
            tensors = upload([*buffers.values()], self._inputs.mean.device)
            for name, tensor in zip(buffers, tensors, strict=True):
                self._inputs.get_buffer(name).copy_(tensor)

    def steps_of(self, segments: Sequence[Tensors]) -> dict[int, np.ndarray]:
        """Returns the observations at which trajectories took a step, for each leaf that is `needed`."""
        return {n: _valid_steps(segments, f"obs.{n}") for n in self.needed if segments}


class ValueScale:
    """The unit in which a replay algorithm learns values, and the returns that a categorical critic spans.

    Both follow the rewards, unless a setting fixes them. All is measured after `algo.reward_scale`.
    """

    def __init__(self) -> None:
        self.rewards = RewardStatistics()
        self._unit = np.zeros(())  # 0 while it is not known
        self._span = np.zeros(2)

    @property
    def unit(self) -> float:
        """The reward that a learned value of 1 stands for."""
        return float(self._unit) or 1.0

    def huber_threshold(self, settings: ReplaySettings) -> float:
        """Returns the error, in the unit, beyond which the loss is linear.

        The loss is squared as far as rewards reach, or rare ones would count too little.
        """
        largest = float(np.abs(self.rewards.extremes).max())
        return 1.0 if settings.reward_scale else max(largest / self.unit, 1.0)

    def span(self, fixed: tuple[float, float] | None) -> np.ndarray:
        """Returns the lowest and highest atom, in the unit. A setting may have `fixed` them."""
        span: np.ndarray = np.array(fixed or (self._span if self._span.any() else (-1.0, 1.0))) / self.unit
        return span

    def add(
        self,
        grids: Sequence[np.ndarray],
        steps: int,
        ends: int,
        settings: ReplaySettings,
        ranks: ProcessGroup = ALONE,
    ) -> float | None:
        """Counts a batch, as `RewardStatistics.add` does. Returns the old unit over the new one.

        That is None if the old unit was not valid, so that no value learned in it is worth keeping.
        """
        before, rewards = self.unit, self.rewards
        scaled = [np.float32(settings.reward_scale or 1) * grid for grid in grids]
        if not (was_valid := rewards.add(scaled, steps, ends, ranks.gather)):
            self._unit[...] = self._span[:] = 0
        if rewards.known:
            self._unit[...] = 1.0 if settings.reward_scale else rewards.reward_size()
            # It only ever widens, since the replay still holds the past; and with room to spare, so seldom.
            outgrown = np.abs(rewards.return_range(settings.gamma)) > np.abs(self._span)
            self._span[outgrown] = rewards.return_range(settings.gamma, room=1.25)[outgrown]
        return before / self.unit if was_valid else None

    def cover_costs(
        self,
        grids: Sequence[np.ndarray],
        steps: int,
        ends: int,
        settings: ReplaySettings,
        ranks: ProcessGroup,
    ) -> None:
        """Widens the span down to the return that these steps, among those just added, have by themselves."""
        lowest, highest = self.rewards.extremes  # which leave wild rewards out
        total = sum(
            (np.float32(settings.reward_scale or 1) * own).clip(lowest, highest).sum() for own in grids
        )
        steps, ends, total = ranks.gather(np.array([steps, ends, total], np.float64)).sum(axis=0)
        if steps and self.rewards.known:
            cost = total / steps / max(1 - settings.gamma * (1 - ends / steps), 1 / MAX_HORIZON)
            self._span[0] = min(self._span[0], cost)

    def for_actors(self) -> Tensors:
        """Returns the arrays that `acting.priorities.ValueUnits` reads from a version."""
        limit = self.rewards.limit if math.isfinite(self.rewards.limit) else 0.0
        return {"scale.unit": self._unit, "scale.span": self._span, "scale.limit": np.array(limit)}

    def arrays(self) -> Tensors:
        """Returns the live arrays, by their stored names."""
        return {**self.rewards.arrays(), "scale.unit": self._unit, "scale.span": self._span}

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in self.arrays().items():
            array[...] = arrays.get(name, 0)


def huber(error: Tensor, threshold: Tensor) -> Tensor:
    """Returns half the squared error, and a straight line past the threshold.

    The threshold is a tensor, so that it can change under a CUDA graph.
    """
    slope = error.detach().clamp(-threshold, threshold)
    return slope * (error - slope / 2)


def _valid_steps(segments: Sequence[Tensors], name: str) -> np.ndarray:
    """Returns one array of the segments as [steps, ...], without the resets."""
    pieces = []
    for segment in segments:
        valid, values = segment["valid"].ravel(), segment[name][: len(segment["valid"])]
        values = values.reshape(len(valid), *values.shape[2:])
        pieces.append(values if valid.all() else values.compress(valid, 0))
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
