"""Parses and checks what clients send. docs/gateway.md specifies the requests and error codes."""

import math
import struct
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import msgpack
import numpy as np

from mqrl.config.settings import Config
from mqrl.errors import BadInput
from mqrl.wire.spaces import EnvSpec, Leaf, Space, Tree, leaf_tree

PROTOCOL = 1
HOLD_S = 0.5  # a client that has waited so long is told `busy`, so it knows that the gateway is alive

MAX_NAME = 64
ENVELOPE_BYTES = 300  # allowed for the framing of a request, and of each array in it
MAX_REWARD = 3.4e38  # it travels as a float32

_REQUEST_KEYS = {"v", "client", "seq", "wait", "envs"}
_ENTRY_KEYS = {
    "open": {"op", "obs", "mask", "train", "partial"},
    "step": {"op", "episode", "obs", "mask", "reward", "info"},
    "close": {"op", "episode", "obs", "mask", "reward", "info", "end"},
}
_DTYPES = {np.dtype(code).name: np.dtype(f"<{code}") for code in "?bBhHiIqQefd"}


class Refusal(Exception):
    """An error that is sent to a client, with one of the protocol's codes."""

    def __init__(self, code: str, message: str) -> None:
        self.code, self.message = code, message


def busy(reason: str) -> Refusal:
    return Refusal("busy", f"The gateway is {reason}. Send the same request again.")


def shown(value: Any) -> str:
    """Describes a client's value in few words, however large or deep it is."""
    if isinstance(value, str):
        return repr(value[:40])
    if isinstance(value, int | float):
        return str(value).lower()
    kinds = {type(None): "nil", list: "an array", dict: "a map", bytes: "binary data"}
    return kinds.get(type(value), "an extension type")


class Observations:
    """Packs a client's observation into a record of bytes, and unpacks many records into arrays.

    A record holds each leaf in its wire dtype, and then the mask if the run has masks.
    """

    def __init__(self, spec: EnvSpec) -> None:
        self._spec, leaves = spec, spec.observation.leaves
        self._readers = [_LeafReader(leaf, _name(leaf.path)) for leaf in leaves]
        [mask] = Space(leaf_tree("multi_binary", [spec.logits or 1], bool, 0, 1)).leaves
        self._mask, self._all_legal = _LeafReader(mask, "mask"), b"\1" * spec.logits if spec.mask_in else b""
        ends = np.cumsum(spec.discrete_sizes).tolist()
        self._choices = list(zip([0, *ends], ends, strict=False))
        fields = [(f"f{n}", leaf.wire_dtype, leaf.shape) for n, leaf in enumerate(leaves)]
        self._dtype = np.dtype([*fields, ("mask", bool, (len(self._all_legal),))])

    def read(self, obs: Any, mask: Any, *, last: bool) -> bytes:
        """Returns the record of an observation and its mask, or raises Refusal.

        An episode's `last` mask may be empty, and its last discrete values may be out of range.
        """
        tree = self._spec.observation.tree
        if "items" in tree:
            values = _leaf_values(tree, obs, ())
            record = b"".join(
                reader.read(x, last=last) for reader, x in zip(self._readers, values, strict=True)
            )
        else:
            record = self._readers[0].read(obs, last=last)
        if mask is None:
            return record + self._all_legal
        if not self._spec.mask_in:
            raise Refusal("bad_request", "This run has no masks. Leave mask out, or set env.masked.")
        flags = self._mask.read(mask)
        if not last and any(flags.find(1, start, end) < 0 for start, end in self._choices):
            raise Refusal("empty_mask", "mask allows no option of a choice. Allow one, or close the episode.")
        return record + flags

    def arrays(self, records: Sequence[bytes]) -> tuple[list[np.ndarray], np.ndarray | None]:
        """Returns a read-only [records, ...] view for each leaf, and the masks if the run has any."""
        table = np.frombuffer(b"".join(records), self._dtype)
        leaves = [table[f"f{n}"] for n in range(len(self._readers))]
        return leaves, table["mask"].copy() if self._spec.mask_in else None


