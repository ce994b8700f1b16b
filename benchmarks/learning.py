"""Trains each task to its target return with its preset, and prints the learning table as Markdown."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.arguments import add_names, parser_of
from benchmarks.live import finish
from benchmarks.markdown import spread
from benchmarks.processes import BenchmarkError, exit_status
from mqrl.errors import MqrlError
from mqrl.fleet.location import RunLocation
from mqrl.run.record import open_run
from mqrl.run.reports.status import read_status
from mqrl.store import open_store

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
    kill_at: int | None = None  # consumed steps after which a collector gets SIGKILL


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
    **{f"cartpole-{algo}": Task(f"CartPole-v1 --algo {algo}", 475, 3) for algo in ("a3c", "ars")},
    "cartpole-a3c-killed": Task("CartPole-v1 --algo a3c", 475, 3, kill_at=40_000),
    "cartpole-ars-killed": Task("CartPole-v1 --algo ars", 475, 3, kill_at=1000),
    "swimmer-ars": Task("Swimmer-v5 --algo ars", 300, 3),
    "offline": Task(
        "Pendulum-v1 --algo td3 --set start.archive=source --set algo.offline=true --set algo.bc_alpha=2.5",
        -250,
        1,
        source="Pendulum-v1 --algo sac --run source --steps 20000 --set archive.enabled=true",
    ),
}


def train(arguments: str, seed: int, store: str) -> dict[str, Any]:
    options = ["--seed", str(seed), "--minutes", str(LIMIT_MINUTES), "--store", store]
    finished = finish(["train", *arguments.split(), *options], 60 * LIMIT_MINUTES + 120)
    return {**finished.report, "wall_s": finished.wall_s}


def train_and_kill(arguments: str, seed: int, store: str, kill_at: int) -> dict[str, Any]:
    killed_at = None
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train, arguments, seed, store)
        while killed_at is None and not wait([training], timeout=0.05).done:
            with contextlib.suppress(MqrlError, ProcessLookupError):  # the run is starting, or ending
                killed_at = _kill_a_collector(RunLocation(open_store(store), None, None), kill_at)
    run = training.result()
    if killed_at is None or run["steps"]["consumed"] <= killed_at:
        raise BenchmarkError(f"`{arguments}` with seed {seed} ended before a collector could be killed.")
    print(f"killed a collector at {killed_at:,} steps", file=sys.stderr)
    return run


def _kill_a_collector(place: RunLocation, kill_at: int) -> int | None:
    """Returns the steps consumed by then, or None if it is too early."""
    objects, record = open_run(place.store, None)
    if (broker := place.live_broker(objects, record)) is None:
        return None
    with contextlib.closing(broker):
        status = read_status(objects, record, broker)
        pids = [worker["pid"] for worker in status["workers"] if worker["role"] == "collector"]
        if not pids or status["steps"]["consumed"] < kill_at:
            return None
        os.kill(pids[0], signal.SIGKILL)
        return int(read_status(objects, record, broker)["steps"]["consumed"])


def row(task: Task) -> str:
    target = task.target() if callable(task.target) else task.target
    arguments = f"{task.arguments} --target-return {target:g}"
    runs = []
    for seed in range(1, task.seeds + 1):
        with tempfile.TemporaryDirectory(prefix="mqrl-benchmark-") as store:
            if task.source:
                train(task.source, seed, store)
            if task.kill_at:
                runs.append(run := train_and_kill(arguments, seed, store, task.kill_at))
            else:
                runs.append(run := train(arguments, seed, store))
        outcome = f"return {run['best_mean'] or run['return_mean']} after {run['steps']['consumed']:,} steps"
        print(f"{arguments}, seed {seed}: {outcome}, {run['wall_s']:.0f} s", file=sys.stderr, flush=True)
    steps = spread([run["steps"]["consumed"] / 1000 for run in runs], unit="k")
    reached = f"{sum(run['reached'] for run in runs)} of {len(runs)}"
    killed = f", a collector killed after {task.kill_at:,} steps" if task.kill_at else ""
    wall = spread([run["wall_s"] for run in runs], unit=" s")
    return f"| `mqrl train {arguments}`{killed} | {reached} | {steps} | {wall} |"


def benchmark(names: Iterable[str]) -> int:
    os.chdir(ROOT)
    print("| command | seeds that reached it | env steps | whole command |\n|---|---|---|---|")
    for name in names:
        print(row(TASKS[name]), flush=True)
    print(f"\nHardware: {machine.hardware()}")
    return 0


def main() -> int:
    parser = parser_of("learning", __doc__)
    add_names(parser, "task", TASKS)
    names = parser.parse_args().names or TASKS
    return exit_status(lambda: benchmark(names))


if __name__ == "__main__":
    sys.exit(main())
