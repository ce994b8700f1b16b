"""Measures a gateway while its run trains: one client's round trip, and the steps a second of 1 and of 64.

Each client is a process of its own, with one connection and one CartPole, so a request is one step.
"""

import argparse
import multiprocessing
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import zmq

from benchmarks import machine
from mqrl.broker.connection import Broker
from mqrl.gateway.client import Client, GatewayError
from mqrl.run.record import open_run
from mqrl.run.status import read_status
from mqrl.store import open_store
from tests.chaos.hosts import Host
from tests.gateway.simulator import CONFIG, build
from tests.servers import MissingServer, RedisServer, free_port, wait_until

RUN = "gateway"
CROWD = 64
WARM_UP_S = 1.5
MEDIAN_MS, P99_MS, GAIN = 1.0, 5.0, 3.0
REQUEST_BYTES = 128  # about those of a step

FORK = multiprocessing.get_context("fork")  # so that 64 clients need not each import Gymnasium


@dataclass(frozen=True)
class Run:
    address: str
    consumed: Callable[[], int]


@contextmanager
def training(folder: Path) -> Iterator[Run]:
    with ExitStack() as resources:
        enter, address = resources.enter_context, f"tcp://127.0.0.1:{free_port()}"
        redis = enter(RedisServer(folder))
        env = {"MQRL_REDIS": redis.url, "MQRL_STORE": str(folder / "runs"), "MQRL_GATEWAY": address}
        enter(Host("train", ["train", str(CONFIG), "--run", RUN], folder, env))
        round_trips_ms(address, WARM_UP_S)
        objects, record = open_run(open_store(folder / "runs"), RUN)
        broker = enter(closing(Broker(redis.url, RUN, record.id)))
        run = Run(address, lambda: read_status(objects, record, broker)["steps"]["consumed"])
        with forked(1, _play_on, address):
            wait_until(run.consumed, 120, "the first update")
        yield run


def play(address: str) -> Iterator[float]:
    """Trains for ever, and yields the seconds that each request takes."""
    env = gym.make("CartPole-v1")
    with Client(address) as gateway:
        episode = None
        obs, _ = env.reset()
        while True:
            over = False
            if episode:
                obs, reward, terminated, truncated, _ = env.step(episode.action)
                over = terminated or truncated
            started = time.perf_counter()
            if episode is None:
                episode = gateway.open(obs)
            elif over:
                episode.close(obs, float(reward), terminated=terminated)
            else:
                episode.step(obs, float(reward))
            yield time.perf_counter() - started
            if over:
                episode, (obs, _) = None, env.reset()


def round_trips_ms(address: str, seconds: float) -> list[float]:
    with closing(play(address)) as requests:  # type: ignore[type-var]
        next(requests)  # it waits for the connection
        until, taken = time.monotonic() + seconds, []
        while time.monotonic() < until:
            taken.append(1e3 * next(requests))
        return taken


def echoes_ms(seconds: float) -> list[float]:
    """The baseline: a ROUTER in another process that only sends each message back."""
    address = f"tcp://127.0.0.1:{free_port()}"
    with forked(1, _echo, address), zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 10_000
        socket.connect(address)
        until, taken = time.monotonic() + seconds, []
        while (started := time.monotonic()) < until or len(taken) < 2:
            socket.send(bytes(REQUEST_BYTES))
            socket.recv()
            taken.append(1e3 * (time.monotonic() - started))
        return taken[1:]


def _echo(address: str) -> None:
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.bind(address)
    while True:
        socket.send_multipart(socket.recv_multipart())


def _play_on(address: str) -> None:
    for _ in play(address):
        pass


@contextmanager
def forked(count: int, work: Callable[[str], None], address: str) -> Iterator[None]:
    with ExitStack() as resources:
        for _ in range(count):
            process = FORK.Process(target=work, args=(address,))
            process.start()
            resources.callback(process.join)
            resources.callback(process.kill)
        yield


@contextmanager
def simulators(count: int, program: Path, address: str) -> Iterator[None]:
    with ExitStack() as resources:
        for _ in range(count):
            resources.callback(resources.enter_context(subprocess.Popen([program, "-n", "1", address])).kill)
        yield


def steps_per_s(run: Run, clients: AbstractContextManager[Any], seconds: float) -> float:
    """As the learner consumed them, so dropped steps do not count."""
    with clients:
        time.sleep(WARM_UP_S)
        before, started = run.consumed(), time.monotonic()
        time.sleep(seconds)
        return (run.consumed() - before) / (time.monotonic() - started)


def benchmark(folder: Path, rounds: int, seconds: float) -> bool:
    program = build(folder)
    trips: dict[str, list[float]] = {"bare ZeroMQ echo": [], "gateway": []}
    rates: dict[str, dict[int, list[float]]] = {kind: {1: [], CROWD: []} for kind in ("Python", "C")}
    with training(folder) as run:
        for _ in range(rounds):
            trips["bare ZeroMQ echo"] += echoes_ms(seconds / 4)
            trips["gateway"] += round_trips_ms(run.address, seconds)
            for count in (1, CROWD):
                rates["Python"][count].append(steps_per_s(run, forked(count, _play_on, run.address), seconds))
                rates["C"][count].append(steps_per_s(run, simulators(count, program, run.address), seconds))

    print("| round trip | median | 99th percentile | 99.9th | requests |\n|---|---|---|---|---|")
    for name, taken in trips.items():
        figures = " | ".join(f"{ms:.2f} ms" for ms in np.percentile(taken, [50, 99, 99.9]))
        print(f"| {name} | {figures} | {len(taken):,} |")
    print(f"| target | under {MEDIAN_MS:g} ms | under {P99_MS:g} ms | | |")
    met = bool((np.percentile(trips["gateway"], [50, 99]) < [MEDIAN_MS, P99_MS]).all())

    print(f"\n| steps a second | 1 client | {CROWD} clients | ratio (target: {GAIN:g}) |\n|---|---|---|---|")
    for kind, by_count in rates.items():
        alone, crowd = (statistics.median(each) for each in by_count.values())
        figures = " | ".join(
            f"{statistics.median(each):,.0f} ({min(each):,.0f} to {max(each):,.0f})"
            for each in by_count.values()
        )
        print(f"| {kind} | {figures} | {crowd / max(alone, 1):.1f} |")
        met &= crowd >= GAIN * alone > 0
    print(f"\nHardware: {machine.hardware()}")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gateway", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="interleaved (default: 3)")
    parser.add_argument("--seconds", type=float, default=5, metavar="S", help="of each figure (default: 5)")
    args = parser.parse_args()
    if args.rounds < 1 or not args.seconds >= 1:
        parser.error("give at least 1 round of 1 second")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the run must be ended with it
    try:
        with tempfile.TemporaryDirectory(prefix="mqrl-gateway-") as folder:
            return 0 if benchmark(Path(folder), args.rounds, args.seconds) else 1
    except (MissingServer, GatewayError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
