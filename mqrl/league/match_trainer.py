"""The learning half of a run with several agents: its trainer, each policy's returns, and the pool."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mqrl.acting.roster import Roster
from mqrl.league.pool import Pool
from mqrl.wire.match import by_part
from mqrl.wire.tensors import Tensors

WINDOW_EPISODES = 100


class MatchTrainer:
    """`trainer` is given the parts of each segment: a trajectory a policy, or one joint table."""

    def __init__(self, trainer: Any, roster: Roster, pool: Pool | None) -> None:
        self.trainer, self.replay, self._pool = trainer, trainer.replay, pool
        self.summary = trainer.summary
        self._names = list(roster)
        self._returns = [deque[float](maxlen=WINDOW_EPISODES) for _ in roster]

    def remember(self, segments: Sequence[Tensors]) -> None:
        self.trainer.remember_parts([by_part(segment) for segment in segments])

    def wants(self, segment: Tensors) -> bool:
        return True

    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> Mapping[str, Any]:
        for segment in segments:
            for number, total in segment["returns"].tolist():
                self._returns[int(number)].append(total)
            if self._pool:
                self._pool.count(segment["outcomes"])
        charts = dict(self.trainer.update_parts([by_part(segment) for segment in segments], updates, steps))
        charts |= {
            f"policies/{name}/return": mean for name, mean in self._means().items() if mean is not None
        }
        if self._pool and (scores := self._pool.scores()):
            charts["league/score_against_champion"] = list(scores.values())[-1]
        return charts

    def about(self) -> dict[str, Any]:
        """For status."""
        return {
            "policies": {name: {"return_mean": mean} for name, mean in self._means().items()} or None,
            "league": self._pool and {"scores": {str(v): share for v, share in self._pool.scores().items()}},
        }

    def weights(self) -> dict[str, Tensors]:
        parts = self.trainer.weights()
        return {**parts, "acting": parts["acting"] | (self._pool.orders() if self._pool else {})}

    def load_weights(self, arrays: Tensors) -> None:
        self.trainer.load_weights(arrays)

    def save(self) -> Tensors:
        returns = [(number, total) for number, own in enumerate(self._returns) for total in own]
        arrays = {"policy_returns": np.array(returns, np.float64).reshape(-1, 2)}
        return {**self.trainer.save(), **arrays, **({"league.pool": self._pool.save()} if self._pool else {})}

    def restore(self, arrays: Tensors) -> None:
        self.trainer.restore(arrays)
        for number, own in enumerate(self._returns):
            own.clear()
            own.extend(arrays["policy_returns"][arrays["policy_returns"][:, 0] == number, 1].tolist())
        if self._pool:
            self._pool.restore(arrays["league.pool"])

    def _means(self) -> dict[str, float | None]:
        """Of the policies that have names."""
        named = ((name, own) for name, own in zip(self._names, self._returns, strict=True) if name)
        return {name: sum(own) / len(own) if own else None for name, own in named}
