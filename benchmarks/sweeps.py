"""What a sweep costs, and what pruning saves.

`lunar` sweeps ppo's learning rate on LunarLander, between two hosts on MinIO, and kills each host once. Each
host has its own process table and its own Redis, so they share nothing but the store. `unpruned` runs the
same trials to their limits. `start` times the start of a trial, and `many` times the commands beside
hundreds of finished trials.
"""

import contextlib
import json
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks.arguments import add_names, parser_of
from benchmarks.machine import hardware
from mqrl.run.stored.events import read_events
from mqrl.store import open_store
from mqrl.store.layout import RunStore
from mqrl.sweeps.stored import StoredSweep
from tests.support.servers import Minio, RedisServer
from tests.support.shell import MQRL, Command, Shell

SOLVED = 200
LUNAR = """
env.target = "LunarLander-v3"
algo.name = "ppo"
collector.count = 1
stop = { steps = 300_000, target_return = 200 }
[sweep]
trials = 12
method = "random"
space."algo.lr" = { low = 1e-6, high = 1e-1, log = true }
"""
TINY = """
env.target = "CartPole-v1"
stop.steps = 1
sweep.space."algo.lr" = { low = 1e-6, high = 1e-1, log = true }
"""
KILLS_AFTER = (3, 7)  # so many trials have ended
PATIENCE_S = 3600


class Meter:
    """Counts wall time, and the CPU time of every process of a shell, orphans too, by looking often."""

    def __init__(self, shell: Shell) -> None:
        self._shell, self._started, self._used = shell, time.monotonic(), dict[psutil.Process, float]()
        self.samples: list[tuple[float, float]] = []  # the time of day, and the CPU time until then

    def tick(self) -> None:
        time.sleep(0.25)
        for process in self._shell.processes():
            with contextlib.suppress(psutil.Error):
                self._used[process] = sum(process.cpu_times()[:2])
        self.samples.append((time.time(), sum(self._used.values())))
        if time.monotonic() > self._started + PATIENCE_S:
            sys.exit("The sweep takes too long.")

    def figures(self) -> dict[str, int]:
        return {"wall_s": round(time.monotonic() - self._started), "cpu_s": round(sum(self._used.values()))}


def lunar(shell: Shell, folder: Path, args: Namespace) -> dict:
    (shell.folder / "s.toml").write_text(f"seed = {args.seed}{LUNAR}")
    with contextlib.ExitStack() as servers:
        s3 = servers.enter_context(Minio(folder))
        os.environ.update(s3.env(), MQRL_STORE=f"s3://{s3.bucket()}/runs")
        urls = [servers.enter_context(RedisServer(tempfile.mkdtemp(dir=folder))).url for _ in range(2)]

        def start(host: int) -> Command:
            apart = ("unshare", "--map-root-user", "--pid", "--fork", "--mount-proc")
            return shell.spawn(*apart, MQRL, "sweep", "s.toml", "--json", MQRL_REDIS=urls[host])

        store, meter, hosts = open_store(os.environ["MQRL_STORE"]), Meter(shell), [start(0), start(1)]
        for host, after in enumerate(KILLS_AFTER):
            while len(store.keys("s/sweep/results/")) < after:
                for _ in range(8):
                    meter.tick()
            for _ in range(20):  # into the next trial
                meter.tick()
            hosts[host].stop(signal.SIGKILL, -signal.SIGKILL)  # and with it, all in its process table
            hosts[host] = start(host)
        while any(host.process.poll() is None for host in hosts):
            meter.tick()
        figures, results = meter.figures(), [host.ends().json for host in hosts]
        assert results[0] == results[1]
        if args.plot:
            shell.start("plot", args.plot.absolute(), "--run", "s").ends()
        sweep = StoredSweep.open(store, "s")
        return figures | _summary(sweep, results[0])


def unpruned(shell: Shell, folder: Path, args: Namespace) -> dict:
    (shell.folder / "s.toml").write_text(f"seed = {args.seed}{LUNAR}prune = false\nparallel = 2\n")
    meter, command = Meter(shell), shell.start("sweep", "s.toml", "--json")
    while command.process.poll() is None:
        meter.tick()
    return meter.figures() | _summary(
        StoredSweep.open(open_store(shell.folder / "runs"), "s"), command.ends().json
    )


