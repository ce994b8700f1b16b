"""Times `mqrl collector` on CartPole, from its start until Redis has its first segment, and weighs it.

The light collectors run in a virtual environment without torch, beside a learner of the full install.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from benchmarks import machine
from benchmarks.arguments import parser_of
from benchmarks.live import MQRL_COMMAND, environment
from benchmarks.markdown import spread
from benchmarks.processes import Tree, exit_status, running, summed_pss_mb
from mqrl.broker.connection import Broker
from mqrl.broker.view import read_view
from mqrl.run.record import open_run
from mqrl.store import open_store
from tests.support.servers import MissingServer, RedisServer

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


def start(*command: str | Path) -> AbstractContextManager[Tree]:
    # A PYTHONPATH could lead the light install back to this checkout.
    env = {name: value for name, value in environment().items() if name != "PYTHONPATH"}
    return running(list(map(str, command)), env)


def start_collector(broker: Broker, command: list[str | Path]) -> Start:
    before = read_view(broker).tally.get("produced", 0)
    with start(*command) as tree:
        tree.wait_for(
            lambda: read_view(broker).tally.get("produced", 0) > before, "a segment", PATIENCE_S, 0.01
        )
        first_segment_s = tree.seconds
        tree.let_run(WEIGH_AFTER_S)
        rss_mb = max(child.memory_info().rss for child in tree.process.children()) / 1e6
        return Start(first_segment_s, rss_mb, summed_pss_mb(tree.process))


def measure(light: Path, rounds: int, folder: str) -> dict[str, list[Start]]:
    with RedisServer(folder) as redis:
        place = ["--store", f"{folder}/runs", "--redis", redis.url]
        commands = {
            f"{install}, {backend}": [*mqrl, "collector", *place, "--set", f"collector.backend={backend}"]
            for install, mqrl, backend in (
                ("light", [light / "mqrl"], "onnx"),
                ("light", [light / "mqrl"], "auto"),
                ("full", MQRL_COMMAND, "torch"),
            )
        }
        subprocess.run([*MQRL_COMMAND, "init", "CartPole-v1", *place], check=True, capture_output=True)
        objects, record = open_run(open_store(f"{folder}/runs"), None)
        broker = Broker(redis.url, objects.run, record.id)
        with start(*MQRL_COMMAND, "learner", *place):
            for command in commands.values():  # has the graph exported, and fills the page cache
                start_collector(broker, command)
            starts = [[start_collector(broker, c) for c in commands.values()] for _ in range(rounds)]
    return {name: [round_[n] for round_ in starts] for n, name in enumerate(commands)}


def benchmark(venv: Path | None, rounds: int) -> int:
    with tempfile.TemporaryDirectory(prefix="mqrl-benchmark-") as folder:
        results = measure(venv / "bin" if venv else install_light(folder), rounds, folder)

    print("| install, back end | first segment, s | the collector's RSS, MB | the command's summed PSS, MB |")
    print("|---|---|---|---|")
    for name, starts in results.items():
        cells = map(spread, zip(*starts, strict=True), (".2f", ".0f", ".0f"))
        print(f"| {name} | {' | '.join(cells)} |")
    print(f"\nTargets for the light install: {MAX_START_S:g} s and {MAX_MB} MB. On {machine.hardware()}")
    median = Start(*map(statistics.median, zip(*results["light, onnx"], strict=True)))
    return 0 if median.first_segment_s < MAX_START_S and median.collector_rss_mb < MAX_MB else 1


def main() -> int:
    parser = parser_of("light", __doc__)
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="starts of each (default: 5)")
    parser.add_argument("--venv", type=Path, help="a light install (default: make one)")
    args = parser.parse_args()
    return exit_status(lambda: benchmark(args.venv, args.rounds), MissingServer)


if __name__ == "__main__":
    sys.exit(main())
