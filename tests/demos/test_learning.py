from dataclasses import replace

import numpy as np
import pytest
import torch

from mqrl.run.retry import Stopped
from mqrl.training import demo_replay
from mqrl.wire.demonstrations import EPISODES_LEFT
from tests.support.demonstrators import STEPS, demo_run
from tests.support.runs import EXAMPLES
from tests.support.small_runs import assert_same_tensors, run_with_defaults

SLOW = pytest.mark.slow


@SLOW
@pytest.mark.parametrize(
    ("algo", "discrete"),
    [
        *[("ppo", False), ("impala", True), ("a3c", True)],
        *[("dqn", True), ("rainbow", True), ("sac", False), ("ddpg", False), ("td3", True)],
    ],
)
def test_each_algorithm_starts_near_the_controller_and_stays_there(algo, discrete):
    settings = {"algo__lr": 1e-3, "network__hidden": [32], "network__log_std": -1.5, "algo__gamma": 0.5}
    run = demo_run(algo=algo, kwargs={"discrete": discrete}, start__demo_episodes=30, **settings)
    assert run.score() < 0.6 * STEPS
    run.demonstrate()

    scores = [run.score()]
    for _ in range(2):
        run.train(3)
        scores.append(run.score())
    assert min(scores) > 0.85 * STEPS


@SLOW
def test_the_critic_is_fitted_and_a_memory_carries_across_windows():
    run = demo_run("Remembering", env="Cue", network__memory="gru", start__demo_episodes=16)
    run.demonstrate()

    assert run.score() == 40
    assert run.policy().value(np.float32([1])) == pytest.approx(1 / (1 - 0.9), rel=0.15)


@pytest.mark.usefixtures("brief_cloning")
def test_a_clones_first_update_is_a_tenth_of_the_usual():
    runs = [demo_run(start__demo_episodes=2, algo__absorb_shifts=False) for _ in range(2)]
    for run in runs:
        run.demonstrate()
    runs[1].trainer._restraint = None
    before, segment = runs[0].state(), runs[0].collect()
    for run in runs:
        run.update(segment)

    gentle, usual = ({name: array - before[name] for name, array in run.state().items()} for run in runs)
    np.testing.assert_allclose(gentle["policy.weight"], 0.1 * usual["policy.weight"], atol=1e-6)
    assert np.abs(usual["policy.weight"]).max() > 1e-3
    np.testing.assert_array_equal(gentle["value.weight"], usual["value.weight"])


@pytest.mark.usefixtures("brief_cloning")
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_learner_that_restarts_at_any_stage_ends_with_the_same_state(algo, monkeypatch):
    small = {"collector__envs": 1, "start__demo_episodes": 5}
    steady, killed = demo_run(algo=algo, **small), demo_run(algo=algo, **small)
    played = steady.demonstrate()
    steady.update(own := steady.collect())

    for segment in played:
        assert killed.acting()[EPISODES_LEFT] > 0
        killed.update(segment)
        killed.restart()
    assert killed.acting()[EPISODES_LEFT] == 0
    for _ in range(6):
        with monkeypatch.context() as patch:
            patch.setattr(killed.learner.demos._retrier, "sleep", stop_once_trained(killed))
            with pytest.raises(Stopped):
                killed.update()
        killed.restart()
    killed.update()
    killed.restart()
    killed.update(own)

    assert_same_tensors(killed.state(), steady.state())
    assert (killed.learner.demos.summary(), killed.updates) == (
        steady.learner.demos.summary(),
        steady.updates,
    )


def stop_once_trained(run):
    rounds = run.learner.demos._rounds

    def sleep(seconds):
        if run.learner.demos._rounds > rounds:
            raise Stopped

    return sleep


