"""How `dqn` and `rainbow` keep a random action for several steps."""

from itertools import pairwise

import numpy as np
import pytest

from mqrl.algorithms.dqn.holds import Holds
from mqrl.run.configure import load_config, stored_config
from tests.support.small_runs import run_with_defaults, small_run

ACTIONS = 50
GREEDY = -1  # so that it is told from every random action


def walk(holds, epsilon, steps, count):
    """Returns the actions [steps, count] of so many episodes."""
    rng, state, actions = np.random.default_rng(0), np.zeros((count, holds.state_size), np.float32), []
    for _ in range(steps):
        action, state = holds.explore(np.full(count, GREEDY), np.full(count, epsilon), None, state, rng)
        actions.append(action)
    return np.array(actions)


@pytest.mark.parametrize("longest", [1, 3, 100])
@pytest.mark.parametrize("epsilon", [0, 0.05, 0.4, 1])
def test_epsilon_is_the_share_of_random_actions_at_an_episodes_start_and_later(longest, epsilon):
    random = walk(Holds(longest, 2), epsilon, 250, 1500) != GREEDY
    assert random[0].mean() == pytest.approx(epsilon, abs=0.03)
    assert random[100:].mean() == pytest.approx(epsilon, rel=0.1)


def test_a_hold_lasts_n_steps_with_odds_of_one_over_n_squared():
    actions = walk(Holds(4, ACTIONS), 1, 6, 10_000)
    lengths = (actions == actions[0]).cumprod(axis=0).sum(axis=0)
    odds = np.array([1, 1 / 4, 1 / 9, 1 / 16, 0, 0])  # but for the next hold's drawing the same action
    assert np.bincount(lengths, minlength=7)[1:] / 10_000 == pytest.approx(odds / odds.sum(), abs=0.02)


def test_a_held_action_that_becomes_illegal_is_not_taken():
    holds, rng, state = Holds(100, 3), np.random.default_rng(0), np.zeros((200, 2), np.float32)
    for step in range(12):
        mask = np.tile(np.arange(3) != step % 3, (200, 1))
        action, state = holds.explore(mask.argmax(axis=1), np.ones(200), mask, state, rng)
        assert set(action) == {0, 1, 2} - {step % 3}


def test_a_hold_carries_across_segments_and_ends_with_its_episode():
    run = small_run(
        "Constant", "dqn", {"action": "discrete of 300"}, collector__envs=1000, collector__segment_steps=3,
        algo__hold_steps=100, algo__warmup_steps=1, algo__replay_steps=9000,
    )  # fmt: skip
    choice = np.concatenate([run.collect()["choice"][..., 0] for _ in range(2)])
    repeats = (choice[1:] == choice[:-1]).mean(axis=1)
    assert repeats[:4].min() > 0.3  # an episode has five steps
    assert repeats[4] < 0.02


def test_a_policy_returns_a_state_only_while_it_explores():
    policy = small_run("Counter", "dqn", {"action": "discrete of 300"}, algo__hold_steps=100).policy()
    best, state = policy.act([1])
    assert state is None
    actions = []
    for _ in range(400):
        action, state = policy.act([1], state, deterministic=False)
        actions.append(action)
    assert sum(a == b != best for a, b in pairwise(actions)) > 15


@pytest.mark.parametrize(("hold_steps", "found"), [(None, True), (1, False)], ids=["defaults", "no holds"])
def test_the_warm_up_finds_a_goal_that_dithering_does_not(hold_steps, found):
    settings = {"collector.envs": 64, "collector.segment_steps": 400}
    settings |= {"algo.hold_steps": hold_steps} if hold_steps else {}
    segment = run_with_defaults("MountainCar-v0", "dqn", settings).collect()
    assert segment["terminated"].any() == found


@pytest.mark.parametrize("algo", ["dqn", "rainbow"])
def test_a_record_from_before_holds_has_none(algo):
    table = load_config("Own-v0", {"algo.name": algo}).table()
    del table["algo"]["hold_steps"], table["network"]["layer_norm"]
    resumed = load_config("Own-v0", {}, stored_config(table))
    assert (resumed.algo.hold_steps, resumed.network.layer_norm) == (1, False)
