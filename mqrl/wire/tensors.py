"""Named arrays as safetensors bytes."""

import json
from collections.abc import Mapping

import numpy as np
import safetensors
import safetensors.numpy

from mqrl.errors import Corrupt, require_format

Tensors = dict[str, np.ndarray]

FORMAT = 1  # raise the store's and Redis's numbers with it

_METADATA = {"mqrl.format": str(FORMAT)}
_OPENING = b'{"__metadata__":{"mqrl.format":"%d"}' % FORMAT


def dump_tensors(tensors: Mapping[str, np.ndarray]) -> bytes:
    # safetensors writes an array's memory as it lies, so a strided one would come back shuffled.
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    return safetensors.numpy.save(arrays, _METADATA)


def load_tensors(data: bytes) -> Tensors:
    if not data.startswith(_OPENING, 8):  # which spares parsing each version's header twice
        require_format(_format_of(data), FORMAT, "A file of the run's tensors")
    try:
        return safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError) as error:  # a KeyError is a dtype that NumPy lacks
        raise Corrupt(f"the tensors cannot be read: {error}") from None


def under(prefix: str, tensors: Mapping[str, np.ndarray]) -> Tensors:
    """Those whose names start with the prefix, without it."""
    return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}


def _format_of(data: bytes) -> int:
    try:
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        return int(header["__metadata__"]["mqrl.format"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Corrupt("the tensors cannot be read: their header has no format number") from None
