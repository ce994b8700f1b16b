"""Measures a gateway while its run trains: one client's round trip, and the steps a second of 1 and of 64.

A client is one connection with one CartPole, so a request is one step.
"""

import itertools
import math
import multiprocessing
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import gymnasium as gym
import msgpack
import numpy as np
import psutil
import zmq

from benchmarks import machine
from benchmarks.arguments import parser_of
from benchmarks.markdown import spread
from benchmarks.processes import exit_status
from mqrl.broker.connection import Broker
from mqrl.gateway.client import Client, GatewayError
from mqrl.run.record import open_run
from mqrl.run.reports.status import read_status
from mqrl.store import open_store
from tests.chaos.hosts import Host
from tests.gateway.simulator import CONFIG, build
from tests.support.servers import MissingServer, RedisServer, free_port, wait_until

RUN = "gateway"
CROWD = 64
WARM_UP_S = 1.5
MEDIAN_MS, P99_MS, GAIN = 1.0, 5.0, 3.0
JUDGED = "C, a process each"  # on a small machine, 64 interpreters leave the gateway too little of it
REQUEST_BYTES = 128  # about those of a step

FORK = multiprocessing.get_context("fork")  # so that 64 clients need not each import Gymnasium


class Run(NamedTuple):
    address: str
    consumed: Callable[[], int]


class Pace(NamedTuple):
    steps_per_s: float  # as the learner consumed them, so dropped steps do not count
    cores: float  # that the clients themselves kept busy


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


def play(address: str) -> Generator[float, None, None]:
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
    with closing(play(address)) as requests:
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


def _play_many(count: int, address: str) -> None:
    """Each connection goes on as soon as it has its reply."""
    context, poller, players = zmq.Context(), zmq.Poller(), {}
    for _ in range(count):
        socket = context.socket(zmq.DEALER)
        socket.connect(address)
        poller.register(socket, zmq.POLLIN)
        players[socket] = _requests()
        socket.send(next(players[socket]))
    while True:
        for socket, _ in poller.poll():
            socket.send(players[socket].send(msgpack.unpackb(socket.recv())))


def _requests() -> Generator[bytes, dict[str, Any], None]:
    env, name = gym.make("CartPole-v1"), secrets.token_hex(8)
    entry: dict[str, Any] = {}
    for seq in itertools.count():
        entry = entry or {"op": "open", "obs": env.reset()[0].tolist()}
        request = msgpack.packb({"v": 1, "seq": seq, "client": name, "envs": [entry]})
        while (reply := (yield request)).get("error") == "busy":
            pass
        [result] = reply["envs"]
        if entry["op"] == "close":
            entry = {}
            continue
        obs, reward, terminated, truncated, _ = env.step(result["action"])
        entry = {"op": "step", "episode": result["episode"], "obs": obs.tolist(), "reward": reward}
        if terminated or truncated:
            entry |= {"op": "close", "end": "terminated" if terminated else "truncated"}


@contextmanager
def forked(count: int, work: Callable[[str], None], address: str) -> Iterator[list[int]]:
    with ExitStack() as resources:
        pids = []
        for _ in range(count):
            process = FORK.Process(target=work, args=(address,))
            process.start()
            resources.callback(process.join)
            resources.callback(process.kill)
            pids.append(process.pid or 0)
        yield pids


@contextmanager
def simulators(count: int, program: Path, address: str) -> Iterator[list[int]]:
    with ExitStack() as resources:
        pids = []
        for _ in range(count):
            process = resources.enter_context(subprocess.Popen([program, "-n", "1", address]))
            resources.callback(process.kill)
            pids.append(process.pid)
        yield pids


def pace(run: Run, clients: AbstractContextManager[list[int]], seconds: float) -> Pace:
    with clients as pids:
        processes = [psutil.Process(pid) for pid in pids]

        def totals() -> np.ndarray:
            cpu_s = sum(sum(process.cpu_times()[:2]) for process in processes)
            return np.array([run.consumed(), cpu_s, time.monotonic()])

        time.sleep(WARM_UP_S)
        before = totals()
        time.sleep(seconds)
        steps, cpu_s, wall_s = totals() - before
        return Pace(steps / wall_s, cpu_s / wall_s)


def benchmark(folder: Path, rounds: int, seconds: float) -> bool:
    program = build(folder)
    trips: dict[str, list[float]] = {"bare ZeroMQ echo": [], "gateway": []}
    with training(folder) as run:
        kinds: dict[str, Callable[[int], AbstractContextManager[list[int]]]] = {
            JUDGED: lambda count: simulators(count, program, run.address),
            "Python, all in one process": lambda count: forked(1, partial(_play_many, count), run.address),
            "Python, a process each": lambda count: forked(count, _play_on, run.address),
        }
        paces: dict[str, dict[int, list[Pace]]] = {kind: {1: [], CROWD: []} for kind in kinds}
        for _ in range(rounds):
            trips["bare ZeroMQ echo"] += echoes_ms(seconds / 4)
            trips["gateway"] += round_trips_ms(run.address, seconds)
            for kind, count in itertools.product(kinds, (1, CROWD)):
                paces[kind][count].append(pace(run, kinds[kind](count), seconds))
    met = [report_trips(trips), report_paces(paces)]
    print(f"Hardware: {machine.hardware()}")
    return all(met)


def report_trips(trips: dict[str, list[float]]) -> bool:
    print("| round trip | median | 99th percentile | 99.9th | requests |\n|---|---|---|---|---|")
    for name, taken in trips.items():
        figures = " | ".join(f"{ms:.2f} ms" for ms in np.percentile(taken, [50, 99, 99.9]))
        print(f"| {name} | {figures} | {len(taken):,} |")
    print(f"| target | under {MEDIAN_MS:g} ms | under {P99_MS:g} ms | | |\n")
    return bool((np.percentile(trips["gateway"], [50, 99]) < [MEDIAN_MS, P99_MS]).all())


def report_paces(paces: dict[str, dict[int, list[Pace]]]) -> bool:
    print(f"| steps a second | 1 client | {CROWD} clients | ratio | cores that the {CROWD} take |")
    print("|---|---|---|---|---|")
    ratios = {}
    for kind, by_count in paces.items():
        alone, crowd = ([each.steps_per_s for each in by_count[count]] for count in (1, CROWD))
        ratios[kind] = median(crowd) / median(alone) if median(alone) else math.nan
        rates = " | ".join(map(spread, (alone, crowd)))
        cores = median(each.cores for each in by_count[CROWD])
        print(f"| {kind} | {rates} | {ratios[kind]:.1f} | {cores:.1f} |")
    print(f"| target | | | at least {GAIN:g} | |\n")
    return ratios[JUDGED] >= GAIN


def main() -> int:
    parser = parser_of("gateway", __doc__)
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="interleaved (default: 3)")
    parser.add_argument("--seconds", type=float, default=5, metavar="S", help="of each figure (default: 5)")
    args = parser.parse_args()
    if args.rounds < 1 or not args.seconds >= 1:
        parser.error("give at least 1 round of 1 second")
    with tempfile.TemporaryDirectory(prefix="mqrl-gateway-") as folder:
        work = partial(benchmark, Path(folder), args.rounds, args.seconds)
        return exit_status(lambda: 0 if work() else 1, MissingServer, GatewayError)


if __name__ == "__main__":
    sys.exit(main())
