import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple, flatten
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

import mqrl
from mqrl.broker.versions import Version
from mqrl.run.stored.best import record_score
from tests.support.parts import network_for
from tests.support.runs import ENVS, EXAMPLES, always, dice_run, random_weights, record_run, store_version
from tests.support.small_envs import Rewarded

OBS = {"velocity": [0, 0], "position": [0.8, -0.8]}


def test_a_policy_loads_with_no_redis_gymnasium_torch_or_environment(docking, tmp_path):
    shutil.copytree(docking, tmp_path / "runs")
    script = f"""
import json, sys
sys.modules.update(gymnasium=None, torch=None)
import mqrl
action, state = mqrl.load().act({OBS})
print(json.dumps([action.tolist(), state, [m for m in sys.modules if m.startswith("mqrl_user")]]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, check=True)
    action, state, environments = json.loads(done.stdout)
    assert action == mqrl.load("docking", docking).act(OBS)[0].tolist()
    assert (np.sign(action).tolist(), state, environments) == ([-1, 1], None, [])


def test_the_value_is_higher_at_the_dock(docking):
    policy = mqrl.load(store=docking)
    assert policy.value(OBS) + 2 < policy.value({"position": [0, 0], "velocity": [0, 0]}) < 1


def test_a_version_is_latest_best_or_a_number(tmp_path):
    objects, record = record_run(tmp_path, "run", "Own-v0", Rewarded.observation_space, Rewarded.action_space)
    with pytest.raises(mqrl.BadInput, match="no version yet"):
        mqrl.load(store=tmp_path)
    stored = [store_version(objects, 10 + action, always(record, action)) for action in range(3)]
    with pytest.raises(mqrl.BadInput, match="no best version"):
        mqrl.load(store=tmp_path, version="best")
    bundle, parts = stored[1]
    record_score(objects, Version(bundle, 1), parts, {"mean": 1.0})
    for version, action in (("latest", 2), ("best", 1), (10, 0), ("11", 1)):
        policy = mqrl.load("run", tmp_path, version)
        assert (policy.version, policy.act([0.0])[0]) == (10 + action, action)
    for arguments, complaint in (
        ({"version": 5}, "It has: 10, 11, 12"),
        ({"version": "newest"}, "a number, latest"),
        ({"run": "rum"}, "Did you mean 'run'"),
    ):
        with pytest.raises(mqrl.BadInput, match=complaint):
            mqrl.load(store=tmp_path, **arguments)
    objects.store.put(objects.key(stored[2][0], "acting"), b"rot")
    with pytest.raises(mqrl.MqrlError, match="Version 12 is damaged"):
        mqrl.load(store=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"obs": np.zeros((4, 2))}, "takes one Box"),
        ({"obs": (np.zeros(2), {})}, "takes one Box"),
        ({"obs": [np.nan, 0]}, "not finite"),
        ({"obs": [0, 0], "mask": [1, 1]}, "needs 3 flags"),
        ({"obs": [0, 0], "mask": [0, 0, 0]}, "is empty"),
        ({"obs": [0, 0], "state": np.zeros(3)}, "has 64 numbers, not 3"),
    ],
)
def test_a_policy_refuses_what_it_cannot_act_on(tmp_path, arguments, complaint):
    dice_run(tmp_path, {"network.memory": "gru"})
    with pytest.raises(mqrl.BadInput, match=complaint):
        mqrl.load(store=tmp_path).act(**arguments)


NESTED = Dict(arm=Tuple([Box(-3, 3, (2,)), Discrete(3)]), level=Box(-3, 3, ()))
MIXED = Dict(gear=Discrete(4, start=-1), push=Box(0, 2, (2,)))


def stacked(space, values):
    return concatenate(space, values, create_empty_array(space, len(values)))


@pytest.mark.parametrize(
    ("observation", "action", "settings"),
    [
        (NESTED, MIXED, {"network.memory": "lstm"}),
        (NESTED["arm"], Discrete(4), {"algo.name": "dqn"}),
        (Box(-3, 3, (3,)), MIXED, {"algo.name": "td3", "algo.noise": "ou"}),
        (Box(-3, 3, ()), Discrete(4), {"algo.name": "ars"}),
        (Dict(seen=Box(-3, 3, (3,)), action_mask=MultiBinary(4)), Discrete(4), {}),
    ],
)
def test_a_batch_gets_the_actions_that_its_observations_get_one_by_one(
    tmp_path, observation, action, settings
):
    inside = isinstance(observation, Dict) and "action_mask" in observation.spaces
    info = None if inside else {"action_mask": []}
    objects, record = record_run(tmp_path, "run", "Own-v0", observation, action, settings, info)
    store_version(objects, 1, random_weights(record))
    policy, rng, count = mqrl.load(store=tmp_path), np.random.default_rng(0), 3
    observation.seed(0)
    own, of_list, of_stack, seen = [None] * count, None, None, set()
    for step in range(6):
        obs, masks = (
            [observation.sample() for _ in range(count)],
            rng.permuted([[1, 1, 0, 0]] * count, axis=1),
        )
        if inside:
            obs, masks = [{**o, "action_mask": mask} for o, mask in zip(obs, masks, strict=True)], None
        if step == 3 and of_list is not None:  # an episode starts in one row
            own[1], of_list, of_stack[1] = None, [of_list[0], None, of_list[2]], 0
        wanted, own = zip(*map(policy.act, obs, own, [None] * count if inside else masks), strict=True)
        own = list(own)
        from_list, of_list = policy.act_batch(obs, of_list, None if inside else list(masks))
        from_stack, of_stack = policy.act_batch(stacked(observation, obs), of_stack, masks)
        for actions, states in ((from_list, of_list), (from_stack, of_stack)):
            assert actions in batch_space(action, count)
            for found, one in zip(iterate(batch_space(action, count), actions), wanted, strict=True):
                assert flatten(action, found) == pytest.approx(flatten(action, one), abs=1e-5)
            assert states is None if own[0] is None else states == pytest.approx(np.array(own), abs=1e-5)
        seen.update(map(str, wanted))
    assert len(seen) > 2


def test_a_batch_is_sampled_row_by_row_among_the_legal_actions(tmp_path):
    dice_run(tmp_path)
    masks = [[1, 0, 1]] * 500 + [None] * 500
    actions, _ = mqrl.load(store=tmp_path).act_batch(np.zeros((1000, 2)), masks=masks, deterministic=False)
    assert (set(actions[:500]), set(actions[500:])) == ({5, 7}, {5, 6, 7})


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"observations": np.zeros(2)}, "takes a list or a stack of Box"),
        ({"observations": {"position": np.zeros((4, 2))}}, "takes a list or a stack of Box"),
        ({"observations": [[0, 0], [0]]}, "has shape"),
        ({"observations": np.array([[0, 0], [0, np.inf]])}, "not finite"),
        ({"observations": []}, "is empty"),
        ({"observations": None}, "should be a list or an array"),
        ({"observations": [[0, 0]] * 2, "masks": [1, 1, 1]}, "3 entries, and there are 2"),
        ({"observations": [[0, 0]] * 2, "masks": [[1, 1, 1], [0, 0, 0]]}, "is empty"),
        ({"observations": [[0, 0]] * 2, "states": np.zeros(64)}, "64 entries, and there are 2"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(tmp_path, arguments, complaint):
    dice_run(tmp_path, {"network.memory": "gru"})
    with pytest.raises(mqrl.BadInput, match=complaint):
        mqrl.load(store=tmp_path).act_batch(**arguments)


def test_a_new_run_starts_where_another_ended_and_outlives_it(cli, docking):
    shutil.copytree(docking, "elsewhere")
    start = ["--set", "start.run=docking", "--set", "start.store=elsewhere", "--set", "eval.enabled=false"]
    assert cli("init", EXAMPLES / "docking.toml", "--run", "heir", *start).status == 0
    shutil.rmtree("elsewhere")
    heir = cli(
        "train", EXAMPLES / "docking.toml", "--run", "heir", "--steps", 3000, "--collectors", 1, "--json"
    )
    assert heir.json["steps"]["consumed"] < 5000
    assert heir.json["return_mean"] > -15  # random play scores about -48


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([EXAMPLES / "docking.toml", "--set", "network.hidden=[32]"], "network.hidden: [64, 64] -> [32]"),
        ([f"{ENVS}:Dice"], "actions: Box(2, float32) -> Discrete(3, start=5)"),
    ],
)
def test_a_start_from_weights_that_do_not_fit_is_refused(cli, docking, words, complaint):
    ended = cli("init", *words, "--set", "start.run=docking", "--set", f"start.store={docking}")
    assert ended.status == 2
    assert complaint in ended.err
    assert not list(Path().glob("runs/*"))


def test_a_mask_inside_the_observation_is_found(tmp_path):
    observation = Dict(seen=Rewarded.observation_space, action_mask=MultiBinary(3))
    objects, record = record_run(tmp_path, "run", "Own-v0", observation, Rewarded.action_space)
    store_version(objects, 1, always(record, 0))
    policy = mqrl.load(store=tmp_path)
    assert [policy.act({"seen": [0], "action_mask": mask})[0] for mask in ([1, 1, 1], [0, 0, 1])] == [0, 2]


def replay_policy(store, algo, action, **settings):
    """With the learner's network, and its input for the observation [0.5, -1]."""
    settings = {"algo.name": algo, "algo.reward_scale": 4, "network.hidden": [16], **settings}
    info = {} if isinstance(action, Box) else {"action_mask": []}
    objects, record = record_run(store, "run", "Own-v0", Box(-3, 3, (2,)), action, settings, info)
    weights, network = random_weights(record), network_for(record.net_spec).requires_grad_(False)
    store_version(objects, 1, weights)
    network.load_arrays(weights)
    return mqrl.load(store=store), network, [torch.tensor([[0.5, -1]])]


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("algo", ["dqn", "rainbow"])
def test_a_q_policy_values_its_best_legal_action_or_a_given_one(tmp_path, algo, backend):
    policy, network, seen = replay_policy(
        tmp_path, algo, Discrete(4, start=2), **{"collector.backend": backend}
    )
    obs, q = [0.5, -1], network.expected(network.atoms(seen))[0].numpy() / 4
    assert [policy.value(obs, action=2 + n) for n in range(4)] == pytest.approx(q, abs=1e-5)
    second, best = np.argsort(q)[-2:]
    for mask, option in ((None, best), (np.arange(4) != best, second)):
        assert policy.act(obs, mask=mask) == (2 + option, None)
        assert policy.value(obs, mask=mask) == pytest.approx(q[option], abs=1e-5)
    for action in (1, 6, 2.5, [2, 3], "left"):
        with pytest.raises(mqrl.BadInput, match="is not in Discrete"):
            policy.value(obs, action=action)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("algo", ["ddpg", "td3", "sac"])
