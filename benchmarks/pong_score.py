"""Trains examples/pong_cpu.toml until 100 games average +15, through a kill and a stop.

The learner gets SIGKILL after a tenth of --interrupt-by steps, and the run is stopped and resumed after all
of them. The run is kept in --folder, so the same command goes on after it is stopped.
"""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import machine
from benchmarks.arguments import parser_of
from benchmarks.live import MQRL_COMMAND, RUN, Live, environment, finish
from benchmarks.processes import exit_status, running
from benchmarks.workloads import OVERRUN_S

CONFIG = Path(__file__).resolve().parents[1] / "examples" / "pong_cpu.toml"
LIMIT_S = 12 * 3600
EPISODES = 20


@contextlib.contextmanager
def timed(file: Path) -> Iterator[None]:
    """Adds a line with the seconds spent. A run's own clock starts anew with each learner."""
    started = time.monotonic()
    try:
        yield
    finally:
        with file.open("a") as lines:
            print(time.monotonic() - started, file=lines)


def interrupt(train: list[str], folder: Path, steps: int) -> None:
    """Trains for so many steps, with a kill on the way."""
    with running([*MQRL_COMMAND, *train], environment(), grace_s=OVERRUN_S) as tree:
        run = Live(tree, folder / RUN)
        tree.wait_for(lambda: run.consumed() >= steps / 10, "the kill", LIMIT_S, 1)
        tree.wait_for(run.kill_learner, "a learner", OVERRUN_S)
        goal = max(steps, run.consumed() + 1)
        tree.wait_for(lambda: run.consumed() >= goal, "the stop", LIMIT_S, 1)


def benchmark(folder: Path, target: float, steps: int, sticky: bool) -> int:
    where = ["--run", RUN, "--store", str(folder)]
    train = ["train", str(CONFIG), "--seed", "1", f"--target-return={target}", *where]
    train += ["--set", "env.target=ALE/Pong-v5"] if sticky else []
    folder.mkdir(parents=True, exist_ok=True)
    with timed(clock := folder / "seconds"):
        if not (receipt := folder / "interrupted").exists():
            interrupt(train, folder, steps)
            receipt.touch()
        status = finish(train, LIMIT_S).report
    minutes = sum(map(float, clock.read_text().split())) / 60
    score = finish(["eval", "--episodes", str(EPISODES), *where], LIMIT_S).report["mean"]
    print(f"Reached {target:+g}: {status['reached']}, after {minutes:.1f} minutes.")
    print(f"Steps: {json.dumps(status['steps'])}")
    print(f"The last version scores {score:+.1f} over {EPISODES} games.\nHardware: {machine.hardware()}")
    return 0 if status["reached"] else 1


def main() -> int:
    parser = parser_of("pong_score", __doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/pong"), help="empty it after a change")
    parser.add_argument("--target", type=float, default=15.0, help="the mean return (default: 15)")
    parser.add_argument("--interrupt-by", type=int, default=500_000, metavar="STEPS")
    parser.add_argument("--sticky", action="store_true", help="play ALE/Pong-v5, whose actions stick")
    asked = parser.parse_args()
    folder = asked.folder.resolve()
    return exit_status(lambda: benchmark(folder, asked.target, asked.interrupt_by, asked.sticky))


if __name__ == "__main__":
    sys.exit(main())
