"""A stored replay, taken up by another number of ranks."""

import numpy as np
import pytest

from mqrl.training.process_group import ProcessGroup
from mqrl.training.replay.shards import Shard, part_of
from mqrl.wire.tensors import dump_tensors, load_tensors
from tests.support.parts import step_rows
from tests.support.small_runs import small_run


class LoneRank(ProcessGroup):
    """Dealing needs no word from the other ranks."""

    def __init__(self, rank, size):
        self.rank, self.size = rank, size

    def gather(self, array):
        return np.stack([array] * self.size)


class Shards:
    """With their stored increments, each beside the position that retires it."""

    def __init__(self, run, size, stored=None):
        shard = run.config.algo.model_copy(update={"replay_steps": run.config.algo.replay_steps // size})
        self.all = [Shard(run.record.net_spec, shard) for _ in range(size)]
        self.chain = list(stored.chain) if stored else []
        for rank, shard in enumerate(self.all):
            shard.join(LoneRank(rank, size))
            if stored:
                shard.restore(stored.saved)
                for increment, _ in self.chain:
                    shard.apply_increment(increment)

    def add(self, segment):
        min(self.all, key=lambda shard: shard.head).extend([segment])

    def checkpoint(self):
        increment = {n: a for shard in self.all for n, a in (shard.take_increment() or {}).items()}
        self.chain.append((load_tensors(dump_tensors(increment)), max(shard.head for shard in self.all)))
        self.chain = [link for link in self.chain if link[1] > min(shard.tail for shard in self.all)]
        self.saved = {name: array for shard in self.all for name, array in shard.save().items()}
        return self

    def steps(self):
        """Each as bytes: its observation, action, return, the observation after it, and its priority."""
        found = []
        for shard in self.all:
            rows = step_rows(shard)
            assert len(rows) == shard.steps
            s = shard.at(rows, np.ones(len(rows)))
            masks = [] if s.mask is None else [s.mask, s.next_mask]
            columns = [
                *s.obs,
                *s.next_obs,
                *masks,
                s.discrete,
                s.reward,
                s.discount,
                shard._tree.leaves[rows],
            ]
            found += [b"".join(column[n].tobytes() for column in columns) for n in range(len(rows))]
        return sorted(found)


def filled(run, size, segments, every=2):
    shards, rng = Shards(run, size), np.random.default_rng(0)
    for n in range(segments):
        shards.add(run.collect(n % 2))
        for shard in shards.all:  # of steps that earlier increments hold, too
            rows = step_rows(shard)[::3]
            if len(rows):
                shard.reprioritize(rows, rng.random(len(rows)))
        if n % every == every - 1:
            shards.checkpoint()
    return shards


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1), (2, 3), (3, 2), (1, 5)])
@pytest.mark.parametrize(
    ("env", "kwargs"),
    [("CartPole-v1", None), ("MaskedCounter", None), ("Strict", {"observation": "3x48x64"})],
    ids=["resets", "masks", "frames"],
)
def test_every_step_goes_to_one_new_shard_with_its_priority(before, after, env, kwargs):
    run = small_run(env, "ddpg", kwargs, algo__n_steps=1, collector__envs=2, algo__replay_steps=1500)
    old = filled(run, before, 6)
    new = Shards(run, after, old)
    assert new.steps() == old.steps()
    assert len(old.steps()) > 150
    assert min(shard.steps for shard in new.all) > 0

    new.checkpoint()
    assert len(new.chain) == 1, "the first increment after a deal holds everything"
    assert [bool(part_of(new.chain[0][0], rank)) for rank in range(6)] == [n < after for n in range(6)]
    assert Shards(run, after, new).steps() == Shards(run, before, new).steps() == old.steps()


def test_returns_are_cut_short_but_never_run_into_another_step():
    run = small_run("Counter", "dqn", {"length": 1000}, algo__n_steps=5, collector__envs=2)
    for shard in Shards(run, 3, filled(run, 1, 8, every=4)).all:
        rows = step_rows(shard)
        sample = shard.at(rows, np.ones(len(rows)))
        lengths = np.log(sample.discount) / np.log(0.9)
        np.testing.assert_allclose((sample.next_obs[0] - sample.obs[0]).ravel(), lengths, atol=1e-3)
        assert lengths.round().max() == 5


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1), (2, 3)])
def test_a_full_replay_stays_nearly_full_and_keeps_its_newest_steps(before, after):
    run = small_run("Pendulum-v1", "ddpg", algo__n_steps=1, collector__envs=2, algo__replay_steps=1200)
    old = filled(run, before, 90, every=3)
    new = Shards(run, after, old)
    steps = new.steps()
    assert len(set(steps)) == len(steps) > 0.9 * len(old.steps())
    for shard in old.all:
        newest = shard._columns["reward"][step_rows(shard)[-shard.steps // 2 :]]
        assert np.isin(newest, np.concatenate([s._columns["reward"][step_rows(s)] for s in new.all])).all()
    new.add(run.collect())
    assert Shards(run, after, new.checkpoint()).steps() == new.steps()
