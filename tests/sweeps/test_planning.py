"""A sweep's file, and the plan that its first command makes of it."""

import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from mqrl.algorithms import BUILT_IN, built_in
from mqrl.config.imports import SourceFile
from mqrl.errors import BadInput
from mqrl.fleet.claims import free_name
from mqrl.fleet.location import RunLocation
from mqrl.run.configure import load_config
from mqrl.run.record import write_record
from mqrl.store import open_store
from mqrl.sweeps import planning
from mqrl.sweeps.file import read_sweep_file
from tests.support.paying_env import Pays
from tests.support.runs import record_run
from tests.support.sweeps import finished_sweep, stored_sweep

POLE = 'env.target = "CartPole-v1"\nstop.steps = 1000\n'


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Records a sweep. The probe is left out, as it costs a process; the tests of the command have it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(planning, "probe_and_choose", lambda asked, _: (asked, None))

    def record(sweep, config=f'{POLE}algo.name = "ppo"\n'):
        Path("s.toml").write_text(f"{config}[sweep]\n{sweep}")
        file = read_sweep_file("s.toml", {})
        stored = planning.open_sweep(RunLocation.of("s", None, "runs"), file)[0]
        return stored.plan, planning.trials_in(stored, file)

    return record


def test_a_range_takes_the_type_of_its_setting_however_it_is_written(plan):
    space = plan(
        "[sweep.space]\n"
        "algo.gae_lambda = { low = 0, high = 1 }\n"
        '"algo.batch_steps" = { low = 1e3, high = "1e4", log = true }\n'
        "env.kwargs = { size = { low = 3, high = 9 }, wind = { low = 0.0, high = 2 }, low = [1, 2, 1] }"
    )[0].space
    assert {key: repr(list(own.values())) for key, own in space.items()} == {
        "algo.batch_steps": "[1000, 10000, True]",
        "algo.gae_lambda": "[0.0, 1.0, False]",
        "env.kwargs.low": "[[1, 2]]",
        "env.kwargs.size": "[3, 9, False]",
        "env.kwargs.wind": "[0.0, 2.0, False]",
    }


@pytest.mark.parametrize(
    ("sweep", "keys", "trials"),
    [
        ("seeds = 3", 0, 3),
        ("seeds = 3\ntrials = 4", len(built_in("ppo").search_space), 12),
        ("seeds = 3\ntrials = 1", 0, 3),
        ("trials = 1", len(built_in("ppo").search_space), 1),
        ("trials = 4\n[sweep.space]", len(built_in("ppo").search_space), 4),
        ("trials = 12\nspace.algo.epochs = [2, 4]", 1, 2),
        ("", len(built_in("ppo").search_space), 20),
        ('method = "Grid"\nspace = { algo.epochs = { low = 1, high = 3 }, algo.lr = [-1, 1e-3] }', 2, 6),
    ],
)
def test_the_table_says_what_is_searched_and_in_how_many_trials(plan, sweep, keys, trials):
    made, count = plan(sweep)
    assert (len(made.space), count) == (keys, trials)


def test_the_algorithms_space_leaves_alone_what_the_file_sets(plan):
    made = plan("trials = 5", f'{POLE}algo = {{ name = "dqn", lr.start = 1e-3 }}\n')[0]
    assert made.space.keys() == built_in("dqn").search_space.keys() - {"algo.lr"}
    assert made.curves == "evaluator"


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_end_of_an_algorithms_space_is_a_valid_config(name):
    for end in (0, -1):
        space = built_in(name).search_space
        ends = {key: (own.get("choices") or [own["low"], own["high"]])[end] for key, own in space.items()}
        settings = load_config("Own-v0", {"algo.name": name, **ends}).table()["algo"]
        assert [type(settings[key.removeprefix("algo.")]) for key in ends] == list(map(type, ends.values()))


@pytest.mark.parametrize(
    ("sweep", "complaint"),
    [
        ("trails = 3", "Did you mean 'sweep.trials'"),
        ("trials = 1e6", "sweep.trials.*10000"),
        ('method = "bayes"', "Choose from: tpe"),
        ('method = "grid"', "A grid needs a space"),
        ('method = "grid"\nspace.algo.lr = { low = 0.1, high = 0.2 }', "range of algo.lr"),
        ('method = "grid"\nspace.algo.batch_steps = { low = 1, high = 1e6 }', "over the limit"),
        ("space.algo.lrr = [0.1, 0.2]", "Did you mean 'algo.lr'"),
        ("space.algo.lr = [-1, -2]", "algo.lr = -"),
        ("space.algo.lr = { min = 1, high = 2 }", "no setting 'sweep.space.algo.lr.min'"),
        ("space.algo.lr = { low = 2, high = 1 }", "not below"),
        ("space.algo.lr = { low = 0, high = 1, log = true }", "above 0"),
        ("space.algo.lr = { choices = [] }", "one choice or more"),
        ("space.algo.lr = [nan]", "finite"),
        ('space."algo.lr" = 0.1', "no range and no list"),
        ('space.eval.metric = ["length"]', "cannot be compared"),
        ("seeds = 2\nspace.seed = [1, 2]", "Remove one"),
        ('space.stop.steps = ["none"]', "need a limit"),
        ('seeds = 2\n[learner]\ndevice = "cuda"', "has no GPU"),
    ],
)
def test_a_mistake_that_every_trial_would_meet_is_refused_and_records_nothing(plan, sweep, complaint):
    with pytest.raises(BadInput, match=complaint):
        plan(sweep)
    assert not Path("runs").exists()


