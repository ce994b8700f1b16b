"""Trains each task to its target return with its preset, and prints the learning table as Markdown."""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.processes import BenchmarkError, run_tree

ROOT = Path(__file__).parents[1]
LIMIT_MINUTES = 20
RANDOM_EPISODES = 50


def twice_random_frostbite() -> float:
    import ale_py
    import gymnasium as gym

    gym.register_envs(ale_py)
    env = gym.make("ALE/Frostbite-v5", obs_type="ram")
    env.action_space.seed(0)
    total = 0.0
    for seed in range(RANDOM_EPISODES):
        env.reset(seed=seed)
        ended = False
        while not ended:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, ended = total + float(reward), terminated or truncated
    return round(2 * total / RANDOM_EPISODES)


@dataclass(frozen=True)
class Task:
    arguments: str
    target: float | Callable[[], float]
    seeds: int
    source: str | None = None  # a run to make first, in the same store; it is not timed


TASKS = {
    "cartpole": Task("CartPole-v1", 475, 5),
    "cartpole-impala": Task("CartPole-v1 --algo impala", 475, 5),
    "acrobot": Task("Acrobot-v1", -100, 3),
    "pendulum": Task("Pendulum-v1", -200, 3),
    "lunar": Task("LunarLander-v3", 200, 3),
    "inverted": Task("InvertedPendulum-v5", 950, 3),
    "memory": Task("examples/hidden_velocity.toml", 400, 3),
    "cheetah": Task("HalfCheetah-v5", 2000, 1),
    "minatar": Task("MinAtar/Breakout-v1", 10, 1),
    "frostbite": Task("examples/frostbite_ram.toml", twice_random_frostbite, 1),
    **{f"cartpole-{algo}": Task(f"CartPole-v1 --algo {algo}", 475, 3) for algo in ("dqn", "rainbow")},
    **{f"pendulum-{algo}": Task(f"Pendulum-v1 --algo {algo}", -200, 3) for algo in ("ddpg", "td3", "sac")},
    "lunar-dqn": Task("LunarLander-v3 --algo dqn", 200, 1),
    "minatar-rainbow": Task("MinAtar/Breakout-v1 --algo rainbow", 10, 1),
    "offline": Task(
        "Pendulum-v1 --algo td3 --set start.archive=source --set algo.offline=true --set algo.bc_alpha=2.5",
        -250,
        1,
        source="Pendulum-v1 --algo sac --run source --steps 20000 --set archive.enabled=true",
    ),
}


def train(arguments: str, seed: int, store: str) -> dict[str, Any]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("MQRL_")}
    options = ["--seed", str(seed), "--minutes", str(LIMIT_MINUTES), "--store", store, "--json"]
    command = [sys.executable, "-m", "mqrl", "train", *arguments.split(), *options]
    finished = run_tree(command, timeout_s=60 * LIMIT_MINUTES + 120, ok_statuses=(0, 3), env=env)
    return {**finished.report, "wall_s": finished.wall_s}


def row(task: Task) -> str:
    target = task.target() if callable(task.target) else task.target
    arguments = f"{task.arguments} --target-return {target:g}"
    runs = []
    for seed in range(1, task.seeds + 1):
        with tempfile.TemporaryDirectory(prefix="mqrl-benchmark-") as store:
            if task.source:
                train(task.source, seed, store)
            runs.append(run := train(arguments, seed, store))
        outcome = f"return {run['best_mean'] or run['return_mean']} after {run['steps']['consumed']:,} steps"
        print(f"{arguments}, seed {seed}: {outcome}, {run['wall_s']:.0f} s", file=sys.stderr, flush=True)
    steps = _spread([run["steps"]["consumed"] / 1000 for run in runs], "k")
    reached = f"{sum(run['reached'] for run in runs)} of {len(runs)}"
    return (
        f"| `mqrl train {arguments}` | {reached} | {steps} | {_spread([r['wall_s'] for r in runs], ' s')} |"
    )


def _spread(values: list[float], unit: str) -> str:
    span = f" ({min(values):,.0f} to {max(values):,.0f})" if len(values) > 1 else ""
    return f"{statistics.median(values):,.0f}{unit}{span}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"{', '.join(TASKS)} (default: all)")
    names = parser.parse_args().tasks or list(TASKS)
    if unknown := [name for name in names if name not in TASKS]:
        parser.error(f"no task {unknown[0]!r}; choose from {', '.join(TASKS)}")
    os.chdir(ROOT)
    print("| command | seeds that reached it | env steps | whole command |\n|---|---|---|---|")
    try:
        for name in names:
            print(row(TASKS[name]), flush=True)
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"\nHardware: {machine.hardware()}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
