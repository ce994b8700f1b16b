"""Trains Stable-Baselines3 on one workload and prints JSON. Runs in the peer's own virtual environment."""

import argparse
import json
import os
import statistics
import time
from collections import deque
from collections.abc import Callable
from importlib import metadata
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor

NO_STEP_LIMIT = 10**12
ZOO_SCHEDULE_STEPS = 100_000
FIRST_EVALUATION_SEED = 2**30  # as in mqrl
EVALUATE_EVERY_STEPS = 250
SAC_THREADS = 2


class Throughput(BaseCallback):
    """Counts whole cycles of rollout and update, leaving out the first as warm-up."""

    def __init__(self, measure_s: float) -> None:
        super().__init__()
        self.measure_s = measure_s
        self.warm: tuple[int, float] | None = None
        self.steps = 0
        self.seconds = 0.0

    def _on_rollout_start(self) -> None:
        steps, now = self.model.num_timesteps, time.perf_counter()
        if self.warm is not None:
            self.steps, self.seconds = steps - self.warm[0], now - self.warm[1]
        elif steps > 0:
            self.warm = (steps, now)

    def _on_step(self) -> bool:
        return self.seconds < self.measure_s


class UntilSolved(BaseCallback):
    def __init__(self, target_return: float, limit_s: float) -> None:
        super().__init__()
        self.target_return = target_return
        self.deadline = time.perf_counter() + limit_s
        self.returns: deque[float] = deque(maxlen=100)
        self.solved = False

    def _on_step(self) -> bool:
        ended = [float(info["episode"]["r"]) for info in self.locals["infos"] if "episode" in info]
        self.returns.extend(ended)
        if ended and len(self.returns) == self.returns.maxlen:
            self.solved = statistics.fmean(self.returns) >= self.target_return
        return not self.solved and time.perf_counter() < self.deadline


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


def throughput(policy: str, envs: VecEnv, batch_size: int, seed: int, measure_s: float) -> dict[str, Any]:
    model = PPO(policy, envs, n_steps=32, batch_size=batch_size, n_epochs=1, seed=seed, device="cpu")
    meter = Throughput(measure_s)
    model.learn(NO_STEP_LIMIT, callback=meter, log_interval=None)
    return {"steps": meter.steps, "seconds": meter.seconds}


def w1(seed: int, measure_s: float) -> dict[str, Any]:
    torch.set_num_threads(1)
    return throughput("MlpPolicy", cartpoles(512), 2048, seed, measure_s)


def w2(seed: int, limit_s: float, target_return: float) -> dict[str, Any]:
    """RL Zoo's tuned settings for CartPole-v1, from its hyperparams/ppo.yml."""
    torch.set_num_threads(1)

    # The mean of 100 episodes trails the policy, so a run may play on after the Zoo's schedule has ended.
    def falling_from(start: float) -> Callable[[float], float]:
        return lambda remaining: start * max(0.0, 1 - (1 - remaining) * NO_STEP_LIMIT / ZOO_SCHEDULE_STEPS)

    model = PPO(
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
    until_solved = UntilSolved(target_return, limit_s)
    model.learn(NO_STEP_LIMIT, callback=until_solved, log_interval=None)
    return {"steps": model.num_timesteps, "solved": until_solved.solved}


def pendulum_sac(seed: int) -> SAC:
    """RL Zoo's settings for Pendulum-v1 are the defaults, with this learning rate."""
    torch.set_num_threads(SAC_THREADS)
    return SAC("MlpPolicy", gymnasium.make("Pendulum-v1"), learning_rate=1e-3, seed=seed, device="cpu")


def w3(seed: int, limit_s: float, target_return: float) -> dict[str, Any]:
    model, deadline = pendulum_sac(seed), time.perf_counter() + limit_s
    envs = gymnasium.make_vec("Pendulum-v1", 20, disable_env_checker=True)
    mean = -np.inf
    while mean < target_return and time.perf_counter() < deadline:
        model.learn(EVALUATE_EVERY_STEPS, reset_num_timesteps=False, log_interval=None)
        obs, mean, over = envs.reset(seed=FIRST_EVALUATION_SEED)[0], 0.0, False
        while not over:  # all its episodes have the same length
            obs, reward, _, truncated, _ = envs.step(model.predict(obs, deterministic=True)[0])
            mean, over = mean + float(reward.mean()), truncated.all()
    return {"steps": model.num_timesteps, "solved": mean >= target_return}


def w3_rate(seed: int, measure_s: float) -> dict[str, Any]:
    model = pendulum_sac(seed).learn(150, log_interval=None)  # past its warm-up
    meter = Throughput(measure_s)
    model.learn(NO_STEP_LIMIT, callback=meter, reset_num_timesteps=False, log_interval=None)
    return {"steps": meter.steps, "seconds": meter.seconds}


def w4(seed: int, measure_s: float) -> dict[str, Any]:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    return throughput("CnnPolicy", NativePong(64), 256, seed, measure_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["w1", "w2", "w3", "w3-rate", "w4", "versions"])
    parser.add_argument("--seed", type=int)
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--target-return", type=float)
    args = parser.parse_args()
    packages = ("stable-baselines3", "torch", "numpy", "gymnasium", "ale-py")
    jobs: dict[str, Callable[[], dict[str, Any]]] = {
        "w1": lambda: w1(args.seed, args.seconds),
        "w2": lambda: w2(args.seed, args.seconds, args.target_return),
        "w3": lambda: w3(args.seed, args.seconds, args.target_return),
        "w3-rate": lambda: w3_rate(args.seed, args.seconds),
        "w4": lambda: w4(args.seed, args.seconds),
        "versions": lambda: {name: metadata.version(name) for name in packages},
    }
    print(json.dumps(jobs[args.job]()), flush=True)
    # W2 is timed from outside, and unloading torch is no part of solving it.
    os._exit(0)


if __name__ == "__main__":
    main()
