"""Trains each task with several agents, scores it with `mqrl eval`, and prints a table as Markdown."""

import argparse
import os
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

from benchmarks import machine
from benchmarks.processes import BenchmarkError, run_tree

SPREAD, CHAMPION = "mpe2.simple_spread_v4:parallel_env", "--version champion --episodes 200"
PERFECT = "--against perfect --simulations 25"


@dataclass(frozen=True)
class Task:
    train: str
    score: str


TASKS = {
    **{
        f"spread-{algo}{goal}": Task(
            f"{SPREAD} --algo {algo} --target-return {goal} --minutes 15",
            f"--version {version} --episodes 500",
        )
        for goal in (-20, -15)
        for algo, version in (("ppo", "latest"), ("maddpg", "best"))
    },
    "connect-four-ppo": Task(
        "pettingzoo.classic.connect_four_v3:env --set selfplay.enabled=true --minutes 5",
        "--version champion --episodes 1000 --against random",
    ),
    "tic-tac-toe-untrained": Task(
        "OpenSpiel/tic_tac_toe --algo alphazero --set algo.lr=0 --steps 1", f"--episodes 200 {PERFECT}"
    ),
    "tic-tac-toe": Task("OpenSpiel/tic_tac_toe --algo alphazero --minutes 5", f"{CHAMPION} {PERFECT}"),
    "connect-four": Task(
        "OpenSpiel/connect_four --algo alphazero --minutes 20",
        f"{CHAMPION} --against rollouts:1000 --simulations 100",
    ),
}


def mqrl(words: str, store: str) -> dict[str, Any]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("MQRL_")}
    command = [sys.executable, "-m", "mqrl", *words.split(), "--store", store, "--json"]
    return run_tree(command, timeout_s=1500, ok_statuses=(0, 3), env=env).report


def row(name: str, store: str) -> str:
    task = TASKS[name]
    run = mqrl(f"train {task.train} --seed 1 --run {name}", store)
    score = mqrl(f"eval {task.score} --run {name}", store)
    result = f"{score['mean']:.1f} an agent"
    if match := score["match"]:
        result = (
            f"{match['score']:.1%}: {match['wins']} wins, {match['draws']} draws, {match['losses']} losses"
        )
    missed = ", not reached" if run["reached"] is False else ""
    cost = f"{run['steps']['consumed'] / 1000:,.0f}k | {run['seconds']:,.0f} s{missed}"
    return f"| `{task.train}` | {cost} | `{task.score}` | {result} |"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agents", description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"{', '.join(TASKS)} (default: all)")
    parser.add_argument("--keep", metavar="DIR", help="keep the runs in this store")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.tasks if name not in TASKS]:
        parser.error(f"no task {unknown[0]!r}; choose from {', '.join(TASKS)}")
    print("| `mqrl train` | env steps | whole command | `mqrl eval` | result |\n|---|---|---|---|---|")
    try:
        with tempfile.TemporaryDirectory(prefix="mqrl-benchmark-") as store:
            for name in arguments.tasks or TASKS:
                print(row(name, arguments.keep or store), flush=True)
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"\nHardware: {machine.hardware()}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
