"""Any algorithm with its own defaults, in one process: the real player and trainer, without Redis."""

import contextlib
import functools
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from mqrl.api.policy import Policy
from mqrl.checks import probe
from mqrl.envs.make import make_batch
from mqrl.evaluator.scoring import Scorer
from mqrl.run.actors import make_sampler, make_trainer
from mqrl.run.configure import load_config
from mqrl.run.record import Record
from mqrl.run.retry import Retrier
from mqrl.store import open_store
from mqrl.store.layout import RunStore
from mqrl.wire.segment import Segment, decode, encode
from mqrl.wire.tensors import dump_tensors, load_tensors
from tests.support.parts import trainer_for

torch.set_num_threads(1)

DISCRETE = ("ppo", "impala", "a3c", "ars", "dqn", "rainbow")
CONTINUOUS = ("ddpg", "td3", "sac")


def probed(target, settings=None, *, thorough=False, **kwargs):
    """The probe's last answer, from this process, and so without the watchdog that would end it."""
    orders = {
        "config": load_config(target, {"env.kwargs": kwargs, **(settings or {})}).table(),
        "thorough": thorough,
    }
    with mock.patch("mqrl.checks.probe.Watchdog") as watchdog:
        watchdog().watching = contextlib.nullcontext
        return list(probe.answers(orders, Retrier()))[-1][0]


@functools.cache
def cartpole_probed():
    return {**probed("CartPole-v1"), "imported": []}


class Loop:
    """`env` is a name in `faults`, or `several:NAME`."""

    def __init__(self, folder, env, algo="ppo", settings=None, **kwargs):
        target = "tests.support." + (
            env.replace("several", "awkward_multiagent_envs") if ":" in env else f"awkward_envs:{env}"
        )
        given = {"algo.name": algo, "env.kwargs": kwargs, "learner.device": "cpu", **(settings or {})}
        config, self.objects = load_config(target, given), RunStore(open_store(folder), "loop")
        envs = make_batch(config, config.collector.envs)
        envs.reset(0)
        self.record = Record.first(config, envs.spec)
        self.trainer, self.increments = self._new_trainer(), []
        if self.record.algorithm.sends_gradients:
            self.record = replace(
                self.record, weights=sum(t.numel() for t in self.trainer.network.parameters())
            )
        self.player = make_sampler(
            self.record, envs, np.random.default_rng(config.seed), self.objects, Retrier()
        )
        self.updates = self.steps = 0

    def batch(self):
        config, schema, segments = self.record.config, self.record.schema, []
        self.player.load(load_tensors(dump_tensors(self.trainer.weights()["acting"])))
        while len(segments) < config.shares if config.shares else self._steps(segments) < config.batch_size:
            self.player.begin(len(segments) if config.shares else 0, config.shares or 1)
            arrays = self.player.record(lambda: False)
            if self.player.failure:
                raise self.player.failure
            segments.append(decode(encode(Segment(0, 0, arrays))).arrays)
            schema.check(segments[-1], schema.steps(arrays))
        return segments

    def update(self, segments):
        self.charts = self.trainer.update(segments, self.updates, self.steps)
        self.updates, self.steps = self.updates + 1, self.steps + self._steps(segments)

    def train(self, steps):
        """Up to so many in all."""
        while self.steps < steps:
            self.update(self.batch())
        return self

    def restart(self):
        """As a killed learner would, from a checkpoint."""
        if self.trainer.replay and (increment := self.trainer.replay.take_increment()):
            self.increments.append(dump_tensors(increment))
        saved, self.trainer = dump_tensors(self.trainer.save()), self._new_trainer()
        self.trainer.restore(load_tensors(saved))
        for increment in self.increments:
            self.trainer.replay.apply_increment(load_tensors(increment))

    def version(self):
        parts = self.trainer.weights()
        return load_tensors(dump_tensors(parts["acting"] | parts["rest"]))

    def policy(self):
        return Policy(self.record, 0, self.version())

    def score(self, episodes=10):
        envs = make_batch(self.record.config, min(episodes, self.record.config.collector.envs))
        envs.reset(0)
        return Scorer(self.record, envs, lambda: None).score(self.version(), episodes).mean

    def _steps(self, segments):
        return sum(map(self.record.schema.steps, segments))

    def _new_trainer(self):
        if self.record.mapping:
            return make_trainer(self.record, self.objects, Retrier())
        return trainer_for(self.record.config, self.record.spec)
