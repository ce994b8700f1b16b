"""Collectors and a learner in one process, made of the real parts but for Redis and the store."""

import numpy as np
import torch

from mqrl.acting.actor import Actor
from mqrl.acting.evaluation import play
from mqrl.acting.forward import NumpyForward
from mqrl.acting.plan import Plan
from mqrl.acting.rollout import Rollout
from mqrl.algos.batch import Batch
from mqrl.algos.choose import make_trainer
from mqrl.config.loading import load_config
from mqrl.envs.make import make_batch
from mqrl.nets.choose import TorchForward
from mqrl.nets.network import Network
from mqrl.wire.segment import Segment, decode, encode
from mqrl.wire.tensors import dump_tensors, load_tensors
from mqrl.wire.trajectory import TrajectoryFormat

torch.set_num_threads(1)

# Spelt out, so that tuning a default changes no test.
_SETTINGS = {
    "learner": {"device": "cpu"},
    "collector": {"envs": 8, "segment_steps": 16},
    "network": {"hidden": [16], "activation": "tanh", "memory_size": 16, "log_std": -0.5},
    "algo": {
        "gamma": 0.9, "lr": 0.01, "epochs": 1, "minibatches": 1, "gae_lambda": 0.95, "entropy": 0.0,
        "value_weight": 0.5, "max_grad_norm": 0.5, "scale_rewards": True,
    },
}  # fmt: skip


class Pipeline:
    """`env` is a name in tests.known_answers, or a Gymnasium id. `algo__lr=1` stands for algo.lr."""

    def __init__(self, env, algo="ppo", kwargs=None, **settings):
        target = f"tests.known_answers:{env}" if env.isidentifier() else env
        overrides = {key.replace("__", "."): value for key, value in settings.items()}
        self.config = config = load_config(
            target, {**_SETTINGS, "algo.name": algo, "env.kwargs": kwargs or {}, **overrides}
        )
        sample = make_batch(config, config.collector.envs, sample=True)
        sample.reset(0)
        sample.close()
        self.spec = sample.spec
        self.plan = Plan.of(self.spec, config.network)
        self.form = TrajectoryFormat(
            self.spec,
            config.collector.segment_steps,
            config.collector.envs,
            self.plan.state_size,
            len(config.env.info),
        )
        self.trainer = make_trainer(config, self.spec)
        self.updates = self.steps = 0
        self.collectors = {}

    def actor(self, seed=0):
        """A new one, with the learner's present weights."""
        plan = self.plan
        forward = NumpyForward(plan) if plan.is_mlp else TorchForward(Network(plan, self.config.import_dirs))
        return self._refresh(Actor(plan, forward, np.random.default_rng(seed)))

    def record(self, slot=0, steps=None):
        """The bytes of one segment, cut short after `steps`."""
        if slot not in self.collectors:
            actor, envs = self.actor(slot), make_batch(self.config, self.form.envs, slot)
            self.collectors[slot] = actor, Rollout(envs, actor, self.form, 1000 * slot)
        actor, self.rollout = self.collectors[slot]
        self._refresh(actor)
        taken = iter(range(1, self.form.max_steps + 1))
        arrays = self.rollout.record(lambda: next(taken) == steps)
        if self.rollout.failure:
            failure, self.rollout.failure, self.last_words = self.rollout.failure, None, arrays
            raise failure
        return encode(Segment(self.updates, slot, arrays))

    def accept(self, message):
        arrays = decode(message, self.form.nbytes(worst_case=True)).arrays
        self.form.check(arrays, int(arrays["valid"].sum()))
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

    def restart(self, checkpoint=None):
        saved = dump_tensors(checkpoint or self.trainer.save())
        self.trainer = make_trainer(self.config, self.spec)
        self.trainer.restore(load_tensors(saved))

    def evaluate(self, *segments):
        """The batch, and what the learner makes of it."""
        batch = Batch.of(segments, torch.device("cpu"))
        with torch.no_grad():
            return batch, self.trainer.evaluate(batch)

    def score(self, episodes):
        envs = make_batch(self.config, self.form.envs)
        return play(envs, self.actor(), episodes, 1000, lambda first: None).mean

    def best_action(self, *obs):
        actor = self.actor()
        decision = actor.act([np.array([x]) for x in obs], None, actor.blank_state(1), deterministic=True)
        return [leaf[0] for leaf in decision.action]

    def _refresh(self, actor):
        actor.load(load_tensors(dump_tensors(self.trainer.weights()["acting"])))
        return actor


def assert_learner_agrees(run, *segments):
    """With equal weights, the learner finds the log-probabilities that the collectors recorded."""
    batch, seen = run.evaluate(*segments)
    np.testing.assert_allclose(seen.logp[batch.valid], batch.logp[batch.valid], atol=2e-4)


def assert_same_tensors(ours, theirs, atol=0.0):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=atol, equal_nan=False, err_msg=name)
