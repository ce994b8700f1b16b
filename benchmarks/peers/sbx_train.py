"""Trains SBX, which is Stable-Baselines3's algorithms on JAX, on W5 and W6."""

from typing import Any

import gymnasium
from job import Job, serve
from sbx import SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

ENVS = 32  # and as many gradient steps in each compiled call


def w5(job: Job) -> None:
    """Its defaults are the workload's: 256x256, 256 samples, and the actor on every gradient step."""
    envs = DummyVecEnv([lambda: gymnasium.make("HalfCheetah-v5", disable_env_checker=True)] * ENVS)
    model = SAC("MlpPolicy", envs, gradient_steps=ENVS, learning_starts=0, seed=job.seed, device="cpu")

    def count(*_: object) -> bool:
        job.trained(model._n_updates)
        return True

    model.learn(10**12, count, log_interval=None)


def w6(job: Job) -> None:
    """RL Zoo's settings for MuJoCo are the defaults, with 10,000 random steps first."""
    envs = VecMonitor(DummyVecEnv([lambda: gymnasium.make(job.env, disable_env_checker=True)] * ENVS))
    model = SAC("MlpPolicy", envs, gradient_steps=ENVS, learning_starts=10_000, seed=job.seed, device="cpu")

    def judge(names: dict[str, Any], _: object) -> bool:
        job.played(
            [info["episode"]["r"] for info in names["infos"] if "episode" in info], model.num_timesteps
        )
        job.evaluate_if_due(lambda obs: model.predict(obs, deterministic=True)[0], model.num_timesteps)
        return True

    model.learn(10**12, judge, log_interval=None)


if __name__ == "__main__":
    serve({"w5": w5, "w6": w6}, ("sbx-rl", "jax", "numpy", "gymnasium", "mujoco"))
