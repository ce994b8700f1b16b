"""Collectors and a learner in one process, made of the real parts but for Redis and the store."""

import numpy as np
import torch

from mqrl.acting.evaluation import play
from mqrl.acting.rollout import Rollout
from mqrl.api.policy import Policy
from mqrl.envs.make import make_batch
from mqrl.run.actors import make_actor
from mqrl.run.configure import load_config
from mqrl.run.record import Record
from mqrl.wire.segment import Segment, decode, encode
from mqrl.wire.tensors import dump_tensors, load_tensors
from tests.support.parts import batch_of, step_rows, trainer_for, transitions_of

torch.set_num_threads(1)

# Spelt out, so that tuning a default changes no test.
_SETTINGS = {
    "learner": {"device": "cpu", "precision": "float32"},
    "collector": {"envs": 8, "segment_steps": 16},
    "network": {"hidden": [16], "activation": "tanh", "memory_size": 16, "log_std": -0.5},
}
_ON_POLICY = {
    "gamma": 0.9, "lr": 0.01, "epochs": 1, "minibatches": 1, "gae_lambda": 0.95, "entropy": 0.0,
    "value_weight": 0.5, "max_grad_norm": 0.5, "scale_rewards": True,
}  # fmt: skip
_REPLAY = {
    "gamma": 0.9, "lr": 0.01, "optimizer": "adam", "max_grad_norm": 10, "replay_steps": 4000,
    "warmup_steps": 0, "minibatch_size": 32, "samples_per_step": 2, "n_steps": 3, "prioritized": True,
    "priority_exponent": 0.6, "importance_exponent": 0.5, "target_tau": 0.5,
    "target_every_minibatches": 2, "loss": "mse",
    "reward_scale": 1,
}  # fmt: skip
_Q = {**_REPLAY, "double": True, "dueling": True, "epsilon": 0.4, "epsilon_ladder": 7}
_CRITICS = {**_REPLAY, "critic_lr": 0.01, "critics": 2, "prioritized": False}
_DDPG = {**_CRITICS, "noise": "normal", "noise_scale": 0.3}
REPLAY_ALGOS = {
    "dqn": {**_Q, "noisy": False, "atoms": 1},
    "rainbow": {**_Q, "noisy": True, "atoms": 21, "loss": "huber", "value_range": [0, 20]},
    "ddpg": {**_DDPG, "critics": 1, "prioritized": True, "target_noise": 0, "actor_every_minibatches": 1},
    "td3": {**_DDPG, "target_noise": 0.2, "actor_every_minibatches": 2},
    "sac": {**_CRITICS, "temperature": 0.01},
}
_ALGOS = {
    **REPLAY_ALGOS,
    "a3c": {key: value for key, value in _ON_POLICY.items() if key not in ("epochs", "minibatches")},
    "ars": {"gamma": 1, "lr": 0.05, "optimizer": "sgd", "directions": 8, "top_share": 0.5, "deviation": 0.1},
}


def fitting_action(algo):
    """A name in SPACES."""
    return "two" if algo in ("dqn", "rainbow") else "one float"


