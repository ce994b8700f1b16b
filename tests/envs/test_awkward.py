"""Environments as people write them: what they give is taken as it is meant, in every kind of batch."""

import sys
from decimal import Decimal
from fractions import Fraction

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from mqrl import BadInput
from mqrl.acting.forward import open_session
from mqrl.config.sections import EnvSettings
from mqrl.envs.batch import Misbehaved
from mqrl.envs.describe import describe
from mqrl.envs.gymnasium import PythonBatch
from mqrl.envs.vector import VectorBatch
from mqrl.errors import Corrupt
from mqrl.gateway.protocol import Observations, Refusal
from mqrl.nets.export import to_onnx
from mqrl.run.configure import load_config, with_local_settings
from tests.support import awkward_envs as faults
from tests.support.parts import net_spec_for, network_for

pytestmark = pytest.mark.filterwarnings("error")

PAIR = "tests.support.awkward_multiagent_envs:Pair"
LEGAL = np.array([True, True, False])


def batch_of(make, mask="auto"):
    return PythonBatch([make(), make()], EnvSettings(target="", mask=mask), lambda: None)


def vector(kind, mode, apart=False):
    """A factory, for a config to name."""
    form = gym.vector.AsyncVectorEnv if apart else gym.vector.SyncVectorEnv
    make = [lambda: gym.wrappers.RecordEpisodeStatistics(getattr(faults, kind)())] * 4
    return form(make, autoreset_mode=AutoresetMode[mode], **({"context": "spawn"} if apart else {}))


def masked(where, name):
    class Masked(faults.Cue):
        action_space = spaces.Discrete(3)
        if where == "observation":
            observation_space = spaces.Dict(
                {"obs": faults.Cue.observation_space, name: spaces.MultiBinary(3)}
            )

        def show(self):
            return {"obs": super().show(), name: LEGAL} if where == "observation" else super().show()

        def reset(self, **options):
            return super().reset(**options)[0], {name: LEGAL} if where == "info" else {}

        def step(self, action):
            return *super().step(action)[:4], {name: LEGAL} if where == "info" else {}

    if where in ("method", "property"):
        setattr(Masked, name, (property if where == "property" else lambda f: f)(lambda self: LEGAL))
    return lambda: gym.wrappers.TimeLimit(gym.Wrapper(Masked()), 3)


@pytest.mark.parametrize(
    ("where", "name", "setting"),
    [
        ("info", "action_mask", "auto"),
        ("info", "action_masks", "auto"),
        ("info", "legal_action_mask", "auto"),
        ("observation", "action_mask", "auto"),
        ("observation", "action_masks", "auto"),
        ("observation", "mask", "auto"),
        ("method", "action_masks", "auto"),
        ("property", "action_masks", "auto"),
        ("method", "valid_action_mask", "auto"),
        ("info", "legal", "legal"),
        ("method", "legal", "legal()"),
        ("method", "legal", "legal"),
    ],
)
def test_a_mask_is_found_wherever_it_is_kept_and_under_wrappers(where, name, setting):
    envs = batch_of(masked(where, name), setting)
    assert (envs.reset(0)[1] == LEGAL).all()
    steps = [envs.step([np.zeros(2, int)]) for _ in range(3)]
    assert all((step.mask == LEGAL).all() for step in steps)
    assert (steps[-1].final[0][-1] == LEGAL).all()
    assert len(envs.spec.observation.leaves) == 1


def test_each_copy_of_a_vector_environment_is_asked_as_one_alone_would_be():
    asking = type("Asking", (faults.Cue,), {"get_action_mask": lambda self, state: LEGAL})
    for make, source in ((masked("method", "action_mask"), "action_mask()"), (asking, "none")):
        envs = VectorBatch(gym.vector.SyncVectorEnv([make] * 2), EnvSettings(target=""), lambda: None)
        envs.reset(0)
        assert envs.spec.mask_source == source


def test_a_mask_under_a_wrapper_that_changes_the_actions_is_passed_over():
    envs = batch_of(lambda: gym.wrappers.TransformAction(faults.MethodMask(), int, spaces.Discrete(2)))
    assert envs.reset(0)[1] is None


