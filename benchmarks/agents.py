"""Trains each task with several agents, scores it with `mqrl eval`, and prints a table as Markdown."""

import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from benchmarks import machine
from benchmarks.arguments import add_names, parser_of
from benchmarks.live import finish
from benchmarks.processes import exit_status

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
    return finish([*words.split(), "--store", store], 1500).report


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


def benchmark(names: Iterable[str], keep: str | None) -> int:
    print("| `mqrl train` | env steps | whole command | `mqrl eval` | result |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="mqrl-benchmark-") as store:
        for name in names:
            print(row(name, keep or store), flush=True)
    print(f"\nHardware: {machine.hardware()}")
    return 0


def main() -> int:
    parser = parser_of("agents", __doc__)
    add_names(parser, "task", TASKS)
    parser.add_argument("--keep", metavar="DIR", help="keep the runs in this store")
    args = parser.parse_args()
    return exit_status(lambda: benchmark(args.names or TASKS, args.keep))


if __name__ == "__main__":
    sys.exit(main())
