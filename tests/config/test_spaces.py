import numpy as np
import pytest
from gymnasium import spaces

from mqrl.envs.describe import describe
from mqrl.envs.make import make_batch
from mqrl.errors import BadInput
from mqrl.gateway.protocol import external_spec
from mqrl.run.configure import load_config, stored_config

BOX, TWO = '{ kind = "box", shape = [4] }', '{ kind = "discrete", n = 2 }'


@pytest.fixture
def load(tmp_path):
    def load(observation=BOX, action=TWO, more="", overrides=None, stored=None):
        lines = [
            f"{key} = {value}" for key, value in (("observation", observation), ("action", action)) if value
        ]
        (tmp_path / "sim.toml").write_text("\n".join(["[env]", *lines, more]))
        return load_config(str(tmp_path / "sim.toml"), overrides or {}, stored)

    return load


@pytest.mark.parametrize(
    ("written", "space"),
    [
        (BOX, spaces.Box(-np.inf, np.inf, (4,))),
        ('{ kind = "Box", low = [-1, -inf], high = 2.5 }', spaces.Box(np.float32([-1, -np.inf]), 2.5)),
        ('{ kind = "box", shape = [8, 8, 3], dtype = "uint8" }', spaces.Box(0, 255, (8, 8, 3), np.uint8)),
        ('{ kind = "box", shape = [2], dtype = "bool" }', spaces.Box(0, 1, (2,), np.bool_)),
        ('{ kind = "discrete", n = 3, start = -1 }', spaces.Discrete(3, start=-1)),
        ('{ kind = "MultiDiscrete", nvec = [2, 3], start = 1 }', spaces.MultiDiscrete([2, 3], start=[1, 1])),
        ('{ kind = "multi_binary", n = [2, 3] }', spaces.MultiBinary([2, 3])),
        (
            f'{{ kind = "dict", spaces.b = {TWO}, spaces.a = {{ kind="tuple", spaces = [{TWO}, {BOX}] }} }}',
            spaces.Dict(
                a=spaces.Tuple([spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (4,))]), b=spaces.Discrete(2)
            ),
        ),
    ],
)
def test_a_written_space_is_described_as_gymnasiums_own_is(load, written, space):
    config = stored_config(load(written, written).table())
    assert config.external
    assert external_spec(config) == describe(space, space)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ("4", "env.observation"),
        ("{ shape = [4] }", "env.observation should be a table with a kind"),
        ('{ kind = "boxx" }', "Did you mean 'box'"),
        ('{ kind = "box" }', "needs a shape"),
        ('{ kind = "box", shap = [4] }', "Did you mean 'env.observation.shape'"),
        ('{ kind = "box", shape = 4 }', "should be a list"),
        ('{ kind = "box", shape = [0] }', "env.observation.shape.0 = 0"),
        ('{ kind = "box", shape = [99999, 99999] }', "over the limit"),
        ('{ kind = "box", shape = [3], low = [0, 0] }', r"env.observation.low has shape \[2\]"),
        ('{ kind = "box", low = [1], high = [0] }', "low is above"),
        ('{ kind = "box", low = [[1], [1, 2]] }', "equal lengths"),
        ('{ kind = "box", shape = [1], high = 300, dtype = "uint8" }', "from 0 to 255"),
        ('{ kind = "box", shape = [1000, 1000] }', "gateway.max_request_mb to 4.001"),
        ('{ kind = "discrete" }', "env.observation.n is missing"),
        ('{ kind = "multi_discrete", nvec = [2, 0] }', "whole numbers from 1"),
        ('{ kind = "tuple", spaces = [] }', "1 to 500 parts"),
        (
            '{ kind = "dict", spaces = { arm = { kind = "discrete", n = 0 } } }',
            "env.observation.spaces.arm.n",
        ),
        (f'{{ kind = "dict", spaces = {{ action_mask = {BOX} }} }}', "env.masked = true"),
        (None, "needs both"),
    ],
)
def test_a_mistake_in_a_space_is_named(load, observation, message):
    with pytest.raises(BadInput, match=message):
        external_spec(load(observation))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env.target": "CartPole-v1"}, "remove env.target"),
        ({"env.wrappers": ["TimeLimit"]}, "need a Python environment"),
        ({"staleness.lockstep": True}, "cannot keep staleness.lockstep"),
        ({"algo.name": "dqn", "algo.offline": True, "start.archive": "old"}, "collects nothing"),
    ],
)
def test_settings_that_an_outside_simulator_cannot_have_are_refused(load, overrides, message):
    with pytest.raises(BadInput, match=message):
        load(overrides=overrides)


def test_masks_need_choices(load):
    assert external_spec(load(more="masked = true")).mask_in
    with pytest.raises(BadInput, match="no choices"):
        external_spec(load(action=BOX, more="masked = true"))


def test_a_space_given_on_resume_replaces_the_stored_one_so_that_a_change_shows(load):
    stored = load('{ kind = "box", shape = [4], low = 0 }')
    assert external_spec(load(stored=stored)) != external_spec(stored)
    assert load_config("external", {}, stored) == stored


def test_whatever_needs_an_environment_says_that_there_is_none(load):
    with pytest.raises(BadInput, match="no Python environment"):
        make_batch(load(), 1)