def test_a_sweep_may_grow_but_not_change(plan):
    assert plan("trials = 4\nspace.algo.lr = { low = 1e-4, high = 1e-2 }")[1] == 4
    assert plan('parallel = 2\ntrials = 9\n# more\nspace."algo.lr" = { high = 0.01, low = 0.0001 }')[1] == 9
    with pytest.raises(BadInput, match=r"sweep.space.algo.lr.high: 0.01 -> 0.1\n"):
        plan("trials = 4\nspace.algo.lr = { low = 1e-4, high = 1e-1 }")


def test_a_file_that_mqrl_config_has_spelt_out_is_the_same_sweep_again(plan):
    config = f'{POLE}algo = {{ name = "dqn", hindsight = "auto" }}\n'
    assert plan("seeds = 2", config) == plan("seeds = 2", config)


def test_a_key_in_quotes_is_no_other_than_the_one_that_is_searched(tmp_path):
    (file := tmp_path / "s.toml").write_text(f'algo.name = "ppo"\n"algo.lr" = 0.5\n{POLE}')
    assert read_sweep_file(str(file), {}).config({"algo.lr": 0.1}) == {
        "algo": {"name": "ppo", "lr": 0.1},
        **tomllib.loads(POLE),
    }


@pytest.mark.parametrize("other", ["s-2", "s"])
def test_no_sweep_is_named_like_a_trial_of_another(plan, other):
    stored_sweep("runs", name=other)
    Path("s.toml").write_text(POLE)
    location = RunLocation.of("s" if other == "s-2" else "s-2", None, "runs")
    with pytest.raises(BadInput, match="'s-2' would also name a trial of 's'"):
        planning.open_sweep(location, read_sweep_file("s.toml", {}))


def test_a_run_takes_no_name_from_a_sweep(cli):
    stored_sweep("runs", name="cartpole")
    assert "is the name of a sweep" in cli("init", "CartPole-v1", "--run", "cartpole").err
    assert free_name(open_store("runs"), "CartPole-v1") == "cartpole-run"


def test_a_sweep_takes_no_name_from_a_run(plan):
    record_run("runs", "s-2", "Own-v0", Pays.observation_space, Pays.action_space)
    with pytest.raises(BadInput, match="has a run 's-2'"):
        plan("seeds = 3")


def test_only_a_search_needs_optuna(plan, monkeypatch):
    monkeypatch.setattr(planning, "is_installed", lambda package: False)
    with pytest.raises(BadInput, match=r"pip install '.\[optuna\]'"):
        plan("trials = 3")
    assert plan("seeds = 3")[1] == 3


def test_a_finished_sweep_prints_its_winner_again_and_other_commands_leave_its_table_out(cli):
    finished_sweep("runs", Path("rates.toml"))
    ended = cli("sweep", "rates.toml")
    assert tomllib.loads(ended.out) == {"env": {"target": "CartPole-v1"}, "algo": {"lr": 1e-3}}
    assert "280 on 30 fresh episodes" in ended.out
    assert load_config("rates.toml", {}) == load_config("CartPole-v1", {})
    assert "is a sweep. Name one of its trials" in cli("status", "--run", "rates").err


def test_options_are_numbers_however_they_are_typed_and_none_is_silently_searched_over(cli):
    finished_sweep("runs", Path("rates.toml"), {"stop.steps": 1000})
    for steps in ("1000", "1e3"):
        assert tomllib.loads(cli("sweep", "rates.toml", "--steps", steps).out)["stop"] == {"steps": 1000}
    assert "An option sets algo.lr" in cli("sweep", "rates.toml", "--set", "algo.lr=0.1").err
    Path("rates.toml").rename("rates (1).toml")
    assert "Without --run" in cli("sweep", "rates (1).toml").err


def test_the_winner_is_not_scored_on_an_edited_environment(cli):
    store = finished_sweep("runs", Path("rates.toml")).store
    store.delete(store.keys("rates/sweep/rescores/"))
    objects, record = record_run("runs", "rates-1", "Own-v0", Pays.observation_space, Pays.action_space)
    (code := Path("own.py").absolute()).write_text("edited")
    write_record(objects, replace(record, revision=2, code=(SourceFile(str(code), "own", "0" * 64, True),)))
    assert "own.py changed after rates-1 began" in cli("sweep", "rates.toml").err
