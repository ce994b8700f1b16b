from dataclasses import replace

import numpy as np
import pytest

from mqrl.collector.loop import Collector
from mqrl.errors import BadInput, MqrlError
from mqrl.run.actors import make_sampler
from mqrl.run.configure import load_config
from mqrl.run.demos.episodes import episodes_of
from mqrl.run.queue_client import QueueClient
from mqrl.run.retry import Retrier
from mqrl.wire.demonstrations import MARK
from mqrl.wire.tensors import under
from mqrl.wire.trajectory import HINDSIGHT, Rows
from tests.support import demonstrators
from tests.support.demonstrators import STEPS, demo_run
from tests.support.rig import DQN
from tests.support.servers import wait_until
from tests.support.small_runs import small_run

pytestmark = pytest.mark.usefixtures("brief_cloning")

PROCESSES = {"collector__vector": "process", "collector__envs": 3, "collector__segment_steps": 2}


def played_by(run):
    """A segment is not due after every call where copies have processes."""
    played = []
    while run.learner.demos.state == "playing":
        if message := run.message():
            run.update(segment := run.accept(message))
            played.append(segment)
    run.update()
    return played


@pytest.mark.parametrize(
    ("source", "env", "settings"),
    [
        ("Counting", "Pointing", {"collector__envs": 2, "collector__segment_steps": 5}),
        ("Counting", "in_a_vector", {"collector__envs": 3}),
        ("resettable", "in_a_vector", {"collector__envs": 3}),
        pytest.param("Counting", "Pointing", PROCESSES, marks=pytest.mark.slow),
    ],
)
def test_just_so_many_whole_episodes_are_played_each_with_its_own_state(source, env, settings):
    run = demo_run(source, env=env, start__demo_episodes=5, **settings)
    episodes = list(episodes_of(played_by(run)))

    assert len(episodes) == 5
    for episode in episodes:
        assert episode.obs[0][:STEPS, 1].tolist() == list(range(STEPS))
        assert episode.terminated or episode.obs[0][STEPS, 1] == STEPS
        np.testing.assert_allclose(5 + 2 * episode.continuous[:, 0], 4 + np.arange(STEPS) / 4)
    score = pytest.approx(np.mean([episode.reward.sum() for episode in episodes]))
    assert run.learner.demos.summary() == {
        "state": "learned",
        "episodes": 5,
        "steps": 35,
        "return_mean": score,
    }
    assert run.steps == 35
    assert MARK not in run.collect()


def test_a_controller_sees_and_gives_the_environments_own_values_and_may_saturate():
    (episode,) = episodes_of(demo_run("drive", env="Nested", start__demo_episodes=1).demonstrate())

    assert episode.discrete[:, 0].tolist() == [0, 1, 2, 0]
    assert episode.reward.tolist() == [4, 5, 6, 4]
    np.testing.assert_allclose(episode.continuous, [[-0.2, 1], [0, 1], [0.2, 1], [-0.2, 1]])


def test_the_demonstrators_returns_are_not_the_policys_and_a_limit_waits_for_the_clone():
    run = demo_run(stop__steps=20, collector__envs=1, start__demo_episodes=100)
    run.update(run.collect())
    run.update(run.collect())
    assert not run.learner.is_finished
    assert run.learner.next_batch() == []

    assert run.update()["demos/return"] == STEPS
    assert run.learner.is_finished
    assert run.learner.save("finished", 0).state["summary"]["return_mean"] is None


def test_an_episode_that_never_ends_is_cut_where_an_evaluation_would_be():
    played = demo_run(eval__max_episode_steps=3, start__demo_episodes=2).demonstrate()

    assert [episode.reward.tolist() for episode in episodes_of(played)] == [[1, 1, 1]] * 2


def test_episodes_that_another_collector_took_and_lost_are_played_after_a_while():
    run = demo_run(start__demo_episodes=4, collector__segment_max_s=0.01)
    run.update(run.collect(slot=1))  # as the second of two collectors
    assert run.learner.demos.summary()["episodes"] == 2

    while run.learner.demos.state == "playing":
        sampler = run.sampler(1)
        sampler.begin(0, 1)
        if segment := sampler.record(lambda: False):
            run.update(segment)
            sampler.load(run.acting())
    assert run.learner.demos.summary()["episodes"] >= 4


