"""EnvPool takes a gigabyte, so the set-up leaves it out. With the extra `envpool`, all of these run."""

import gymnasium as gym
import numpy as np
import pytest

from mqrl.envs import pool
from mqrl.envs.make import make_batch
from mqrl.run.configure import load_config

COPIES = 8


def config_of(target, **sections):
    return load_config(target, sections)


@pytest.fixture
def pooled():
    pytest.importorskip("envpool")
    return lambda env_id: make_batch(config_of(env_id), COPIES, pooled=True)


@pytest.mark.parametrize(
    "change",
    [
        {"env": {"target": "Pendulum-v1"}},
        {"env": {"kwargs": {"goal_velocity": 0.01}}},
        {"env": {"wrappers": ["NormalizeObservation"]}},
        {"env": {"info": ["prob"]}},
        {"collector": {"vector": "python"}},
        {"algo": {"name": "dqn"}},
        {"staleness": {"lockstep": True}},
    ],
    ids=str,
)
def test_a_run_that_asks_for_more_than_the_plain_task_keeps_gymnasium(monkeypatch, change):
    monkeypatch.setattr(pool, "is_installed", lambda package: True)
    assert pool.suits_pool(config_of("MountainCar-v0"), COPIES)
    assert not pool.suits_pool(config_of("MountainCar-v0", **change), COPIES)


def test_an_id_that_the_user_registered_anew_is_not_replaced(monkeypatch):
    monkeypatch.setattr(pool, "is_installed", lambda package: True)
    monkeypatch.setattr(gym.spec("MountainCar-v0"), "entry_point", "mine:Car")
    assert not pool.suits_pool(config_of("MountainCar-v0"), COPIES)


def put_in_state(env, obs):
    if env.spec.name == "Acrobot":
        env.state = np.array([*np.arctan2(obs[[1, 3]], obs[[0, 2]]), *obs[4:]], float)
    else:
        env.state = obs.astype(float)


def transitions(batch, env_id, steps):
    """Random ones: the observation, the action, the next observation, the reward, and both ends."""
    (space := gym.make(env_id).action_space).seed(0)
    before = batch.reset(1)[0][0].copy()
    for _ in range(steps):
        actions = np.array([space.sample() for _ in range(COPIES)])
        step = batch.step([actions])
        rows = before, actions, step.obs[0], step.reward, step.terminated, step.truncated
        yield from zip(*(column[step.valid] for column in rows), strict=True)
        before = step.obs[0].copy()


@pytest.mark.parametrize("env_id", ["Acrobot-v1", "MountainCar-v0"])
def test_each_step_is_the_one_that_gymnasium_takes_from_that_state(pooled, env_id):
    env, batch = gym.make(env_id).unwrapped, pooled(env_id)
    assert isinstance(batch.first_copy, pool.Pool)
    steps = list(transitions(batch, env_id, gym.spec(env_id).max_episode_steps))
    for before, action, after, reward, terminated, _ in steps:
        put_in_state(env, before)
        obs, their_reward, their_end, _, _ = env.step(action)
        np.testing.assert_allclose([*after, reward], [*obs, their_reward], atol=1e-3)
        assert terminated == their_end
    assert not any(step[-1] for step in steps[:-COPIES])
    assert any(step[-1] for step in steps[-COPIES:])


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "FrozenLake8x8-v1"])
def test_a_lake_has_gymnasiums_holes_and_slips(pooled, env_id):
    table, meant = gym.make(env_id).unwrapped.P, []
    for before, action, after, reward, terminated, truncated in transitions(pooled(env_id), env_id, 2000):
        outcomes = [outcome[1:] for outcome in table[before.item()][action.item()]]
        if not truncated:
            assert (after.item(), reward, terminated) in outcomes
        if len(set(outcomes)) == 3:
            meant.append(after.item() == outcomes[1][0])
    assert np.mean(meant) == pytest.approx(1 / 3, abs=0.03)


def test_the_seed_decides_the_episodes(pooled):
    batch = pooled("MountainCar-v0")
    first, other, again = (batch.reset(seed)[0][0].copy() for seed in (2**31 + 5, 6, 2**31 + 5))
    assert np.array_equal(first, again)
    assert len(np.unique([*first[:, 0], *other[:, 0]])) == 2 * COPIES


def test_new_arguments_bring_gymnasiums_copies_back(pooled):
    batch = pooled("MountainCar-v0")
    batch.reset(1)
    batch.arguments.change({"goal_velocity": 0.01})
    for _ in range(200):
        batch.step([np.zeros(COPIES, np.int64)])
    assert batch.first_copy.unwrapped.goal_velocity == 0.01
