"""AlphaZero (Silver et al. 2018): the network learns what its own search made of each position.

The learning half of `alphazero`: its trainer, and what a change of champion means for it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mqrl.acting.network_spec import NetworkSpec
from mqrl.config.algo import AlphaZeroSettings
from mqrl.config.settings import Config
from mqrl.multiagent.league import Champions
from mqrl.nets.network import ILLEGAL, ActingNetwork
from mqrl.training.gpu.tuning import tune
from mqrl.training.optimizer import Optimizer
from mqrl.training.replay_trainer import Rows, WindowTrainer
from mqrl.training.scales import InputScaler
from mqrl.wire.schema import Layout
from mqrl.wire.tensors import Tensors


class AlphaZeroTrainer(WindowTrainer):
    """The network's head gives a logit for each move, and then the mover's value before its tanh."""

    settings: AlphaZeroSettings

    def __init__(self, net_spec: NetworkSpec, columns: Layout, config: Config, device: torch.device) -> None:
        super().__init__(columns, config, device, custom=net_spec.custom)
        s = self.settings
        self.network = ActingNetwork(net_spec, config.import_dirs).to(device)
        tune(self.network, config, device)
        self._optimizer = Optimizer(self.network.named_parameters(), s.max_grad_norm, kind=s.optimizer)
        self._scaler = InputScaler(self.network.inputs)

    def learn(self, rows: Rows) -> dict[str, Tensor]:
        s = self.settings
        obs, mask, visits = (rows[name] for name in ("obs.0", "mask", "visits"))
        if s.mirror:
            half = len(obs) // 2
            obs, mask, visits = (torch.cat([x[:half].flip(-1), x[half:]]) for x in (obs, mask, visits))
        out, _ = self.network([obs], obs.new_zeros(len(obs), 0))
        log_probs = out[:, :-1].masked_fill(~mask, ILLEGAL).log_softmax(-1)
        policy_loss = -(visits * log_probs.masked_fill(~mask, 0)).sum(-1).mean()
        # An outcome is the truth, but a noisy one, and shared by all the positions of its game.
        target = torch.lerp(rows["outcome"], rows["searched"], s.searched_share)
        value_loss = (out[:, -1].tanh() - target).square().mean()
        lr = self._runner.at(s.lr, self.steps)
        self._optimizer.step(policy_loss + s.value_weight * value_loss, lr)
        with torch.no_grad():
            kept: Any = 1 - lr * s.weight_decay
            torch._foreach_mul_(list(self.network.parameters()), kept * (kept > 0))  # it may be a tensor
        return {
            "policy_loss": policy_loss.detach(),
            "value_loss": value_loss.detach(),
            "grad_norm": self._optimizer.grad_norm,
            "skipped": self._optimizer.skipped,
        }

    def observe(self, segments: Sequence[Tensors]) -> None:
        self._scaler.add({0: np.concatenate([s["obs.0"] for s in segments])})

    def weights(self) -> dict[str, Tensors]:
        return {"acting": self.network.arrays(), "rest": self._scaler.arrays()}

    def load_weights(self, arrays: Tensors) -> None:
        self.network.load_arrays(arrays)
        self._scaler.load(arrays)

    def live(self) -> dict[str, Tensor]:
        optimizer = {f"optimizer.{name}": tensor for name, tensor in self._optimizer.state().items()}
        return {**self.network.state_dict(), **optimizer}

    def statistics(self) -> Tensors:
        return self._scaler.arrays()

    def restore_statistics(self, arrays: Tensors) -> None:
        self._scaler.load(arrays)


class SearchTrainer:
    def __init__(self, trainer: AlphaZeroTrainer, champions: Champions) -> None:
        self.trainer, self.replay, self._champions = trainer, trainer.replay, champions
        self.remember, self.summary, self._settings = trainer.remember, trainer.summary, trainer.settings
        self._champion = -1  # until there is one, each version plays for itself
        self._games = 0  # that it has played
        self._forgotten = 0  # steps of earlier champions that were taken out of the replay

    def wants(self, segment: Tensors) -> bool:
        return self._settings.earlier_games == "keep" or int(segment["champion"]) == self._playing

    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> Mapping[str, Any]:
        self._games += sum(len(s["episodes"]) for s in segments if int(s["champion"]) == self._playing)
        self.trainer.waiting = bool(segments) and self._games < self._settings.min_games
        charts = self.trainer.update(segments, updates, steps)
        # Only here, so that the next version tells the collectors.
        if (champions := self._champions.champions()) and champions[-1] != self._champion:
            self._crown(champions[-1])
        return charts

    def about(self) -> dict[str, Any]:
        return {"league": {"scores": {}, "champion_games": self._games, "forgotten_steps": self._forgotten}}

    def weights(self) -> dict[str, Tensors]:
        parts = self.trainer.weights()
        return {**parts, "acting": parts["acting"] | {"orders.champion": np.array(self._playing, np.int64)}}

    def load_weights(self, arrays: Tensors) -> None:
        self.trainer.load_weights(arrays)

    def save(self) -> Tensors:
        reign = np.array([self._champion, self._games, self._forgotten], np.int64)
        return {**self.trainer.save(), "league.reign": reign}

    def restore(self, arrays: Tensors) -> None:
        self.trainer.restore(arrays)
        self._champion, self._games, self._forgotten = arrays["league.reign"].tolist()

    @property
    def _playing(self) -> int:
        return self._champion if self._settings.played_by == "champion" else -1

    def _crown(self, champion: int) -> None:
        s, before, self._champion = self._settings, self._playing, champion
        if self._playing != before and not s.offline:
            self._games = 0
            if s.earlier_games == "drop":
                self._forgotten += self.replay.forget()
        if s.restart_from_champion and (weights := self._champions.weights(champion)):
            self.trainer.load_weights(weights)
