"""How the replay algorithms' collectors explore."""

import numpy as np
import pytest
import torch

from tests.support.small_runs import small_run


def play(actor, count, mask=None, state=None, **options):
    state = actor.blank_state(count) if state is None else state
    return actor.act([np.ones((count, 1), np.float32)], mask, state, **options)


@pytest.mark.parametrize(("fleet", "envs"), [(1, 1), (1, 8), (3, 4), (5, 1)])
def test_a_fleet_fills_each_rung_of_the_ladder_once(fleet, envs):
    actor, found = small_run("Counter", "dqn").actor(), []
    for rank in range(fleet):
        actor.begin(rank, fleet)
        found += actor.epsilons(envs).tolist()
    total = fleet * envs
    assert sorted(found, reverse=True) == pytest.approx(
        [0.4 ** (1 + 7 * i / max(total - 1, 1)) for i in range(total)]
    )


def test_each_environment_strays_as_often_as_its_rung_says():
    actor = small_run("Counter", "dqn", {"action": "discrete of 300"}, algo__epsilon_ladder=2).actor()
    best = play(actor, 3, deterministic=True).discrete
    strayed = np.mean([play(actor, 3).discrete != best for _ in range(1500)], axis=0)
    assert strayed[:, 0] == pytest.approx([0.4, 0.16, 0.064], abs=0.03)


def test_a_flat_ladder_gives_everyone_one_decaying_epsilon():
    schedule = {"kind": "linear", "start": 1, "end": 0.2, "steps": 256}
    run = small_run(
        "Counter", "dqn", algo__epsilon=schedule, algo__epsilon_ladder=0, algo__samples_per_step=0.1
    )
    for expected in (1, 0.6, 0.2, 0.2):
        assert run.actor().epsilons(3) == pytest.approx([expected] * 3)
        run.train(1)


@pytest.mark.parametrize("algo", ["dqn", "rainbow", "ddpg", "td3"])
def test_warm_up_choices_are_uniform_among_the_legal_ones(algo):
    run = small_run("Rota", algo, algo__warmup_steps=1)
    run.trainer.network.policy.bias.data[-1] = 50
    choice = play(run.actor(), 4000, np.tile([True, False, True], (4000, 1))).discrete[:, 0]
    assert np.bincount(choice) / 4000 == pytest.approx([0.5, 0, 0.5], abs=0.03)


@pytest.mark.parametrize("algo", ["ddpg", "td3", "sac"])
def test_warm_up_floats_are_uniform_over_their_ranges(algo):
    fresh_noise = {"algo__hold_steps": 1} if algo == "sac" else {}
    (action,) = play(small_run("Target", algo, algo__warmup_steps=1, **fresh_noise).actor(), 8000).action
    shares = np.quantile((action[:, :2] - [10, -0.01]) / [2, 0.04], np.linspace(0, 1, 5), axis=0)
    np.testing.assert_allclose(shares.T, [np.linspace(0, 1, 5)] * 2, atol=0.03)


@pytest.mark.parametrize(
    ("kind", "deviation", "reach", "memory"),
    [("normal", 1, None, 0), ("clipped", 0.9594, 2, 0), ("uniform", 3**-0.5, 1, 0), ("ou", 1, None, 0.85)],
)
def test_each_noise_has_its_deviation_reach_and_memory(kind, deviation, reach, memory):
    actor = small_run(
        "Counter", "ddpg", {"action": "one float"}, algo__noise=kind, algo__noise_scale=0.1
    ).actor()
    centre, state, noise = play(actor, 1, deterministic=True).continuous, None, []
    for _ in range(60):
        decision = play(actor, 2000, state=state)
        state = decision.state
        noise.append((decision.continuous - centre) / 0.1)
    noise = np.array(noise[25:])
    assert (noise.mean(), noise.std()) == pytest.approx((0, deviation), abs=0.03)
    assert abs(noise).max() == pytest.approx(reach, abs=0.01) if reach else abs(noise).max() > 3
    assert (noise[1:] * noise[:-1]).mean() / noise.var() == pytest.approx(memory, abs=0.02)


def test_drifting_noise_carries_across_segments_and_rests_at_each_episodes_start():
    run = small_run(
        "Constant", "ddpg", {"action": "one float"}, collector__envs=400, collector__segment_steps=3,
        algo__noise="ou", algo__noise_scale=0.1,
    )  # fmt: skip
    real = np.concatenate([run.collect()["real"] for _ in range(2)])
    settling = np.sqrt(1 - 0.85 ** (2 * np.array([1, 2, 3, 4, 5, 1])))
    assert real.std(axis=(1, 2)) / 0.1 == pytest.approx(settling, rel=0.12)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_noisy_layers_change_each_segment_as_the_learners_do_and_rest_in_evaluation(backend):
    run = small_run("Counter", "rainbow", collector__backend=backend)
    network, actor, obs = (
        run.trainer.network,
        run.actor(seed=5),
        np.linspace(-1, 1, 4, dtype=np.float32)[:, None],
    )
    assert sum(name.endswith("weight_noise") for name in network.arrays()) == 2

    def learners():
        with torch.no_grad():
            return network.expected(network.atoms([torch.from_numpy(obs)])).amax(1).numpy()

    rng, seen = np.random.default_rng(5), [actor.value([obs], None)]
    np.testing.assert_allclose(seen[0], learners(), rtol=1e-5)
    for order in (1, -1):
        actor.load(dict(sorted(run.trainer.weights()["acting"].items())[::order]))
        actor.begin(0, 1)
        network.set_noise([torch.from_numpy(noise) for noise in network.draw_noise(rng)])
        seen.append(actor.value([obs], None))
        np.testing.assert_allclose(seen[-1], learners(), rtol=1e-5)
    assert abs(np.diff(seen, axis=0)).min() > 1e-3
    np.testing.assert_array_equal(run.actor().value([obs], None), seen[0])
