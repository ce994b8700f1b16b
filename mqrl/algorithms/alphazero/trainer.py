"""AlphaZero (Silver et al. 2018): the network learns what its own search made of each position."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mqrl.acting.network_spec import NetworkSpec
from mqrl.algorithms.alphazero import AlphaZeroSettings
from mqrl.config.settings import Config
from mqrl.multiagent.league import Champions
from mqrl.nets.network import ILLEGAL, ActingNetwork
from mqrl.training.gpu.device import tune
from mqrl.training.gpu.transfer import Parts, Weights
from mqrl.training.optimizer import Optimizer
from mqrl.training.replay.window import Window
from mqrl.training.replay_trainer import Numbers, ReplayTrainer
from mqrl.training.scales import InputScaler
from mqrl.wire.schema import Layout
from mqrl.wire.tensors import Tensors


class AlphaZeroTrainer(ReplayTrainer):
    settings: AlphaZeroSettings
    replay: Window

    def __init__(
        self,
        net_spec: NetworkSpec,
        columns: Layout,
        config: Config,
        device: torch.device,
        champions: Champions,
    ) -> None:
        super().__init__(config, device, custom=net_spec.custom)
        s = self.settings
        self.replay = Window(columns, s.replay_steps)
        self.network = ActingNetwork(net_spec).to(device)
        tune(self.network, config, device, custom=self._custom)
        self._optimizer = Optimizer(self.network.named_parameters(), s.max_grad_norm, kind=s.optimizer)
        self._scaler = InputScaler(self.network.inputs)
        self._weights = Weights(self.network.state_dict, changing=net_spec.custom)
        self._champions = champions
        self._champion = -1  # until there is one, each version plays for itself
        self._games = 0  # that the champion has played
        self._forgotten = 0  # steps of earlier champions that were taken out of the replay

    def apply_settings(self, config: Config, of_policy: Mapping[str, Config]) -> None:
        super().apply_settings(config, of_policy)
        self._optimizer.configure(self.settings.max_grad_norm)

    def learn(self, rows: Numbers) -> dict[str, Tensor]:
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
        lr = self.at(s.lr)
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

    @property
    def may_train(self) -> bool:
        """It waits for a new champion's first games, unless it is offline."""
        return self.replay.ready and (self.settings.offline or self._games >= self.settings.min_games)

    def gradient_step(self, rng: np.random.Generator) -> Mapping[str, Tensor]:
        sample = self.replay.sample(self.settings.minibatch_size, rng)
        return self._runner.run(self.learn, sample, self.rng, self.steps)

    def add_to_replay(self, segments: Sequence[Tensors]) -> int:
        self._scaler.add({0: np.concatenate([s["obs.0"] for s in segments])})
        return sum(map(self.replay.add, segments))

    def accepts_segment(self, segment: Tensors) -> bool:
        return self.settings.earlier_games == "keep" or int(segment["champion"]) == self._playing

    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> Mapping[str, Any]:
        self._games += sum(len(s["episodes"]) for s in segments if int(s["champion"]) == self._playing)
        charts = super().update(segments, updates, steps)
        # Only here, so that the next version tells the collectors.
        if (champions := self._champions.champions()) and champions[-1] != self._champion:
            self._crown(champions[-1])
        return charts

    def status_fields(self) -> dict[str, Any]:
        league = {"scores": {}, "champion_games": self._games, "forgotten_steps": self._forgotten}
        return super().status_fields() | {"league": league}

    def load_weights(self, arrays: Tensors) -> None:
        self.network.load_arrays(arrays)
        self._scaler.load(arrays)

    def saved_state(self) -> dict[str, Any]:
        return (
            self.network.state_dict()
            | self._optimizer.state()
            | self._scaler.arrays()
            | super().saved_state()
        )

    def save(self) -> Tensors:
        return super().save() | {
            "league.reign": np.array([self._champion, self._games, self._forgotten], np.int64)
        }

    def restore(self, arrays: Tensors) -> None:
        super().restore(arrays)
        self._champion, self._games, self._forgotten = arrays["league.reign"].tolist()

    def _version_parts(self, arrays: Tensors) -> Parts:
        return {
            "acting": arrays | {"orders.champion": np.array(self._playing, np.int64)},
            "rest": self._scaler.arrays(),
        }

    @property
    def _playing(self) -> int:
        return self._champion if self.settings.played_by == "champion" else -1

    def _crown(self, champion: int) -> None:
        s, before, self._champion = self.settings, self._playing, champion
        if self._playing != before and not s.offline:
            self._games = 0
            if s.earlier_games == "drop":
                self._forgotten += self.replay.forget()
        if s.restart_from_champion and (weights := self._champions.weights(champion)):
            self.load_weights(weights)
