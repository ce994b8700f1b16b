"""Named arrays as safetensors bytes."""

import functools
import json
import math
from collections.abc import Mapping

import numpy as np
import safetensors
import safetensors.numpy

from mqrl.errors import Corrupt, require_format

Tensors = dict[str, np.ndarray]

FORMAT = 1  # raise the store's and Redis's numbers with it

_METADATA = {"mqrl.format": str(FORMAT)}
_OPENING = b'{"__metadata__":{"mqrl.format":"%d"}' % FORMAT
_DTYPES = {
    np.dtype(bool): "BOOL",
    **{np.dtype(f"<{kind}{size}"): f"{kind.upper()}{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{np.dtype(f"<f{size}"): f"F{8 * size}" for size in (2, 4, 8)},
}

_places: dict[tuple[bytes, int], dict[str, tuple[tuple[int, ...], np.dtype, int]]] = {}


def dump_tensors(tensors: Mapping[str, np.ndarray]) -> bytes:
    """With one copy of the data. The library's writer makes three, and a learner publishes every update."""
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    header, order = _header(tuple((name, array.dtype, array.shape) for name, array in arrays.items()))
    return b"".join([header, *(arrays[name].data for name in order)])


@functools.lru_cache(8)
def _header(table: tuple[tuple[str, np.dtype, tuple[int, ...]], ...]) -> tuple[bytes, list[str]]:
    """And the order of the data: the widest dtypes first, which keeps every array aligned."""
    fields: dict[str, object] = {}
    start = 0
    for name, dtype, shape in sorted(table, key=lambda row: (-row[1].itemsize, row[0])):
        if dtype not in _DTYPES:
            raise TypeError(f"The tensor {name!r} has the dtype {dtype}, which cannot be stored.")
        end = start + math.prod(shape) * dtype.itemsize
        fields[name], start = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": (start, end)}, end
    text = json.dumps({"__metadata__": _METADATA, **fields}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, list(fields)


def load_tensors(data: bytes) -> Tensors:
    if not data.startswith(_OPENING, 8):  # which spares parsing each version's header twice
        require_format(_format_of(data), FORMAT, "A file of the run's tensors")
    try:
        return safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError) as error:  # a KeyError is a dtype that NumPy lacks
        raise Corrupt(f"the tensors cannot be read: {error}") from None


def view_tensors(data: bytes) -> Tensors:
    """Read-only, and without a copy. A run's versions share one header, which is checked and read once."""
    start = 8 + int.from_bytes(data[:8], "little")
    outline = (data[:start], len(data))
    if (places := _places.get(outline)) is None:
        tensors, fields = load_tensors(data), json.loads(data[8:start])
        places = {
            name: (array.shape, array.dtype, start + fields[name]["data_offsets"][0])
            for name, array in tensors.items()
        }
        _places.clear()
        _places[outline] = places
    return {name: np.ndarray(shape, dtype, data, offset) for name, (shape, dtype, offset) in places.items()}


def under(prefix: str, tensors: Mapping[str, np.ndarray]) -> Tensors:
    """Those whose names start with the prefix, without it."""
    return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}


def _format_of(data: bytes) -> int:
    try:
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        return int(header["__metadata__"]["mqrl.format"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Corrupt("the tensors cannot be read: their header has no format number") from None
