"""The pipeline of `a3c` and `ars`, whose collectors send what they made of their steps."""

from dataclasses import replace

import numpy as np

from mqrl.envs.make import make_batch
from mqrl.run.actors import make_sampler
from mqrl.run.retry import Retrier
from mqrl.wire.segment import Segment, decode, encode
from mqrl.wire.tensors import dump_tensors, load_tensors
from tests.support.pipeline import Pipeline


class DigestPipeline(Pipeline):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        weights = sum(tensor.numel() for tensor in self.trainer.network.parameters())
        self._record = replace(self._record, weights=weights)
        self.schema = self._record.schema

    def acting(self):
        return load_tensors(dump_tensors(self.trainer.weights()["acting"]))

    def player(self, slot=0):
        if slot not in self.collectors:
            envs = make_batch(self.config, self.config.collector.envs, slot)
            rng = np.random.default_rng(slot)
            self.collectors[slot] = make_sampler(self._record, envs, rng, None, Retrier())
        return self.collectors[slot]

    def record(self, slot=0, steps=None, share=0):
        player, taken = self.player(slot), iter(range(1, 10**9))
        player.load(self.acting())
        player.begin(share, self.config.shares or 1)
        arrays = player.record(lambda: next(taken) == steps)
        return arrays and encode(Segment(self.updates, share, arrays))

    def accept(self, message):
        arrays = decode(message, self.schema.nbytes(worst_case=True)).arrays
        self.schema.check(arrays, int(arrays["steps"]))
        return arrays

    def batch(self):
        """One gradient, or a whole generation."""
        return [self.accept(self.record(share=share)) for share in range(self.config.shares or 1)]

    def update(self, *segments):
        charts = self.trainer.update(segments, self.updates, self.steps)
        self.updates += 1
        self.steps += sum(int(segment["steps"]) for segment in segments)
        return {name: float(value) for name, value in charts.items()}

    def train(self, updates):
        for _ in range(updates):
            charts = self.update(*self.batch())
        return charts
