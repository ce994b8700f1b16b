"""Commands that people start by mistake beside a live run. Each must be refused, and touch nothing."""

import contextlib
from dataclasses import dataclass

from mqrl.store import Missing, open_store
from tests.chaos.cluster import RUN, Cluster
from tests.chaos.hosts import Host
from tests.support.servers import RedisServer

INTRUSIONS = [("copy", "store"), ("stray", "learner")]
BAD_INPUT, SERVICE_DOWN = 2, 1


@dataclass(frozen=True)
class _Intruder:
    host: Host
    refusal: str


class Intruders:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._second_redis = cluster, None
        self._started: list[_Intruder] = []

    def start(self, verb: str) -> None:
        """A copy needs the store to be up."""
        if verb == "copy":
            url = self._copy_store()
            for role in ("learner", "collector"):
                self._add(role, {"MQRL_STORE": url}, "from another store")
        else:
            if not self._second_redis:
                self._second_redis = self._cluster.own(RedisServer(self._cluster.folder / "second-redis"))
            self._add("learner", {"MQRL_REDIS": self._second_redis.url}, "is live on another Redis")

    def tend(self) -> bool:
        """Starts again those that found a service down, as a person would. True once all have ended."""
        for host in (intruder.host for intruder in self._started):
            if not host.alive and host.wait() == SERVICE_DOWN and "Traceback" not in host.log.read_text():
                host.start()
        return not any(intruder.host.alive for intruder in self._started)

    def admitted(self) -> list[str]:
        """Waits for each to end, and gives the logs of those that were not refused."""
        with contextlib.suppress(TimeoutError):
            self._cluster.wait_for(self.tend, "the intruders to be refused")
        return [
            str(intruder.host.log)
            for intruder in self._started
            if intruder.host.alive
            or intruder.host.wait() != BAD_INPUT
            or intruder.refusal not in intruder.host.log.read_text()
        ]

    def _add(self, role: str, mistake: dict[str, str], refusal: str) -> None:
        cluster = self._cluster
        host = Host(f"intruder-{len(self._started)}", [role], cluster.folder, cluster.direct | mistake)
        self._started.append(_Intruder(cluster.own(host), refusal))

    def _copy_store(self) -> str:
        original = self._cluster.objects.store
        copy = open_store(f"{original.url}-copy-{len(self._started)}")
        for key in original.keys(RUN):
            with contextlib.suppress(Missing):  # retention goes on meanwhile
                copy.put(key, original.get(key))
        return copy.url
