"""Sends each command to the node that has the run's keys: the only one, or one of a Redis Cluster.

All keys of a run are in one hash slot, so one node at a time serves it, and any other node answers MOVED with
that one's address.

While the slot migrates, its keys are split between two nodes. redis-py's cluster client would follow ASK to
the new node, where a script takes the keys that have not yet arrived for empty ones, and so could accept a
segment twice. This one waits until the whole slot has moved.
"""

import contextlib
import math
import re
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any

import redis
from redis.exceptions import AskError, ClusterDownError, MovedError, NoPermissionError, TryAgainError

from mqrl.broker.direct import DirectConnections

MIGRATION_WAIT_S = 2.0  # in one call; after that it fails, and the caller's retries take over
REFRESH_S = 60.0  # of the list of nodes
SPARE_NODES = 4  # that a supervisor adds to its children's URL
NOT_A_CLUSTER = "cluster support disabled"

_TCP_URL = re.compile(r"(rediss?://(?:[^/?#]*@)?)([^/?#]*)(.*)", re.IGNORECASE | re.DOTALL)

# By a URL's hosts: those, and then the other nodes, each as HOST:PORT. It outlives a Router, so that a
# process can still open a new one after the URL's hosts have gone.
_known_nodes: dict[tuple[str, ...], list[str]] = {}


class Router:
    """Calls the run's node, and follows the run to another. It is thread-safe.

    It repeats only a command that a node has turned away. After any other failure it raises, and the next
    call starts at another node. `open_client` takes a URL with one host.
    """

    def __init__(self, url: str, open_client: Callable[[str], redis.Redis], timeout_s: float) -> None:
        self._before, self._hosts, self._after = _split(url)
        self._open_client, self._timeout_s = open_client, timeout_s
        self._connections: dict[str, DirectConnections] = {}
        for host in self._hosts:  # so that a mistake in any of them is refused now
            self._connect(host)
        self._node = self._hosts[0]
        self.last_failed = self._connect(self._node)
        self.uses_tcp = bool(_TCP_URL.match(self._before))  # rather than a Unix socket, or Sentinels
        self._refresh_at = -math.inf if self.uses_tcp else math.inf
        self._sharded = self._answered = False

    @property
    def client(self) -> redis.Redis:
        """redis-py's client of the present node."""
        return self._connect(self._node).client

    def may_be_sharded(self) -> bool:
        """Returns False for a plain server, and for one that will not tell this user what it is."""
        if time.monotonic() >= self._refresh_at:
            self._refresh()
        return self._sharded

    def call(self, *words: Any) -> Any:
        pause_s = waited_s = 0.0
        while True:
            if time.monotonic() >= self._refresh_at:
                self._refresh()
            node = self._node
            try:
                return self._connect(node).call(*words)
            except (AskError, TryAgainError) as error:  # MOVED is a kind of ASK
                if waited_s >= MIGRATION_WAIT_S or not self.uses_tcp:
                    raise
                if isinstance(error, MovedError):
                    self._move_to(self._addresses([(error.host, error.port)], node)[0])
            except (redis.ConnectionError, redis.TimeoutError, ClusterDownError, OSError):
                self._leave(node)
                raise
            time.sleep(pause_s)
            waited_s, pause_s = waited_s + pause_s, min(2 * pause_s + 0.005, 0.25)

    def close(self) -> None:
        for connections in list(self._connections.values()):
            connections.client.close()

    @property
    def _nodes(self) -> list[str]:
        return _known_nodes.get(self._hosts) or list(self._hosts)

    def _connect(self, node: str) -> DirectConnections:
        return self._connections.get(node) or self._connections.setdefault(
            node, DirectConnections(self._open_client(self._before + node + self._after))
        )

    def _move_to(self, node: str) -> None:
        self._node = node
        if node not in self._nodes:
            _known_nodes[self._hosts], self._refresh_at = [*self._nodes, node], -math.inf

    def _leave(self, node: str) -> None:
        """Notes that a node has failed, and turns to the next one if there is another."""
        self.last_failed, nodes = self._connect(node), self._nodes
        if nodes != [node]:
            self._node = nodes[(nodes.index(node) + 1) % len(nodes) if node in nodes else 0]
            self._refresh_at = -math.inf

    def _refresh(self) -> None:
        """Finds a node that answers, from the present one on, and learns the others from it.

        Once any has answered, it gives up after one time-out, so that a role that is cut off can stop soon.
        """
        deadline = time.monotonic() + self._timeout_s if self._answered else math.inf
        for left in reversed(range(len(self._nodes))):
            node = self._node
            try:
                self._refresh_at = time.monotonic() + self._ask_for_nodes(node)
                self._answered = True
                return
            except redis.AuthenticationError:
                raise
            except (redis.RedisError, OSError):
                self._leave(node)
                if not left or time.monotonic() >= deadline:
                    raise

    def _ask_for_nodes(self, node: str) -> float:
        """Learns what this node knows of its cluster, and returns the seconds until that is due again."""
        try:
            ranges = self._connect(node).call("CLUSTER", "SLOTS")
        except redis.ResponseError as error:
            if NOT_A_CLUSTER in str(error) and self._hosts != (node,):
                raise  # going on there would split the run between two unrelated servers
            # Any other refusal may come from a proxy, which hides the shards behind it.
            self._sharded = not (NOT_A_CLUSTER in str(error) or isinstance(error, NoPermissionError))
            return REFRESH_S if self._sharded else math.inf
        self._sharded = True
        # A range is its first and last slot, its primary, and then its replicas.
        members = [*(shard[2] for shard in ranges), *(replica for shard in ranges for replica in shard[3:])]
        if found := self._addresses((((host or b"").decode(), port) for host, port, *_ in members), node):
            _known_nodes[self._hosts] = list(dict.fromkeys([*self._hosts, *found]))
        return REFRESH_S

    def _addresses(self, announced: Iterable[tuple[str, int]], asked: str) -> list[str]:
        """Returns HOST:PORT for each host and port that the node `asked` has announced."""
        names = {"": _host_of(asked), "?": _host_of(asked)}  # of a node that does not know its address
        if self._before.lower().startswith("rediss"):
            # Azure announces the endpoint's IP address, though its certificate has only the endpoint's name.
            with contextlib.suppress(OSError, ValueError):
                [ip] = set(socket.gethostbyname_ex(endpoint := _host_of(self._hosts[0]))[2])
                names[ip] = endpoint
        return [f"{names.get(host) or (f'[{host}]' if ':' in host else host)}:{p}" for host, p in announced]


def with_spare_nodes(url: str) -> str:
    """Adds some of the nodes that this process knows to a cluster's URL. Any other URL stays as it is.

    With that, a child that is started after the URL's own hosts have gone still finds the cluster.
    """
    before, hosts, after = _split(url)
    nodes = _known_nodes.get(hosts)
    return before + ",".join(nodes[: len(hosts) + SPARE_NODES]) + after if nodes else url


def _split(url: str) -> tuple[str, tuple[str, ...], str]:
    """Returns what comes before a URL's hosts, the hosts, and the rest. Other kinds of URL stay whole."""
    if not (parts := _TCP_URL.fullmatch(url.strip())):
        return url, ("",), ""
    hosts = dict.fromkeys(filter(None, map(str.strip, parts[2].split(","))))
    return parts[1], tuple(hosts) or ("localhost",), parts[3]


def _host_of(node: str) -> str:
    return re.sub(r":\d*$", "", node)
