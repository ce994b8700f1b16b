"""Trains Stable-Baselines3 on one workload."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from job import Job, serve
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecMonitor

NO_STEP_LIMIT = 10**12
ZOO_SCHEDULE_STEPS = 100_000
EVALUATE_EVERY_STEPS = 250
SAC_THREADS = 2


class AfterUpdates(BaseCallback):
    def __init__(self, tell: Callable[[int], None]) -> None:
        super().__init__()
        self.tell = tell

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps:
            self.tell(self.model.num_timesteps)

    def _on_step(self) -> bool:
        return True


class Episodes(BaseCallback):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job

    def _on_step(self) -> bool:
        ended = [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
        self.job.played(ended, self.num_timesteps)
        return True


class NativePong(VecEnv):
    """ale-py's C++ vector environment, which is faster for SB3 than its own Atari wrappers."""

    def __init__(self, count: int) -> None:
        # Imported here so that the CartPole workloads pay neither its time nor its memory.
        import ale_py

        gymnasium.register_envs(ale_py)
        self.native = gymnasium.make_vec("ALE/Pong-v5", count, autoreset_mode="SameStep")
        super().__init__(count, self.native.single_observation_space, self.native.single_action_space)

    def reset(self) -> np.ndarray:
        return self.native.reset(seed=self._seeds[0])[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.native.send(actions)

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        obs, reward, terminated, truncated, _ = self.native.recv()
        # No episode reaches the time limit within a run, so PPO never needs a final observation.
        return obs, reward.astype(np.float32), terminated | truncated, [{} for _ in range(self.num_envs)]

    def close(self) -> None:
        self.native.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.native, attr_name)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    def set_attr(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError

    def env_method(self, *args: Any, **kwargs: Any) -> list[Any]:
        raise NotImplementedError


def cartpoles(count: int) -> VecEnv:
    return DummyVecEnv([lambda: gymnasium.make("CartPole-v1", disable_env_checker=True)] * count)


def cartpole_ppo(seed: int) -> PPO:
    """RL Zoo's tuned settings for CartPole-v1, from its hyperparams/ppo.yml."""
    torch.set_num_threads(1)

    # The mean of 100 episodes trails the policy, so a run may play on after the Zoo's schedule has ended.
    def falling_from(start: float) -> Callable[[float], float]:
        return lambda remaining: start * max(0.0, 1 - (1 - remaining) * NO_STEP_LIMIT / ZOO_SCHEDULE_STEPS)

    return PPO(
        "MlpPolicy",
        VecMonitor(cartpoles(8)),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        ent_coef=0.0,
        learning_rate=falling_from(1e-3),
        clip_range=falling_from(0.2),
        seed=seed,
        device="cpu",
    )


def throughput(job: Job, policy: str, envs: VecEnv, batch_size: int) -> None:
    model = PPO(policy, envs, n_steps=32, batch_size=batch_size, n_epochs=1, seed=job.seed, device="cpu")
    model.learn(NO_STEP_LIMIT, AfterUpdates(job.trained), log_interval=None)


def w1(job: Job) -> None:
    torch.set_num_threads(1)
    throughput(job, "MlpPolicy", cartpoles(512), 2048)


def w2(job: Job) -> None:
    cartpole_ppo(job.seed).learn(NO_STEP_LIMIT, Episodes(job), log_interval=None)


def w3(job: Job) -> None:
    """RL Zoo's settings for Pendulum-v1 are the defaults, with this learning rate."""
    torch.set_num_threads(SAC_THREADS)
    model = SAC("MlpPolicy", gymnasium.make("Pendulum-v1"), learning_rate=1e-3, seed=job.seed, device="cpu")
    envs = gymnasium.make_vec("Pendulum-v1", 20, disable_env_checker=True)
    while True:
        model.learn(EVALUATE_EVERY_STEPS, reset_num_timesteps=False, log_interval=None)
        job.evaluate(envs, lambda obs: model.predict(obs, deterministic=True)[0], model.num_timesteps)


def w4(job: Job) -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    throughput(job, "CnnPolicy", NativePong(64), 256)


def w6(job: Job) -> None:
    """RL Zoo's SAC for MuJoCo has the defaults, with 10,000 random steps first."""
    torch.set_num_threads(SAC_THREADS)
    model = SAC("MlpPolicy", gymnasium.make(job.env), learning_starts=10_000, seed=job.seed, device="cpu")
    while True:
        model.learn(EVALUATE_EVERY_STEPS, Episodes(job), reset_num_timesteps=False, log_interval=None)
        job.evaluate_if_due(lambda obs: model.predict(obs, deterministic=True)[0], model.num_timesteps)


def w7(job: Job) -> None:
    """Rollouts of 8 steps, so that the measurement spans several updates."""
    sys.path.append(str(Path(__file__).parents[1]))
    from sleepy import Uneven

    torch.set_num_threads(1)
    envs = SubprocVecEnv([Uneven] * job.copies, start_method="fork")  # the only one that fits in memory
    model = PPO(
        "MlpPolicy", envs, n_steps=8, batch_size=2 * job.copies, n_epochs=4, seed=job.seed, device="cpu"
    )
    model.learn(NO_STEP_LIMIT, AfterUpdates(job.trained), log_interval=None)


def first_update(job: Job) -> None:
    stop = AfterUpdates(lambda steps: job.finish(steps=steps))
    cartpole_ppo(job.seed).learn(NO_STEP_LIMIT, stop, log_interval=None)


if __name__ == "__main__":
    serve(
        {"w1": w1, "w2": w2, "w3": w3, "w4": w4, "w6": w6, "w7": w7, "first-update": first_update},
        ("stable-baselines3", "torch", "numpy", "gymnasium", "ale-py"),
    )