def episodes_played(run, slot, rank, fleet):
    """Returns how many a collector plays before it rests, while the learner hears of none."""
    sampler = run.sampler(slot)
    sampler.load(run.acting())
    sampler.begin(rank, fleet)
    while sampler.record(lambda: False):
        pass
    return sampler.episodes


def test_collectors_that_come_one_by_one_play_no_more_episodes_than_are_needed():
    run = demo_run(env="in_a_vector", collector__envs=3, start__demo_episodes=3)

    # Each sees only those that have asked for a credit before it.
    assert [episodes_played(run, slot, 0, fleet) for fleet, slot in enumerate((2, 0, 1), 1)] == [0, 3, 0]


def test_episodes_count_towards_recycling_once_none_would_be_lost_by_it():
    run = demo_run(env="in_a_vector", collector__envs=3, start__demo_episodes=3)

    assert [run.collect() and run.sampler().episodes for _ in range(3)] == [0, 0, 3]


def test_a_share_shrinks_as_the_fleet_grows():
    run = demo_run(start__demo_episodes=9)
    run.update(run.collect(steps=3))  # alone

    assert [episodes_played(run, slot, slot, 3) for slot in range(3)] == [3, 3, 3]


def test_a_version_that_is_only_published_again_does_not_put_off_playing_lost_episodes():
    run = demo_run(start__demo_episodes=1, collector__segment_max_s=0.05)
    sampler = run.sampler(1)

    def plays():
        sampler.load(run.acting())
        sampler.begin(0, 1)
        return sampler.record(lambda: False)

    assert len(wait_until(plays)["episodes"]) == 1


def test_an_object_without_a_reset_sees_one_episode_at_a_time(monkeypatch):
    monkeypatch.setattr(demonstrators, "unresettable", demonstrators.Counting())
    played = demo_run(
        "unresettable", env="in_a_vector", collector__envs=3, start__demo_episodes=3
    ).demonstrate()

    np.testing.assert_allclose(5 + 2 * played[0]["real"][:STEPS, 0, 0], 4 + np.arange(STEPS) / 4)


def test_the_steps_before_a_simulators_crash_are_sent():
    run = demo_run(kwargs={"fails_after": 4}, collector__envs=1, collector__segment_steps=100)
    segment = run.accept(run.message())

    assert (len(segment["episodes"]), len(segment["valid"])) == (2, 2 * STEPS + 2)
    assert isinstance(run.sampler().failure, ConnectionError)


def test_each_step_is_progress_for_the_watchdog():
    run, calls = demo_run(start__demo_episodes=2), []
    rng = np.random.default_rng(0)
    sampler = make_sampler(run.record, run.envs(), rng, run.objects, Retrier(), 0, lambda: calls.append(1))
    sampler.load(run.acting())
    sampler.begin(0, 1)

    assert len(sampler.record(lambda: False)["valid"]) <= len(calls)


def test_after_a_live_change_the_score_is_of_the_new_task_alone():
    run = demo_run(start__demo_episodes=5, collector__envs=1, collector__segment_steps=10)
    queued = run.collect()  # an episode, and the start of the next
    run.learner.apply_settings(replace(run.record, task="another"))
    run.learner.begin_live_task_if_new(first_version=1)
    run.update(queued)
    run.envs().arguments.change({"bonus": 1})
    run.demonstrate()

    assert run.learner.demos.summary() == {
        "state": "learned",
        "episodes": 5,
        "steps": 5 * STEPS,
        "return_mean": 2 * STEPS,
    }


