"""EnvPool's C++ versions of Gymnasium's small tasks, which collectors use where that extra is installed."""

import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from mqrl.config.packages import is_installed
from mqrl.config.sections import EnvSettings
from mqrl.config.settings import Config

# These have Gymnasium's dynamics, spaces and time limits, and step faster. Its Pendulum moves otherwise
# at top speed, its Box2D tasks have other spaces, its MuJoCo tasks bring their own build of the engine, and
# CartPole and Atari games have vector environments of their own, which are as fast.
SAME_TASKS = ("Acrobot-v1", "FrozenLake-v1", "FrozenLake8x8-v1", "MountainCar-v0")
LEAST_COPIES = 8  # a call costs as much as several steps in Python


def suits_pool(config: Config, count: int) -> bool:
    """Whether EnvPool can stand in for so many copies, and would make the run faster.

    A replay takes too few steps to repay the import. Lockstep must repeat on a host without EnvPool.
    """
    target = config.env.target
    return (
        target in SAME_TASKS
        and config.env == EnvSettings(target=target)
        and config.collector.vector == "auto"
        and count >= LEAST_COPIES
        and not (config.replay or config.staleness.lockstep or config.start.demos)
        and str(gym.spec(target).entry_point).startswith("gymnasium.envs.")
        and is_installed("envpool")
    )


class Pool(gym.vector.VectorEnv):
    """EnvPool as a vector environment. It takes its seed only when it is made, so `reset` makes it."""

    def __init__(self, env_id: str, count: int) -> None:
        with gym.make(env_id, disable_env_checker=True) as env:
            self.single_observation_space, self.single_action_space = env.observation_space, env.action_space
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.num_envs, self._id = count, env_id

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        import envpool

        # Copy n gets the seed plus n, in 32 bits.
        first = int(np.random.default_rng(seed).integers(2**30))
        limit = gym.spec(self._id).max_episode_steps
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # of its spaces, which go unused
            self._pool = envpool.make_gymnasium(
                self._id, num_envs=self.num_envs, num_threads=1, seed=first, max_episode_steps=limit
            )
            return self._pool.reset()[0], {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, reward, terminated, truncated, _ = self._pool.step(actions)
        return obs, reward, terminated, truncated, {}
