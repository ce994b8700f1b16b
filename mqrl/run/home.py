"""Keeps a live run in one home: one store, and one Redis.

Neither can be identified by its URL, which differs from host to host, and a copy of a store holds the same
bytes as the original. So one of the run's supervisors writes a note to the store every few seconds, when
Redis asks it to. A store in which that note turns up is the run's own, and a note that keeps changing shows
that the run is alive on the Redis that the note names.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from mqrl.broker.connection import Broker
from mqrl.broker.home import LISTED_MEMBERS, Admission, CheckIn, check_in, forget_orders, forget_run, redis_id
from mqrl.broker.steering import copied_orders
from mqrl.broker.versions import current_version
from mqrl.errors import BadInput, Unavailable, require_format
from mqrl.run.stored.epochs import Epoch, newest_epoch_number
from mqrl.store import Missing
from mqrl.store.layout import FORMAT, RunStore, to_json

log = logging.getLogger(__name__)

NOTE_EVERY_S = {"directory": 2.0, "s3": 10.0}
SILENCE_S = {"directory": 6.0, "s3": 25.0}  # a run whose note is unchanged for so long counts as ended
CLOCK_SKEW_S = 30.0  # between two hosts, at most
MISSED_NOTES = 2  # one may be overwritten by a slower writer
PROOF_S = 45.0
POLL_S = 0.1

Pause = Callable[[float], None]


def store_kind(objects: RunStore) -> str:
    return "directory" if objects.store.path else "s3"


def store_mark(objects: RunStore) -> str:
    """Returns a fingerprint of the store, as this process sees it.

    Two processes with the same mark have the same store. With different marks, they still may.
    """
    if root := objects.store.path:
        try:
            folder = (root / objects.run).stat()
        except OSError as error:
            raise Unavailable(f"Cannot use {root / objects.run}: {error.strerror}.") from None
        return _digest(_machine(), folder.st_dev, folder.st_ino)
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return _digest(objects.store.url, endpoint)


def member_name() -> str:
    """Returns a supervisor's name, from which another process on this machine can tell if it has ended."""
    return f"{_process_table()}:{os.getpid()}:{psutil.Process().create_time():.0f}:{os.urandom(4).hex()}"


def write_note(objects: RunStore, broker: Broker, reply: CheckIn, mark: str) -> None:
    """Writes the note that Redis asked for in its reply to a check-in."""
    note = {
        "stamp": reply.now_ms,
        "written_s": time.time(),
        "redis": broker.address,
        "host": socket.gethostname(),
        "machine": _machine(),
        "store": mark,
        "members": reply.members,
    }
    objects.store.put(_key(objects, reply.admission.redis_id), to_json(note))


def remove_note(objects: RunStore, of_redis: str) -> None:
    objects.store.delete([_key(objects, of_redis)])


def await_admission(
    objects: RunStore, broker: Broker, ask: Callable[[Admission, float], CheckIn], pause: Pause
) -> CheckIn:
    """Checks in until Redis admits this store, or says that it has admitted none. `ask` is one check-in.

    Raises BadInput if the run is live on this Redis from another store.
    """
    started, admission, told = time.monotonic(), Admission(), False
    asked_ms, missed = None, 0
    while (answer := ask(admission, time.monotonic() - started)).verdict not in ("in", "free"):
        if answer.verdict == "wait":
            if not told and time.monotonic() > started + 3:
                log.info("Waiting for a learner, to make sure that it has the same store.")
                told = True
            asked_ms = None
        elif asked_ms is None:
            asked_ms = answer.now_ms
        elif answer.noted_ms > asked_ms:
            if (note := _read_note(objects, answer.admission.redis_id)) and note["stamp"] > asked_ms:
                admission = answer.admission
                continue
            if (missed := missed + 1) == MISSED_NOTES:
                raise BadInput(
                    f"The run {objects.run!r} is live on Redis at {broker.address} from another store, "
                    f"and {objects.store.url} is a copy of that. Name that store with --store. To use the "
                    "copy, give it another Redis, or none, or stop the original first."
                )
            asked_ms = answer.now_ms
        elif answer.now_ms > asked_ms + 1000 * PROOF_S:
            raise Unavailable(
                f"The run {objects.run!r} has roles on Redis at {broker.address}, and none can write to its "
                f"store to show that it is {objects.store.url}. Try again when a learner can."
            )
        pause(POLL_S if answer.verdict == "prove" else answer.pace_s)
    return answer