@pytest.mark.usefixtures("brief_cloning")
def test_demonstrations_stay_half_of_each_minibatch_while_the_hold_fades(monkeypatch, caplog):
    monkeypatch.setattr(demo_replay, "DOUBLING_STEPS", 3)
    run = demo_run("Counting", "ddpg", algo__replay_steps=400, algo__warmup_steps=400, algo__n_steps=1)
    run.demonstrate()
    assert not run.acting()["orders.warming_up"]
    batches, learn = [], run.trainer.learn
    monkeypatch.setattr(run.trainer, "learn", lambda batch: batches.append(batch) or learn(batch))
    cloned = run.state()["policy.weight"].copy()
    run.train(5)

    assert not np.array_equal(run.state()["policy.weight"], cloned)
    np.testing.assert_array_equal(run.state()["clone.policy.weight"], cloned)
    for batch in batches:
        demonstrated = torch.isclose(5 + 2 * batch.continuous[:, 0], 4 + batch.obs[0][:, 1] / 4)
        assert demonstrated.tolist() == [False] * 16 + [True] * 16
    assert batches[0].imitation.tolist() == [1] * 16 + [2] * 16
    assert batches[3].imitation[-1] == pytest.approx(1, rel=0.02)
    assert batches[-1].imitation is None

    checkpoint = run.checkpoint()
    run.restart(checkpoint, replace(run.record, task="another"))
    assert run.learner.demos.summary()["return_mean"] is None
    run.objects.remove(run.objects.bundles("demos"))
    run.restart(checkpoint)
    run.train(1)
    assert "Part of the stored demonstrations is damaged" in caplog.text


@pytest.mark.usefixtures("brief_cloning")
@pytest.mark.parametrize("second_core", [False, pytest.param(True, marks=SLOW)])
def test_sacs_step_in_numpy_holds_the_policy_and_lets_it_go_as_torchs_does(second_core, monkeypatch):
    monkeypatch.setattr(demo_replay, "DOUBLING_STEPS", 1)
    monkeypatch.setattr("mqrl.training.second_core.pays", lambda *_: second_core)
    settings = {"network__activation": "relu", "network__layer_norm": True, "algo__optimizer": "sgd"}
    in_numpy, in_torch = (demo_run(algo="sac", start__demo_episodes=3, **settings) for _ in range(2))
    assert in_numpy.trainer._in_numpy
    in_torch.trainer._in_numpy = None
    for run in (in_numpy, in_torch):
        run.demonstrate()
    for _ in range(2):
        segment = in_torch.collect()
        for run in (in_numpy, in_torch):
            run.update(segment)

    assert in_numpy.trainer.demos.hold == 0
    assert_same_tensors(in_numpy.version(), in_torch.version(), atol=2e-4)


@SLOW
@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.usefixtures("brief_cloning")
def test_a_users_own_algorithms_take_demonstrations():
    for algo in ("a2c.py:A2c", "qr_dqn.py:QrDqn"):
        settings = {"start.demos": "tests.support.demonstrators:point", "start.demo_episodes": 2}
        run = run_with_defaults(
            "tests.support.demonstrators:Pointing", f"{EXAMPLES / algo}", settings, discrete=True
        )
        run.demonstrate()

        assert run.update(*run.batch())["demos/return"] == STEPS


@pytest.mark.usefixtures("brief_cloning")
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_controller_that_rests_at_its_set_point_still_scales_the_inputs_by_its_way_there(algo, caplog):
    settings = {"start.demos": "benchmarks.controllers:pendulum", "start.demo_episodes": 3}
    run = run_with_defaults("Pendulum-v1", algo, settings | {"collector.vector": "python"})
    seen = np.concatenate([segment["obs.0"][:-1][segment["valid"]] for segment in run.demonstrate()])

    np.testing.assert_allclose(1 / run.state()["inputs.scale"], seen.std(axis=0), rtol=0.05)
    assert "wild" not in caplog.text


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_clone_and_the_target_keep_their_own_weights_however_layers_are_run(precision):
    trainer = demo_run(algo="td3", learner__precision=precision).trainer
    obs, threads = [torch.tensor([[5.0, 1.0]])], torch.get_num_threads()
    torch.set_num_threads(1)  # as in a learner, where float32 then runs in NumPy
    networks = trainer.network, trainer.target, trainer._clone
    before = [network.features(obs).detach() for network in networks]
    with torch.no_grad():
        trainer.network.encoder.mlp[0].bias += 1
    same = [torch.equal(network.features(obs), old) for network, old in zip(networks, before, strict=True)]
    torch.set_num_threads(threads)
    assert same == [False, True, True]
