"""Leases on trials, by which several hosts share a sweep through its store alone.

Taking a lease is a conditional write that needs no conditional PUT, which some S3 servers ignore. A host
writes a key of its own under the next generation, and then lists. Of two rivals at least one sees the other,
and gives way. The winner's key stays, so no generation is ever won twice.

The holder keeps rewriting its key. A lease has lapsed once another host has watched it stand still for a
while by that host's own clock, or at once if its holder gave it up or is seen to have ended on this machine.
"""

import contextlib
import secrets
import time
from dataclasses import asdict, dataclass, field

from mqrl.run.home import has_ended_here, member_name
from mqrl.run.pacing import paced
from mqrl.store import Missing
from mqrl.store.layout import to_json
from mqrl.sweeps.stored import Curve, StoredSweep, read_object

RENEW_S, RENEW_ON_S3_S = 1.0, 10.0
LAPSE_S, LAPSE_ON_S3_S = 15.0, 30.0


@dataclass
class Progress:
    """What a lease's key holds: its holder, and all that the next holder must know of the trial."""

    holder: str | None  # None once it is given up
    renewals: int = 0
    curve: Curve = field(default_factory=list)
    pruned: bool = False


@dataclass(frozen=True)
class Lease:
    trial: int
    generation: int
    key: str
    progress: Progress


class Leases:
    """One host's leases, and its view of those of the others."""

    def __init__(self, sweep: StoredSweep) -> None:
        self._sweep, self._store, self._name = sweep, sweep.store, member_name()
        self.renew_s = paced(sweep.store, RENEW_S, RENEW_ON_S3_S)
        self._lapse_s = paced(sweep.store, LAPSE_S, LAPSE_ON_S3_S)
        self._held: dict[str, Lease] = {}
        self._seen: dict[str, tuple[Progress, float]] = {}  # by key, with the time since which it is so
        self._looked_at = time.monotonic()

    def look(self) -> None:
        """Reads the sweep again, with the leases of other hosts, and removes those of ended trials."""
        sweep, seen = self._sweep, {}
        sweep.refresh()
        for trial in sweep.leases.keys() & sweep.results.keys():
            self._store.delete(sweep.leases.pop(trial))
        # While the store was away, or this host frozen, the others may not have been able to renew either.
        before = self._seen if time.monotonic() < self._looked_at + 0.8 * self._lapse_s else {}
        for key in (key for keys in sweep.leases.values() for key in keys if key not in self._held):
            with contextlib.suppress(Missing):
                progress = Progress(**read_object(self._store, key))
                is_same = key in before and before[key][0] == progress
                seen[key] = before[key] if is_same else (progress, time.monotonic())
        self._seen, self._looked_at = seen, time.monotonic()

    def is_taken(self, trial: int) -> bool:
        """Whether a host is at work on the trial, as of the last look."""
        return not all(map(self._has_lapsed, self._newest_keys(trial)))

    def progress(self) -> dict[int, Progress]:
        """Returns how far each trial with a lease has come, by its newest holder's word."""
        known = {key: seen[0] for key, seen in self._seen.items()}
        known |= {key: lease.progress for key, lease in self._held.items()}
        keys = ((trial, key) for trial in self._sweep.leases for key in self._newest_keys(trial))
        return {trial: known[key] for trial, key in keys if key in known}

    def take(self, trial: int) -> Lease | None:
        """Tries for the lease on a trial that is not taken. Returns None if another host is as quick."""
        sweep, before = self._sweep, self.progress().get(trial, Progress(None))
        generation = max(sweep.leases.get(trial, {}).values(), default=0) + 1
        key = f"{sweep.stem('leases', trial, generation)}.{secrets.token_hex(8)}.json"
        lease = Lease(trial, generation, key, Progress(self._name, 0, before.curve, before.pruned))
        self.renew(lease)
        sweep.refresh()
        if trial in sweep.results or self._newest_keys(trial) != [key]:
            self.drop(lease)
            return None
        self._store.delete(older for older in sweep.leases[trial] if older != key)
        self._held[key] = lease
        return lease

    def renew(self, lease: Lease) -> None:
        lease.progress.renewals += 1
        self._store.put(lease.key, to_json(asdict(lease.progress)))

    def is_lost(self, lease: Lease) -> bool:
        """Whether another host has taken the trial over, as of the last look."""
        generations = self._sweep.leases.get(lease.trial, {}).values()
        return lease.trial in self._sweep.results or max(generations, default=0) > lease.generation

    def give_up(self, lease: Lease) -> None:
        """Leaves a trial that has not ended to whoever comes next."""
        lease.progress.holder = None
        self._held.pop(lease.key, None)
        self.renew(lease)

    def drop(self, lease: Lease) -> None:
        """Removes a lease under which nothing is left to do."""
        self._held.pop(lease.key, None)
        self._store.delete([lease.key])

    def _newest_keys(self, trial: int) -> list[str]:
        keys = self._sweep.leases.get(trial, {})
        return [key for key, generation in keys.items() if generation == max(keys.values())]

    def _has_lapsed(self, key: str) -> bool:
        if key not in self._seen:  # it is this host's own, or it is newer than the last look
            return False
        progress, since = self._seen[key]
        return (
            not progress.holder or has_ended_here(progress.holder) or self._looked_at - since > self._lapse_s
        )
