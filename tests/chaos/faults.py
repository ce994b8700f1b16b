"""Everything that can be done to a cluster, and a seeded storm of it."""

import os
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM
from typing import TypeVar

import psutil

from tests.chaos.cluster import Cluster
from tests.chaos.hosts import Host, send
from tests.chaos.intruders import INTRUSIONS, Intruders
from tests.support.servers import Minio, Proxy, RedisServer

T = TypeVar("T")
Undo = Callable[[], object]

SIGNALS = {"kill": SIGKILL, "terminate": SIGTERM, "freeze": SIGSTOP}
HOST_FAULTS = [
    *((verb, part) for verb in SIGNALS for part in ("worker", "host")),
    ("kill", "supervisor"),
    ("disconnect", "Redis"),
    ("disconnect", "S3"),
]
COPY_FAULTS = [("kill", "copy"), ("freeze", "copy"), ("kill", "copy")]
SERVER_FAULTS = [(verb, server) for verb in (*SIGNALS, "isolate") for server in ("Redis", "S3")]
LOSS_FAULTS = [("wipe", "Redis"), ("fail over", "Redis"), ("corrupt", "checkpoint")]
VICTIMS = ["leader", "leader", "leader", "standby", "collector", "collector", "evaluator"]

HOST_OUTAGE_S = (0.3, 4.0)  # on both sides of the lease's length
SERVER_OUTAGE_S = (0.2, 2.5)
RESPITE_S = 6.0
CATCH_UP_S = 4.0  # faults that a respite has put off come in a burst, but not in an endless one


class Storm:
    """The seed fixes the faults, their order and their lengths, but not what each process is doing then."""

    def __init__(self, cluster: Cluster, seed: int, *, losses: bool, copies: bool = False) -> None:
        self.dealt: Counter[tuple[str, str]] = Counter()
        self._cluster, self._random = cluster, random.Random(seed)
        self.intruders = Intruders(cluster)
        others = [*SERVER_FAULTS, *INTRUSIONS, *(LOSS_FAULTS * losses), *(COPY_FAULTS * copies)]
        self._faults = self._deck([*HOST_FAULTS, *HOST_FAULTS, *others])
        self._victims = self._deck(VICTIMS)
        self._lasting: dict[object, tuple[float, Undo]] = {}  # by victim: until when, and how it ends

    def blow(self, count: int, gap_s: float) -> None:
        """Faults overlap. One that finds no victim, such as a worker that is yet to start, is not counted."""
        due = time.monotonic()
        while self.dealt.total() < count:
            fault, draw = next(self._faults), random.Random(self._random.random())
            if self._deal(*fault, draw):
                self.dealt[fault] += 1
                due = max(due, time.monotonic() - CATCH_UP_S) + gap_s * draw.uniform(0.1, 1.9)
                self._pass_time(due)
        for victim in list(self._lasting):
            self._end(victim)
        self._cluster.note("calm")

    def _deal(self, verb: str, what: str, draw: random.Random) -> bool:
        cluster = self._cluster
        if (verb, what) in INTRUSIONS:
            self._end(cluster.minio)
            cluster.note(f"{verb} {what}")
            self.intruders.start(verb)
            return True
        role = next(self._victims) if (verb, what) in HOST_FAULTS else None
        if what == "copy":
            self._pass_time(time.monotonic() + RESPITE_S, unless=self._copies)
            victims = draw.sample(copies := self._copies(), min(len(copies), 1))
            cluster.note(f"{verb} copy: {victims}")
            send(victims, SIGNALS[verb])
            if victims:
                self._lasting[victims[0]] = time.monotonic() + 1, partial(send, victims, SIGCONT)
            return bool(victims)
        # Else a busy machine would spend the round importing torch. Some blows still fall on a recovery.
        if (role == "leader" or (verb, what) in LOSS_FAULTS) and draw.random() < 0.75:
            published, before = cluster.witness.published, len(cluster.witness.published)
            self._pass_time(time.monotonic() + RESPITE_S, unless=lambda: len(published) > before)
        if role:
            victim = self._host(role, draw)
            self._end(victim)
            cluster.note(f"{verb} {what}: {victim.name}, the {role}")
            undo, outage_s = self._hit_host(victim, verb, what), HOST_OUTAGE_S
        else:
            victim = cluster.redis if what == "Redis" else cluster.minio
            self._end(victim)
            cluster.note(f"{verb} {what}")
            if (verb, what) in LOSS_FAULTS:
                return self._lose(verb, draw)
            undo, outage_s = self._hit_server(victim, verb, what), SERVER_OUTAGE_S
        if undo:
            self._lasting[victim] = (time.monotonic() + draw.uniform(*outage_s), undo)
        return undo is not None

    def _copies(self) -> list[psutil.Process]:
        return [copy for host in self._cluster.hosts["collector"] for copy in host.copies()]

    def _host(self, role: str, draw: random.Random) -> Host:
        if role in ("leader", "standby"):
            return self._cluster.learners()[0 if role == "leader" else -1]
        return draw.choice(self._cluster.hosts[role])

    def _hit_host(self, host: Host, verb: str, part: str) -> Undo | None:
        if verb == "disconnect":
            return _cut([self._cluster.links[host][part]])
        tree = host.processes()
        processes = {"worker": list(host.workers().values()), "supervisor": tree[:1], "host": tree}[part]
        send(processes, SIGNALS[verb])
        return partial(send, processes, SIGCONT) if processes else None

    def _hit_server(self, server: RedisServer | Minio, verb: str, name: str) -> Undo:
        if verb == "isolate":
            return _cut([links[name] for links in self._cluster.links.values()])
        os.kill(server.pid, SIGNALS[verb])
        return server.thaw if verb == "freeze" else partial(server.restart, keep_data=True)

    def _lose(self, verb: str, draw: random.Random) -> bool:
        """A learner that lives on has in memory most of what is lost, so often the leader dies as well."""
        cluster = self._cluster
        leader = list(cluster.learners()[0].workers().values())
        dies = leader if verb == "corrupt" or draw.random() < 0.5 else []
        send(dies, SIGSTOP)
        done = True
        if verb == "wipe":
            cluster.wipe_redis()
        elif verb == "fail over":
            cluster.fail_over(behind_s=draw.uniform(0.2, 3.0))
        else:
            done = cluster.corrupt_newest_checkpoint()
        send(dies, SIGKILL)
        return done

    def _pass_time(self, until: float, unless: Callable[[], object] = lambda: False) -> None:
        while True:
            for victim in [v for v, (end, _) in self._lasting.items() if end <= time.monotonic()]:
                self._end(victim)
            self._cluster.tend()
            self.intruders.tend()
            if time.monotonic() >= until or unless():
                return
            time.sleep(0.05)

    def _end(self, victim: object) -> None:
        if victim in self._lasting:
            self._lasting.pop(victim)[1]()

    def _deck(self, cards: Sequence[T]) -> Iterator[T]:
        """Shuffled rather than drawn, so that a short round also has every kind."""
        while True:
            yield from self._random.sample(cards, len(cards))


def _cut(links: Sequence[Proxy]) -> Undo:
    for link in links:
        link.cut()
    return lambda: [link.mend() for link in links]
