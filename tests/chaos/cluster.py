"""A run on real servers, whose every host reaches them over links of its own."""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar
from unittest import mock

from mqrl.errors import MqrlError
from mqrl.run.stored.epochs import owned
from mqrl.store import Missing, open_store
from mqrl.store.layout import Bundle, RunStore
from mqrl.wire.tensors import load_tensors
from tests.chaos.checker import Evidence
from tests.chaos.hosts import Host, assignments
from tests.chaos.witness import Span, Witness, entry_id
from tests.support.servers import HOST, Minio, Proxy, RedisServer, wait_until

T = TypeVar("T")

RUN = "chaos"
ROLES = ("learner", "learner", "collector", "collector", "evaluator")
SETTINGS = {
    "algo.name": "tests.chaos.trainers:Recorder",
    "algo.batch_steps": 48,  # three segments, so that checkpoints catch batches half made
    "collector.vector": "python",
    "collector.envs": 2,
    "collector.segment_steps": 8,
    "network.hidden": [8],
    "learner.device": "cpu",
    "staleness.max_lag": 10**6,  # nothing may be dropped, so the checker need not ask what was
    "queue.max_mb": 0.06,  # a few seconds without a learner fill it
    "checkpoint.every_s": 1,
    "eval.every_s": 1,
    "eval.episodes": 2,
}
THROUGH_THE_STORE = {"publish.cache_mb": 0, "queue.inline_mb": 0}
PROCESS_COPIES = {"collector.vector": "process", "algo.name": "tests.chaos.trainers:PacedRecorder"}
PATIENCE_S = 120


class Cluster:
    def __init__(self, folder: Path, redis: RedisServer, minio: Minio, resources: ExitStack) -> None:
        self.folder, self.redis, self.minio, self._resources = folder, redis, minio, resources
        self.witness = Witness(redis.folder)
        self.excused: set[Span] = set()
        self.hosts: dict[str, list[Host]] = {role: [] for role in ROLES}
        self.links: dict[Host, dict[str, Proxy]] = {}
        self._store_url = f"s3://{minio.bucket()}/runs"
        self.direct = self._env(redis.port, minio.port)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        resources.enter_context(mock.patch.dict(os.environ, environment | minio.env(), clear=True))
        self.objects = RunStore(open_store(self._store_url), RUN)

    def command(self, *arguments: str) -> str:
        host = Host(arguments[0], arguments, self.folder, self.direct)
        host.complete()
        return host.output.read_text()

    def own(self, resource: AbstractContextManager[T]) -> T:
        """Starts a server or a host, which then ends with the cluster."""
        return self._resources.enter_context(resource)

    def add(self, role: str) -> None:
        enter = self._resources.enter_context
        links = {"Redis": enter(Proxy(self.redis.port)), "S3": enter(Proxy(self.minio.port))}
        env = self._env(links["Redis"].port, links["S3"].port)
        host = enter(Host(f"{role}-{len(self.hosts[role])}", [role], self.folder, env))
        self.hosts[role].append(host)
        self.links[host] = links

    def learners(self) -> list[Host]:
        """The one that holds the lease first."""
        self.witness.follow()
        return sorted(self.hosts["learner"], key=lambda host: self.witness.now.leader not in host.workers())

    def tend(self) -> None:
        """Starts the supervisors that have ended, as systemd or Kubernetes would."""
        for host in self.links:
            host.start()
        self.witness.follow()

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        wait_until(lambda: self.tend() or condition(), PATIENCE_S, f"{what}; see the logs in {self.folder}")

    def wait_for_progress(self, updates: int = 10) -> None:
        """Until every collector has pushed, and the learner has gone on well beyond those segments."""
        witness = self.witness
        witness.follow()
        before = len(witness.accepted)

        def all_have_pushed() -> bool:
            senders = {f"{span.sender:08x}" for span in list(witness.accepted)[before:]}
            return all(senders & host.workers().keys() for host in self.hosts["collector"])

        self.wait_for(all_have_pushed, "a segment from every collector")
        # As many again as the log holds now, since those updates may use old segments.
        since, wanted = len(witness.published), updates + len(witness.now.log) // 3
        self.wait_for(lambda: len({p.update for p in witness.published[since:]}) > wanted, "new versions")

    def wipe_redis(self) -> None:
        self.redis.kill()
        self.excused |= self.witness.forget()
        self.redis.restart(keep_data=False)

    def fail_over(self, behind_s: float) -> None:
        self.redis.kill()
        self.excused |= self.witness.roll_back(behind_s)
        self.redis.start()

    def corrupt_newest_checkpoint(self) -> bool:
        """False if there is no whole one to fall back on."""
        objects = self.objects
        try:
            *_, fallback, newest = owned(objects, "checkpoints")
            kept, data = set(self._trained(fallback)), objects.read(newest, "tensors")
            cursor = entry_id(objects.read_json(newest, "state")["intake"]["ledger"]["cursor"].encode())
        except (ValueError, Missing, MqrlError):
            return False
        objects.store.put(objects.key(newest, "tensors"), data[:-1] + bytes([data[-1] ^ 1]))
        self.witness.follow()
        self.excused |= {span for span, id in self.witness.accepted.items() if id <= cursor} - kept
        return True

    def finish(self, read_trained: Callable[[RunStore], list[Span]] | None = None) -> Evidence:
        """Stops the collectors and then the learners, and reads the model that survives."""
        for host in (*self.hosts["evaluator"], *self.hosts["collector"], *reversed(self.learners())):
            host.stop()
        witness = self.witness
        witness.follow()
        last = owned(self.objects, "checkpoints")[-1]
        return Evidence(
            accepted=sorted(witness.accepted, key=witness.accepted.__getitem__),
            trained=read_trained(self.objects) if read_trained else self._trained(last),
            excused=self.excused,
            told=witness.now.told,
            published=witness.published,
            ledger=json.loads(self.command("status", "--json"))["steps"],
        )

    def note(self, text: str) -> None:
        """Into every log, where it explains the lines that follow."""
        for path in (self.folder / "faults.log", *(host.log for host in self.links)):
            with path.open("a") as log:
                print(f"== {time.time():.2f} {text}", file=log)

    def _trained(self, checkpoint: Bundle) -> list[Span]:
        rows = load_tensors(self.objects.read(checkpoint, "tensors"))["trained"]
        return [Span(*row) for row in rows.tolist()]

    def _env(self, redis_port: int, s3_port: int) -> dict[str, str]:
        return {
            **self.minio.env(),
            "AWS_ENDPOINT_URL": f"http://{HOST}:{s3_port}",
            "MQRL_REDIS": f"redis://{HOST}:{redis_port}/0",
            "MQRL_STORE": self._store_url,
            "MQRL_RUN": RUN,
        }


@contextmanager
def running_cluster(
    folder: Path,
    settings: Mapping[str, object],
    binary: str | None = None,
    roles: Sequence[str] = ROLES,
    env: str = "Numbered",
) -> Iterator[Cluster]:
    """It has made its first updates."""
    with ExitStack() as resources:
        never_rewrite = ["--auto-aof-rewrite-percentage", "0"]
        redis = resources.enter_context(RedisServer(folder / "redis", binary, never_rewrite, persist=True))
        cluster = Cluster(folder, redis, resources.enter_context(Minio(folder / "minio")), resources)
        cluster.command("init", f"tests.chaos.numbered:{env}", *assignments({**SETTINGS, **settings}))
        for role in roles:
            cluster.add(role)
        cluster.wait_for_progress(updates=3)
        yield cluster