def require_own_store(objects: RunStore, broker: Broker) -> None:
    """Raises BadInput if the run is live on this Redis from another store.

    Otherwise, the orders of a command that is given a copy of the store would reach the original run.
    """
    mark = store_mark(objects)
    await_admission(
        objects, broker, lambda admission, _: check_in(broker, "", mark, "visitor", admission), time.sleep
    )


def require_own_redis(objects: RunStore, broker: Broker, epoch: Epoch | None, pause: Pause) -> None:
    """Raises BadInput if the last learner led on another Redis, and the run is still alive there."""
    if not (epoch and epoch.redis) or epoch.redis == redis_id(broker):
        return
    if not (note := _read_note(objects, epoch.redis)):
        return
    silence_s = SILENCE_S[store_kind(objects)]
    wait_s = min(silence_s, note["written_s"] + silence_s + CLOCK_SKEW_S - time.time())
    if wait_s > 0 and not _is_over(objects, note):
        log.info("The run was last on Redis at %s. Making sure that it has ended there.", note["redis"])
        deadline = time.monotonic() + wait_s
        while time.monotonic() < deadline:
            pause(silence_s / 25)
            newer = _read_note(objects, epoch.redis)
            if not newer or epoch.redis == redis_id(broker):  # it was this Redis, before it lost its data
                return
            if newer["stamp"] != note["stamp"]:
                raise BadInput(_live_elsewhere(objects, newer))
    remove_note(objects, epoch.redis)


def forget_other_copies(objects: RunStore, broker: Broker) -> None:
    """Clears what a copy of this store has left on this Redis, whose weights and steps are not this run's.

    An epoch or an order always reaches the store before Redis. So Redis is read first, and what it has beyond
    the store must come from a copy.
    """
    version, orders = current_version(broker), copied_orders(broker)
    if (
        version
        and version.bundle.epoch > newest_epoch_number(objects)
        and forget_run(broker, version.bundle.epoch)
    ):
        log.warning(
            "Redis held the state of a later copy of this run, which %s knows nothing of. That is cleared, "
            "and the run goes on from its own store.",
            objects.store.url,
        )
    elif orders > 0 and orders > len(objects.bundles("orders")):
        forget_orders(broker, orders)


def _live_elsewhere(objects: RunStore, note: dict[str, Any]) -> str:
    if note["redis"].startswith("unix:") and Path(note["redis"]).parent.name.startswith("mqrl-"):
        where, join = f"its private one on {note['host']}", "start this there without --redis or MQRL_REDIS"
    else:
        where, join = f"{note['redis']}, as {note['host']} calls it", "name that with --redis or MQRL_REDIS"
    return (
        f"The run {objects.run!r} is live on another Redis: {where}. To join it, {join}. "
        "To move the run, stop its roles there first."
    )


def _is_over(objects: RunStore, note: dict[str, Any]) -> bool:
    """Returns whether this machine can tell, without waiting, that the note's writers do not use this store.

    It can if the note came here with a copy of the store, or if all its members ran here and have ended.
    """
    if objects.store.path and note["machine"] == _machine() and note["store"] != store_mark(objects):
        return True
    return len(note["members"]) < LISTED_MEMBERS and all(map(has_ended_here, note["members"]))


def has_ended_here(member: str) -> bool:
    """Returns whether the member was a process that this one could see, and has ended."""
    try:
        table, pid, started, _ = member.split(":")
        if table != _process_table():
            return False
        process = psutil.Process(int(pid))
        return abs(process.create_time() - int(started)) > 2 or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except (psutil.Error, ValueError):
        return False


def _read_note(objects: RunStore, of_redis: str) -> dict[str, Any] | None:
    try:
        note: dict[str, Any] = json.loads(objects.store.get(key := _key(objects, of_redis)))
    except (Missing, ValueError):
        return None
    require_format(note.get("format"), FORMAT, key)
    return note


def _key(objects: RunStore, of_redis: str) -> str:
    return f"{objects.run}/homes/{of_redis}.json"


@functools.cache
def _machine() -> str:
    """Returns an id of this machine. Its containers share it, though each has a host name of its own."""
    with contextlib.suppress(OSError):
        return _digest(Path("/proc/sys/kernel/random/boot_id").read_text())
    return _digest(socket.gethostname())


def _process_table() -> str:
    """Returns an id that is the same for processes that can see each other's pids."""
    with contextlib.suppress(OSError):
        return _digest(_machine(), Path("/proc/self/ns/pid").readlink())
    return _machine()


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
