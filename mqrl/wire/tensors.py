"""Converts named arrays to and from the bytes of a safetensors file."""

import json
from collections.abc import Mapping

import numpy as np
import safetensors
import safetensors.numpy

from mqrl.errors import Corrupt, require_format

Tensors = dict[str, np.ndarray]

FORMAT = 1  # raise the store's and Redis's numbers with it

_DTYPES = {np.dtype(f"<{code}") for code in "?bBhHiIqQefd"}


def dump_tensors(tensors: Mapping[str, np.ndarray]) -> bytes:
    """Returns the tensors as a safetensors file that carries mqrl's format number."""
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}  # the library needs that
    for name, array in arrays.items():
        if array.dtype not in _DTYPES:  # the library would not say which tensor of a user's trainer it is
            raise TypeError(f"The tensor {name!r} has the dtype {array.dtype}, which cannot be stored.")
    return safetensors.numpy.save(arrays, {"mqrl.format": str(FORMAT)})


def load_tensors(data: bytes) -> Tensors:
    """Returns the tensors of such a file. Raises Corrupt if it is damaged, and refuses another format."""
    require_format(_format_of(data), FORMAT, "A file of the run's tensors")
    try:
        return safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError) as error:  # a KeyError is a dtype that NumPy lacks
        raise Corrupt(f"the tensors cannot be read: {error}") from None


def under(prefix: str, tensors: Mapping[str, np.ndarray]) -> Tensors:
    """Returns the tensors whose names start with the prefix, under their names without it."""
    return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}


def _format_of(data: bytes) -> int:
    """Returns the format number in the header. The library reads metadata only from a file on disk."""
    try:
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        return int(header["__metadata__"]["mqrl.format"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Corrupt("the tensors cannot be read: their header has no format number") from None
