"""Which store a run's keys belong to, and which supervisors of that store are alive.

`mqrl.run.home` has the other half: the notes in the store, by which a supervisor proves that it has the same
one.
"""

import secrets
from dataclasses import dataclass

from mqrl.broker.connection import Broker

MEMBER_TTL_S = 5.0
LISTED_MEMBERS = 16  # the most that `membership.lua` replies with


@dataclass(frozen=True)
class Admission:
    """A supervisor's proof that its store was admitted, good even on a Redis that has lost its data."""

    redis_id: str = ""  # the id by which the store knows this Redis, whatever URL each host has for it
    token: str = ""  # drawn anew whenever another store is admitted


@dataclass(frozen=True)
class CheckIn:
    """The reply to a supervisor that checks in. `membership.lua` explains the verdicts."""

    verdict: str
    now_ms: int
    admission: Admission
    noted_ms: int  # when the last note that reached the store was asked for
    pace_s: float
    members: list[str]  # the living ones, if the caller is to write a note


def check_in(
    broker: Broker, member: str, store: str, role: str, admission: Admission, waited_s: float = 0.0
) -> CheckIn:
    """Says that a supervisor is alive, and asks whether its store is the run's.

    `store` is that store's mark. `role` is learner, worker, reader (it cannot write to the store) or visitor
    (a command that does not stay).
    """
    shown = (admission.redis_id, admission.token, secrets.token_hex(4))
    timing = (int(MEMBER_TTL_S * 1000), int(waited_s * 1000))
    verdict, now_ms, redis_id, token, noted_ms, pace_ms, members = broker.script(
        "membership", "check_in", member, store, role, *shown, *timing
    )
    admission, names = Admission(redis_id.decode(), token.decode()), [name.decode() for name in members]
    return CheckIn(verdict.decode(), int(now_ms), admission, int(noted_ms), pace_ms / 1000, names)


def confirm_note(broker: Broker, stamp_ms: int, every_s: float) -> None:
    """Says that the note asked for at `stamp_ms` is in the store, and when the next is due."""
    broker.script("membership", "confirm_note", stamp_ms, int(every_s * 1000))


def check_out(broker: Broker, member: str) -> int:
    """Takes a supervisor off the list, and returns the number of members that remain."""
    return int(broker.script("membership", "check_out", member))


def redis_id(broker: Broker) -> str | None:
    """Returns the id by which the store knows this Redis, or None if no store has been admitted."""
    found = broker.command("HGET", broker.keys["home"], "id")
    return found.decode(errors="replace") if found else None


def forget_run(broker: Broker, epoch: int) -> bool:
    """Empties the run's keys, unless a learner leads or the version key is no longer of that epoch."""
    return bool(broker.script("forget", "all", epoch))


def forget_orders(broker: Broker, count: int) -> None:
    """Lets the next learner's copy of the orders replace one that stands for `count` of them."""
    broker.script("forget", "orders", count)
