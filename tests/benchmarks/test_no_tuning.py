import json

import pytest

from benchmarks import no_tuning, unnamed
from mqrl.run.configure import load_config

BY_NAME = {task.name: task for task in no_tuning.TASKS}


def test_every_task_has_a_name_of_its_own_and_gets_no_preset():
    assert len(BY_NAME) == len(no_tuning.TASKS)
    for task in no_tuning.TASKS:
        target = f"{unnamed.__file__}:{unnamed.factory_name(task.env)}"
        own, plain = (load_config(name, {"algo.name": task.algo}) for name in (target, "Own-v0"))
        assert own.model_copy(update={"env": plain.env, "import_dirs": []}) == plain


@pytest.mark.parametrize("env_id", ["FrozenLake8x8-v1", "MinAtar/Breakout-v1"])
def test_a_factory_makes_its_task(env_id):
    assert getattr(unnamed, unnamed.factory_name(env_id))().spec.id == env_id


def test_saved_results_are_not_run_again_and_shares_are_capped(tmp_path):
    scores = {
        "sac-hopper": [1414, 1414],
        "sac-ant": [9000, 5000],
        "sac-humanoid": [-5],
        "dqn-acrobot": [-90, -500],
    }
    results = {}
    for name, own in scores.items():
        task = BY_NAME[name]
        for seed, score in enumerate(own):
            file = tmp_path / f"{name}-{task.steps}-defaults-{seed}.json"
            file.write_text(json.dumps({"score": score, "seconds": 60}))
        results[task] = [no_tuning.result(task, seed, tmp_path, 1, []) for seed in range(len(own))]
    assert no_tuning.report(results, 1).endswith("Mean share: costly 50%; small 50%.")
    assert not (tmp_path / "runs").exists()
