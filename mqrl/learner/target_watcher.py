"""Where training episodes explore, or are against past selves, the evaluator says when the target is met."""

import math
import time

from mqrl.broker.connection import Broker
from mqrl.broker.versions import announced_best
from mqrl.learner.state import Learning
from mqrl.run.retry import Retrier
from mqrl.run.stored.best import judged_mean

POLL_S = 0.05


class TargetWatcher:
    def __init__(self, learning: Learning, broker: Broker, retrier: Retrier) -> None:
        self._learning, self._broker, self._retrier = learning, broker, retrier
        config = learning.record.config
        self._due_at = -math.inf if config.judged and config.stop.target_return is not None else math.inf
        self._heard: bytes | None = b""  # no announcement equals this, so the store is read once at the start

    def follow(self) -> None:
        if time.monotonic() < self._due_at:
            return
        self._due_at = time.monotonic() + POLL_S
        if (announced := self._retrier.retry("Redis", lambda: announced_best(self._broker))) != self._heard:
            learning = self._learning
            learning.progress.best_mean = self._retrier.retry(
                "The store", lambda: judged_mean(learning.objects, learning.record.task)
            )
            self._heard = announced
