"""How many requests an hour a run makes of its S3 store, by the count of a real MinIO.

Each case is `mqrl train` with default settings, on a real Redis. Counting starts once the run has made its
first update, and goes on for the given time. The exit status is 1 if a case is over its budget.
"""

import contextlib
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from benchmarks.arguments import add_names, parser_of
from benchmarks.machine import hardware
from benchmarks.markdown import grid
from tests.support.servers import Minio, RedisServer
from tests.support.shell import Shell

BUDGET = 2000  # requests an hour
KINDS = {"PutObject": "PUT", "ListObjectsV2": "LIST", "GetObject": "GET"}


@dataclass(frozen=True)
class Case:
    words: tuple[str, ...]
    paused: bool = False


CASES = {
    "small": Case(("CartPole-v1",)),
    "paused": Case(("CartPole-v1",), paused=True),
    "replay": Case(("Pendulum-v1", "--algo", "sac")),
    "self-play": Case(("OpenSpiel/tic_tac_toe", "--algo", "alphazero")),
}


def measure(case: Case, folder: Path, seconds: float) -> tuple[Counter[str], int]:
    """Returns the requests made in so many seconds, by kind, and the steps that were consumed meanwhile."""
    with RedisServer(folder) as redis, Minio(folder) as s3, Shell(folder) as shell:
        shell.env |= {**s3.env(), "MQRL_REDIS": redis.url, "MQRL_STORE": f"s3://{s3.bucket()}/runs"}

        def status() -> dict:
            return shell.run("status", "--json").json

        train = shell.start("train", *case.words, "--steps", "1e12")
        train.says(" steps/s")
        if case.paused:
            shell.run("pause")
        steps, before = status()["steps"]["consumed"], s3.requests()
        time.sleep(seconds)
        requests, last = s3.requests() - before, status()
        if last["state"] != ("paused" if case.paused else "running"):
            sys.exit(f"The run is {last['state']}:\n{train.err[-2000:]}")
        return requests, last["steps"]["consumed"] - steps


def main() -> None:
    parser = parser_of("s3_requests", __doc__)
    add_names(parser, "case", CASES, "small and paused")
    parser.add_argument("--minutes", type=float, default=10, help="for each case (default: 10)")
    args = parser.parse_args()
    rows, totals = [], []
    for name in args.names or ["small", "paused"]:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            requests, steps = measure(CASES[name], Path(folder), 60 * args.minutes)
        counts = [requests.pop(kind, 0) for kind in KINDS] + [requests.total()]
        hourly = [count * 60 / args.minutes for count in (sum(counts), *counts)]
        rows.append([name, *(f"{figure:,.0f}" for figure in (steps / 60 / args.minutes, *hourly))])
        totals.append(hourly[0])
    print(grid(["case", "steps/s", "requests an hour", *KINDS.values(), "others"], rows))
    print(f"\nOver {args.minutes:g} minutes each, on {hardware()}.")
    sys.exit(max(totals) >= BUDGET)


if __name__ == "__main__":
    main()
