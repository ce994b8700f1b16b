"""Which version is `best`, on which variant, and whether by greedy or by sampled play."""

import contextlib
import logging
from types import SimpleNamespace

import numpy as np
import pytest

import mqrl
from mqrl.broker.versions import Version
from mqrl.evaluator import loop as evaluator
from mqrl.evaluator.scoring import Scorer
from mqrl.run.reports.status import read_status
from mqrl.run.retry import Retrier
from mqrl.run.stored.best import best, make_best
from mqrl.run.stored.events import read_events
from mqrl.run.stored.versions import read_version
from mqrl.run.worker import open_job
from tests.support.metric_envs import Lock
from tests.support.runs import always, random_weights, record_run, store_version


@pytest.fixture
def judge(tmp_path, redis_url, monkeypatch):
    """Makes a run on `Lock` and its evaluator, to which a test hands one version at a time."""
    harmless = SimpleNamespace(watching=lambda **_: contextlib.nullcontext(), progress=lambda: None)
    monkeypatch.setattr(evaluator, "Watchdog", lambda *_: harmless)
    plays, score = [], Scorer.score
    monkeypatch.setattr(
        Scorer, "score", lambda *args, sample=False: plays.append(sample) or score(*args, sample=sample)
    )

    def make(settings):
        spaces = Lock.observation_space, Lock.action_space
        objects, record = record_run(tmp_path, "lock", "tests.support.metric_envs:Lock", *spaces, settings)
        request = {"store": str(tmp_path), "run": "lock", "redis": redis_url, "overrides": {}, "worker": "w"}
        heartbeat = SimpleNamespace(member=SimpleNamespace(slot=0))
        role = evaluator.Evaluator(open_job("evaluator", request, Retrier(), bool), heartbeat, resources)
        even = {name: np.zeros_like(array) for name, array in random_weights(record).items()}

        def hand_in(number, action, trained, last=False):
            """The version always takes `action`, or with None, has no preference. Returns how it played."""
            bundle, _ = store_version(objects, number, even if action is None else always(record, action))
            summary = {"trained_steps": number, "return_mean": trained}
            plays.clear()
            assert role._score(Version(bundle, number), summary, is_last=last)
            return ["sampled" if sample else "greedy" for sample in plays]

        return objects, record, hand_in

    with contextlib.ExitStack() as resources:
        yield make


def test_where_greedy_play_is_far_worse_sampled_play_picks_the_best_and_all_say_so(judge, cli, tmp_path):
    objects, record, hand_in = judge({})
    assert hand_in(1, None, 0.9) == ["greedy", "sampled"]
    assert hand_in(2, 0, 0.0) == ["greedy"]
    assert best(objects)[0].number == 1
    charted = {"eval/return": 0, "eval/sampled/return": 1, "eval/sampled/success": 1}
    assert next(read_events(objects, "evaluator"))["scalars"] == charted
    status = read_status(objects, record, None)
    assert [status[f"best_{key}"] for key in ("mean", "info", "greedy_mean")] == [1, {"success": 1}, 0]
    assert "and 0 with greedy ones. Ship it with sampled" in cli("status", "--store", tmp_path).out
    assert "sampled 1" in cli("versions", "--store", tmp_path).out

    report = mqrl.evaluate("lock", tmp_path, "best")
    assert (report.mean, report.sampled) == (0, {"mean": 1, "info": {"success": 1}})
    assert "With sampled actions it scores 1 (success 1).\nShip it with sampled actions" in str(report)


def test_sampled_play_is_not_paid_for_where_greedy_play_is_fine_and_seldom_where_it_is_no_help(judge):
    objects, _, hand_in = judge({"env.kwargs": {"keys": 1, "prize": 5}, "eval.kwargs.prize": 2})
    assert hand_in(1, 0, 2.2) == hand_in(2, 0, None, last=True) == ["greedy"]
    played = [len(hand_in(n, 0, 5.0, last=n == 10)) for n in range(3, 11)]  # the variant pays less
    assert played == [2, 1, 1, 1, 1, 2, 1, 2]
    assert (best(objects)[1]["mean"], "greedy_mean" in best(objects)[1]) == (2, False)


@pytest.mark.parametrize(("metric", "winner"), [("return", 2), ("-cost", 1), ("success", 2), ("-length", 2)])
def test_the_metric_picks_the_best_and_the_return_breaks_a_tie(judge, metric, winner):
    settings = {"env.kwargs": {"keys": 1, "tip": 1}, "env.episode_info.cost": "last", "eval.metric": metric}
    objects, _, hand_in = judge(settings)
    for number, action in ((1, 0), (2, 2), (3, 1)):
        hand_in(number, action, None)
    assert best(objects)[0].number == winner
    make_best(objects, *read_version(objects, 3))
    hand_in(4, 1, None)
    assert best(objects)[0].number == 3
    hand_in(5, {1: 0, 2: 2}[winner], None)
    assert best(objects)[0].number == 5


def test_a_version_that_meets_a_judged_target_is_best_whatever_its_metric(judge):
    settings = {"env.kwargs": {"keys": 1, "tip": 1}, "env.episode_info.cost": "last", "eval.metric": "-cost"}
    objects, _, hand_in = judge(settings | {"algo.name": "ars", "stop.target_return": 3, "eval.episodes": 20})
    assert [hand_in(n + 1, n, 9.0) and best(objects)[0].number for n in range(3)] == [1, 1, 3]


def test_a_metric_that_no_episode_gives_is_named_once(judge, caplog):
    objects, _, hand_in = judge(
        {"env.kwargs": {"keys": 1, "tip": 1}, "env.episode_info.cots": "last", "eval.metric": "cots"}
    )
    with caplog.at_level(logging.WARNING):
        hand_in(1, 2, None), hand_in(2, 1, None)
    assert (best(objects)[0].number, caplog.text.count("'cots'")) == (1, 1)
