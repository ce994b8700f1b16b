"""A collector and a learner of several agents in one process, made of the real parts but for Redis."""

import numpy as np
import torch

from mqrl.api.policy import Policy
from mqrl.envs.make import make_batch
from mqrl.run.actors import make_sampler, make_trainer
from mqrl.run.configure import load_config
from mqrl.run.record import Record
from mqrl.run.retry import Retrier
from mqrl.run.stored.policies import with_stored_policies
from mqrl.store import open_store
from mqrl.store.layout import RunStore
from mqrl.wire.multiagent import by_part
from mqrl.wire.segment import Segment, decode, encode
from mqrl.wire.tensors import dump_tensors, load_tensors
from tests.support.parts import batch_of
from tests.support.pipeline import _ON_POLICY, _SETTINGS, REPLAY_ALGOS

SEPARATE = {"all": {"agents": "*", "separate": True}}

_ALGOS = {
    **REPLAY_ALGOS,
    "maddpg": {**REPLAY_ALGOS["td3"], "n_steps": 1, "critics": 1, "actor_every_minibatches": 1},
}


def configure(env, algo="ppo", kwargs=None, **settings):
    """`env` is a name in tests.support.multiagent_envs. `algo__lr=1` stands for algo.lr."""
    overrides = {key.replace("__", "."): value for key, value in settings.items()}
    table = {**_ALGOS.get(algo, _ON_POLICY), "name": algo}
    return load_config(
        f"tests.support.multiagent_envs:{env}",
        {**_SETTINGS, "algo": table, "env.kwargs": kwargs or {}, **overrides},
    )


def record_of(*arguments, **settings):
    return first_record(configure(*arguments, **settings))


def first_record(config):
    sample = make_batch(config, 1)
    sample.reset(0)
    record = Record.first(config, sample.spec)
    record.check_sizes()
    return record


class Arena:
    def __init__(self, folder, *arguments, **settings):
        self.record, self.objects = record_of(*arguments, **settings), RunStore(open_store(folder), "arena")
        self.schema, envs = (
            self.record.schema,
            make_batch(self.record.config, self.record.config.collector.envs),
        )
        self.player = make_sampler(self.record, envs, np.random.default_rng(0), self.objects, Retrier())
        self.coach = make_trainer(self.record, self.objects, Retrier())
        self.updates = self.steps = 0
        self.increments = []

    def collect(self, *, refresh=True):
        """One segment, as the learner receives it."""
        if refresh:
            self.player.load(load_tensors(dump_tensors(self.coach.weights()["acting"])))
        self.player.begin(0, 1)
        arrays = self.player.record(lambda: False)
        if self.player.failure:
            raise self.player.failure
        arrays = decode(encode(Segment(0, 0, arrays)), self.schema.nbytes(worst_case=True)).arrays
        self.schema.check(arrays, self.schema.steps(arrays))
        return arrays

    def update(self, segment):
        charts = self.coach.update([segment], self.updates, self.steps)
        self.updates, self.steps = self.updates + 1, self.steps + self.schema.steps(segment)
        return {name: float(value) for name, value in charts.items()}

    def train(self, updates):
        return [self.update(self.collect()) for _ in range(updates)][-1]

    def restart(self, record=None):
        if self.coach.replay and (increment := self.coach.replay.take_increment()):
            self.increments.append(dump_tensors(increment))
        saved, self.record = dump_tensors(self.coach.save()), record or self.record
        self.coach = make_trainer(self.record, self.objects, Retrier())
        self.coach.restore(load_tensors(saved))
        for increment in self.increments:
            self.coach.replay.apply_increment(load_tensors(increment))

    def state(self):
        """A checkpoint, with the policies themselves in place of tickets."""
        return self._whole(self.coach.save(), "trainer")

    def version(self):
        parts = self.coach.weights()
        return self._whole(parts["acting"], "acting") | self._whole(parts["rest"], "rest")

    def policy(self, name=None):
        """As `mqrl.load` would give it."""
        return Policy(self.record, 0, self.version(), name)

    def evaluate(self, *segments, policy=None):
        """A policy's batch, and what the learner makes of it."""
        entry = self.record.policy(policy)
        batch = batch_of([by_part(s)[str(entry.number)] for s in segments])
        with torch.no_grad():
            return batch, self.coach.trainer.map[entry.name].evaluate(batch)

    def _whole(self, tensors, part):
        return load_tensors(with_stored_policies(self.objects, dump_tensors(tensors), part))


def moves_of(segments, part="0", column=0, leaf=0):
    """(time seen, reward, time to bootstrap from) of one column's moves. The last is None if it ended."""
    moves = []
    for own in filter(None, (by_part(segment).get(part) for segment in segments)):
        after = own[f"obs.{leaf}"][1:, :, 0].copy()
        after[own["truncated"]] = own[f"final.{leaf}"][:, 0]
        for t in np.flatnonzero(own["valid"][:, column]):
            then = None if own["terminated"][t, column] else after[t, column]
            moves.append((own[f"obs.{leaf}"][t, column, 0], own["reward"][t, column], then))
    return moves
