"""Times `mqrl collector` on CartPole, from its start until Redis has its first segment, and weighs it.

The light collectors run in a virtual environment without torch, beside a learner of the full install.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import machine
from benchmarks.processes import BenchmarkError, stop_tree, summed_pss_mb
from mqrl.broker.connection import Broker
from mqrl.broker.view import look
from mqrl.run.record import open_run
from mqrl.store import open_store
from tests.servers import RedisServer

CHECKOUT = Path(__file__).resolve().parents[1]
MAX_START_S = 1.0
MAX_MB = 100
WEIGH_AFTER_S = 1.5  # of collecting
PATIENCE_S = 120


class Start(NamedTuple):
    first_segment_s: float
    collector_rss_mb: float
    command_pss_mb: float  # with the supervisor and its reaper


def install_light(folder: str) -> Path:
    """Returns its bin folder. It builds from a copy, since a build leaves files in its source."""
    source, venv = Path(folder) / "source", Path(folder) / "venv"
    for name in ("mqrl", "light"):
        shutil.copytree(CHECKOUT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "build"))
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip = [str(venv / "bin" / "pip"), "install", "-q", "-c", str(CHECKOUT / "constraints.txt")]
    subprocess.run([*pip, source / "light"], check=True)
    return venv / "bin"


@contextlib.contextmanager
def running(*command: str | Path) -> Iterator[psutil.Popen]:
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=log, stderr=log, env=env, start_new_session=True)
        try:
            yield process
        except BenchmarkError as error:
            log.seek(0)
            raise BenchmarkError(f"{error}\n{log.read()[-3000:]}") from None
        finally:
            stop_tree(process)


def start_collector(broker: Broker, command: list[str | Path]) -> Start:
    before, started = look(broker).tally.get("produced", 0), time.perf_counter()
    with running(*command) as process:
        while look(broker).tally.get("produced", 0) == before:
            if process.poll() is not None or time.perf_counter() > started + PATIENCE_S:
                raise BenchmarkError("The collector sent no segment.")
            time.sleep(0.01)
        first_segment_s = time.perf_counter() - started
        time.sleep(WEIGH_AFTER_S)
        rss_mb = max(child.memory_info().rss for child in process.children()) / 1e6
        return Start(first_segment_s, rss_mb, summed_pss_mb(process))


def measure(light: Path, rounds: int, folder: str) -> dict[str, list[Start]]:
    full = [sys.executable, "-m", "mqrl"]
    with RedisServer(folder) as redis:
        place = ["--store", f"{folder}/runs", "--redis", redis.url]
        commands = {
            f"{install}, {backend}": [*mqrl, "collector", *place, "--set", f"collector.backend={backend}"]
            for install, mqrl, backend in (
                ("light", [light / "mqrl"], "onnx"),
                ("light", [light / "mqrl"], "auto"),
                ("full", full, "torch"),
            )
        }
        subprocess.run([*full, "init", "CartPole-v1", *place], check=True, capture_output=True)
        objects, record = open_run(open_store(f"{folder}/runs"), None)
        broker = Broker(redis.url, objects.run, record.id)
        with running(*full, "learner", *place):
            for command in commands.values():  # has the graph exported, and fills the page cache
                start_collector(broker, command)
            starts = [[start_collector(broker, c) for c in commands.values()] for _ in range(rounds)]
    return {name: [round_[n] for round_ in starts] for n, name in enumerate(commands)}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.light", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="starts of each (default: 5)")
    parser.add_argument("--venv", type=Path, help="a light install (default: make one)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mqrl-benchmark-") as folder:
        results = measure(args.venv / "bin" if args.venv else install_light(folder), args.rounds, folder)

    print("| install, back end | first segment, s | the collector's RSS, MB | the command's summed PSS, MB |")
    print("|---|---|---|---|")
    for name, starts in results.items():
        cells = (
            f"{statistics.median(values):{spec}} ({min(values):{spec}} to {max(values):{spec}})"
            for values, spec in zip(zip(*starts, strict=True), (".2f", ".0f", ".0f"), strict=True)
        )
        print(f"| {name} | {' | '.join(cells)} |")
    print(f"\nTargets for the light install: {MAX_START_S:g} s and {MAX_MB} MB. On {machine.hardware()}")
    median = Start(*map(statistics.median, zip(*results["light, onnx"], strict=True)))
    return 0 if median.first_segment_s < MAX_START_S and median.collector_rss_mb < MAX_MB else 1


if __name__ == "__main__":
    sys.exit(main())