def test_a_new_stage_drops_a_controllers_score_and_keeps_that_of_logs(tmp_path):
    np.savez(file := tmp_path / "logs.npz", **demonstrators.logs())
    stages = [{"kwargs": {"bonus": 1}, "until_steps": 1}, {}]
    for source, score in (("point", None), (file, STEPS)):
        run = demo_run(source, curriculum__stages=stages, start__demo_episodes=1)
        run.demonstrate()
        run.train(1)

        assert (run.learner.place.stage, run.learner.demos.summary()["return_mean"]) == (1, score)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Walk", {}),
        ("vector", {}),
        pytest.param("Walk", {"collector__vector": "process"}, marks=pytest.mark.slow),
    ],
)
def test_hindsight_takes_up_after_a_controller(env, settings):
    given = {"start__demos": f"{demonstrators.__name__}:walk_right", "start__demo_episodes": 3, **settings}
    run = small_run(f"tests.support.goal_envs:{env}", "dqn", algo__hindsight=True, collector__envs=2, **given)
    played_by(run)
    segments = []
    while not any("hindsight/choice" in segment for segment in segments):
        segments += [run.accept(message)] if (message := run.message()) else []
    run.update(*segments)

    relabelled = under(HINDSIGHT, segments[-1])
    rows, place = (
        Rows.of(relabelled),
        [leaf.name for leaf in run.record.spec.observation.leaves].index("achieved_goal"),
    )
    steps = np.flatnonzero(~relabelled["terminated"])
    moved = rows.obs[place][rows.next[steps]] - rows.obs[place][steps]
    assert len(steps)
    assert moved.ravel().tolist() == (relabelled["choice"].ravel()[steps].astype(int) - 1).tolist()


def test_a_demonstration_is_never_late_and_sets_no_pace(new_rig, monkeypatch):
    monkeypatch.setattr(QueueClient, "too_late", True)
    source = f"{demonstrators.__name__}:push_left"
    rig, seen = new_rig({"start.demos": source, "start.demo_episodes": 1000} | DQN), []
    push = Collector._push

    def noting(self, *arguments):
        push(self, *arguments)
        seen.append((self.time_limit_s, self.heartbeat.rate))

    monkeypatch.setattr(Collector, "_push", noting)
    rig.learner(), rig.collector()

    assert wait_until(lambda: seen)[0] == (rig.record.config.collector.segment_max_s, 0)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (None, "returned None: the action is None, which is not made of numbers"),
        (np.nan, "the action is nan"),
        (7, r"the action is 7, outside \[4, 6\]. The action space is Discrete\(3, start=4\)"),
        (4.5, "the action is 4.5, which int64 cannot hold"),
        ([4, 5], r"has shape \(2,\), and should have \(\)"),
        ((np.array(4), None), "Return the action alone"),
    ],
)
def test_a_bad_action_is_named_with_its_step(action, message, monkeypatch):
    monkeypatch.setattr(demonstrators, "point", lambda obs: action if obs[1] == 2 else 4)

    with pytest.raises(BadInput, match=f"In step 2 of an episode, the controller .*:point.*{message}"):
        demo_run(kwargs={"discrete": True}).demonstrate()


def test_a_masked_action_is_refused(monkeypatch):
    monkeypatch.setattr(demonstrators, "drive", lambda obs: {"gear": 0, "push": [0, 0]})

    with pytest.raises(BadInput, match="In step 1 .* its mask forbids"):
        demo_run("drive", env="Nested").demonstrate()


def test_a_controller_that_raises_ends_the_run_with_its_own_traceback(monkeypatch):
    monkeypatch.setattr(demonstrators, "point", lambda obs: 5 + 0 // int(3 - obs[1]))

    with pytest.raises(MqrlError, match=r"(?s)failed in step 3 .*test_controllers.py.*ZeroDivisionError"):
        demo_run().demonstrate()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"start.demos": "logs.csv"}, "should be a function, as in pid.py:controller"),
        ({"start.demos": "pid.py"}, "should be a function, as in pid.py:controller"),
        ({"start.demos": "a.npz", "algo.name": "ars"}, "ars cannot learn from start.demos; these can: ppo"),
        ({"start.demos": "a:b", "staleness.lockstep": True}, "not played in lockstep"),
    ],
)
def test_what_cannot_work_is_refused_with_the_settings(settings, message):
    with pytest.raises(BadInput, match=message):
        load_config("CartPole-v1", settings)
