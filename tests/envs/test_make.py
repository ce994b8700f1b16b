import re
import sys

import gymnasium as gym
import numpy as np
import pytest

from mqrl.envs.gymnasium import PythonBatch
from mqrl.envs.make import copies_in_a_collector, make_batch
from mqrl.envs.vector import VectorBatch
from mqrl.errors import BadInput
from mqrl.run.configure import load_config

KNOWN = "tests.support.known_answers"


def started(target, count=2, seed=0, **settings):
    config = load_config(target, {key.replace("__", "."): value for key, value in settings.items()})
    envs = make_batch(config, count)
    return envs, envs.reset(seed)[0]


def refused(message):
    return pytest.raises(BadInput, match=re.escape(message))


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({}, VectorBatch),
        ({"collector__vector": "python"}, PythonBatch),
        ({"env__wrappers": ["FlattenObservation"]}, PythonBatch),
    ],
)
def test_cartpole_is_native_where_it_can_be_and_obeys_a_time_limit_either_way(settings, kind):
    envs, obs = started("CartPole", env__kwargs={"max_episode_steps": 3}, **settings)
    assert (type(envs), obs[0].shape) == (kind, (2, 4))
    steps = [envs.step([np.array([n % 2] * 2)]) for n in range(3)]
    assert [step.truncated.tolist() for step in steps] == [[False] * 2, [False] * 2, [True] * 2]


def test_copy_n_is_seeded_with_the_seed_plus_n():
    _, (obs,) = started("Pendulum-v1", seed=10)
    np.testing.assert_array_equal(obs, [gym.make("Pendulum-v1").reset(seed=seed)[0] for seed in (10, 11)])


def test_wrappers_are_applied_innermost_first_with_their_arguments():
    clip = {"name": "gymnasium.wrappers.ClipReward", "kwargs": {"max_reward": 1.5}}
    for wrappers, reward in (([f"{KNOWN}:Doubled", clip], 1.5), ([clip, f"{KNOWN}:Doubled"], 2)):
        envs, _ = started(f"{KNOWN}:Counter", env__wrappers=wrappers)
        assert envs.step([np.zeros(2, int)]).reward.tolist() == [reward] * 2


def test_lists_from_a_config_serve_as_shapes_and_bounds():
    envs, (obs,) = started(
        f"{KNOWN}:Strict",
        env__kwargs={"observation": "48x64x3", "action": "one float"},
        env__wrappers=[
            {"name": "ResizeObservation", "kwargs": {"shape": [40, 40]}},
            {"name": "RescaleAction", "kwargs": {"min_action": [0], "max_action": [5]}},
            {"name": "FrameStackObservation", "kwargs": {"stack_size": 2}},
        ],
    )
    assert obs.shape == (2, 2, 40, 40, 3)
    assert envs.spec.action.leaves[0].high == [5]


def test_a_factorys_vector_environment_keeps_its_size_and_takes_vector_wrappers():
    wrappers = [{"name": "ClipReward", "kwargs": {"max_reward": 0.5}}]
    config = load_config(f"{KNOWN}:uneven", {"env.kwargs.mode": "NEXT_STEP", "env.wrappers": wrappers})
    envs = make_batch(config, 16, sample=True)
    envs.reset(0)
    assert copies_in_a_collector(config, envs) == 3
    assert envs.step([np.zeros(3, int)]).reward.tolist() == [0.5] * 3


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("Cartpole-v1", {}, "Did you mean 'CartPole-v1'?"),
        ("CartPole-v9", {}, "Did you mean 'CartPole-v"),
        ("ALE/Pnog-v5", {}, "Did you mean 'ALE/Pong-v5'?"),
        ("?!", {}, "Give a Gymnasium id"),
        (f"{KNOWN}:Countre", {}, "Did you mean 'Counter'?"),
        (f"{KNOWN}:SPACES", {}, "Name a function or class"),
        (f"{KNOWN}:box", {}, "returned Box, not a gymnasium.Env"),
        (f"{KNOWN}:singleton", {}, "returned the same environment twice"),
        (f"{KNOWN}:Paying", {}, "missing a required argument: 'form'"),
        (
            f"{KNOWN}:Counter",
            {"env__kwargs__lenght": 3},
            "takes no argument 'lenght'. Did you mean 'length'?",
        ),
        ("CartPole-v1", {"env__kwargs__suton_barto_reward": True}, "Did you mean 'sutton_barto_reward'?"),
        ("ALE/Pong-v5", {"env__kwargs__dificulty": 1}, "Did you mean 'difficulty'?"),
        ("Pendulum-v1", {"env__wrappers": ["ClipActions"]}, "Did you mean 'ClipAction'?"),
        ("Pendulum-v1", {"env__wrappers": ["TimeLimit"]}, "'max_episode_steps'. Give it in the config's"),
        ("Pendulum-v1", {"collector__vector": "native"}, "Set collector.vector=auto"),
    ],
)
def test_a_mistake_in_naming_an_environment_is_refused_with_its_cure(target, settings, message):
    with refused(message):
        started(target, **settings)


