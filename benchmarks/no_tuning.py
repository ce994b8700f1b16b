"""How well the defaults learn tasks that mqrl has no preset for, as a share of published or usual scores.

Each task is built by a factory, and is given only its algorithm, its steps and a seed. Its score is the mean
return of the last version, over fresh episodes. Runs and scores are kept in --folder, so the same command
goes on after it is stopped, also in the middle of a run.
"""

import hashlib
import json
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import machine, unnamed
from benchmarks.arguments import add_names, parser_of
from benchmarks.live import finish
from benchmarks.markdown import grid
from benchmarks.processes import BenchmarkError, exit_status

LIMIT_S = 6 * 3600


@dataclass(frozen=True)
class Task:
    group: str
    env: str
    algo: str
    steps: int
    anchor: float  # the published score; or for a small task, the score to reach
    episodes: int = 10

    @property
    def name(self) -> str:
        return f"{self.algo}-{self.env.rpartition('/')[2].rpartition('-')[0].lower()}"

    def share(self, scores: Sequence[float]) -> float:
        """Returns the mean score over the anchor, up to 1; for a small task, the share that reach it."""
        if self.group == "small":
            return statistics.mean(score >= self.anchor for score in scores)
        return min(max(statistics.mean(scores) / self.anchor, 0.0), 1.0)


# The best of FlashSAC, XQC, CrossQ and SimbaV2 at 100,000 steps.
_COSTLY = {"HalfCheetah": 9815, "Hopper": 2828, "Walker2d": 3914, "Ant": 3881, "Humanoid": 6138}
# RL Zoo's PPO, tuned for each v3 task, at 1,000,000 steps.
_CHEAP = {"HalfCheetah": 5819, "Hopper": 2410, "Walker2d": 3479, "Ant": 1327}
TASKS = [
    *(Task("costly", f"{env}-v4", "sac", 100_000, anchor) for env, anchor in _COSTLY.items()),
    *(Task("cheap", f"{env}-v4", "ppo", 500_000, anchor) for env, anchor in _CHEAP.items()),
    *(Task("small", "LunarLander-v3", algo, 100_000, 200) for algo in ("dqn", "rainbow")),
    Task("small", "Acrobot-v1", "dqn", 30_000, -100),
    Task("small", "MountainCar-v0", "dqn", 150_000, -110),
    Task("small", "MountainCarContinuous-v0", "sac", 50_000, 90),
    Task("small", "Pendulum-v1", "sac", 6000, -200),
    Task("small", "Pendulum-v1", "ppo", 100_000, -200),
    Task("small", "LunarLander-v3", "ppo", 300_000, 200),
    Task("small", "BipedalWalker-v3", "ppo", 1_000_000, 270),
    Task("small", "FrozenLake8x8-v1", "ppo", 500_000, 0.6, episodes=100),
    Task("small", "MinAtar/Breakout-v1", "ppo", 1_000_000, 10, episodes=30),
]
SEEDS = {"costly": 2, "cheap": 3, "small": 3}


def result(task: Task, seed: int, folder: Path, fraction: float, settings: Sequence[str]) -> dict[str, Any]:
    """Trains and scores one run, unless that is done. Its `seconds` are None if it was resumed."""
    steps = round(task.steps * fraction)
    variant = (
        hashlib.sha256(json.dumps(sorted(settings)).encode()).hexdigest()[:6] if settings else "defaults"
    )
    run = f"{task.name}-{steps}-{variant}-{seed}"
    if not (file := folder / f"{run}.json").exists():
        where, resumed = ["--run", run, "--store", str(folder / "runs")], (folder / "runs" / run).exists()
        train = ["train", f"{unnamed.__file__}:{unnamed.factory_name(task.env)}", "--algo", task.algo]
        train += ["--steps", str(steps), "--seed", str(seed), *(f"--set={each}" for each in settings)]
        started = time.monotonic()
        if finish([*train, *where], LIMIT_S).report["state"] != "finished":
            raise BenchmarkError(f"The run {run} was stopped. Run this again to go on.")
        seconds = None if resumed else time.monotonic() - started
        score = finish(
            ["eval", "--version", "latest", "--episodes", str(task.episodes), *where], LIMIT_S
        ).report
        draft = file.with_suffix(".new")
        draft.write_text(json.dumps({"score": score["mean"], "seconds": seconds}))
        draft.replace(file)
        print(f"{run}: {score['mean']:,.5g}", file=sys.stderr, flush=True)
    return json.loads(file.read_text())


def report(results: dict[Task, list[dict[str, Any]]], fraction: float) -> str:
    rows, shares = [], {task.group: [] for task in results}
    for task, runs in results.items():
        scores, times = [run["score"] for run in runs], [run["seconds"] for run in runs if run["seconds"]]
        shares[task.group].append(share := task.share(scores))
        shown = ", ".join(f"{score:,.4g}" for score in scores)
        minutes = f"{statistics.mean(times) / 60:.1f}" if times else ""
        steps = f"{round(task.steps * fraction):,}"
        rows.append([task.env, f"`{task.algo}`", steps, shown, f"{task.anchor:,g}", f"{share:.0%}", minutes])
    headings = ["task", "algorithm", "steps", "score of each seed", "anchor", "share", "minutes a run"]
    means = "; ".join(f"{group} {statistics.mean(own):.0%}" for group, own in shares.items())
    return f"{grid(headings, rows)}\n\nMean share: {means}."


def main() -> int:
    parser = parser_of("no_tuning", __doc__)
    add_names(parser, "task", [*SEEDS, *(task.name for task in TASKS)])
    parser.add_argument(
        "--folder", type=Path, default=Path("build/no-tuning"), help="empty it after a change"
    )
    parser.add_argument("--seeds", type=int, help="default: 2 for the costly tasks, and 3 for the others")
    parser.add_argument("--fraction", type=float, default=1.0, help="of each task's steps, for a short trial")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting to try")
    asked = parser.parse_args()
    tasks = [task for task in TASKS if not asked.names or {task.group, task.name} & set(asked.names)]

    def benchmark() -> int:
        (folder := asked.folder.resolve()).mkdir(parents=True, exist_ok=True)
        # Seed by seed, so that a suite that is stopped early has tried every task.
        runs = [(n, task) for task in tasks for n in range(1, (asked.seeds or SEEDS[task.group]) + 1)]
        runs.sort(key=lambda run: run[0])
        results: dict[Task, list[dict[str, Any]]] = {task: [] for task in tasks}
        for seed, task in runs:
            results[task].append(result(task, seed, folder, asked.fraction, asked.set))
        print(f"{report(results, asked.fraction)}\n\nHardware: {machine.hardware()}")
        return 0

    return exit_status(benchmark)


if __name__ == "__main__":
    sys.exit(main())
