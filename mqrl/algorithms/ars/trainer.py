"""Augmented Random Search, V2-t (Mania et al. 2018, "Simple random search provides a competitive approach").

A version names each direction by its seed. Collectors play both signs, and the update follows the best.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mqrl.acting.network_spec import NetworkSpec
from mqrl.acting.reward_statistics import RewardStatistics
from mqrl.acting.rollout import SEEDS_BELOW
from mqrl.algorithms.ars import ArsSettings
from mqrl.algorithms.ars.rollout import direction, searched
from mqrl.config.settings import Config
from mqrl.nets.network import ActingNetwork
from mqrl.training.gpu.transfer import Parts, Weights
from mqrl.training.interface import State, Trainable
from mqrl.training.optimizer import Optimizer
from mqrl.training.scales import InputScaler
from mqrl.wire.tensors import Tensors

DISASTER = 10.0  # a direction is followed too if its signs differ by so many times more than the best ones'


def direction_weights(scores: np.ndarray, top: int, least_deviation: float = 0.0) -> np.ndarray:
    """Turns the scores along and against each direction [N, 2] into its weight in the step [N]."""
    best = np.argsort(-scores.max(axis=1), kind="stable")[:top]
    gain = scores[:, 0] - scores[:, 1]
    # Ranking by the better sign alone would never see a rare disaster, and so would favour gambles.
    if usual := np.abs(gain[best]).max():
        best = np.union1d(best, np.flatnonzero(np.abs(gain) > DISASTER * usual))
    weights, deviation = np.zeros(len(scores)), scores[best].std()
    if deviation > 1e-12 * np.abs(scores[best]).max():  # when all score alike, there is nowhere to go
        weights[best] = gain[best] / (len(best) * max(deviation, least_deviation))
    return weights


class ArsTrainer(Trainable):
    def __init__(self, net_spec: NetworkSpec, config: Config, device: torch.device) -> None:
        assert isinstance(config.algo, ArsSettings)
        s = self.settings = config.algo
        torch.manual_seed(config.seed)
        self.network = ActingNetwork(net_spec).to(device)
        named = dict(self.network.named_parameters())
        self._moved = {name: named[name] for name in searched(named)}
        self._optimizer = Optimizer(self._moved.items(), s.max_grad_norm, kind=s.optimizer, momentum=0)
        self._scaler = InputScaler(self.network.inputs)
        self._scores = RewardStatistics()  # of each generation's scores, around their median
        self._run_seed = config.seed
        # Its seed, and the steps before it. The seed is saved, as a resume may change the run's meanwhile.
        self._generation = np.zeros(2, np.int64)
        self._begin_generation(0, 0)
        self._weights = Weights(self.network.state_dict, changing=False)

    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> dict[str, Tensor | float]:
        """Steps along the best directions. The segments are the generation's shares, in order."""
        s, sizes = self.settings, [tensor.numel() for tensor in self._moved.values()]
        scores = np.concatenate([segment["scores"] for segment in segments])
        centred = scores - np.median(scores)
        self._scores.add([centred], centred.size, 0)
        tamed = scores + (centred.clip(-self._scores.limit, self._scores.limit) - centred)
        # A generation that met no rare disaster must not take a longer step than one that did.
        weights = direction_weights(tamed, math.ceil(s.top_share * len(scores)), self._scores.missing_size())
        ascent = np.zeros(sum(sizes), np.float32)
        for seed, weight in enumerate(weights.tolist(), int(self._generation[0])):
            if weight:
                ascent += weight * direction(seed, len(ascent))
        self._optimizer.apply_flat(-ascent, s.lr.at(steps))
        self._scaler.add_summaries(segments)
        self._begin_generation(updates + 1, steps + sum(int(segment["steps"]) for segment in segments))
        return {
            "best_score": scores.max(),
            "score_deviation": scores.std(),
            "deviation": s.deviation.at(steps),
            "lr": s.lr.at(steps),
            "grad_norm": self._optimizer.grad_norm,
            "skipped": self._optimizer.skipped,
        }

    def apply_settings(self, config: Config, of_policy: Mapping[str, Config]) -> None:
        assert isinstance(config.algo, ArsSettings)
        self.settings = config.algo
        self._optimizer.configure(self.settings.max_grad_norm)

    def load_weights(self, arrays: Tensors) -> None:
        self.network.load_arrays(arrays)
        self._scaler.load(arrays)

    def saved_state(self) -> State:
        statistics = self._scaler.arrays() | self._scores.arrays()
        return {
            **self.network.state_dict(),
            **statistics,
            **self._optimizer.state(),
            "generation": self._generation,
        }

    def _version_parts(self, arrays: Tensors) -> Parts:
        """Collectors summarise their own observations, for which they need the statistics."""
        seed, steps = self._generation.tolist()
        deviation = np.array(self.settings.deviation.at(steps), np.float32)
        generation = {"orders.seed": np.array(seed), "orders.deviation": deviation}
        return {"acting": arrays | self._scaler.arrays() | generation, "rest": {}}

    def _begin_generation(self, number: int, steps: int) -> None:
        self._generation[:] = np.random.default_rng([self._run_seed, number]).integers(SEEDS_BELOW), steps
