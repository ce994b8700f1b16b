"""The trainer of an on-policy actor-critic, which makes one update from each batch of fresh segments."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mqrl.acting.network_spec import NetworkSpec
from mqrl.acting.reward_statistics import RewardStatistics, reward_grids
from mqrl.config.algo import AlgoSettings
from mqrl.config.settings import Config
from mqrl.nets.network import ActorCritic, is_acting
from mqrl.training.batch import Arrays, Batch, batch_arrays
from mqrl.training.cloning import Cloning, Restraint
from mqrl.training.gpu.device import make_runner, tune
from mqrl.training.gpu.transfer import Weights
from mqrl.training.imitation import reward_pieces, steady_inputs
from mqrl.training.interface import IMITATION_ROUNDS, State, Trainable
from mqrl.training.optimizer import Optimizer
from mqrl.training.process_group import ALONE, ProcessGroup
from mqrl.training.scales import InputScaler
from mqrl.wire.tensors import Tensors


class Evaluation(NamedTuple):
    """What the network makes of a batch. Each is [T, B], and values are in units of reward."""

    logp: Tensor
    entropy: Tensor
    value: Tensor
    next_value: Tensor  # of the observation that the step led to; it carries no gradient


class Trainer(Trainable):
    """Subclass it, and write `learn`. All else is saved and restored here, so keep no state of your own."""

    Settings: ClassVar[type[AlgoSettings]] = AlgoSettings

    def __init__(self, net_spec: NetworkSpec, config: Config, device: torch.device) -> None:
        self.settings: Any = self.Settings.model_validate(config.algo.model_dump())
        self.steps = 0  # consumed before this update; what schedules run on
        self.rng = np.random.default_rng(config.seed)
        torch.manual_seed(config.seed)
        self.network = ActorCritic(net_spec).to(device)
        self._net_spec, self._seed = net_spec, config.seed
        s = self.settings
        self._optimizer = Optimizer(
            self.network.named_parameters(), s.max_grad_norm, self._lr_ratio, s.optimizer
        )
        self._scaler, self._rewards = InputScaler(self.network.inputs), RewardStatistics()
        self._ranks = ALONE
        self._custom = net_spec.custom or not type(self).__module__.startswith("mqrl.")
        tune(self.network, config, device, custom=self._custom)
        self._runner = make_runner(config, device, custom=self._custom)
        self._weights = Weights(self.network.state_dict, changing=net_spec.custom)
        self._restraint = Restraint(self.network) if config.start.demos else None

    def adopt(self, config: Config) -> None:
        """Takes the settings of another policy of the same shape, whose state `restore` then brings."""
        self._seed = config.seed
        self._runner.stop_capturing()  # policies take turns too often for a graph to pay
        self.apply_settings(config, {})

    def apply_settings(self, config: Config, of_policy: Mapping[str, Config]) -> None:
        self.settings = self.Settings.model_validate(config.algo.model_dump())
        self._optimizer.configure(self.settings.max_grad_norm, self._lr_ratio)
        self._runner.capture_again()

    def join(self, ranks: ProcessGroup) -> None:
        """Makes it one of several ranks, whose `update` is given its own part of each batch."""
        self._ranks = ranks
        self._optimizer.join(ranks)
        self._runner.stop_capturing()  # ranks talk during a step

    @abstractmethod
    def learn(self, batch: Batch) -> Mapping[str, Tensor | float]:
        """Calls `descend` once or more, and returns the numbers to chart."""

    def evaluate(self, batch: Batch) -> Evaluation:
        """Runs the present network on a batch, with its masks and memory."""
        net = self.network
        inputs = net.inputs(batch.obs)
        if net.core is None:
            outputs, values = net.heads(*inputs)
            out, value = _rows(outputs, batch.row), _rows(values, batch.row)
            next_value = _rows(values.detach(), batch.next_row)
        else:
            features = net.encoder(*inputs)
            states = net.core.unroll(_rows(features, batch.row), batch.state, batch.continues)
            memory = states[..., : net.core.size]
            out, value = net.policy(memory), net.value_of(memory)
            with torch.no_grad():
                after = net.core(features[batch.next_row.flatten()], states.flatten(0, 1))
                next_value = net.value_of(after[:, : net.core.size]).view_as(value)
        logp, entropy = net.distribution(out, net.log_std, batch.mask, batch.discrete, batch.continuous)
        return Evaluation(logp, entropy, value, next_value)

    def value_loss(self, value: Tensor, target: Tensor) -> Tensor:
        """Returns half the squared error of each step, in the units in which values are learned."""
        return 0.5 * ((value - target) / self.network.value_scale).square()

    def descend(self, loss: Tensor) -> None:
        """Makes one clipped step of the optimiser. It is skipped if the gradient is not finite."""
        self._optimizer.step(loss, self._runner.at(self.settings.lr, self.steps))

    def update(self, segments: Sequence[Arrays], updates: int, steps: int) -> dict[str, Tensor | float]:
        # Randomness follows from the update's number, so a restarted learner repeats it with nothing saved.
        self.steps, self.rng = steps, np.random.default_rng([self._seed, updates])
        if self._custom:  # only the user's code draws from torch's generator
            torch.manual_seed(int(self.rng.integers(2**63)))
        with self._moving_inputs():
            self._scaler.add_segments(segments, self._ranks)
        self._rescale_values(
            self._rewards.add(*reward_grids(segments, self.settings.clip_rewards), self._ranks.gather)
        )
        with self._restrained(steps):
            charts = self._learn_from(segments)
        return self._after_update(charts, steps)

    def expect_demonstrations(self, rows: int) -> None:
        self._cloning = Cloning(self, rows)

    def add_demonstrations(self, segments: Sequence[Tensors], are_new: bool) -> None:
        for segment in segments:
            self._cloning.add(segment)
        if are_new:
            self._scaler.add_demonstrations(segments)
            self._rescale_values(self._rewards.add(*reward_pieces(segments, self.settings.clip_rewards)))

    def imitate(self, round_: int) -> Mapping[str, Any]:
        steady_inputs(self._scaler, self.network)
        charts = self._cloning.train(
            round_, np.random.default_rng([self._seed, round_, 1]), self._reward_limit
        )
        if round_ == IMITATION_ROUNDS - 1:
            del self._cloning
        return charts

    def load_weights(self, arrays: Tensors) -> None:
        self.network.load_arrays(arrays)
        self._scaler.load(arrays)
        self._rewards.load(arrays)

    def saved_state(self) -> State:
        cloned = {"demos.since": self._restraint.since} if self._restraint else {}
        return {**self.network.state_dict(), **self._statistics(), **self._optimizer.state(), **cloned}

    @property
    def _reward_limit(self) -> float:
        return min(self.settings.clip_rewards or 1e38, self._rewards.limit)

    def _restrained(self, steps: int) -> AbstractContextManager[None]:
        return self._restraint.around_update(steps) if self._restraint else nullcontext()

    def _lr_ratio(self, name: str) -> float:
        return 1.0 if is_acting(name) else float(self.settings.value_lr_ratio)

    def _learn_from(self, segments: Sequence[Arrays]) -> Mapping[str, Any]:
        runner, limit = self._runner, self._reward_limit
        arrays = batch_arrays(segments, padded=runner.graphs is not None)
        arrays["reward"] = np.asarray(arrays["reward"]).clip(-limit, limit)
        arrays["least_spread"] = np.array(self._rewards.missing_size(), np.float32)

        def step(tensors: dict[str, Tensor]) -> Mapping[str, Tensor | float]:
            return self.learn(Batch.named(tensors, self._ranks, runner, arrays))

        return runner.run(step, arrays, self.rng, self.steps)

    def _version_parts(self, arrays: Tensors) -> dict[str, Tensors]:
        parts: dict[str, Tensors] = {"acting": {}, "rest": self._statistics()}
        for name, array in arrays.items():
            parts["acting" if is_acting(name) else "rest"][name] = array
        return parts

    def _after_update(self, charts: Mapping[str, Tensor | float], steps: int) -> dict[str, Tensor | float]:
        if self._net_spec.env.continuous_size:  # the entropy bonus would widen an idle dimension for ever
            self.network.log_std.data.clamp_(-10, 2)
        optimizer, lr = self._optimizer, self.settings.lr.at(steps)
        return {**charts, "lr": lr, "grad_norm": optimizer.grad_norm, "skipped": optimizer.skipped}

    def _statistics(self) -> Tensors:
        return self._scaler.arrays() | self._rewards.arrays()

    @contextmanager
    def _moving_inputs(self) -> Iterator[None]:
        """Surrounds a change of the observations' statistics. Their first values are no shift to absorb."""
        absorbs = self.settings.absorb_shifts and self._scaler.has_mean
        old_mean = self.network.inputs.mean.clone() if absorbs else None
        yield
        if old_mean is not None:
            self.network.absorb_shift(old_mean)

    @torch.no_grad()
    def _rescale_values(self, keep: bool) -> None:
        """Follows the size of returns. With `keep`, values stay as they were (van Hasselt et al. 2016)."""
        if self.settings.scale_rewards and self._rewards.known:
            net, scale = self.network, self._rewards.return_size(self.settings.gamma)
            for tensor in (net.value.weight, net.value.bias) if keep else ():
                tensor *= net.value_scale / scale
            net.value_scale.fill_(scale)


def explained_variance(batch: Batch, value: Tensor, target: Tensor) -> Tensor:
    error, spread = (batch.mean((x - batch.mean(x)).square()) for x in (target - value, target))
    return 1 - error / spread


def _rows(values: Tensor, row: Tensor) -> Tensor:
    return values.index_select(0, row.flatten()).unflatten(0, row.shape)
