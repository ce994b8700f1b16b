"""Trains Pong from pixels with its preset, and reports memory over time and bytes a step on the wire."""

import statistics
import sys

from benchmarks import machine
from benchmarks.arguments import parser_of
from benchmarks.live import live
from benchmarks.processes import exit_status, summed_pss_mb

MAX_BYTES_A_STEP = 2000
MAX_GROWTH = 1.1
QUARTERS = 4


def benchmark(minutes: float) -> int:
    with live(["ALE/Pong-v5"], 1) as run:
        samples_mb, until = [], run.tree.seconds + 60 * minutes
        while run.tree.seconds < until:
            run.tree.let_run(1)
            samples_mb.append(summed_pss_mb(run.tree.process))
        if not (keys := run.redis.keys("*:tally")) or not run.redis.hget(keys[0], "produced"):
            raise run.tree.failure(f"sent no segment in {minutes:g} minutes")
        tally = {name: int(run.redis.hget(keys[0], name)) for name in ("bytes", "produced")}

    size = len(samples_mb) // QUARTERS
    quarters = [statistics.median(samples_mb[n * size : (n + 1) * size]) for n in range(QUARTERS)]
    # The first quarter holds the start-up.
    growth, per_step = quarters[-1] / quarters[1], tally["bytes"] / tally["produced"]
    print(f"{tally['produced']:,} steps in {minutes:g} minutes, on {machine.hardware()}")
    print(f"Bytes a step on the wire: {per_step:.0f} (target: under {MAX_BYTES_A_STEP})")
    print(f"Median summed PSS by quarter, with Redis: {', '.join(f'{mb:.0f}' for mb in quarters)} MB")
    print(f"Last quarter over the second: {growth:.2f} (target: under {MAX_GROWTH})")
    return 0 if per_step < MAX_BYTES_A_STEP and growth < MAX_GROWTH else 1


def main() -> int:
    parser = parser_of("pong", __doc__)
    parser.add_argument("--minutes", type=float, default=3.0, help="of training (default: 3)")
    minutes = parser.parse_args().minutes
    if minutes < 0.2:
        parser.error("--minutes must be at least 0.2")
    return exit_status(lambda: benchmark(minutes))


if __name__ == "__main__":
    sys.exit(main())
