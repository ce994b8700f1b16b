"""A run in this process that a test moves by hand, from the real sampler, learner's state and scorer.

It has no Redis. `rig` has, and runs the roles' loops in threads.
"""

import itertools
import json
import shutil
import tempfile
import weakref
from contextlib import closing

import numpy as np
import torch

from mqrl.api.policy import Policy
from mqrl.broker.queue import Entry
from mqrl.checks import probe
from mqrl.envs.make import make_batch
from mqrl.evaluator.scoring import Scorer
from mqrl.learner.intake import Accepted
from mqrl.learner.state import LearnerState
from mqrl.run.actors import check_envs, make_actor, make_envs, make_sampler, make_trainer
from mqrl.run.record import Record
from mqrl.run.retry import Retrier
from mqrl.run.stored.checkpoints import Checkpoint
from mqrl.run.stored.demos import check_data_set, copy_data_set
from mqrl.run.stored.policies import with_stored_policies
from mqrl.run.worker import Job
from mqrl.store import open_store
from mqrl.store.layout import RunStore, to_json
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
    """One learner, and a sampler with environments of its own for each slot that the test collects from."""

    def __init__(self, config):
        self.folder = tempfile.mkdtemp(prefix="mqrl-test-")
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self.record, self.objects = first_record(config), RunStore(open_store(self.folder), "run")
        self.charts, self._envs, self._samplers = {}, {}, {}
        self._start_learner()

    @property
    def config(self):
        return self.record.config

    @property
    def trainer(self):
        return self.learner.trainer

    @property
    def updates(self):
        return self.learner.updates

    @property
    def steps(self):
        return self.learner.steps

    def envs(self, slot=0):
        if slot not in self._envs:
            self._envs[slot] = envs = make_envs(
                self.record, self.config.collector.envs, slot, lambda: None, collecting=True
            )
            if self.config.collector.vector == "process":
                self.close = weakref.finalize(self, envs.close)
        return self._envs[slot]

    def sampler(self, slot=0):
        if slot not in self._samplers:
            rng = np.random.default_rng(self.config.seed + slot)
            self._samplers[slot] = make_sampler(
                self.record, self.envs(slot), rng, self.objects, Retrier(), slot
            )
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
        """Trains on these, whatever their lag and the batch's size. Returns the trainer's charts."""
        batch = []
        for slot, arrays in enumerate(segments):
            entry = Entry("0-0", "test", 1, self.record.schema.steps(arrays), 0, self.updates, 0, None, b"")
            batch.append(Accepted(entry, Segment(self.updates, slot, arrays), 0))
            self.learner.intake.ledger.consumed += entry.steps
        self.charts.clear()
        self.learner.update(batch)
        return {name: float(value) for name, value in self.charts.items()}

    def train(self, updates):
        """Makes so many updates, and returns the charts of the last."""
        return [self.update(*self.generation()) for _ in range(updates)][-1]

    def train_to(self, steps):
        """Trains on whole batches until the run has consumed so many steps in all."""
        while self.steps < steps:
            self.update(*self.batch())
        return self

    def demonstrate(self):
        """Takes the run as far as its clone. Returns the segments that any controller played."""
        demos, played = self.learner.demos, []
        if not self.config.start.controller:
            check_data_set(self.record, lambda: None)
            copy_data_set(self.objects, self.record, lambda: None)
            demos.start_afresh()
        while demos.state == "playing":
            played.append(self.collect())
            self.update(played[-1])
        if demos.pending:
            self.update()
        return played

    def checkpoint(self):
        """Stores the replay's increment, and returns the checkpoint as it would be read back."""
        saved = self.learner.save("running", self.updates)
        self.learner.increments.write()
        return Checkpoint(json.loads(to_json(saved.state)), load_tensors(dump_tensors(saved.tensors)))

    def restart(self, checkpoint=None, record=None):
        """Goes on with a new learner from a checkpoint, as after a kill or, with `record`, a resume."""
        checkpoint, self.record = checkpoint or self.checkpoint(), record or self.record
        self._start_learner()
        self.learner.restore(checkpoint)

    def acting(self):
        """Returns the weights as collectors receive them."""
        return load_tensors(dump_tensors(self.learner.demos.mark(self.trainer.weights())["acting"]))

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
        with closing(
            make_envs(self.record, min(episodes, self.config.collector.envs), 0, lambda: None)
        ) as envs:
            check_envs(self.record, envs)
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

    def _start_learner(self):
        job, charts = Job("0", self.objects, self.record, None, Retrier(), lambda: None), self.charts
        self.learner = LearnerState(job, make_trainer(self.record, self.objects, job.retrier), None)
        self.learner.begin_epoch(1)
        self.learner.charts.observe = lambda _, numbers: charts.update(numbers)  # in place of TensorBoard

    def _steps_in(self, segments):
        return sum(map(self.record.schema.steps, segments))

    def _whole(self, tensors, part):
        return load_tensors(with_stored_policies(self.objects, dump_tensors(tensors), part))
