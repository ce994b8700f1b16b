"""The replay algorithms' rate, target networks and checkpoints."""

import numpy as np
import pytest

from tests.support.parts import step_rows
from tests.support.small_runs import assert_same_tensors, fitting_action, small_run


def scheduled(algo, observation="nested", **more):
    return small_run(
        "Strict", algo, {"observation": observation, "action": fitting_action(algo), "length": 7},
        collector__envs=2, collector__segment_steps=4, algo__replay_steps=64, algo__warmup_steps=12,
        algo__minibatch_size=7, algo__samples_per_step=1.3, algo__prioritized=True,
        algo__target_every_minibatches=3,
        algo__lr={"kind": "cosine", "start": 1e-3, "steps": 400},
        algo__importance_exponent={"kind": "linear", "start": 0.4, "end": 1, "steps": 200}, **more,
    )  # fmt: skip


def replay_contents(run):
    batch, replay = vars(run.remembered()), run.trainer.replay
    arrays = {f"{name}.{n}": leaf for name in ("obs", "next_obs") for n, leaf in enumerate(batch[name])}
    arrays |= {name: batch[name] for name in ("discrete", "continuous", "reward", "discount")}
    drawn = replay.sample(2000, np.random.default_rng(0), 1.0)
    return {**arrays, "steps": replay.steps, "rows": drawn.row, "weights": drawn.weight}


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        *((algo, {}) for algo in ("dqn", "rainbow", "ddpg", "td3", "sac")),
        ("dqn", {"observation": "camera and joints", "algo__optimizer": "rmsprop"}),
        ("sac", {"algo__optimizer": "sgd"}),
    ],
)
def test_a_restart_halfway_through_twenty_batches_changes_nothing(algo, settings):
    steady, restarted = scheduled(algo, **settings), scheduled(algo, **settings)
    for n in range(20):
        segment = steady.collect(n % 2)
        if n in (2, 3, 7, 9):
            restarted.checkpoint()
        if n in (10, 19):
            restarted.restart()
            assert_same_tensors(replay_contents(steady), replay_contents(restarted))
        steady.update(segment)
        restarted.update(segment)
    saved = restarted.trainer.save()
    assert_same_tensors(steady.trainer.save(), saved)
    assert_same_tensors(replay_contents(steady), replay_contents(restarted))
    assert saved["counts.gradient_steps"] == (160 - 12) * 1.3 // 7
    assert algo != "sac" or saved["log_temperature"] != np.float32(np.log(0.01))


def test_without_the_oldest_increments_the_later_steps_are_whole():
    run = scheduled("dqn")
    for _ in range(4):
        run.train(1)
        run.checkpoint()
    before = run.remembered()
    run.objects.remove(run.objects.bundles("replay")[:2])
    run.restart()
    assert run.trainer.replay.steps == 16
    for name in ("discrete", "reward", "discount"):
        np.testing.assert_array_equal(getattr(run.remembered(), name), getattr(before, name)[-16:])
    drawn = run.trainer.replay.sample(500, np.random.default_rng(0), 1.0).row
    assert set(drawn) <= set(step_rows(run.trainer.replay))


def test_an_increments_size_does_not_depend_on_the_replays():
    sizes = []
    for capacity, filled in ((1000, 10), (200_000, 400)):
        run = small_run("Counter", "dqn", algo__replay_steps=capacity, algo__prioritized=False)
        run.trainer.remember([run.collect()] * filled)
        run.checkpoint()
        run.train(1)
        saved = run.checkpoint().tensors
        increment = run.objects.read(run.objects.bundles("replay")[-1], "tensors")
        sizes.append((len(increment), sum(array.nbytes for array in saved.values())))
        assert run.trainer.replay.take_increment() is None
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("collectors", [1, 16])
@pytest.mark.parametrize("ratio", [0.25, 3])
def test_samples_per_step_are_exact_after_the_warm_up(collectors, ratio):
    run = small_run(
        "Counter", "dqn", collector__envs=2, collector__segment_steps=4, algo__warmup_steps=20,
        algo__samples_per_step=ratio, algo__minibatch_size=27,
    )  # fmt: skip
    for _ in range(16 // collectors):
        charts = run.update(*(run.collect(slot) for slot in range(collectors)))
        assert charts["gradient_steps"] == max(run.steps - 20, 0) * ratio // 27
        assert (charts["epsilon"] == 1) == (run.steps < 20)
    assert (charts["samples_per_step"], charts["replay_steps"]) == (ratio, 128)


@pytest.mark.parametrize(("tau", "every"), [(1, 3), (0.25, 1)])
def test_targets_follow_hard_or_softly(replay_algo, tau, every):
    run = small_run(
        "Counter", replay_algo, {"action": fitting_action(replay_algo)}, collector__envs=2,
        algo__samples_per_step=1, algo__target_tau=tau, algo__target_every_minibatches=every,
    )  # fmt: skip
    names = [name for name, _ in run.trainer.network.named_parameters()]
    expected = {name: run.trainer.save()[name] for name in names}
    for step in range(1, 5):
        assert run.train(1)["gradient_steps"] == step
        saved = run.trainer.save()
        if step % every == 0:
            expected = {name: (1 - tau) * expected[name] + tau * saved[name] for name in names}
        assert_same_tensors({name: saved[f"target.{name}"] for name in names}, expected, atol=1e-6)


def test_td3s_actor_is_slower_and_has_a_rate_of_its_own():
    run = small_run("Features", "td3", collector__envs=2, algo__samples_per_step=1, algo__lr=0.002)
    saved = [run.trainer.save(), *(run.trainer.save() for _ in range(3) if run.train(1))]
    actor, critic = (
        abs(np.diff([arrays[name] for arrays in saved], axis=0)).reshape(3, -1).max(axis=1)
        for name in ("policy.bias", "critic.biases.1")
    )
    assert (actor[0], critic[0]) == pytest.approx((0.002, 0.01), rel=1e-3)  # Adam's first step is its rate
    assert ((actor > 0).tolist(), (critic > 0).all()) == ([True, False, True], True)


@pytest.mark.parametrize(("wanted", "rises"), [(5, True), (-20, False)])
def test_the_temperature_moves_towards_the_target_entropy(wanted, rises):
    assert (small_run("Features", "sac", algo__target_entropy=wanted).train(1)["temperature"] > 0.01) == rises
