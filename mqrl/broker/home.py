"""Which store a run's keys belong to, and which supervisors of that store are alive."""

import secrets
from dataclasses import dataclass

from mqrl.broker.connection import Broker

MEMBER_TTL_S = 5.0
LISTED_MEMBERS = 16  # the most that `check_in.lua` replies with


@dataclass(frozen=True)
class Admission:
    """What a supervisor shows to be admitted again, even to a Redis that has lost its data."""

    redis_id: str = ""  # by which the store knows this Redis, whatever URL each host has for it
    token: str = ""  # drawn anew whenever another store is admitted


@dataclass(frozen=True)
class CheckIn:
    """`check_in.lua` explains the verdicts."""

    verdict: str
    now_ms: int
    admission: Admission
    noted_ms: int  # when the last note that reached the store was asked for
    pace_s: float
    members: list[str]  # the living ones, if the caller is to write a note


def check_in(
    broker: Broker, member: str, store: str, role: str, ticket: Admission, waited_s: float = 0.0
) -> CheckIn:
    """`role` is learner, worker, reader (it cannot write to the store) or visitor (it does not stay)."""
    timing = (int(MEMBER_TTL_S * 1000), int(waited_s * 1000))
    verdict, now_ms, redis_id, admission, noted_ms, pace_ms, members = broker.script(
        "check_in", member, store, role, ticket.redis_id, ticket.token, secrets.token_hex(4), *timing
    )
    ticket, names = Admission(redis_id.decode(), admission.decode()), [name.decode() for name in members]
    return CheckIn(verdict.decode(), int(now_ms), ticket, int(noted_ms), pace_ms / 1000, names)


def confirm_note(broker: Broker, stamp_ms: int, every_s: float) -> None:
    broker.script("noted", stamp_ms, int(every_s * 1000))


def check_out(broker: Broker, member: str) -> int:
    """Returns the number of members that remain."""
    return int(broker.script("check_out", member))


def redis_id(broker: Broker) -> str | None:
    found = broker.command("HGET", broker.keys["home"], "id")
    return found.decode(errors="replace") if found else None


def forget_run(broker: Broker, epoch: int) -> bool:
    """Empties the run's keys, unless a learner leads or the version key is no longer of that epoch."""
    return bool(broker.script("forget", "all", epoch))


def forget_orders(broker: Broker, count: int) -> None:
    """Lets the next learner's copy of the orders replace one that stands for `count` of them."""
    broker.script("forget", "orders", count)
