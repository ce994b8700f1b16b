"""Encodes a segment as bytes, and decodes one without trusting it.

A segment is one msgpack map: `format`, `version`, `slot`, `arrays`, and last `data`. `arrays` lists
[name, dtype, shape, packing, bytes] for each array. `data` holds them in that order, each starting a
multiple of 8 bytes from the start of the message, so that they can be read in place.

An array's packing is raw, zstd, or a frame stack under zstd. A frame stack [T, B, ...] repeats all but one
frame from the step before. It is packed as a [T, B] map of the steps that do so, then the whole observations
of the others, then the new frame of each step that does.
"""

import io
import math
import struct
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np
import zstandard

from mqrl.errors import Corrupt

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

# The axis that frames are stacked along, and how many of its channels make one frame.
STACKS = {"stack_first": (2, 1), "stack_last": (-1, 1), "rgb_first": (2, 3), "rgb_last": (-1, 3)}

# Floats rarely shrink, so only large arrays of them are worth a trial.
_MIN_BYTES = {True: 8 << 10, False: 512 << 10}  # by whether the elements are single bytes
_TRIAL_BYTES = 32 << 10
_WORTH_IT = 0.75  # the trial must shrink to this share of its size


@dataclass(frozen=True)
class Segment:
    """What a collector sends for one credit."""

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
    """Returns the segment. Raises Corrupt if it is damaged, or its arrays unpack to over `max_bytes`."""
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
    """Returns the header, and the offset at which the arrays start."""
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
    """Returns one array's name, dtype, shape, packing and packed size, once they are checked."""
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


def pack(array: np.ndarray) -> tuple[str, Any]:
    """Returns the packing that suits a C-contiguous array, and the packed bytes."""
    raw = array.reshape(-1).view(np.uint8).data
    if array.nbytes < _MIN_BYTES[array.itemsize == 1]:
        return "raw", raw
    compressor = zstandard.ZstdCompressor(level=1)
    for packing in STACKS:
        if _is_stack(array.shape, packing) and (frames := _without_repeats(array, packing)) is not None:
            return packing, compressor.compress(frames)
    trial = raw[:_TRIAL_BYTES]
    if len(compressor.compress(trial)) > _WORTH_IT * len(trial):
        return "raw", raw
    return "zstd", compressor.compress(raw)


def unpack(packing: str, data: memoryview, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the array, or raises Corrupt. A raw array is a read-only view of `data`."""
    nbytes = math.prod(shape) * dtype.itemsize
    if packing in STACKS and _is_stack(shape, packing) and nbytes:
        frames = _decompress(data, nbytes + shape[0] * shape[1])
        return _with_repeats(frames, dtype, shape, packing)
    if packing not in ("raw", "zstd"):
        raise Corrupt(f"the packing {packing[:20]!r} is unknown or does not fit the shape")
    plain = data if packing == "raw" else _decompress(data, nbytes)
    if len(plain) != nbytes:
        raise Corrupt(f"it has {len(plain)} bytes where its shape needs {nbytes}")
    return np.frombuffer(plain, dtype).reshape(shape)


def _decompress(data: memoryview, max_bytes: int) -> bytes:
    try:
        size = zstandard.frame_content_size(data)
        if not 0 < size <= max_bytes:
            raise Corrupt(f"it decompresses to {size} bytes where its shape allows {max_bytes}")
        return zstandard.ZstdDecompressor().decompress(data, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise Corrupt(f"zstd cannot read it: {error}") from None


def _is_stack(shape: tuple[int, ...], packing: str) -> bool:
    axis, channels = STACKS[packing]
    return len(shape) >= 4 and shape[0] >= 2 and shape[axis] in range(2 * channels, 33 * channels, channels)


def _by_frame(array: np.ndarray, packing: str) -> np.ndarray:
    """Returns a [T, B, frames, pixels, channels] view of a C-contiguous array."""
    axis, channels = STACKS[packing]
    grid, depth = array.shape[:2], array.shape[axis] // channels
    if axis == 2:
        return array.reshape(*grid, depth, -1, 1)
    return array.reshape(*grid, -1, depth, channels).swapaxes(2, 3)


def _without_repeats(array: np.ndarray, packing: str) -> bytes | None:
    """Packs a frame stack, or returns None if too few of its steps repeat frames."""
    stack = _as_words(_by_frame(array, packing))
    repeats = np.zeros(array.shape[:2], bool)
    for t in range(1, len(array)):  # a step at a time stays in the CPU's cache
        repeats[t] = (stack[t, :, :-1] == stack[t - 1, :, 1:]).reshape(array.shape[1], -1).all(axis=1)
        if t == 3 and not repeats.any():
            return None
    if repeats.mean() < 0.25:
        return None
    parts = (repeats, stack[~repeats], stack[:, :, -1][repeats])
    return b"".join(np.ascontiguousarray(part).reshape(-1).data for part in parts)


def _as_words(stack: np.ndarray) -> np.ndarray:
    """Views frames as integers, of eight bytes where they allow, so that -0.0 and NaN compare by bits."""
    if stack.flags.c_contiguous and stack[0, 0, 0].nbytes % 8 == 0:
        return stack.reshape(*stack.shape[:3], -1).view(np.uint64)
    return stack.view(f"u{stack.itemsize}")


def _with_repeats(data: bytes, dtype: np.dtype, shape: tuple[int, ...], packing: str) -> np.ndarray:
    """Rebuilds the frame stack that `_without_repeats` packed."""
    axis, channels = STACKS[packing]
    cells, depth = shape[0] * shape[1], shape[axis] // channels
    frame_size = math.prod(shape[2:]) // depth
    flags = np.frombuffer(data[:cells], np.uint8) != 0
    fresh = cells - int(flags.sum())
    expected = cells + (fresh * depth + cells - fresh) * frame_size * dtype.itemsize
    if len(data) != expected or flags[: shape[1]].any():
        raise Corrupt("its stacked frames do not add up")
    repeats = flags.reshape(shape[:2])
    values = np.frombuffer(data, dtype, offset=cells)
    array = np.empty(shape, dtype)
    stack = _by_frame(array, packing)
    stack[~repeats] = values[: fresh * depth * frame_size].reshape(fresh, *stack.shape[2:])
    stack[:, :, -1][repeats] = values[fresh * depth * frame_size :].reshape(cells - fresh, *stack.shape[3:])
    for t in range(1, shape[0]):
        envs = slice(None) if repeats[t].all() else repeats[t]
        stack[t, envs, :-1] = stack[t - 1, envs, 1:]
    return array
