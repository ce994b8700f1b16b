"""A3C (Mnih et al. 2016): collectors work out gradients, and the learner is their parameter server."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from mqrl.acting.network_spec import NetworkSpec
from mqrl.acting.reward_statistics import peaks_of, reward_grids
from mqrl.acting.rollout import Sampler
from mqrl.algorithms.a3c import A3cSettings
from mqrl.config.settings import Config
from mqrl.training.batch import Batch
from mqrl.training.on_policy import Trainer
from mqrl.training.returns import gae
from mqrl.wire.schema import METRICS
from mqrl.wire.tensors import Tensors

CHARTS = ("policy_loss", "value_loss", "entropy")


class A3cTrainer(Trainer):
    """The learner calls `update`. Each collector has one too, and calls only `gradient_segment`."""

    Settings = A3cSettings
    settings: A3cSettings

    def __init__(self, net_spec: NetworkSpec, config: Config, device: torch.device) -> None:
        super().__init__(net_spec, config, device)
        self._optimizer.adam_momentum = self.settings.adam_momentum

    def learn(self, batch: Batch) -> dict[str, Tensor]:
        s, now = self.settings, self.evaluate(batch)
        value = now.value.detach()
        advantage = gae(
            batch.reward, batch.discount(s.gamma), batch.continues, value, now.next_value, s.gae_lambda
        )
        policy_loss = batch.mean(-now.logp * batch.standardize(advantage))
        value_loss = batch.mean(self.value_loss(now.value, value + advantage))
        entropy = batch.mean(now.entropy)
        self.descend(policy_loss + s.value_weight * value_loss - s.entropy.at(self.steps) * entropy)
        return dict(zip(CHARTS, (policy_loss, value_loss, entropy), strict=True))

    def descend(self, loss: Tensor) -> None:
        """Keeps the gradient, since the step itself is the learner's."""
        self._gradient = self._optimizer.flat_gradient(loss)

    def gradient_segment(self, rollout: Tensors) -> Tensors:
        """Returns the segment that a collector sends in place of this trajectory."""
        grids, steps, ends = reward_grids([rollout], self.settings.clip_rewards)
        rewards, peaks = self._rewards, peaks_of(grids)
        before = {name: array.copy() for name, array in rewards.arrays().items()}
        known = rewards.add_peaks(peaks, 0)
        means = np.array([*rewards.totals(grids)[:2], ends]) / steps
        rewards.add_means(means)
        if not known:  # until the learner has a scale, this segment's own stands in
            self._rescale_values(keep=False)
        charts = self._learn_from([rollout])
        rewards.load(before)  # only the learner counts
        return {
            **self._scaler.summarize(self._scaler.steps_of([rollout])),
            "rewards": means,
            "peaks": peaks,
            "gradient": self._gradient.cpu().numpy(),
            "charts": torch.stack(list(charts.values())).detach().cpu().numpy(),
            "steps": np.array(steps, np.int64),
            **{name: rollout[name] for name in ("episodes", "info", METRICS) if name in rollout},
        }

    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> dict[str, Tensor | float]:
        """Applies the mean of the segments' gradients, each weighted by its number of steps."""
        sizes = np.array([segment["steps"] for segment in segments])

        def mean(name: str) -> np.ndarray:
            shares = (sizes / sizes.sum()).astype(segments[0][name].dtype)
            return np.asarray(shares @ np.stack([segment[name] for segment in segments]))

        with self._restrained(steps):
            self._optimizer.apply_flat(mean("gradient"), self.settings.lr.at(steps))
        with self._moving_inputs():
            self._scaler.add_summaries(segments)
        keep = self._rewards.add_peaks(
            np.concatenate([s.get("peaks", ()) for s in segments]), int(sizes.sum())
        )
        self._rewards.add_means(mean("rewards"))
        self._rescale_values(keep)
        self.steps = steps + int(sizes.sum())
        return self._after_update(dict(zip(CHARTS, mean("charts").tolist(), strict=True)), steps)

    def save(self) -> Tensors:
        return {**super().save(), "clock": np.array(self.steps)}

    def restore(self, arrays: Tensors) -> None:
        super().restore(arrays)
        self.steps = int(arrays["clock"])

    def _version_parts(self, arrays: Tensors) -> dict[str, Tensors]:
        """Collectors need the critic too, the statistics, and the clock of the entropy's schedule."""
        return {"acting": {**arrays, **self._statistics(), "orders.steps": np.array(self.steps)}, "rest": {}}


class GradientSampler:
    """Plays a rollout, and sends its gradient in its place."""

    def __init__(self, rollout: Sampler, net_spec: NetworkSpec, config: Config) -> None:
        torch.set_num_threads(1)
        self._rollout, self.trainer = rollout, A3cTrainer(net_spec, config, torch.device("cpu"))
        self._blank = self.trainer.save()  # the first release's versions have no statistics in this part
        self.begin = rollout.begin

    @property
    def episodes(self) -> int:
        return self._rollout.episodes

    @property
    def failure(self) -> Exception | None:
        return self._rollout.failure

    def load(self, acting: Tensors) -> None:
        self._rollout.load(acting)
        self.trainer.load_weights(self._blank | acting)
        self.trainer.steps = int(acting["orders.steps"])

    def record(self, should_end: Callable[[], bool]) -> Tensors | None:
        rollout = self._rollout.record(should_end)
        return rollout and self.trainer.gradient_segment(rollout)
