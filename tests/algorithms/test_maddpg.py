import numpy as np
import pytest

from mqrl.errors import BadInput
from mqrl.wire.multiagent import JOINT, by_part
from mqrl.wire.tensors import under
from tests.support.scheduling import slow_except
from tests.support.small_runs import SEPARATE, assert_same_tensors, multiagent_run


@pytest.mark.parametrize("continuous", slow_except([False, True], False))
@pytest.mark.parametrize(("sees", "stake"), [("*", 1), ([], 0)])
def test_only_a_critic_that_sees_the_worker_learns_that_a_stake_pays(continuous, sees, stake):
    rate = {
        "warmup_steps": 512,
        "minibatch_size": 128,
        "samples_per_step": 100,
        "lr": 0.002,
        "target_noise": 0,
    }
    settings = {f"algo__{key}": value for key, value in {**rate, "critic_sees": sees}.items()}
    policies = {"backer": {}, "worker": {"algo": {"lr": 0.02}}}
    run = multiagent_run("Venture", "maddpg", {"continuous": continuous}, policies=policies, **settings)
    for segment in [run.collect() for _ in range(8)]:  # all of it random play
        run.update(segment)
    assert run.policy("worker").act([1, 1])[0] == pytest.approx(1, abs=0.2)
    assert run.policy("backer").act([0, 0])[0] == pytest.approx(stake, abs=0.2)


def test_a_critic_is_moved_by_the_agents_that_it_sees_and_no_others():
    policies = {"p0": {"algo": {"critic_sees": "p1"}}, "rest": {"agents": ["p1", "p2"], "separate": True}}

    def critic_after(changed):
        run = multiagent_run("Cues", "maddpg", {"count": 3}, policies=policies, algo__samples_per_step=0.25)
        segment = run.collect()
        run.update(segment | {name: 1 - segment[name] for name in changed})
        return run.state()["p0/critic.weights.0"]

    plain = critic_after([])
    assert (critic_after(["joint/2.choice", "joint/2.obs.0"]) == plain).all()
    assert (critic_after(["joint/1.choice"]) != plain).any()
    assert (critic_after(["joint/1.obs.0"]) != plain).any()


def test_joint_rows_say_who_moved_and_who_goes_on():
    run = multiagent_run("Shifts", "maddpg", collector__envs=1, collector__segment_steps=6)
    rows = by_part(run.collect())[JOINT]
    assert rows["acts"].T.tolist() == [[1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1]]
    assert rows["goes_on"].T.tolist() == [[1, 1, 0, 0, 0, 0], [0, 1, 1, 1, 1, 1]]
    assert rows["reward"].T.tolist() == [[0, 1, 2, 0, 0, 0], [0, 0, 12, 13, 14, 15]]
    assert rows["1.next.0"][1:, 0].tolist() == [2, 3, 4, 5, 6]


@pytest.mark.parametrize(("truncates", "low", "high"), [(True, 9, 11), (False, 2, 4.5)])
def test_only_a_truncation_bootstraps(truncates, low, high):
    run = multiagent_run(
        "Steady", "maddpg", {"truncates": truncates}, algo__critic_lr=0.03, algo__target_every_minibatches=1
    )
    assert low < run.train(25)["q"] < high


def test_an_agent_keeps_one_member_of_its_ensemble_for_an_episode():
    run = multiagent_run("Cues", "maddpg", algo__ensemble=2, collector__envs=1, collector__segment_steps=90)
    acting = run.trainer.weights()["acting"]
    run.sampler().load(
        acting | {"policy.bias": np.float32([99, 0]), "member.1.policy.bias": np.float32([0, 99])}
    )
    rows = by_part(run.collect(refresh=False))[JOINT]
    assert (rows["member"] == np.hstack([rows["0.choice"], rows["1.choice"]])).all()
    by_episode = rows["member"].reshape(30, 3, 2)
    assert (by_episode == by_episode[:, :1]).all()
    assert len(np.unique(by_episode[:, 0], axis=0)) == 4  # drawn for each agent apart


def test_a_member_learns_only_from_the_episodes_that_it_played():
    run = multiagent_run("Cues", "maddpg", algo__ensemble=2)
    before, segment = run.version(), run.collect()
    run.update(segment | {"joint/member": np.ones_like(segment["joint/member"])})
    after = run.version()
    assert (after["policy.weight"] == before["policy.weight"]).all()
    assert (after["member.1.policy.weight"] != before["member.1.policy.weight"]).any()


def test_a_restart_changes_nothing():
    settings = {
        "algo__ensemble": 2,
        "algo__replay_steps": 500,
        "algo__actor_every_minibatches": 2,
        "policies": SEPARATE,
    }
    settings["algo__lr"] = {"kind": "linear", "start": 0.01, "end": 0.001, "steps": 1000}
    steady, restarted = (multiagent_run("Cues", "maddpg", {"floats": ["p1"]}, **settings) for _ in range(2))
    for update in range(8):
        steady.update(segment := steady.collect())
        restarted.update(segment)
        if update in (1, 5):
            restarted.restart()
    assert steady.state()["counts.gradient_steps"] == 64
    assert_same_tensors(restarted.state(), steady.state())
    assert_same_tensors(restarted.version(), steady.version())


def test_a_version_has_actors_and_no_critic():
    run = multiagent_run("Venture", "maddpg", policies=SEPARATE)
    assert "policy.weight" in under("worker/", run.version())
    assert not any("critic" in name for name in run.version())
    with pytest.raises(BadInput, match="values only all agents together"):
        run.policy("worker").value([0, 0])
