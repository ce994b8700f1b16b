"""How one array is laid out in a segment: raw, with zstd, or as a stack of frames with zstd.

A frame stack [T, B, ...] repeats all but one frame from the step before. It is packed as a [T, B] map of
the steps that do so, then the whole observations of the others, then the new frame of each that does.
"""

import math
from typing import Any

import numpy as np
import zstandard

from mqrl.errors import Corrupt

# The axis that frames are stacked along, and how many of its channels make one frame.
STACKS = {"stack_first": (2, 1), "stack_last": (-1, 1), "rgb_first": (2, 3), "rgb_last": (-1, 3)}

# Floats rarely shrink, so only large arrays of them are worth a trial.
_MIN_BYTES = {True: 8 << 10, False: 512 << 10}
_TRIAL_BYTES = 32 << 10
_WORTH_IT = 0.75


def pack(array: np.ndarray) -> tuple[str, Any]:
    """(packing, bytes). The array is C-contiguous."""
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
    """A raw array is a read-only view of `data`."""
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
    """A [T, B, frames, pixels, channels] view of a C-contiguous array."""
    axis, channels = STACKS[packing]
    grid, depth = array.shape[:2], array.shape[axis] // channels
    if axis == 2:
        return array.reshape(*grid, depth, -1, 1)
    return array.reshape(*grid, -1, depth, channels).swapaxes(2, 3)


def _without_repeats(array: np.ndarray, packing: str) -> bytes | None:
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
    """Bits, so that -0.0 and NaN come back as they went in, and eight bytes at a time where frames allow."""
    if stack.flags.c_contiguous and stack[0, 0, 0].nbytes % 8 == 0:
        return stack.reshape(*stack.shape[:3], -1).view(np.uint64)
    return stack.view(f"u{stack.itemsize}")


def _with_repeats(data: bytes, dtype: np.dtype, shape: tuple[int, ...], packing: str) -> np.ndarray:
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
