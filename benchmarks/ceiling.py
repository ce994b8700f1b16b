"""What a fleet costs Redis: simulated collectors feed a real learner, and a tenth are replaced a minute."""

import json
import multiprocessing
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import redis

from benchmarks import machine
from benchmarks.arguments import add_names, parser_of
from benchmarks.crowd import crowd
from benchmarks.live import MQRL_COMMAND
from benchmarks.processes import exit_status
from mqrl.broker.connection import Broker
from mqrl.broker.lease import Lease, rules
from mqrl.broker.queue import START, Credit, Producer, read_entries
from mqrl.broker.registry import Member
from mqrl.broker.versions import Version, cached_part
from mqrl.broker.view import read_view
from mqrl.run.configure import load_config
from mqrl.run.record import open_run
from mqrl.run.reports.status import read_status
from mqrl.store import open_store
from mqrl.store.layout import Bundle
from tests.chaos.hosts import Host, assignments, send
from tests.support.servers import MissingServer, RedisServer, wait_until

RUN = "ceiling"
CHURN = 0.1
PER_PROCESS = 250
SEGMENT_STEPS = 32
QUEUE_MB = 4
MAX_WORK_RATIO, MAX_STATUS_S = 2.0, 0.5


@dataclass(frozen=True)
class Fleet:
    label: str
    collectors: int
    segment_s: float  # that a collector sleeps for each segment
    batch_segments: int


LARGE = Fleet("all busy", 1000, 2.0, 512)
CROWDED = Fleet("credit for 48 at a time", 1000, 0.2, 16)
# Each large fleet, and the small ones that it is held against.
COMPARISONS = {
    "busy": (LARGE, replace(LARGE, collectors=100), Fleet("all busy, ten times as fast", 100, 0.2, 512)),
    "crowded": (CROWDED, replace(CROWDED, collectors=100)),
}
PARTS = (*COMPARISONS, "sizes", "status")
SIZES = ((1e3, 1e3), (1e5, 1e3), (2e6, 1e3), (1e3, 1e5), (1e3, 2e6))  # bytes of a segment, and of weights


@dataclass(frozen=True)
class Result:
    segments_per_s: float
    cpu_us: float  # Redis's, for each segment
    commands: float  # likewise, those within scripts too
    peak_queue_mb: float
    peak_memory_mb: float
    replaced: int
    dropped_share: float
    balances: bool
    status_s: float
    alive: int  # collectors that status listed at the end


def measure(fleet: Fleet, seconds: float, *, freeze: bool = False) -> Result:
    """With `freeze`, status is timed with the collectors held still, as real ones would use other cores."""
    settings = {
        "collector.envs": 1,
        "collector.segment_steps": SEGMENT_STEPS,
        "algo.batch_steps": fleet.batch_segments * SEGMENT_STEPS,
        "algo.epochs": 1,
        "staleness.max_lag": 3,
        "queue.max_mb": QUEUE_MB,
        "checkpoint.every_s": 1e6,  # so that only the budget makes the learner trim
    }
    with ExitStack() as resources:
        enter = resources.enter_context
        folder = Path(enter(tempfile.TemporaryDirectory(prefix="mqrl-ceiling-")))
        server, store = enter(RedisServer(folder)), str(folder / "runs")
        env = {"MQRL_REDIS": server.url, "MQRL_STORE": store, "MQRL_RUN": RUN}
        Host("init", ["init", "CartPole-v1", *assignments(settings)], folder, env).complete()
        objects, record = open_run(open_store(store), RUN)
        broker, client = enter(closing(Broker(server.url, RUN, record.id))), enter(server.client())
        learner = enter(Host("learner", ["learner"], folder, env))
        wait_until(lambda: read_view(broker).version or not learner.alive, 120, "the first version")
        if not learner.alive:
            raise RuntimeError(f"The learner failed:\n{learner.log.read_text()[-3000:]}")

        with _crowds(fleet, store, server.url) as reports:
            wait_until(lambda: client.zcard(broker.keys["slots"]) >= fleet.collectors, 120, "the collectors")
            time.sleep(2 * fleet.segment_s + 1)
            before, started, peak_bytes = _meters(client, broker), time.monotonic(), 0
            while (spent_s := time.monotonic() - started) < seconds:
                pushed, trimmed = client.hmget(broker.keys["tally"], "bytes", "trimmed")
                peak_bytes = max(peak_bytes, int(pushed or 0) - int(trimmed or 0))
                time.sleep(0.1)
            segments, cpu_s, commands = (b - a for a, b in zip(before, _meters(client, broker), strict=True))
            frozen = [psutil.Process(child.pid) for child in multiprocessing.active_children() if freeze]
            send(frozen, signal.SIGSTOP)
            status_s, alive = map(statistics.median, zip(*(_time_status(env) for _ in range(5)), strict=True))
            send(frozen, signal.SIGCONT)

        wait_until(lambda: not read_view(broker).unread_entries, 60, "the learner to read the rest")
        steps = read_status(objects, record, broker)["steps"]
        accepted, replaced = map(sum, zip(*reports, strict=True))
        return Result(
            segments / spent_s,
            1e6 * cpu_s / segments,
            commands / segments,
            peak_bytes / 1e6,
            client.info("memory")["used_memory_peak"] / 1e6,
            replaced,
            steps["dropped"] / accepted,
            # The collectors' own count, against the learner's.
            accepted == steps["consumed"] + steps["dropped"] + steps["queued"]
            and steps["queued"] < record.config.batch_size,
            status_s,
            int(alive),
        )


