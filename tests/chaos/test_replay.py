from collections import Counter
from signal import SIGKILL

import numpy as np
import pytest

from mqrl.learner.state import Increments
from mqrl.run.record import read_record
from mqrl.run.stored.checkpoints import newest_checkpoint, saved_entries
from mqrl.run.stored.epochs import current_epoch
from mqrl.run.stored.increments import segments
from mqrl.training.replay.buffer import Replay
from mqrl.wire.segment import decode
from mqrl.wire.tensors import under
from mqrl.wire.trajectory import HINDSIGHT
from tests.chaos.checker import judge, judge_replay
from tests.chaos.cluster import running_cluster
from tests.chaos.faults import Storm
from tests.chaos.hosts import send
from tests.chaos.numbered import EPISODE_STEPS
from tests.chaos.rounds import crashes
from tests.chaos.witness import Span
from tests.support.parts import step_rows
from tests.support.small_runs import steps_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SETTINGS = {
    "algo.name": "dqn",
    "algo.warmup_steps": 48,
    "algo.minibatch_size": 16,
    "algo.samples_per_step": 1,
    "algo.n_steps": 3,
    "algo.tolerance_steps": 480,
    "archive.enabled": "true",
    "collector.envs": 1,  # so that a worker's id and a count name one step
    "collector.segment_steps": 16,
}


def named(obs):
    """[N, 3] -> the worker and the count of each observation."""
    high, low, count = obs.astype(np.int64).T
    return high << 16 | low, count


def span_of(segment):
    worker, count = named(segment["obs.0"][:, 0])
    return Span(int(worker[0]), int(count[0]), int(count[-1]))


def survivors(objects):
    """Every step of the last checkpoint's replay, and the segments that it holds."""
    record, (checkpoint, _) = read_record(objects), newest_checkpoint(objects, current_epoch(objects))
    replay = Replay(record.net_spec, record.config.replay)
    Increments(record, objects, replay).restore(checkpoint.state)
    held = [decode(entry.data) for entry in saved_entries(checkpoint.state["intake"], checkpoint.tensors)]
    return replay.at(step_rows(replay), np.ones(replay.steps)), [span_of(each.arrays) for each in held]


def after(storm, faults, cluster):
    """Returns the evidence, and the `survivors`."""
    storm.blow(faults, 1.1)
    cluster.wait_for_progress(updates=3)
    # Whatever the storm dealt, the last learner has restored its replay from the store.
    send(cluster.learners()[0].workers().values(), SIGKILL)
    cluster.wait_for_progress(updates=3)
    evidence = cluster.finish(lambda objects: [span_of(segment) for segment in segments(objects)])
    return evidence, *survivors(cluster.objects)


def test_through_a_storm_each_step_reaches_the_replay_and_each_segment_the_archive_once(tmp_path):
    with running_cluster(tmp_path, SETTINGS) as cluster:
        evidence, sample, held = after(Storm(cluster, seed=4, losses=False), 12, cluster)
    (worker, count), (next_worker, next_count) = named(sample.obs[0]), named(sample.next_obs[0])

    assert (
        judge_replay(evidence.accepted, list(zip(worker.tolist(), count.tolist(), strict=True)), held) == []
    )
    assert evidence.trained + held == evidence.accepted
    assert judge(evidence).problems == crashes(cluster) == []
    assert (next_worker == worker).all()
    assert set(next_count - count) == {1, 2, 3}
    assert any("Resuming at update" in host.log.read_text() for host in cluster.hosts["learner"])


def test_through_a_storm_hindsight_counts_no_step_twice_and_loses_none_that_was_sent(tmp_path):
    with running_cluster(tmp_path, SETTINGS, env="NumberedGoals") as cluster:
        evidence, sample, held = after(Storm(cluster, seed=5, losses=False), 5, cluster)
        sent = [part for segment in segments(cluster.objects) if (part := under(HINDSIGHT, segment))]
    (worker, count), (goal_worker, goal_count) = map(named, sample.obs)
    real, to_go = goal_count == 0, goal_count - count

    steps = list(zip(worker[real].tolist(), count[real].tolist(), strict=True))
    assert judge_replay(evidence.accepted, steps, held) == []
    assert judge(evidence).problems == crashes(cluster) == []
    kept = np.hstack(sample.obs)[~real]
    np.testing.assert_array_equal(kept, np.hstack([steps_of(sent, "obs.0"), steps_of(sent, "obs.1")]))
    assert set(Counter(map(tuple, kept[:, :3])).values()) - {1, 2, 3} == {4}
    assert ((goal_worker == worker) & (to_go > 0) & (to_go <= EPISODE_STEPS - count % EPISODE_STEPS))[
        ~real
    ].all()
    # A return reaches its goal if that is within its three steps, but for each collector's very last two.
    arrived = ~real & (sample.discount == 0)
    np.testing.assert_allclose(sample.reward[arrived], 0.99 ** (to_go[arrived] - 1), rtol=1e-5)
    assert not sample.reward[~arrived].any()
    assert np.count_nonzero(~arrived[~real & (to_go <= 3)]) <= 2 * len(set(worker))
