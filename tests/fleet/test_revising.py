"""What a resume, or `mqrl init`, does to a run's settings."""

import logging
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mqrl.config.tables import differences
from mqrl.errors import BadInput
from mqrl.fleet import prepare
from mqrl.fleet.location import RunLocation
from mqrl.run import configure as loading
from mqrl.run.configure import load_config
from mqrl.run.record import open_run, write_record
from mqrl.run.stored.versions import load_version
from tests.support.probing import cartpole_probed
from tests.support.shell import NO_EVALUATOR, SMALL, settings

HEAD = 'env.target = "Plain-v0"\n'
DECAY = {"kind": "linear", "start": 1e-3}


class Run:
    """Commands on one run, with a probe that answers at once and a checkpoint that the test makes up."""

    def __init__(self, folder, monkeypatch):
        self.file, self.place = folder / "run.toml", RunLocation.of("run", None, folder / "runs")
        self.summary = None
        monkeypatch.setattr(prepare, "newest_state", lambda _: self.summary and {"summary": self.summary})

    def __call__(self, text=None, overrides=None, training=True):
        """`text` is the config file's; with none, the command has no target."""
        if text is not None:
            self.file.write_text(HEAD + text)
        found = cartpole_probed()
        supervisor = SimpleNamespace(
            ask=lambda _, orders: {**found, "envs": orders["config"]["collector"]["envs"]},
            pause=lambda _: None,
        )
        target = None if text is None else str(self.file)
        return prepare.prepare(
            self.place, target, overrides or {}, supervisor, lambda: None, training=training
        )[1]

    def has_trained(self, steps, state="finished"):
        revision = open_run(self.place.store, "run")[1].revision
        self.summary = {"state": state, "revision": revision, "trained_steps": steps}

    def make_older(self):
        objects, record = open_run(self.place.store, "run")
        write_record(objects, replace(record, revision=record.revision + 1, origins={}, code=None))


@pytest.fixture
def run(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "mqrl")
    return Run(tmp_path, monkeypatch)


def changes(before, after):
    return differences(before.config.table(), after.config.table())


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("algo.gamma = 0.5\nseed = 3", "seed = 3"),
        ("env.kwargs = { wind = 2, 'a.b' = 1, physics = { g = 1 } }", "env.kwargs.wind = 2"),
        ("env.wrappers = ['ClipAction']", ""),
        ("algo.lr = { kind = 'cosine', start = 1, end = 0.5, steps = 9 }", ""),
        ("algo.lr = { kind = 'cosine', start = 1, end = 0.5, steps = 9 }", "algo.lr = { start = 1 }"),
        ("algo.lr = { kind = 'cosine', start = 1, end = 0.5, steps = 9 }", "algo.lr = 0.25"),
        (
            "algo.lr = { kind = 'linear', start = 1, end = 0.5, steps = 9 }",
            "algo.lr = { kind = 'linear', start = 1, steps = 9 }",
        ),
        ("algo.name = 'impala'\nstaleness.max_lag = 77\ncollector.count = 2", "algo.name = 'impala'"),
        ("algo.name = 'dqn'\nalgo.importance_exponent = 1\nstop.minutes = 5", "algo.name = 'dqn'"),
        (
            "[algo]\nname = 'dqn'\nimportance_exponent = { kind = 'linear', start = 1, end = 2, steps = 9 }",
            "[algo]\nname = 'dqn'\nimportance_exponent = { kind = 'linear', start = 1, steps = 9 }",
        ),
    ],
)
@pytest.mark.parametrize("training", [True, False], ids=["train", "init"])
def test_after_a_line_is_deleted_the_file_describes_the_run(run, before, after, training):
    run(before)
    assert run(after, training=training).config == load_config(str(run.file), {})


