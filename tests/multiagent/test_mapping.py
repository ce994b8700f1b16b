"""The map from agents to policies, and what is refused in it."""

import pytest

from mqrl.config.sections import EnvSettings
from mqrl.envs.batch import InfoTotals
from mqrl.envs.describe import MaskFinder
from mqrl.envs.pettingzoo import pettingzoo_env
from mqrl.errors import BadInput
from mqrl.run.configure import load_config
from mqrl.wire.tensors import under
from tests.support.multiagent_envs import Cues
from tests.support.probing import probed
from tests.support.small_runs import SEPARATE, multiagent_config, multiagent_record, multiagent_run

THREE = {"count": 3}


def agents_of(record):
    return {name: entry.agents for name, entry in record.mapping.items()}


def test_with_no_map_all_agents_share_a_policy_that_has_no_name():
    record = multiagent_record("Cues", kwargs=THREE)
    assert record.policy().agents == (0, 1, 2)
    with pytest.raises(BadInput, match="has no name"):
        record.policy("p0")


def test_patterns_names_and_separate_policies_mix_in_any_order():
    names = ["red[0]", "red[1]", "blue_a", "blue_b", "judge"]
    policies = {"judge": {}, "blue": {"agents": "blue_?", "separate": True}, "red": {"agents": ["red[*]"]}}
    record = multiagent_record("Cues", kwargs={"names": names}, policies=policies)
    assert list(agents_of(record).items()) == [
        ("red", (0, 1)),
        ("blue_a", (2,)),
        ("blue_b", (3,)),
        ("judge", (4,)),
    ]
    with pytest.raises(BadInput, match="name one: 'red', 'blue_a'"):
        record.policy()
    with pytest.raises(BadInput, match="Did you mean 'judge'"):
        record.policy("juge")


def test_an_agents_name_stays_text():
    names = ["a", "a/b", "replay.x", "counts.", "é ü"]
    run = multiagent_run(
        "Cues", "dqn", {"names": names}, policies=SEPARATE, policy_map={"capacity": 2, "spill": "store"}
    )
    run.train(2)
    before = run.state()
    run.restart()
    assert run.state().keys() == before.keys()
    assert len({len(under(entry.prefix, before)) for entry in run.record.mapping.values()}) == 1
    assert not any(name.endswith("policy.weight") for name in under("replay.", before))


def test_one_agent_may_have_a_mask_and_another_none():
    class Half(Cues):
        def info(self, name):
            return {"action_mask": [1, 0]} if name == "p0" else {}

    env = pettingzoo_env(Half(), InfoTotals(EnvSettings(target="half")), MaskFinder("auto"), at_once=False)
    observations = env.reset(0).to_move
    assert (observations[0].mask.tolist(), observations[1].mask) == ([True, False], None)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"policies": {"p0": {}}}, "No policy plays 'p1', 'p2'"),
        ({"policies": {"a": {"agents": "*"}, "p1": {}}}, "'p1' is in two policies: a and p1"),
        ({"policies": {"a": {"agents": ["p0", "p11"]}}}, "policies.a.agents names 'p11'.*Did you mean 'p1'"),
        ({"policies": {"team": {}}}, "policies.team.agents names 'team'.*p0, p1, p2"),
        ({"policies": {"a": {"agents": "*", "frozen": True}}}, "Every policy is frozen"),
        (
            {"policies": {"a": {"agents": ["p0", "p1"], "separate": True}, "p0": {"agents": "p2"}}},
            "named 'p0'",
        ),
        ({"policies": {"a b": {"agents": "*"}}}, "'a b' cannot name a policy"),
        ({"kwargs": {"floats": ["p1"]}}, "'p0' and 'p1' cannot share a policy.*separate=true"),
        ({"policies__a__agent": "*"}, "Did you mean 'policies.a.agents'"),
        ({"policies__a__frozn": True}, "Did you mean 'policies.a.frozen'"),
        ({"policies__a__lr": 0.1}, "Did you mean 'policies.a.algo.lr'"),
        ({"policies__a__hidden": [4]}, "Did you mean 'policies.a.network.hidden'"),
        ({"policies__a__algo__gama": 0.1}, "Did you mean 'policies.a.algo.gamma'"),
        ({"policies__a__algo__tau": 0.1}, "no setting 'policies.a.algo.tau'"),
        ({"policies__a__algo__n_steps": 2}, "It belongs to --algo dqn"),
        ({"policies__a__algo__gamma": 2}, "policies.a.algo.gamma = 2"),
        ({"policies__a__network__hiden": [4]}, "Did you mean 'policies.a.network.hidden'"),
        ({"policies__a__start__rn": "x"}, "Did you mean 'policies.a.start.run'"),
        ({"policies__a__algo__name": "dqn"}, "policies.a.algo.name is the same for all"),
        ({"policies__a": "p0"}, "policies.a should be a table"),
        ({"polices__a__agents": "*"}, "Did you mean 'policies"),
        ({"algo": "dqn", "policies__a__network__memory": "gru"}, "cannot train network.memory"),
        ({"algo": "dqn", "algo__replay_steps": 400}, "moves of all agents: 1,152 or more"),
        ({"algo": "maddpg", "policies__a__algo__minibatch_size": 8}, "minibatch_size is the same for all"),
        ({"algo": "maddpg", "algo__critic_sees": ["p7"]}, "algo.critic_sees names 'p7'"),
        ({"algo": "maddpg", "env": "Turns", "kwargs": {}}, "maddpg needs agents that move at once"),
        ({"algo": "sac"}, "sac needs Box actions"),
    ],
)
def test_a_map_that_does_not_fit_is_refused_with_its_cause(settings, complaint):
    with pytest.raises(BadInput, match=complaint):
        multiagent_record(**{"env": "Cues", "kwargs": THREE, **settings})


def test_a_resume_may_change_how_a_policy_learns_but_not_whom_it_plays():
    stored = multiagent_config("Cues", policies={"p0": {"algo": {"lr": "3e-4"}}, "p1": {}})
    changes = {"policies.p1.frozen": True, "policies.p1.algo.gamma": 0.5, "policy_map.capacity": 1}
    resumed = load_config(stored.env.target, changes, stored)
    assert resumed.of_policy(resumed.policies["p0"], 0).algo.lr.at(0) == 3e-4
    assert resumed.policies["p1"].frozen
    for key, value in {
        "p0.agents": "*",
        "p0.network.hidden": [3],
        "p0.start.run": "x",
        "new.frozen": True,
    }.items():
        with pytest.raises(BadInput, match=f"cannot change(.|\n)*policies.{key.split('.')[0]}"):
            load_config(stored.env.target, {f"policies.{key}": value}, stored)


class Dealer(Cues):
    def __init__(self, seeds):
        super().__init__(8)
        self.seeds = seeds

    def reset(self, seed=None, options=None):
        return super().reset(seed if self.seeds else None)


@pytest.mark.parametrize("seeds", [True, False])
def test_check_says_whether_a_seed_repeats_an_episode(seeds, monkeypatch):
    monkeypatch.setattr("mqrl.checks.probe.THOROUGH", (30, 1000))
    found = probed("tests.multiagent.test_mapping:Dealer", thorough=True, seeds=seeds)["findings"]
    assert ("will not repeat" in str(found)) != seeds
