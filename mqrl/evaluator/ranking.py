"""Compares scores by `eval.metric`: one version's with another's, and greedy play with sampled play."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mqrl.acting.evaluation import Score
from mqrl.envs.metrics import EpisodeMetrics
from mqrl.run.record import Record

FAR_SHARE = 0.2  # of the larger of two means, by which the other must fall short to be far below it


class Ranking:
    """Says how good a score is, and whether a policy should be scored by sampling its actions."""

    def __init__(self, record: Record) -> None:
        config = record.config
        self.metrics = EpisodeMetrics(config.env.episode_metrics)
        self._key, self._sign = config.eval.metric_key, -1 if config.eval.metric.startswith("-") else 1
        # In self-play, the training episodes have other opponents, and say nothing of a score.
        self.may_sample = record.algorithm.samples and not config.selfplay.enabled

    def merit(self, score: Score) -> list[float]:
        """Returns what versions are ranked by: the metric, and then the return."""
        values = self._values(score)
        return [float(np.mean(values)) if values else -sys.float_info.max, score.mean]

    def lacks_metric(self, score: Score) -> bool:
        return self._key in self.metrics.kinds and not any(self._key in own for own in score.metrics)

    def is_far_better(self, sampled: Score, greedy: Score) -> bool:
        values = self._values(greedy), self._values(sampled)
        return _is_far_below(*values) if all(values) else _is_far_below(greedy.returns, sampled.returns)

    def falls_short_of_training(self, greedy: Score, summary: Mapping[str, Any]) -> bool:
        """Returns whether greedy play did far worse than the training episodes in a learner's summary.

        Those sample their actions, so they show at no cost whether sampled play is worth scoring.
        """
        trained, metric = summary.get("return_mean"), summary.get("info", {}).get(self._key)
        by_return = trained is not None and _is_far_below(greedy.returns, [trained])
        values = self._values(greedy)
        return by_return or bool(
            metric is not None and values and _is_far_below(values, [self._sign * metric])
        )

    def _values(self, score: Score) -> list[float]:
        """Returns the episodes' values of the metric, with the sign that makes higher ones better."""
        own: dict[str, Sequence[float]] = {"return": score.returns, "length": score.lengths}
        values = own[self._key] if self._key in own else self.metrics.values(score.metrics, self._key)
        return [self._sign * value for value in values]


def _is_far_below(low: Sequence[float], high: Sequence[float]) -> bool:
    """Returns whether one sample's mean is below another's by much, and by over two standard errors."""
    means = float(np.mean(low)), float(np.mean(high))
    error = math.sqrt(sum(np.var(own, ddof=1) / len(own) for own in (low, high) if len(own) > 1))
    return means[1] - means[0] > max(2 * error, FAR_SHARE * max(map(abs, means)))
