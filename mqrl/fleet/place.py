"""Where a run is: its name, its Redis and its store, from arguments or the environment."""

import os
from contextlib import closing
from dataclasses import dataclass, field

from mqrl.broker.connection import Broker
from mqrl.errors import BadInput
from mqrl.fleet.embedded_address import running_url
from mqrl.run.catalog import chosen_run, chosen_store
from mqrl.run.reports.status import Recorded
from mqrl.store import Store
from mqrl.store.layout import RunStore

LOOK_TIMEOUT_S = 3.0


@dataclass(frozen=True)
class Place:
    store: Store
    run: str | None
    redis: str | None = field(repr=False)  # None means the embedded server

    @classmethod
    def of(cls, run: str | None, redis: str | None, store: str | os.PathLike[str] | None) -> "Place":
        return cls(chosen_store(store), chosen_run(run), redis or os.environ.get("MQRL_REDIS") or None)

    def check(self, role: str) -> None:
        """Raises unless the role could work here."""
        if self.redis:
            self.check_redis(role)
        elif self.store.path is None:
            raise BadInput(
                f"Roles on {self.store.url} need a Redis that they all reach. Give --redis or MQRL_REDIS."
            )
        self.store.check()

    def check_redis(self, role: str) -> None:
        """An ACL names the run, so a user's rights can be tried only if the run has a name."""
        assert self.redis
        rights = role if self.run else None
        with closing(Broker(self.redis, self.run or "check", "check", LOOK_TIMEOUT_S, rights)) as broker:
            broker.check()

    def live_broker(self, objects: RunStore, record: Recorded) -> Broker | None:
        """For looking: it starts no server."""
        url = self.redis or (self.store.path and running_url(self.store.path / objects.run))
        return Broker(url, objects.run, record.id, LOOK_TIMEOUT_S) if url else None
