"""Real gloo ranks against one learner on the joined batch. The test's own process is rank 0."""

import os
import subprocess
import sys
from dataclasses import fields
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

from mqrl.errors import BadInput
from mqrl.learner.ranks.calls import Leader, dismiss
from mqrl.training.replay.buffer import Sample
from mqrl.training.replay.shards import part_of
from mqrl.wire.tensors import under
from tests.learner.ranks.follower import join
from tests.support.shell import CHECKOUT
from tests.support.small_runs import assert_same_tensors, small_run

# Adam would hide a gradient of the wrong size, and so would clipping.
PLAIN = {"algo__optimizer": "sgd", "algo__max_grad_norm": 1e6}
ON_POLICY = {**PLAIN, "algo__batch_steps": 6 * 128, "algo__entropy": 0.01}
REPLAY = {**PLAIN, "algo__minibatch_size": 48, "algo__replay_steps": 1800, "algo__lr": 0.003}


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.slow)], ids="{} ranks".format)
def group(request, tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("ranks"), request.param
    command = [sys.executable, "-m", "tests.learner.ranks.follower", str(folder)]
    followers = [subprocess.Popen([*command, str(n), str(size)], cwd=CHECKOUT) for n in range(1, size)]
    try:
        with mock.patch.dict(os.environ):
            group = join(folder, 0, size)
        yield group
        dismiss(group, 0)
        dist.destroy_process_group()
    finally:
        for follower in followers:
            follower.kill()
            follower.wait()


def lead(group, run):
    return Leader(group, run.record)


def follower_reports(group):
    """Of each follower: its trainer's state, and the samples that it drew since it was last asked."""
    for rank in range(1, group.size):
        group.send(rank, "report")
        state, samples = group.receive(rank)
        yield state, [Sample(**sample) for sample in samples]


def spy_on_samples(group, leader):
    """A list that gets rank 0's from now on. The followers forget their earlier ones."""
    list(follower_reports(group))
    drawn, sample = [], leader._own.replay.sample
    leader._own.replay.sample = lambda *arguments: drawn.append(sample(*arguments)) or drawn[-1]
    return drawn


def without_replay(state):
    return {name: array for name, array in state.items() if not name.startswith("replay.")}


def assert_same_learning(leader, others, run, start):
    ours, one = without_replay(leader.save()), without_replay(run.trainer.save())
    for name, array in one.items():
        np.testing.assert_allclose(ours[name], array, rtol=1e-4, atol=2e-5, err_msg=name)
    assert max(np.abs(one[name] - start[name]).max() for name in one if name.endswith(".bias")) > 1e-3
    for state, _ in others:
        assert_same_tensors(without_replay(state), ours)


def joined(samples):
    def join_field(values):
        if isinstance(values[0], list):
            return [np.concatenate(leaf) for leaf in zip(*values, strict=True)]
        return None if values[0] is None else np.concatenate(values)

    return Sample(*(join_field([getattr(s, field.name) for s in samples]) for field in fields(Sample)))


@pytest.mark.parametrize("algo", ["ppo", "impala"])
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {}),
        ("CartPole-v1", {"algo__optimizer": "adam", "algo__lr": 0.001, "algo__max_grad_norm": 0.5}),
        ("Pendulum-v1", {"algo__minibatches": 3, "algo__epochs": 2, "algo__lr": 0.003}),
        # So many minibatches that some have nothing for a rank.
        ("CartPole-v1", {"algo__minibatches": 8, "network__memory": "lstm", "algo__lr": 0.003}),
    ],
    ids=["sgd", "adam", "minibatches", "memory"],
)
def test_ranks_make_the_same_updates_as_one_learner_on_the_joined_batch(group, algo, env, settings):
    run = small_run(env, algo, **ON_POLICY | settings)
    leader, start = lead(group, run), run.trainer.save()
    # Shares of unequal size and length, and a batch that leaves ranks without a segment.
    for lengths in ([16, 16, 5, 9], [3, 16, 16], [16]):
        segments = [run.collect(slot, steps) for slot, steps in enumerate(lengths)]
        charts = leader.update(segments, run.updates, run.steps)
        expected = run.update(*segments)
        assert {name: float(value) for name, value in charts.items()} == pytest.approx(expected, 1e-3, 1e-4)
    assert leader.save()["normalizer.count"] == run.steps
    assert_same_learning(leader, follower_reports(group), run, start)


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("dqn", "CartPole-v1", {}),
        ("rainbow", "CartPole-v1", {}),
        ("ddpg", "CartPole-v1", {}),
        ("td3", "Pendulum-v1", {"algo__bc_alpha": 2.5, "algo__reward_scale": 0.1}),
        ("sac", "Pendulum-v1", {"algo__reward_scale": 0.1}),
    ],
)
def test_ranks_make_the_same_updates_as_one_learner_on_the_joined_samples(group, algo, env, settings):
    run = small_run(env, algo, **REPLAY | settings)
    leader, start = lead(group, run), run.trainer.save()
    drawn = spy_on_samples(group, leader)
    batches = [[run.collect(slot) for slot in range(count)] for count in (3, 1)]
    steps = np.cumsum([0, *(sum(segment["valid"].sum() for segment in batch) for batch in batches)]).tolist()
    for number, batch in enumerate(batches):
        leader.update(batch, number, steps[number])
    others = list(follower_reports(group))
    minibatches = [joined(shares) for shares in zip(drawn, *(samples for _, samples in others), strict=True)]
    assert [len(minibatch.row) for minibatch in minibatches] == [48] * (2 * steps[-1] // 48)

    run.trainer.replay.sample = lambda *_: minibatches.pop(0)
    for batch in batches:
        run.update(*batch)
    assert not minibatches
    assert leader.status_fields()["replay"] == run.trainer.status_fields()["replay"]
    assert_same_learning(leader, others, run, start)


@pytest.mark.parametrize("prioritized", [True, False])
def test_a_samples_weight_is_what_one_replay_would_give_it_times_its_shards_share(group, prioritized):
    settings = {"algo__prioritized": prioritized, "algo__samples_per_step": 6}
    run = small_run("Pendulum-v1", "ddpg", **REPLAY | settings)
    leader = lead(group, run)
    segments = [run.collect(0, steps) for steps in (16, 3, 7, 1)]
    leader.remember(segments[:3])
    drawn = spy_on_samples(group, leader)
    leader.update(segments[3:], 0, 0)  # 8 steps earn one minibatch
    shares = [*drawn, *(samples[0] for _, samples in follower_reports(group))]

    twin = lead(group, run)  # for the priorities as they were before that minibatch
    twin.remember(segments)
    stored = twin.replay.take_increment()
    priorities = [part_of(stored, rank)["priority"] for rank in range(group.size)]
    mass = np.array([shard.sum() for shard in priorities])
    sampled = [shard[share.row] for shard, share in zip(priorities, shares, strict=True)]
    least = np.concatenate(sampled).min()
    assert mass.max() > 1.1 * mass.min()
    for share, priority, own in zip(shares, sampled, mass, strict=True):
        np.testing.assert_allclose(share.weight, (least / priority) ** 0.5 * own / mass.mean(), rtol=1e-5)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_restored_group_repeats_its_updates(group, algo):
    run = small_run("CartPole-v1", algo, **(REPLAY if algo == "dqn" else ON_POLICY))
    leader, increments = lead(group, run), []
    batches = [[run.collect(slot) for slot in range(3)] for _ in range(9)]  # the rings go round
    for number, batch in enumerate(batches[:7]):
        leader.update(batch, number, 0)
        if leader.replay:
            increments.append((leader.replay.take_increment(), leader.replay.head))
    saved = leader.save()
    needed = [increment for increment, end in increments if end > leader.replay.tail]
    assert len(needed) < 7

    def go_on(leader):
        for number, batch in enumerate(batches[7:], 7):
            leader.update(batch, number, 0)
        return leader.save()

    expected, restarted = go_on(leader), lead(group, run)
    restarted.restore(saved)
    for increment in needed:
        restarted.replay.apply_increment(increment)
    # DDP lays its buckets out anew after its first step, which changes the order of a sum of three.
    assert_same_tensors(go_on(restarted), expected, atol=0 if group.size == 2 else 1e-3)
    assert bool(under(f"replay.shard.{group.size - 1}.", saved)) == (algo == "dqn")


def test_each_segment_goes_to_one_shard_and_the_shards_fill_evenly(group):
    run = small_run("Pendulum-v1", "td3", **REPLAY)
    leader, segments = lead(group, run), [run.collect(0) for _ in range(6)]
    for segment in segments:
        leader.remember([segment])
    stored = leader.replay.take_increment()
    shards = [part_of(stored, rank) for rank in range(group.size)]
    rewards = [shard["reward"][shard["valid"]] for shard in shards]
    assert [len(shard) for shard in rewards] == [6 * 128 // group.size] * group.size
    assert sorted(np.concatenate(rewards)) == sorted(np.ravel([segment["reward"] for segment in segments]))


def test_weights_that_do_not_fit_leave_the_group_in_step(group):
    run = small_run("CartPole-v1", "ppo", **ON_POLICY)
    leader, start = lead(group, run), run.trainer.save()
    with pytest.raises(BadInput, match="another network"):
        leader.restore({})
    segments = [run.collect(slot) for slot in range(3)]
    leader.update(segments, 0, 0)
    run.update(*segments)
    assert_same_learning(leader, follower_reports(group), run, start)


def test_ranks_train_offline_from_an_archive_that_fills_every_shard(group):
    run = small_run("Pendulum-v1", "td3", **REPLAY, algo__offline=True, start__archive="source")
    leader = lead(group, run)
    leader.remember([run.collect()])
    with pytest.raises(BadInput, match=f"too few segments for {group.size} ranks"):
        leader.update([], 0, 0)
    with pytest.raises(BadInput, match="does not fit one rank's shard"):
        leader.remember([small_run("Pendulum-v1", "td3", collector__envs=64).collect()])

    leader.remember([run.collect() for _ in range(2)])
    assert leader.update([], 0, 0)["gradient_steps"] == 2 * run.config.batch_size // 48
    for state, _ in follower_reports(group):
        assert_same_tensors(without_replay(state), without_replay(leader.save()))