def cost_of_size(segment_bytes: int, weights_bytes: int, seconds: float) -> float:
    """Redis's microseconds for one credit, fetch, push, read and a share of a trim, with nothing between."""
    with ExitStack() as resources:
        enter = resources.enter_context
        server = enter(RedisServer(enter(tempfile.TemporaryDirectory(prefix="mqrl-ceiling-"))))
        broker, client = enter(closing(Broker(server.url, RUN, "sizes"))), enter(server.client())
        lease, member = Lease.acquire(broker, "learner"), Member(broker, "collector", 0)
        assert lease
        parts, payload = {"acting": os.urandom(weights_bytes), "rest": b""}, os.urandom(segment_bytes)
        version = Version(Bundle.of("versions", 0, lease.epoch, parts), 0)
        fields = rules(load_config("CartPole-v1", {"algo.batch_steps": 10**6}), 1, 10**9)
        lease.report({**fields, "updates": 0, "settled": 0, "surplus": 0}, version, parts, 1)
        producer, cursor = Producer(member, 1), START
        before, deadline = _meters(client, broker), time.monotonic() + seconds
        while time.monotonic() < deadline:
            for _ in range(16):
                assert isinstance(producer.claim(1, 10), Credit)
                assert cached_part(broker, version, "acting")
                assert producer.push(payload, 1, 0) == "accepted"
                cursor = read_entries(broker, cursor, 1)[0].id
            lease.trim(cursor)
        segments, cpu_s, _ = (b - a for a, b in zip(before, _meters(client, broker), strict=True))
        return 1e6 * cpu_s / segments


@contextmanager
def _crowds(fleet: Fleet, store: str, url: str) -> Iterator[list[tuple[int, int]]]:
    """The list fills with their reports as they end."""
    context, pipes, reports = multiprocessing.get_context("spawn"), [], []
    with ExitStack() as processes:
        for first in range(0, fleet.collectors, PER_PROCESS):
            count, (ours, theirs) = min(PER_PROCESS, fleet.collectors - first), context.Pipe()
            process = context.Process(target=crowd, args=(theirs, store, url, count, fleet.segment_s, CHURN))
            process.start()
            theirs.close()
            processes.callback(process.join)
            processes.callback(process.kill)
            pipes.append(ours)
        yield reports
        for pipe in pipes:
            pipe.send("end")
        reports += [pipe.recv() for pipe in pipes]


def _meters(client: redis.Redis, broker: Broker) -> tuple[int, float, int]:
    """Segments pushed, Redis's CPU seconds, and its commands."""
    info, segments = client.info(), int(client.hget(broker.keys["tally"], "entries") or 0)
    return segments, info["used_cpu_sys"] + info["used_cpu_user"], info["total_commands_processed"]


def _time_status(env: dict[str, str]) -> tuple[float, int]:
    started = time.perf_counter()
    command = [*MQRL_COMMAND, "status", "--json"]
    output = subprocess.run(command, env=os.environ | env, capture_output=True, check=True).stdout
    seconds = time.perf_counter() - started
    return seconds, sum(worker["role"] == "collector" for worker in json.loads(output)["workers"])


def compare(fleets: tuple[Fleet, ...], seconds: float) -> bool:
    print(
        "| collectors | fleet | segments/s | Redis µs a segment | commands a segment | Redis MB | "
        f"queue MB, of {QUEUE_MB} | replaced | dropped | ledger balances | status s | alive |\n"
        + "|---" * 12
        + "|"
    )
    results = []
    for fleet in fleets:
        results.append(r := measure(fleet, seconds / 3 if results else seconds))
        print(
            f"| {fleet.collectors:,} | {fleet.label} | {r.segments_per_s:,.0f} | {r.cpu_us:,.0f} | "
            f"{r.commands:.0f} | {r.peak_memory_mb:.0f} | {r.peak_queue_mb:.1f} | {r.replaced} | "
            f"{r.dropped_share:.1%} | {'yes' if r.balances else 'NO'} | {r.status_s:.2f} | {r.alive:,} |",
            flush=True,
        )
    ratio = results[0].cpu_us / min(result.cpu_us for result in results[1:])
    print(f"\nRedis's work a segment, large over small: {ratio:.2f} (target: {MAX_WORK_RATIO} or less)\n")
    return ratio <= MAX_WORK_RATIO and all(
        r.balances and r.peak_queue_mb <= QUEUE_MB and r.alive >= fleet.collectors * 0.99
        for fleet, r in zip(fleets, results, strict=True)
    )


def benchmark(parts: Sequence[str], seconds: float) -> int:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    met = [compare(COMPARISONS[part], seconds) for part in parts if part in COMPARISONS]
    if "sizes" in parts:
        print("| segment kB | weights kB | Redis µs a segment | segments/s on one core |\n|---|---|---|---|")
        for segment, weights in SIZES:
            us = cost_of_size(int(segment), int(weights), seconds / 20)
            print(
                f"| {segment / 1e3:,.0f} | {weights / 1e3:,.0f} | {us:,.0f} | {1e6 / us:,.0f} |", flush=True
            )
    if "status" in parts:
        r = measure(LARGE, 3, freeze=True)
        print(f"\nstatus of {r.alive:,} frozen collectors: {r.status_s:.2f} s (target: under {MAX_STATUS_S})")
        met.append(r.status_s < MAX_STATUS_S)
    print(f"\nHardware: {machine.hardware()}")
    return 0 if all(met) else 1


def main() -> int:
    parser = parser_of("ceiling", __doc__)
    add_names(parser, "part", PARTS)
    parser.add_argument("--seconds", type=float, default=60, help="of a large fleet (default: 60)")
    args = parser.parse_args()
    if args.seconds < 3:
        parser.error("--seconds must be at least 3")
    return exit_status(lambda: benchmark(args.names or PARTS, args.seconds), MissingServer)


if __name__ == "__main__":
    sys.exit(main())
