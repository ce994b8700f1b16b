"""Trains Pong from pixels with its preset, and reports memory over time and bytes a step on the wire."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

from benchmarks import machine
from benchmarks.processes import stop_tree, summed_pss_mb
from mqrl.broker.connection import Broker
from mqrl.broker.view import look
from mqrl.run.record import open_run
from mqrl.store import open_store
from tests.servers import RedisServer

MAX_BYTES_A_STEP = 2000
MAX_GROWTH = 1.1
QUARTERS = 4


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pong", description=__doc__)
    parser.add_argument("--minutes", type=float, default=3.0, help="of training (default: 3)")
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory(prefix="mqrl-benchmark-") as folder, RedisServer(folder) as redis:
        options = ["--run", "pong", "--store", f"{folder}/runs", "--redis", redis.url]
        command = [sys.executable, "-m", "mqrl", "train", "ALE/Pong-v5", "--minutes", str(minutes), *options]
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
        samples_mb, until = [], time.monotonic() + 60 * minutes
        try:
            while time.monotonic() < until and process.poll() is None:
                time.sleep(1)
                samples_mb.append(summed_pss_mb(process) + summed_pss_mb(psutil.Process(redis.pid)))
            if process.poll() is not None:
                return 1
            record = open_run(open_store(f"{folder}/runs"), "pong")[1]
            tally = look(Broker(redis.url, "pong", record.id)).tally
        finally:
            stop_tree(process)

    size = len(samples_mb) // QUARTERS
    quarters = [statistics.median(samples_mb[n * size : (n + 1) * size]) for n in range(QUARTERS)]
    # The first quarter holds the start-up.
    growth, per_step = quarters[-1] / quarters[1], tally["bytes"] / tally["produced"]
    print(f"{tally['produced']:,} steps in {minutes:g} minutes, on {machine.hardware()}")
    print(f"Bytes a step on the wire: {per_step:.0f} (target: under {MAX_BYTES_A_STEP})")
    print(f"Median summed PSS by quarter, with Redis: {', '.join(f'{mb:.0f}' for mb in quarters)} MB")
    print(f"Last quarter over the second: {growth:.2f} (target: under {MAX_GROWTH})")
    return 0 if per_step < MAX_BYTES_A_STEP and growth < MAX_GROWTH else 1


if __name__ == "__main__":
    sys.exit(main())
