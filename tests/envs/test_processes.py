"""Copies with a process each: their pace, their failures, and that they play what one process would."""

import sys
from collections import Counter

import numpy as np
import psutil
import pytest

from mqrl.acting.paced_rollout import EpisodeSample
from mqrl.errors import Crashed
from tests.support.servers import wait_until
from tests.support.small_runs import (
    assert_learner_agrees,
    assert_same_tensors,
    multiagent_run,
    small_run,
    steps_of,
)

APART = {"collector__vector": "process", "collector__envs": 3, "collector__segment_steps": 8}


@pytest.fixture
def paced(tmp_path):
    """Makes runs of `paced_envs`, and afterwards sees that no process of theirs is left."""
    before, runs = set(psutil.Process().children(recursive=True)), []

    def make(name="Clock", algo="ppo", kwargs=None, **settings):
        kwargs = {"folder": str(tmp_path), **(kwargs or {})}
        runs.append(small_run(f"tests.support.paced_envs:{name}", algo, kwargs, **APART | settings))
        return runs[-1]

    yield make
    for run in runs:
        run.close()
    assert set(psutil.Process().children(recursive=True)) <= before


def collect_until(run, enough):
    segments = []

    def collect():
        message = run.message()  # there is none if a copy is lost before any has stepped
        if failure := run.sampler().failure:
            raise failure
        return message and (segments.append(run.accept(message)) or enough(segments))

    wait_until(collect)
    return segments


def times_of(segments, copy):
    """The times that one copy saw before each of its steps."""
    seen = steps_of(segments, "obs.0")
    return seen[seen[:, 0] == copy, 1].tolist()


def episodes_of(segments):
    episodes = np.concatenate([segment["episodes"] for segment in segments])
    return episodes[episodes[:, 1] > 0]


@pytest.mark.parametrize(("fate", "steps_before"), [("stalls", 2), ("slow reset", 5)])
def test_a_stalled_copy_holds_up_no_other_and_loses_no_step(paced, tmp_path, fate, steps_before):
    run = paced(kwargs={"fate": fate}, env__info=["t"])
    segments = collect_until(
        run, lambda got: len(times_of(got, 0)) == steps_before and len(times_of(got, 1)) > 50
    )
    wait_until(lambda: run.envs().census() == (3, 1))
    (tmp_path / "go").touch()
    segments += collect_until(run, lambda got: len(times_of(got, 0)) > 10)
    for copy in range(3):
        times = times_of(segments, copy)
        assert times == [n % 5 for n in range(len(times))]
    assert {*map(tuple, episodes_of(segments))} == {(15, 5)}
    rewards = steps_of(segments, "reward")
    assert sum(segment["info"] for segment in segments).tolist() == [[rewards.sum(), len(rewards)]]


