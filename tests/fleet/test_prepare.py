import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from mqrl.errors import BadInput
from mqrl.fleet import launch, prepare
from mqrl.fleet.place import Place
from mqrl.run.record import open_run
from tests.run.rig import _cartpole


def record(place, on_probe=lambda: None, overrides=None, **options):
    def ask(*_):
        on_probe()
        return {"spaces": _cartpole()[0].to_json(), "envs": 2, "weights": 0}

    supervisor = SimpleNamespace(ask=ask, pause=lambda _: None)
    return prepare.prepare(place, "CartPole-v1", overrides or {}, supervisor, lambda: None, **options)[1]


def test_first_learners_that_start_together_share_one_record(tmp_path):
    place, together = Place.of("run", None, tmp_path), threading.Barrier(4, timeout=60)
    with ThreadPoolExecutor(4) as pool:
        records = list(pool.map(lambda _: record(place, together.wait, unless_recorded=True), range(4)))
    records += [record(place, unless_recorded=True), open_run(place.store, "run")[1]]
    assert {(found.id, found.revision) for found in records} == {(records[0].id, 1)}
    assert len(place.store.keys("run/config")) == 1


def test_on_s3_two_who_both_write_agree_afterwards(s3_url, monkeypatch):
    place, together, write = (
        Place.of("run", None, s3_url),
        threading.Barrier(2, timeout=60),
        prepare.write_record,
    )
    monkeypatch.setattr(
        prepare, "write_record", lambda *args: (together.wait(), write(*args), together.wait())
    )
    with ThreadPoolExecutor(2) as pool:
        ids = {found.id for found in pool.map(lambda _: record(place), range(2))}
    assert ids == {open_run(place.store, "run")[1].id}


def test_settings_that_lose_the_race_are_refused_and_not_dropped(tmp_path):
    place = Place.of("run", None, tmp_path)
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
    monkeypatch.setattr(launch, "_supervise", lambda *_: None)
    if variable:
        monkeypatch.setenv("MQRL_TARGET", variable)
    (tmp_path / "same.toml").write_text('[env]\ntarget = "CartPole-v1"\n')
    record(Place.of("run", None, "runs"))
    launch.serve(Place.of(None, None, "runs"), "learner", default_target=target)
    assert ("is ignored, since the run 'run' exists and trains on CartPole-v1" in caplog.text) is warns
