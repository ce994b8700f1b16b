"""The segment and its codec.

A segment is one msgpack map: `format`, `version`, `slot`, `arrays`, and last `data`. `arrays` lists
[name, dtype, shape, packing, bytes] for each array. `data` holds them in that order, each starting a
multiple of 8 bytes from the start of the message, so that they can be read in place.
"""

import io
import math
import struct
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

from mqrl.errors import Corrupt
from mqrl.wire.packing import pack, unpack

FORMAT = 1  # raise the store's and Redis's numbers with it, so that an older learner never meets one

MAX_BYTES = 2 << 30
MAX_HEADER_BYTES = 1 << 20
MAX_ARRAYS = 16384
MAX_DIMENSIONS = 10

_DTYPES = {
    dtype.str: dtype
    for dtype in map(np.dtype, ("?", "u1", "i1", "<u2", "<i2", "<u4", "<i4", "<u8", "<i8", "<f4", "<f8"))
}
_BIN32 = struct.Struct(">BI")
_HEADER_KEYS = ("format", "version", "slot", "arrays")


@dataclass(frozen=True)
class Segment:
    version: int  # whose weights chose the actions
    slot: int  # of the collector that made it
    arrays: dict[str, np.ndarray]


def encode(segment: Segment) -> bytes:
    table, blobs = [], []
    for name, array in segment.arrays.items():
        packing, blob = pack(np.asarray(array, order="C"))
        table.append([name, array.dtype.str, array.shape, packing, len(blob)])
        blobs.append(blob)
    header = dict(zip(_HEADER_KEYS, (FORMAT, segment.version, segment.slot, table), strict=True))
    head = msgpack.packb({**header, "data": None})[:-1]  # the nil gives way to the real value
    start = end = len(head) + _BIN32.size
    body = []
    for blob in blobs:
        padding = -end % 8
        body += [bytes(padding), blob]
        end += padding + len(blob)
    return b"".join([head, _BIN32.pack(0xC6, end - start), *body])


def decode(message: bytes, max_bytes: int = MAX_BYTES) -> Segment:
    """Raises Corrupt for anything but a whole segment whose arrays take at most `max_bytes` unpacked."""
    header, offset = _read_header(message)
    table = [_read_row(row) for row in header["arrays"]]
    unpacked = sum(math.prod(shape) * dtype.itemsize for _, dtype, shape, _, _ in table)
    if unpacked > max_bytes:
        raise Corrupt(f"its arrays take {unpacked} bytes, over the limit of {max_bytes}")
    view, arrays = memoryview(message), {}
    for name, dtype, shape, packing, nbytes in table:
        offset += -offset % 8
        if name in arrays:
            raise Corrupt(f"it has the array {name[:40]!r} twice")
        try:
            arrays[name] = unpack(packing, view[offset : offset + nbytes], dtype, shape)
        except Corrupt as error:
            raise Corrupt(f"array {name[:40]!r}: {error}") from None
        offset += nbytes
    if offset != len(message):
        raise Corrupt("its arrays do not fill its data")
    return Segment(header["version"], header["slot"], arrays)


def _read_header(message: bytes) -> tuple[dict[str, Any], int]:
    """The header, and where the arrays start."""
    source = io.BytesIO(message)
    reader = msgpack.Unpacker(_Limited(source), read_size=2048, max_array_len=MAX_ARRAYS, max_map_len=16)
    header = {}
    try:
        fields = reader.read_map_header()
        for key in _HEADER_KEYS:
            if reader.unpack() != key:
                raise Corrupt(f"its header has no {key!r} where one belongs")
            header[key] = reader.unpack()
            if key == "format" and (not _is_count(header[key]) or header[key] != FORMAT):
                found = header[key] if isinstance(header[key], int) else "unknown"
                raise Corrupt(f"it is in format {found}, and this mqrl reads format {FORMAT}")
        if fields != len(_HEADER_KEYS) + 1 or reader.unpack() != "data":
            raise Corrupt("its header has no 'data' where one belongs")
        marker, size = _BIN32.unpack_from(message, reader.tell())
    except (ValueError, TypeError, struct.error, msgpack.UnpackException) as error:
        raise Corrupt(f"its header is cut short, too large or not msgpack ({type(error).__name__})") from None
    start = reader.tell() + _BIN32.size
    if marker != 0xC6 or start + size != len(message):
        raise Corrupt(f"it is cut short or overlong: {len(message)} bytes where {start + size} are declared")
    if not (
        _is_count(header["version"]) and _is_count(header["slot"]) and isinstance(header["arrays"], list)
    ):
        raise Corrupt("a header field has the wrong type")
    return header, start


def _read_row(row: Any) -> tuple[str, np.dtype, tuple[int, ...], str, int]:
    match row:
        case [str(name), str(dtype), list(shape), str(packing), nbytes] if _is_count(nbytes):
            if dtype not in _DTYPES:
                raise Corrupt(f"array {name[:40]!r} has the dtype {dtype[:20]!r}, which cannot travel")
            sizes = len(shape) <= MAX_DIMENSIONS and all(map(_is_count, shape))
            if not sizes or math.prod(n or 1 for n in shape) > MAX_BYTES:
                raise Corrupt(f"array {name[:40]!r} has an impossible shape")
            return name, _DTYPES[dtype], tuple(shape), packing, nbytes
    raise Corrupt("an array's description is malformed or nested too deeply")


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


@dataclass
class _Limited:
    """Ends the stream at the header's size limit, so that a hostile header costs little."""

    source: io.BytesIO

    def read(self, size: int) -> bytes:
        return self.source.read(min(size, MAX_HEADER_BYTES - self.source.tell()))
