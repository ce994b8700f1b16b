"""Clients of every speed, whose observation is (episode, step), against what the learner makes of them."""

import itertools
import random

import numpy as np
import pytest

from mqrl.wire.trajectory import Rows
from tests.gateway.offline import OfflineGateway, closing, opening, stepping
from tests.support.parts import batch_of, step_rows

REPLAY = {"algo.replay_steps": 10_000, "algo.warmup_steps": 32, "algo.minibatch_size": 8}
FLOATS = {"kind": "box", "shape": [2], "low": [10, -0.01], "high": [12, 0.03]}


def legal(tag, t):
    return [int(n != (tag + t) % 3) for n in range(3)]


def play(gateway, speeds, turns=600):
    """Returns the segments, what was done at each (episode, step), and the finished episodes' totals."""
    draw, tags, masked = random.Random(0), itertools.count(1), gateway.record.spec.mask_in
    places, done, totals, segments = {}, {}, [], []
    gateway.grant(size=32)
    for client in draw.choices(range(len(speeds)), speeds, k=turns):
        if gateway.batcher.credit.closed:
            segments += gateway.segments()
            gateway.grant(size=32, newer=draw.random() < 0.7)
        tag, t, result = places.pop(client, None) or (next(tags), -1, None)
        obs, mask = (tag / 64, (t + 1) / 64), {"mask": legal(tag, t + 1)} if masked else {}
        entry, end = opening(obs, **mask), None
        if result:
            end = draw.choice([None] * 10 + ["terminated", "truncated"])
            done[tag, t] = {**result, "end": end}
            entry = stepping(result["episode"], obs, t, **mask)
        if end:
            entry = closing(result["episode"], obs, t, end, **mask)
            totals.append([t * (t + 1) / 2, t + 1])
        [result] = gateway.ask(entry, client=str(client))
        if not end:
            places[client] = (tag, t + 1, result)
    return segments + gateway.segments(), done, totals


def places_of(obs):
    return [tuple(place) for place in np.rint(np.asarray(obs) * 64).astype(int).tolist()]


@pytest.mark.parametrize("memory", ["none", "gru"])
@pytest.mark.parametrize("speeds", [[1], [1] * 4, [100, 30, 10, 3, 1, 1], [1] * 40])
def test_each_step_arrives_once_with_its_version_its_sequel_and_its_ending(speeds, memory):
    segments, done, totals = play(OfflineGateway({"network.memory": memory, "env.masked": True}), speeds)
    for version, arrays in segments:
        rows, cells = Rows.of(arrays), np.flatnonzero(arrays["valid"])
        continues = batch_of([arrays]).continues.flatten()
        for cell, (tag, t) in zip(cells, places_of(rows.obs[0][cells]), strict=True):
            step = done.pop((tag, t))
            assert (version, arrays["choice"].flat[cell]) == (step["version"], step["action"])
            assert legal(tag, t)[step["action"]]
            assert arrays["reward"].flat[cell] == t
            assert arrays["terminated"].flat[cell] == (step["end"] == "terminated")
            assert not (step["end"] and continues[cell])
            if step["end"] != "terminated":
                assert places_of(rows.obs[0][[rows.next[cell]]]) == [(tag, t + 1)]
                assert rows.mask[rows.next[cell]].tolist() == legal(tag, t + 1)
    assert not done
    assert [total for _, arrays in segments for total in arrays["episodes"].tolist()] == totals


@pytest.mark.parametrize("memory", ["none", "gru", "lstm"])
def test_the_learner_gives_each_action_the_probability_that_it_was_drawn_with(memory):
    action = {"kind": "tuple", "spaces": [{"kind": "discrete", "n": 3}, FLOATS]}
    gateway = OfflineGateway({"network.memory": memory, "env.masked": True}, action=action)
    gateway.trainer.network.policy.weight.data *= 300  # so that a wrong memory would show
    segments, done, _ = play(gateway, [30, 10, 10, 3, 1, 1])
    batch = batch_of([arrays for _, arrays in segments])
    logp = gateway.trainer.evaluate(batch).logp.detach()
    assert logp[batch.valid].numpy() == pytest.approx(batch.logp[batch.valid].numpy(), abs=1e-3)
    assert all(10 <= step["action"][1][0] <= 12 for step in done.values())


def test_the_reward_of_an_action_goes_with_the_version_that_chose_it():
    gateway = OfflineGateway().grant()
    slow, fast = gateway.open(), gateway.open(client="b")
    gateway.grant()
    for reward in (1, 2):
        gateway.ask(stepping(fast, reward=reward), client="b")
    gateway.grant().ask(stepping(slow, reward=3))
    found = [(version, arrays["reward"][arrays["valid"]].tolist()) for version, arrays in gateway.segments()]
    assert found == [(1, [1, 3]), (2, [2])]


def test_one_client_fills_whole_segments_and_a_slow_one_keeps_its_steps_in_a_row():
    gateway = OfflineGateway().grant()
    episode = gateway.open()
    for steps, shape in ((32, (8, 4)), (5, (5, 4))):
        for _ in range(steps):
            gateway.ask(stepping(episode))
        assert [arrays["valid"].shape for _, arrays in gateway.segments()] == [shape]


@pytest.mark.parametrize(
    ("algo", "more"),
    [
        ("dqn", {}),
        ("rainbow", {}),
        ("ddpg", {"algo.noise": "ou"}),
        ("td3", {"algo.prioritized": True}),
        ("sac", {}),
    ],
)
def test_a_replay_forms_no_return_across_episodes_or_gaps(algo, more):
    settings = {
        "algo.name": algo,
        "algo.n_steps": 3,
        "algo.gamma": 0.5,
        "algo.samples_per_step": 0.5,
        **REPLAY,
        **more,
    }
    gateway = OfflineGateway(settings, action=None if algo in ("dqn", "rainbow") else FLOATS)
    segments, done, _ = play(gateway, [10, 5, 1], turns=300)
    gateway.trainer.update([arrays for _, arrays in segments], 0, 0)
    rows = step_rows(gateway.trainer.replay)
    sample = gateway.trainer.replay.at(rows, np.ones(len(rows)))
    assert sorted(places_of(sample.obs[0])) == sorted(done)
    spans = []
    for n, (tag, t) in enumerate(places_of(sample.obs[0])):
        if sample.discount[n]:
            spans.append(span := round(-np.log2(sample.discount[n])))
            assert places_of(sample.next_obs[0][[n]]) == [(tag, t + span)]
        else:
            span = next(k + 1 for k in range(3) if done[tag, t + k]["end"] == "terminated")
        reward = sample.reward[n] * gateway.trainer.scale.unit
        assert reward == pytest.approx(sum((t + k) / 2**k for k in range(span)))
    assert spans.count(3) > len(spans) / 3