class Pipeline:
    """`env` is a name in tests.support.known_answers, or a Gymnasium id. `algo__lr=1` stands for algo.lr."""

    def __init__(self, env, algo="ppo", kwargs=None, **settings):
        target = f"tests.support.known_answers:{env}" if env.isidentifier() else env
        overrides = {key.replace("__", "."): value for key, value in settings.items()}
        table = {**_ALGOS.get(algo, _ON_POLICY), "name": algo}
        self.config = config = load_config(
            target, {**_SETTINGS, "algo": table, "env.kwargs": kwargs or {}, **overrides}
        )
        sample = make_batch(config, config.collector.envs, sample=True)
        sample.reset(0)
        sample.close()
        self.spec = sample.spec
        self._record = Record.first(config, self.spec)
        self.net_spec, self.schema = self._record.net_spec, self._record.schema
        self.trainer = trainer_for(config, self.spec)
        self.updates = self.steps = 0
        self.collectors, self.increments = {}, []

    def actor(self, seed=0):
        """A new one, with the learner's present weights."""
        return self._refresh(make_actor(self._record, np.random.default_rng(seed)))

    def record(self, slot=0, steps=None):
        """The bytes of one segment, cut short after `steps`."""
        if slot not in self.collectors:
            actor, envs = self.actor(slot), make_batch(self.config, self.schema.envs, slot)
            self.collectors[slot] = actor, Rollout(envs, actor, self.schema, 1000 * slot)
        actor, self.rollout = self.collectors[slot]
        self._refresh(actor).begin(slot, slot + 1)
        taken = iter(range(1, self.schema.max_steps + 1))
        arrays = self.rollout.record(lambda: next(taken) == steps)
        if self.rollout.failure:
            failure, self.rollout.failure, self.last_words = self.rollout.failure, None, arrays
            raise failure
        return encode(Segment(self.updates, slot, arrays))

    def accept(self, message):
        arrays = decode(message, self.schema.nbytes(worst_case=True)).arrays
        self.schema.check(arrays, int(arrays["valid"].sum()))
        return arrays

    def collect(self, slot=0, steps=None):
        return self.accept(self.record(slot, steps))

    def update(self, *segments):
        charts = self.trainer.update(segments, self.updates, self.steps)
        self.updates += 1
        self.steps += sum(int(segment["valid"].sum()) for segment in segments)
        return {name: float(value) for name, value in charts.items()}

    def train(self, updates):
        for _ in range(updates):
            charts = self.update(self.collect())
        return charts

    def checkpoint(self):
        if self.config.replay and (increment := self.trainer.replay.take_increment()):
            self.increments.append(dump_tensors(increment))
        return self.trainer.save()

    def restart(self, checkpoint=None):
        saved = dump_tensors(checkpoint or self.checkpoint())
        self.trainer = trainer_for(self.config, self.spec)
        self.trainer.restore(load_tensors(saved))
        for increment in self.increments:
            self.trainer.replay.apply_increment(load_tensors(increment))

    def remembered(self):
        """Every step in the replay, oldest first."""
        rows = step_rows(self.trainer.replay)
        return transitions_of(self.trainer.replay.at(rows, np.ones(len(rows), np.float32)))

    def evaluate(self, *segments):
        """The batch, and what the learner makes of it."""
        batch = batch_of(segments)
        with torch.no_grad():
            return batch, self.trainer.evaluate(batch)

    def score(self, episodes):
        envs = make_batch(self.config, self.config.collector.envs)
        return play(envs, self.actor(), episodes, 1000, lambda: None).mean

    def best_action(self, *obs):
        actor = self.actor()
        decision = actor.act([np.array([x]) for x in obs], None, actor.blank_state(1), deterministic=True)
        return [leaf[0] for leaf in decision.action]

    def policy(self):
        """As `mqrl.load` would give it."""
        parts = self.trainer.weights()
        return Policy(self._record, 0, load_tensors(dump_tensors(parts["acting"] | parts["rest"])))

    def _refresh(self, actor):
        actor.load(load_tensors(dump_tensors(self.trainer.weights()["acting"])))
        return actor


def steps_of(segments, name):
    """One array's valid steps, in the order in which a replay keeps them."""
    return np.concatenate([s[name][: len(s["valid"])][s["valid"]] for s in segments])


def assert_learner_agrees(run, *segments):
    """With equal weights, the learner finds the log-probabilities that the collectors recorded."""
    batch, seen = run.evaluate(*segments)
    np.testing.assert_allclose(seen.logp[batch.valid], batch.logp[batch.valid], atol=2e-4)


def assert_same_tensors(ours, theirs, atol=0.0):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=atol, equal_nan=False, err_msg=name)