def test_a_deleted_line_is_listed_and_goes_back_to_the_default_of_the_runs_own_day(
    run, tmp_path, monkeypatch, caplog
):
    (presets := tmp_path / "presets").mkdir()
    monkeypatch.setattr(loading, "PRESETS", presets)
    preset = 'match = ["Plain-v0"]\nall.algo = {{ gamma = {0}, gae_lambda = {0} }}'
    (presets / "plain.toml").write_text(preset.format(0.7))
    first = run("algo.gamma = 0.5\nalgo.epochs = 7", {"algo.epochs": 9, "seed": 5})
    (presets / "plain.toml").write_text(preset.format(0.8))
    run(overrides={"eval.episodes": 3})

    assert changes(first, run("")) == {"algo.gamma": "0.5 -> 0.7", "eval.episodes": "10 -> 3"}
    assert "Settings changed for this run:\n  algo.gamma: 0.5 -> 0.7\n" in caplog.text


def test_a_deleted_line_that_cannot_change_is_refused(run):
    run("network.hidden = [4]")
    with pytest.raises(
        BadInput, match=r"cannot change once a run is recorded:\n  network.hidden: \[4\] -> \[64, 64\]"
    ):
        run("")


def test_an_older_record_keeps_what_is_unmentioned_and_follows_its_file_from_then_on(run):
    first = run("algo.gamma = 0.5\nseed = 3")
    run.make_older()
    assert changes(first, run("seed = 3")) == {}
    assert changes(first, run("")) == {"seed": "3 -> 0"}


@pytest.mark.parametrize("text", [None, "seed = 3"], ids=["no target", "target"])
def test_init_changes_only_the_setting_that_it_is_given(run, text):
    first = run("seed = 3", {"stop.minutes": 1.3, "stop.target_return": 5})
    run.has_trained(100, "running")
    second = run(text, {"algo.lr": 0.5}, training=False)
    decay = {"kind": "linear", "start": 1e-3, "end": 1e-4, "steps": 1_000_000}
    assert changes(first, second) == {"algo.lr": f"{decay} -> 0.5"}
    assert changes(second, first) == {"algo.lr": f"0.5 -> {decay}"}
    third = run(text, {"stop.steps": 500}, training=False)
    assert changes(second, third) == {"stop.steps": "none -> 500"}
    assert second.clock_from == third.clock_from == first.revision
    assert run(text, {"stop.minutes": 1.3}, training=False).clock_from == 0


def test_new_limits_replace_those_that_a_run_has_finished_under(run):
    run("", {"stop.target_return": 5})
    run.has_trained(100)
    assert run("", {"stop.steps": 500}, training=False).config.stop.target_return is None
    run.has_trained(500)
    assert run("", training=False).config.stop.steps is None


def test_a_resume_with_no_target_keeps_its_limits_unless_it_names_one(run):
    first = run("stop.steps = 500", {"stop.minutes": 2})
    assert changes(first, run()) == {}
    changed = changes(first, run(overrides={"stop.steps": 900}))
    assert changed.keys() == {"stop.steps", "stop.minutes", "algo.lr.steps"}
    assert run(overrides={"stop.steps": "none"}).config.stop.steps is None
    run(overrides={"stop.steps": 900})
    assert run("").config.stop.steps is None


@pytest.mark.parametrize("older", [False, True])
def test_a_decay_to_zero_is_stretched_over_more_steps(run, caplog, older):
    run("", {"algo.lr": DECAY, "stop.steps": 1000})
    if older:
        run.make_older()
    run.has_trained(1024)
    assert run("", {"algo.lr": DECAY, "stop.steps": 4000}).config.algo.lr.at(1000) == pytest.approx(7.5e-4)
    assert "algo.lr.steps: 1000 -> 4000" in caplog.text


@pytest.mark.parametrize(("limit", "length"), [({"stop.steps": 4000}, 4000), ({"stop.minutes": 5}, 10**6)])
def test_a_default_decay_is_stretched_over_a_longer_run(run, limit, length):
    assert run("", {"stop.steps": 1000}).config.algo.lr.steps == 1000
    run.has_trained(1024)
    assert run("", limit).config.algo.lr.steps == length


def test_an_older_runs_own_decay_is_not_taken_for_a_default_one(run):
    run("", {"algo.lr": {"kind": "linear", "start": 1e-3, "end": 1e-4}, "stop.steps": 1000})
    run.make_older()
    assert run("", {"stop.steps": 4000}).config.algo.lr.steps == 1000


