"""The gateway's two actors: one keeps a credit's version, and the other follows the newest."""

from mqrl.acting.actor import Actor
from mqrl.wire.tensors import Tensors

LADDER_RUNGS = 1024


class Players:
    def __init__(self, explorer: Actor, follower: Actor) -> None:
        self.explorer = explorer
        self.newest: int | None = None  # the follower's version
        self._follower = follower
        self._unloaded: Tensors | None = None

    @property
    def follower(self) -> Actor:
        """It is loaded on use, since most gateways only train."""
        if self._unloaded:
            self._follower.load(self._unloaded)
            self._unloaded = None
        return self._follower

    def follow(self, number: int, acting: Tensors) -> None:
        self.newest, self._unloaded = number, acting

    def begin(self, acting: Tensors | None) -> None:
        """Before each credit's steps; `acting` if its version is another."""
        if acting:
            self.explorer.load(acting)
        # Batches are of any size, so a fixed rank would keep a lone client on one rung of the ladder.
        self.explorer.begin(int(self.explorer.rng.integers(LADDER_RUNGS)), LADDER_RUNGS)