def _summary(sweep: StoredSweep, result: dict) -> dict:
    rows = [(sweep.settings(n)["algo.lr"], sweep.results[n]) for n in sweep.trials]
    return {
        "steps": sum(own.steps for _, own in rows),
        "best": result["best"],
        "solved": result["best"]["score"] >= SOLVED,
        "trials": [f"lr {rate:.2g}: {own.state}, {own.steps:,} steps, {own.score}" for rate, own in rows],
    }


@contextlib.contextmanager
def timed(into: dict) -> Iterator[None]:
    """Notes the wall time, and the CPU time of the commands that end meanwhile."""

    def now() -> tuple[float, float]:
        return time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = now()
    yield
    into |= {key: round(b - a, 2) for key, a, b in zip(("wall_s", "cpu_s"), before, now(), strict=True)}


def tiny_sweep(shell: Shell, trials: int) -> dict:
    (shell.folder / "s.toml").write_text(TINY)
    with timed(figures := {}):
        shell.start("sweep", "s.toml", "--set", f"sweep.trials={trials}").ends(timeout_s=PATIENCE_S)
    return figures


def start(shell: Shell, folder: Path, args: Namespace) -> dict:
    """Trials of one update. A trial starts when its config is drawn, and has started at that update."""
    count, store = 5, open_store(shell.folder / "runs")
    (shell.folder / "s.toml").write_text(TINY)
    meter, command = Meter(shell), shell.start("sweep", "s.toml", "--set", f"sweep.trials={count}")
    while command.process.poll() is None:
        meter.tick()
    command.ends()
    drawn = [(store.path / key).stat().st_mtime for key in store.keys("s/sweep/configs/")]
    updated = [next(read_events(RunStore(store, f"s-{n}"), "learner"))["time"] for n in range(count)]
    used = np.diff(np.interp([drawn, updated], *np.transpose(meter.samples)), axis=0)[0]
    each = {"wall_s": np.subtract(updated, drawn).round(2).tolist(), "cpu_s": used.round(2).tolist()}
    return {"medians": {key: median(own) for key, own in each.items()}, **each, "all": meter.figures()}


def many(shell: Shell, folder: Path, args: Namespace) -> dict:
    """The finished trials are copies of a real one, with other rates. The next trial is real again."""
    tiny_sweep(shell, 1)
    runs, found = shell.folder / "runs", {}
    for count in (2, 50, 200):
        sweep = StoredSweep.open(open_store(runs), "s")
        for n in range(len(sweep.results), count):
            shutil.copytree(runs / "s-0", runs / f"s-{n}")
            sweep.write("configs", n, 1, {"settings": {"algo.lr": 10 ** (-1 - 5 * n / 200)}})
            sweep.write("results", n, 1, asdict(sweep.results[0]) | {"score": -float(n)})
        with timed(listing := {}):
            assert len(shell.start("runs", "--json").ends().json) == count
        found[count] = {"mqrl runs": listing, "one more trial": tiny_sweep(shell, count + 1)}
    return found


CASES = {case.__name__: case for case in (lunar, unpruned, start, many)}


def main() -> None:
    parser = parser_of("sweeps", __doc__)
    add_names(parser, "case", CASES)
    parser.add_argument("--seed", type=int, default=0, help="of the LunarLander sweeps (default: 0)")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw the sweep of `lunar`")
    args = parser.parse_args()
    for name in args.names or CASES:
        for variable in [variable for variable in os.environ if variable.startswith(("MQRL_", "AWS_"))]:
            del os.environ[variable]
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.redirect_stdout(sys.stderr),
            Shell(Path(folder)) as shell,
        ):
            figures = CASES[name](shell, Path(folder), args)
        print(name, json.dumps(figures, indent=2), flush=True)
    print(f"On {hardware()}.")


if __name__ == "__main__":
    main()
