import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from mqrl.errors import BadInput
from mqrl.fleet import prepare, serving
from mqrl.fleet.location import RunLocation
from mqrl.run.actors import make_trainer
from mqrl.run.record import open_run
from mqrl.run.retry import Retrier
from mqrl.store import open_store
from mqrl.store.layout import RunStore
from tests.support.games import ALPHAZERO, DQN, TIC_TAC_TOE, game_record
from tests.support.probing import cartpole_probed
from tests.support.servers import wait_until
from tests.support.small_runs import multiagent_record


def record(place, on_probe=lambda: None, overrides=None, pause=lambda _: None, **options):
    def ask(*_):
        on_probe()
        return {**cartpole_probed(), "envs": 2}

    supervisor = SimpleNamespace(ask=ask, pause=pause)
    return prepare.prepare(place, "CartPole-v1", overrides or {}, supervisor, lambda: None, **options)[1]


def test_first_learners_that_start_together_share_one_record(tmp_path):
    place, together = RunLocation.of("run", None, tmp_path), threading.Barrier(4, timeout=60)
    with ThreadPoolExecutor(4) as pool:
        records = list(pool.map(lambda _: record(place, together.wait, unless_recorded=True), range(4)))
    records += [record(place, unless_recorded=True), open_run(place.store, "run")[1]]
    assert {(found.id, found.revision) for found in records} == {(records[0].id, 1)}
    assert len(place.store.keys("run/config")) == 1


def test_on_s3_a_first_learner_waits_for_a_slow_rival(s3_url, monkeypatch):
    place, write, rivals = RunLocation.of("run", None, s3_url), prepare.write_record, []
    waits = threading.Event()
    with ThreadPoolExecutor(1) as pool:

        def slowly(*args):
            monkeypatch.setattr(prepare, "write_record", write)
            rivals.append(pool.submit(record, place, pause=lambda s: s and waits.set(), unless_recorded=True))
            wait_until(lambda: waits.is_set() or rivals[0].done())
            write(*args)

        monkeypatch.setattr(prepare, "write_record", slowly)
        assert record(place, unless_recorded=True).id == rivals[0].result().id
    assert len(place.store.keys("run/")) == 1


def test_on_s3_the_claim_of_a_killed_command_is_passed_over(s3_url, monkeypatch):
    monkeypatch.setattr("mqrl.fleet.claims.ABANDONED_AFTER_S", 0.1)
    place = RunLocation.of("run", None, s3_url)
    place.store.put("run/claims/killed", b"")
    assert record(place).id == open_run(place.store, "run")[1].id
    assert not place.store.keys("run/claims/")


def test_on_s3_commands_that_name_no_run_get_one_each(s3_url, monkeypatch):
    place, together, free_name = RunLocation.of(None, None, s3_url), threading.Barrier(2), prepare.free_name

    def at_once(*args):
        if (name := free_name(*args)) == "cartpole":
            together.wait(60)
        return name

    monkeypatch.setattr(prepare, "free_name", at_once)
    with ThreadPoolExecutor(2) as pool:
        ids = {found.id for found in pool.map(lambda _: record(place, pause=time.sleep), range(2))}
    assert ids == {open_run(place.store, name)[1].id for name in ("cartpole", "cartpole-2")}


def test_a_replay_too_large_is_refused_unless_the_learner_may_be_elsewhere(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("mqrl.training.host.memory_bytes", lambda: 2e9)
    huge = {"algo.name": "dqn", "algo.replay_steps": 10**8}
    with pytest.raises(BadInput, match=r"Set algo\.replay_steps below"):
        record(RunLocation.of("run", None, tmp_path), overrides=huge)
    assert not list(tmp_path.iterdir())
    assert record(RunLocation.of("run", "redis://127.0.0.1:1", tmp_path), overrides=huge).revision == 1
    assert "Set algo.replay_steps below" in caplog.text


def test_settings_that_lose_the_race_are_refused_and_not_dropped(tmp_path):
    place = RunLocation.of("run", None, tmp_path)
    with pytest.raises(BadInput, match="has just recorded the run 'run' with other settings"):
        record(place, lambda: record(place), {"algo.lr": 0.5})


@pytest.mark.parametrize(
    ("variable", "target", "warns"),
    [("Acrobot-v1", "Acrobot-v1", True), (None, "Acrobot-v1", False), ("same.toml", "same.toml", False)],
)
def test_a_target_that_was_asked_for_is_not_ignored_in_silence(
    tmp_path, monkeypatch, caplog, variable, target, warns
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(serving, "supervise", lambda *_: None)
    if variable:
        monkeypatch.setenv("MQRL_TARGET", variable)
    (tmp_path / "same.toml").write_text('[env]\ntarget = "CartPole-v1"\n')
    record(RunLocation.of("run", None, "runs"))
    serving.serve(RunLocation.of(None, None, "runs"), "learner", default_target=target)
    assert ("is ignored, since the run 'run' exists and trains on CartPole-v1" in caplog.text) is warns


@pytest.mark.parametrize(
    "make",
    [
        lambda: game_record(TIC_TAC_TOE, ALPHAZERO),
        lambda: game_record(TIC_TAC_TOE, DQN),
        lambda: multiagent_record("Shifts", "maddpg"),
    ],
)
def test_a_replay_is_sized_as_its_learner_will_size_it(tmp_path, monkeypatch, make):
    run = make()
    needed = run.algorithm.replay_bytes(run.policies, run.schema)
    build = functools.partial(make_trainer, run, RunStore(open_store(tmp_path), "run"), Retrier())
    monkeypatch.setattr("mqrl.training.host.memory_bytes", lambda: needed)
    build()
    monkeypatch.setattr("mqrl.training.host.memory_bytes", lambda: needed - 1)
    with pytest.raises(BadInput, match="would take about"):
        build()