@pytest.mark.parametrize(
    ("rate", "limit"),
    [
        (DECAY, {"stop.minutes": 5}),
        ({**DECAY, "steps": 1000}, {"stop.steps": 4000}),
        ({"kind": "piecewise", "points": [[0, 1e-3], [1000, 0], [2000, 0]]}, {"stop.steps": 4000}),
    ],
)
def test_a_run_that_would_go_on_at_a_rate_of_zero_is_refused(run, rate, limit):
    run("", {"algo.lr": rate, "stop.steps": 1000})
    run.has_trained(1024)
    with pytest.raises(BadInput, match=r"algo.lr has been 0 since 1,000 steps.*--set algo.lr=1e-4"):
        run("", limit)
    assert run("", {"stop.steps": 1000}).revision == 2  # the same command again trains nothing
    assert run("", {**limit, "algo.lr": 1e-4}).config.algo.lr.at(2000) == 1e-4


def test_a_new_run_that_outlasts_its_decay_to_zero_is_told_so(run, caplog):
    run("", {"algo.lr": {**DECAY, "steps": 1000}, "stop.steps": 4000})
    assert "algo.lr falls to 0 at 1,000 steps" in caplog.text


def test_numpys_values_tuples_and_paths_are_settings_like_any_other():
    given = {"algo.lr": np.float32(1e-3), "seed": np.int64(7), "network.hidden": np.array([8, 4])}
    given |= {"eval.enabled": np.False_, "env.kwargs": {"size": (np.uint8(2), 3), "map": Path("a/b")}}
    plain = {"algo.lr": 1e-3, "seed": 7, "network.hidden": [8, 4]}
    plain |= {"eval.enabled": False, "env.kwargs": {"size": [2, 3], "map": "a/b"}}
    assert load_config("Plain-v0", given) == load_config("Plain-v0", plain)
    with pytest.raises(BadInput, match="cannot be stored"):
        load_config("Plain-v0", {"algo.lr": np.float32("nan")})


@pytest.mark.slow
def test_a_run_resumes_by_its_name_alone_and_first_does_the_rollback_that_was_ordered(shell):
    first = shell.run(
        "train", "CartPole-v1", *SMALL, *NO_EVALUATOR, "--run", "r", "--steps", 128, "--json"
    ).json
    shell.run("versions", "rollback", 0, "--yes")
    again = shell.run("train", "--run", "r", "--json")

    assert "Rolled back to version 0" in again.err
    assert (again.json["state"], again.json["steps"]["consumed"]) == ("finished", first["steps"]["consumed"])
    objects = shell.open()[0]
    latest, untrained, trained = (load_version(objects, v)[1] for v in ("latest", 0, first["version"]))
    np.testing.assert_array_equal(latest["policy.weight"], untrained["policy.weight"])
    assert not np.array_equal(latest["policy.weight"], trained["policy.weight"])


def test_train_says_what_it_needs_when_it_has_neither_a_target_nor_a_run(shell):
    assert "Give a TARGET, such as CartPole-v1, or --run NAME" in shell.run("train", status=2).err
    assert "A new run needs a TARGET" in shell.run("train", "--run", "new", status=2).err


def test_weights_go_only_to_an_algorithm_with_the_same_kind_of_network(shell):
    shell.run("train", "Pendulum-v1", *SMALL, *NO_EVALUATOR, "--run", "first", "--steps", 64)
    start = ("Pendulum-v1", *settings("start.run=first"))
    refusal = shell.run("init", *start, "--algo", "sac", status=2).err
    assert "The weights of 'first' are ppo's, and sac has another kind of network" in refusal
    assert "It can start from those of sac." in refusal
    assert "Starting from version" in shell.run("init", *start, "--algo", "impala").err


def test_a_dropped_schedule_goes_back_to_a_default_decay_as_long_as_the_first_run(run):
    head = 'algo.name = "dqn"\n'
    run(head + "algo.importance_exponent = 0.5", {"stop.steps": 5000})
    schedule = run(head, {"stop.steps": 9000}).config.algo.importance_exponent
    assert (schedule.kind, schedule.steps) == ("linear", 5000)
