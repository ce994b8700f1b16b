"""The time from a learner's end to the next new version, on CartPole with default settings."""

import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from signal import SIGKILL, SIGSTOP, Signals

from mqrl.broker.connection import Broker
from mqrl.broker.view import read_view
from mqrl.run.record import open_run
from mqrl.store import open_store
from tests.chaos.hosts import Host, send
from tests.support.servers import RedisServer, wait_until

RUN = "recovery"
LEAD_S = (2.0, 4.0)  # how long a learner leads first: the kill falls anywhere between two checkpoints


@dataclass(frozen=True)
class Case:
    label: str
    learners: int
    whole_host: bool  # then no supervisor hands the lease back, and it must expire
    signal: Signals
    target_s: int


CASES = (
    Case("learner killed, restarted by its supervisor", 1, False, SIGKILL, 10),
    Case("learner killed, with a standby", 2, False, SIGKILL, 5),
    Case("its whole host killed, with a standby", 2, True, SIGKILL, 5),
    Case("its whole host frozen, with a standby", 2, True, SIGSTOP, 5),
)


def measure(folder: Path, kills: int, seed: int) -> Iterator[tuple[Case, list[float]]]:
    draw = random.Random(seed)
    with ExitStack() as resources:
        enter = resources.enter_context
        redis = enter(RedisServer(folder))
        env = {"MQRL_REDIS": redis.url, "MQRL_STORE": str(folder / "runs"), "MQRL_RUN": RUN}
        Host("init", ["init", "CartPole-v1", "--seed", str(seed)], folder, env).complete()
        broker = enter(closing(Broker(redis.url, RUN, open_run(open_store(folder / "runs"), RUN)[1].id)))
        enter(Host("collector", ["collector", "--count", "auto"], folder, env))
        learners: list[Host] = []
        for case in CASES:
            while len(learners) < case.learners:
                learners.append(enter(Host(f"learner-{len(learners)}", ["learner"], folder, env)))
            yield case, [_recover(case, broker, learners, draw.uniform(*LEAD_S)) for _ in range(kills)]


def _recover(case: Case, broker: Broker, learners: list[Host], lead_s: float) -> float:
    def is_settled() -> bool:
        view, workers = read_view(broker), [worker for host in learners for worker in host.start().workers()]
        states = [view.workers.get(worker, {}).get("state") for worker in workers]
        return "learning" in states and states.count("standby") == len(learners) - 1

    wait_until(is_settled, 120, "a learner to lead, and any other to stand by")
    time.sleep(lead_s)
    before = read_view(broker)
    [host] = [host for host in learners if before.state["holder"] in host.workers()]
    victims = host.processes() if case.whole_host else list(host.workers().values())
    started = time.monotonic()
    send(victims, case.signal)

    def successor_has_published() -> bool:
        version = read_view(broker).version
        return version is not None and version.bundle.epoch > int(before.state["epoch"])

    wait_until(successor_has_published, 120, "a version from the next learner")
    seconds = time.monotonic() - started
    if case.whole_host:
        send(victims, SIGKILL)
        host.wait()
    return seconds
