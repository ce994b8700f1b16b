"""CartPole with its velocities hidden, which only a policy with memory can balance.

mqrl train examples/hidden_velocity.py:make --set network.memory=gru
"""

import gymnasium as gym
import numpy as np

POSITION_AND_ANGLE = [0, 2]


def make(render_mode: str | None = None) -> gym.Env:
    env = gym.make("CartPole-v1", render_mode=render_mode)
    high = env.observation_space.high[POSITION_AND_ANGLE]
    space = gym.spaces.Box(-high, high, dtype=np.float32)
    return gym.wrappers.TransformObservation(env, lambda obs: obs[POSITION_AND_ANGLE], space)
