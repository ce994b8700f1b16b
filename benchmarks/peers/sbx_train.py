"""Trains SBX, which is Stable-Baselines3's algorithms on JAX, on W5."""

import gymnasium
from job import Job, serve
from sbx import SAC
from stable_baselines3.common.vec_env import DummyVecEnv

ENVS = 32  # and as many gradient steps in each compiled call


def w5(job: Job) -> None:
    """Its defaults are the workload's: 256x256, 256 samples, and the actor on every gradient step."""
    envs = DummyVecEnv([lambda: gymnasium.make("HalfCheetah-v5", disable_env_checker=True)] * ENVS)
    model = SAC("MlpPolicy", envs, gradient_steps=ENVS, learning_starts=0, seed=job.seed, device="cpu")

    def count(*_: object) -> bool:
        job.trained(model._n_updates)
        return True

    model.learn(10**12, count, log_interval=None)


if __name__ == "__main__":
    serve({"w5": w5}, ("sbx-rl", "jax", "numpy", "gymnasium", "mujoco"))
