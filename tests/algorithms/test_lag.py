"""Data from an older policy, and the units in which values are learned."""

import numpy as np
import pytest
import torch

from tests.support.small_runs import small_run


def test_vtrace_learns_the_value_of_the_present_policy_from_anothers_data():
    run = small_run(
        "Arms", "impala", collector__envs=64,
        algo__max_rho=100, algo__lr={"kind": "linear", "start": 0.03, "steps": 100 * 1024},
    )  # fmt: skip
    segment = run.collect()  # pulls each arm half of the time
    policy = run.trainer.network.policy
    for _ in range(100):
        with torch.no_grad():
            policy.weight.zero_()
            policy.bias.copy_(torch.tensor([0.2, 0.8]).log())
        run.update(segment)
    assert run.evaluate(segment)[1].value.mean() == pytest.approx(0.8, abs=0.03)


def test_the_better_arm_is_found_from_data_that_is_three_updates_old(algo):
    run = small_run("Arms", algo, algo__lr=0.03)
    queue = [run.collect() for _ in range(3)]
    for _ in range(20):
        queue.append(run.collect())
        run.update(queue.pop(0))
    assert run.collect()["reward"].mean() > 0.9


def test_ppos_clip_holds_an_update_near_where_it_started():
    def share_after_many_epochs(clip):
        run = small_run("Arms", algo__clip=clip, algo__epochs=150, algo__lr=0.003)
        run.update(segment := run.collect())
        batch, seen = run.evaluate(segment)
        return seen.logp[batch.reward == 1].exp().mean()

    assert 0.59 < share_after_many_epochs(0.2) < 0.7
    assert share_after_many_epochs(100) > 0.85


def test_the_size_of_rewards_does_not_change_what_is_learned(algo):
    policies = []
    for prize in (1e-4, 1, 1e4):
        run = small_run("Arms", algo, {"prize": prize})
        run.train(5)
        policies.append(run.trainer.save()["policy.bias"])
    assert policies[1][1] > 0.02
    np.testing.assert_allclose(policies, [policies[1]] * 3, atol=1e-4)


def test_clipped_rewards_are_learned_from_but_returns_stay_whole(algo):
    run = small_run("Arms", algo, {"prize": 50}, algo__clip_rewards=1)
    run.train(60)
    segment = run.collect()
    assert segment["episodes"][:, 0].max() == 50
    assert run.evaluate(segment)[1].value.mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", ["ppo", "impala", "a3c"])
@pytest.mark.parametrize("absorbs", [True, False])
def test_the_moving_mean_of_observations_moves_no_value_if_it_is_absorbed(name, absorbs):
    run = small_run("Counter", name, {"length": 1000}, algo__lr=0, algo__absorb_shifts=absorbs)
    run.train(1)
    network = run.trainer.network
    assert not network.encoder.mlp[0].bias.any()  # the first mean is no shift

    def value_at(count):
        return network.estimate([np.float32([[count]])], np.zeros((1, 0), np.float32))

    old_mean = network.inputs.mean.item()
    before = value_at(old_mean)  # the one observation that a change of scale does not move
    run.train(1)
    assert network.inputs.mean.item() == old_mean + 8
    assert (value_at(old_mean) == pytest.approx(before, abs=1e-5)) == absorbs
