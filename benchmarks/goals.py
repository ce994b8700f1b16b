"""How often tasks that pay only at their goal are solved, with hindsight and without.

Each run has only its algorithm, its steps and a seed. Its score is the share of fresh episodes that the last
version ends in success. Scores are saved in --folder as they come, so the same command goes on after a stop.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks import machine
from benchmarks.arguments import add_names, parser_of
from benchmarks.live import finish
from benchmarks.markdown import grid
from benchmarks.processes import BenchmarkError, exit_status

EXAMPLES = Path(__file__).parents[1] / "examples"
LIMIT_S = 3600
EPISODES = 100


@dataclass(frozen=True)
class Task:
    target: str
    algo: str
    steps: int


TASKS = {
    "bits": Task(f"{EXAMPLES}/bit_flip.py:BitFlip", "dqn", 15_000),
    "reach": Task(f"{EXAMPLES}/reach.py:Reach", "sac", 3000),
}


def success(name: str, seed: int, folder: Path, *, hindsight: bool) -> float:
    """Trains and scores one run, unless that is done."""
    task = TASKS[name]
    run = f"{name}-{task.steps}-{'with' if hindsight else 'without'}-{seed}"
    if not (file := folder / f"{run}.json").exists():
        where = ["--run", run, "--store", str(folder / "runs")]
        train = ["train", task.target, "--algo", task.algo, "--steps", str(task.steps), "--seed", str(seed)]
        train += [] if hindsight else ["--set", "algo.hindsight=false"]
        if finish([*train, *where], LIMIT_S).report["state"] != "finished":
            raise BenchmarkError(f"The run {run} was stopped. Run this again to go on.")
        score = finish(["eval", "--version", "latest", "--episodes", str(EPISODES), *where], LIMIT_S).report
        draft = file.with_suffix(".new")
        draft.write_text(json.dumps({"success": score["info"]["is_success"], "return": score["mean"]}))
        draft.replace(file)
        print(f"{run}: {file.read_text()}", file=sys.stderr, flush=True)
    return float(json.loads(file.read_text())["success"])


def main() -> int:
    parser = parser_of("goals", __doc__)
    add_names(parser, "task", TASKS)
    parser.add_argument("--folder", type=Path, default=Path("build/goals"), help="empty it after a change")
    parser.add_argument("--seeds", type=int, default=3)
    asked = parser.parse_args()

    def benchmark() -> int:
        (folder := asked.folder.resolve()).mkdir(parents=True, exist_ok=True)
        rows, seeds = [], range(1, asked.seeds + 1)
        for name in asked.names or TASKS:
            scores = [[success(name, seed, folder, hindsight=on) for seed in seeds] for on in (True, False)]
            shown = [", ".join(f"{share:.0%}" for share in own) for own in scores]
            rows.append([name, f"`{TASKS[name].algo}`", f"{TASKS[name].steps:,}", *shown])
        print(grid(["task", "algorithm", "steps", "with hindsight", "without"], rows))
        print(f"\nHardware: {machine.hardware()}")
        return 0

    return exit_status(benchmark)


if __name__ == "__main__":
    sys.exit(main())
