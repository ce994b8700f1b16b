"""W1's ceiling: its environments stepped with random actions and nothing else, by a process on each core."""

import json
import multiprocessing
import os
import sys
import time

from benchmarks import workloads
from benchmarks.processes import run_tree
from benchmarks.workloads import Run

ENVS = 64
WARM_S = 1.0


def w1(seed: int) -> Run:
    seconds = workloads.CEILING_MEASURE_S
    command = [sys.executable, "-m", "benchmarks.bare_envs", str(seed), str(seconds)]
    return Run(seed, run_tree(command, timeout_s=seconds + workloads.OVERRUN_S).report["steps"], seconds)


def _play(seed: int, start: float, end: float) -> int:
    """The steps made between the two times."""
    envs = [gymnasium.make("CartPole-v1", disable_env_checker=True) for _ in range(ENVS)]
    for n, env in enumerate(envs):
        env.reset(seed=seed * ENVS + n)
    rng, steps = np.random.default_rng(seed), 0
    while (now := time.monotonic()) < end:
        for env, action in zip(envs, rng.integers(2, size=ENVS).tolist(), strict=True):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        steps += ENVS if now >= start else 0
    return steps


if __name__ == "__main__":
    # Not in the benchmark's own process, where sharing them would lower the PSS of the runs that it measures.
    import gymnasium
    import numpy as np

    cores, start = len(os.sched_getaffinity(0)), time.monotonic() + WARM_S
    jobs = [(int(sys.argv[1]) * cores + core, start, start + float(sys.argv[2])) for core in range(cores)]
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        print(json.dumps({"steps": sum(pool.starmap(_play, jobs, chunksize=1))}))