class _LeafReader:
    """Reads one leaf, given as a number, nested arrays, one flat array, or a map of dtype, shape and data."""

    def __init__(self, leaf: Leaf, name: str) -> None:
        self._leaf, self._name, self._size, self._dtype = leaf, name, leaf.size, leaf.wire_dtype
        self._floats = self._dtype.kind == "f"
        code = "f" if self._floats else {1: "b", 2: "h", 4: "i", 8: "q"}[self._dtype.itemsize]
        self._pack = struct.Struct(f"={leaf.size}{code.upper() if self._dtype.kind == 'u' else code}").pack
        self._low: Any = leaf.low
        self._high: Any = leaf.high
        if leaf.kind == "box" and self._dtype.kind in "iu":  # as in a collector, it may leave its bounds
            self._low, self._high = np.iinfo(self._dtype).min, np.iinfo(self._dtype).max
        # Values between these two are within the bounds of every element.
        self._least, self._most = float(np.max(self._low)), float(np.min(self._high))

    def read(self, value: Any, *, last: bool = False) -> bytes:
        if type(value) is dict:
            return self._cast(self._unpacked(value), last=last)
        numbers = self._flat(value)
        try:
            packed = self._pack(*numbers)
            if self._floats:
                if math.isfinite(sum(numbers)):
                    return packed
            elif self._least <= min(numbers) and max(numbers) <= self._most:
                return packed
        except (TypeError, OverflowError, struct.error):
            pass  # the slower path below says what is wrong
        for number in numbers:
            if type(number) not in (int, float, bool):
                code = "bad_shape" if type(number) is list else "bad_request"
                raise Refusal(code, f"{self._name} has {shown(number)} where a number belongs.")
        return self._cast(np.array(numbers), last=last)

    def _flat(self, value: Any) -> list[Any]:
        """Returns the elements of a number or of nested arrays, which must have the leaf's shape."""
        if type(value) is not list:
            if self._size == 1 or type(value) not in (int, float, bool):
                return [value]
        elif len(value) == self._size and type(value[0]) is not list:
            return value
        rows = [value]
        for length in self._leaf.shape or (1,):
            if any(type(row) is not list or len(row) != length for row in rows):
                raise self._wrong_shape(_shape_of(value))
            rows = [item for row in rows for item in row]
        return rows

    def _unpacked(self, value: dict[Any, Any]) -> np.ndarray:
        """Returns the flat array that a map of dtype, shape and data holds."""
        match value:
            case {"dtype": str(name), "shape": list(shape), "data": bytes(data), **more} if not more:
                if name not in _DTYPES:
                    raise Refusal("bad_request", f"{self._name} cannot have the dtype {shown(name)}.")
                if shape != list(self._leaf.shape) and shape != [self._size]:
                    raise self._wrong_shape(shape)
                if len(data) != (size := self._size * _DTYPES[name].itemsize):
                    raise Refusal(
                        "bad_shape", f"{self._name} has {len(data)} bytes of data, and needs {size}."
                    )
                return np.frombuffer(data, np.uint8 if name == "bool" else _DTYPES[name])
        raise Refusal("bad_request", f"As a map, {self._name} has a dtype, a shape and binary data, only.")

    def _cast(self, given: np.ndarray, *, last: bool) -> bytes:
        """Returns the values' bytes in the wire dtype. Refuses any that are not finite or out of range."""
        if given.dtype == self._dtype and given.dtype.kind != "f" and self._leaf.kind == "box":
            return given.tobytes()
        with np.errstate(all="ignore"):
            values = given.astype(self._dtype)
            fits = np.isfinite(values if self._floats else given)
            if not fits.all():
                raise Refusal(
                    "not_finite", f"{self._name} has {given[~fits][0]}, which is no finite float32."
                )
            if last and self._leaf.kind != "box":
                given = self._leaf.nearest(given)
                values = given.astype(self._dtype)
            if not self._floats:
                fits = (values == given) & (given >= self._low) & (given <= self._high)
        if not fits.all():
            raise Refusal("out_of_range", f"{self._name} has {given[~fits][0]}, which is outside its space.")
        return values.tobytes()

    def _wrong_shape(self, shape: list[Any]) -> Refusal:
        found, wanted = ", ".join(map(shown, shape[:8])), list(self._leaf.shape)
        if shape == wanted:
            return Refusal("bad_shape", f"{self._name} has rows of unequal lengths. It needs shape {wanted}.")
        return Refusal("bad_shape", f"{self._name} has shape [{found}], and needs {wanted}.")


def _leaf_values(tree: Tree, value: Any, path: tuple[str | int, ...]) -> list[Any]:
    """Splits a nested observation into its leaves' values, in the space's order."""
    if "items" not in tree:
        return [value]
    keys = [key for key, _ in tree["items"]]
    if tree["kind"] == "tuple":
        if type(value) is not list or len(value) != len(keys):
            raise Refusal("bad_shape", f"{_name(path)} should be an array of {len(keys)} parts.")
    elif type(value) is not dict or value.keys() != set(keys):
        raise Refusal("bad_shape", f"{_name(path)} should be a map with just the keys {keys!s:.200}.")
    return [leaf for key, item in tree["items"] for leaf in _leaf_values(item, value[key], (*path, key))]


def _shape_of(value: Any) -> list[int]:
    shape: list[int] = []
    while type(value) is list and len(shape) < 8:
        shape.append(len(value))
        value = value[0] if value else None
    return shape


def _name(path: tuple[str | int, ...]) -> str:
    return ".".join(map(str, ("obs", *path)))


def external_spec(config: Config) -> EnvSpec:
    """Returns the spaces that the config of a run with outside simulators declares."""
    from mqrl.envs.describe import declared_spec  # a running gateway is spared Gymnasium's slow import

    spec = declared_spec(config)
    require_fit(config, spec)
    return spec


def require_fit(config: Config, spec: EnvSpec) -> None:
    """Refuses a config under which not even one observation fits into a request."""
    arrays = sum(leaf.size * leaf.wire_dtype.itemsize + ENVELOPE_BYTES for leaf in spec.observation.leaves)
    least = ENVELOPE_BYTES + arrays + (spec.logits if spec.mask_in else 0)
    if least > config.gateway.max_request_mb * 1e6:
        raise BadInput(
            "One observation is too large for a request. "
            f"Set gateway.max_request_mb to {math.ceil(least / 1e3) / 1e3} or more."
        )


class Open(NamedTuple):
    """An entry that opens an episode."""

    obs: bytes  # a record of `Observations`
    train: bool
    partial: bool


class Report(NamedTuple):
    """An entry that reports what came of an episode's last action."""

    episode: int
    obs: bytes
    reward: float
    end: str | None  # terminated or truncated
    info: Any


class Request(NamedTuple):
    """A request's envelope, with its entries still unread."""

    client: str
    seq: int
    wait: bool
    envs: list[Any]  # left for `read_entry`, so that a repeated request's entries are not parsed again


def read_request(message: bytes, max_entries: int) -> Request:
    """Parses a request's envelope, or raises Refusal."""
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
    """Parses one entry of a request's `envs`, or raises Refusal."""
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
        record = b""  # nothing is learned from the observation after a termination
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
    """Returns the `seq` of a request that is refused unread, if that comes before its `envs`."""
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
    """Returns the reply to a request that is refused as a whole."""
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
