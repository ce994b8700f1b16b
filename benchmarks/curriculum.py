"""Whether a curriculum solves a sparse task that the same steps without it do not, also through a kill.

It also times how long `mqrl set` takes to change a rate, from the command's start to the learner's receipt.
"""

import statistics
import sys
import time
from pathlib import Path

from benchmarks import machine
from benchmarks.arguments import parser_of
from benchmarks.live import OVERRUN_S, RUN, assignments, finish, live
from benchmarks.markdown import grid
from benchmarks.processes import exit_status

CONFIG = str(Path(__file__).parents[1] / "examples" / "harbour.toml")
STEPS, EPISODES, LIMIT_S = 100_000, 200, 600
VARIANTS = {"no curriculum": assignments("curriculum.stages=[]"), "curriculum": [], "curriculum, killed": []}


def success(variant: str, seed: int) -> float:
    """Returns the last version's share of successes. A learner is killed once in each later stage."""
    with live([CONFIG, "--steps", str(STEPS), *VARIANTS[variant]], seed) as run:
        where = ["--run", RUN, "--store", str(run.folder.parent)]
        for stage in (2, 3) if variant.endswith("killed") else ():
            run.tree.wait_for(
                lambda stage=stage: (run.summary().get("curriculum") or {}).get("stage", 0) >= stage,
                "a stage",
                OVERRUN_S,
                0.01,
            )
            run.tree.wait_for(run.kill_learner, "a learner", OVERRUN_S, 0.01)
        run.tree.process.wait(LIMIT_S)
        return finish(["eval", "--episodes", str(EPISODES), *where], LIMIT_S).report["info"]["is_success"]


def seconds_to_set(rounds: int) -> list[float]:
    with live([CONFIG], 1) as run:
        run.await_first_update()
        found = []
        for n in range(1, rounds + 1):
            started, where = time.monotonic(), ["--run", RUN, "--store", str(run.folder.parent)]
            assert finish(["set", f"algo.lr={n}e-5", *where], LIMIT_S).report["done"]
            found.append(time.monotonic() - started)
        return found


def main() -> int:
    parser = parser_of("curriculum", __doc__)
    parser.add_argument("--seeds", type=int, default=3, help="0 only times `mqrl set`")
    seeds = range(1, parser.parse_args().seeds + 1)

    def benchmark() -> int:
        rows = []
        for variant in VARIANTS if seeds else ():
            rows.append([variant, "; ".join(f"{success(variant, seed):.0%}" for seed in seeds)])
            print(*rows[-1], file=sys.stderr, flush=True)
        print(grid(["run", f"success after {STEPS:,} steps"], rows))
        times = seconds_to_set(9)
        print(f"\n`mqrl set`: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
        print(f"\nHardware: {machine.hardware()}")
        return 0

    return exit_status(benchmark)


if __name__ == "__main__":
    sys.exit(main())
