"""A real Redis Cluster on loopback, whose slots a test can move and whose primaries it can kill."""

import re
from contextlib import ExitStack, contextmanager
from pathlib import Path

from redis.crc import key_slot

from tests.support.servers import HOST, RedisServer, free_port, wait_until

USERS = Path(__file__).parents[2] / "deploy" / "redis" / "users.acl"
RUN = "rig"
SLOT = key_slot(RUN.encode())
PATIENT_MS = 60_000  # however loaded the machine is, no node is taken for dead until a test kills one


class Node(RedisServer):
    def __init__(self, folder, binary, args):
        self.bus_port = free_port()
        clustered = ["--cluster-enabled", "yes", "--cluster-port", self.bus_port]
        timing = ["--cluster-node-timeout", PATIENT_MS, "--repl-diskless-sync-delay", 0]
        super().__init__(folder, binary, [*clustered, *timing, *args])

    def ask(self, *words):
        with self.client(decode_responses=True) as client:
            return client.execute_command(*words)

    @property
    def id(self):
        return self.ask("CLUSTER", "MYID")

    def url_of(self, user):
        return f"redis://{user}:secret@{HOST}:{self.port}"

    def sees_owner(self):
        """The id of the node that has the run's slot, if this node thinks the cluster is whole."""
        if self.ask("CLUSTER INFO")["cluster_state"] == "ok":
            return next(shard[2][2] for shard in self.ask("CLUSTER", "SLOTS") if shard[0] <= SLOT <= shard[1])
        return None


class RedisCluster:
    """Three primaries, with the shipped users beside an open default one. The first has the run's slot."""

    def __init__(self, folder, binary, resources, args):
        def new_node():
            node = resources.enter_context(Node(folder, binary, args()))
            for line in USERS.read_text().replace("{RUN}", f"{{{RUN}}}").splitlines()[1:]:
                node.ask("ACL", "SETUSER", *re.findall(r"\(.*?\)|\S+", line)[1:], ">secret")
            return node

        self.nodes = [new_node() for _ in range(4)]
        self.owner, *self.others, self.replica = self.nodes
        ranges = [(SLOT - 1, SLOT + 1), (0, SLOT - 2), (SLOT + 2, 16383)]
        for epoch, (node, slots) in enumerate(zip(self.nodes, ranges, strict=False), 1):
            node.ask("CLUSTER SET-CONFIG-EPOCH", epoch)
            node.ask("CLUSTER ADDSLOTSRANGE", *slots)
        for n, node in enumerate(self.nodes):
            for other in self.nodes[:n]:
                node.ask("CLUSTER MEET", HOST, other.port, other.bus_port)
        self._agree_on(self.owner)

    def replicate(self):
        """Makes the fourth node a replica of the run's primary."""
        self.replica.ask("CLUSTER REPLICATE", self.owner.id)
        wait_until(lambda: self.replica.ask("INFO", "replication").get("master_link_status") == "up")

    def migration(self):
        """Moves the run's slot to another primary as redis-cli does, and yields before and after each key."""
        source, target = self.owner, self.others[0]
        target.ask("CLUSTER", "SETSLOT", SLOT, "IMPORTING", source.id)
        source.ask("CLUSTER", "SETSLOT", SLOT, "MIGRATING", target.id)
        yield
        while keys := source.ask("CLUSTER", "GETKEYSINSLOT", SLOT, 1):
            source.ask("MIGRATE", HOST, target.port, keys[0], 0, 30_000)
            yield
        for node in (target, source, self.others[1]):
            node.ask("CLUSTER", "SETSLOT", SLOT, "NODE", target.id)
        self._moved()

    def migrate_atomically(self):
        """Moves the run's slot with its keys all at once, as only Valkey 9 does it."""
        self.owner.ask("CLUSTER", "MIGRATESLOTS", "SLOTSRANGE", SLOT, SLOT, "NODE", self.others[0].id)
        self._moved()

    def fail_over(self):
        """Waits for the cluster to notice that the run's primary is dead or frozen, and to replace it."""
        self.nodes.remove(self.owner)
        for node in self.nodes:
            node.ask("CONFIG", "SET", "cluster-node-timeout", 1000)
        self._agree_on(self.replica)
        for node in self.nodes:
            node.ask("CONFIG", "SET", "cluster-node-timeout", PATIENT_MS)
        self._agree_on(self.replica)

    def _moved(self):
        target, self.others = self.others[0], [self.owner, self.others[1]]
        self._agree_on(target)

    def _agree_on(self, owner):
        self.owner, id = owner, owner.id
        wait_until(lambda: all(node.sees_owner() == id for node in self.nodes), 90, "the nodes to agree")


@contextmanager
def redis_cluster(folder, binary=None, args=list):
    """`args` gives each node's own arguments."""
    with ExitStack() as resources:
        yield RedisCluster(folder, binary, resources, args)
