"""A run that is resumed, edited, copied or moved reports only what its present task has earned."""

import json
import os
import shutil
import signal
import sys

import pytest

import mqrl
from mqrl.run.record import open_run
from mqrl.store import open_store
from mqrl.store.layout import RunStore
from tests.fleet.projects import QUICK, TARGET, set_goal, write_project
from tests.release import commands
from tests.support.shell import CHECKOUT, NO_EVALUATOR, Shell, balances, settings


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A project whose run has reached its target, and what `train` said."""
    with Shell(tmp_path_factory.mktemp("original")) as shell:
        write_project(shell.folder)
        return shell.folder, shell.run(
            "train", TARGET, *QUICK, "--run", "r", "--target-return", 0.9, "--json"
        ).json


@pytest.fixture
def copy(original, shell):
    return shutil.copytree(original[0], shell.folder, dirs_exist_ok=True)


def marks(shell):
    listed = commands.mqrl("versions", "--store", shell.folder / "runs")["versions"]
    return {row["version"]: row["marks"] for row in listed}


def as_the_first_release_wrote_it(store, run):
    objects = RunStore(open_store(store), run)
    for bundle in objects.bundles("config"):
        data = objects.read_json(bundle, "record")
        objects.remove([bundle])
        objects.write_json(
            "config", bundle.number, 0, {k: data[k] for k in ("id", "config", "spaces", "weights")}
        )


def test_status_and_the_result_give_the_score_of_the_best_version(original):
    folder, result = original
    assert (result["reached"], result["best_mean"]) == (True, 1.0)
    assert commands.mqrl("status", "--store", folder / "runs")["best_mean"] == 1.0


def test_after_an_edit_the_target_must_be_reached_again_and_the_old_best_is_pinned(original, copy, shell):
    before = original[1]
    set_goal(copy, 0)
    train = shell.run("train", TARGET, "--run", "r", "--target-return", 0.9, "--json")

    assert "The task has changed:\n  rules/goal.py was edited\n" in train.err
    assert train.json["reached"] is True
    assert train.json["steps"]["consumed"] > before["steps"]["consumed"] + 100
    assert balances(train.json)
    assert train.json["steps"]["lost"] == 0
    assert mqrl.load("r", copy / "runs", "best").act([0.0])[0] == 0
    assert "pinned" in marks(shell)[before["version"]]
    assert mqrl.load("r", copy / "runs", before["version"]).act([0.0])[0] == 1


@pytest.mark.slow
def test_with_other_kwargs_neither_the_target_nor_best_rests_on_the_old_returns(original, copy, shell):
    steps = original[1]["steps"]["consumed"] + 500
    limits = ("--target-return", 0.9, "--steps", steps)
    train = shell.run("train", "--run", "r", *settings("env.kwargs.pay=0.25"), *limits, "--json", status=3)

    assert "The task has changed:\n  env.kwargs.pay: none -> 0.25\n" in train.err
    assert train.json["steps"]["consumed"] >= steps
    assert train.json["return_mean"] <= 0.25
    assert train.json["best_mean"] == 0.25
    assert "best" in marks(shell)[train.json["version"]]


def test_an_untouched_copy_keeps_its_task_and_a_changed_one_shows_no_old_result(original, copy, shell):
    same = shell.run("init", TARGET, "--run", "r", "--json")
    assert ("task has changed" in same.err, "env.target" in same.err) == (False, False)
    assert (same.json["best_mean"], same.json["return_mean"]) == (1.0, original[1]["return_mean"])

    set_goal(copy, 0)
    changed = shell.run("init", "--json").json
    assert (changed["best_mean"], changed["return_mean"]) == (None, None)


@pytest.mark.parametrize("older_record", [False, True])
def test_a_copy_is_evaluated_with_its_own_code(original, copy, shell, older_record):
    if older_record:
        as_the_first_release_wrote_it(copy / "runs", "r")
    set_goal(copy, 1, bonus=10)
    score = shell.run("eval", "--store", copy / "runs", "--json", cwd=original[0])
    assert score.json["mean"] == 11
    assert ("trained on another version of rules/goal.py" in score.err) is not older_record


def test_an_older_record_adopts_its_hashes_and_notices_the_next_edit(copy, shell):
    as_the_first_release_wrote_it(copy / "runs", "r")
    adopted = shell.run("init", TARGET, "--run", "r", "--json")
    assert ("task has changed" in adopted.err, adopted.json["best_mean"]) == (False, 1.0)
    assert {file.name for file in shell.open()[1].task_code} == {"pick.py", "rules/goal.py"}
    set_goal(copy, 0)
    assert "rules/goal.py was edited" in shell.run("init", TARGET, "--run", "r").err


@pytest.mark.slow
def test_a_moved_project_resumes_with_its_own_environment_encoder_and_algorithm(shell, tmp_path):
    first = write_project(tmp_path / "first")
    examples = CHECKOUT / "examples"
    for name in ("a2c.py", "fourier_encoder.py"):
        shutil.copy(examples / name, first)
    (first / "run.toml").write_text(
        f'env.target = "{TARGET}"\nalgo.name = "a2c.py:A2c"\nnetwork.encoder = "fourier_encoder:Fourier"\n'
    )
    shell.run("init", "run.toml", *QUICK, *NO_EVALUATOR, "--run", "r", cwd=first)
    moved = first.rename(tmp_path / "moved and renamed")

    train = shell.run("train", "run.toml", "--run", "r", "--steps", 256, "--json", cwd=moved)
    assert train.json["steps"]["consumed"] >= 256
    assert "task has changed" not in train.err
    assert str(first) not in json.dumps(open_run(open_store(moved / "runs"), "r")[1].config.table())


@pytest.mark.slow
def test_a_copy_that_is_on_pythons_path_counts_with_its_own_code(shell, tmp_path):
    first = write_project(tmp_path / "first")
    shell.run("init", "pick:Pick", "--run", "r", PYTHONPATH=str(first))
    set_goal(second := shutil.copytree(first, tmp_path / "second"), 0)

    assert f"{second}/rules/goal.py differs" in shell.run("collector", PYTHONPATH=str(second), status=2).err
    assert "rules/goal.py was edited" in shell.run("init", PYTHONPATH=str(second)).err


@pytest.mark.slow
def test_an_edit_during_a_run_reaches_no_restarted_collector_until_it_is_recorded(shell):
    def replace_the_collector():
        (old,) = train.until(lambda: shell.workers("collector"), "a collector")
        os.kill(old["pid"], signal.SIGKILL)
        train.until(
            lambda: [w for w in shell.workers("collector") if w["id"] != old["id"] and w["rate"]], "another"
        )
        shell.trains(train, updates=6)  # more than can be queued, and more than the window of returns

    write_project(shell.folder)
    train = shell.start("train", TARGET, *QUICK, *NO_EVALUATOR)
    shell.trains(train)
    set_goal(shell.folder, 1, bonus=100)
    (shell.folder / "pick.py").write_text("def half typed(")
    replace_the_collector()
    assert shell.status()["return_mean"] <= 1

    shutil.rmtree(shell.folder / "rules")
    replace_the_collector()
    assert shell.status()["return_mean"] <= 1

    set_goal(write_project(shell.folder), 1, bonus=100)
    shell.run("init")
    set_goal(shell.folder, 1, bonus=5000)
    mean = train.until(lambda: shell.status()["return_mean"], "returns of the new task")
    assert 100 <= mean <= 101
    train.stop()
    assert "Traceback" not in train.err
    assert balances(shell.status())


def test_a_collector_whose_copy_of_the_code_differs_is_refused_with_the_file_named(shell, tmp_path):
    where = ("--store", tmp_path / "shared")
    shell.run("init", TARGET, *QUICK, *where, cwd=write_project(tmp_path / "laptop"))
    (tmp_path / "laptop").rename(other_host := tmp_path / "other host")
    shell.env["MQRL_STORE"] = str(tmp_path / "shared")

    set_goal(other_host, 0)
    refused = shell.run("collector", cwd=other_host, status=2)
    assert (
        f"{other_host}/rules/goal.py differs from the rules/goal.py that the run 'pick' trains on"
        in refused.err
    )

    (other_host / "rules" / "goal.py").write_bytes(b"ACTION = 1\r\nBONUS = 0\r\n")
    collector = shell.start("collector", cwd=other_host)
    collector.until(lambda: [w for w in shell.workers("collector") if "waiting" in w["state"]], "being ready")
    collector.stop()


def test_the_workers_of_a_procfile_take_in_an_edit_as_they_start(shell):
    write_project(shell.folder)
    shell.run("init", TARGET, *QUICK)
    set_goal(shell.folder, 0)
    code = f"import mqrl; raise SystemExit(mqrl.serve('collector', count=1, default_target={TARGET!r}))"
    collector = shell.spawn(sys.executable, "-c", code)
    collector.says("rules/goal.py was edited")
    collector.until(lambda: [w for w in shell.workers("collector") if "waiting" in w["state"]], "being ready")
    collector.stop()
