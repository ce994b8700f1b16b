from dataclasses import replace

import numpy as np
import pytest

from mqrl.multiagent.policy_map import PolicyMap
from mqrl.run.configure import load_config
from mqrl.store import Missing
from tests.support.scheduling import slow_except
from tests.support.small_runs import SEPARATE, assert_same_tensors, multiagent_run

FIVE = {"count": 5, "playing": 3}
DECAY = {"kind": "linear", "start": 0.02, "end": 0.001, "steps": 300}


class Boxes:
    """A policy is a word, and its shape is the word's length."""

    def __init__(self):
        self.built, self.away = 0, []

    def shape(self, key):
        return len(key)

    def take_in(self, key, spare):
        self.built += spare is None
        box = spare or [None]
        box[0] = key
        return box

    def put_away(self, key, module):
        assert module == [key]
        self.away.append(key)


def test_the_least_recently_used_policy_leaves_its_module_to_one_of_its_shape():
    held = PolicyMap(2, boxes := Boxes())
    assert [held[key][0] for key in "abacab"] == list("abacab")
    assert (boxes.away, list(held.resident), held.swaps, boxes.built) == (["b", "c"], ["a", "b"], 2, 2)
    assert held["long"] == ["long"]
    assert (boxes.away[-1], boxes.built) == ("a", 3)


@pytest.mark.parametrize("spill", ["memory", "store"])
def test_a_swap_builds_nothing(monkeypatch, spill):
    run = multiagent_run(
        "Cues", kwargs={"count": 5}, policies=SEPARATE, policy_map={"capacity": 2, "spill": spill}
    )
    first, held = run.train(1)["swaps"], run.trainer.trainer.map.resident
    modules = set(held.values())
    monkeypatch.setattr(run.trainer.trainer, "_make_trainer", None)
    assert run.train(4)["swaps"] == first + 4 * 3  # the two that are there go first
    assert set(held.values()) == modules
    assert len(held) == 2


@pytest.mark.parametrize(
    ("capacity", "spill"),
    slow_except([(1, "memory"), (2, "memory"), (1, "store"), (2, "store")], (2, "store")),
)
@pytest.mark.parametrize(
    ("algo", "own"),
    [
        ("ppo", {"value_lr_ratio": 3, "epochs": 2, "minibatches": 2, "scale_rewards": False}),
        ("impala", {"entropy": 0.1}),
        ("rainbow", {"epsilon": DECAY, "n_steps": 1, "replay_steps": 200, "warmup_steps": 30}),
        ("sac", {"temperature": 0.5, "critic_lr": DECAY, "target_tau": 0.1}),
    ],
)
def test_swapped_policies_are_exactly_what_they_would_have_been(algo, own, capacity, spill):
    policies = {
        "p0": {"algo": {"lr": DECAY, "gamma": 0.5, "max_grad_norm": 0.01}},
        "p1": {"algo": own},
        "p2": {"network": {"memory": "gru"} if algo == "ppo" else {"hidden": [7]}},
        "rest": {"agents": ["p3", "p4"], "separate": True},
    }
    kwargs = {**FIVE, "floats": [f"p{n}" for n in range(5)] * (algo == "sac")}
    settings = {"policies": policies, "collector": {"envs": 2, "segment_steps": 12}}
    plain = multiagent_run("Cues", algo, kwargs, **settings)
    swapped = multiagent_run(
        "Cues", algo, kwargs, policy_map={"capacity": capacity, "spill": spill}, **settings
    )
    for update in range(6):
        segment = plain.collect()
        assert_same_tensors(swapped.collect(), segment)  # the outputs, as collectors see them
        swaps = plain.update(segment)["swaps"], swapped.update(segment)["swaps"]
        if update == 3:
            swapped.restart()
        assert swapped.trainer.status_fields()["replay"] == plain.trainer.status_fields()["replay"]
    assert swaps[0] == 0 < swaps[1]
    assert any(".optimizer." in name or "/optimizer." in name for name in plain.state())
    assert_same_tensors(swapped.state(), plain.state())
    assert_same_tensors(swapped.version(), plain.version())


def test_a_version_holds_only_a_pointer_for_a_policy_in_the_store():
    run = multiagent_run("Cues", kwargs=FIVE, policies=SEPARATE, policy_map={"capacity": 2, "spill": "store"})
    run.train(1)
    for tensors in (*run.trainer.weights().values(), run.trainer.save()):
        assert sum(name.endswith("/ticket") for name in tensors) == 3
        assert len({name.partition("/")[0] for name in tensors if "/" in name and "ticket" not in name}) == 2


def test_a_collector_holds_the_policies_that_move_together_and_no_more():
    settings = {"policies": SEPARATE, "policy_map__capacity": 1, "collector__envs": 1}
    run = multiagent_run("Cues", kwargs={"count": 12, "playing": 2}, **settings)
    run.train(3)
    held = run.sampler()._actors._map
    assert len(held.resident) == 2
    assert held.swaps > 10


def test_a_collector_whose_version_has_left_the_store_waits_for_a_newer_one():
    run = multiagent_run("Cues", kwargs=FIVE, policies=SEPARATE, policy_map={"capacity": 1, "spill": "store"})
    run.sampler().load(run.trainer.weights()["acting"])
    run.objects.remove(run.objects.bundles("policies"))
    run.sampler().begin(0, 1)
    assert (run.sampler().record(lambda: False), run.sampler().failure) == (None, None)
    run.sampler().load(multiagent_run("Cues", kwargs=FIVE, policies=SEPARATE).trainer.weights()["acting"])
    assert run.collect(refresh=False)["steps"] == 128


def test_a_learner_whose_checkpoint_points_to_a_policy_that_is_gone_says_so_before_any_update():
    run = multiagent_run("Cues", kwargs=FIVE, policies=SEPARATE, policy_map={"capacity": 1, "spill": "store"})
    run.train(1)
    checkpoint = run.checkpoint()
    run.objects.remove(run.objects.bundles("policies"))
    with pytest.raises(Missing, match="has no run/policies/"):
        run.restart(checkpoint)


def test_a_resume_may_change_the_map_and_freeze_a_policy_in_the_store():
    spilling = {"capacity": 1, "spill": "store"}
    run = multiagent_run(
        "Cues", "dqn", {"count": 3}, policies={"p0": {}, "p1": {}, "p2": {}}, policy_map=spilling
    )
    run.train(3)
    before, config = run.state(), run.record.config
    changes = {"policy_map.capacity": 2, "policy_map.spill": "memory", "policies.p1.frozen": True}
    run.restart(record=replace(run.record, config=load_config(config.env.target, changes, config)))
    assert_same_tensors(run.state(), before)
    epsilons = [run.version()[f"p{n}/orders.epsilon"] for n in range(3)]
    np.testing.assert_allclose(epsilons, [0.4, 0, 0.4])