@pytest.mark.parametrize(
    ("fate", "said"),
    [("raises", "RuntimeError: the solver diverged"), ("dies", "SIGKILL"), ("hangs", "step_timeout_s")],
)
def test_a_copy_that_fails_is_replaced_alone_and_n_step_returns_stay_right(
    paced, tmp_path, caplog, fate, said
):
    timeout_s = 1.0 if fate == "hangs" else 300
    run = paced("Clock", "dqn", {"fate": fate}, algo__gamma=0.5, collector__step_timeout_s=timeout_s)
    segments = collect_until(run, lambda got: len(times_of(got, 0)) >= 9)
    assert times_of(segments, 0)[:9] == [0, 1, 0, 1, 2, 3, 4, 0, 1]
    assert (times := times_of(segments, 1)) == [n % 5 for n in range(len(times))]
    assert [said in message for message in caplog.messages] == [True]
    assert (tmp_path / "closed-0-at-3").exists() == (fate == "raises")
    for pid in map(int, (tmp_path / "met").read_text().split()):
        wait_until(lambda pid=pid: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")
    run.trainer.remember([*segments[:20], *segments[20:][-20:]])
    batch = run.remembered()
    (copy, now), (same_copy, then) = batch.obs[0].T.numpy(), batch.next_obs[0].T.numpy()
    assert (copy == same_copy).all()
    assert {*(then - now)} == {1, 2, 3}
    np.testing.assert_allclose(batch.discount, 0.5 ** (then - now))
    np.testing.assert_allclose(batch.reward, sum((now + k + 1) * 0.5**k * (now + k < then) for k in range(3)))


def test_a_replay_continues_each_column_into_its_next_segment_and_keeps_no_padding(paced, tmp_path):
    run = paced("Clock", "dqn", {"fate": "stalls"}, collector__segment_steps=2)
    segments = collect_until(run, lambda got: len(times_of(got, 0)) == 2 and len(got) > 8)
    (tmp_path / "go").touch()
    segments += collect_until(run, lambda got: all(len(times_of(got, copy)) > 6 for copy in range(3)))
    run.trainer.remember(segments)
    batch = run.remembered()
    (copies, now), then = batch.obs[0].T.numpy(), batch.next_obs[0][:, 1].numpy()
    for copy in range(3):  # but for its last two steps, whose successors are yet to come
        assert (then == np.minimum(now + 3, 5))[copies == copy][:-2].all()
    closing = sum(segment["valid"].any(axis=0).sum() + len(segment["final.0"]) for segment in segments)
    assert run.trainer.replay.head <= len(now) + closing


def test_copies_that_get_no_licence_keep_none_of_the_others_from_collecting_or_scoring(paced, caplog):
    run = paced(kwargs={"licences": 1})
    collect_until(run, lambda got: len(episodes_of(got)) > 3 and run.envs().failures(2) > 1)
    assert run.envs().census()[0] == 1
    assert len(caplog.messages) == 1
    assert run.score(4) == 15


def test_an_error_that_every_try_meets_ends_the_scoring_with_its_traceback(paced):
    run = paced(kwargs={"fate": "always raises"})
    run.collect()
    with pytest.raises(Crashed, match=r"(?s)paced_envs.py.*the solver diverged"):
        run.score(3)


def test_quick_copies_do_not_crowd_a_slow_one_out_of_the_mean_and_every_episode_is_counted(paced):
    run = paced("Tortoise")
    segments = collect_until(run, lambda got: len(episodes_of(got)) >= 60)
    assert episodes_of(segments)[-30:, 0].mean() == pytest.approx(2 / 3, abs=0.04)
    counted = sum(len(segment["episodes"]) for segment in segments)
    assert run.sampler().episodes - 12 <= counted <= run.sampler().episodes
    run.update(*segments)
    summary = run.learner._progress.summary()
    assert (summary["episodes"], summary["return_mean"]) == (counted, episodes_of(segments)[-100:, 0].mean())


def test_the_sample_of_episodes_is_fair_from_the_start_when_short_ones_end_first():
    rng, firsts = np.random.default_rng(0), []
    for _ in range(200):
        sample, taken = EpisodeSample(8), []
        lengths = rng.choice([1, 100], 8)
        ends = lengths.copy()
        for copy in range(8):
            sample.start(copy)
        while len(taken) < 40:
            sample.finish(copy := ends.argmin(), lengths[copy])
            sample.start(copy)
            lengths[copy] = rng.choice([1, 100])
            ends[copy] += lengths[copy]
            taken += filter(None, sample.take(100))
        firsts.append([np.mean(taken[:8]), np.mean(taken[:40])])
    assert np.mean(firsts, axis=0) == pytest.approx([50.5, 50.5], rel=0.06)


def test_each_copy_has_its_own_of_what_the_users_file_makes_on_import(paced):
    run = paced("Draws")
    del sys.modules["tests.support.paced_envs"]  # as in a collector, which never imports it
    (seen,), _ = run.envs().reset(0)
    assert len({*seen.ravel()}) == 6


def test_memory_goes_on_from_segment_to_segment_in_each_copys_own_column(paced):
    run = paced(network__memory="gru")
    segments = collect_until(run, lambda got: all(len(times_of(got, copy)) > 20 for copy in range(3)))
    assert any(segment["state"].any() for segment in segments)
    assert_learner_agrees(run, *segments)


@pytest.mark.parametrize(("observation", "action"), [("nested", "nested"), ("3x48x64", "two")])
def test_in_lockstep_processes_make_the_very_segments_and_scores_of_one_process(observation, action):
    spaces, found = {"observation": observation, "action": action, "length": 5}, []
    for vector in ("python", "process"):
        settings = APART | {"collector__vector": vector, "staleness__lockstep": True, "collector__count": 1}
        run = small_run("Strict", "ppo", spaces, **settings)
        found.append({**run.collect(), "score": run.score(4)})
    run.close()
    assert_same_tensors(*found)


@pytest.mark.parametrize(("env", "algo"), [("Venture", "ppo"), ("Venture", "maddpg")])
def test_several_agents_train_and_score_in_processes_and_outlive_a_killed_copy(env, algo):
    run, together = multiagent_run(env, algo, **APART), multiagent_run(env, algo, collector__envs=3)
    assert run.score(4) == together.score(4)
    before = set(psutil.Process().children(recursive=True))
    run.train(2)
    wait_until(lambda: run.collect() and run.envs().processes.census()[0] == 3)
    started = set(psutil.Process().children(recursive=True)) - before
    victim = next(process for process in started if not process.children())
    victim.kill()
    wait_until(lambda: run.train(1) and run.envs().last_failure() and run.envs().processes.census()[0] == 3)
    assert Counter(process.is_running() for process in started) == {True: 3, False: 1}
    assert run.learner._progress.episodes > 0
    run.close()
    assert not any(process.is_running() for process in started)