def test_masks_can_be_turned_off_and_a_name_that_is_not_there_is_refused():
    envs = batch_of(masked("info", "action_mask"), "none")
    assert envs.reset(0)[1] is None
    assert envs.step([np.zeros(2, int)]).mask is None
    with pytest.raises(BadInput, match=r"env.mask is 'legal\(\)', which the environment does not have"):
        batch_of(faults.MethodMask, "legal()").reset(0)


@pytest.mark.parametrize(
    ("env", "algo"),
    [("MethodMask", algo) for algo in ("ppo", "impala", "a3c", "ars", "dqn", "rainbow")]
    + [("MaskedPair", "ppo")],
)
def test_no_illegal_action_is_taken_in_training_evaluation_or_by_a_loaded_policy(default_run, env, algo):
    run, mask = default_run(env, algo).train_to(2000), getattr(faults, env)().action_masks()
    assert run.score() == 10
    policy = run.policy()
    assert {int(np.ravel(policy.act([1, 0], mask=mask, deterministic=False)[0])[0]) for _ in range(200)} <= {
        0,
        1,
    }
    with pytest.raises(BadInput, match=r"Pass mask=env.unwrapped.action_masks\(\)"):
        policy.act([1, 0])


def test_an_export_takes_the_mask_of_a_method(default_run):
    run = default_run("MaskedPair").train_to(2000)
    network = network_for(run.record.net_spec)
    network.load_arrays(run.version())
    inputs = {
        "obs": np.float32([[1, 0]] * 2),
        "action_mask": np.array([[1, 1, 0, 0, 1], [0, 0, 1, 1, 0]], bool),
    }
    assert open_session(to_onnx(run.record.net_spec, network, {})).run(None, inputs)[0].tolist() == [
        [0, 1],
        [2, 0],
    ]


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP", "DISABLED"])
@pytest.mark.parametrize("kind", ["MethodMask", "Counted", "TextBeside"])
def test_a_vector_environment_is_taken_alike(default_run, kind, mode):
    run = default_run("tests.envs.test_awkward:vector", "ppo", {"collector.envs": 4}, kind=kind, mode=mode)
    assert run.train_to(5000).score(4) == 10


def test_masks_are_fetched_from_the_processes_of_a_vector_environment():
    for kind, source in (("MethodMask", "action_masks()"), ("Cue", "none")):
        envs = VectorBatch(vector(kind, "NEXT_STEP", apart=True), EnvSettings(target=""), lambda: None)
        mask = envs.reset(0)[1]
        envs.close()
        assert envs.spec.mask_source == source
        assert mask is None or (mask == LEGAL).all()


@pytest.mark.parametrize("kind", ["MethodMask", "Counted", "TextBeside", "LooseTable", "ClearedReward"])
def test_several_agents_are_taken_alike(default_run, kind):
    assert default_run(PAIR, kind=kind).train_to(3000).score() == 10


@pytest.mark.parametrize("kind", ["Counted", "TextBeside", "LooseTable", "ClearedReward"])
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_an_ordinary_environment_is_learned_with_no_settings(default_run, kind, algo):
    run = default_run(kind, algo).train_to(5000 if algo == "ppo" else 2000)
    assert run.score() == 10
    env = getattr(faults, kind)()
    assert run.policy().act(env.reset(seed=0)[0])[0] == env.cue or kind == "ClearedReward"


@pytest.mark.parametrize("algo", ["ars", "maddpg"])
def test_an_algorithm_that_has_no_cnn_takes_a_board_as_a_table(default_run, algo):
    run = default_run(PAIR, algo, kind="LooseTable") if algo == "maddpg" else default_run("LooseTable", algo)
    assert run.train_to(3000).score() == 10


def test_a_picture_of_floats_with_no_bounds_gets_a_cnn():
    spec = describe(spaces.Box(-np.inf, np.inf, (48, 64, 1)), spaces.Discrete(2))
    assert [image.encoder for image in net_spec_for(spec).images] == ["nature"]
    assert not net_spec_for(spec, image_scale="declared").images


