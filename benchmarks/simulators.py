"""What a step of a built-in task costs: alone, in mqrl's loop over Python copies, and in native code.

The last column needs the extra `envpool`. Sides take turns, and each figure is a median of microseconds.
"""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks import machine
from benchmarks.arguments import add_names, parser_of
from benchmarks.markdown import grid
from mqrl.config.packages import is_installed
from mqrl.config.sections import EnvSettings
from mqrl.envs import atari
from mqrl.envs.ids import look_up
from mqrl.envs.make import make_batch
from mqrl.envs.pool import SAME_TASKS, Pool
from mqrl.envs.vector import VectorBatch
from mqrl.errors import BadInput
from mqrl.run.configure import load_config

PONG = "ALE/Pong-v5"
TASKS = ("CartPole-v1", *SAME_TASKS, "MountainCarContinuous-v0", "Pendulum-v1", "HalfCheetah-v4", PONG)
COPIES, ROUNDS, TURN_S = 32, 5, 0.3

Stepper = Callable[[np.ndarray], Any]


def one_copy(env_id: str) -> gym.Env:
    if env_id == PONG:
        return atari.python_game(look_up(env_id, []), {})
    return gym.make(env_id, disable_env_checker=True)


def alone(env_id: str) -> Stepper:
    envs = [one_copy(env_id) for _ in range(COPIES)]
    for n, env in enumerate(envs):
        env.reset(seed=n)

    def step(actions: np.ndarray) -> None:
        for env, action in zip(envs, actions.tolist() if actions.ndim == 1 else actions, strict=True):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return step


def started(batch: Any) -> Stepper:
    batch.reset(0)
    return lambda actions: batch.step([actions])


def in_mqrl(env_id: str, vector: str) -> Stepper | None:
    config = load_config(env_id, {"collector.vector": vector})
    with contextlib.suppress(BadInput):  # there is no native one
        return started(make_batch(config, COPIES))
    return None


def in_pool(env_id: str) -> Stepper | None:
    if not is_installed("envpool"):
        return None
    if env_id == PONG:
        import envpool

        (games := envpool.make_gymnasium("Pong-v5", num_envs=COPIES, num_threads=1)).reset()
        return games.step
    return started(VectorBatch(Pool(env_id, COPIES), EnvSettings(target=env_id), lambda: None))


def microseconds(step: Stepper, actions: np.ndarray) -> float:
    start, calls = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < TURN_S:
        step(actions[calls % len(actions)])
        calls += 1
    return seconds / calls / COPIES * 1e6


def row(env_id: str) -> list[str]:
    sides = [alone(env_id), in_mqrl(env_id, "python"), in_mqrl(env_id, "native"), in_pool(env_id)]
    (space := one_copy(env_id).action_space).seed(0)
    actions = np.array([[space.sample() for _ in range(COPIES)] for _ in range(100)])
    rounds = [[side and microseconds(side, actions) for side in sides] for _ in range(ROUNDS)]
    return [
        env_id,
        *(f"{statistics.median(own):,.1f}" if own[0] else "" for own in zip(*rounds, strict=True)),
    ]


def main() -> int:
    parser = parser_of("simulators", __doc__)
    add_names(parser, "task", TASKS)
    rows = [row(env_id) for env_id in parser.parse_args().names or TASKS]
    print(grid(["task", "alone", "in mqrl's loop", "the id's own vector environment", "EnvPool"], rows))
    print(f"\nHardware: {machine.hardware()}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
