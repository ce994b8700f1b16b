import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import mqrl
from mqrl.broker.lease import Lease
from mqrl.broker.versions import Version
from mqrl.evaluator import loop as evaluator
from mqrl.run.retry import Retrier
from mqrl.run.stored.epochs import current_epoch
from mqrl.run.stored.events import read_events
from mqrl.run.stored.retention import expired_bundles
from mqrl.run.worker import Outcome, open_job
from tests.support.runs import ENVS, always, record_run, store_version
from tests.support.servers import wait_until
from tests.support.small_envs import Rewarded

NOISE = [np.random.default_rng(2**30 + n).random() / 10 for n in range(10)]


@pytest.fixture
def job(tmp_path, redis_url, monkeypatch):
    # A real one would outlive the test, with the power to end the process.
    harmless = SimpleNamespace(watching=lambda **_: contextlib.nullcontext(), progress=lambda: None)
    monkeypatch.setattr(evaluator, "Watchdog", lambda *_: harmless)
    orders = {"store": str(tmp_path), "run": "run", "redis": redis_url, "overrides": {}, "worker": "judge"}
    return lambda: open_job("evaluator", orders, Retrier(), lambda: None)


@pytest.fixture
def publish(tmp_path, job, monkeypatch):
    """Plays the learner's part: publishes a version that always takes one action."""
    monkeypatch.setattr("mqrl.broker.lease.LEASE_S", 1000)
    settings = {"eval.every_s": 0.01, "publish.keep": 2, "collector.envs": 4}
    spaces = (Rewarded.observation_space, Rewarded.action_space)
    objects, record = record_run(tmp_path, "run", f"{ENVS}:Rewarded", *spaces, settings)
    lease = Lease.acquire(job().broker, "learner")

    def publish(number, action, update, gate="open"):
        bundle, _ = store_version(objects, number, always(record, action))
        summary = json.dumps({"trained_steps": 100 * update})
        lease.report({"gate": gate, "revision": 1, "summary": summary}, Version(bundle, update))

    return publish


def scores(objects):
    return [objects.read_json(bundle, "score") for bundle in objects.bundles("scores")]


def test_versions_are_scored_on_the_same_seeds_and_the_best_outlives_retention(job, publish, tmp_path):
    actions, work = [1, 2, 0, 1, 0], job()
    with ThreadPoolExecutor() as pool:
        ending = pool.submit(evaluator.run, work)
        try:
            for n, action in enumerate(actions, 1):
                publish(n, action, n, "finished" if n == len(actions) else "open")
                wait_until(lambda n=n: len(work.objects.bundles("scores")) == n or ending.done(), 100)
            assert ending.result(100) is Outcome.FINISHED
        finally:
            work.retrier.stop()
    objects = work.objects
    assert [score["returns"] for score in scores(objects)] == [[a + x for x in NOISE] for a in actions]
    assert [(row["step"], row["scalars"]["eval/return"]) for row in read_events(objects, "evaluator")] == [
        (100 * n, pytest.approx(action + np.mean(NOISE))) for n, action in enumerate(actions, 1)
    ]
    objects.remove(expired_bundles(objects, current_epoch(objects), work.config))
    assert [bundle.number for bundle in objects.bundles("versions")] == [4, 5]
    for version in ("best", 2):
        policy = mqrl.load("run", tmp_path, version)
        assert (policy.version, policy.act([0.0])[0]) == (2, 2)


def test_weights_published_again_after_a_resume_are_charted_once(job, publish):
    for number, update in ((1, 1), (500, 1), (501, 2)):
        publish(number, 0, update, "finished")
        evaluator.run(job())
    assert [row["step"] for row in read_events(job().objects, "evaluator")] == [100, 200]


def test_the_last_version_of_a_finished_run_is_scored_without_waiting(job, tmp_path, redis_url):
    settings = {"eval.enabled": False, "eval.every_s": 1000}
    where = {"run": "run", "store": tmp_path, "redis": redis_url}
    result = mqrl.train(f"{ENVS}:Rewarded", steps=5000, collectors=1, settings=settings, quiet=True, **where)
    assert evaluator.run(job()) is Outcome.FINISHED
    (score,) = scores(job().objects)
    assert (score["version"], score["steps"]) == (result.version, result.steps)
    assert score["returns"] == [2 + x for x in NOISE]
    assert mqrl.load("run", tmp_path, "best").version == result.version


@pytest.mark.usefixtures("publish")
def test_the_pause_grows_with_the_evaluators_age_up_to_ten_minutes(job, monkeypatch):
    now, times = [0.0], []

    def look(_):
        now[0] += 10
        version = SimpleNamespace(update=now[0]) if now[0] < 100_000 else None
        state = {"summary": json.dumps({"trained_steps": 0})}
        return SimpleNamespace(
            state=state, version=version, awaits_clone=False, finished=lambda _: version is None
        )

    monkeypatch.setattr(evaluator, "read_view", look)
    monkeypatch.setattr(evaluator, "time", SimpleNamespace(monotonic=lambda: now[0], process_time=lambda: 0))
    monkeypatch.setattr(evaluator.Evaluator, "_score", lambda *_, **__: times.append(now[0]) or True)
    monkeypatch.setattr(Retrier, "sleep", lambda *_: None)
    assert evaluator.run(job()) is Outcome.FINISHED
    for then, pause_s in zip(times, np.diff(times), strict=False):
        assert pause_s == pytest.approx(min(then / 100, 600), abs=10)
    assert times[-1] - times[-2] == 600