def test_a_critic_values_the_policys_own_action_or_a_given_one(tmp_path, algo, dtype, backend):
    space = Box(dtype([10, -0.1]), dtype([12, 0.3]), dtype=dtype)
    policy, network, seen = replay_policy(tmp_path, algo, space, **{"collector.backend": backend})
    obs, own = [0.5, -1], network(seen, torch.zeros(0))[0][:, :2].tanh()
    assert policy.act(obs)[0] == pytest.approx([11, 0.1] + own[0].numpy() * [1, 0.2], abs=1e-5)
    assert policy.value(obs) == pytest.approx(float(network.q(seen, own)) / 4, abs=1e-5)
    for action, scaled in (([11.5, 0], [0.5, -0.5]), (space.low, [-1.0, -1]), (space.high, [1.0, 1])):
        expected = float(network.q(seen, torch.tensor([scaled]))) / 4
        assert policy.value(obs, action=action) == pytest.approx(expected, abs=1e-5)
    for action in ([13, 0], [np.nan, 0], 11):
        with pytest.raises(mqrl.BadInput, match="is not in Box"):
            policy.value(obs, action=action)


def test_a_critic_values_a_masked_choice_with_its_floats(tmp_path):
    policy, network, seen = replay_policy(
        tmp_path, "td3", Dict(gear=Discrete(3, start=-1), push=Box(0, 2, (1,)))
    )
    obs = [0.5, -1]
    for mask in np.eye(3):
        action = policy.act(obs, mask=mask)[0]
        assert action["gear"] == mask.argmax() - 1
        expected = float(network.q(seen, torch.tensor([[*mask, action["push"][0] - 1]]).float())) / 4
        assert [policy.value(obs, mask=mask), policy.value(obs, action=action)] == pytest.approx(
            [expected] * 2, abs=1e-5
        )