def test_an_unsupported_part_of_an_action_is_refused_by_name():
    with refused("The space at action.seen.1 is Sequence"):
        started(f"{KNOWN}:Strict", env__kwargs={"action": "sequence"})


@pytest.mark.parametrize("role", ["observation", "action"])
@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("text", "The space at {} is Text"),
        ("graph", "The space at {} is Graph"),
        ("one of", "The space at {} is OneOf"),
        ("empty", "The {} space needs 1 to 500 parts"),
        ("vast", "The {} space has 1,000,000,000 discrete options"),
    ],
)
def test_an_unsupported_space_is_refused_by_name(role, space, message):
    with refused(message.format(role)):
        started(f"{KNOWN}:Strict", env__kwargs={role: space})


@pytest.mark.parametrize(
    ("target", "module", "extra"),
    [
        ("LunarLander-v3", "Box2D", "box2d"),
        ("HalfCheetah-v5", "mujoco", "mujoco"),
        ("ALE/Pong-v5", "ale_py", "atari"),
        ("PongNoFrameskip-v4", "ale_py", "atari"),
        ("MinAtar/Breakout-v1", "minatar", "minatar"),
    ],
)
def test_a_missing_extra_names_its_install_command(target, module, extra, monkeypatch):
    for name in [name for name in sys.modules if name.startswith((module, f"gymnasium.envs.{extra}"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, module, None)
    if extra in ("atari", "minatar"):  # these register their own ids
        monkeypatch.delitem(gym.registry, target, raising=False)
    with pytest.raises(BadInput, match=rf"{target} needs the {extra} extra.*pip install .*\[{extra}\]"):
        started(target)


def test_a_file_may_import_its_neighbour_register_an_id_and_share_a_modules_name(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "neighbour_of_random.py").write_text(f"from {KNOWN} import Numbered")
    (tmp_path / "random.py").write_text(
        "import gymnasium\nfrom neighbour_of_random import Numbered\ngymnasium.register('Mine-v0', Numbered)"
    )
    try:
        for name in ("Numbered", "Mine-v0"):
            assert started(f"{tmp_path}/random.py:{name}")[1][0].tolist() == [[0], [1]]
    finally:
        gym.registry.pop("Mine-v0", None)


def test_a_failure_in_the_users_own_module_keeps_its_traceback(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "broken_simulator.py").write_text("import absent_dependency")
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        started("broken_simulator:make")


def test_native_is_refused_where_only_the_plain_environment_takes_the_kwargs(monkeypatch):
    plain = "gymnasium.envs.classic_control:PendulumEnv"
    registration = gym.envs.registration.EnvSpec("Half-v0", plain, vector_entry_point=lambda num_envs: None)
    monkeypatch.setitem(gym.registry, "Half-v0", registration)
    assert type(started("Half-v0", env__kwargs={"g": 1.0})[0]) is PythonBatch
    for target in ("Half-v0", plain):
        with refused("gives no native vector environment"):
            started(target, env__kwargs={"g": 1.0}, collector__vector="native")
