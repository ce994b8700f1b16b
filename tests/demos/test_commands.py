import numpy as np
import pytest

import mqrl
from mqrl.cli.charts import DEMONSTRATOR, TRAINING, Curve, band_of, draw
from mqrl.fleet.choosing import choose
from mqrl.fleet.revising import revise
from mqrl.run.configure import load_config
from tests.support.demonstrators import STEPS, Pointing, logs
from tests.support.in_process import first_record
from tests.support.shell import NO_EVALUATOR, balances, settings

ENV = "tests.support.demonstrators:Pointing"


@pytest.mark.slow
def test_a_controller_is_tried_first_then_played_once_and_not_needed_again(shell):
    (file := shell.folder / "pid.py").write_text("def act(obs):\n    return obs.level\n")
    train = [
        "train",
        ENV,
        "--run",
        "p",
        *settings("start.demos=pid.py:act", "start.demo_episodes=40", "collector.vector=python"),
        *NO_EVALUATOR,
    ]
    failed = shell.run(*train, status=1).err
    assert "pid.py:act failed in step 0" in failed
    assert "return obs.level" in failed
    assert not (shell.folder / "runs" / "p").exists()

    file.write_text("def act(obs):\n    return obs[0]\n")
    first = shell.run(*train, "--steps", str(40 * STEPS), "--collectors", "1", "--json").json
    assert first["demos"] == {"state": "learned", "episodes": 40, "steps": 40 * STEPS, "return_mean": STEPS}
    assert (first["steps"]["consumed"], first["return_mean"]) == (40 * STEPS, None)
    assert mqrl.load("p", store=shell.folder / "runs").act([6, 2], deterministic=True)[0] == pytest.approx(
        6, abs=0.3
    )

    file.unlink()
    resumed = shell.run(*train, "--steps", "600", "--json")
    assert (resumed.json["demos"], balances(resumed.json)) == (first["demos"], True)
    assert resumed.json["return_mean"] is not None
    assert "task has changed" not in resumed.err
    assert "7 is the return to beat, from 40 episodes" in shell.run("status").out
    curves = shell.run("plot", "p.svg", "--json").json["curves"]
    assert {*next(curve["y"] for curve in curves if curve["tag"] == "demos/return")} == {STEPS}


@pytest.mark.slow
def test_a_python_function_is_played_for_an_offline_run_of_autos_choice(tmp_path):
    given = {"start.demos": lambda obs: int(obs[0]), "algo.offline": True, "eval.episodes": 4}
    given["start.demo_episodes"] = 40  # so that, whatever the seeds, every observation is demonstrated
    result = mqrl.train(
        lambda: Pointing(discrete=True), steps=500, settings=given, store=tmp_path, quiet=True
    )

    assert (result.status["algo"], result.steps, result.status["best_mean"]) == ("dqn", 40 * STEPS, STEPS)


def test_a_data_set_is_checked_before_the_run_is_recorded_and_may_then_go(cli, tmp_path):
    arrays = logs()
    init = ["init", "Pendulum-v1", "--run", "p", *settings("start.demos= my logs.NPZ ")]
    with (file := tmp_path / "my logs.NPZ").open("wb") as stream:
        np.savez(stream, **arrays)
    refused = cli(*init)
    assert refused.status == 2
    assert "In episode 0, step 0 (row 0), the observation has shape (2,), and should have (3,)" in refused.err
    assert not (tmp_path / "runs" / "p").exists()

    with file.open("wb") as stream:
        np.savez(
            stream,
            **arrays
            | {
                "observations": np.zeros((42, 3)),
                "next_observations": np.zeros((42, 3)),
                "actions": np.zeros(42),
            },
        )
    assert "39 steps and 6 whole episodes, with a mean return of 7" in cli(*init).err
    file.unlink()
    assert cli(*init).status == 0
    assert "cannot change" in cli(*init, *settings("start.demos=other.npz")).err


def test_a_model_in_place_of_a_function_is_refused_with_the_line_to_write():
    class Model:
        def predict(self, obs): ...

    with pytest.raises(mqrl.BadInput, match=r"instance of Model.*lambda obs: model.predict"):
        mqrl.train("CartPole-v1", settings={"start.demos": Model()})
    with pytest.raises(mqrl.BadInput, match=r"instance of ndarray.*the path of an .npz file"):
        mqrl.train("CartPole-v1", settings={"start.demos": np.zeros(3)})


def test_the_demonstrators_line_is_drawn_beside_a_band_of_seeds(tmp_path):
    scores = {TRAINING: [1.0, 3.0], DEMONSTRATOR: [2.0, 2.0]}
    curves = [Curve(run, tag, [0.0, 9.0], y) for run in "ab" for tag, y in scores.items()]
    bands, file = [band_of(curves, ["a", "b"], TRAINING)], tmp_path / "seeds.svg"
    draw(curves, file, "", seconds=False, groups={"a": ["a", "b"]}, bands=bands)

    assert file.read_text().count("stroke-dasharray") == 3  # one for each seed, and the legend's


def test_a_clones_defaults_lie_over_a_preset_and_under_the_users_settings():
    found = {"spaces": first_record(load_config("Pendulum-v1", {})).spec.to_json(), "usual_step_s": None}
    plain, cloned = (
        choose(revise("Pendulum-v1", {"algo.epochs": 3, **more}, None), found).config
        for more in ({}, {"start.demos": "a.npz"})
    )

    assert (cloned.algo.name, cloned.algo.epochs, cloned.algo.minibatches, cloned.network.log_std) == (
        "ppo",
        3,
        8,
        -0.6,
    )
    assert plain.network.log_std != -1