def test_the_gateway_takes_a_counter_that_is_one_over_only_at_an_episodes_end():
    observations = Observations(describe(faults.Counted.observation_space, spaces.Discrete(2)))
    record = observations.read({"cue": 1, "t": 10}, None, last=True)
    assert [leaf.tolist() for leaf in observations.arrays([record])[0]] == [[1], [9]]
    with pytest.raises(Refusal, match="obs.t has 10"):
        observations.read({"cue": 1, "t": 10}, None, last=False)


@pytest.mark.parametrize(
    "holder",
    [
        lambda: np.zeros(1),
        lambda: np.zeros((), np.int8),
        lambda: np.zeros((1, 1), np.float16),
        lambda: [0],
        lambda: torch.zeros(1),
    ],
)
def test_a_reward_that_is_overwritten_later_is_taken_by_value(holder):
    shared = holder()  # by both copies

    class Reusing(faults.Cue):
        def pay(self, action):
            shared[0 if isinstance(shared, list) else ...] = int(action) + 2
            return shared

    envs = batch_of(Reusing)
    envs.reset(0)
    assert envs.step([np.array([0, 1])]).reward.tolist() == [2, 3]


@pytest.mark.parametrize(
    "number", [Decimal("1.5"), Fraction(3, 2), np.longdouble(1.5), torch.tensor(1.5, requires_grad=True)]
)
def test_a_number_of_any_type_is_a_reward_an_observation_and_a_charted_field(number):
    class Exact(faults.Cue):
        def step(self, action):
            obs = number.expand(2) if isinstance(number, torch.Tensor) else [number, number]
            return obs, number, False, False, {"x": number}

    envs = PythonBatch([Exact()], EnvSettings(target="", info=["x"]), lambda: None)
    envs.reset(0)
    step = envs.step([np.zeros(1, int)])
    assert (step.obs[0].tolist(), step.reward.tolist(), envs.info.take().tolist()) == (
        [[1.5, 1.5]],
        [1.5],
        [[1.5, 1]],
    )


@pytest.mark.parametrize("reward", [None, "1", 1j])
def test_a_reward_that_is_no_number_is_refused(reward):
    envs = batch_of(type("Odd", (faults.Cue,), {"pay": lambda self, action: reward}))
    envs.reset(0)
    with pytest.raises(Misbehaved, match="must be one number"):
        envs.step([np.zeros(2, int)])


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
@pytest.mark.parametrize("field", ["observation", "reward"])
@pytest.mark.parametrize("size", [1e300, -1e300])
def test_a_number_that_float32_cannot_hold_costs_its_segment_and_causes_no_warning(
    default_run, algo, field, size
):
    run = default_run("OnceWild", algo, field=field, size=size)
    with pytest.raises(Corrupt, match="NaN or infinite value: -?inf"):
        run.train_to(2000)
    assert run.train_to(2500).score() == 10


def test_one_host_cannot_ask_for_a_process_a_copy():
    with pytest.raises(BadInput, match="whole run"):
        with_local_settings(load_config("CartPole-v1", {}), {"collector.vector": "process"})


def test_parts_that_no_network_can_take_are_left_out_at_any_depth():
    box = spaces.Box(0, 1, (2,))
    inner = spaces.Tuple([spaces.Sequence(box), box, spaces.Box(0, 1, (0,))])
    spec = describe(spaces.Dict(a=inner, b=spaces.Dict(c=spaces.Graph(box, None))), box)
    assert [leaf.path for leaf in spec.observation.leaves] == [("a", 1)]
    assert spec.left_out == (
        "observation['a'][0] (Sequence)", "observation['a'][2] (empty)", "observation['b']['c'] (Graph)",
    )  # fmt: skip
    with pytest.raises(BadInput, match="observation.note is Text"):
        describe(spaces.Dict(note=spaces.Text(3)), box)


def test_a_file_that_this_process_imports_sees_no_arguments_and_the_caller_keeps_its_own(
    tmp_path, monkeypatch
):
    (tmp_path / "net.py").write_text(
        "import argparse\nargparse.ArgumentParser().parse_args()\nclass Net: ...\n"
    )
    monkeypatch.setattr(sys, "argv", ["script.py", "--mine"])
    load_config("CartPole-v1", {"network.encoder": f"{tmp_path}/net.py:Net"})
    assert sys.argv == ["script.py", "--mine"]
