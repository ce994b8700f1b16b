"""Checks that ten times the steps and versions take the same memory and Redis size, at the same speed.

W1 runs once. After warm-up, its first window is compared with an equal one that ends when the run has ten
times the steps, and ten times the versions, that it had at the end of the first. Redis holds the segments
since the last checkpoint, so its peak follows the speed. What must not grow is its size after a checkpoint.

A shared machine's speed drifts by more than the tolerance. So each window also times a fixed piece of Python
by CPU time, and speed is judged as steps per such piece. Plain steps a second stand beside that.
"""

import statistics
import sys
import time
from dataclasses import dataclass

from benchmarks import machine, mqrl_runs, workloads
from benchmarks.arguments import parser_of
from benchmarks.live import Live, live
from benchmarks.markdown import grid
from benchmarks.processes import BenchmarkError, exit_status, summed_pss_mb

TIMES = 10
TOLERANCE = 0.1
POLL_S = 0.05
MAX_WINDOWS = 28  # a steady run needs about 12


@dataclass(frozen=True)
class Window:
    steps: int
    versions: int
    pss_mb: float
    redis_low_mb: float
    redis_peak_mb: float
    steps_per_s: float
    steps_per_piece: float


def watch(run: Live, seconds: float) -> Window:
    before, until = run.summary(), run.tree.seconds + seconds
    pss_mb, redis_bytes, pieces_s = [], [], []
    while run.tree.seconds < until:
        run.tree.let_run(POLL_S)
        redis_bytes.append(run.redis.info("memory")["used_memory"])
        pieces_s.append(_time_a_piece())
        if len(pieces_s) % 20 == 1:
            pss_mb.append(summed_pss_mb(run.tree.process))
    after = run.summary()
    if not (steps := after["steps"]["consumed"] - before["steps"]["consumed"]):
        raise run.tree.failure(f"made no update in {seconds:g} s")
    rate = steps / (after["train_seconds"] - before["train_seconds"])
    sizes_mb = max(pss_mb), min(redis_bytes) / 1e6, max(redis_bytes) / 1e6
    return Window(
        after["steps"]["consumed"], after["version"], *sizes_mb, rate, rate * statistics.fmean(pieces_s)
    )


def _time_a_piece() -> float:
    started_s = time.thread_time()
    sum(len(str(n)) for n in range(10_000))
    return time.thread_time() - started_s


def benchmark(window_s: float) -> int:
    with live(mqrl_runs.w1_arguments(), 1) as run:
        run.await_first_update()
        run.tree.let_run(workloads.W1_WARM_S)
        first = last = watch(run, window_s)
        while last.steps < TIMES * first.steps or last.versions < TIMES * first.versions:
            if run.tree.seconds > MAX_WINDOWS * window_s + workloads.W1_WARM_S:
                raise BenchmarkError(f"The run has slowed down too far to get there: {first}, then {last}.")
            last = watch(run, window_s)
            print(last, file=sys.stderr)

    rows, met = [], []
    for label, name, spec, judged in (
        ("env steps so far", "steps", ",", False),
        ("versions so far", "versions", ",", False),
        ("peak summed PSS, MB", "pss_mb", ".0f", True),
        ("Redis after a checkpoint, MB", "redis_low_mb", ".2f", True),
        ("Redis at its peak, MB", "redis_peak_mb", ".2f", False),
        ("steps/s", "steps_per_s", ",.0f", False),
        ("steps in the CPU time of a fixed piece of Python", "steps_per_piece", ".1f", True),
    ):
        early, late = getattr(first, name), getattr(last, name)
        met += [abs(late / early - 1) <= TOLERANCE] if judged else []
        verdict = ("met" if met[-1] else "missed") if judged else ""
        rows.append([label, f"{early:{spec}}", f"{late:{spec}}", f"{late / early:.2f}", verdict])
    print(grid(["W1", "first window", "last window", "ratio", f"within {TOLERANCE:.0%}"], rows))
    print(f"\n- Hardware: {machine.hardware()}")
    return 0 if all(met) else 1


def main() -> int:
    parser = parser_of("tenfold", __doc__)
    parser.add_argument("--seconds", type=float, default=11.0, help="of each window (default: 11)")
    args = parser.parse_args()
    if args.seconds < 5:
        parser.error("--seconds must be at least 5")
    return exit_status(lambda: benchmark(args.seconds))


if __name__ == "__main__":
    sys.exit(main())
