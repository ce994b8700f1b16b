"""Observations, rewards and masks, in the forms that environments give them."""

import re

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from mqrl.config.sections import EnvSettings
from mqrl.envs.batch import Misbehaved, as_numbers, flat_mask, leaf_value, require_legal_actions
from mqrl.envs.describe import IN_INFO, describe
from mqrl.envs.gymnasium import PythonBatch
from mqrl.errors import BadInput
from tests.support.known_answers import Counter, box

BYTES = box(2, low=0, high=255, dtype=np.uint8)
PARTS = spaces.Dict(arm=spaces.Discrete(2), push=box(1), wheels=spaces.MultiDiscrete([1, 2]))


def misbehaved(message):
    return pytest.raises(Misbehaved, match=re.escape(message))


def read(space, obs):
    return leaf_value(describe(space, PARTS).observation.leaves[0], obs)


@pytest.mark.parametrize(
    ("space", "obs", "expected"),
    [
        (box(1), 3, np.float32([3])),
        (box(), np.array([0.5]), np.float32(0.5)),
        (box(2, dtype=np.float64), (1, 2.5), np.float32([1, 2.5])),
        (box(2), np.array([1, 2.5], object), np.float32([1, 2.5])),
        (BYTES, np.array([[0.0], [255.0]]), np.uint8([0, 255])),
        (spaces.Discrete(2), True, np.int64(1)),
    ],
)
def test_an_observation_takes_its_declared_form(space, obs, expected):
    np.testing.assert_array_equal(read(space, obs), expected, strict=True)


@pytest.mark.parametrize(
    ("space", "obs", "message"),
    [
        (BYTES, np.array([0, 0.5]), "has the value 0.5, which its space's dtype, uint8, cannot hold"),
        (BYTES, np.array([0, 300]), "has the value 300"),
        (spaces.Discrete(3), 1.5, "has the value 1.5"),
        (box(2, 3), np.zeros((3, 2)), "has shape (3, 2), and its space says (2, 3)"),
        (box(1), None, "None is not made of numbers"),
        (spaces.Dict(speed=box(1)), {"sped": 1}, "The observation 'speed' is missing"),
    ],
)
def test_an_observation_that_would_be_misread_is_refused(space, obs, message):
    with misbehaved(message):
        read(space, obs)


def test_a_reward_that_is_no_number_is_shown():
    assert as_numbers([1, True, np.float32(0.5), np.array([2])], 4).tolist() == [1, 1, 0.5, 2]
    with misbehaved("must be one number, but a step gave None"):
        as_numbers([1.0, None], 2)
    with misbehaved("A step of 2 environments gave 1 rewards"):
        as_numbers(1.0, 2)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (np.int8([0, 1, 1, 1, 0]), [0, 1, 1, 1, 0]),
        ([False, True, True, True, False], [0, 1, 1, 1, 0]),
        ((np.float32([0, 1]), [[1], [1, 0]]), [0, 1, 1, 1, 0]),
        ({"wheels": (np.int8([1]), np.int8([1, 0])), "arm": [0, 1]}, [0, 1, 1, 1, 0]),
        ({"arm": [1, 0], "push": None, "wheels": None}, [1, 0, 1, 1, 1]),
    ],
)
def test_a_mask_is_flat_or_nested_as_the_actions_are(mask, expected):
    np.testing.assert_array_equal(flat_mask(describe(box(1), PARTS), mask), np.bool_(expected), strict=True)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 0], "It needs 3 flags"),
        ("all", "It needs 3 flags"),
        ([0, 1, 2], "has the value 2"),
        (np.array([0, -np.inf, 0]), "has the value -inf"),
    ],
)
def test_a_mask_that_is_not_a_flag_for_each_option_is_refused(mask, message):
    with misbehaved(message):
        flat_mask(describe(box(1), spaces.Discrete(3)), mask)


def test_every_choice_of_an_action_needs_a_legal_option():
    spec = describe(box(1), PARTS)
    require_legal_actions(spec, np.bool_([[0, 1, 1, 1, 0]]))
    with misbehaved("action_mask is empty"):
        require_legal_actions(spec, np.bool_([[1, 1, 0, 1, 1]]))


def test_a_mask_for_actions_with_no_choices_is_refused():
    with pytest.raises(BadInput, match="have no choices"):
        describe(box(1), box(1), IN_INFO)


def test_the_order_in_which_keys_are_declared_does_not_matter():
    items = [("b", box(1)), ("a", box(2))]
    assert describe(spaces.Dict(items), PARTS) == describe(spaces.Dict(items[::-1]), PARTS)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("reset", np.zeros(1), "reset() must return (observation, info)"),
        ("step", (np.zeros(1), 0, False, {}), "step() must return (observation, reward, terminated"),
        ("step", (np.zeros(1), 0, False, False, {"action_mask": [1, 0]}), "but reset() did not"),
    ],
)
def test_an_environment_that_breaks_the_contract_is_told_what_to_return(method, result, message):
    def try_it():
        envs.reset(0)
        envs.step([np.zeros(1, int)])

    env = Counter()
    setattr(env, method, lambda *args, **kwargs: result)
    envs = PythonBatch([env], EnvSettings(target=""), lambda: None)
    with misbehaved(message):
        try_it()


@pytest.mark.filterwarnings("error")
def test_copies_that_declare_float64_may_each_give_another_form_on_each_step():
    forms = [np.float64, np.float32, list, lambda pair: np.float64(pair).repeat(2)[::2]]

    class Varying(gym.Env):
        observation_space, action_space = box(2, dtype=np.float64), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.t = seed
            return np.zeros(2), {}

        def step(self, action):
            self.t += 1
            obs = np.array([1e300, 0]) if action else forms[self.t % 4]([self.t, 0.1])
            return obs, np.float64(0.1), False, False, {}

    envs = PythonBatch([Varying() for _ in forms], EnvSettings(target=""), lambda: None)
    envs.reset(0)
    for t in range(1, 5):
        step = envs.step([np.zeros(4, int)])
        np.testing.assert_array_equal(step.obs[0], np.float32([[t + n, 0.1] for n in range(4)]), strict=True)
        assert step.reward.tolist() == [0.1] * 4
    assert envs.step([np.ones(4, int)]).obs[0].tolist() == [[np.inf, 0]] * 4
