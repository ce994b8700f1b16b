"""A self-play run in one process, made of the real parts but for Redis."""

import numpy as np
import torch

from mqrl.envs.make import make_batch
from mqrl.run.actors import make_sampler, make_trainer
from mqrl.run.configure import load_config
from mqrl.run.retry import Retrier
from mqrl.run.stored import champions as champion_cache
from mqrl.run.stored.champions import promote
from mqrl.store import open_store
from mqrl.store.layout import RunStore
from mqrl.wire.segment import Segment, decode, encode
from mqrl.wire.tensors import dump_tensors, load_tensors
from tests.support.league_arena import first_record
from tests.support.servers import wait_until

torch.set_num_threads(1)

TIC_TAC_TOE = "OpenSpiel/tic_tac_toe"
_SMALL = {"learner.device": "cpu", "network.encoder": "mlp", "network.hidden": [16], "collector.envs": 4}
PPO = {"selfplay.enabled": True, "collector.segment_steps": 30, "algo.epochs": 1, "algo.minibatches": 1}
DQN = {
    "algo.name": "dqn", "selfplay.enabled": True, "collector.segment_steps": 30, "algo.replay_steps": 2000,
    "algo.warmup_steps": 32, "algo.minibatch_size": 16, "algo.samples_per_step": 1,
}  # fmt: skip
ALPHAZERO = {
    "algo.name": "alphazero", "collector.segment_steps": 8, "algo.simulations": 6, "algo.min_games": 0,
    "algo.minibatch_size": 16, "algo.samples_per_step": 2, "algo.replay_steps": 500,
}  # fmt: skip


def record_of(target, settings):
    return first_record(load_config(target, _SMALL | settings))


class Arena:
    def __init__(self, folder, settings, target=TIC_TAC_TOE):
        self.record, self.objects = record_of(target, settings), RunStore(open_store(folder), "arena")
        self.envs = make_batch(self.record.config, self.record.config.collector.envs)
        self.player = make_sampler(self.record, self.envs, np.random.default_rng(0), self.objects, Retrier())
        self.coach, self.increments = make_trainer(self.record, self.objects, Retrier()), []
        self.updates = self.steps = 0
        self.coach.weights()

    def crown(self, number, bias=None):
        """The present weights. With `bias`, its logits are those whatever it sees."""
        parts = self.coach.weights()
        if bias is not None:
            head = {"policy.weight": 0 * parts["acting"]["policy.weight"], "policy.bias": np.float32(bias)}
            parts = {**parts, "acting": parts["acting"] | head}
        promote(self.objects, number, {part: dump_tensors(own) for part, own in parts.items()})
        seen = self.coach._champions if hasattr(self.coach, "_hall") else self.coach._pool._champions
        assert isinstance(seen, champion_cache.ChampionCache)
        wait_until(lambda: seen.champions()[-1:] == [number], what="the learner to see the champion")

    def collect(self):
        self.player.load(load_tensors(dump_tensors(self.coach.weights()["acting"])))
        self.player.begin(0, 1)
        schema, arrays = self.record.schema, self.player.record(lambda: False)
        assert self.player.failure is None
        arrays = decode(encode(Segment(0, 0, arrays)), schema.nbytes(worst_case=True)).arrays
        schema.check(arrays, schema.steps(arrays))
        return arrays

    def update(self, segment):
        charts = self.coach.update([segment], self.updates, self.steps)
        self.updates, self.steps = self.updates + 1, self.steps + self.record.schema.steps(segment)
        return charts

    def restart(self):
        if self.coach.replay and (increment := self.coach.replay.take_increment()):
            self.increments.append(dump_tensors(increment))
        saved, self.coach = (
            dump_tensors(self.coach.save()),
            make_trainer(self.record, self.objects, Retrier()),
        )
        self.coach.restore(load_tensors(saved))
        for increment in self.increments:
            self.coach.replay.apply_increment(load_tensors(increment))

    def watch_games(self):
        """A list that gets (table, moves) of each game that ends."""
        games = []
        for n, table in enumerate(self.envs.copies):

            def step(actions, n=n, table=table, step=table.step):
                news = step(actions)
                games.extend([] if news.to_move else [(n, table.state.history())])
                return news

            table.step = step
        return games
