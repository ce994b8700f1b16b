"""A run in this process that a test moves by hand, from the real sampler, trainer and scorer.

It has no Redis. `rig` has, and runs the roles' loops in threads.
"""

import itertools
import shutil
import tempfile
import weakref
from contextlib import closing

import numpy as np
import torch

from mqrl.api.policy import Policy
from mqrl.checks import probe
from mqrl.envs.make import make_batch
from mqrl.evaluator.scoring import Scorer
from mqrl.run.actors import make_actor, make_sampler, make_trainer
from mqrl.run.record import Record
from mqrl.run.retry import Retrier
from mqrl.run.stored.policies import with_stored_policies
from mqrl.store import open_store
from mqrl.store.layout import RunStore
from mqrl.wire.multiagent import by_part
from mqrl.wire.segment import Segment, decode, encode
from mqrl.wire.tensors import dump_tensors, load_tensors
from tests.support.parts import batch_of, step_rows, transitions_of

torch.set_num_threads(1)


def first_record(config):
    """Returns the record that a new run would get, without the probe's play."""
    with closing(make_batch(config, config.collector.envs, sample=True)) as sample:
        sample.reset(0)
    record = Record.first(config, sample.spec)
    if record.algorithm.sends_gradients:
        record = Record.first(config, sample.spec, probe._weights(config, sample.spec))
    record.check_sizes()
    return record


class InProcessRun:
    """One trainer, and a sampler with environments of its own for each slot that the test collects from."""

    def __init__(self, config):
        self.folder = tempfile.mkdtemp(prefix="mqrl-test-")
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self.record, self.objects = first_record(config), RunStore(open_store(self.folder), "run")
        self.trainer = make_trainer(self.record, self.objects, Retrier())
        self.updates = self.steps = 0
        self.increments, self._envs, self._samplers = [], {}, {}

    @property
    def config(self):
        return self.record.config

    def envs(self, slot=0):
        if slot not in self._envs:
            self._envs[slot] = make_batch(self.config, self.config.collector.envs, slot)
        return self._envs[slot]

    def sampler(self, slot=0):
        if slot not in self._samplers:
            rng = np.random.default_rng(self.config.seed + slot)
            self._samplers[slot] = make_sampler(self.record, self.envs(slot), rng, self.objects, Retrier())
        return self._samplers[slot]

    def message(self, slot=0, steps=None, *, share=0, refresh=True):
        """Returns the bytes of one segment, cut short after `steps`, or None if the sampler has none."""
        sampler, taken, shares = self.sampler(slot), itertools.count(1), self.config.shares
        if refresh:
            sampler.load(self.acting())
        sampler.begin(*((share, shares) if shares else (slot, slot + 1)))
        arrays = sampler.record(lambda: next(taken) == steps)
        return arrays and encode(Segment(self.updates, share if shares else slot, arrays))

    def accept(self, message):
        schema = self.record.schema
        arrays = decode(message, schema.nbytes(worst_case=True)).arrays
        schema.check(arrays, schema.steps(arrays))
        return arrays

    def collect(self, slot=0, steps=None, **options):
        """Returns one segment as the learner receives it, or raises the environment's failure."""
        message = self.message(slot, steps, **options)
        if failure := self.sampler(slot).failure:
            raise failure
        return self.accept(message)

    def generation(self):
        """Returns a segment for each share, or one segment where there are no shares."""
        return [self.collect(share=share) for share in range(self.config.shares or 1)]

    def batch(self):
        segments = self.generation()
        while not self.config.shares and self._steps_in(segments) < self.config.batch_size:
            segments.append(self.collect(refresh=False))
        return segments

    def update(self, *segments):
        charts = self.trainer.update(segments, self.updates, self.steps)
        self.updates, self.steps = self.updates + 1, self.steps + self._steps_in(segments)
        self.charts = {name: float(value) for name, value in charts.items()}
        return self.charts

    def train(self, updates):
        """Makes so many updates, and returns the charts of the last."""
        for _ in range(updates):
            self.update(*self.generation())
        return self.charts

    def train_to(self, steps):
        """Trains on whole batches until the run has consumed so many steps in all."""
        while self.steps < steps:
            self.update(*self.batch())
        return self

    def checkpoint(self):
        if self.trainer.replay and (increment := self.trainer.replay.take_increment()):
            self.increments.append(dump_tensors(increment))
        return self.trainer.save()

    def restart(self, checkpoint=None, record=None):
        """Goes on with a new trainer from a checkpoint, as after a kill or, with `record`, a resume."""
        saved, self.record = dump_tensors(checkpoint or self.checkpoint()), record or self.record
        self.trainer = make_trainer(self.record, self.objects, Retrier())
        self.trainer.restore(load_tensors(saved))
        for increment in self.increments:
            self.trainer.replay.apply_increment(load_tensors(increment))

    def acting(self):
        """Returns the weights as collectors receive them."""
        return load_tensors(dump_tensors(self.trainer.weights()["acting"]))

    def version(self):
        """Returns both parts of the present version, with the policies that wait in the store."""
        parts = self.trainer.weights()
        return self._whole(parts["acting"], "acting") | self._whole(parts["rest"], "rest")

    def state(self):
        """Returns the trainer's state, with the policies that wait in the store."""
        return self._whole(self.trainer.save(), "trainer")

    def policy(self, name=None):
        """Returns what `mqrl.load` would."""
        return Policy(self.record, 0, self.version(), name)

    def actor(self, seed=0):
        """Returns a new actor with the present weights."""
        actor = make_actor(self.record, np.random.default_rng(seed))
        actor.load(self.acting())
        return actor

    def best_action(self, *obs):
        actor = self.actor()
        decision = actor.act([np.array([x]) for x in obs], None, actor.blank_state(1), deterministic=True)
        return [leaf[0] for leaf in decision.action]

    def score(self, episodes=10):
        with closing(make_batch(self.config, min(episodes, self.config.collector.envs))) as envs:
            envs.reset(0)
            return Scorer(self.record, envs, lambda: None).score(self.version(), episodes).mean

    def remembered(self):
        """Returns every step in the replay, oldest first."""
        rows = step_rows(self.trainer.replay)
        return transitions_of(self.trainer.replay.at(rows, np.ones(len(rows), np.float32)))

    def evaluate(self, *segments, policy=None):
        """Returns one policy's batch, and what its on-policy trainer makes of it."""
        trainer = self.trainer
        if self.record.spec.agents:
            entry = self.record.policy(policy)
            trainer = trainer.trainer.map[entry.name]
            segments = [by_part(segment)[str(entry.number)] for segment in segments]
        batch = batch_of(segments)
        with torch.no_grad():
            return batch, trainer.evaluate(batch)

    def _steps_in(self, segments):
        return sum(map(self.record.schema.steps, segments))

    def _whole(self, tensors, part):
        return load_tensors(with_stored_policies(self.objects, dump_tensors(tensors), part))
