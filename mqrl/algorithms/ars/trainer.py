"""Augmented Random Search, V2-t (Mania et al. 2018, "Simple random search provides a competitive approach").

A version names each direction by its seed. Collectors play both signs, and the update follows the best.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mqrl.acting.network_spec import NetworkSpec
from mqrl.acting.reward_statistics import RewardStatistics
from mqrl.algorithms.ars.rollout import SEEDS_BELOW, direction, searched
from mqrl.config.algo import ArsSettings
from mqrl.config.settings import Config
from mqrl.nets.network import ActingNetwork
from mqrl.training.optimizer import Optimizer
from mqrl.training.scales import InputScaler
from mqrl.wire.tensors import Tensors

DISASTER = 10.0  # a direction is followed too if its signs differ by so many times more than the best ones'


def direction_weights(scores: np.ndarray, top: int, least_deviation: float = 0.0) -> np.ndarray:
    """Scores along and against each direction [N, 2] -> how much of each the step takes [N]."""
    best = np.argsort(-scores.max(axis=1), kind="stable")[:top]
    gain = scores[:, 0] - scores[:, 1]
    # Ranking by the better sign alone would never see a rare disaster, and so would favour gambles.
    if usual := np.abs(gain[best]).max():
        best = np.union1d(best, np.flatnonzero(np.abs(gain) > DISASTER * usual))
    weights, deviation = np.zeros(len(scores)), scores[best].std()
    if deviation > 1e-12 * np.abs(scores[best]).max():  # when all score alike, there is nowhere to go
        weights[best] = gain[best] / (len(best) * max(deviation, least_deviation))
    return weights


class ArsTrainer:
    replay = None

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
        self._begin_generation(0, 0)

    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> dict[str, Tensor | float]:
        """The segments are the generation's shares, in order."""
        s, sizes = self.settings, [tensor.numel() for tensor in self._moved.values()]
        scores = np.concatenate([segment["scores"] for segment in segments])
        centred = scores - np.median(scores)
        self._scores.add([centred], centred.size, 0)
        tamed = scores + (centred.clip(-self._scores.limit, self._scores.limit) - centred)
        # A generation that met no rare disaster must not take a longer step than one that did.
        weights = direction_weights(tamed, math.ceil(s.top_share * len(scores)), self._scores.missing_size())
        ascent = np.zeros(sum(sizes), np.float32)
        for seed, weight in enumerate(weights.tolist(), self._seed):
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

    def weights(self) -> dict[str, Tensors]:
        deviation = np.array(self.settings.deviation.at(self._steps), np.float32)
        orders = {"orders.seed": np.array(self._seed), "orders.deviation": deviation}
        # Collectors summarise their own observations, for which they need the statistics.
        return {"acting": self.network.arrays() | self._scaler.arrays() | orders, "rest": {}}

    def load_weights(self, arrays: Tensors) -> None:
        self.network.load_arrays(arrays)
        self._scaler.load(arrays)

    def save(self) -> Tensors:
        arrays = {**self.network.arrays(), **self._scaler.arrays(), **self._optimizer.arrays()}
        arrays |= self._scores.arrays()
        arrays["generation"] = np.array([self._seed, self._steps])
        return {name: array.copy() for name, array in arrays.items()}

    def restore(self, arrays: Tensors) -> None:
        self.load_weights(arrays)
        self._optimizer.load(arrays)
        self._scores.load(arrays)
        self._seed, self._steps = arrays["generation"].tolist()

    def _begin_generation(self, number: int, steps: int) -> None:
        """Its seed is saved, as collectors may be playing it while a resume changes the run's."""
        self._seed = int(np.random.default_rng([self._run_seed, number]).integers(SEEDS_BELOW))
        self._steps = steps
