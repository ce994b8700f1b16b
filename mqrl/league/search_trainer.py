"""The learning half of `alphazero`: its trainer, and what a change of champion means for it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mqrl.algos.alphazero import AlphaZero
from mqrl.league.pool import Champions
from mqrl.wire.tensors import Tensors


class SearchTrainer:
    def __init__(self, trainer: AlphaZero, hall: Champions) -> None:
        self.trainer, self.replay, self._hall = trainer, trainer.replay, hall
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
        if (champions := self._hall.champions()) and champions[-1] != self._champion:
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
        if s.restart_from_champion and (weights := self._hall.weights(champion)):
            self.trainer.load_weights(weights)
