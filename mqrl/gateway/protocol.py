"""The parser of requests. docs/gateway-protocol.md specifies them."""

from collections.abc import Set
from typing import Any, NamedTuple

import msgpack

from mqrl.gateway.observations import Observations
from mqrl.gateway.refusal import Refusal, shown

PROTOCOL = 1

MAX_NAME = 64
MAX_REWARD = 3.4e38  # it travels as a float32

_REQUEST_KEYS = {"v", "client", "seq", "wait", "envs"}
_ENTRY_KEYS = {
    "open": {"op", "obs", "mask", "train", "partial"},
    "step": {"op", "episode", "obs", "mask", "reward", "info"},
    "close": {"op", "episode", "obs", "mask", "reward", "info", "end"},
}


class Open(NamedTuple):
    obs: bytes  # a record of `Observations`
    train: bool
    partial: bool


class Report(NamedTuple):
    """What came of the last action."""

    episode: int
    obs: bytes
    reward: float
    end: str | None  # terminated or truncated
    info: Any


class Request(NamedTuple):
    client: str
    seq: int
    wait: bool
    envs: list[Any]  # each for `read_entry`, which a repeated request is spared


def read_request(message: bytes, max_entries: int) -> Request:
    """Raises Refusal."""
    try:
        fields = msgpack.unpackb(message, strict_map_key=False, max_map_len=1024)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException):
        raise Refusal(
            "bad_request", "A request is one msgpack map, and this cannot be read as one."
        ) from None
    if type(fields) is not dict:
        raise Refusal("bad_request", f"A request is a msgpack map, not {shown(fields)}.")
    if type(version := fields.get("v")) is not int or version != PROTOCOL:
        raise Refusal("bad_version", f"v is {shown(version)}, and this gateway speaks version {PROTOCOL}.")
    if not fields.keys() <= _REQUEST_KEYS:
        raise _unknown_key(fields, _REQUEST_KEYS, "A request")
    client, seq, envs = fields.get("client"), fields.get("seq"), fields.get("envs")
    if type(client) is not str or not 0 < len(client) <= MAX_NAME:
        raise _wrong("client", client, f"a string of 1 to {MAX_NAME} characters")
    if type(seq) is not int or seq < 0:
        raise _wrong("seq", seq, "an integer from 0")
    if type(envs) is not list:
        raise _wrong("envs", envs, "an array")
    if len(envs) > max_entries:
        raise Refusal(
            "too_large", f"envs has {len(envs)} entries; gateway.max_client_episodes is {max_entries}."
        )
    return Request(client, seq, _flag(fields, "wait", default=True), envs)


def read_entry(fields: Any, observations: Observations) -> Open | Report:
    """Raises Refusal."""
    if type(fields) is not dict:
        raise _wrong("An entry of envs", fields, "a map")
    if type(op := fields.get("op")) is not str or op not in _ENTRY_KEYS:
        raise _wrong("op", op, "open, step or close")
    if not fields.keys() <= _ENTRY_KEYS[op]:
        raise _unknown_key(fields, _ENTRY_KEYS[op], op)
    obs, end = fields.get("obs"), fields.get("end")
    if op == "close" and end not in ("terminated", "truncated"):
        raise _wrong("end", end, "terminated or truncated")
    if obs is not None:
        record = observations.read(obs, fields.get("mask"), last=op == "close")
    elif end == "terminated":
        record = observations.blank
    else:
        raise Refusal("bad_request", "obs is missing. Only a terminated episode's last may be left out.")
    if op == "open":
        return Open(record, _flag(fields, "train", default=True), _flag(fields, "partial", default=False))
    episode, reward = fields.get("episode"), fields.get("reward")
    if type(episode) is not int:
        raise _wrong("episode", episode, "the integer that open gave")
    if type(reward) not in (float, int):
        raise _wrong("reward", reward, "a number")
    assert reward is not None
    if not -MAX_REWARD <= reward <= MAX_REWARD:
        raise Refusal("not_finite", f"reward is {reward}, which is no finite float32.")
    return Report(episode, record, reward, end, fields.get("info"))


def peek_seq(message: bytes) -> int | None:
    """For the reply to a request that is not read whole. It finds a `seq` that comes before `envs`."""
    reader = msgpack.Unpacker(max_buffer_size=512)
    reader.feed(message[:512])
    try:
        for _ in range(reader.read_map_header()):
            if reader.unpack() == "seq":
                return seq if type(seq := reader.unpack()) is int else None
            reader.skip()
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException):
        pass
    return None


def refused(seq: int | None, refusal: Refusal) -> dict[str, Any]:
    """The reply to a request that is refused as a whole."""
    return {"v": PROTOCOL, "seq": seq, "error": refusal.code, "message": refusal.message}


def _flag(fields: dict[Any, Any], key: str, *, default: bool) -> bool:
    if type(value := fields.get(key, default)) is not bool:
        raise _wrong(key, value, "true or false")
    return value


def _wrong(key: str, value: Any, wanted: str) -> Refusal:
    return Refusal("bad_request", f"{key} should be {wanted}, not {shown(value)}.")


def _unknown_key(fields: dict[Any, Any], known: Set[str], owner: str) -> Refusal:
    key = next(key for key in fields if key not in known)
    return Refusal("bad_request", f"{owner} has no key {shown(key)}. It takes {', '.join(sorted(known))}.")
